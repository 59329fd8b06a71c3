"""Stochastic rounding of half-precision weights, without which their small steps would be lost.

The stage that applies the learning rate lists such leaves in `Context.unrounded`. Their updates then stay in
float32 until the outermost node calls `rounded`, so that each is rounded once, and last.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_extras._base.types import PyTree
from optax_extras._engine.context import Context, Unrounded
from optax_extras._engine.noise import Noise, seed_of
from optax_extras._engine.shard_specs import shard_specs_of
from optax_extras._engine.slots import slot_of
from optax_extras._numerics.dtypes import cast, has_short_range
from optax_extras._numerics.rounding import at_random
from optax_extras._sharding.placement import split_like, varying_axes
from optax_extras._sharding.splits import WHOLE, split_of
from optax_extras._tree import paths
from optax_extras._tree.rows import SparseRows, flatten_rows
from optax_extras._xla import fusion
from optax_extras._xla.tracing import traced_once

_FLOAT32 = np.dtype(np.float32)


@jax.custom_jvp
def with_slope_of(value: jax.Array, smooth: jax.Array) -> jax.Array:
    """Rounding makes stairs, whose derivative is taken to be that of the smooth step."""
    return value


with_slope_of.defjvps(None, lambda tangent, *_: tangent)


@traced_once
def rounded_update(weight: Any, change: jax.Array, dtype: np.dtype, noise: Noise) -> jax.Array:
    """The update that takes `weight` to a neighbour of `weight + change`, with odds that keep the mean."""
    weight = cast(weight, _FLOAT32)
    change = split_like(cast(change, _FLOAT32), weight)
    exact = weight + change
    # A weight that no longer fits its dtype takes its step as it would without us.
    fits = jnp.abs(exact) <= float(jnp.finfo(dtype).max)
    return with_slope_of(jnp.where(fits, at_random(exact, dtype, noise.bits(exact)) - weight, change), change)


def round_later(
    context: Context, entries: Iterable[paths.Entry], counts: Sequence[Any], hidden: Iterable[Any] = ()
) -> bool:
    """Lists those of the parameters that need it, and tells if any do. `hidden` are nodes that hold them."""
    if context.unrounded is None:
        return False
    halves, specs = context.held.halves(entries), dict(shard_specs_of(hidden))
    for path, dtype in halves.items():
        context.unrounded.setdefault(path, Unrounded(dtype, tuple(counts), specs.get(path)))
    return bool(halves)


def rounded(updates: PyTree, params: PyTree, context: Context, *, is_last: bool = True) -> PyTree:
    """The listed updates in their own dtypes. If nothing changes them later, they are rounded first."""
    listed, weights = context.unrounded or {}, {entry.path: entry.value for entry in paths.entries(params)}
    specs = {path: spec for path, spec in shard_specs_of(context.nodes()) if isinstance(spec, jax.P)}
    steps: dict[tuple[int, ...], jax.Array] = {}

    def finished(entry: paths.Entry) -> Any:
        if entry.path not in listed or paths.is_absent(entry.value):
            return entry.value
        dtype, counts, spec, result_dtype = listed[entry.path]
        weight, rows, change = weights[entry.path], None, entry.value
        if isinstance(change, SparseRows):
            rows, change = flatten_rows(change, np.shape(weight), entry.name)
        # Before a stage that needs float16, a tiny update is itself rounded at random, or it would be 0.
        if is_last or has_short_range(result_dtype):
            if (key := tuple(map(id, counts))) not in steps:
                steps[key] = seed_of(*counts)
            shard, model = WHOLE, weight if varying_axes(weight) or rows is not None else change
            if isinstance(spec := specs.get(entry.path, spec), jax.P):  # Else every shard draws alike.
                shard = split_of(model, entry.name, spec).shard(np.ndim(weight), entry.name)
            noise = Noise.of(steps[key], entry.path, shard, rows, draw=0 if is_last else -1)
            start = slot_of(weight, rows).load()
            change = rounded_update(start if is_last else jnp.zeros_like(start), change, dtype, noise)
        change = fusion.cast_after_select(change, result_dtype)
        return change if rows is None else SparseRows(rows, change)

    return paths.map_entries(finished, updates)
