"""The loop for elementwise rules: an algorithm as pure functions of one leaf, and the stage that runs it."""

import dataclasses
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_extras._base.types import FrozenTree, PyTree
from optax_extras._engine.context import both
from optax_extras._engine.leaves import Leaves
from optax_extras._engine.slots import Slot, slot_of, unslotted
from optax_extras._engine.stage import Stage
from optax_extras._engine.step import Step
from optax_extras._numerics.averages import capped, unless_infinite
from optax_extras._numerics.dtypes import cast, dtype_of, is_inexact, real_dtype
from optax_extras._sharding.placement import split_like
from optax_extras._state import TRAITS, Moment
from optax_extras._xla import fusion
from optax_extras._xla.tracing import traced_once


class MomentRule(FrozenTree):
    """An algorithm's maths. Its fields are hyperparameters, and all arrays arrive in one precision."""

    # A named tuple of `count` and then the moments, which `state_type` describes.
    State: ClassVar[Any]
    # Its steps do not grow with its input, which is capped so that no square overflows and stays infinite.
    caps_input: ClassVar[bool] = True

    def check(self) -> None:
        """Raises if the hyperparameters cannot have been meant together."""

    def moments(self) -> dict[str, Moment]:
        return dict(TRAITS[self.State].moments)

    def advance(self, old: Any, g: jax.Array, started: jax.Array, /) -> Sequence[jax.Array]:
        """The next moments. `started` is false until `old` has been advanced once."""
        raise NotImplementedError

    def factors(self, t: jax.Array) -> tuple[jax.Array, ...]:
        """The scalars that all leaves share at step `t`, counted from 1, such as bias corrections."""
        raise NotImplementedError

    def direction(self, new: Any, g: jax.Array, factors: Sequence[jax.Array]) -> jax.Array:
        raise NotImplementedError


def in_precision_of(array: jax.Array, scalars: Any) -> Any:
    dtype = real_dtype(array.dtype)
    return jax.tree.map(
        lambda x: cast(x, dtype) if isinstance(x, jax.Array) and not jnp.iscomplexobj(x) else x, scalars
    )


def _loaded(rule: MomentRule, slots: Sequence[Slot], g: jax.Array) -> tuple[SimpleNamespace, jax.Array]:
    """The moments in the precision of `g`, and `g` split as they are."""
    pairs = zip(rule.moments().items(), slots, strict=True)
    moments = {name: cast(slot.load(), moment.working_dtype(g.dtype)) for (name, moment), slot in pairs}
    return SimpleNamespace(**moments), split_like(g, next(iter(moments.values()), None))


@traced_once
def advance_leaf(
    rule: MomentRule, slots: Sequence[Slot], g: jax.Array, started: Any, gate: Any
) -> tuple[list[Slot], list[Slot]]:
    """The slots to keep, and those that the direction reads: the same, so that XLA updates in place."""
    old, g = _loaded(rule, slots, g)
    with jax.numpy_dtype_promotion("standard"):
        values = list(in_precision_of(g, rule).advance(old, capped(g) if rule.caps_input else g, started))
        values[:1] = [unless_infinite(values[0], g)] if rule.caps_input else values[:1]
    kept: dict[str, Slot] = {}
    read = []
    for (name, moment), slot, value in zip(rule.moments().items(), slots, values, strict=True):
        readers = [kept[other].load() for other in moment.read_by]
        if is_inexact(slot.array):
            new = slot.store(fusion.after(value, readers), gate)
        else:  # Only its codes wait, so that the scales of all moments are found in one pass.
            new = slot.store(value, gate)
            new = dataclasses.replace(new, array=fusion.after(new.array, readers))
        is_cheap = is_inexact(slot.array) and g.shape == value.shape
        kept[name] = new if is_cheap else fusion.stored_once(new, slot)
        # As in optax, a narrow `mu_dtype` rounds what is stored but not this step's direction.
        read.append(kept[name] if kept[name].load().dtype == value.dtype else Slot(value))
    return list(kept.values()), read


def advance_leaves(
    step: Step,
    rules: Sequence[MomentRule],
    trees: Sequence[PyTree],
    inputs: Sequence[jax.Array],
    started: Any,
    gate: jax.Array | None,
) -> tuple[list[list[Slot]], list[PyTree]]:
    """The slots that each leaf's direction reads, and the moments to store in place of `trees`."""
    columns, read = list(map(step.take, trees)), []
    for index, (entry, rule, g) in enumerate(zip(step.entries, rules, inputs, strict=True)):
        slots = [slot_of(column[index]) for column in columns]
        for (name, moment), slot in zip(rule.moments().items(), slots, strict=True):
            is_real = not (moment.squares or moment.by_name) and dtype_of(slot.array).kind != "c"
            if g.dtype.kind == "c" and is_real:
                raise TypeError(f"a real `{name}_dtype` would drop the imaginary part of '{entry.name}'.")
        kept, current = advance_leaf(rule, slots, g, started, gate)
        for column, slot in zip(columns, kept, strict=True):
            column[index] = unslotted(slot, column[index])
        read.append(current)
    return read, list(map(step.put, trees, columns))


@traced_once
def leaf_direction(rule: MomentRule, slots: Sequence[Slot], g: jax.Array, factors: Any) -> jax.Array:
    new, g = _loaded(rule, slots, g)
    rule, factors = in_precision_of(g, (rule, factors))
    with jax.numpy_dtype_promotion("standard"):
        return rule.direction(new, g, factors)


class Advanced(NamedTuple):
    """This step's number, and its moments leaf by leaf."""

    t: jax.Array
    slots: list[list[Slot]]


class Elementwise(Stage):
    """Keeps the moments of a rule, and replaces the updates by its direction."""

    rule: MomentRule

    def inputs(self, step: Step) -> tuple[list[jax.Array] | None, jax.Array | None]:
        """What advances the moments, if anything does, and a condition for it to count."""
        return step.updates, None

    def first_state(self, leaves: Leaves) -> Any:
        self.rule.check()
        trees = (leaves.zeros(moment.stored_dtype) for moment in self.rule.moments().values())
        return self.rule.State(leaves.counter(), *trees)

    def advance(self, step: Step, state: Any) -> Any:
        now, state = self.advance_moments(step, state)
        set_direction(step, self.rule, now)
        return state

    def advance_moments(self, step: Step, state: Any) -> tuple[Advanced, Any]:
        (inputs, counts), t = self.inputs(step), jnp.asarray(state.count)
        trees, started, gate = (
            [getattr(state, name) for name in self.rule.moments()],
            t > 0,
            step.context.gate,
        )
        if inputs is None:
            return Advanced(
                t, [list(map(slot_of, old)) for old in zip(*map(step.take, trees), strict=True)]
            ), state
        t = optax.safe_increment(t) if counts is None else jnp.where(counts, optax.safe_increment(t), t)
        gate = gate if counts is None else both(gate, counts)
        read, trees = advance_leaves(step, [self.rule] * len(step), trees, inputs, started, gate)
        return Advanced(t, read), self.rule.State(step.commit(t, state.count), *trees)


def set_direction(step: Step, rule: MomentRule, now: Advanced, *, for_a_norm: bool = False) -> None:
    t = jnp.maximum(now.t, 1).astype(step.scalar_dtype)
    factors = list(map(fusion.computed_once, in_precision_of(t, rule).factors(t)))
    factors = fusion.computed_anew(factors) if for_a_norm else factors
    step.map(lambda index, g: leaf_direction(rule, now.slots[index], g, factors))
