"""Each optimizer as its formula, in float64 NumPy, for one leaf at a time."""

import inspect

import numpy as np

norm = np.linalg.norm


def average(values, decay):
    """The bias-corrected running average after the last of `values`."""
    weights = decay ** np.arange(len(values))[::-1]
    return np.tensordot(weights, np.array(values), 1) / weights.sum()


def adam_direction(grads, b1, b2, eps, eps_root):
    return average(grads, b1) / (np.sqrt(average(np.abs(grads) ** 2, b2) + eps_root) + eps)


def adamw(w, grads, rate, decay, **adam):
    return w - rate * (adam_direction(grads, **adam) + decay * w)


def adan(w, grads, rate, decay, b1, b2, b3, eps, eps_root, proximal):
    changes = np.diff(grads, axis=0, prepend=grads[:1])
    n = average(np.abs(grads + b2 * changes) ** 2, b3)
    u = (average(grads, b1) + b2 * average(changes, b2)) / (np.sqrt(n + eps_root) + eps)
    return (w - rate * u) / (1 + rate * decay) if proximal else w - rate * (u + decay * w)


def lamb(w, grads, rate, decay, min_ratio, max_ratio, convention, **adam):
    measured = tested = u = adam_direction(grads, **adam) + decay * w
    if convention == "mindspore":
        inside = {**adam, "eps": 0, "eps_root": adam["eps_root"] + adam["eps"]}
        measured, tested = adam_direction(grads, **inside) + decay * w, grads[-1]
    ratio = norm(w) / norm(measured) if norm(w) and norm(tested) else 1
    return w - rate * np.clip(ratio, min_ratio, max_ratio) * u


def rectification(t, b2, threshold=4):
    """RAdam's r, or None before it applies."""
    limit = 2 / (1 - b2) - 1
    rho = limit - 2 * t * b2**t / (1 - b2**t)
    return (
        np.sqrt((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho))
        if rho > threshold
        else None
    )


def ralars(w, grads, rate, decay, force_adaptive_momentum, scale_clip, **adam):
    r = rectification(len(grads), adam["b2"])
    plain = r is None and not force_adaptive_momentum
    u = (average(grads, adam["b1"]) if plain else (r or 1) * adam_direction(grads, **adam)) + decay * w
    scale = np.clip(norm(w), *scale_clip)
    return w - rate * (scale / norm(u) if scale and norm(u) else 1) * u


def adahessian(w, grads, rate, decay, b1, b2, eps, eps_root, hessian_power, estimates):
    """With Flax's layout."""
    h = np.abs(estimates)
    if w.ndim >= 2 and w.size:
        h = h.mean(tuple(range(1, 1 + max(w.ndim - 2, 1))), keepdims=True)
    return w - rate * (
        average(grads, b1) / (np.sqrt(average(h**2, b2) + eps_root) ** hessian_power + eps) + decay * w
    )


def clipped(grads, max_norm):
    total = np.sqrt(sum(norm(g) ** 2 for g in grads))
    return [g * (max_norm / max(total, max_norm) if max_norm else 1) for g in grads]


def run(formula, params, gradients, learning_rate, weight_decay, max_grad_norm, **options):
    history, params = [], list(params)
    for grads in gradients:
        history.append(clipped(grads, max_grad_norm))
        for i, w in enumerate(params):
            if "estimates" in inspect.signature(formula).parameters:  # The stand-in, which is not clipped.
                options["estimates"] = np.array([np.abs(past[i]) + 1 for past in gradients[: len(history)]])
            params[i] = formula(
                w, np.array([past[i] for past in history]), learning_rate, weight_decay, **options
            )
    return params
