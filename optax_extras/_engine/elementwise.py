"""The loop for elementwise rules: an algorithm as pure functions of one leaf, and the stage that runs it."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_extras._base.types import FrozenTree
from optax_extras._engine.context import both
from optax_extras._engine.leaves import Leaves
from optax_extras._engine.slots import Slot, slot_of, unslotted
from optax_extras._engine.stage import Stage
from optax_extras._engine.step import Step
from optax_extras._numerics.averages import capped, unless_infinite
from optax_extras._numerics.dtypes import cast, dtype_of, real_dtype
from optax_extras._sharding.placement import split_like
from optax_extras._state import SPECS, Moment
from optax_extras._xla import fusion
from optax_extras._xla.tracing import kernel
from optax_extras._xla.turns import Turns


class MomentRule(FrozenTree):
    """An algorithm's maths. Its fields are hyperparameters, and all arrays arrive in one precision."""

    # A named tuple of `count` and then the moments, which `state_type` describes.
    State: ClassVar[Any]
    # Its steps do not grow with its input, which is capped so that no square overflows and stays infinite.
    caps_input: ClassVar[bool] = True

    def check(self) -> None:
        """Raises if the hyperparameters cannot have been meant together."""

    def moments(self) -> dict[str, Moment]:
        return dict(SPECS[self.State].moments)

    def advance(self, old: Any, g: jax.Array, started: jax.Array, /) -> tuple[jax.Array, ...]:
        """The next moments. `started` is false until `old` has been advanced once."""
        raise NotImplementedError

    def factors(self, t: jax.Array) -> tuple[jax.Array, ...]:
        """The scalars that all leaves share at step `t`, counted from 1, such as bias corrections."""
        raise NotImplementedError

    def direction(self, new: Any, g: jax.Array, factors: Sequence[jax.Array]) -> jax.Array:
        raise NotImplementedError


def in_precision_of(array: jax.Array, scalars: Any) -> Any:
    dtype = real_dtype(array.dtype)
    return jax.tree.map(lambda value: cast(value, dtype) if isinstance(value, jax.Array) else value, scalars)


def _loaded(rule: MomentRule, slots: Sequence[Slot], dtype: np.dtype) -> SimpleNamespace:
    pairs = zip(rule.moments().items(), slots, strict=True)
    return SimpleNamespace(**{name: cast(slot.load(), m.working_dtype(dtype)) for (name, m), slot in pairs})


@kernel
def advance_leaf(
    rule: MomentRule, slots: Sequence[Slot], g: jax.Array, started: jax.Array, gate: Any, never: fusion.Never
) -> tuple[list[Slot], list[Slot]]:
    """The slots to keep, and those that the direction reads: the same, so that XLA updates in place."""
    moments, model = rule.moments(), slots[0].load()

    def advanced(slots: Sequence[Slot]) -> tuple[jax.Array, ...]:
        with jax.numpy_dtype_promotion("standard"):
            old, placed = _loaded(rule, slots, g.dtype), split_like(g, model)
            if not rule.caps_input:
                return in_precision_of(g, rule).advance(old, placed, started)
            first, *others = in_precision_of(g, rule).advance(old, capped(placed), started)
            return unless_infinite(first, placed), *others

    values = advanced(slots)
    twins = advanced(fusion.disguised(slots)) if any(slot.reads_twice for slot in slots) else values
    kept: dict[str, Slot] = {}
    read = []
    for (name, moment), slot, value, twin in zip(moments.items(), slots, values, twins, strict=True):
        value = fusion.after(value, [kept[other].load() for other in moment.read_by], never.anywhere)
        if slot.reads_twice:
            kept[name] = slot.store_twice_computed(value, twin, gate, never.on_cpu)
        else:
            kept[name] = slot.store(value, gate)
            if g.shape != model.shape:
                kept[name] = fusion.stored_once(kept[name], never.on_cpu)
        # As in optax, a narrow `mu_dtype` rounds what is stored but not this step's direction.
        read.append(kept[name] if kept[name].load().dtype == value.dtype else Slot(value))
    return list(kept.values()), read


@kernel
def leaf_direction(rule: MomentRule, slots: Sequence[Slot], g: jax.Array, factors: Any) -> jax.Array:
    new = _loaded(rule, slots, g.dtype)
    rule, factors = in_precision_of(g, (rule, factors))
    with jax.numpy_dtype_promotion("standard"):
        return rule.direction(new, split_like(g, slots[0].load()), factors)


class Advanced(NamedTuple):
    """This step's number, and its moments leaf by leaf."""

    t: jax.Array
    slots: list[list[Slot]]
    never: fusion.Never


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
        moments, (inputs, counts) = self.rule.moments(), self.inputs(step)
        trees = [getattr(state, name) for name in moments]
        olds = list(zip(*map(step.take, trees), strict=True))
        t = jnp.asarray(state.count)
        never, started = fusion.Never.negative(t), t > 0
        if inputs is None:
            return Advanced(t, [list(map(slot_of, old)) for old in olds], never), state
        t = optax.safe_increment(t) if counts is None else jnp.where(counts, optax.safe_increment(t), t)
        gate = step.context.gate if counts is None else both(step.context.gate, counts)
        turns, kept, read = Turns(never.on_cpu, len(moments)), [], []
        for entry, old, g in zip(step.entries, olds, inputs, strict=True):
            slots = list(map(slot_of, old))
            for (name, moment), slot in zip(moments.items(), slots, strict=True):
                if g.dtype.kind == "c" and not moment.squares and dtype_of(slot.array).kind != "c":
                    raise TypeError(f"a real `{name}_dtype` would drop the imaginary part of '{entry.name}'.")
            stored, current = advance_leaf(self.rule, slots, turns.wait(g), started, gate, never)
            turns.done(stored[-1].array)
            kept.append(list(map(unslotted, stored, old)))
            read.append(current)
        trees = [step.put(tree, [leaf[field] for leaf in kept]) for field, tree in enumerate(trees)]
        return Advanced(t, read, never), self.rule.State(step.commit(t, state.count), *trees)


def set_direction(step: Step, rule: MomentRule, now: Advanced) -> None:
    t, gradients = jnp.maximum(now.t, 1).astype(step.scalar_dtype), step.updates
    factors = [
        fusion.computed_once(factor, now.never.on_cpu) for factor in in_precision_of(t, rule).factors(t)
    ]

    def direction(index: int, factors: Sequence[jax.Array]) -> jax.Array:
        return leaf_direction(rule, now.slots[index], gradients[index], factors)

    is_long = any(slot.reads_twice for slots in now.slots for slot in slots)
    repeats = {nth: fusion.disguised(factors, nth, everywhere=is_long and nth == 1) for nth in (1, 2)}
    updates = [direction(index, factors) for index in range(len(step))]
    step.replace(updates, lambda index, nth=1: direction(index, repeats[nth]))
