"""The number of steps taken, and the rates of the next, read from an optimizer and its state."""

from collections.abc import Container, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_extras._base.types import Path, PyTree
from optax_extras._engine import Leaves, Node, Stage
from optax_extras._engine.factories import ScheduledCall, steps_taken
from optax_extras._engine.rates import Rates
from optax_extras._engine.stage import Pipeline
from optax_extras._engine.widths import Widths
from optax_extras._stages.descent import ScheduleState
from optax_extras._state import Role, find, outermost, traits_of, unboxed, walk
from optax_extras._tree import paths
from optax_extras._tree.layerwise import LayerwiseDecay
from optax_extras._tree.options import is_function
from optax_extras._tree.rules import LeafRule
from optax_extras._wrappers.composition import Partition
from optax_extras._wrappers.freeze import Freeze


class Metric(NamedTuple):
    """What was recorded, for which leaf, and where. Without labels it is of the whole tree."""

    name: str
    leaf: Path = ()
    labels: Path = ()


def _trained_tree(state: PyTree) -> PyTree:
    """The shapes of the leaves that an optimizer steps, from its moments; `None` if it has none."""
    trees: list[PyTree] = []
    for place in walk(state):
        traits = place.holder_traits
        if traits.ours and not traits.curvature and (moment := traits.moments.get(place.field)):
            trees += place.node.values() if moment.by_name else [place.node]
    trees = [tree[0] if traits_of(tree).packing else tree for tree in trees]  # Codes have the leaves' shapes.
    # Muon has two trees, each with holes for the other's leaves.
    shapes = {e.path: np.shape(e.value) for tree in trees for e in paths.leaves(tree)}

    def shape(entry: paths.Entry) -> Any:
        return jax.ShapeDtypeStruct(shapes[entry.path], np.float32) if entry.path in shapes else entry.value

    return paths.map_entries(shape, trees[0]) if trees else None


class _ByPart(Widths):
    """A fused kernel's factors, once for each run of equal ones and along a new first axis."""

    by_output: Widths

    def factors(self, leaves: Leaves) -> list[Any]:
        return [
            np.reshape([f for f, _ in groupby(each.flat)], (-1, *[1] * each.ndim)) if np.ndim(each) else each
            for each in self.by_output.factors(leaves)
        ]


def _values(rates: Rates, count: jax.Array, around: Sequence[PyTree]) -> Iterator[tuple[str, Path, Any]]:
    dtype = jax.dtypes.canonicalize_dtype(float)
    for name, top in rates.arguments.items():
        while isinstance(top, LayerwiseDecay):
            top = top.learning_rate
        if not isinstance(top, LeafRule):
            yield name, (), rates.values([top], count, dtype)[0]
    # The state shows neither the parameters that a function would read, nor the length of a split stack.
    options = (
        rates.mask,
        rates.stacked,
        *(o for each in (rates.instead, rates.widths) if each for o in each.options),
    )
    reads_params = any(option and is_function(option.given) for option in options)
    by_leaf = rates.widths or any(isinstance(given, LeafRule) for given in rates.arguments.values())
    if by_leaf and not (reads_params or rates.needs_whole_shapes()):
        leaves = Leaves(next((tree for tree in map(_trained_tree, around) if tree is not None), None))
        if rates.widths:
            rates = rates._replace(widths=_ByPart(rates.widths.source, rates.widths))
        for name, value in zip(leaves.names, rates.values(rates.of(leaves), count, dtype), strict=True):
            yield rates.name, (name,), jnp.ravel(value) if np.ndim(value) else value


def _stages(
    node: Node, state: PyTree, labels: Path = (), around: tuple[PyTree, ...] = ()
) -> Iterator[tuple[Node, Any, Path, tuple[PyTree, ...]]]:
    """Each node, its state, its labels, and the states around it for the same leaves, nearest first."""
    yield node, state, labels, (state, *around)
    inside = node.states_inside(state)
    around = () if isinstance(node, Partition | Freeze) else (state, *around)
    branches = len(inside) > 1 and not isinstance(node, Pipeline)
    for label, child, part in inside:
        yield from _stages(child, part, (*labels, label) if branches else labels, around)


def _counts_in(state: PyTree) -> Iterator[Any]:
    """For stages that we cannot see: the innermost counts, unless they are of estimates or of calls."""

    for place in outermost(
        state, lambda p: "count" in getattr(p.node, "_fields", ()) and not p.traits.curvature
    ):
        inside = getattr(place.node, "inner_state", ())
        is_of_steps = place.traits.role is Role.AVERAGE or not find(inside, lambda traits: traits.stepped)
        yield from list(_counts_in(inside)) or ([place.node.count] if is_of_steps else [])


def next_step(tx: Node, state: PyTree, taken: Container[str] = ()) -> dict[Metric, jax.Array]:
    try:
        stages = list(_stages(tx, state))
        counted = [
            (node.rates(), unboxed(part.count), labels, around)
            for node, part, labels, around in stages
            if isinstance(node, Stage) and node.rates()
        ]
    except (AttributeError, LookupError, TypeError, ValueError):
        raise ValueError(
            "`state` is not a state of `tx`. Was it made with other options or wrappers?"
        ) from None
    scheduled = [
        (n, steps_taken(part), labels) for n, part, labels, _ in stages if isinstance(n, ScheduledCall)
    ]
    counts = [count for _, count, _, _ in counted] + [count for _, count, _ in scheduled]
    if any(count.ndim for count in counts):  # It came out of `pmap` or `vmap`.
        return jax.vmap(lambda one: next_step(tx, one, taken))(state)
    records = {
        Metric(name, leaf, labels): jnp.asarray(value, float)
        for applied, count, labels, around in counted
        for rates in applied
        for name, leaf, value in _values(rates, count, around)
    }
    for node, count, labels in scheduled:
        for name, value in node.values(count).items():
            # A hyperparameter may have any name, and nested stages have the same labels.
            key = Metric(name, (), labels)
            while key in records or key.name in taken:
                key = key._replace(name=f"{node.name}/{key.name}")
            records[key] = jnp.asarray(value, float)
    schedules = [each.count for each in find(state, ScheduleState) or find(state, optax.ScaleByScheduleState)]
    counts = [count for _, count, *_ in counted] or list(map(unboxed, schedules or _counts_in(state)))
    return records | ({Metric("step"): jnp.stack(counts).max(0)} if counts else {})
