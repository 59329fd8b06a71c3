"""What a traced model does with one leaf, and what that makes the leaf."""

import collections
import math
from collections.abc import Sequence, Set
from typing import NamedTuple

from optax_extras._matrices.views import View
from optax_extras._tree.layout import LeafLayout
from optax_extras._tree.stacks import other_axes


class Product(NamedTuple):
    """The axes of a leaf in a product. `flaw` says why it is no matrix there, if it is none."""

    inputs: Set[int]
    outputs: Set[int]
    window: Set[int]
    flaw: str


class Uses:
    # The product that decides, and whether that only served to normalise the weight, as in a spectral norm.
    product: Product | None = None
    is_normalised = False
    # The axes that are looked up, those that a loop runs over, and those whose results are taken as experts'.
    rows: Set[int] = frozenset()
    looped: Set[int] = frozenset()
    experts: Set[int] = frozenset()
    # Why it is unknown, unless a product or a lookup says what it is.
    obstacle = ""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape
        # For each axis, the parts that it or its result was cut into, and the axes of which one was a slice.
        self.parts, self.indexed = collections.defaultdict[int, set[range]](set), set[int]()
        # Each time that it was added to an activation or scaled one, it and the results in that activation.
        self.meetings: list[tuple[View, Sequence[View]]] = []

    def multiply(
        self, inputs: Set[int], outputs: Set[int], window: Set[int] = frozenset(), flaw: str = ""
    ) -> None:
        is_wide = {axis for axis in inputs | outputs if self.shape[axis] > 1}
        flaw = flaw or "it has one input or one output" * (not (is_wide & inputs and is_wide & outputs))
        if self.product is None or self.is_normalised or (self.product.flaw and not flaw):
            self.product, self.is_normalised = Product(inputs, outputs, window, flaw), False

    @property
    def outputs(self) -> Set[int]:
        return self.product.outputs if self.product else set(range(len(self.shape)))

    def is_reversed(self, inputs: Set[int]) -> bool:
        product = self.product
        return bool(product and not (product.flaw or self.is_normalised) and inputs & product.outputs)

    def _decisive(self) -> Product | None:
        """A table may serve as a head too. But rows that are multiplied as matrices are experts."""
        product = self.product
        is_table = product and self.rows and (product.flaw or self.rows & (product.inputs | product.outputs))
        return None if is_table else product

    def own_stack(self) -> Set[int]:
        if (product := self._decisive()) is None:
            indexed = {axis for axis in self.indexed if sum(len(part) == 1 for part in self.parts[axis]) > 1}
            return (self.looped | self.experts | indexed) - self.rows
        wide = {axis for axis, size in enumerate(self.shape) if size > 1}
        return (self.experts | (wide | self.looped) - product.outputs) - product.inputs

    def _widths(self, axis: int, whole: range, is_last: bool) -> list[int]:
        """The widths of the finest parts that fill `whole`. Single outputs, such as a router's, are none."""
        inside = (p for p in self.parts[axis] if p != whole and whole.start <= p.start < p.stop <= whole.stop)
        widest, parts = {part.start: part for part in sorted(inside, key=len)}, [whole[:0]]
        while parts[-1].stop in widest:
            parts.append(widest[parts[-1].stop])
        if parts[-1].stop != whole.stop or (is_last and len(parts) > len(whole)):
            return [len(whole)]
        return [width for part in parts[1:] for width in self._widths(axis, part, is_last)]

    def layout(self, own: Set[int], stacks: Sequence[Set[int]], is_used: int, feeds: int) -> LeafLayout:
        """`stacks` has each leaf's `own_stack`. `feeds` says that its result reaches a weight's product."""
        shape, product = self.shape, self._decisive()
        if product is None:
            for view, results in self.meetings:  # A bias or a scale has the stack of the matrix beside it.
                for place in ((axis,) for axis in range(len(view.axes))):
                    if any(result.along(place) & stacks[result.leaf] for result in results):
                        own = own | view.only_along(place) - self.rows
            stacked, rows = tuple(sorted(own)), tuple(sorted(self.rows))
            if rows and (features := other_axes(stacked + rows, len(shape))):
                return LeafLayout(shape, "table", stacked, rows, features, reason="its rows are looked up")
            obstacle = self.obstacle or "the function does not use it" * (not is_used)
            kind = "unknown" if obstacle else "no matrix"
            return LeafLayout(shape, kind, stacked, reason=obstacle or "no product sums over it")
        stacked, inputs = tuple(sorted(own)), tuple(sorted(product.inputs))
        averaged, splits = tuple(sorted(product.window)) or inputs, [1]
        if product.flaw:
            return LeafLayout(shape, "no matrix", stacked, (), averaged, reason=product.flaw)
        if self.parts and (outputs := sorted(axis for axis in product.outputs - own if shape[axis] > 1)):
            unit = math.gcd(*(widths := self._widths(outputs[0], range(shape[outputs[0]]), not outputs[1:])))
            splits = [width // unit for width in widths]
        kind, reason = (
            "matrix" if feeds else "head",
            f"its result reaches {'another' if feeds else 'no other'} weight",
        )
        return LeafLayout(shape, kind, stacked, inputs, averaged, tuple(splits), reason)
