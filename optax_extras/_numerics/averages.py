"""What the algorithms' formulas are written in: running averages, roots and quotients."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_extras._base.types import Scalar
from optax_extras._numerics.dtypes import cast, is_zero

# Stands in for a decay rate of 0, whose logarithm is infinite. Its powers vanish even in float64.
_NO_MEMORY = 1e-30


def average(decay: Any, old: jax.Array, value: jax.Array) -> jax.Array:
    """One step of an exponential moving average."""
    return decay * old + (1 - decay) * value


def capped(value: jax.Array, terms: int = 1) -> jax.Array:
    """`value`, small enough that so many of its squares add up in range: about 1e18 for one in float32."""
    if jnp.iscomplexobj(value):
        return jax.lax.complex(capped(value.real, terms), capped(value.imag, terms))
    largest = math.sqrt(float(np.finfo(value.dtype).max) / terms) / 16
    return jnp.clip(value, -largest, largest)


def unless_infinite(moment: jax.Array, gradient: jax.Array) -> jax.Array:
    """`moment`, or NaN. An infinite gradient is wrong and not just large, which a cap must not hide."""
    return moment + 0 * gradient


def log_decay(decay: Scalar, dtype: np.dtype) -> jax.Array:
    """log(decay). A Python number is never rounded first: float32 holds 0.99999 to 0.1% of 1 - b."""
    if isinstance(decay, float):
        return jnp.asarray(math.log(max(decay, _NO_MEMORY)), dtype)
    return jnp.log(jnp.maximum(cast(decay, dtype), _NO_MEMORY))


def bias_correction(decay: Scalar, t: jax.Array) -> jax.Array:
    """1 / (1 - decay**t), without the cancellation of that formula."""
    return -1 / jnp.expm1(t * log_decay(decay, t.dtype))


@jax.custom_jvp
def _constant_at_zero(value: jax.Array) -> jax.Array:
    return value


_constant_at_zero.defjvps(lambda tangent, _, value: jnp.where(value == 0, 0, tangent))


def root(squares: jax.Array, eps_root: Scalar = 0.0, power: Scalar = 1.0) -> jax.Array:
    """(√(squares + eps_root))^power. At 0 it hands back no gradient, where that would be infinite."""
    squares = _constant_at_zero(squares if is_zero(eps_root) else squares + eps_root)
    return jnp.sqrt(squares) if isinstance(power, float) and power == 1 else squares ** (power / 2)


def safe_sqrt(value: jax.Array) -> jax.Array:
    """A square root whose derivative at 0 is 0, in forward mode too."""
    return jnp.where(value == 0, 0, jnp.sqrt(jnp.where(value == 0, 1, value)))


def divide(numerator: jax.Array, size: jax.Array, eps: Scalar) -> jax.Array:
    """numerator / (size + eps). An eps of 0 becomes the smallest possible root, so 0/0 gives 0."""
    tiny = float(np.finfo(size.dtype).tiny)
    if isinstance(eps, float):
        denominator = size + (eps if eps >= tiny else math.sqrt(tiny))
    else:
        denominator = size + jnp.where(eps >= tiny, eps, math.sqrt(tiny))
    return numerator * (1 / denominator) if jnp.iscomplexobj(numerator) else numerator / denominator


def reached(count: jax.Array, limit: int) -> jax.Array:
    """Whether an int32 counter has come to `limit`, which may be too large for it ever to."""
    return count >= limit if limit < 2**31 else jnp.zeros_like(count, bool)
