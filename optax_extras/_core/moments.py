"""Running averages, their bias correction, and schedules."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from optax_extras._core.dtypes import abs_squared, cast, is_zero, like
from optax_extras._core.kernels import kernel
from optax_extras._core.leaves import Step
from optax_extras._core.types import Scalar, ScalarOrSchedule

# Stands in for a decay rate of 0, whose logarithm is infinite. Its powers vanish even in float64.
_NO_MEMORY = 1e-30


def log_decay(decay: Scalar, dtype: np.dtype) -> jax.Array:
    """log(decay). A Python number is never rounded first: float32 holds 0.99999 to 0.1% of 1 - b."""
    if isinstance(decay, float):
        return jnp.asarray(math.log(max(decay, _NO_MEMORY)), dtype)
    return jnp.log(jnp.maximum(cast(decay, dtype), _NO_MEMORY))


def bias_correction(decay: Scalar, count: jax.Array, dtype: np.dtype) -> jax.Array:
    """1 / (1 - decay**count), without the cancellation of that formula."""
    return -1 / jnp.expm1(count.astype(dtype) * log_decay(decay, dtype))


@kernel
def average(decay: Scalar, old: jax.Array, value: jax.Array) -> jax.Array:
    """One step of an exponential moving average, in the dtype of `value`."""
    return like(decay, value) * cast(old, value.dtype) + like(1 - decay, value) * value


def advance_averages(
    step: Step, decay: Scalar, olds: Sequence[jax.Array], values: Sequence[jax.Array]
) -> list[jax.Array]:
    """The averages to store. Later arithmetic should read these, so XLA can update in place."""
    return [step.commit(average(decay, old, value), old) for old, value in zip(olds, values, strict=True)]


def squares(values: Sequence[jax.Array]) -> list[jax.Array]:
    return [abs_squared(value) for value in values]


def corrected(moment: jax.Array, correction: Scalar, eps_root: Scalar = 0.0) -> jax.Array:
    value = moment * like(correction, moment)
    return value if is_zero(eps_root) else value + like(eps_root, value)


def divide(numerator: jax.Array, root: jax.Array, eps: Scalar) -> jax.Array:
    """numerator / (root + eps). An eps of 0 becomes the smallest possible root, so 0/0 gives 0."""
    tiny = float(np.finfo(root.dtype).tiny)
    if isinstance(eps, float):
        denominator = root + (eps if eps >= tiny else math.sqrt(tiny))
    else:
        denominator = root + jnp.where(eps >= tiny, cast(eps, root.dtype), math.sqrt(tiny))
    if jnp.iscomplexobj(numerator):
        return numerator * cast(1 / denominator, numerator.dtype)
    return numerator / cast(denominator, numerator.dtype)


@kernel
def adaptive_step(
    mu: jax.Array, nu: jax.Array, first: Scalar, second: Scalar, eps_root: Scalar, eps: Scalar
) -> jax.Array:
    """first·mu / (√(second·nu + eps_root) + eps)."""
    return divide(corrected(mu, first), jnp.sqrt(corrected(nu, second, eps_root)), eps)


def scheduled(name: str, value: ScalarOrSchedule, count: jax.Array, dtype: np.dtype) -> Scalar:
    """The value of a number or a schedule after `count` steps."""
    result = value(count) if callable(value) else value
    if np.shape(result) != ():
        raise ValueError(f"the schedule `{name}` must give one number, got shape {np.shape(result)}.")
    return float(result) if isinstance(result, int | float) else cast(result, dtype)
