"""The `weight=` and `value=` of one call, as a weighted `accumulate` and the guards around it read them."""

from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np

from optax_extras._base import checks
from optax_extras._base.types import PyTree
from optax_extras._engine.states import WindowState, find
from optax_extras._engine.step import Step
from optax_extras._numerics.dtypes import cast, like
from optax_extras._tree.paths import is_numeric

# Any gradient that a guard accepts can be multiplied by one of these.
_ALLOWED = checks.Range(0, 1e18)


def holds_weights(state: PyTree) -> bool:
    return any(window.weight_sum is not None for window in find(state, WindowState))


def weight_of(step: Step) -> tuple[jax.Array, jax.Array]:
    """The weight, and whether it was allowed. One that is not raises, or if it is traced becomes 0."""
    if step.context.extra.get("weight") is None:
        raise TypeError(
            "with `weighted=True`, `update` needs the argument `weight`, such as the micro-batch's number of"
            " tokens. Flax's TrainState does not forward it; `optax_extras.flax.TrainState` does."
        )
    given = checks.number("weight", step.context.extra["weight"], _ALLOWED, half_precision_ok=True)
    weight = cast(given, step.scalar_dtype)
    allowed = (weight >= _ALLOWED.low) & (weight < _ALLOWED.high)
    return jnp.where(allowed, weight, 0), allowed


def is_loss(value: Any) -> TypeGuard[jax.Array]:
    return is_numeric(value) and np.shape(value) == () and not jnp.iscomplexobj(value)


def if_weighed(term: jax.Array, weight: jax.Array) -> jax.Array:
    """`term`, but 0 for a weight of 0: a mean over no tokens is NaN."""
    return jnp.where(weight > 0, term, jnp.zeros_like(term))


def weighed(term: jax.Array, weight: jax.Array | None) -> jax.Array:
    return term if weight is None else if_weighed(term, weight) * like(weight, term)
