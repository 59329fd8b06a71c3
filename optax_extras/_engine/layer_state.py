"""First values of a rule's statistics: arrays for each layer, filed by path, and never rounded."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_extras._base.types import Axes, PyTree
from optax_extras._engine.leaves import Leaves
from optax_extras._numerics.dtypes import cast, dtype_of, is_inexact, real_dtype
from optax_extras._sharding import dealing, placement
from optax_extras._sharding.splits import Shard
from optax_extras._tree.stacks import lengths, other_axes
from optax_extras._xla.tracing import kernel


def filed(leaves: Leaves, arrays: dict[str, PyTree]) -> Any:
    # `optax.tree.map_params` calls `init` without leaves. An array tells it that this is one field.
    return arrays or leaves.scalar(0)


def whole_zeros(leaf: Any, shard: Shard, shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
    """Zeros that every device of `leaf` holds whole."""
    zeros = jnp.zeros(shape, dtype) + placement.replicated(0, dtype, leaf)
    return placement.vary_over(
        zeros, tuple(a for a in placement.varying_axes(leaf) if a not in dealing.cutting_axes(shard))
    )


def for_each_layer(leaf: Any, shard: Shard, stacked: Axes, value: jax.Array) -> jax.Array:
    """`value`, with floats as precise as the leaf. Outside `shard_map`, it splits as the layers do."""
    dtype = real_dtype(dtype_of(leaf))
    if placement.manual_axes() or shard.by_dimension or not stacked:
        zeros = whole_zeros(leaf, shard, lengths(shard.whole_shape(np.shape(leaf)), stacked), dtype)
    else:
        zeros = placement.zeros_like(leaf, dtype).sum(other_axes(stacked, np.ndim(leaf)))
    dtype = np.promote_types(dtype, np.complex64) if jnp.iscomplexobj(value) else dtype
    zeros, value = (cast(array, dtype if is_inexact(value) else value.dtype) for array in (zeros, value))
    return jnp.expand_dims(zeros, range(-value.ndim, 0)) + lax.broadcast(value, zeros.shape)


def square_zeros(leaf: Any, shard: Shard, stacked: Axes, axis: int, dtype: np.dtype) -> jax.Array:
    """For each layer, a square as long as one axis of it. Outside `shard_map` it is split if the leaf is."""
    order, axis = (*stacked, *other_axes(stacked, np.ndim(leaf))), len(stacked) + axis
    shape = lengths(shard.whole_shape(np.shape(leaf)), (*stacked, order[axis], order[axis]))
    if placement.manual_axes() or shard.by_dimension:
        return whole_zeros(leaf, shard, shape, dtype)
    return _split_squares(placement.zeros_like(leaf, dtype).transpose(order), len(stacked), axis, shape)


@kernel
def _split_squares(zeros: jax.Array, layer_axes: int, axis: int, shape: tuple[int, ...]) -> jax.Array:
    if (sharding := placement.explicit_sharding(zeros)) is not None:
        mesh = sharding.mesh
        shard = dealing.shard_beside(Shard(tuple(dealing.named_axes(sharding.spec))), layer_axes, shape, mesh)
        origin = jax.sharding.reshard(zeros.sum(), sharding.update(spec=jax.P()))
        wanted = sharding.update(spec=dealing.partition_spec(shard, mesh.explicit_axes))
        return jnp.broadcast_to(origin, shape, out_sharding=wanted)

    # An Auto mesh hands a split on only to what is computed from the leaf.
    def line(along: int) -> jax.Array:
        values = zeros.sum([other for other in range(layer_axes, zeros.ndim) if other != along])
        common = math.gcd(values.shape[-1], shape[-1])
        return jnp.repeat(values.reshape(*shape[:-2], common, -1).sum(-1), shape[-1] // common, -1)

    columns: Any = sum(line(other) for other in range(layer_axes, zeros.ndim) if other != axis)
    return jnp.expand_dims(line(axis), -1) + jnp.expand_dims(columns, -2)
