"""Orthonormal bases of a Gram matrix. Where a basis is arbitrary, its derivative is taken to be 0."""

from typing import Any

import jax
import jax.numpy as jnp


def near_one(gram: jax.Array) -> jax.Array:
    """`gram` over its largest element, which changes no basis, and keeps their squares in range."""
    largest = jax.lax.stop_gradient(jnp.max(jnp.abs(gram)))
    return gram / jnp.where(largest > 0, largest, 1)


def _distinct(sizes: jax.Array) -> jax.Array:
    return jnp.abs(sizes) > 16 * jnp.finfo(sizes.dtype).eps * jnp.max(jnp.abs(sizes))


@jax.custom_jvp
def eigenvectors(gram: jax.Array) -> jax.Array:
    """As columns, the largest eigenvalue's first."""
    return jnp.linalg.eigh(gram)[1][:, ::-1]


@eigenvectors.defjvp
def _eigenvectors_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    q = eigenvectors(*primals)
    values = rayleigh_quotients(primals[0], q)
    gaps = values[None, :] - values[:, None]
    inverse = jnp.where(_distinct(gaps), 1 / jnp.where(_distinct(gaps), gaps, 1), 0)
    return q, q @ (inverse * (q.conj().T @ tangents[0] @ q))


@jax.custom_jvp
def orthonormalized(columns: jax.Array) -> jax.Array:
    """The Q of a square matrix's QR decomposition."""
    return jnp.linalg.qr(columns)[0]


@orthonormalized.defjvp
def _orthonormalized_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    q = orthonormalized(*primals)
    r = jnp.triu(q.conj().T @ primals[0])
    decided = _distinct(jnp.diagonal(r))
    r += jnp.diag(jnp.where(decided, 0, 1))
    turn = jax.lax.linalg.triangular_solve(r, q.conj().T @ tangents[0])
    below = jnp.tril(turn * decided[None, :], -1)
    return q, q @ (below - below.conj().T)


def rayleigh_quotients(gram: jax.Array, basis: jax.Array) -> jax.Array:
    """diag(QᵀLQ): the eigenvalue that each column stands for."""
    return jnp.sum(basis.conj() * (gram @ basis), 0).real
