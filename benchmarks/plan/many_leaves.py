"""What lowers the number of kernels for a model of many small leaves, on one H100."""

from collections import Counter
from typing import Any

import jax
import optax

from benchmarks import reporting
from benchmarks.plan import h100
from benchmarks.speed.optimizers import MATCHES
from benchmarks.speed.trees import TREES, Shapes

_FUSION = {"xla_gpu_experimental_enable_horizontal_fusion": True}
_LEAVES = TREES["150-leaves"]
_STACKED = {str(shape): (count, *shape) for shape, count in Counter(_LEAVES.values()).items()}


def _cell(tx: Any, shapes: Shapes, **compiler_options: bool) -> str:
    params = {name: jax.ShapeDtypeStruct(shape, "float32") for name, shape in shapes.items()}
    params, state = h100.placed((params, jax.eval_shape(tx.init, params)), h100.mesh(1))
    plan = h100.plan_step(tx, params, state, compiler_options=compiler_options)
    return f"{plan.kernels} ({plan.traffic / h100.held(params):.0f})"


def main() -> None:
    adamw = MATCHES["adamw"].ours
    steps = {
        "adamw": (adamw, _LEAVES),
        "lamb": (MATCHES["lamb"].ours, _LEAVES),
        "adamw in optax.flatten": (optax.flatten(adamw), _LEAVES),
        "adamw, stacked by shape": (adamw, _STACKED),
    }
    rows = [[name, _cell(*step), _cell(*step, **_FUSION)] for name, step in steps.items()]
    title = "Kernels (bytes moved for each parameter) on 150 small leaves"
    reporting.print_table(title, ["Step", "By default", "With horizontal fusion"], rows)
