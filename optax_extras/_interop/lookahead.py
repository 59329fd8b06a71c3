"""`optax.lookahead` keeps two copies of the parameters, and what is inside it sees one."""

from collections.abc import Set
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_extras._base.types import Path, PyTree
from optax_extras._state import find


def for_both_copies(gradients: PyTree, params: PyTree) -> PyTree:
    """`optax.lookahead` takes the gradient of one copy of the parameters, and moves two."""
    if isinstance(params, optax.LookaheadParams) and not isinstance(gradients, optax.LookaheadParams):
        return optax.LookaheadParams(gradients, jax.tree.map(jnp.zeros_like, gradients))
    return gradients


def as_taken(updates: PyTree, state: PyTree) -> PyTree:
    """`optax.lookahead` takes the gradient of one copy."""
    is_pair = isinstance(updates, optax.LookaheadParams) and find(state, optax.LookaheadState)
    return updates.fast if is_pair else updates


def in_one_copy(dtypes: Set[tuple[Path, Any]], params: PyTree) -> set[tuple[Path, Any]]:
    return (
        {(path[1:], dtype) for path, dtype in dtypes} if isinstance(params, optax.LookaheadParams) else set()
    )


def views_of(params: PyTree) -> list[PyTree]:
    return [params, params.fast] if isinstance(params, optax.LookaheadParams) else [params]


def require_no_rounding_inside(state: PyTree) -> None:
    inside = [found.fast_state for found in find(state, optax.LookaheadState)]
    if find(inside, lambda traits: traits.weights and traits.weights.rounds):
        raise ValueError(
            "`optax.lookahead` would round the small steps of its slow weights away. Put it inside"
            " `with_master_weights` or `with_stochastic_rounding`."
        )
