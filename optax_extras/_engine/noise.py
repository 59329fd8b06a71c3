"""Random bits as a hash of each element's position.

`jax.random` spends some hundred operations on an element, which is more than the rest of an
optimizer step. This spends about fifteen, fuses into its consumer, is born sharded, and gives
the same bits however `jit` splits the array.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_extras._sharding.placement import explicit_sharding


def scramble(bits: jax.Array) -> jax.Array:
    """A bijection of uint32 in which every input bit moves every output bit.

    The shifts and multipliers are those of MurmurHash3's finalizer.
    """
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def random_bits(model: jax.Array, seeds: jax.Array) -> jax.Array:
    """A uint32 for each element of `model`, from two random uint32 `seeds`."""
    position = jnp.zeros((), np.uint32)
    for axis in range(model.ndim):
        stride = np.uint32(math.prod(model.shape[axis + 1 :]) % 2**32)
        index = lax.broadcasted_iota(np.uint32, model.shape, axis, out_sharding=explicit_sharding(model))
        position = position + index * stride
    # With one seed, two streams would be the same numbers in another order.
    return scramble(scramble(position ^ seeds[0]) + seeds[1])
