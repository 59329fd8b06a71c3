"""What `accumulate` does with a leaf whose gradient is `None` on this call.

If earlier calls have added to its sum, the `None` counts as zero. If its sum is zero, the leaf
sits the step out, as it would without `accumulate`.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_extras._base.types import Path, PyTree, is_traced
from optax_extras._numerics.dtypes import dtype_of, is_inexact
from optax_extras._sharding.placement import zeros_of
from optax_extras._sharding.splits import on_any_device
from optax_extras._tree import holes, paths
from optax_extras._xla.tracing import switch_or_idle

# Takes the gradients, and for each gap that was filled whether that leaf moves. Gives updates and a state.
Update = Callable[[PyTree, dict[Path, jax.Array]], tuple[PyTree, PyTree]]


def _filled(gradients: PyTree, sums: PyTree, params: PyTree) -> tuple[PyTree, dict[Path, jax.Array]]:
    """`gradients` with zeros for each `None` whose sum may hold something, and whether each does."""
    weights, pending = {entry.path: entry.value for entry in paths.entries(params)}, {}
    structure: Any = jax.tree.structure(gradients, paths.is_entry)
    parts = iter(structure.flatten_up_to(holes.boxed_as(gradients, sums)))

    def zeros(path: Path, total: Any) -> jax.Array | None:
        weight = weights.get(path, total)
        if paths.is_absent(total) or not is_inexact(weight):
            return None
        holds = on_any_device(jnp.any(total != 0))
        # Without `params` this may be an integer leaf, which even an update of 0.0 would round.
        if params is None if is_traced(holds) else not holds:
            return None
        pending[path] = holds
        return jnp.zeros_like(total, dtype_of(weight))

    def fill(entry: paths.Entry) -> PyTree:
        part = next(parts)  # A `None` may stand for a whole layer.
        if entry.value is not None:
            return entry.value
        part = paths.map_entries(lambda leaf: zeros(entry.path + leaf.path, leaf.value), part)
        return part if jax.tree.leaves(part) else None

    return paths.map_entries(fill, gradients), pending


def across_gaps(run: Update, gradients: PyTree, sums: PyTree, params: PyTree) -> tuple[PyTree, PyTree]:
    if not any(leaf is None for leaf in jax.tree.leaves(gradients, paths.is_entry)):
        return run(gradients, {})
    whole, pending = _filled(gradients, sums, params)
    if not any(map(is_traced, pending.values())):
        return run(whole, pending)

    def with_gaps(kinds: Any) -> tuple[PyTree, PyTree]:
        def fill(update: Any, kind: PyTree) -> PyTree:
            return jax.tree.map(zeros_of, kind) if update is None else update

        updates, state = run(gradients, {})
        return jax.tree.map(fill, updates, kinds[0], is_leaf=paths.is_absent), state

    is_idle = ~jnp.stack(list(pending.values())).any()
    return switch_or_idle(is_idle.astype(np.int32), [lambda: run(whole, pending)], with_gaps)
