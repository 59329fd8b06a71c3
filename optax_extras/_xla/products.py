"""Matrix products in forms that a GPU computes in one kernel on its tensor cores."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_extras._base.types import AxisNames
from optax_extras._numerics.dtypes import at_least_float32, cast
from optax_extras._sharding.splits import sum_over_devices
from optax_extras._xla.tracing import traced_once


def product(
    x: jax.Array, y: jax.Array, times: float = 1.0, plus: jax.Array | None = None, summed_over: AxisNames = ()
) -> jax.Array:
    """`times·xy + plus`, computed in at least float32 and rounded once, to the dtype of `x`.

    XLA lets a product's kernel scale its result and add arrays that are in memory already. An array that
    it must first scale or convert costs a kernel of its own, and a pass over the result.
    """
    result = jnp.matmul(x, y, precision="highest", preferred_element_type=at_least_float32(x.dtype))
    result = sum_over_devices(result if times == 1 else times * result, summed_over)
    return cast(result if plus is None else result + plus, x.dtype)


def stored_identity(size: int, dtype: np.dtype, times: float) -> jax.Array:
    """A multiple of the identity for `product` to add. Without the barrier it would not be in memory."""
    return lax.optimization_barrier(times * jnp.eye(size, dtype=dtype))


def _halves(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    upper = lax.reduce_precision(x, 8, 7)  # XLA would remove a cast to bfloat16 and back.
    return upper.astype(jnp.bfloat16), (x - upper).astype(jnp.bfloat16)


def _in_full(x: jax.Array, y: jax.Array, axes: Any) -> jax.Array:
    return jnp.tensordot(x, y, axes, precision="highest")


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def in_three_passes(x: jax.Array, y: jax.Array, axes: Any) -> jax.Array:
    """`tensordot` from the upper and lower bfloat16 halves of float32, which is good to five digits.

    JAX has a preset for this, but on several devices XLA's partitioner replaces it by TensorFloat-32.
    """
    (x_upper, x_lower), (y_upper, y_lower) = _halves(x), _halves(y)
    passes = functools.partial(jnp.tensordot, axes=axes, precision="default", preferred_element_type=x.dtype)
    total = passes(x_upper, y_lower) + passes(x_lower, y_upper)
    # Without the barrier XLA merges products that share an operand, through copies of the others.
    total, x_upper, y_upper = lax.optimization_barrier((total, x_upper, y_upper))
    return total + passes(x_upper, y_upper)


@in_three_passes.defjvp
def _in_three_passes_jvp(axes: Any, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    tangent = _in_full(tangents[0], primals[1], axes) + _in_full(primals[0], tangents[1], axes)
    return in_three_passes(*primals, axes), tangent


@traced_once
def contract(x: jax.Array, y: jax.Array, axes: Any) -> jax.Array:
    """`tensordot` to at least five digits. Full float32 would leave an accelerator's tensor cores idle."""
    full, quick = (functools.partial(way, x, y, axes) for way in (_in_full, in_three_passes))
    if x.dtype != np.float32 or jax.config.jax_default_matmul_precision in ("highest", "float32"):
        return full()
    return lax.platform_dependent(cpu=full, default=quick)
