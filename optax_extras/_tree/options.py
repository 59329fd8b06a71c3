"""The one place that turns a per-leaf option, in any of its forms, into a value for each leaf."""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeAlias, TypeVar

import jax
import numpy as np
import optax

from optax_extras._base import checks
from optax_extras._base.types import Frozen, Path, PerLeaf, PyTree
from optax_extras._numerics.dtypes import is_inexact
from optax_extras._tree import paths
from optax_extras._tree.layout import WEIGHTS, Layout, LeafLayout, from_dimension_numbers, leaves_of
from optax_extras._tree.paths import Entry
from optax_extras._tree.rules import LeafRule

T = TypeVar("T")
_IN_A_CONFIG = ', which a config spells {"axes": [1]}'


def is_value(option: Any) -> bool:
    """Whether `option` is one value, although JAX would take it for a tree."""
    if type(option) is tuple:
        return all(isinstance(item, int | np.integer | str) and not isinstance(item, bool) for item in option)
    return option is None or isinstance(option, optax.MaskedNode)


def is_function(option: Any) -> bool:
    # An Equinox module full of flags is callable too, but is a tree.
    if isinstance(option, jax.tree_util.Partial):
        return True
    return callable(option) and paths.children(option) is None


def _may_train(value: Any) -> bool:
    return not paths.is_numeric(value) or is_inexact(value)


class Source(Frozen):
    """One call's `layout`, and those of its options that say what a leaf is."""

    layout: "Layout | Option[Any] | str | None" = "names"
    options: dict[str, "Option[Any]"] = dataclasses.field(default_factory=dict)

    @property
    def goes_by_names(self) -> bool:
        return self.layout in (None, "names")

    def may_hold_matrices(self, params: PyTree) -> bool:
        if isinstance(self.layout, Option):
            is_partial = is_function(self.layout.given) and any(
                map(paths.is_hidden, jax.tree.leaves(params, paths.is_hidden))
            )
            return is_partial or bool(jax.tree.leaves(self.layout.given_for(params)))
        leaves = leaves_of(self.layout).values() if isinstance(self.layout, Layout) else None
        return leaves is None or any(leaf.kind == "matrix" for leaf in leaves)

    def read(
        self, params: PyTree, found: Sequence[Entry], wanted: Sequence[Entry], is_whole: Sequence[bool] = ()
    ) -> list[LeafLayout | None]:
        """What it says of each of `wanted`, or `None` where names decide. Only whole shapes must be equal."""
        if isinstance(self.layout, Option):
            pairs = zip(wanted, self.layout.resolve(params, found, wanted, None), strict=True)
            return [numbers and from_dimension_numbers(entry, numbers) for entry, numbers in pairs]
        if not isinstance(self.layout, Layout):
            return [None] * len(wanted)
        leaves = leaves_of(self.layout)
        if missing := [entry for entry in wanted if entry.path not in leaves and _may_train(entry.value)]:
            raise ValueError(
                f"`layout` lacks {paths.list_names(missing)}. Trace it with the tree that the optimizer gets."
                f" It has: {paths.list_names([Entry(path, None, None) for path in leaves], 10)}."
            )
        for entry, whole in zip(wanted, is_whole or [False] * len(wanted), strict=True):
            traced = leaves[entry.path].shape if entry.path in leaves else np.shape(entry.value)
            shape = np.shape(entry.value) if paths.is_numeric(entry.value) else traced
            if shape != traced if whole else len(shape) != len(traced):
                raise ValueError(f"`layout` was traced with shape {traced} for '{entry.name}', not {shape}.")
        return [leaves.get(entry.path) for entry in wanted]


