"""The number of steps taken, and the rates of the next, read from an optimizer and its state."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_extras._algorithms.descent import ScheduleState
from optax_extras._base.types import Path, PyTree
from optax_extras._engine.leaves import Leaves
from optax_extras._engine.node import Node
from optax_extras._engine.own_rule import RuleState
from optax_extras._engine.rates import Rates
from optax_extras._engine.stage import Pipeline, Stage
from optax_extras._engine.states import TRAITS, find, unboxed
from optax_extras._tree import paths
from optax_extras._tree.layerwise import LayerwiseDecay
from optax_extras._tree.rules import LeafRule
from optax_extras._wrappers.eight_bit_state import EightBitMoment


class Key(NamedTuple):
    """What was recorded, for which leaf, and where. Without labels it is of the whole tree."""

    name: str
    leaf: Path = ()
    labels: Path = ()


def _trained_tree(state: PyTree) -> PyTree:
    """The shapes of the leaves that an optimizer steps, from its moments; `None` if it has none."""
    trees = []
    for found in find(state, tuple(TRAITS)):
        names = () if TRAITS[type(found)].curvature else TRAITS[type(found)].moments
        moments = (
            found.moments.values() if isinstance(found, RuleState) else [getattr(found, n) for n in names]
        )
        trees += [tree.codes if isinstance(tree, EightBitMoment) else tree for tree in moments]
    # Muon has two trees, each with holes for the other's leaves.
    shapes = {e.path: np.shape(e.value) for tree in trees for e in paths.leaves(tree)}

    def shape(entry: paths.Entry) -> Any:
        return jax.ShapeDtypeStruct(shapes[entry.path], np.float32) if entry.path in shapes else entry.value

    return paths.map_entries(shape, trees[0]) if trees else None


def _values(rates: Rates, count: jax.Array, optimizer_state: PyTree) -> Iterator[tuple[Path, Any]]:
    dtype, top = jax.dtypes.canonicalize_dtype(float), rates.given
    while isinstance(top, LayerwiseDecay):
        top = top.learning_rate
    if not isinstance(top, LeafRule):
        yield (), rates.values([top], count, dtype)[0]
    if isinstance(rates.given, LeafRule) and (leaves := Leaves(_trained_tree(optimizer_state))):
        for name, value in zip(leaves.names, rates.values(rates.unmasked(leaves), count, dtype), strict=True):
            yield (name,), jnp.ravel(value) if np.ndim(value) else value


def _stages(
    node: Node, state: PyTree, labels: Path, optimizer: PyTree
) -> Iterator[tuple[Node, Any, Path, Any]]:
    """Each node, its state, the labels of the parts that it is in, and the state of its whole optimizer."""
    yield node, state, labels, state if optimizer is None else optimizer
    inside = node.states_inside(state)
    optimizer = state if optimizer is None and isinstance(node, Pipeline) else optimizer
    for label, child, part in inside:
        branches = len(inside) > 1 and optimizer is None
        yield from _stages(child, part, (*labels, label) if branches else labels, optimizer)


def _counts_in(state: PyTree) -> list[Any]:
    """In a stage that we cannot see, the schedules' counts, or else any that is not of estimates."""

    def counts(node: Any) -> bool:
        is_curvature = type(node) in TRAITS and TRAITS[type(node)].curvature
        return "count" in getattr(node, "_fields", ()) and not is_curvature

    found = find(state, (ScheduleState, optax.ScaleByScheduleState))
    return [node.count for node in found or filter(counts, jax.tree.leaves(state, counts))]


def next_step(tx: Node, state: PyTree) -> dict[Key, jax.Array]:
    try:
        counted = [
            (node.rates(), unboxed(part.count), labels, optimizer)
            for node, part, labels, optimizer in _stages(tx, state, (), None)
            if isinstance(node, Stage) and node.rates()
        ]
    except (AttributeError, LookupError, TypeError, ValueError):
        raise ValueError(
            "`state` is not a state of `tx`. Was it made with other options or wrappers?"
        ) from None
    records = {
        Key(rates.name, leaf, labels): jnp.asarray(value, float)
        for applied, count, labels, optimizer in counted
        for rates in applied
        for leaf, value in _values(rates, count, optimizer)
    }
    counts = [count for _, count, *_ in counted] or list(map(unboxed, _counts_in(state)))
    return records | ({Key("step"): jnp.stack(counts).max(0)} if counts else {})
