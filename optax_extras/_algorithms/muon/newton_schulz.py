"""The Newton-Schulz iteration, which takes every singular value of a matrix to about 1."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_extras._base.checks import brief
from optax_extras._base.types import AxisNames, Scalar
from optax_extras._numerics.averages import safe_sqrt
from optax_extras._numerics.dtypes import abs_squared, at_least_float32, cast, like
from optax_extras._sharding.splits import sum_over_devices
from optax_extras._xla.products import product, stored_identity
from optax_extras._xla.tracing import with_derivative_of

# One step, which maps a singular value x to ax + bx³ + cx⁵.
Triple: TypeAlias = tuple[float, float, float]

JORDAN = (3.4445, -4.775, 2.0315)
# Amsel et al., "The Polar Express", with a safety factor of 1.05.
POLAR_EXPRESS = (
    (7.892582874424408, -20.38301394587957, 13.555306149406924),
    (3.911484868135431, -2.5464635929060884, 0.4268988319673074),
    (3.760657955697423, -2.512819018216563, 0.4323647349070073),
    (3.160399673686287, -2.149649518898498, 0.3996366907664389),
    (2.1910971618617303, -1.441662010214663, 0.328146487623155),
)
# A matrix is held as this multiple of itself, so that its small rows stay within the range of float16.
UNIT = 2.0**10
_MOST_STEPS = 10_000


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Polynomials:
    rows: tuple[Triple, ...]


def repeated(row: tuple[float, ...], steps: int | np.integer, name: str = "ns_steps") -> tuple[Any, ...]:
    if steps > _MOST_STEPS:
        raise ValueError(f"`{name}` may be at most {_MOST_STEPS:,}, got {brief(steps)}.")
    return (row,) * steps


def table_of(
    coefficients: str | tuple[Triple, ...], steps: int | np.integer, name: str = "ns_steps"
) -> Polynomials:
    if coefficients == "jordan":
        return Polynomials(repeated(JORDAN, steps, name))
    rows = POLAR_EXPRESS[:steps] if isinstance(coefficients, str) else coefficients
    if len(rows) == 1:
        return Polynomials(repeated(rows[0], steps, name))
    if steps not in (len(rows), 5):
        raise ValueError(f"`{name}` is {steps}, but `coefficients` has {len(rows)} rows. Leave out `{name}`.")
    return Polynomials(rows)


def normalized(x: jax.Array, eps: Scalar, axes: tuple[int, ...], mesh_axes: AxisNames) -> jax.Array:
    """`UNIT·x / (‖x‖ + eps)` over `axes`, which `mesh_axes` may split, for an `x` of any size."""
    # Squares leave float32's range from 2e19 up and from 1e-19 down. 2⁸⁰ brings them back; 2⁶⁴⁰ in float64.
    rescale = 2.0 ** (jnp.finfo(x.dtype).maxexp * 5 // 8)

    def scale_and_norm(x: jax.Array, eps: Scalar) -> tuple[jax.Array, jax.Array]:
        eps_hides_underflow = isinstance(eps, float) and eps > 1e-9
        scales = (1.0, 1 / rescale) if eps_hides_underflow else (1.0, 1 / rescale, rescale)
        sums = [jnp.sum(abs_squared(x * scale), axes, keepdims=True) for scale in scales]
        plain, shrunk, *grown = sum_over_devices(jnp.stack(sums), mesh_axes)
        huge, tiny = jnp.isinf(plain), plain < 1 / rescale
        squares, scale = jnp.where(huge, shrunk, plain), jnp.where(huge, 1 / rescale, jnp.ones_like(plain))
        if grown:
            squares, scale = jnp.where(tiny, grown[0], squares), jnp.where(tiny, rescale, scale)
        norm = safe_sqrt(squares) + like(eps, scale) * scale
        return scale, jnp.where(norm == 0, 1, norm)

    def in_one_pass(x: jax.Array, eps: Scalar) -> jax.Array:
        scale, norm = scale_and_norm(x, eps)
        return x * cast(scale, x.dtype) * cast(UNIT / norm, x.dtype)

    def at_unit_size(x: jax.Array, eps: Scalar) -> jax.Array:
        """The same function, whose derivative meets neither the unused sums nor the square of the norm."""
        scale, norm = scale_and_norm(lax.stop_gradient(x), lax.stop_gradient(eps))
        x = x * cast(scale, x.dtype) / cast(norm, x.dtype)
        size = safe_sqrt(sum_over_devices(jnp.sum(abs_squared(x), axes, keepdims=True), mesh_axes))
        size += like(eps, scale) * scale / norm
        return x * cast(UNIT / jnp.where(size == 0, 1, size), x.dtype)

    return with_derivative_of(at_unit_size, in_one_pass, x, eps)


def _factors(r: jax.Array, rows: Sequence[Triple], identity: Callable[[float], jax.Array]) -> list[jax.Array]:
    """Each row's `Z = aI + bR + cR²`, with `R ← ZRZ` between them. `r` is `bR`, which a product can add."""
    factors: list[jax.Array] = []
    for index, row in enumerate(rows):
        if factors:
            r = product(product(factors[-1], r), factors[-1], _scale(row) / _scale(rows[index - 1]))
        a, b, c = row
        factors.append(product(r, r, c / _scale(row) ** 2, plus=identity(a)) + (r if b else 0))
    return factors


def _scale(row: Triple) -> float:
    return row[1] or 1.0


def orthogonalized(x: jax.Array, table: Polynomials, mesh_axes: AxisNames = ()) -> jax.Array:
    """Iterates on a wide matrix from `normalized`, in its own dtype. `mesh_axes` split its columns.

    Dao-AILab's Gram form takes several rows at once on the small square matrix. That is cheaper for an oblong
    `x`, but rounding gives `R` negative eigenvalues that grow with each row, so it starts afresh after two.
    """
    height, width = len(x), x.shape[1] * math.prod(map(lax.axis_size, mesh_axes))
    is_known = any(table.rows == known[: len(table.rows)] for known in ((JORDAN,) * 5, POLAR_EXPRESS))
    in_gram_form = is_known and x.dtype != jnp.bfloat16 and width > 1.5 * height
    rounds = [table.rows[:2], table.rows[2:]] if in_gram_form else list(zip(table.rows))
    identity = functools.cache(functools.partial(stored_identity, height, at_least_float32(x.dtype)))
    for rows in filter(None, rounds):
        r = product(x, x.conj().T, _scale(rows[0]) / UNIT**2, summed_over=mesh_axes)
        x = product(functools.reduce(product, reversed(_factors(r, rows, identity))), x)
    return x
