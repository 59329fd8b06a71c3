"""Decompositions of a square matrix, in the forms that each platform's own routines need."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from optax_extras._sharding.placement import varying_axes

# Above this many rows a TPU changes its method for `eigh`, and a GPU's batched QR is the slower one.
_SMALL = 256
# Far above float32's least number, with room for a sum of squares below its greatest.
_LIFT = 2.0**50


def _usual_eigenvectors(matrix: jax.Array) -> jax.Array:
    return jnp.linalg.eigh(matrix)[1]


def _by_jacobi(matrix: jax.Array) -> jax.Array:
    return lax.linalg.eigh(matrix, implementation=lax.linalg.EighImplementation.JACOBI)[0]


def _ascending_eigenvectors(matrix: jax.Array) -> jax.Array:
    """A TPU's method for large matrices has loops that fail the checks of a user's `shard_map`."""
    if len(matrix) <= _SMALL or not varying_axes(matrix):
        return _usual_eigenvectors(matrix)
    return lax.platform_dependent(matrix, tpu=_by_jacobi, default=_usual_eigenvectors)


def _q(matrix: jax.Array) -> jax.Array:
    return jnp.linalg.qr(matrix * _LIFT)[0]


def _q_with_a_floor(matrix: jax.Array) -> jax.Array:
    """XLA's QR and cuBLAS's do not rescale what is left of a column, and fail where its squares underflow.

    The rare rows of a table decay through every size, so lifting them is not enough. What this adds is 2²⁶
    times smaller than float32's rounding of the largest element.
    """
    return _q(matrix + jnp.eye(len(matrix), dtype=matrix.dtype) / _LIFT)


@jax.custom_batching.custom_vmap
def _q_of_a_large_matrix(matrix: jax.Array) -> jax.Array:
    return _q_with_a_floor(matrix)


@_q_of_a_large_matrix.def_vmap
def _one_at_a_time(layers: int, _: Any, batch: jax.Array) -> tuple[jax.Array, bool]:
    """jaxlib takes a GPU's kernel for small matrices if there are at most 128 rows for each layer.

    Otherwise it goes through the layers itself, without the copies that a loop of ours makes.
    """
    if batch.shape[-1] // layers <= 128:
        return lax.map(_q_of_a_large_matrix, batch), True
    return jax.vmap(_q_with_a_floor)(batch), True


def q_factor(matrix: jax.Array) -> jax.Array:
    """The Q of a QR decomposition, for elements of at most 1."""
    on_gpu = _q_with_a_floor if len(matrix) <= _SMALL else _q_of_a_large_matrix
    return lax.platform_dependent(matrix, cpu=_q, cuda=on_gpu, rocm=on_gpu, default=_q_with_a_floor)


def descending_eigenvectors(matrix: jax.Array) -> jax.Array:
    """Where rows differ greatly in size, cuSOLVER's eigenvectors can be far from orthogonal.

    A QR decomposition mends that, and changes orthogonal ones only in sign. LAPACK's need none.
    """
    vectors = _ascending_eigenvectors(matrix)[:, ::-1]
    return lax.platform_dependent(vectors, cpu=lambda vectors: vectors, default=q_factor)
