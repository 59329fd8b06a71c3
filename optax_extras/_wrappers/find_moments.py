"""Tells the moments in any optimizer's state from what must keep its precision."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import optax

from optax_extras._base.traces import depends_on_inputs
from optax_extras._base.types import Path, PyTree
from optax_extras._engine.states import TRAITS
from optax_extras._numerics.codes import EITHER, SIGNED, SQUARES, Code
from optax_extras._tree import paths
from optax_extras._tree.paths import Entry, children, is_numeric

# States whose own fields are not moments, though their inner state may hold some. They keep sums,
# copies of the parameters, or arrays of which only a small difference is used.
_FULL_PRECISION = (
    optax.InjectStatefulHyperparamsState,
    optax.MultiStepsState,
    optax.ApplyEvery,
    optax.ScaleByRStdDevState,
    optax.ScaleByLBFGSState,
    optax.ScaleByBacktrackingLinesearchState,
    optax.ScaleByZoomLinesearchState,
    optax.contrib.COCOBState,
    optax.contrib.MadgradState,
    optax.contrib.MechanicState,
    optax.contrib.SAMState,
    optax.contrib.ScheduleFreeState,
)
_INNER_FIELDS = ("inner_state", "inner_opt_state", "opt_state", "base_optimizer_state")
# This decides what the bytes in a checkpoint mean, so no type may join it or change later.
_OPTAX_CODES: dict[type, dict[str, Code]] = {
    optax.TraceState: {"trace": SIGNED},
    optax.ScaleByLionState: {"mu": SIGNED},
    optax.ScaleByNovogradState: {"mu": SIGNED},
    optax.ScaleByRmsState: {"nu": SQUARES},
    optax.ScaleByRssState: {"sum_of_squares": SQUARES},
    optax.FactoredState: {"v": SQUARES},
    optax.ScaleByAdamState: {"mu": SIGNED, "nu": SQUARES},
    optax.ScaleByBeliefState: {"mu": SIGNED, "nu": SQUARES},
    optax.ScaleByAmsgradState: {"mu": SIGNED, "nu": SQUARES, "nu_max": SQUARES},
    optax.ScaleByAdaDeltaState: {"e_g": SQUARES, "e_x": SQUARES},
    optax.ScaleByAdanState: {"m": SIGNED, "v": SIGNED, "n": SQUARES, "g": SIGNED},
}


def _is_moment(state: Any, field: str) -> bool | None:
    """Whether a field holds moments; `None` where it does not say."""
    if not hasattr(state, "_fields") or field in _INNER_FIELDS:
        return None
    if isinstance(state, _FULL_PRECISION) or field.endswith(("params", "params0")):
        return False
    return field in TRAITS[type(state)].moments if type(state) in TRAITS else None


def code_of(state: Any, field: str) -> Code:
    """How the moments in a field are stored in 8 bits."""
    if type(state) in TRAITS and (moment := TRAITS[type(state)].moments.get(field)):
        return EITHER if moment.of_any_sign else SQUARES if moment.squares else SIGNED
    return _OPTAX_CODES.get(type(state), {}).get(field, EITHER)


def _by_field(node: Any, verdict: bool | None = None) -> Iterator[bool | None]:
    named = children(node)
    if named is None:
        yield verdict
    for key, child in named or ():
        # A moment that is already in 8 bits is a state of ours within a moment's field.
        undecided = verdict is None or type(node) in TRAITS
        yield from _by_field(child, _is_moment(node, key) if undecided else verdict)


def moments_of(state: PyTree, params: PyTree, init: Callable[[PyTree], PyTree]) -> list[bool]:
    """For each leaf of `state`, which `init` gave, whether it is a float32 moment.

    Others' states also hold constants and copies of the parameters, which rounding would move.
    """
    places = {(entry.path, np.shape(entry.value)) for entry in paths.leaves(params)}
    shapes = {shape for _, shape in places} - {()}

    def narrowed(entry: Entry, verdict: bool | None) -> bool | None:
        if not (
            is_numeric(entry.value) and np.shape(entry.value) in shapes and entry.value.dtype == np.float32
        ):
            return False
        # A constant can have a parameter's shape by chance, but not its path as well.
        spans = itertools.combinations_with_replacement(range(len(entry.path) + 1), 2)
        filed = any((entry.path[start:end], entry.value.shape) in places for start, end in spans)
        return verdict if verdict or filed else False

    verdicts = list(map(narrowed, paths.leaves(state), _by_field(state)))
    copies = depends_on_inputs(init, params) if None in verdicts else [False] * len(verdicts)
    return [not copy if verdict is None else verdict for verdict, copy in zip(verdicts, copies, strict=True)]


def map_fields(change: Callable[[Any, str, Path], Any], node: Any, path: Path = ()) -> Any:
    """`node` with `change(child, field, path)` for each child. A box adds nothing to the path."""

    def changed(keys: Any, child: Any) -> Any:
        field = paths.key_name(keys)
        return change(child, field, path if paths.is_box(node) else (*path, field))

    return (
        jax.tree.map_with_path(changed, node, is_leaf=lambda child: child is not node)
        if children(node)
        else node
    )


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
    change: Callable[[PyTree, Code], Any], state: PyTree, params: PyTree, init: Callable[[PyTree], PyTree]
) -> PyTree:
    """`state`, which `init` gave, with `change(tree, code)` in place of each whole tree of moments."""

    @functools.cache
    def moments() -> set[Path]:
        return {
            e.path
            for e, chosen in zip(paths.leaves(state), moments_of(state, params, init), strict=True)
            if chosen
        }

    def holds_moments(tree: PyTree, path: Path) -> bool:
        # `optax.tree.map_params` learns a state's structure from parameters that have no leaves.
        found = paths.leaves(tree)
        return _is_like(tree, params) and (not found or any(path + e.path in moments() for e in found))

    def visit(holder: Any, node: Any, field: str, path: Path) -> Any:
        verdict, code = _is_moment(holder, field), code_of(holder, field)
        if verdict is False or (type(node) in TRAITS and code is not EITHER):
            return node
        if code is not EITHER or (type(holder) not in _OPTAX_CODES and holds_moments(node, path)):
            return change(node, code)
        return map_fields(functools.partial(visit, node), node, path)

    return visit(None, state, "", ())
