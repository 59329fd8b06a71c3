"""Each optimizer as its formula, in float64 NumPy, for one leaf at a time."""

import functools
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
    measured = u = adam_direction(grads, **adam) + decay * w
    tested = u if np.any(average(grads, adam["b1"])) else 0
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
    return w - rate * (scale / norm(u) if scale and norm(u) and np.any(average(grads, adam["b1"])) else 1) * u


def adahessian(w, grads, rate, decay, b1, b2, eps, eps_root, hessian_power, estimates):
    """With Flax's layout."""
    h = np.abs(estimates)
    if w.ndim >= 2 and w.size:
        h = h.mean(tuple(range(1, 1 + max(w.ndim - 2, 1))), keepdims=True)
    return w - rate * (
        average(grads, b1) / (np.sqrt(average(h**2, b2) + eps_root) ** hessian_power + eps) + decay * w
    )


def from_zero(values, decay):
    """The running average without bias correction."""
    return average(values, decay) * (1 - decay ** len(values)) if len(values) else 0.0


JORDAN = (3.4445, -4.775, 2.0315)


def by_singular_values(x, rows, eps):
    u, s, vt = np.linalg.svd(x / (norm(x) + eps), full_matrices=False)
    for a, b, c in rows:
        s = a * s + b * s**3 + c * s**5
    return u * s @ vt


def orthogonalized(x, steps, eps=1e-7):
    return by_singular_values(x, [JORDAN] * steps, eps)


def muon(
    w,
    grads,
    rate,
    decay,
    b1,
    nesterov,
    ns_steps,
    eps,
    scale,
    neuron_b2,
    adam_b1,
    adam_b2,
    adam_eps,
    adam_nesterov=False,
):
    """With Flax's layout, in which a matrix has a column for each output."""
    if (w.ndim < 2 or not w.size) and adam_nesterov:
        t = len(grads)
        m = adam_b1 * from_zero(grads, adam_b1) / (1 - adam_b1 ** (t + 1))
        m = m + (1 - adam_b1) * grads[-1] / (1 - adam_b1**t)
        v = from_zero(np.abs(grads) ** 2, adam_b2) / (1 - adam_b2**t)
        return w - rate * (m / (np.sqrt(v) + adam_eps) + decay * w)
    if w.ndim < 2 or not w.size:
        return adamw(w, grads, rate, decay, b1=adam_b1, b2=adam_b2, eps=adam_eps, eps_root=0)
    ahead = (from_zero(grads[: t + 1], b1) for t in range(len(grads)))
    ahead = [b1 * m + (1 - b1) * g if nesterov else m for m, g in zip(ahead, grads, strict=True)]
    *_, x = past = [orthogonalized(m.reshape(-1, w.shape[-1]), ns_steps, eps) for m in ahead]
    if neuron_b2 is not None:
        y = x / (np.sqrt(from_zero(np.mean(np.abs(past) ** 2, 1), neuron_b2)) + 1e-10)
        x = y * norm(x) / (norm(y) + 1e-10)
    inputs, outputs = x.shape
    c = 0.2 * max(outputs, inputs) ** 0.5 if scale == "adamw" else max(1, outputs / inputs) ** 0.5
    return w - rate * (c * x.reshape(w.shape) + decay * w)


def soap(w, grads, rate, decay, b1, b2, eps, refresh_every, max_dim):
    """On flattened leaves, where the rotation is the Kronecker product of the axes' bases."""
    if len(grads) == 1 or not w.size:
        return w
    axes = [axis for axis, size in enumerate(w.shape) if w.ndim > 1 and size <= max_dim]

    def gram(axis, t):
        rows = np.moveaxis(grads[: t + 1], axis + 1, 1).reshape(t + 1, w.shape[axis], -1)
        return from_zero(rows @ rows.conj().mT, b2)

    bases, v = {axis: np.linalg.eigh(gram(axis, 0))[1][:, ::-1] for axis in axes}, 0
    for t in range(1, len(grads)):
        q = functools.reduce(
            np.kron, [bases.get(axis, np.eye(n)) for axis, n in enumerate(w.shape)], np.eye(1)
        )
        v = b2 * v + (1 - b2) * np.abs(q.conj().T @ grads[t].ravel()).reshape(w.shape) ** 2
        m, correction = q.conj().T @ from_zero(grads[1 : t + 1], b1).ravel(), np.sqrt(1 - b2**t) / (1 - b1**t)
        most = 10 * max(1, (1 - b1) / np.sqrt(1 - b2)) if axes else np.inf
        u = q @ (correction * m / (np.maximum(np.sqrt(v).ravel(), correction * np.abs(m) / most) + eps))
        for axis in axes if t % refresh_every == 0 else ():
            order = np.argsort(-np.diag(bases[axis].conj().T @ gram(axis, t) @ bases[axis]).real)
            bases[axis], v = np.linalg.qr(gram(axis, t) @ bases[axis][:, order])[0], v.take(order, axis)
    return (w - rate * u.reshape(w.shape)) * (1 - rate * decay)


def sophia(w, grads, rate, decay, b1, b2, eps, rho, estimates):
    ratio = from_zero(grads, b1) / (rho * np.maximum(from_zero(estimates, b2), 0) + eps)
    return w - rate * (ratio / np.maximum(np.abs(ratio), 1) + decay * w)


def own_rule(w, grads, rate, decay, b1):
    u = (from_zero(grads[:-1], b1) + grads[-1]) / (np.mean(np.abs(grads) ** 2, 0) + 0.5)
    return w - rate * (u + decay * w)


def clip_factor(grads, max_norm):
    total = np.sqrt(sum(norm(g) ** 2 for g in grads))
    return max_norm / max(total, max_norm) if max_norm else 1


def matrix_rule(w, grads, rate, decay, b1, adam_b1, adam_b2, adam_eps):
    if w.ndim < 2 or not w.size:
        return adamw(w, grads, rate, decay, b1=adam_b1, b2=adam_b2, eps=adam_eps, eps_root=0)
    rows = 1 + np.sum(np.mean(np.abs(grads.reshape(len(grads), -1, w.shape[-1])) ** 2, 1), 0)
    return w - rate * ((from_zero(grads, b1) + 0.1 * w) / rows + decay * w)


def run(formula, params, gradients, learning_rate, weight_decay, max_grad_norm, **options):
    history, estimates, params = [], [], list(params)
    for grads in gradients:
        factor = clip_factor(grads, max_grad_norm)
        history.append([g * factor for g in grads])
        estimates.append([(np.abs(g) + 1) * factor for g in grads])  # The stand-in.
        for i, w in enumerate(params):
            if "estimates" in inspect.signature(formula).parameters:
                options["estimates"] = np.array([past[i] for past in estimates])
            params[i] = formula(
                w, np.array([past[i] for past in history]), learning_rate, weight_decay, **options
            )
    return params
