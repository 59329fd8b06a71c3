"""What the rounding of half-precision weights adds to the time that a step takes to compile."""

import time

import jax
import optax

import optax_extras as ox
from benchmarks import reporting
from benchmarks.plan import h100
from benchmarks.speed.optimizers import OPTIONS

_LAYER = [(2048, 6144), (2048, 2048), (2048, 8192), (8192, 2048), (2048,), (2048,)]
_SHAPES = [(32_768, 2048), *_LAYER * 12]
_ROUNDS = 5
_CLIPPED = ox.adamw(**OPTIONS, max_grad_norm=1.0)
STEPS = {
    "Clipped AdamW": _CLIPPED,
    "AdamW": ox.adamw(**OPTIONS),
    "Clipped AdamW in with_stochastic_rounding": ox.with_stochastic_rounding(_CLIPPED),
}


def seconds(tx: optax.GradientTransformation, dtype: str) -> float:
    """The CPU time of all threads, from tracing to the finished plan."""
    params = {f"{index}": jax.ShapeDtypeStruct(shape, dtype) for index, shape in enumerate(_SHAPES)}
    params, state = h100.placed((params, jax.eval_shape(tx.init, params)), h100.mesh(1))
    jax.clear_caches()
    start = time.process_time()
    h100.plan_step(tx, params, state)
    return time.process_time() - start


def main() -> None:
    rows = []
    for name, tx in STEPS.items():
        rounds = [(seconds(tx, "float32"), seconds(tx, "bfloat16")) for _ in range(_ROUNDS)]
        full, half = map(min, zip(*rounds, strict=True))
        rows.append([name, f"{full:.1f}", f"{half:.1f}", f"{half / full:.2f}"])
    title = f"CPU seconds to compile for one H100, with {len(_SHAPES)} leaves; the least of {_ROUNDS}"
    reporting.print_table(title, ["Step", "float32", "bfloat16", "Ratio"], rows)
