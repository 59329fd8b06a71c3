"""Finds the states of stages inside any nesting of chains, partitions and wrappers."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from optax_extras._core.paths import children
from optax_extras._core.types import PyTree


def is_ours(state: PyTree) -> bool:
    """Whether `state` is that of one of our stages, and not merely a holder such as `TrainState`."""
    return isinstance(state, tuple) and type(state).__module__.startswith("optax_extras._")


def stage_states(state: PyTree) -> Iterator[Any]:
    """Our states, outermost first."""
    if is_ours(state):
        yield state
        yield from stage_states(getattr(state, "inner_state", ()))
    else:
        for _, child in children(state) or ():
            yield from stage_states(child)


def holds(state: PyTree, kind: type = object) -> bool:
    """Whether any of our stages, or one of the given kind, has its state in `state`."""
    return any(isinstance(found, kind) for found in stage_states(state))


def unboxed(field: Any) -> jax.Array:
    """The array in a field of a state; `nnx.Optimizer` keeps each in a variable."""
    (array,) = jax.tree.leaves(field)
    return jnp.asarray(array)
