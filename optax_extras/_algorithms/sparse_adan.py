"""Adan for embedding tables: the same rule, on the listed rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_extras._algorithms.adan import ADAN_MOMENTS, Adan
from optax_extras._base.types import PyTree
from optax_extras._engine import Leaves, Step, Transformation, kinds, public
from optax_extras._engine.elementwise import Advanced, Elementwise, advance_leaf, set_direction
from optax_extras._engine.rates import Rates
from optax_extras._engine.slots import Slot, slot_of, unslotted
from optax_extras._engine.widths import Widths
from optax_extras._numerics.dtypes import cast
from optax_extras._stages.descent import Decay, ProximalStep, ScheduleState
from optax_extras._state import Role, state_type
from optax_extras._tree.options import Option, Source, read_flag
from optax_extras._tree.rows import PADDING, SparseRows, flatten_rows
from optax_extras._xla import fusion


@state_type(Role.MOMENTS, "Adan", moments=ADAN_MOMENTS, like_params=("seen",))
class SparseAdanState(NamedTuple):
    """Adan's state, and which elements have a previous gradient."""

    count: jax.Array  # type: ignore[assignment]
    mu: PyTree
    delta: PyTree
    nu: PyTree
    previous_grad: PyTree
    seen: PyTree


class SparseAdan(Elementwise):
    descent: ProximalStep
    lazy: bool

    takes_rows = True

    def rates(self) -> list[Rates]:
        return self.descent.rates()

    def first_state(self, leaves: Leaves) -> SparseAdanState:
        self.descent.first_state(leaves)
        return SparseAdanState._make([*super().first_state(leaves), leaves.zeros(lambda _: np.dtype(bool))])

    def advance(self, step: Step, state: SparseAdanState) -> SparseAdanState:
        t, gate = jnp.asarray(optax.safe_increment(state.count)), step.context.gate
        kept, read = [], []
        for index, (entry, *tables) in enumerate(zip(step.entries, *map(step.take, state[1:]), strict=True)):
            g, rows = step.updates[index], step.rows[index]
            if rows is not None:  # Without `params`, only the state knows the table's shape.
                rows, g = flatten_rows(SparseRows(rows, g), tables[0].shape, entry.name)
            *slots, seen = (slot_of(table, rows) for table in tables)
            stored, current = advance_leaf(self.rule, slots, g, seen.load(), gate)
            readers = [slot.load() for slot in stored[1:3]]
            seen = seen.store(fusion.after(jnp.ones_like(g, bool), readers), gate)
            kept.append(list(map(unslotted, (*stored, seen), tables)))
            step.rows[index] = rows if self.lazy else None
            if rows is not None and not self.lazy:  # Every row moves.
                current = [Slot(slot.array) for slot in stored]
                step.updates[index] = jnp.zeros_like(cast(stored[0].array, g.dtype))
            read.append(current)
        set_direction(step, self.rule, Advanced(t, read))
        count = self.descent.advance(step, ScheduleState(state.count)).count
        step.moves = [
            None if rows is None else jnp.expand_dims(rows != PADDING, range(1, u.ndim))
            for rows, u in zip(step.rows, step.updates, strict=True)
        ]
        trees = (step.put(tree, [leaf[field] for leaf in kept]) for field, tree in enumerate(state[1:]))
        return SparseAdanState(count, *trees)


@public
def sparse_adan(
    learning_rate: kinds.Rate,
    b1: kinds.DecayRate = 0.98,
    b2: kinds.DecayRate = 0.92,
    b3: kinds.DecayRate = 0.99,
    eps: kinds.NonNegative = 1e-8,
    *,
    weight_decay: kinds.Rate = 0.0,
    lazy: kinds.Flag = True,
    layout: kinds.AnyLayout = None,
) -> Transformation:
    """Adan for gradients that are `SparseRows`. Apply its updates with `apply_updates`.

    Only listed rows update their moments and previous gradient, even if their gradient is zero.
    A row's first listing has no gradient difference. The step count is global. A dense
    gradient lists every row, and then this is `adan`.

    Args:
        learning_rate: The learning rate: a number >= 0, a schedule, a `by_path` rule or a pytree.
        b1: Decay rate of the momentum, the gradient's exponential moving average, in [0, 1).
        b2: Decay rate of the average of the gradient's change, in [0, 1).
        b3: Decay rate of the second moment, in [0, 1).
        eps: Added to the square root.
        weight_decay: Proximal weight decay: a number >= 0, a schedule, a `by_path` rule or a pytree.
        lazy: Step and decay only the listed rows, at a cost that does not depend on the
            table's size. If false, every row moves, as in tf_adan, and updates are dense.
        layout: As for `adan`. Only one from `relative_to` changes a step.

    Examples:
        >>> table = jnp.zeros((3, 1))
        >>> tx = ox.sparse_adan(0.5)
        >>> grads = ox.SparseRows(jnp.array([1]), jnp.array([[7.0]]))
        >>> updates, state = tx.update(grads, tx.init(table), table)
        >>> ox.apply_updates(table, updates).round(4).tolist()
        [[0.0], [-0.5], [0.0]]
    """
    mask = Option("mask", None, read_flag, source=Source(layout))
    descent = ProximalStep(learning_rate, Decay(weight_decay, mask, widths=Widths(mask.source)))
    return SparseAdan(Adan(b1, b2, b3, eps, 0.0), descent, bool(lazy)).transformation()