class Option(Generic[T], Frozen):
    """A per-leaf option, with the name that its errors use and the reader of one value."""

    name: str
    given: PerLeaf
    read: Callable[[str, Any], T]
    default: Any = None
    is_value: Callable[[Any], bool] = is_value
    source: Source = Source()

    def __post_init__(self) -> None:
        if isinstance(self.given, LeafRule):
            for value in self.given.choices():
                self._read(value)
        elif not is_function(self.given):
            for entry in paths.entries(self.given, self.is_value):
                self._read(entry.value, entry if entry.path else None)

    def _read(self, value: Any, entry: Entry | None = None) -> T:
        if value is ... or isinstance(value, optax.MaskedNode):
            value = self.default
        label = f"`{self.name}`" if entry is None else f"`{self.name}` at '{entry.name}'"
        return self.read(label, checks.static(self.name, value))

    def given_for(self, params: PyTree) -> Any:
        rule = getattr(self.given, "__self__", None)
        if isinstance(rule, LeafRule) and not self.source.goes_by_names:
            return rule  # Its method `resolve` would not see the layout.
        return self.given(params) if is_function(self.given) else self.given

    def asks_weights_only(
        self, params: PyTree, found: Sequence[Entry], wanted: Sequence[Entry]
    ) -> list[bool]:
        """For each of `wanted`, whether its value is left to `weights_only`."""
        if not wanted or not isinstance(rule := self.given_for(params), LeafRule):
            return [False] * len(wanted)
        assumed = ([entry._replace(is_weight=flag) for entry in wanted] for flag in (True, False))
        return list(map(operator.is_not, *(rule.values(found, each, [0] * len(each)) for each in assumed)))

    def resolve(
        self, params: PyTree, found: Sequence[Entry], wanted: Sequence[Entry], stacked: "StackedOption | None"
    ) -> list[T]:
        """The value for each of `wanted`, where `found` holds all the entries of `params`."""
        if not wanted:
            return []
        if isinstance(given := self.given_for(params), LeafRule):
            axes = stacked.resolve(params, found, wanted, None) if stacked else [()] * len(wanted)
            wanted = list(map(_as_laid_out, wanted, self.source.read(params, found, wanted)))
            try:
                values = given.values(found, wanted, [len(each or ()) for each in axes])
            except ValueError as error:
                raise ValueError(f"in `{self.name}`, {error}") from None
            return list(map(self._read, values, wanted))
        table = {entry.path: entry.value for entry in paths.entries(given, self.is_value)}
        if () in table:
            return [self._read(table[()])] * len(wanted)
        self._check_used(table, found, is_list=isinstance(given, list))
        return [self._read(self._look_up(table, entry), entry) for entry in wanted]

    # Trees are matched by path, not by structure: `optax.masked` and NNX both change the latter.
    def _look_up(self, table: dict[Path, Any], entry: Entry) -> Any:
        for length in range(len(entry.path), 0, -1):
            if entry.path[:length] in table:
                return table[entry.path[:length]]
        raise ValueError(
            f"`{self.name}` has no value for the leaf '{entry.name}'."
            " It must be a tree like the parameters, or a prefix of one."
        )

    def _check_used(self, table: dict[Path, Any], found: Sequence[Entry], is_list: bool) -> None:
        prefixes = {entry.path[:end] for entry in found for end in range(len(entry.path) + 1)}
        absent = {entry.path for entry in found if paths.is_absent(entry.value)}
        in_a_config = _IN_A_CONFIG * (self.name == "stacked")
        for path, value in table.items():
            if path in prefixes or value is None or any(path[:end] in absent for end in range(len(path))):
                continue
            raise ValueError(
                f"`{self.name}` has a value at '{'/'.join(path)}', which is not among the"
                f" parameters: {paths.list_names(found)}."
                + f" A list is read as a tree: write several axes as a tuple{in_a_config}."
                * is_list
            )


def _as_laid_out(entry: Entry, leaf: LeafLayout | None) -> Entry:
    return entry if leaf is None or leaf.is_unknown() else entry._replace(is_weight=leaf.kind in WEIGHTS)


# `None` leaves a leaf's stacked axes to the layout.
StackedOption: TypeAlias = Option[Sequence[int] | None]


def read_flag(label: str, value: Any) -> bool:
    if value is None:
        return True
    if isinstance(value, int) and value in (0, 1):
        return bool(value)
    raise TypeError(f"{label} must be True or False for each leaf, got {value!r}.")


def is_integers(value: Any) -> bool:
    return isinstance(value, tuple) and all(
        isinstance(item, int | np.integer) and not isinstance(item, bool) for item in value
    )


def read_stacked(label: str, value: Any) -> Sequence[int] | None:
    if value is None:
        return None
    if is_integers(value):
        return tuple(map(int, value))
    message = (
        f"{label} must be a number of leading axes (an integer >= 0, or True), or a tuple of axes"
        f"{_IN_A_CONFIG * isinstance(value, list)}, got {checks.brief(value)}."
    )
    if not isinstance(value, int):
        raise TypeError(message)
    if not 0 <= value < 2**31:
        raise ValueError(message)
    return range(value)


def read_axes(label: str, value: Any) -> str | tuple[int, ...]:
    """A tuple of axes, or "flax" or "torch" to go by names."""
    if isinstance(value, str) and value in ("flax", "torch"):
        return value
    axes = () if value is None else value if isinstance(value, tuple) else (value,)
    if is_integers(axes):
        return tuple(map(int, axes))
    raise ValueError(f"{label} must be 'flax', 'torch', a tuple of axes or None, got {value!r}.")
