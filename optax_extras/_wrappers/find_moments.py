"""Tells the moments in any optimizer's state from what must keep its precision."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import optax

from optax_extras._base.traces import depends_on_inputs
from optax_extras._base.types import PyTree
from optax_extras._engine.states import TRAITS
from optax_extras._tree.paths import Entry, children, entries, is_numeric

# States whose own fields are not moments, though their inner state may hold some.
_FULL_PRECISION = (optax.InjectStatefulHyperparamsState, optax.MultiStepsState)
_INNER_FIELDS = ("inner_state", "inner_opt_state")


def _by_field(node: Any, verdict: bool | None = None) -> Iterator[bool | None]:
    """For each leaf, whether its field holds moments; `None` where the field does not say."""
    named = children(node)
    if named is None:
        yield verdict
    is_state = hasattr(node, "_fields") and verdict is None
    for key, child in named or ():
        if not is_state or key in _INNER_FIELDS:
            yield from _by_field(child, verdict)
        elif isinstance(node, _FULL_PRECISION) or key.endswith("params"):
            yield from _by_field(child, False)
        else:
            yield from _by_field(child, TRAITS[type(node)].moments if type(node) in TRAITS else None)


def _leaves(tree: PyTree) -> list[Entry]:
    return entries(tree, is_leaf=lambda _: False)


def moments_of(state: PyTree, params: PyTree, init: Callable[[PyTree], PyTree]) -> list[bool]:
    """For each leaf of `state`, which `init` gave, whether it is a float32 moment.

    Others' states also hold constants and copies of the parameters, which rounding would move.
    """
    places = {(entry.path, np.shape(entry.value)) for entry in _leaves(params)}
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

    verdicts = list(map(narrowed, _leaves(state), _by_field(state)))
    copies = depends_on_inputs(init, params) if None in verdicts else [False] * len(verdicts)
    return [not copy if verdict is None else verdict for verdict, copy in zip(verdicts, copies, strict=True)]
