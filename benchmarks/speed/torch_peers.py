"""torch's fused AdamW, and pytorch-optimizer's Adan, Lamb and AdaHessian."""

import importlib.util
from typing import Any

import jax
import numpy as np
import torch

from benchmarks.speed.timing import Timed

_IN_PYTORCH_OPTIMIZER = {"adan": "Adan", "lamb": "Lamb", "adahessian": "AdaHessian"}


def torch_peer(name: str, params: dict[str, Any], grads: dict[str, Any]) -> dict[str, Timed]:
    """The peer of `name`, if there is one that runs on JAX's device."""
    device = {"cpu": "cpu", "gpu": "cuda" if torch.cuda.is_available() else None}.get(jax.default_backend())
    installed = name in _IN_PYTORCH_OPTIMIZER and importlib.util.find_spec("pytorch_optimizer")
    if device is None or not (name == "adamw" or installed):
        return {}
    weights = [torch.nn.Parameter(torch.tensor(np.array(leaf), device=device)) for leaf in params.values()]
    for weight, gradient in zip(weights, grads.values(), strict=True):
        weight.grad = torch.tensor(np.array(gradient), device=device)
    if name == "adamw":
        optimizer = torch.optim.AdamW(weights, 1e-3, weight_decay=0.01, fused=True)
    else:
        factory = getattr(importlib.import_module("pytorch_optimizer"), _IN_PYTORCH_OPTIMIZER[name])
        optimizer = factory(weights, lr=1e-3, weight_decay=0.01)
    extra = {"hessian": [weight.grad.abs() + 0.01 for weight in weights]} if name == "adahessian" else {}

    def run(steps: int) -> None:
        for _ in range(steps):
            optimizer.step(**extra)
        if device == "cuda":
            torch.cuda.synchronize()

    return {"torch": Timed(run)}
