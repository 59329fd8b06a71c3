"""Reads each leaf as matrices, by its layout and by `input_axes`, `stacked` and `splits`."""

from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple, TypeAlias

import numpy as np

from optax_extras._base.checks import brief
from optax_extras._base.types import Axes, Frozen, PerLeaf
from optax_extras._engine import Leaves, kinds
from optax_extras._engine.rates import Instead
from optax_extras._matrices.names import input_axes_of
from optax_extras._sharding.splits import Shard, ShardSpec
from optax_extras._tree.matrices import Matrices
from optax_extras._tree.options import Option, StackedOption, is_integers, read_axes
from optax_extras._tree.paths import Entry
from optax_extras._tree.stacks import other_axes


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

    def axes(self, leaves: Leaves) -> Iterator[tuple[Axes, Axes, Any]]:
        """Each leaf's stacked axes and input axes, and the splits that its layout has for those."""
        source = self.stacked.source
        options = leaves.option(self.input_axes), leaves.stacked_axes(self.stacked), leaves.layouts(source)
        for entry, wanted, stacked, leaf in zip(leaves.entries, *options, strict=True):
            if wanted != "flax" or source.goes_by_names:
                inputs = input_axes_of(entry, wanted, stacked)
            elif leaf and leaf.kind == "matrix" and 0 not in np.shape(entry.value):
                has_outputs = other_axes((*stacked, *leaf.inputs), np.ndim(entry.value))
                inputs = tuple(axis for axis in leaf.inputs if axis not in stacked) if has_outputs else ()
            else:
                inputs = ()
            splits = leaf.splits if leaf and (leaf.stacked, leaf.inputs) == (stacked, inputs) else 1
            yield stacked, inputs, splits

    def others(self, leaves: Leaves) -> list[int]:
        """The places of the leaves that hold no matrix."""
        return [index for index, (_, inputs, _) in enumerate(self.axes(leaves)) if not inputs]

    def for_adam(self, name: str, rate: Any) -> Instead | None:
        """An argument that takes the place of a rate for those leaves."""
        return None if rate is None else Instead(name, rate, self.others, (self.input_axes, self.stacked))

    def matrices(self, leaves: Leaves) -> dict[int, Found]:
        """By the place of their leaf."""
        options, found = (self.axes(leaves), leaves.option(self.splits), leaves.option(self.shard_axes)), {}
        for index, ((stacked, inputs, traced), splits, shard_spec) in enumerate(zip(*options, strict=True)):
            if inputs:
                entry, shard = leaves.entries[index], leaves.shard(index, shard_spec, "a matrix step")
                matrices = Matrices(
                    shard.whole_shape(np.shape(entry.value)), stacked, inputs, splits or traced
                )
                found[index] = Found(_checked(matrices, entry), shard, shard_spec)
        return found


def _checked(matrices: Matrices, entry: Entry) -> Matrices:
    if not matrices.groups:
        raise ValueError(
            f"`splits` is {brief(matrices.splits)} for '{entry.name}', which does not divide its"
            f" {matrices.size(matrices.output_axes)} outputs. Its shape {matrices.shape} is read as"
            f" {matrices._replace(splits=1)}, by `input_axes` and `stacked`."
        )
    return matrices
