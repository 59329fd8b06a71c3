"""Random bits as a hash of each element's position.

`jax.random` spends some hundred operations on an element, which is more than the rest of an
optimizer step. This spends about fifteen, fuses into its consumer, is born sharded, and gives
the same bits however `jit` splits the array.
"""

import math
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_extras._sharding.placement import explicit_sharding
from optax_extras._sharding.splits import WHOLE, Shard


def scramble(bits: jax.Array) -> jax.Array:
    """A bijection of uint32 in which every input bit moves every output bit.

    The shifts and multipliers are those of MurmurHash3's finalizer.
    """
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def random_bits(model: jax.Array, seeds: jax.Array, shard: Shard = WHOLE) -> jax.Array:
    """A uint32 for each element of `model`, from two random uint32 `seeds` and its place in the whole."""
    position, shape = jnp.zeros((), np.uint32), shard.whole_shape(model.shape)
    for axis in range(model.ndim):
        stride = np.uint32(math.prod(shape[axis + 1 :]) % 2**32)
        index = lax.broadcasted_iota(np.uint32, model.shape, axis, out_sharding=explicit_sharding(model))
        if names := shard.axes_of(axis):
            index += lax.axis_index(names).astype(np.uint32) * np.uint32(model.shape[axis] % 2**32)
        position = position + index * stride
    # With one seed, two streams would be the same numbers in another order.
    return scramble(scramble(position ^ seeds[0]) + seeds[1])


class Noise(NamedTuple):
    """One leaf's random numbers at one step."""

    seeds: jax.Array
    shard: Shard

    def like(self, model: jax.Array, bits: int) -> jax.Array:
        """For each element of `model`, the middle of one of 2^bits equal parts of (0, 1)."""
        part = (random_bits(model, self.seeds, self.shard) >> (32 - bits)).astype(np.int32)
        return (part.astype(np.float32) + 0.5) * 2.0**-bits


def seeds_at(count: jax.Array, streams: Sequence[int]) -> jax.Array:
    """Two seeds for each stream, at one step."""
    pairs = np.array([[2 * stream % 2**32, (2 * stream + 1) % 2**32] for stream in streams], np.uint32)
    step = scramble(jnp.asarray(count, np.uint32) + np.uint32(1))
    return scramble(step + scramble(jnp.asarray(pairs.reshape(-1, 2))))


def stream_of(*names: object) -> int:
    return zlib.crc32(repr(names).encode())
