"""Reads each leaf as matrices, by its layout and by `input_axes`, `stacked` and `splits`."""

import collections
import itertools
import math
from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple, TypeAlias

import numpy as np

from optax_extras._base.checks import brief
from optax_extras._base.types import Axes, Frozen, PerLeaf
from optax_extras._engine import Leaves, kinds
from optax_extras._engine.rates import Instead
from optax_extras._matrices.names import input_axes_of
from optax_extras._sharding.splits import Shard, ShardSpec
from optax_extras._tree.options import Option, StackedOption, is_integers, read_axes
from optax_extras._tree.paths import Entry
from optax_extras._tree.stacks import lengths, other_axes


def read_splits(label: str, value: Any) -> int | tuple[int, ...] | None:
    if value is None:
        return None
    numbers = value if isinstance(value, tuple) else (value,)
    if not (is_integers(numbers) and min(numbers, default=0) >= 1):
        raise (ValueError if is_integers(numbers) else TypeError)(
            f"{label} must be a number of equal parts, or a tuple of their proportions, in integers >= 1,"
            f" got {brief(value)}."
        )
    return tuple(map(int, numbers)) if isinstance(value, tuple) else int(numbers[0])


InputAxes: TypeAlias = Annotated[PerLeaf, kinds.EachLeaf(read_axes, default="flax")]
Splits: TypeAlias = Annotated[PerLeaf, kinds.EachLeaf(read_splits)]


class Run(NamedTuple):
    """Parts of a layer that lie side by side, and have equally many outputs."""

    parts: int
    outputs: int


class Matrices(NamedTuple):
    """The matrices in one leaf. `shape` is that of the whole leaf, on all devices."""

    shape: tuple[int, ...]
    stacked: Axes
    input_axes: Axes
    splits: int | tuple[int, ...] = 1

    @property
    def output_axes(self) -> Axes:
        return other_axes((*self.stacked, *self.input_axes), len(self.shape))

    def size(self, axes: Axes) -> int:
        return math.prod(lengths(self.shape, axes))

    @property
    def runs(self) -> tuple[Run, ...]:
        """How each layer's outputs are cut. Empty if the proportions do not divide them."""
        outputs = self.size(self.output_axes)
        if isinstance(self.splits, int):
            return () if outputs % self.splits else (Run(self.splits, outputs // self.splits),)
        total = sum(self.splits)
        sizes = [outputs * share // total for share in self.splits]
        runs = tuple(Run(len(list(equal)), size) for size, equal in itertools.groupby(sizes))
        return runs if sum(sizes) == outputs else ()

    def __str__(self) -> str:
        counts = collections.Counter[int]()
        for parts, outputs in self.runs:
            counts[outputs] += parts * self.size(self.stacked)
        inputs = self.size(self.input_axes)
        return " + ".join(f"{count} × ({inputs}→{outputs})" for outputs, count in counts.items())


class Found(NamedTuple):
    """A leaf's matrices, the part of it that this device holds, and its value of `shard_axes`."""

    matrices: Matrices
    shard: Shard
    shard_spec: ShardSpec


class Reading(Frozen):
    """The options that say what the matrices are."""

    input_axes: Option[Any]
    stacked: StackedOption
    splits: Option[Any]
    shard_axes: Option[ShardSpec]

    def _axes(self, leaves: Leaves) -> Iterator[tuple[Axes, Axes, Any]]:
        """Each leaf's stacked axes and input axes, and the splits that its layout has for those."""
        source = self.stacked.source
        options = leaves.option(self.input_axes), leaves.stacked_axes(self.stacked), leaves.layouts(source)
        for entry, wanted, stacked, leaf in zip(leaves.entries, *options, strict=True):
            if wanted != "flax" or source.goes_by_names:
                inputs = input_axes_of(entry, wanted, stacked)
            else:
                inputs = (
                    tuple(a for a in leaf.inputs if a not in stacked)
                    if leaf and leaf.kind == "matrix"
                    else ()
                )
                inputs *= len(stacked) + len(inputs) < np.ndim(entry.value) and 0 not in np.shape(entry.value)
            yield (
                stacked,
                inputs,
                leaf.splits if leaf and (leaf.stacked, leaf.inputs) == (stacked, inputs) else 1,
            )

    def others(self, leaves: Leaves) -> list[int]:
        """The places of the leaves that hold no matrix."""
        return [index for index, (_, inputs, _) in enumerate(self._axes(leaves)) if not inputs]

    def for_adam(self, name: str, rate: Any) -> Instead | None:
        """An argument that takes the place of a rate for those leaves."""
        return None if rate is None else Instead(name, rate, self.others, (self.input_axes, self.stacked))

    def matrices(self, leaves: Leaves) -> dict[int, Found]:
        """By the place of their leaf."""
        options, found = (self._axes(leaves), leaves.option(self.splits), leaves.option(self.shard_axes)), {}
        for index, ((stacked, inputs, traced), splits, shard_spec) in enumerate(zip(*options, strict=True)):
            if inputs:
                entry, shard = leaves.entries[index], leaves.shard(index, shard_spec, "a matrix step")
                matrices = Matrices(
                    shard.whole_shape(np.shape(entry.value)), stacked, inputs, splits or traced
                )
                found[index] = Found(_checked(matrices, entry), shard, shard_spec)
        return found


def _checked(matrices: Matrices, entry: Entry) -> Matrices:
    if not matrices.runs:
        raise ValueError(
            f"`splits` is {brief(matrices.splits)} for '{entry.name}', which does not divide its"
            f" {matrices.size(matrices.output_axes)} outputs. Its shape {matrices.shape} is read as"
            f" {matrices._replace(splits=1)}, by `input_axes` and `stacked`."
        )
    return matrices
