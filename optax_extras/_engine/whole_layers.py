"""The loop for rules that need a whole layer at once: Muon, SOAP and users' own."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_extras._base.types import Axes, PyTree
from optax_extras._engine.batches import LayerRule, in_batches
from optax_extras._engine.context import both
from optax_extras._engine.slots import slot_of, unslotted
from optax_extras._engine.spreading import Arrays, Stack
from optax_extras._engine.step import Step
from optax_extras._numerics.dtypes import cast
from optax_extras._sharding.boxes import unboxed_leaves
from optax_extras._sharding.placement import split_like
from optax_extras._sharding.scattering import likely_shard
from optax_extras._sharding.splits import Shard, ShardSpec
from optax_extras._state import Moment
from optax_extras._tree.stacks import other_axes


class LayerPlan(NamedTuple):
    """How one leaf is read: the axes that index its layers, and the part that this device holds."""

    stacked: Axes
    shard: Shard
    # Whether its layers join the batches that are scattered over devices. If not, they stay where they are.
    batched: bool = True
    # The shapes of its entry in each table of statistics, if it has one. They start with the stacked axes.
    shapes: PyTree = None
    # A constant for the maths.
    option: Any = None
    # Its value of `shard_axes`, which under `jit` tells how an Auto mesh splits it.
    shard_spec: ShardSpec = None
    # The order in which the maths gets a layer's axes, if not their own.
    within: Axes = ()

    def order(self, rank: int) -> Axes:
        return (*self.stacked, *(self.within or other_axes(self.stacked, rank)))

    def stack(self, arrays: Arrays) -> Stack:
        leaf = arrays.like_leaf[0]
        order, under_jit = self.order(leaf.ndim), likely_shard(leaf, self.stacked, self.shard_spec)
        shards = self.shard.transposed(order), under_jit.transposed(order)
        return Stack(_transposed(arrays, order), len(self.stacked), *shards, self.option)

    def unstacked(self, arrays: Arrays) -> Arrays:
        return _transposed(arrays, np.argsort(self.order(arrays.like_leaf[0].ndim)).tolist())


def _transposed(arrays: Arrays, order: Sequence[int]) -> Arrays:
    return arrays._replace(like_leaf=tuple(a.transpose(order) for a in arrays.like_leaf))


def results_of(
    rule: LayerRule,
    t: Any,
    plans: Sequence[LayerPlan],
    arrays: Sequence[Arrays],
    wanted: jax.Array | None = None,
) -> list[Arrays]:
    """The rule's results for each leaf. Where `wanted` is false, those from a batch are zeros."""
    stacks = dict(enumerate(map(LayerPlan.stack, plans, arrays)))
    results = {i: rule.in_place(t, stacks.pop(i)) for i, plan in enumerate(plans) if not plan.batched}
    results |= in_batches(rule, t, stacks, wanted)
    return [plan.unstacked(results[index]) for index, plan in enumerate(plans)]


def step_layers(
    step: Step,
    rule: LayerRule,
    plans: Sequence[LayerPlan],
    t: jax.Array | None = None,
    moments: Sequence[tuple[PyTree, Moment]] = (),
    tables: Sequence[Any] = (),
    only_if: jax.Array | None = None,
    *,
    reads: Sequence[Sequence[jax.Array]] = (),
) -> tuple[list[PyTree], list[Any]]:
    """Replaces the updates by the rule's directions. Gives the moments and the tables to store.

    Where `only_if` is false the moments stay as they were, but the statistics in the tables still advance.
    `reads` are further arrays like the updates, which the rule gets after the moments and does not return.
    """
    olds, inputs = [step.take(tree) for tree, _ in moments], []
    for index, (name, g, plan) in enumerate(zip(step.names, step.updates, plans, strict=True)):
        slots = zip((slot_of(old[index]) for old in olds), moments, strict=True)
        loaded = [cast(slot.load(), moment.working_dtype(g.dtype)) for slot, (_, moment) in slots]
        beside = [_looked_up(table, name, plan.shapes, rule.statistics) for table in tables if plan.shapes]
        g = split_like(g, loaded[0]) if loaded else g
        inputs.append(Arrays((g, *loaded, *(split_like(each[index], g) for each in reads)), tuple(beside)))
    results = results_of(rule, t, plans, inputs, step.context.gate if step.context.seldom else None)
    directions, *news = ([results[i].like_leaf[n] for i in range(len(step))] for n in range(1 + len(olds)))
    step.replace(directions)

    def stored(tree: PyTree, old: Sequence[Any], new: Sequence[jax.Array]) -> PyTree:
        gate = step.context.gate if only_if is None else both(step.context.gate, only_if)
        pairs = zip(old, new, strict=True)
        return step.put(tree, [unslotted(slot_of(was).store(value, gate), was) for was, value in pairs])

    def updated(number: int, table: Any) -> Any:
        new = {step.names[i]: results[i].beside[number] for i, plan in enumerate(plans) if plan.shapes}
        kept = {name: jax.tree.map(step.commit_in_box, arrays, table[name]) for name, arrays in new.items()}
        return {**table, **kept} if kept else table

    trees = [tree for tree, _ in moments]
    return list(map(stored, trees, olds, news)), list(itertools.starmap(updated, enumerate(tables)))


def _looked_up(table: Any, name: str, shapes: PyTree, what: str) -> PyTree:
    """The arrays that a state holds under one leaf's name, which must have `shapes`."""
    found = unboxed_leaves(table.get(name)) if isinstance(table, Mapping) else None
    if (held := jax.tree.map(np.shape, found)) != shapes:
        raise ValueError(
            f"the state has {what} of shape {held} for '{name}', not {shapes}. It was made for other"
            " parameters or options. For `shard_map`, call `init` outside it, and pass these arrays whole."
        )
    return jax.tree.map(jnp.asarray, found)
