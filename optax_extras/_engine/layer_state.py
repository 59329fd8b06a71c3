"""First values of a rule's statistics: arrays for each layer, kept by path, and never rounded."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_extras._base.types import Axes, PyTree
from optax_extras._engine.leaves import Leaves
from optax_extras._numerics.dtypes import at_least_float32, cast, dtype_of, is_inexact, real_dtype
from optax_extras._sharding import boxes, placement, scattering
from optax_extras._sharding.splits import Shard
from optax_extras._tree.paths import Entry
from optax_extras._tree.stacks import lengths, other_axes
from optax_extras._xla.tracing import traced_once


def as_field(leaves: Leaves, arrays: dict[str, PyTree]) -> Any:
    # `optax.tree.map_params` calls `init` without leaves. An array tells it that this is one field.
    return arrays or leaves.scalar(0)


def whole_zeros(leaf: Any, shard: Shard, shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
    """Zeros that every device of `leaf` holds whole."""
    zeros = jnp.zeros(shape, dtype) + placement.replicated(0, dtype, leaf)
    return placement.vary_over(
        zeros, tuple(a for a in placement.varying_axes(leaf) if a not in scattering.cutting_axes(shard))
    )


def for_each_layer(entry: Entry, shard: Shard, stacked: Axes, value: jax.Array) -> Any:
    """`value`, with floats as precise as the leaf. Outside `shard_map`, it splits as the layers do."""
    leaf, dtype = entry.value, real_dtype(dtype_of(entry.value))
    if placement.manual_axes() or shard.by_dimension or not stacked:
        zeros = whole_zeros(leaf, shard, lengths(shard.whole_shape(np.shape(leaf)), stacked), dtype)
    else:
        zeros = placement.zeros_like(leaf, dtype).sum(other_axes(stacked, np.ndim(leaf)))
    dtype = np.promote_types(dtype, np.complex64) if jnp.iscomplexobj(value) else dtype
    zeros, value = (cast(array, dtype if is_inexact(value) else value.dtype) for array in (zeros, value))
    array = jnp.expand_dims(zeros, range(-value.ndim, 0)) + lax.broadcast(value, zeros.shape)
    return boxes.boxed_by_layer(entry, stacked, array)


def squares(entry: Entry, shard: Shard, stacked: Axes, axis: int, *, identity: bool) -> Any:
    """For each layer, zeros or the identity for one axis. Outside `shard_map` it is split if the leaf is."""
    leaf, within = entry.value, other_axes(stacked, np.ndim(entry.value))
    shape = lengths(shard.whole_shape(np.shape(leaf)), (*stacked, within[axis], within[axis]))
    # They are real until the end, since XLA aborts on a complex sum over devices.
    named, real = _named_axes(entry, within[axis], within), real_dtype(dtype_of(leaf))
    if placement.manual_axes() or shard.by_dimension:
        zeros = whole_zeros(leaf, shard, shape, real)
    else:
        zeros = _split_squares(placement.zeros_like(leaf, real), stacked, within[axis], named, shape)
    array = zeros + jnp.broadcast_to(jnp.eye(shape[-1], dtype=real), shape) if identity else zeros
    array = cast(array, at_least_float32(dtype_of(leaf)))
    return array if named is None else boxes.boxed_like(entry.box, np.ndim(leaf), (*stacked, *named), array)


def _named_axes(entry: Entry, axis: int, within: Axes) -> tuple[int | None, ...] | None:
    """For a leaf in a box, the axes whose names split a square's rows and columns. Each can take only one."""
    shape = np.shape(entry.value)
    if (names := boxes.names_of(entry.box, len(shape))) is None:
        return None
    fitting = [a for a in within if names[a] and boxes.surely_fits(entry.box, shape[axis], shape[a])]
    return (*sorted(fitting, key=lambda a: (a != axis, -shape[a])), None, None)[:2]


@traced_once
def _split_squares(
    zeros: jax.Array, stacked: Axes, axis: int, named: Any, shape: tuple[int, ...]
) -> jax.Array:
    within = other_axes(stacked, zeros.ndim)
    if (sharding := placement.explicit_sharding(zeros)) is not None:
        mesh, shard = sharding.mesh, Shard(tuple(scattering.named_axes(sharding.spec)))
        if named is None:
            shard = scattering.shard_beside(shard.transposed((*stacked, *within)), len(stacked), shape, mesh)
        else:
            shard = Shard(tuple(() if a is None else shard.axes_of(a) for a in (*stacked, *named)))
        origin = jax.sharding.reshard(zeros.sum(), sharding.update(spec=jax.P()))
        wanted = sharding.update(spec=scattering.partition_spec(shard, mesh.explicit_axes))
        return jnp.broadcast_to(origin, shape, out_sharding=wanted)

    # An Auto mesh hands a split on only to what is computed from the leaf.
    def line(along: int | None) -> jax.Array:
        kept = (*stacked, *([] if along is None else [along]))
        values = zeros.transpose(*kept, *other_axes(kept, zeros.ndim)).sum(range(len(kept), zeros.ndim))
        common = 1 if along is None else math.gcd(zeros.shape[along], shape[-1])
        return jnp.repeat(values.reshape(*shape[:-2], common, -1).sum(-1), shape[-1] // common, -1)

    rows, *columns = map(line, named or (axis, *(other for other in within if other != axis)))
    return jnp.expand_dims(rows, -1) + jnp.expand_dims(sum(columns[1:], columns[0]), -2)
