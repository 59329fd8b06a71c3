"""Our steps and a whole training step, timed beside optax's and torch's."""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import optax_extras as ox
from benchmarks import language_model, whole_step
from benchmarks.plan import costs
from benchmarks.speed import matrices
from benchmarks.speed.optimizers import MATCHES, OPTIONS, SMALL, timed_step
from benchmarks.speed.timing import Timed, compile_step, interleave
from benchmarks.speed.trees import filled, transformer

HEADER = (
    "Step",
    "Time, ms",
    "Roofline, ms",
    "optax, ms",
    "Its roofline, ms",
    "Ours over optax's",
    "Eager torch, ms",
)


class Size(NamedTuple):
    layers: int
    width: int
    vocabulary: int
    tokens: int
    repeats: int


FULL, SHORT = Size(4, 1024, 16_384, 4096, 9), Size(1, 128, 256, 32, 3)


def _torch(function: str, *arguments: Any) -> dict[str, Timed]:
    if not importlib.util.find_spec("torch"):
        return {}
    return getattr(importlib.import_module("benchmarks.speed.torch_peers"), function)(*arguments)


def _peer_muon(stacked: int = 0) -> optax.GradientTransformation:
    """In half precision wherever ours iterates in it."""
    return matrices.peer(stacked, "float32" if jax.default_backend() == "cpu" else "bfloat16")


def _roofline(timed: Timed, steps: int) -> str:
    """One of the steps takes each expensive branch, and the others do not."""
    if jax.default_backend() == "tpu":  # Its programs are written in other terms.
        return "-"
    dearest, cheapest = (costs.of(timed.compiled, branch).roofline for branch in (max, min))
    return f"{1e3 * (dearest + (steps - 1) * cheapest) / steps:.3g}"


def _cells(contestants: dict[str, Timed], repeats: int, steps: int = 1) -> list[str]:
    times = interleave(contestants, repeats)
    shown = {name: f"{row['ms'] / steps:.3g} ± {row['iqr_ms'] / steps:.2g}" for name, row in times.items()}
    pairs = [
        cell for name in ("ours", "optax") for cell in (shown[name], _roofline(contestants[name], steps))
    ]
    return [*pairs, f"{times['ours']['ms'] / times['optax']['ms']:.2f}", shown.get("torch", "-")]


def _update(size: Size, name: str, ours: Any, peer: Any, dtype: str = "float32") -> list[str]:
    shapes = transformer(size.layers, size.vocabulary, size.width)
    inputs = [filled(shapes, dtype, seed) for seed in range(2)]
    contestants = {"ours": timed_step(ours, *inputs), "optax": timed_step(peer, *inputs)}
    if dtype == "float32":
        contestants |= _torch("torch_peer", name, *inputs)
    if name == "soap":
        return _cells({key: matrices.ten_steps(timed) for key, timed in contestants.items()}, 3, steps=10)
    return _cells(contestants, size.repeats)


def _training(size: Size) -> list[str]:
    shapes = language_model.shapes(size.layers, size.width, size.vocabulary, "float32")
    params = jax.tree.map(lambda leaf: filled({"": leaf.shape}, leaf.dtype, 0)[""], shapes)
    tokens = jax.random.randint(jax.random.key(0), (size.tokens + 1,), 0, size.vocabulary)

    def timed(tx: optax.GradientTransformation) -> Timed:
        step = whole_step.training_step(tx, language_model.loss)
        start = jax.tree.map(jnp.copy, params), tx.init(params)
        return compile_step(lambda carry, tokens: step(*carry, tokens), start, tokens)

    options = {"stacked": ox.by_path({"layers/*": 1}), "input_axes": ox.by_path({"*/scales": None})}
    contestants = {"ours": timed(ox.muon(**OPTIONS, **options)), "optax": timed(_peer_muon(stacked=1))}
    return _cells(contestants | _torch("torch_training", "muon", params, tokens), size.repeats)


def rows(size: Size) -> Iterator[tuple[str, Callable[[], list[str]]]]:
    """Each row's name, and what measures it. SOAP is last, since it can compile for minutes."""
    update, adamw = functools.partial(functools.partial, _update, size), MATCHES["adamw"]
    yield "AdamW in float32", update("adamw", adamw.ours, adamw.peer)
    small = SMALL["adamw, 7 bytes"].ours
    yield "AdamW in 7 bytes, beside optax's in bfloat16", update("adamw", small, adamw.peer, "bfloat16")
    yield "Muon", update("muon", matrices.MUON, _peer_muon())
    yield f"A whole training step with Muon, on {size.tokens:,} tokens", functools.partial(_training, size)
    yield "SOAP, the mean of ten steps, beside optax's Muon", update("soap", matrices.SOAP, _peer_muon())
