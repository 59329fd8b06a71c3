"""`Layout`: what each leaf of a model is, and which of its axes do what."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import optax

from optax_extras._base import tables
from optax_extras._base.checks import brief, errors_from
from optax_extras._base.pickling import PublicName
from optax_extras._base.types import Axes, Path
from optax_extras._tree.matrices import Matrices
from optax_extras._tree.paths import Entry, list_names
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
    # Its shape and its splits in the model that `relative_to` was given.
    base_shape: tuple[int, ...] | None = None
    base_splits: tuple[int, ...] = (1,)

    @property
    def base(self) -> "LeafLayout":
        if self.base_shape is None:
            return self
        return self._replace(shape=self.base_shape, splits=self.base_splits)

    def as_dict(self) -> dict[str, Any]:
        fields = self._asdict()
        return fields if self.base_shape is not None else dict(list(fields.items())[:-2])

    def is_like(self, other: "LeafLayout") -> bool:
        """Whether the two differ in their sizes at most. An axis of length 1 may have any role."""
        if self.kind != other.kind or len(self.shape) != len(other.shape):
            return False
        axes = {axis for axis, pair in enumerate(zip(self.shape, other.shape, strict=True)) if 1 not in pair}
        roles = ((self.inputs, other.inputs), (self.stacked, other.stacked))
        return self.kind not in ("matrix", "head") or not any(axes & (set(a) ^ set(b)) for a, b in roles)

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
        return PublicName("Layout"), ([(path, leaf.as_dict()) for path, leaf in self._leaves.items()],)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self._leaves == other._leaves

    def __hash__(self) -> int:
        return hash(frozenset(self._leaves.items()))

    @errors_from("relative_to")
    def relative_to(self, base: "Layout") -> "Layout":
        """This layout, for training with the settings that were tuned on a narrower model.

        `adamw`, `adan`, `sparse_adan` and `muon` then multiply each leaf's learning rate by a factor, and
        divide its weight decay by the same. For a matrix or a head that takes AdamW's or Adan's step, the
        factor is the base's inputs over its own. For a matrix that takes Muon's, it keeps
        `s·√(inputs/outputs)` as it is in the base. For any other leaf it is 1. The other optimizers refuse
        the result. See Yang et al., [Tensor Programs V](https://arxiv.org/abs/2203.03466).

        Args:
            base: The narrower model's layout, with the same leaves.

        Examples:
            >>> def layout(width):
            ...     params = {"a": jnp.ones((4, width)), "b": jnp.ones((width, 2))}
            ...     return ox.trace_layout(lambda p, x: jnp.tanh(x @ p["a"]) @ p["b"], params, jnp.ones(4))
            >>> tx = ox.adamw(1.0, layout=layout(32).relative_to(layout(8)))
            >>> params = {"a": jnp.ones((4, 32)), "b": jnp.ones((32, 2))}
            >>> updates, _ = tx.update(params, tx.init(params), params)
            >>> {name: round(float(update[0, 0]), 3) for name, update in updates.items()}
            {'a': -1.0, 'b': -0.25}
        """
        if not isinstance(base, Layout):
            raise TypeError(f"`base` must be what `trace_layout` returns, got {brief(base)}.")
        if is_relative(base):
            raise ValueError("`base` is itself relative. Pass the plain layout of the model that was tuned.")
        for whose, one, other in (("`base`", base, self), ("this layout", self, base)):
            if missing := [Entry(path, None, None) for path in other._leaves if path not in one._leaves]:
                raise ValueError(
                    f"{whose} lacks {list_names(missing)}. Both models need the same leaves, so trace the"
                    " narrow one with as many layers as the wide one."
                )
        pairs = [(path, leaf, base._leaves[path]) for path, leaf in self._leaves.items()]
        for path, leaf, narrow in pairs:
            if not leaf.is_like(narrow):
                here, there = (
                    f"{each.kind} of shape {each.shape}, inputs {each.inputs} and stacked axes {each.stacked}"
                    for each in (leaf, narrow)
                )
                raise ValueError(
                    f"'{Entry(path, None, None).name}' is read as {here}, but in `base` as {there}."
                    " Trace the same function for both, with models that differ only in their sizes, and"
                    " give every matrix at least two inputs and two outputs."
                )
        return Layout((path, a._replace(base_shape=b.shape, base_splits=b.splits)) for path, a, b in pairs)

    def _table(self) -> tuple[list[list[str]], list[str]]:
        shown = 1 + is_relative(self)
        rows = [
            ["leaf", "shape", "kind", "stacked", "inputs", *("matrices", "in the base")[:shown], "reason"]
        ]
        for path, leaf in self._leaves.items():
            axes = (str(each or "-") for each in (leaf.stacked, leaf.inputs))
            sizes = (each.sizes if leaf.kind in WEIGHTS else "-" for each in (leaf, leaf.base)[:shown])
            rows.append(
                [Entry(path, None, None).name, str(leaf.shape), leaf.kind, *axes, *sizes, leaf.reason]
            )
        kinds = collections.Counter(leaf.kind for leaf in self._leaves.values())
        return rows, [f"Leaves of each kind: {', '.join(f'{kind} {kinds[kind]:,}' for kind in KINDS)}."]

    def __repr__(self) -> str:
        return tables.as_text(*self._table())

    def _repr_html_(self) -> str:
        return tables.as_html(*self._table())


def leaves_of(layout: Layout) -> dict[Path, LeafLayout]:
    return layout._leaves


def is_relative(layout: object) -> bool:
    return isinstance(layout, Layout) and any(x.base_shape is not None for x in layout._leaves.values())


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
