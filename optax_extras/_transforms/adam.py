"""Adam's direction."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from optax_extras._core import checks, moments
from optax_extras._core.dtypes import at_least_float32, real_dtype
from optax_extras._core.leaves import Leaves, Step
from optax_extras._core.stage import Transformation, public, transformation
from optax_extras._core.types import PyTree, Scalar


class ScaleByAdamState(NamedTuple):
    """Steps taken, and the running averages of the gradient and of its square."""

    count: jax.Array  # type: ignore[assignment]
    mu: PyTree
    nu: PyTree


class AdamMoments(NamedTuple):
    """This step's moments, leaf by leaf, and the factors that correct their bias."""

    count: jax.Array  # type: ignore[assignment]
    mu: list[jax.Array]
    nu: list[jax.Array]
    corrections: tuple[jax.Array, jax.Array]


def init_moments(leaves: Leaves, mu_dtype: np.dtype | None = None) -> ScaleByAdamState:
    mu = leaves.zeros(at_least_float32 if mu_dtype is None else lambda _: mu_dtype)
    return ScaleByAdamState(leaves.counter(), mu, leaves.zeros(real_dtype))


def advance_moments(
    step: Step, state: ScaleByAdamState, b1: Scalar, b2: Scalar
) -> tuple[AdamMoments, ScaleByAdamState]:
    count = jnp.asarray(optax.safe_increment(state.count))
    stored_mu, mu = [], []
    for entry, old, gradient in zip(step.entries, step.take(state.mu), step.updates, strict=True):
        if jnp.iscomplexobj(gradient) and not jnp.iscomplexobj(old):
            raise TypeError(f"`mu_dtype` {old.dtype} would drop the imaginary part of '{entry.name}'.")
        new = moments.average(b1, old, gradient)
        stored_mu.append(step.commit(new, old))
        # As in optax, a narrow `mu_dtype` rounds what is stored but not this step's direction.
        mu.append(stored_mu[-1] if old.dtype == new.dtype else new)
    nu = moments.advance_averages(step, b2, step.take(state.nu), moments.squares(step.updates))
    first, second = (moments.bias_correction(b, count, step.scalar_dtype) for b in (b1, b2))
    state = ScaleByAdamState(
        step.commit(count, state.count), step.put(state.mu, stored_mu), step.put(state.nu, nu)
    )
    return AdamMoments(count, mu, nu, (first, second)), state


def set_direction(step: Step, direction: Callable[..., jax.Array], *factors: jax.Array) -> None:
    """Makes `direction(i, *factors)` the update of each leaf `i`, and lets a later stage redo it."""
    # A trust ratio reads the direction twice. XLA would merge two equal computations into one
    # parameter-sized temporary, which is slower than both; it cannot see through the barrier.
    disguised = functools.cache(lambda: lax.optimization_barrier(factors))
    step.replace(
        [direction(index, *factors) for index in range(len(step))],
        recompute=lambda index: direction(index, *disguised()),
    )


@public
def scale_by_adam(
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    *,
    eps_root: Scalar = 0.0,
    mu_dtype: Any = None,
) -> Transformation:
    """Rescales updates to `m̂ / (√(v̂ + eps_root) + eps)`, in at least float32.

    `m̂` and `v̂` are the bias-corrected running averages of the gradient and of its square.
    See Kingma and Ba, [Adam](https://arxiv.org/abs/1412.6980).

    Args:
        b1: Decay rate of `m`, in [0, 1).
        b2: Decay rate of `v`, in [0, 1).
        eps: Added to the square root.
        eps_root: Added under the square root; keeps derivatives of the step finite at `v = 0`.
        mu_dtype: Dtype in which `m` is stored. By default at least float32.

    Examples:
        >>> tx = ox.scale_by_adam()
        >>> grads = jnp.array([1e-3, -300.0], jnp.float16)
        >>> tx.update(grads, tx.init(grads))[0].tolist()
        [1.0, -1.0]
    """
    b1, b2 = checks.number("b1", b1, checks.DECAY_RATE), checks.number("b2", b2, checks.DECAY_RATE)
    eps, eps_root = checks.epsilons(eps, eps_root)
    mu_dtype = checks.floating_dtype("mu_dtype", mu_dtype)

    def advance(step: Step, state: ScaleByAdamState) -> ScaleByAdamState:
        now, state = advance_moments(step, state, b1, b2)

        def direction(index: int, first: jax.Array, second: jax.Array) -> jax.Array:
            return moments.adaptive_step(now.mu[index], now.nu[index], first, second, eps_root, eps)

        set_direction(step, direction, *now.corrections)
        return state

    return transformation(lambda leaves: init_moments(leaves, mu_dtype), advance)
