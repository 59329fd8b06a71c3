"""Norms that are right in half precision and across devices. No leaf is ever flattened."""

import collections
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from optax_extras._core.dtypes import abs_squared, cast
from optax_extras._core.kernels import LARGE, kernel
from optax_extras._core.shards import explicit_sharding, vary_like
from optax_extras._core.types import AxisNames

# The terms in a block of a sum, by what it takes to get one. The partial sums need scratch memory,
# so long blocks are lean; but a long block of long formulas is no longer vectorised.
STORED, CHEAP, COSTLY = 1, 16, 8


def block_axis(array: jax.Array, block: int, layer_axes: int = 0) -> int | None:
    """An axis of a large leaf that can be cut into blocks without cutting across a shard."""
    # A GPU fuses a plain sum with its operand by itself, and blocks would only add kernels.
    if array.size < LARGE or block == STORED or jax.default_backend() != "cpu":
        return None
    # Under `jit` the sharding is not known yet, so allow for a split over every device.
    devices = max(jax.device_count(), jax.typeof(array).sharding.mesh.size)
    unit = block << (devices - 1).bit_length()
    # Blocks of whole rows vectorise best, so the last axis is the last resort.
    axes = [*reversed(range(layer_axes, array.ndim - 1)), array.ndim - 1]
    return next((axis for axis in axes if axis >= layer_axes and array.shape[axis] % unit == 0), None)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _sum_fused(squares: jax.Array, axis: int) -> jax.Array:
    # On CPU a plain sum goes to a library that needs its whole operand in memory. The `abs`
    # changes no value, but keeps this sum in one loop with whatever computes the operand.
    zero = vary_like(jnp.zeros((), squares.dtype), squares)
    return lax.reduce(squares, zero, lambda total, term: total + lax.abs(term), (axis,))


@_sum_fused.defjvp
def _sum_fused_jvp(
    axis: int, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    return _sum_fused(primals[0], axis), tangents[0].sum(axis)


@kernel
def sum_of_squares(array: jax.Array, layer_axes: int = 0, block: int = CHEAP) -> jax.Array:
    """This device's sum over all axes after `layer_axes`.

    On CPU a large array is summed in blocks, so that one which is computed never has to be written out.
    """
    squares = abs_squared(array)
    axis = block_axis(array, block, layer_axes)
    if axis is not None:
        shape = (*array.shape[:axis], array.shape[axis] // block, block, *array.shape[axis + 1 :])
        sharding = explicit_sharding(array)
        if sharding is not None:
            spec = tuple(sharding.spec)
            sharding = sharding.update(spec=PartitionSpec(*spec[: axis + 1], None, *spec[axis + 1 :]))
        squares = _sum_fused(lax.reshape(squares, shape, out_sharding=sharding), axis + 1)
    return jnp.sum(squares, tuple(range(layer_axes, array.ndim)))


def sum_over_devices(value: jax.Array, axes: AxisNames) -> jax.Array:
    return lax.psum(value, axes) if axes else value


def mean_over_devices(value: jax.Array, axes: AxisNames) -> jax.Array:
    return lax.pmean(value, axes) if axes else value


def global_sum_of_squares(
    arrays: Sequence[jax.Array], axes: Sequence[AxisNames], dtype: np.dtype
) -> jax.Array:
    """The sum over all leaves and devices, where `axes` split each leaf: replicas count once."""
    groups = collections.defaultdict(list)
    for array, names in zip(arrays, axes, strict=True):
        groups[names].append(cast(sum_of_squares(array), dtype))
    total = jnp.zeros((), dtype)
    for names, sums in groups.items():
        total += sum_over_devices(jnp.stack(sums).sum(), names)
    return total


def safe_sqrt(value: jax.Array) -> jax.Array:
    """A square root whose derivative at 0 is 0, not infinite."""
    is_zero = value == 0
    return jnp.where(is_zero, 0, jnp.sqrt(jnp.where(is_zero, 1, value)))
