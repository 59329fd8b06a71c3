"""Half-precision weights: rounding them at random, and the byte that extends one to 24 bits.

Every value here is a float32, and every gap a power of two. Nothing relies on a cast to half precision
and back, which an accelerator's compiler may drop.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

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


def _whole_at_random(value: jax.Array, noise: jax.Array) -> jax.Array:
    below = jnp.floor(value)
    return jnp.where(value - below > noise, below + 1, below)


def rounded(value: jax.Array, dtype: np.dtype, noise: jax.Array) -> jax.Array:
    """A neighbour of `value` in `dtype`, with the odds that keep the mean. `noise` is uniform in [0, 1)."""
    gap = _gap(value, dtype)
    return _whole_at_random(_in_units(value, gap), noise) * gap


def carried(value: jax.Array, dtype: np.dtype, random: jax.Array) -> jax.Array:
    """The same for a finite value, by the leading bits of a `random` uint32.

    Added to the bits that `dtype` lacks, they carry into the others with just those odds.
    """
    info = jnp.finfo(dtype)
    lacking, shift = np.finfo(np.float32).nmant - info.nmant, None
    if float(info.tiny) > _TINY:  # Subnormal numbers have the gap of the smallest normal ones.
        shift = jnp.where(jnp.abs(value) < float(info.tiny), jnp.sign(value) * float(info.tiny), 0)
    bits = lax.bitcast_convert_type(value if shift is None else value + shift, np.uint32)
    bits = (bits + (random >> (32 - lacking))) & np.uint32(2**32 - 2**lacking)
    value = lax.bitcast_convert_type(bits, np.float32)
    return value if shift is None else value - shift


def nearest(value: jax.Array, dtype: np.dtype) -> jax.Array:
    gap = _gap(value, dtype)
    return jnp.where(jnp.isfinite(value), jnp.round(_in_units(value, gap)) * gap, value)


def low_byte_of(value: jax.Array, dtype: np.dtype, noise: jax.Array) -> jax.Array:
    """How far `value` lies above the nearest weight, in 256ths of a gap, rounded at random."""
    units = _whole_at_random(_in_units(value, _gap(value, dtype, 256)), noise)
    return (units - jnp.floor((units + 128) / 256) * 256).astype(np.int8)


def low_byte_beside(weight: jax.Array, value: jax.Array, dtype: np.dtype) -> jax.Array:
    """The low byte that takes a given weight nearest to `value`."""
    units = jnp.round(_in_units(value - weight, _gap(value, dtype, 256)))
    return jnp.clip(jnp.where(jnp.isfinite(units), units, 0), -128, 127).astype(np.int8)


def weight_of(value: jax.Array, low_byte: jax.Array, dtype: np.dtype) -> jax.Array:
    """The weight that goes with the low byte of `value`."""
    unit = _gap(value, dtype, 256)
    return jnp.floor((_in_units(value, unit) - low_byte.astype(np.float32) + 128) / 256) * 256 * unit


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
