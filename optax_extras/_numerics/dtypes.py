"""Dtype rules. Every cast is explicit, so that strict promotion never objects."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_extras._base.types import PyTree, Scalar


def dtype_of(leaf: Any) -> np.dtype:
    """The dtype that JAX gives an array, a Python number or a `ShapeDtypeStruct`."""
    return jax.dtypes.canonicalize_dtype(leaf.dtype if hasattr(leaf, "dtype") else type(leaf))


def is_inexact(leaf: Any) -> bool:
    return bool(jnp.issubdtype(dtype_of(leaf), jnp.inexact))


def is_half(leaf: Any) -> bool:
    """Whether `leaf` is a floating array of less than 32 bits."""
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.dtype.itemsize < 4


def has_short_range(dtype: np.dtype) -> bool:
    """Whether a floating dtype overflows and underflows long before float32 does, as float16 does."""
    return bool(jnp.issubdtype(dtype, jnp.floating)) and jnp.finfo(dtype).nexp < 8


def at_least_float32(dtype: np.dtype) -> np.dtype:
    wide_enough = jnp.issubdtype(dtype, jnp.inexact) and dtype.itemsize >= 4
    return dtype if wide_enough else np.dtype(np.float32)


def wider(first: np.dtype, second: np.dtype) -> np.dtype:
    if first == second:
        return first
    return np.promote_types(at_least_float32(first), at_least_float32(second))


@functools.cache
def real_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype of magnitudes: real, and at least float32."""
    return np.finfo(at_least_float32(dtype)).dtype


def cast(array: Any, dtype: np.dtype) -> jax.Array:
    """Converts to `dtype`, and costs nothing to trace where it already has it."""
    if isinstance(array, jax.Array) and array.dtype == dtype and not array.weak_type:
        return array
    if jnp.iscomplexobj(array) and not jnp.issubdtype(dtype, jnp.complexfloating):
        array = jnp.real(array)
    return jnp.asarray(array, dtype)


def like(scalar: Scalar, array: jax.Array) -> float | jax.Array:
    """Makes a factor safe to combine with `array`; Python numbers already are."""
    return scalar if isinstance(scalar, float) else cast(scalar, array.dtype)


def is_zero(scalar: Any) -> bool:
    """Whether a hyperparameter is known, while tracing, to be zero."""
    return isinstance(scalar, float) and scalar == 0


def widened(tree: PyTree) -> PyTree:
    """`tree` with its half-precision leaves in float32."""
    return jax.tree.map(lambda leaf: cast(leaf, np.dtype(np.float32)) if is_half(leaf) else leaf, tree)


def firmly_typed(state: PyTree) -> PyTree:
    """`state` with firm dtypes: a weak one would change at the first step, and retrace."""
    return jax.tree.map(lambda x: cast(x, x.dtype) if getattr(x, "weak_type", False) else x, state)


def abs_squared(array: jax.Array) -> jax.Array:
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        return array.real * array.real + array.imag * array.imag
    return array * array
