"""SOAP's rotations, and how their bases follow the Gram matrices. With `UNCUT`, a layer is whole."""

from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from optax_extras._engine.layer_state import matching
from optax_extras._numerics.bases import eigenvectors, orthonormalized
from optax_extras._sharding.slices import Cut
from optax_extras._sharding.splits import sum_over_devices
from optax_extras._xla.fusion import in_order
from optax_extras._xla.products import contract

# A square matrix for each axis that has one. The keys are text, as a checkpoint would make them.
ByAxis: TypeAlias = dict[str, jax.Array]


def to_work_with(square: jax.Array, axis: int, cut: Cut) -> jax.Array:
    """Along the axis that is cut, a device needs only its rows of a square. Along the others it needs all."""
    return square if axis == cut.axis else cut.joined(square, 0)


def rotated(x: jax.Array, axis: int, q: jax.Array, cut: Cut) -> jax.Array:
    return cut.along(axis).summed(jnp.moveaxis(contract(x, q.conj(), (axis, 0)), -1, axis), axis)


def rotated_back(x: jax.Array, axis: int, q: jax.Array, cut: Cut) -> jax.Array:
    return jnp.moveaxis(contract(cut.along(axis).joined(x, axis), q, (axis, 1)), -1, axis)


def gram(g: jax.Array, axis: int, cut: Cut) -> jax.Array:
    others = tuple(other for other in range(g.ndim) if other != axis)
    products = contract(g, cut.along(axis).joined(g, axis).conj(), (others, others))
    return products if axis == cut.axis else cut.summed(products, 0)


def _first(axis: int, cut: Cut, gram: jax.Array, q: jax.Array, m: jax.Array, v: jax.Array) -> Any:
    return cut.on_whole(eigenvectors, gram), m, v


def _next(axis: int, cut: Cut, gram: jax.Array, q: jax.Array, m: jax.Array, v: jax.Array) -> Any:
    """One step of the power iteration, with the columns sorted by the eigenvalues that they stand for."""
    m, gram = in_order(rotated_back(m, axis, q, cut), gram)
    columns = cut.times(lambda left, right: contract(left, right, 1), gram, q)
    order = jnp.argsort(-sum_over_devices(jnp.sum(q.conj() * columns, 0).real, cut.mesh_axes))
    q, (m, v) = in_order(cut.on_whole(orthonormalized, columns[:, order]), (m, v))
    v = jnp.take(cut.joined(v, axis), cut.own(order, 0), axis, mode="clip")
    return q, rotated(m, axis, q, cut), v


def refreshed(is_first: jax.Array, grams: ByAxis, bases: ByAxis, m: jax.Array, v: jax.Array, cut: Cut) -> Any:
    """The next bases, `m` rotated into them, and `v` in their order."""
    new = {}
    for key, axis in zip(bases, map(int, bases), strict=True):
        squares = (to_work_with(square[key], axis, cut) for square in (grams, bases))
        ways = (partial(way, axis, cut.along(axis)) for way in (_first, _next))
        q, m, v = lax.cond(is_first, *ways, *matching((*squares, m, v), is_first))
        new[key] = q if axis == cut.axis else cut.own(q, 0)
    return new, m, v
