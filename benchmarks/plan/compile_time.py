"""How long the steps that round at random take to compile, beside optax's AdamW on the same weights."""

import statistics
import time
from typing import Any

import jax
import optax

import optax_extras as ox
from benchmarks import reporting
from benchmarks.plan import h100
from benchmarks.speed.optimizers import MATCHES, SMALL

_LAYER = [(2048, 6144), (2048, 2048), (2048, 8192), (8192, 2048), (2048,), (2048,)]
_PARAMS = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in [(32_768, 2048), *_LAYER * 24]]
_ROUNDS = 3
_ADAMW, _PEER = MATCHES["adamw"].ours, "optax.adamw"
# Each step, and the multiple of optax's time that it aims to stay below. Times vary too much for a limit.
STEPS = {
    _PEER: (MATCHES["adamw"].peer, 1),
    "AdamW": (_ADAMW, 2.6),
    "AdamW in with_stochastic_rounding": (ox.with_stochastic_rounding(_ADAMW), 2.6),
    "AdamW in 6 bytes": (SMALL["adamw, 6 bytes"].ours, 10),
    "AdamW in 7 bytes": (SMALL["adamw, 7 bytes"].ours, 10),
}


def seconds(tx: optax.GradientTransformation) -> float:
    """The CPU time of all threads, from tracing to optimized machine code."""

    def step(params: Any, state: Any, grads: Any) -> Any:
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params, state = h100.placed((_PARAMS, jax.eval_shape(tx.init, _PARAMS)), h100.mesh(1))
    jax.clear_caches()
    start = time.process_time()
    jax.jit(step, donate_argnums=(0, 1)).lower(params, state, params).compile()
    return time.process_time() - start


def main() -> None:
    rounds = [{name: seconds(tx) for name, (tx, _) in STEPS.items()} for _ in range(_ROUNDS)]
    times = {name: statistics.median(each[name] for each in rounds) for name in STEPS}
    rows = [
        [name, f"{times[name]:.1f}", f"{times[name] / times[_PEER]:.1f}", aim]
        for name, (_, aim) in STEPS.items()
    ]
    title = f"CPU seconds to compile for one H100, with {len(_PARAMS)} bfloat16 leaves; medians of {_ROUNDS}"
    reporting.print_table(title, ["Step", "Seconds", "Over optax's", "Aim"], rows)
