"""The random bits of every stochastic rounding, as a hash of the step and of each element's position.

`jax.random` spends some hundred operations on an element, which is more than the rest of an optimizer
step. This spends about ten, fuses into its consumer, is born sharded, and gives the same bits however `jit`
splits the array.
"""

import functools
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
from optax_extras._xla.fusion import as_operand

# 2^32 over the golden ratio. Its multiples spread as evenly as any can.
_GOLDEN = np.uint32(0x9E3779B9)
# From Steele and Vigna's search for multipliers whose successive products look independent.
_NEXT_DRAW = 0x93D765DD


def scramble(bits: jax.Array) -> jax.Array:
    """A bijection of uint32 in which every input bit moves every output bit.

    The shifts and multipliers are those of MurmurHash3's finalizer.
    """
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def indices_of(model: jax.Array, shard: Shard, rows: jax.Array | None = None) -> list[jax.Array]:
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


def seed_of(*counts: Any) -> jax.Array:
    """A hash of the step, from the counts that say which one it is."""
    return scramble(sum((jnp.asarray(count).astype(np.uint32) for count in counts), jnp.ones((), np.uint32)))


def next_count(count: jax.Array) -> jax.Array:
    """For a count that seeds noise. If it stopped at its largest value, every step would round alike."""
    return jnp.where(count < 2**31 - 1, count + 1, 2**30)


class Noise(NamedTuple):
    """One leaf's random bits at one step.

    They are a bijection of `seed`, so each element has fresh and fair odds at every step. Elements that lie
    far apart may draw alike, which does no harm to a rounding.
    """

    seed: jax.Array
    stream: jax.Array
    shard: Shard
    rows: jax.Array | None
    multiplier: np.uint32

    @classmethod
    def of(
        cls, seed: jax.Array, path: Sequence[str], shard: Shard = WHOLE, rows: Any = None, draw: int = 0
    ) -> "Noise":
        """A weight takes draw 0 and its moments the next ones, which cost only a multiplication more."""
        multiplier = np.uint32(int(_GOLDEN) * pow(_NEXT_DRAW, draw, 2**32) % 2**32)
        return cls(seed, as_operand(zlib.crc32(repr(path).encode())), shard, rows, multiplier)

    def bits(self, model: jax.Array) -> jax.Array:
        """A uint32 for each element of `model`. Its leading bits are the best mixed."""
        indices = indices_of(model, self.shard, self.rows)
        # From a sum over all axes, since XLA would give arithmetic on one index a kernel of its own.
        place = functools.reduce(operator.add, [*indices, self.stream])
        for index in indices[:-1]:
            place = place * _GOLDEN + index
        # With the seed any later, elements whose places differ in few bits would round alike at every step.
        mixed = (place ^ self.seed) * _GOLDEN
        return (mixed ^ (mixed >> 15)) * self.multiplier

    def uniform(self, model: jax.Array, bits: int) -> jax.Array:
        """For each element of `model`, the middle of one of 2^`bits` equal parts of the range 0 to 1."""
        return (self.bits(model) >> (32 - bits)).astype(np.float32) * 2.0**-bits + 2.0 ** -(bits + 1)

    def rounded(self, value: jax.Array, dtype: np.dtype, extra_bits: int = 0) -> jax.Array:
        """A neighbour in `dtype` of a float32 `value`, with the odds that keep the mean."""
        return jnp.where(
            jnp.isfinite(value), rounding.at_random(value, dtype, self.bits(value), extra_bits), value
        )


@jax.custom_jvp
def to_bfloat16_at_random(value: jax.Array, noise: Noise) -> jax.Array:
    return noise.rounded(value, np.dtype(jnp.bfloat16)).astype(jnp.bfloat16)


@to_bfloat16_at_random.defjvp
def _to_bfloat16_at_random_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return to_bfloat16_at_random(*primals), tangents[0].astype(jnp.bfloat16)
