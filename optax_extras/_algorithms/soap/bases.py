"""Orthonormal bases of a Gram matrix. Where a basis is arbitrary, its derivative is taken to be 0."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from optax_extras._xla.decompositions import descending_eigenvectors, q_factor


def _distinct(sizes: jax.Array) -> jax.Array:
    return jnp.abs(sizes) > 16 * jnp.finfo(sizes.dtype).eps * jnp.max(jnp.abs(sizes))


def _times(*matrices: jax.Array) -> jax.Array:
    """A derivative is traced later than its function, so each of its products states its own precision."""
    return functools.reduce(functools.partial(jnp.matmul, precision="highest"), matrices)


def _basis(decompose: Callable[[jax.Array], jax.Array], matrix: jax.Array, sample: jax.Array) -> jax.Array:
    """Decomposes `matrix` over the largest of `sample`, which changes no basis and keeps squares in range.

    A matrix that is not finite gives NaN, without a decomposition: on a TPU, `eigh` would never return.
    A solver that fails on a finite one gives NaN, or columns that are not of unit length. The identity then
    takes their place, and later refreshes find the basis.
    """
    is_finite, largest = jnp.isfinite(sample).all(), jnp.max(jnp.abs(sample))
    basis = decompose(jnp.where(is_finite, matrix / jnp.where(largest > 0, largest, 1), 0))
    is_solved = jnp.all(jnp.abs(jnp.linalg.norm(basis, axis=0) - 1) < 1e-3)
    basis = jnp.where(is_solved, basis, jnp.eye(len(matrix), dtype=basis.dtype))
    return jnp.where(is_finite, basis, jnp.nan)


@jax.custom_jvp
def eigenvectors(gram: jax.Array) -> jax.Array:
    """As columns, the largest eigenvalue's first."""
    # A Gram matrix has its largest element on the diagonal, and is finite if that is.
    return _basis(descending_eigenvectors, gram, jnp.diagonal(gram))


@eigenvectors.defjvp
def _eigenvectors_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    q = eigenvectors(*primals)
    values = jnp.sum(q.conj() * _times(primals[0], q), 0).real
    gaps = values[None, :] - values[:, None]
    inverse = jnp.where(_distinct(gaps), 1 / jnp.where(_distinct(gaps), gaps, 1), 0)
    return q, _times(q, inverse * _times(q.conj().T, tangents[0], q))


@jax.custom_jvp
def orthonormalized(columns: jax.Array) -> jax.Array:
    """The Q of a square matrix's QR decomposition."""
    return _basis(q_factor, columns, columns)


@orthonormalized.defjvp
def _orthonormalized_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    q = orthonormalized(*primals)
    r = jnp.triu(_times(q.conj().T, primals[0]))
    decided = _distinct(jnp.diagonal(r))
    r += jnp.diag(jnp.where(decided, 0, 1))
    turn = jax.lax.linalg.triangular_solve(r, _times(q.conj().T, tangents[0]))
    below = jnp.tril(turn * decided[None, :], -1)
    return q, _times(q, below - below.conj().T)
