"""Random bits as a hash of each element's position.

`jax.random` spends some hundred operations on an element, which is more than the rest of an
optimizer step. This spends about fifteen, fuses into its consumer, is born sharded, and gives
the same bits however `jit` splits the array.
"""

import functools
import math
import operator
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_extras._numerics import rounding
from optax_extras._sharding.placement import explicit_sharding
from optax_extras._sharding.splits import WHOLE, Shard
from optax_extras._xla.separation import flat_position, rows_for_leaves

# 2^32 over the golden ratio. Its multiples spread as evenly as any can.
_GOLDEN = np.uint32(0x9E3779B9)


def scramble(bits: jax.Array) -> jax.Array:
    """A bijection of uint32 in which every input bit moves every output bit.

    The shifts and multipliers are those of MurmurHash3's finalizer.
    """
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def _indices(model: jax.Array, shard: Shard, rows: jax.Array | None = None) -> list[jax.Array]:
    """For each axis, where the elements of `model` lie in the whole leaf. It may hold only some `rows`."""
    indices = []
    for axis in range(model.ndim):
        index = lax.broadcasted_iota(np.uint32, model.shape, axis, out_sharding=explicit_sharding(model))
        if names := shard.axes_of(axis):
            index += lax.axis_index(names).astype(np.uint32) * np.uint32(model.shape[axis] % 2**32)
        indices.append(index)
    if rows is not None:
        indices[0] = jnp.expand_dims(rows.astype(np.uint32), range(1, model.ndim)) + 0 * indices[0]
    return indices


def random_bits(model: jax.Array, seeds: jax.Array, shard: Shard = WHOLE) -> jax.Array:
    """A uint32 for each element of `model`, from two random uint32 `seeds` and its place in the whole."""
    shape, first, second, indices = shard.whole_shape(model.shape), seeds[0], seeds[1], _indices(model, shard)
    # Positions would repeat after 2^32 elements, so the leading axes of a larger array choose new seeds.
    leading = sum(math.prod(shape[axis:]) > 2**32 for axis in range(model.ndim - 1))
    if leading:
        first = scramble(flat_position(indices[:leading], shape[:leading]) ^ first)
        second = scramble(first + second)
    # With one seed, two streams would be the same numbers in another order.
    return scramble(scramble(flat_position(indices[leading:], shape[leading:]) ^ first) + second)


@jax.custom_jvp
def to_bfloat16_at_random(value: jax.Array, seeds: jax.Array) -> jax.Array:
    """Rounds float32 up or down, with the odds that make the mean exact."""
    rounded = rounding.carried(value, np.dtype(jnp.bfloat16), random_bits(value, seeds))
    return jnp.where(jnp.isfinite(value), rounded, value).astype(jnp.bfloat16)


@to_bfloat16_at_random.defjvp
def _to_bfloat16_at_random_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return to_bfloat16_at_random(*primals), tangents[0].astype(jnp.bfloat16)


class Noise(NamedTuple):
    """One leaf's random numbers at one step."""

    seeds: jax.Array
    shard: Shard

    def like(self, model: jax.Array, bits: int) -> jax.Array:
        """For each element of `model`, the middle of one of 2^bits equal parts of (0, 1)."""
        part = (random_bits(model, self.seeds, self.shard) >> (32 - bits)).astype(np.int32)
        return (part.astype(np.float32) + 0.5) * 2.0**-bits

    def rounded(self, value: jax.Array, dtype: np.dtype) -> jax.Array:
        return rounding.rounded(value, dtype, self.like(value, 23))


class StepNoise(NamedTuple):
    """Enough noise to round weights, in a third of the operations, which is what compiling costs.

    `step` is a hash of the step count, and the rest is a bijection of it, so each element has fresh and fair
    odds at every step. Elements that lie far apart may draw alike, which does no harm here.
    """

    step: jax.Array
    stream: jax.Array
    shard: Shard
    rows: jax.Array | None

    @staticmethod
    def seed_of(counts: Sequence[Any]) -> jax.Array:
        return scramble(sum((jnp.asarray(c).astype(np.uint32) for c in counts), jnp.ones((), np.uint32)))

    def rounded(self, value: jax.Array, dtype: np.dtype) -> jax.Array:
        indices = _indices(value, self.shard, self.rows)
        # From a sum over all axes, since XLA would give arithmetic on one index a kernel of its own.
        place = functools.reduce(operator.add, [*indices, self.stream])
        for index in indices[:-1]:
            place = place * _GOLDEN + index
        return rounding.carried(value, dtype, (place ^ self.step) * _GOLDEN)


def seeds_at(count: jax.Array, streams: Sequence[int], leaves: Sequence[Any]) -> list[jax.Array]:
    """Two seeds for the stream of each leaf, at one step."""
    pairs = np.array([[2 * stream % 2**32, (2 * stream + 1) % 2**32] for stream in streams], np.uint32)
    step = scramble(jnp.asarray(count, np.uint32) + np.uint32(1))
    table = scramble(step + scramble(jnp.asarray(pairs.reshape(-1, 2))))
    return list(rows_for_leaves(table, [math.prod(np.shape(leaf)) for leaf in leaves]))


def next_count(count: jax.Array) -> jax.Array:
    """For a count that seeds noise. If it stopped at its largest value, every step would round alike."""
    return jnp.where(count < 2**31 - 1, count + 1, 2**30)


def stream_of(*names: object) -> int:
    return zlib.crc32(repr(names).encode())
