"""Compiles steps, and times them in turn so that all see the same machine."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

Row = dict[str, Any]
_SHORTEST_SAMPLE = 0.02


@dataclasses.dataclass
class Timed:
    """`run(n)` takes n steps and waits for the last."""

    run: Callable[[int], object]
    compile_seconds: float | None = None
    temporary_bytes: int | None = None
    compiled: Any = None


def compile_step(step: Callable[..., Any], carry: Any, *inputs: Any) -> Timed:
    """`carry = step(carry, *inputs)`, under `jit` with the carry donated."""
    start = time.perf_counter()
    compiled = jax.jit(step, donate_argnums=0, keep_unused=True).lower(carry, *inputs).compile()
    seconds = time.perf_counter() - start

    def run(steps: int) -> None:
        nonlocal carry
        for _ in range(steps):
            carry = compiled(carry, *inputs)
        jax.block_until_ready(carry)

    return Timed(run, seconds, compiled.memory_analysis().temp_size_in_bytes, compiled)


def _seconds(timed: Timed, steps: int) -> float:
    start = time.perf_counter()
    timed.run(steps)
    return (time.perf_counter() - start) / steps


def interleave(contestants: Mapping[str, Timed], repeats: int) -> dict[str, Row]:
    """The median time of a step, and its interquartile range, in milliseconds."""
    batches = {}
    for name, timed in contestants.items():
        timed.run(2)
        batches[name] = max(1, round(_SHORTEST_SAMPLE / _seconds(timed, 1)))
    samples: dict[str, list[float]] = {name: [] for name in contestants}
    generator = np.random.default_rng(0)
    for _ in range(repeats):
        for name in generator.permutation(list(contestants)):  # Nobody always inherits one rival's cache.
            samples[name].append(1e3 * _seconds(contestants[name], batches[name]))
    return {
        name: {"ms": statistics.median(times), "iqr_ms": float(np.subtract(*np.percentile(times, [75, 25])))}
        for name, times in samples.items()
    }


def against(name: str, peer: str, times: Mapping[str, Row]) -> Row:
    ours, theirs = times[name], times[peer]
    peer_times = {f"peer_{key}": value for key, value in theirs.items()}
    return {"step": name, **ours, "peer": peer, **peer_times, "ratio": ours["ms"] / theirs["ms"]}
