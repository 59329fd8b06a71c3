"""The memory that whole training steps need on one H100."""

from typing import Any

import jax
import optax

from benchmarks import reporting, whole_step
from benchmarks.plan import h100

# The quick form plans fewer layers, and only the steps that each depend on another trick.
_QUICK = {"float32 sums, guard, clip", "bfloat16 sums, guard, clip", "Muon, stochastic rounding"}


def memory(step: Any, tx: optax.GradientTransformation, params: Any, batch: Any) -> int:
    inputs = h100.placed((params, jax.eval_shape(tx.init, params), batch), h100.mesh(1))
    return h100.plan(step, *inputs, donate_argnums=(0, 1)).memory


def main(quick: bool) -> list[str]:
    model, rows = whole_step.Model(6) if quick else whole_step.Model(), []
    params, batch = model.shapes()
    for name, (tx, most) in whole_step.STEPS.items():
        if not quick or name in _QUICK:
            needed = memory(whole_step.training_step(tx), tx, params, batch) / optax.tree.size(params)
            rows.append([name, round(needed, 2), most])
    title = f"Whole steps of {model.layers} unrolled layers of width {model.width} on one H100"
    reporting.print_table(title, ["Step", "Bytes for each parameter", "Limit"], rows)
    return [
        f"{name}: {needed} bytes, over the limit of {most}" for name, needed, most in rows if needed > most
    ]
