"""Scatters a batch of layers over the devices, so that each holds some of them whole, and gathers it."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from optax_extras._base.types import Axes, AxisNames
from optax_extras._sharding.placement import manual_axes, vary_over, varying_axes
from optax_extras._sharding.splits import WHOLE, Shard, ShardSpec, tracks_variation


def _own_places(share: int, axes: AxisNames) -> jax.Array:
    return lax.axis_index(axes) * share + jnp.arange(share, dtype=jnp.int32)


def own_part(array: jax.Array, dimension: int, axes: AxisNames) -> jax.Array:
    """This device's share of an array that all hold whole. Zeros fill a share that falls short."""
    places = _own_places(-(-array.shape[dimension] // lax.axis_size(axes)), axes)
    return jnp.take(array, places, dimension, mode="fill", fill_value=0)


def all_parts(part: jax.Array, dimension: int, axes: AxisNames, size: int) -> jax.Array:
    """Undoes `own_part`. It is a sum, since a gather would make room for the filling too."""
    part = jnp.moveaxis(part, dimension, 0)
    whole = jnp.zeros((size, *part.shape[1:]), part.dtype)
    whole = whole.at[_own_places(len(part), axes)].set(part, mode="drop")
    return jnp.moveaxis(lax.psum(whole, axes), 0, dimension)


def _dimension(shard: Shard, axis: str) -> int | None:
    return next((d for d, axes in enumerate(shard.by_dimension) if axis in axes), None)


def scatter_layers(batch: jax.Array, shard: Shard, axes: AxisNames) -> jax.Array:
    """Some whole layers of `batch`, of whose every layer this device holds the part `shard`."""
    for axis in axes:
        if (dimension := _dimension(shard, axis)) is None:
            batch = own_part(batch, 0, (axis,))
        else:
            filling = [(0, -len(batch) % lax.axis_size(axis))] + [(0, 0)] * (batch.ndim - 1)
            batch = vary_over(jnp.pad(batch, filling), (axis,) if tracks_variation(axis) else ())
            batch = lax.all_to_all(batch, axis, 0, 1 + dimension, tiled=True)
    return batch


def gather_layers(batch: jax.Array, shard: Shard, axes: AxisNames, count: int) -> jax.Array:
    """Undoes `scatter_layers`, for a batch of `count` layers."""
    for turn, axis in reversed(list(enumerate(axes))):
        before = -(-count // math.prod(map(lax.axis_size, axes[:turn])))
        if (dimension := _dimension(shard, axis)) is None:
            batch = all_parts(batch, 0, (axis,), before)
        else:
            batch = lax.all_to_all(batch, axis, 1 + dimension, 0, tiled=True)[:before]
    return batch


def cutting_axes(shard: Shard) -> AxisNames:
    """The axes that split a layer, in the order in which its parts are joined: neighbours first."""
    return tuple(axis for axes in shard.by_dimension for axis in reversed(axes))


def copied_over(inputs: Any) -> AxisNames:
    """The axes along which `shard_map` knows all `inputs` to be copies."""
    differing = {axis for array in jax.tree.leaves(inputs) for axis in varying_axes(array)}
    return tuple(axis for axis in manual_axes() if axis not in differing and tracks_variation(axis))


def scatter_axes(shard: Shard, count: int, free: Iterable[str]) -> AxisNames:
    """The axes that cut the layers, and then as many of the `free` ones as there are layers for."""
    axes = cutting_axes(shard)
    for axis in free:
        if axis not in axes and count > math.prod(map(lax.axis_size, axes)) and lax.axis_size(axis) > 1:
            axes += (axis,)
    return axes


def named_axes(spec: Any) -> list[AxisNames]:
    return [() if part is None else part if isinstance(part, tuple) else (part,) for part in spec]


def likely_shard(leaf: jax.Array, stacked: Axes, hint: ShardSpec) -> Shard:
    """How `jit` splits a leaf. An Auto axis does not say, so it goes where a `hint` puts it.

    Without one it gets the layers, or else a free dimension.
    """
    sharding = jax.typeof(leaf).sharding
    if manual_axes() or sharding.mesh.size <= 1:
        return WHOLE
    parts, sizes = named_axes(sharding.spec), list(sharding.shard_shape(leaf.shape))
    places: dict[str, Iterable[int]] = dict.fromkeys(sharding.mesh.auto_axes, range(leaf.ndim))
    if isinstance(hint, jax.P):
        named = enumerate(named_axes(hint)[: leaf.ndim])
        places = {axis: [d] for d, axes in named for axis in axes if axis in places}
    for axis, dimensions in places.items():
        devices = sharding.mesh.shape[axis]
        if fitting := [d for d in dimensions if sizes[d] % devices == 0]:
            chosen = min(fitting, key=lambda d: 0 if d in stacked else 1 + len(parts[d]))
            parts[chosen] += (axis,)
            sizes[chosen] //= devices
    return Shard(tuple(parts))


def shard_beside(shard: Shard, layer_axes: int, shape: Sequence[int], mesh: Any) -> Shard:
    """For an array that a leaf keeps for each layer: the same layers, and its rows cut as often."""
    if len(shape) == layer_axes:
        return Shard(shard.by_dimension[:layer_axes])
    axes = cutting_axes(shard.after(layer_axes))[::-1]
    fits = shape[layer_axes] % math.prod(mesh.shape[axis] for axis in axes) == 0
    rest = [()] * (len(shape) - layer_axes - 1)
    return Shard((*shard.by_dimension[:layer_axes], axes if fits else (), *rest))


def partition_spec(shard: Shard, among: Sequence[str]) -> jax.P:
    return jax.P(*(tuple(axis for axis in axes if axis in among) or None for axes in shard.by_dimension))
