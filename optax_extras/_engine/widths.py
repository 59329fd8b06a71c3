"""What a layout from `relative_to` makes of each leaf's learning rate."""

import math
from typing import Any

from optax_extras._base.types import Frozen
from optax_extras._engine.leaves import Leaves
from optax_extras._tree import paths
from optax_extras._tree.layout import LeafLayout, is_relative
from optax_extras._tree.options import Option, Source
from optax_extras._tree.stacks import lengths


class Widths(Frozen):
    """For a step whose elements keep their size at any width, as Adam's and Adan's do.

    Such a step changes each output by a sum over the inputs, so the learning rate falls as they grow.
    """

    source: Source

    def __bool__(self) -> bool:
        return is_relative(self.source.layout)

    @property
    def options(self) -> tuple[Option[Any], ...]:
        """Those that `factors` reads."""
        return ()

    def factors(self, leaves: Leaves) -> list[Any]:
        """For each leaf a number, or an array that broadcasts to the whole leaf."""
        return [by_inputs(leaves, index, leaf) for index, leaf in enumerate(leaves.layouts(self.source))]


def by_inputs(leaves: Leaves, index: int, leaf: LeafLayout | None) -> float:
    if leaf is None or leaf.base_shape in (None, leaf.shape):
        return 1.0
    if leaf.is_unknown():
        leaves.refuse(
            f"`relative_to` needs the inputs of {paths.list_names([leaves.entries[index]])}, which is unknown"
            f" to `layout`: {leaf.reason}. Give `trace_layout` a function that shows its use, or freeze it."
        )
    if leaf.kind not in ("matrix", "head"):
        return 1.0
    inputs = tuple(axis for axis in leaf.inputs if axis not in leaf.stacked)  # The user may have stacked one.
    base, own = (math.prod(lengths(shape, inputs)) for shape in (leaf.base.shape, leaf.shape))
    return base / own
