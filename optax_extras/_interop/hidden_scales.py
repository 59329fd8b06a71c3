"""Tells a dynamic loss scale behind an opaque stage that a skipping wrapper has skipped the step.

It must back off, or every later step overflows too. Nothing may be added to what an opaque stage
gets, so the news travels in the scale's own state, as a `good_steps` of -1 that is never stored.
"""

from typing import Any

import jax
import jax.numpy as jnp

from optax_extras._base.types import PyTree
from optax_extras._engine import Context, both, flush
from optax_extras._state import Place, Role, find, rewrite, traits_of


def holds_one(state: PyTree) -> bool:
    return bool(find(state, Role.LOSS_SCALE))


def require_reachable(state: PyTree) -> None:
    if holds_one([tuple(found) for found in find(state, lambda traits: traits.intermittent)]):
        raise ValueError(
            "a dynamic loss scale inside `optax.MultiSteps` or a conditional transformation cannot tell"
            " that this wrapper skips a step, and would never back off. Put `with_dynamic_loss_scale`"
            " outermost, in this wrapper's place."
        )


def told(gradients: PyTree, state: PyTree, skipped: jax.Array | None) -> tuple[PyTree, PyTree]:
    """The state with the news, and zero gradients on a skip, so that no other check stops it."""
    if skipped is None or not holds_one(state):
        return gradients, state

    def marked(place: Place) -> Any:
        if place.field == "good_steps" and place.holder_traits.role is Role.LOSS_SCALE:
            return jnp.where(skipped, -1, place.node)
        return place.node if place.is_per_leaf else ...

    harmless = jax.tree.map(lambda leaf: jnp.where(skipped, jnp.zeros_like(leaf), leaf), gradients)
    return harmless, rewrite(state, marked)


def heeding(context: Context, state: PyTree) -> Context:
    """The context of a stage that holds a scale, with any news in `state`."""
    for scale in find(state, Role.LOSS_SCALE)[:1]:
        gate, context = context.gate, context.rejecting(bad := jnp.asarray(scale.good_steps) < 0)
        if (void := flush.void_in(context)) is not None:  # A skipped call still ends the cycle.
            context = context._replace(gate=both(gate, ~bad | void))
    return context


def gates_for(new: PyTree, gate: jax.Array | None) -> list[jax.Array | None]:
    """Whether to keep each leaf of a new state. What heeds the news has skipped by itself, if it ran."""

    def heeds(node: Any) -> bool:
        may_heed = traits_of(node).ours and traits_of(node).role in (Role.LOSS_SCALE, Role.CYCLE)
        return gate is not None and may_heed and holds_one(node)

    gates = []
    for part in jax.tree.leaves(new, heeds):
        kept = find(part, Role.LOSS_SCALE)[0].good_steps >= 0 if heeds(part) else gate
        gates += [kept] * len(jax.tree.leaves(part))
    return gates
