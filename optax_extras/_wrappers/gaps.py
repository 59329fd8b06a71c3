"""What `accumulate` does with a leaf whose gradient is `None` on this call.

If earlier calls have added to its sum, the `None` counts as zero. If its sum is zero, the leaf
sits the step out, as it would without `accumulate`.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_extras._base.traces import is_traced
from optax_extras._base.types import Path, PyTree
from optax_extras._engine.context import both
from optax_extras._engine.step import Step
from optax_extras._engine.storage import is_slot
from optax_extras._numerics.dtypes import dtype_of, is_inexact
from optax_extras._sharding.splits import max_over_all_devices
from optax_extras._tree import paths


def filled(gradients: PyTree, sums: PyTree, params: PyTree) -> tuple[PyTree, set[Path]]:
    """`gradients` with zeros for each `None` whose sum may hold something, and the paths of those."""
    if not any(leaf is None for leaf in jax.tree.leaves(gradients, paths.is_entry)):
        return gradients, set()
    weights, gaps = {entry.path: entry.value for entry in paths.entries(params)}, set()
    structure: Any = jax.tree.structure(gradients, paths.is_entry)
    parts = iter(structure.flatten_up_to(sums))

    def zeros(path: Path, total: Any) -> jax.Array | None:
        weight = weights.get(path, total)
        if paths.is_absent(total) or not is_inexact(weight) or not (is_traced(total) or np.any(total)):
            return None
        gaps.add(path)
        return jnp.zeros_like(total, dtype_of(weight))

    def fill(entry: paths.Entry) -> PyTree:
        part = next(parts)  # A `None` may stand for a whole layer.
        if entry.value is not None:
            return entry.value
        part = paths.map_entries(lambda leaf: zeros(entry.path + leaf.path, leaf.value), part)
        return part if jax.tree.leaves(part) else None

    return paths.map_entries(fill, gradients), gaps


def rest_idle_leaves(step: Step, gaps: set[Path], sums: list[Any], new: PyTree, old: PyTree) -> PyTree:
    """Stops each leaf in `gaps` whose sum is zero, and gives `new` with that leaf's part as in `old`."""
    if not gaps:
        return new
    active = {}
    for index, (entry, total) in enumerate(zip(step.entries, sums, strict=True)):
        if entry.path in gaps:
            active[entry.path] = max_over_all_devices(jnp.any(total != 0).astype(np.int32)) > 0
            step.moves[index] = both(step.moves[index], active[entry.path])
    shapes, olds = (
        {entry.path: np.shape(entry.value) for entry in step.entries},
        iter(jax.tree.leaves(old, is_slot)),
    )

    def choose(entry: paths.Entry) -> Any:
        # An array in a state belongs to the leaf whose path ends its own.
        before, ends = next(olds), (entry.path[start:] for start in range(len(entry.path) + 1))
        owner = next((end for end in ends if end in shapes), None)
        if owner not in active or np.shape(entry.value) != shapes[owner]:
            return entry.value
        return jax.tree.map(lambda *pair: jnp.where(active[owner], *pair), entry.value, before)

    return paths.map_entries(choose, new, is_slot)
