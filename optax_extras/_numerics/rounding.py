"""Half-precision weights: rounding them at random, and the byte that extends one to 24 bits.

Every value here is a float32, and every gap a power of two. Nothing relies on a cast to half precision
and back, which an accelerator's compiler may drop.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_extras._numerics.dtypes import has_short_range

_TINY = float(np.finfo(np.float32).tiny)


def _gap(value: jax.Array, dtype: np.dtype, parts: int = 1) -> jax.Array:
    """The distance between the numbers of `dtype` on either side of `value`, divided by `parts`."""
    info = jnp.finfo(dtype)
    exponent = lax.bitcast_convert_type(value, np.uint32) & np.uint32(0x7F800000)
    power_of_two = lax.bitcast_convert_type(exponent, np.float32)
    smallest = max(float(info.smallest_subnormal) / parts, _TINY)
    return jnp.maximum(power_of_two * (float(info.eps) / parts), smallest)


def _in_units(value: jax.Array, power_of_two: jax.Array) -> jax.Array:
    """Their quotient, by negating the exponent: a GPU's division need not be exact."""
    negated = np.uint32(0x7F000000) - lax.bitcast_convert_type(power_of_two, np.uint32)
    return value * lax.bitcast_convert_type(negated, np.float32)


def at_random(value: jax.Array, dtype: np.dtype, random: jax.Array, extra_bits: int = 0) -> jax.Array:
    """A neighbour of a finite `value` in `dtype`, or in one with `extra_bits` more, that keeps the mean.

    The leading bits of a `random` uint32 choose it.
    """
    if has_short_range(dtype):  # Its subnormal numbers all have one gap, which float32's bits do not show.
        gap = _gap(value, dtype, 2**extra_bits)
        below = jnp.floor(units := _in_units(value, gap))
        return jnp.where((units - below) * 2**24 > (random >> 8).astype(np.float32), below + 1, below) * gap
    # Added to the bits that the dtype lacks, they carry into the others with just the right odds.
    lacking = np.finfo(np.float32).nmant - jnp.finfo(dtype).nmant - extra_bits
    bits = lax.bitcast_convert_type(value, np.uint32) + (random >> (32 - lacking))
    return lax.bitcast_convert_type(bits & np.uint32(2**32 - 2**lacking), np.float32)


def nearest(value: jax.Array, dtype: np.dtype) -> jax.Array:
    gap = _gap(value, dtype)
    return jnp.where(jnp.isfinite(value), jnp.round(_in_units(value, gap)) * gap, value)


def parted(value: jax.Array, dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
    """For a value of 24 bits: the nearest weight, and how far it lies above that in 256ths of a gap."""
    unit = _gap(value, dtype, 256)
    units = _in_units(value, unit)
    whole = jnp.floor((units + 128) / 256) * 256
    return whole * unit, (units - whole).astype(np.int8)


def low_byte_beside(weight: jax.Array, value: jax.Array, dtype: np.dtype) -> jax.Array:
    """The low byte that takes a given weight nearest to `value`."""
    units = jnp.round(_in_units(value - weight, _gap(value, dtype, 256)))
    return jnp.clip(jnp.where(jnp.isfinite(units), units, 0), -128, 127).astype(np.int8)


def joined(weight: jax.Array, low_byte: jax.Array, dtype: np.dtype) -> jax.Array:
    """The value that a weight and its low byte stand for."""
    units = low_byte.astype(np.float32)
    # The gap is halved just inside a power of two, so take it on the side where the value lies.
    unit = _gap(weight + units * (jnp.abs(weight) * 2.0**-20), dtype, 256)
    return jnp.where(jnp.isfinite(weight), weight + units * unit, weight)


def rounds_to(value: jax.Array, weight: jax.Array, dtype: np.dtype) -> jax.Array:
    """Whether `weight` is a nearest number of `dtype`."""
    smaller = jnp.minimum(jnp.abs(value), jnp.abs(weight)).astype(np.float32)
    return jnp.abs(value - weight) <= 0.51 * jnp.maximum(_gap(smaller, dtype), 1e-37).astype(weight.dtype)
