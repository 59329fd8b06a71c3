"""`Layout`: what each leaf of a model is, and which of its axes do what."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import optax

from optax_extras._base import tables
from optax_extras._base.checks import brief
from optax_extras._base.pickling import PublicName
from optax_extras._base.types import Axes, Path
from optax_extras._tree.matrices import Matrices
from optax_extras._tree.paths import Entry
from optax_extras._tree.stacks import other_axes

WEIGHTS = ("matrix", "head", "table")
KINDS = (*WEIGHTS, "no matrix", "unknown")
DimensionNumbers = optax.contrib.MuonDimensionNumbers


class LeafLayout(NamedTuple):
    """One leaf. All axes are counted in its whole `shape`."""

    shape: tuple[int, ...]
    kind: str
    stacked: Axes = ()
    # Those that a product sums over, or those that index a table's rows.
    inputs: Axes = ()
    # Those over which AdaHessian averages.
    averaged: Axes = ()
    # The proportions of the parts of its outputs.
    splits: tuple[int, ...] = (1,)
    reason: str = ""

    def is_unknown(self, stacked: Sequence[int] | None = None) -> bool:
        """Whether it is unknown and could be a matrix, with these stacked axes or its own."""
        return (
            self.kind == "unknown" and len(self.shape) - len(self.stacked if stacked is None else stacked) > 1
        )

    @property
    def sizes(self) -> str:
        return str(Matrices(self.shape, self.stacked, self.inputs, self.splits))


class Layout:
    """What `trace_layout` has found each leaf to be. Pass it to an optimizer as `layout`.

    It is immutable, compares by value, can be stored in a config, and prints as a table.
    """

    # No dataclass, which Hydra would take apart, and no tuple, which JAX would.
    __slots__ = ("_leaves",)

    def __init__(self, leaves: Iterable[tuple[Path, LeafLayout | dict[str, Any]]]) -> None:
        self._leaves = {path: LeafLayout(**leaf) if isinstance(leaf, dict) else leaf for path, leaf in leaves}

    def __reduce__(self) -> tuple[Any, ...]:
        return PublicName("Layout"), ([(path, leaf._asdict()) for path, leaf in self._leaves.items()],)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self._leaves == other._leaves

    def __hash__(self) -> int:
        return hash(frozenset(self._leaves.items()))

    def _table(self) -> tuple[list[list[str]], list[str]]:
        rows = [["leaf", "shape", "kind", "stacked", "inputs", "matrices", "reason"]]
        for path, leaf in self._leaves.items():
            axes = (str(each or "-") for each in (leaf.stacked, leaf.inputs))
            sizes = leaf.sizes if leaf.kind in WEIGHTS else "-"
            rows.append([Entry(path, None, None).name, str(leaf.shape), leaf.kind, *axes, sizes, leaf.reason])
        kinds = collections.Counter(leaf.kind for leaf in self._leaves.values())
        return rows, [f"Leaves of each kind: {', '.join(f'{kind} {kinds[kind]:,}' for kind in KINDS)}."]

    def __repr__(self) -> str:
        return tables.as_text(*self._table())

    def _repr_html_(self) -> str:
        return tables.as_html(*self._table())


def leaves_of(layout: Layout) -> dict[Path, LeafLayout]:
    return layout._leaves


def read_dimension_numbers(label: str, value: Any) -> tuple[Axes, ...] | None:
    """The input axes and the output axes."""
    if value is None:
        return None
    axes = [np.ravel(each) for each in value] if isinstance(value, DimensionNumbers) else []
    if not axes or any(each.dtype.kind not in "iu" for each in axes):
        raise TypeError(
            f'{label} must be what `trace_layout` returns, "names", None, or a tree of'
            f" `optax.contrib.MuonDimensionNumbers` and None, got {brief(value)}."
        )
    return tuple(tuple(each.tolist()) for each in axes)


def from_dimension_numbers(entry: Entry, numbers: tuple[Axes, ...]) -> LeafLayout:
    shape = np.shape(entry.value)
    inputs, outputs = (tuple(sorted({a % len(shape) for a in axes if shape})) for axes in numbers)
    if not inputs or not set(inputs).isdisjoint(outputs):
        raise ValueError(
            f"`layout` has the reduction axes {numbers[0]} and the output axes {numbers[1]} for"
            f" '{entry.name}', which must be distinct axes of its shape {shape}."
        )
    # Of several input axes, the one next to the outputs is a convolution's channels.
    averaged = (inputs[:-1] if inputs < outputs else inputs[1:]) or inputs
    return LeafLayout(shape, "matrix", other_axes((*inputs, *outputs), len(shape)), inputs, averaged)
