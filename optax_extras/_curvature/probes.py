"""Random probes of the curvature: signs for the parameters, and labels that are drawn from the model."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_extras._base.types import AxisNames
from optax_extras._engine.noise import indices_of, scramble
from optax_extras._sharding.placement import zeros_like
from optax_extras._sharding.splits import WHOLE, Shard


def checked_key(key: Any) -> jax.Array:
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    if dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) and shape == ():
        return key
    if dtype == np.uint32 and len(shape or ()) == 1:
        return jax.random.wrap_key_data(key)
    raise TypeError(f"`key` must be one random key, such as `jax.random.key(0)`, got {key!r}.")


def draw_seeds(key: jax.Array, samples: int, leaves: int, devices: AxisNames) -> jax.Array:
    """Two seeds for each sample and leaf, the same on all `devices` even if their keys differ."""
    seeds = jax.random.bits(key, (samples, leaves, 2), np.uint32)
    return lax.psum(jnp.where(lax.axis_index(devices) == 0, seeds, 0), devices) if devices else seeds


def _position(indices: Sequence[jax.Array], shape: Sequence[int]) -> jax.Array:
    strides = (np.uint32(math.prod(shape[axis + 1 :]) % 2**32) for axis in range(len(shape)))
    return sum(map(jnp.multiply, indices, strides), jnp.zeros((), np.uint32))


def random_bits(model: jax.Array, seeds: jax.Array, shard: Shard = WHOLE) -> jax.Array:
    """A uint32 for each element of `model`, from two random uint32 `seeds` and its place in the whole.

    An estimate sums over elements, so unlike a rounding it needs them to be independent of each other.
    """
    shape, (first, second), indices = shard.whole_shape(model.shape), seeds, indices_of(model, shard)
    # Positions would repeat after 2^32 elements, so the leading axes of a larger array choose new seeds.
    leading = sum(math.prod(shape[axis:]) > 2**32 for axis in range(model.ndim - 1))
    if leading:
        first = scramble(_position(indices[:leading], shape[:leading]) ^ first)
        second = scramble(first + second)
    # With one seed, two streams would be the same numbers in another order.
    return scramble(scramble(_position(indices[leading:], shape[leading:]) ^ first) + second)


@jax.jit
def _signs(leaf: jax.Array, seeds: jax.Array) -> jax.Array:
    bits = random_bits(leaf, seeds)

    def sign(bit: int) -> jax.Array:
        one = zeros_like(leaf, leaf.dtype) + 1
        return jnp.where(bits & np.uint32(1 << bit) == 0, one, -one)

    # The two parts of a complex number are two coordinates, each with its own sign.
    return sign(31) + 1j * sign(15) if jnp.iscomplexobj(leaf) else sign(31)


def probe(leaves: Sequence[jax.Array], seeds: jax.Array, splits: Sequence[AxisNames]) -> list[jax.Array]:
    """Random signs with the type of each leaf. Each shard of a split leaf draws its own."""
    probes = []
    for index, (leaf, axes) in enumerate(zip(leaves, splits, strict=True)):
        shard = scramble(lax.axis_index(axes).astype(np.uint32)) if axes else np.uint32(0)
        probes.append(_signs(leaf, seeds[index] ^ shard))
    return probes


def _uniform(bits: jax.Array, dtype: np.dtype) -> jax.Array:
    """In (0, 1), and finest near 0."""
    return jnp.minimum((bits.astype(dtype) + 0.5) * 2.0**-32, 1 - 2.0**-24)


def _softmax_error(logits: jax.Array, seeds: jax.Array, shard: Shard) -> jax.Array:
    # Of waiting times that are exponential at the rates exp(logits), each is shortest with its softmax.
    waits = -jnp.log1p(-_uniform(random_bits(logits, seeds, shard), logits.dtype))
    labels = jnp.argmax(jax.nn.log_softmax(logits) - jnp.log(waits), -1, keepdims=True)
    classes = jax.lax.broadcasted_iota(labels.dtype, logits.shape, logits.ndim - 1)
    return jax.nn.softmax(logits) - (classes == labels).astype(logits.dtype)


def _gaussian_error(means: jax.Array, seeds: jax.Array, shard: Shard) -> jax.Array:
    centred = 2 * _uniform(random_bits(means, seeds, shard), means.dtype) - 1
    return 2**0.5 * jax.lax.erf_inv(jnp.maximum(centred, 2.0**-23 - 1))


# The gradient that a drawn label sends back into the outputs. Its covariance is the likelihood's Hessian.
SAMPLED_ERRORS = {"softmax": _softmax_error, "gaussian": _gaussian_error}
