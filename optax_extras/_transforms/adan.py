"""Adan's direction."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_extras._core import checks, moments
from optax_extras._core.dtypes import abs_squared, cast, like, real_dtype
from optax_extras._core.kernels import Turns, computed_once, kernel
from optax_extras._core.leaves import Leaves, Step
from optax_extras._core.stage import Transformation, public, transformation
from optax_extras._core.types import PyTree, Scalar


class ScaleByAdanState(NamedTuple):
    """Steps taken, the running averages m, D and n, and the last gradient."""

    count: jax.Array  # type: ignore[assignment]
    mu: PyTree
    delta: PyTree
    nu: PyTree
    previous_grad: PyTree


@kernel
def _averages(
    b1: Scalar, b2: Scalar, b3: Scalar, gradient: jax.Array, seen: jax.Array, *old: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    mu, delta, nu, previous = old
    change = jnp.where(seen, gradient - cast(previous, gradient.dtype), 0)
    return (
        moments.average(b1, mu, gradient),
        moments.average(b2, delta, change),
        moments.average(b3, nu, abs_squared(gradient + like(b2, change) * change)),
    )


@kernel
def _direction(
    factors: tuple[jax.Array, ...],
    mu: jax.Array,
    delta: jax.Array,
    nu: jax.Array,
    eps_root: Scalar,
    eps: Scalar,
) -> jax.Array:
    ahead = moments.corrected(mu, factors[0]) + moments.corrected(delta, factors[1])
    return moments.adaptive_step(ahead, nu, 1.0, factors[2], eps_root, eps)


class Adan(NamedTuple):
    """Adan's arithmetic for one array, shared by the dense and the row-sparse optimizer."""

    b1: Scalar
    b2: Scalar
    b3: Scalar
    eps: Scalar
    eps_root: Scalar

    @classmethod
    def checked(cls, b1: Scalar, b2: Scalar, b3: Scalar, eps: Scalar, eps_root: Scalar) -> "Adan":
        return cls(
            checks.number("b1", b1, checks.DECAY_RATE),
            checks.number("b2", b2, checks.DECAY_RATE),
            checks.number("b3", b3, checks.DECAY_RATE),
            *checks.epsilons(eps, eps_root),
        )

    def averages(
        self, gradient: jax.Array, seen: jax.Array, *old: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The next m, D and n, from the `old` ones and gradient. `seen` says if that exists."""
        return _averages(self.b1, self.b2, self.b3, gradient, seen, *old)

    def factors(self, count: jax.Array, dtype: np.dtype) -> tuple[jax.Array, jax.Array, jax.Array]:
        first, second, third = (moments.bias_correction(b, count, dtype) for b in self[:3])
        return first, computed_once(like(self.b2, second) * second, count), third

    def direction(
        self, factors: tuple[jax.Array, ...], mu: jax.Array, delta: jax.Array, nu: jax.Array
    ) -> jax.Array:
        return _direction(factors, mu, delta, nu, self.eps_root, self.eps)


@kernel
def after(value: jax.Array, never: jax.Array, delta: jax.Array, nu: jax.Array) -> jax.Array:
    """`value`, made to depend on the new D and n through a condition that is `never` true.

    They read the previous gradient, and `value` overwrites it. Unless XLA sees that the
    reads come first, it copies the whole array to be safe.
    """
    return jnp.where(never, cast(delta, value.dtype) + cast(nu, value.dtype), value)


def init_adan(leaves: Leaves) -> ScaleByAdanState:
    return ScaleByAdanState(
        leaves.counter(), leaves.zeros(), leaves.zeros(), leaves.zeros(real_dtype), leaves.zeros()
    )


@public
def scale_by_adan(
    b1: Scalar = 0.98,
    b2: Scalar = 0.92,
    b3: Scalar = 0.99,
    eps: Scalar = 1e-8,
    *,
    eps_root: Scalar = 0.0,
) -> Transformation:
    """Rescales updates to Adan's `(m̂ + b2·D̂) / (√n̂ + eps)`.

    With `d` the change in the gradient `g` since the last step (0 at the first), `m`, `D` and `n`
    are the running averages of `g`, `d` and `(g + b2·d)²`. The decay rates are those of the
    authors' code: one minus the betas of Xie et al., [Adan](https://arxiv.org/abs/2208.06677).

    Args:
        b1: Decay rate of `m`, in [0, 1).
        b2: Decay rate of `D`, and the weight of `d`, in [0, 1).
        b3: Decay rate of `n`, in [0, 1).
        eps: Added to the square root.
        eps_root: Added under the square root.

    Examples:
        >>> tx = ox.scale_by_adan()
        >>> _, state = tx.update(1.0, tx.init(0.0))
        >>> round(float(tx.update(-1.0, state)[0]), 5)
        -0.45398
    """
    adan = Adan.checked(b1, b2, b3, eps, eps_root)

    def advance(step: Step, state: ScaleByAdanState) -> ScaleByAdanState:
        count = jnp.asarray(optax.safe_increment(state.count))
        factors, seen, never = adan.factors(count, step.scalar_dtype), count > 1, count < 0
        stored, directions, turns = [], [], Turns(count)
        for gradient, *old in zip(step.updates, *map(step.take, state[1:]), strict=True):
            gradient = turns.wait(gradient)
            mu, delta, nu = step.commit(adan.averages(gradient, seen, *old), tuple(old[:3]))
            stored.append((mu, delta, nu, step.commit(after(gradient, never, delta, nu), old[3])))
            turns.done(stored[-1][-1])
            directions.append(adan.direction(factors, mu, delta, nu))
        step.replace(directions)
        trees = (step.put(tree, [leaf[field] for leaf in stored]) for field, tree in enumerate(state[1:]))
        return ScaleByAdanState(step.commit(count, state.count), *trees)

    return transformation(init_adan, advance)
