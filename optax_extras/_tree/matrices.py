"""How many matrices a leaf holds, and of which sizes, once its axes' roles are known."""

import collections
import itertools
import math
from typing import NamedTuple

from optax_extras._base.types import Axes
from optax_extras._tree.stacks import lengths, other_axes


class EqualParts(NamedTuple):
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
    def groups(self) -> tuple[EqualParts, ...]:
        """How each layer's outputs are cut. Empty if the proportions do not divide them."""
        outputs = self.size(self.output_axes)
        if isinstance(self.splits, int):
            return () if outputs % self.splits else (EqualParts(self.splits, outputs // self.splits),)
        total = sum(self.splits)
        sizes = [outputs * share // total for share in self.splits]
        groups = tuple(EqualParts(len(list(equal)), size) for size, equal in itertools.groupby(sizes))
        return groups if sum(sizes) == outputs else ()

    def __str__(self) -> str:
        counts = collections.Counter[int]()
        for parts, outputs in self.groups:
            counts[outputs] += parts * self.size(self.stacked)
        inputs = self.size(self.input_axes)
        return " + ".join(f"{count} × ({inputs}→{outputs})" for outputs, count in counts.items())
