"""Adan for embedding tables, and applying row-sparse updates."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_extras._core import checks
from optax_extras._core.dtypes import at_least_float32, cast, is_zero, like, wider
from optax_extras._core.leaves import Leaves, Step
from optax_extras._core.moments import scheduled
from optax_extras._core.rows import PADDING, SparseRows, flatten_rows
from optax_extras._core.shards import explicit_sharding
from optax_extras._core.stage import Transformation, errors_from, public, transformation
from optax_extras._core.types import PyTree, Scalar, ScalarOrSchedule
from optax_extras._transforms.adan import Adan, after, init_adan


class SparseAdanState(NamedTuple):
    """Adan's state, and which elements have a previous gradient."""

    count: jax.Array  # type: ignore[assignment]
    mu: PyTree
    delta: PyTree
    nu: PyTree
    previous_grad: PyTree
    seen: PyTree


def _read(table: Any, rows: jax.Array | None) -> jax.Array:
    """The listed rows, or all. Padding reads the last row, and is dropped when it is written."""
    table = jnp.asarray(table)
    if rows is None:
        return table
    sharding = explicit_sharding(table)
    if sharding is not None:
        sharding = sharding.update(spec=jax.P(None, *sharding.spec[1:]))
    return table.at[rows].get(mode="clip", out_sharding=sharding)


def _write(table: Any, rows: jax.Array, values: jax.Array) -> jax.Array:
    table = jnp.asarray(table)
    return table.at[rows].set(cast(values, table.dtype), mode="drop", out_sharding=explicit_sharding(table))


def _advance_tables(
    adan: Adan,
    step: Step,
    gradient: jax.Array,
    rows: jax.Array | None,
    tables: list[jax.Array],
    never: jax.Array,
) -> list[jax.Array]:
    """The next mu, delta, nu, previous_grad and seen of one leaf."""

    def store(table: jax.Array, values: jax.Array) -> jax.Array:
        if rows is None:
            return step.commit(values, table)
        if step.gate is None:
            return _write(table, rows, values)
        # A skipped step turns every row into padding, which costs nothing table-sized.
        return step.gate.settle(_write(table, jnp.where(step.gate.is_open, rows, PADDING), values), table)

    *old, seen = (_read(table, rows) for table in tables)
    mu, delta, nu = map(store, tables[:3], adan.averages(gradient, seen, *old))
    # XLA copies a whole table unless its scatter provably follows every gather from it. So what
    # comes later reads the new tables, and the last two writes depend on what it reads.
    previous = after(gradient, never, _read(delta, rows), _read(nu, rows))
    return [mu, delta, nu, store(tables[3], previous), store(tables[4], ~never | (previous != 0))]


@public
def sparse_adan(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.98,
    b2: Scalar = 0.92,
    b3: Scalar = 0.99,
    eps: Scalar = 1e-8,
    *,
    weight_decay: ScalarOrSchedule = 0.0,
    lazy: bool = True,
) -> Transformation:
    """Adan for gradients that are `SparseRows`. Apply its updates with `apply_updates`.

    Only listed rows update their moments and previous gradient, even if their gradient is zero.
    A row's first listing has no gradient difference. The step count is global. A dense
    gradient lists every row, and then this is `adan`.

    Args:
        learning_rate: A number >= 0, or a schedule.
        b1: Decay rate of the gradient's average, in [0, 1).
        b2: Decay rate of the average of the gradient's change, in [0, 1).
        b3: Decay rate of the second moment, in [0, 1).
        eps: Added to the square root.
        weight_decay: Proximal decay: a number >= 0, or a schedule.
        lazy: Step and decay only the listed rows, at a cost that does not depend on the
            table's size. If false, every row moves, as in tf_adan, and updates are dense.

    Examples:
        >>> table = jnp.zeros((3, 1))
        >>> tx = ox.sparse_adan(0.5)
        >>> grads = ox.SparseRows(jnp.array([1]), jnp.array([[7.0]]))
        >>> updates, state = tx.update(grads, tx.init(table), table)
        >>> ox.apply_updates(table, updates).round(4).tolist()
        [[0.0], [-0.5], [0.0]]
    """
    learning_rate = checks.number_or_schedule("learning_rate", learning_rate)
    weight_decay = checks.number_or_schedule("weight_decay", weight_decay)
    adan, lazy = Adan.checked(b1, b2, b3, eps, 0.0), checks.flag("lazy", lazy)

    def init(leaves: Leaves) -> SparseAdanState:
        return SparseAdanState(*init_adan(leaves), seen=leaves.zeros(lambda _: np.dtype(bool)))

    def advance(step: Step, state: SparseAdanState) -> SparseAdanState:
        count = jnp.asarray(optax.safe_increment(state.count))
        factors = adan.factors(count, step.scalar_dtype)
        rate = scheduled("learning_rate", learning_rate, state.count, step.scalar_dtype)
        decay = scheduled("weight_decay", weight_decay, state.count, step.scalar_dtype)
        if not is_zero(decay):
            step.require_params()
        stored, updates = [], []
        for index, (entry, *tables) in enumerate(zip(step.entries, *map(step.take, state[1:]), strict=True)):
            gradient, rows = step.updates[index], step.rows[index]
            if rows is not None:  # Without `params`, only the state knows the table's shape.
                rows, gradient = flatten_rows(SparseRows(rows, gradient), tables[0].shape, entry.name)
            stored.append(_advance_tables(adan, step, gradient, rows, tables, count < 0))
            moved = step.rows[index] = rows if lazy else None
            update = adan.direction(factors, *(_read(table, moved) for table in stored[-1][:3]))
            if not is_zero(decay):
                update += like(decay, update) * cast(_read(entry.value, moved), update.dtype)
            update *= like(-rate / (1 + rate * decay), update)
            if moved is not None:
                update = jnp.where(jnp.expand_dims(moved == PADDING, range(1, update.ndim)), 0, update)
            updates.append(update)
        step.replace(updates)
        trees = (step.put(tree, [leaf[field] for leaf in stored]) for field, tree in enumerate(state[1:]))
        return SparseAdanState(step.commit(count, state.count), *trees)

    return transformation(init, advance, sparse=True)


def _add(weight: Any, update: jax.Array) -> jax.Array:
    weight = jnp.asarray(weight)
    dtype = at_least_float32(wider(weight.dtype, update.dtype))
    return cast(cast(weight, dtype) + cast(update, dtype), weight.dtype)


@errors_from("apply_updates")
def apply_updates(params: PyTree, updates: PyTree) -> PyTree:
    """`optax.apply_updates` that also takes `SparseRows`, and refuses an update of the wrong shape.

    Args:
        params: The parameters. They keep their dtypes, and integer leaves their values.
        updates: For each leaf an array, `SparseRows`, or `None` for no change.

    Examples:
        >>> updates = {"table": ox.SparseRows(jnp.array([0]), jnp.array([2.0])), "bias": 1.0}
        >>> new = ox.apply_updates({"table": jnp.ones(2), "bias": 1.0}, updates)
        >>> new["table"].tolist(), float(new["bias"])
        ([3.0, 1.0], 2.0)
    """
    step = Step(updates, params, {}, sparse=True)
    step.require_params()
    moved = [
        _add(entry.value, update)
        if rows is None
        else _write(entry.value, rows, _add(_read(entry.value, rows), update))
        for entry, update, rows in zip(step.entries, step.updates, step.rows, strict=True)
    ]
    return step.put(params, moved)
