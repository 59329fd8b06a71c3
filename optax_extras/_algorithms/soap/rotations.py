"""SOAP's rotations, and how their bases follow the Gram matrices. A layer may be whole or `Cut`."""

from functools import partial
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from optax_extras._algorithms.soap.bases import eigenvectors, orthonormalized
from optax_extras._sharding.slices import Cut
from optax_extras._sharding.splits import sum_over_devices
from optax_extras._xla.products import contract

# A square matrix for each axis that has one. The keys are text, as a checkpoint would make them.
ByAxis: TypeAlias = dict[str, jax.Array]


def to_work_with(square: jax.Array, axis: int, cut: Cut) -> jax.Array:
    """Along the axis that is cut, a device needs only its rows of a square. Along the others it needs all."""
    return square if axis == cut.axis else cut.joined(square, 0)


def to_store(square: jax.Array, axis: int, cut: Cut) -> jax.Array:
    return square if axis == cut.axis else cut.own(square, 0)


def rotated(x: jax.Array, axis: int, q: jax.Array, cut: Cut) -> jax.Array:
    return cut.along(axis).summed(jnp.moveaxis(contract(x, q.conj(), (axis, 0)), -1, axis), axis)


def rotated_back(x: jax.Array, axis: int, q: jax.Array, cut: Cut) -> jax.Array:
    return jnp.moveaxis(contract(cut.along(axis).joined(x, axis), q, (axis, 1)), -1, axis)


def gram(g: jax.Array, axis: int, cut: Cut) -> jax.Array:
    others = tuple(other for other in range(g.ndim) if other != axis)
    products = contract(g, cut.along(axis).joined(g, axis).conj(), (others, others))
    return products if axis == cut.axis else cut.summed(products, 0)


def refreshed(is_first: jax.Array, axis: int, cut: Cut, *arrays: jax.Array) -> tuple[jax.Array, ...]:
    """From a Gram matrix, its basis, `m` and `v`, to the next basis, and `m` and `v` in that.

    The first basis is the eigenvectors. Later ones take a step of the power iteration, with the columns
    sorted by the eigenvalues that they stand for.
    """
    (gram, q, m, v), cut = arrays, cut.along(axis)
    m = rotated_back(m, axis, q, cut)
    columns = cut.times(lambda left, right: contract(left, right, 1), gram, q)
    order = jnp.argsort(-sum_over_devices(jnp.sum(q.conj() * columns, 0).real, cut.mesh_axes))
    first = partial(cut.on_whole, eigenvectors, columns)  # `q` starts as the identity, so these are `gram`.
    q = lax.cond(is_first, first, lambda: cut.on_whole(orthonormalized, columns[:, order]))
    return q, rotated(m, axis, q, cut), jnp.take(cut.joined(v, axis), cut.own(order, 0), axis, mode="clip")
