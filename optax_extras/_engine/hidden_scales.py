"""Tells a dynamic loss scale behind an opaque stage that a guard has skipped the step.

It must back off, or every later step overflows too. Nothing may be added to what an opaque stage
gets, so the news travels in the scale's own state, as a `good_steps` of -1 that is never stored.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_extras._base.types import PyTree
from optax_extras._engine.context import Context
from optax_extras._engine.states import AccumulateState, DynamicLossScaleState, WindowState, find

# These run their inner transformation on some calls only, by a counter that a skip does not advance.
_INTERMITTENT = (optax.MultiStepsState, optax.ConditionallyTransformState, optax.ConditionallyMaskState)


def holds_one(state: PyTree) -> bool:
    return bool(find(state, DynamicLossScaleState))


def require_reachable(state: PyTree) -> None:
    if holds_one([tuple(found) for found in find(state, _INTERMITTENT)]):
        raise ValueError(
            "a dynamic loss scale inside `optax.MultiSteps` or a conditional stage cannot hear that this"
            " guard skips, and would never back off. Put `with_dynamic_loss_scale` outermost, in the"
            " guard's place."
        )


def told(gradients: PyTree, state: PyTree, skipped: jax.Array | None) -> tuple[PyTree, PyTree]:
    """The state with the news, and zero gradients on a skip, so that no other check stops it."""
    if skipped is None or not holds_one(state):
        return gradients, state

    def is_scale(node: Any) -> bool:
        return isinstance(node, DynamicLossScaleState)

    def mark(node: Any) -> Any:
        if not is_scale(node):
            return node
        inner_state = jax.tree.map(mark, node.inner_state, is_leaf=is_scale)
        return node._replace(good_steps=jnp.where(skipped, -1, node.good_steps), inner_state=inner_state)

    harmless = jax.tree.map(lambda leaf: jnp.where(skipped, jnp.zeros_like(leaf), leaf), gradients)
    return harmless, jax.tree.map(mark, state, is_leaf=is_scale)


def heeding(context: Context, state: PyTree) -> Context:
    """The context of a stage that holds a scale, with any news in `state`."""
    for scale in find(state, DynamicLossScaleState)[:1]:
        context = context.rejecting(jnp.asarray(scale.good_steps) < 0)
    return context


def gates_for(new: PyTree, gate: jax.Array | None) -> list[jax.Array | None]:
    """Whether to keep each leaf of a new state. What heeds the news has skipped by itself, if it ran."""

    def heeds(node: Any) -> bool:
        may_heed = gate is not None and isinstance(
            node, DynamicLossScaleState | AccumulateState | WindowState
        )
        return may_heed and holds_one(node)

    gates = []
    for part in jax.tree.leaves(new, heeds):
        kept = find(part, DynamicLossScaleState)[0].good_steps >= 0 if heeds(part) else gate
        gates += [kept] * len(jax.tree.leaves(part))
    return gates
