"""torch's fused AdamW and Muon, and pytorch-optimizer's Adan, Lamb, AdaHessian and SOAP."""

import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from benchmarks.language_model import HEAD_WIDTH
from benchmarks.speed.timing import Timed

_IN_PYTORCH_OPTIMIZER = {"adan": "Adan", "lamb": "Lamb", "adahessian": "AdaHessian", "soap": "SOAP"}
_OPTIONS = {"lr": 1e-3, "weight_decay": 0.01}


def _device() -> str | None:
    """JAX's device, if torch can use it."""
    return {"cpu": "cpu", "gpu": "cuda" if torch.cuda.is_available() else None}.get(jax.default_backend())


def _tensor(array: Any) -> torch.Tensor:
    return torch.tensor(np.array(array), device=_device())


def _optimizers(name: str, weights: dict[str, torch.Tensor]) -> list[torch.optim.Optimizer]:
    if name in _IN_PYTORCH_OPTIMIZER:
        factory = getattr(importlib.import_module("pytorch_optimizer"), _IN_PYTORCH_OPTIMIZER[name])
        return [factory(list(weights.values()), **_OPTIONS)]
    hidden = {k: w for k, w in weights.items() if w.ndim == 2 and not k.endswith(("embedding", "scales"))}
    if name == "adamw":
        return [torch.optim.AdamW(weights.values(), **_OPTIONS, fused=True)]
    muon = torch.optim.Muon(hidden.values(), **_OPTIONS, adjust_lr_fn="match_rms_adamw")
    return [muon, *_optimizers("adamw", {k: w for k, w in weights.items() if k not in hidden})]


def _timed(name: str, weights: dict[str, torch.Tensor], backward: Callable[[], None], **extra: Any) -> Timed:
    optimizers = _optimizers(name, weights)

    def run(steps: int) -> None:
        for _ in range(steps):
            backward()
            for optimizer in optimizers:
                optimizer.step(**extra)
        if _device() == "cuda":
            torch.cuda.synchronize()

    return Timed(run)


def _exists(name: str) -> bool:
    if name in _IN_PYTORCH_OPTIMIZER:
        return bool(_device() and importlib.util.find_spec("pytorch_optimizer"))
    return bool(_device()) and (name == "adamw" or (name == "muon" and hasattr(torch.optim, "Muon")))


def torch_peer(name: str, params: dict[str, Any], grads: dict[str, Any]) -> dict[str, Timed]:
    """The peer of `name`, if there is one that runs on JAX's device."""
    if not _exists(name):
        return {}
    weights = {key: torch.nn.Parameter(_tensor(leaf)) for key, leaf in params.items()}
    for key, weight in weights.items():
        weight.grad = _tensor(grads[key])
    extra = {"hessian": [w.grad.abs() + 0.01 for w in weights.values()]} if name == "adahessian" else {}
    return {"torch": _timed(name, weights, lambda: None, **extra)}


def _layer(x: torch.Tensor, weights: dict[str, torch.Tensor]) -> torch.Tensor:
    weights = {key: weight.bfloat16() for key, weight in weights.items()}
    normed = functional.layer_norm(x, x.shape[1:]) * weights["scales"][0]
    heads = ((normed @ weights[key]).view(1, len(x), -1, HEAD_WIDTH) for key in ("query", "key", "value"))
    mixed = functional.scaled_dot_product_attention(*(head.transpose(1, 2) for head in heads), is_causal=True)
    x = x + mixed.transpose(1, 2).reshape(x.shape) @ weights["out"]
    normed = functional.layer_norm(x, x.shape[1:]) * weights["scales"][1]
    return x + functional.gelu(normed @ weights["up"], approximate="tanh") @ weights["down"]


def torch_training(name: str, params: dict[str, Any], tokens: jax.Array) -> dict[str, Timed]:
    """A whole step of `language_model` in eager torch, with its layers apart."""
    if not _exists(name):
        return {}
    stacks, ids = params["layers"], _tensor(tokens).long()
    layers = [
        {k: torch.nn.Parameter(_tensor(v[i])) for k, v in stacks.items()} for i in range(len(stacks["up"]))
    ]
    weights = {f"{i}/{key}": weight for i, layer in enumerate(layers) for key, weight in layer.items()}
    weights["embedding"] = torch.nn.Parameter(_tensor(params["embedding"]))

    def backward() -> None:
        for weight in weights.values():
            weight.grad = None
        embedding = weights["embedding"].bfloat16()
        x = embedding[ids[:-1]]
        for layer in layers:
            x = checkpoint(_layer, x, layer, use_reentrant=False)
        logits = functional.layer_norm(x, x.shape[1:]) @ embedding.T
        functional.cross_entropy(logits.float(), ids[1:]).backward()

    return {"torch": _timed(name, weights, backward)}
