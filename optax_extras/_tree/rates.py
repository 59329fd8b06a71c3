"""Reads a learning rate or a weight decay: a number, a schedule, a rule, or a tree of the first two."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from optax_extras._base import checks
from optax_extras._base.types import PyTree, ScalarOrSchedule
from optax_extras._tree import paths
from optax_extras._tree.options import Option, is_function
from optax_extras._tree.paths import Entry
from optax_extras._tree.rules import LeafRule

GivenRate: TypeAlias = ScalarOrSchedule | LeafRule | Mapping[Any, Any] | list[Any] | tuple[Any, ...]


def is_rate_tree(given: Any) -> bool:
    return given is not None and not callable(given) and paths.children(given) is not None


def is_one_rate(node: Any) -> bool:
    return paths.is_absent(node) or is_function(node)


def _as_it_is(label: str, place: int | None) -> int | None:
    return place


class RateTree(LeafRule):
    """A tree like the parameters, or a prefix of one. Where it has `None`, it sets nothing."""

    def __init__(self, name: str, tree: PyTree) -> None:
        self._rates: list[ScalarOrSchedule] = []

        def numbered(entry: Entry) -> Any:
            if paths.is_absent(entry.value):
                return entry.value
            self._rates.append(checks.number_or_schedule(name, entry.value, f" at '{entry.name}'"))
            return len(self._rates) - 1

        # An option holds only constants, and rates may be traced. So it holds their places in the list.
        places = paths.map_entries(numbered, tree, is_one_rate)
        self._places = Option(name, places, _as_it_is, is_value=paths.is_absent)

    @property
    def tree(self) -> PyTree:
        return jax.tree.map(self._rates.__getitem__, self._places.given)

    def choices(self) -> list[Any]:
        return self._rates

    def values(self, found: Sequence[Entry], wanted: Sequence[Entry], layer_axes: Sequence[int]) -> list[Any]:
        places = self._places.resolve(None, found, wanted, None)
        return [... if place is None else self._rates[place] for place in places]


def read_rate(name: str, given: Any) -> ScalarOrSchedule | LeafRule:
    if is_rate_tree(given):
        return RateTree(name, given)
    if not isinstance(given, LeafRule):
        return checks.number_or_schedule(name, given)
    for choice in given.choices():
        if choice is not ...:
            checks.number_or_schedule(name, choice)
    return given


def require_a_schedule(name: str, function: Any, params: PyTree) -> None:
    """A function that maps over the parameters would map over a step count too, and give all one rate."""
    if paths.children(params) is None:
        return
    if type(function) is type(params):
        raise TypeError(
            f"`{name}` is callable, so it is read as a schedule. To give a value for each leaf of an Equinox"
            " model, put both the values and the parameters in a list."
        )
    result = None
    with contextlib.suppress(Exception):  # As nearly every real schedule does.
        result = function(params)
    if result is not params and is_rate_tree(result) and not any(map(np.ndim, jax.tree.leaves(result))):
        raise TypeError(
            f"`{name}` is a function of the parameters, but any function is read as a schedule of the step"
            f" count. Pass the pytree that it returns, as in `{name}=function(params)`."
        )
