"""Puts slots in the place of moments that a state holds as codes and scales, and takes them out again."""

import itertools
from collections.abc import Callable
from typing import Any

import jax

from optax_extras._base.types import PyTree
from optax_extras._engine import Step
from optax_extras._engine.slots import is_slot
from optax_extras._formats.find_moments import declared_moment
from optax_extras._state import Moment, Place, rewrite
from optax_extras._tree import paths
from optax_extras._wrappers.wrapper import Wrapper


class PackedFormat(Wrapper):
    """Its state has a `count` and an `inner_state`, in which each moment is a pair (codes, scales)."""

    def run_in_slots(
        self,
        step: Step,
        state: Any,
        pair: Any,
        slot_for: Callable[[paths.Entry, Any, Moment | None, int], Any],
    ) -> Any:
        """Gives the next state. `slot_for` gets a leaf's codes and scales, its moment and a number for that.

        It gives a slot with an `array` and `scales`. But scales of the leaf's own shape are its plain values.
        """
        numbers = itertools.count(1)

        def ends_the_search(node: Any) -> bool:  # The same format further in looks after its own moments.
            return isinstance(node, pair | type(state))

        def opened(place: Place) -> PyTree:
            if not isinstance(place.node, pair):
                return place.node if ends_the_search(place.node) else ...
            (codes, scales), about = tuple(place.node), (declared_moment(place), next(numbers))
            leaves = zip(paths.leaves(codes), jax.tree.leaves(scales), strict=True)
            slots = [s if s.shape == entry.value.shape else slot_for(entry, s, *about) for entry, s in leaves]
            return jax.tree.unflatten(jax.tree.structure(codes), slots)

        def closed(old: Any) -> Any:
            if not isinstance(old, pair):
                return jax.tree.map(lambda _: next(new), old)
            found = [(codes, next(new)) for codes in jax.tree.leaves(old[0])]
            codes = [slot.array if is_slot(slot) else codes for codes, slot in found]
            scales = [slot.scales if is_slot(slot) else slot for _, slot in found]
            return jax.tree.unflatten(jax.tree.structure(old), codes + scales)

        slots = self.run_inner(step, rewrite(state.inner_state, opened), step.context)
        new = iter(jax.tree.leaves(slots, is_slot))
        inner_state = jax.tree.map(closed, state.inner_state, is_leaf=ends_the_search)
        return type(state)(step.reseeded(state.count), inner_state)
