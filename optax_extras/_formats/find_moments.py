"""Tells the moments in any optimizer's state from what must keep its precision."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from optax_extras._base.types import Path, PyTree
from optax_extras._state import Moment, Place, rewrite, walk
from optax_extras._tree import paths
from optax_extras._tree.paths import is_numeric
from optax_extras._xla.jaxprs import depends_on_inputs


def declared_moment(place: Place) -> Moment | None:
    """What its state says of the moment at `place`, unless that leaves its sign open."""
    moment = place.holder_traits.moments.get(place.field)
    return None if moment is None or moment.by_name else moment


def _by_field(place: Place) -> bool | None:
    """Whether a field of a state holds moments; `None` where the state does not say."""
    traits = place.holder_traits
    if not (place.holder and hasattr(place.holder.node, "_fields")) or place.field == traits.inner:
        return None
    if place.field.endswith(("params", "params0")):
        return False
    return place.field in traits.moments if traits.lists_all_moments else None


def _by_fields_around(place: Place) -> bool | None:
    """The outermost field that says so decides, unless a state of ours, such as a format's, lies within."""
    outer = None if place.holder is None or place.holder_traits.ours else _by_fields_around(place.holder)
    return _by_field(place) if outer is None else outer


def moments_of(state: PyTree, params: PyTree, init: Callable[[PyTree], PyTree]) -> list[bool]:
    """For each leaf of `state`, which `init` gave, whether it is a float32 moment.

    Others' states also hold constants and copies of the parameters, which rounding would move.
    """
    places = {(entry.path, np.shape(entry.value)) for entry in paths.leaves(params)}
    shapes = {shape for _, shape in places} - {()}

    def narrowed(leaf: Place) -> bool | None:
        if not (is_numeric(leaf.node) and np.shape(leaf.node) in shapes and leaf.node.dtype == np.float32):
            return False
        # A constant can have a parameter's shape by chance, but not its path as well.
        spans = itertools.combinations_with_replacement(range(len(leaf.path) + 1), 2)
        named = any((leaf.path[start:end], leaf.node.shape) in places for start, end in spans)
        return verdict if (verdict := _by_fields_around(leaf)) or named else False

    leaves = (place for place in walk(state, until=lambda _: False) if paths.children(place.node) is None)
    verdicts = list(map(narrowed, leaves))
    copies = depends_on_inputs(init, params) if None in verdicts else [False] * len(verdicts)
    return [not copy if verdict is None else verdict for verdict, copy in zip(verdicts, copies, strict=True)]


def _is_like(tree: PyTree, params: PyTree) -> bool:
    """Whether `tree` has an array of each parameter's shape, but for those that are hidden from it."""
    structure: Any
    leaves, structure = jax.tree.flatten(tree, paths.is_absent)
    try:
        pairs = zip(leaves, structure.flatten_up_to(params), strict=True)
    except ValueError:
        return False
    return not paths.is_absent(tree) and all(
        paths.is_absent(leaf) or (is_numeric(weight) and np.shape(leaf) == np.shape(weight))
        for leaf, weight in pairs
    )


def map_moments(
    change: Callable[[PyTree, Moment | None], Any],
    state: PyTree,
    params: PyTree,
    init: Callable[[PyTree], PyTree],
) -> PyTree:
    """`state`, which `init` gave, with `change(tree, declared)` in place of each whole tree of moments."""

    @functools.cache
    def moments() -> set[Path]:
        return {e.path for e in itertools.compress(paths.leaves(state), moments_of(state, params, init))}

    def holds_moments(tree: PyTree, path: Path) -> bool:
        # `optax.tree.map_params` learns a state's structure from parameters that have no leaves.
        found = paths.leaves(tree)
        return _is_like(tree, params) and (not found or any(path + e.path in moments() for e in found))

    def visit(place: Place) -> Any:
        moment, holder = declared_moment(place), place.holder_traits
        if _by_field(place) is False or (place.traits.ours and moment is not None):
            return place.node
        may_hold_others = holder.ours or not holder.moments
        if moment is not None or (may_hold_others and holds_moments(place.node, place.path)):
            return change(place.node, moment)
        return ...

    return rewrite(state, visit)
