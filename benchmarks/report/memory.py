"""The peak memory of whole training steps, by the compiler's figure and by the device's own."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import optax

from benchmarks import whole_step

HEADER = ("Step", "Compiled", "Peak on the device")
FULL, SHORT = whole_step.Model(8), whole_step.Model(1, 32, 8)


def _in_use(key: str) -> int | None:
    return (jax.devices()[0].memory_stats() or {}).get(key)


def _cells(model: whole_step.Model, tx: optax.GradientTransformation) -> list[str]:
    def filled(shapes: Any) -> Any:
        return jax.tree.map(lambda leaf: jax.numpy.full(leaf.shape, 1e-3, leaf.dtype), shapes)

    held, peak = _in_use("bytes_in_use"), _in_use("peak_bytes_in_use")
    params, batch = filled(model.shapes())
    state, size = tx.init(params), optax.tree.size(params)
    step = jax.jit(whole_step.training_step(tx), donate_argnums=(0, 1)).lower(params, state, batch).compile()
    jax.block_until_ready(step(params, state, batch))
    sizes, reached = step.memory_analysis(), _in_use("peak_bytes_in_use")
    compiled = f"{(sizes.argument_size_in_bytes + sizes.temp_size_in_bytes) / size:.2f}"
    if held is None or reached is None:
        return [compiled, "-"]
    return [compiled, f"{'at most ' * (reached == peak)}{(reached - held) / size:.2f}"]


def rows(model: whole_step.Model) -> Iterator[tuple[str, Callable[[], list[str]]]]:
    """A device's peak cannot be reset, so the smallest step comes first."""
    steps = list(reversed(whole_step.STEPS.items()))
    for name, (tx, _) in steps[1:2] if model == SHORT else steps:
        yield name, functools.partial(_cells, model, tx)
