"""Resumes a run of `torch.optim.AdamW` in Flax. Only `train_in_torch` needs PyTorch."""

import copy
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from flax.traverse_util import unflatten_dict

import optax_extras as ox
from optax_extras.flax import TrainState

STOP, STEPS = 7, 14
# For each of torch's names, the path in Flax.
PATHS = {
    "0.weight": "hidden/kernel",
    "0.bias": "hidden/bias",
    "1.weight": "norm/scale",
    "1.bias": "norm/bias",
    "3.weight": "head/kernel",
    "3.bias": "head/bias",
}
BATCHES = np.sin(np.arange(STEPS * 8 * 6, dtype=np.float32) ** 2).reshape(STEPS, 8, 6)


class Model(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.LayerNorm(1e-5, name="norm")(nn.Dense(4, name="hidden")(x))
        return nn.Dense(2, name="head")(jnp.tanh(x))


def fading(step: Any) -> Any:
    return 1 - step / STEPS


def to_flax(tensors: dict[str, Any]) -> Any:
    """Weights and moments alike. torch keeps a kernel as (outputs, inputs, *window)."""

    def converted(path: str, tensor: Any) -> np.ndarray:
        array = np.asarray(tensor, np.float32)
        return array.transpose(*range(2, array.ndim), 1, 0) if path.endswith("kernel") else array

    return unflatten_dict({PATHS[name]: converted(PATHS[name], t) for name, t in tensors.items()}, sep="/")


def resume(checkpoint: dict[str, Any]) -> TrainState:
    """`checkpoint` holds the `state_dict` of the model and of the optimizer."""
    groups, saved = checkpoint["optimizer"]["param_groups"], checkpoint["optimizer"]["state"]
    # torch numbers its parameters group by group, which is not the model's order.
    states = {
        name: saved[number]
        for group in groups
        for name, number in zip(group["param_names"], group["params"], strict=True)
    }

    def from_groups(key: str) -> dict[str, Any]:
        return {PATHS[name]: group[key] for group in groups for name in group["param_names"]}

    # These lines fail if the groups differ. Such a run needs an `ox.partition`, and a source for each part.
    (count,) = {int(state["step"]) for state in states.values()}
    ((b1, b2, eps),) = {(*group["betas"], group["eps"]) for group in groups}
    rates = {
        path: lambda step, top=top: top * fading(step) for path, top in from_groups("initial_lr").items()
    }
    tx = ox.adamw(ox.by_path(rates), b1, b2, eps, weight_decay=ox.by_path(from_groups("weight_decay")))

    params = jax.tree.map(jnp.asarray, to_flax(checkpoint["model"]))
    mu, nu = (to_flax({name: s[key] for name, s in states.items()}) for key in ("exp_avg", "exp_avg_sq"))
    opt_state = ox.migrate({"count": count, "mu": mu, "nu": nu}, tx, params)
    return TrainState(step=count, apply_fn=Model().apply, params=params, tx=tx, opt_state=opt_state)


def finish_in_flax(state: TrainState) -> Any:
    def loss(params: Any, batch: jax.Array) -> jax.Array:
        return jnp.mean((Model().apply({"params": params}, batch[:, :4]) - batch[:, 4:]) ** 2)

    for batch in BATCHES[STOP:]:
        state = state.apply_gradients(grads=jax.jit(jax.grad(loss))(state.params, batch))
    return state.params


def train_in_torch() -> tuple[dict[str, Any], dict[str, Any]]:
    """The checkpoint at step `STOP`, and the weights at the end."""
    import torch

    torch.manual_seed(0)
    layers = torch.nn.Linear(4, 4), torch.nn.LayerNorm(4), torch.nn.Tanh(), torch.nn.Linear(4, 2)
    model = torch.nn.Sequential(*layers)
    named = list(model.named_parameters())
    groups = [
        {"params": [(name, p) for name, p in named if p.ndim > 1], "weight_decay": 0.1},
        {"params": [(name, p) for name, p in named if p.ndim == 1], "weight_decay": 0.0, "lr": 0.02},
    ]
    optimizer = torch.optim.AdamW(groups, lr=0.05, betas=(0.9, 0.95))
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, fading)
    for step, batch in enumerate(torch.from_numpy(BATCHES)):
        if step == STOP:
            checkpoint = copy.deepcopy({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
        optimizer.zero_grad()
        torch.mean((model(batch[:, :4]) - batch[:, 4:]) ** 2).backward()
        optimizer.step()
        scheduler.step()
    return checkpoint, model.state_dict()


def gap(checkpoint: dict[str, Any], end: dict[str, Any]) -> float:
    """How far the run in Flax ends from torch's, as a share of the way since the checkpoint."""
    start, theirs, ours = to_flax(checkpoint["model"]), to_flax(end), finish_in_flax(resume(checkpoint))
    apart, moved = (optax.tree.norm(optax.tree.sub(theirs, other)) for other in (ours, start))
    return float(apart / moved)


if __name__ == "__main__":
    print(f"Flax ends {gap(*train_in_torch()):.0e} of the way from PyTorch.")
