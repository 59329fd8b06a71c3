"""What a traced model does with one leaf, and what that makes the leaf."""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

from optax_extras._tree.layout import LeafLayout
from optax_extras._tree.stacks import lengths, other_axes


class Product(NamedTuple):
    """The axes of a leaf in a product. `flaw` says why it is no matrix there, if it is none."""

    inputs: set[int]
    outputs: set[int]
    window: set[int]
    flaw: str = ""


class Uses:
    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape
        self.product: Product | None = None
        # Whether that product only served to normalise the weight, as in a spectral norm.
        self.is_normalised = False
        # Axes that are looked up, that are known to be stacked, and that have been indexed at least once.
        self.rows, self.stacked, self.indexed = set[int](), set[int](), set[int]()
        # For each axis, the parts that it was cut into, and the axes of other leaves that it has lain on.
        self.parts = collections.defaultdict[int, set[range]](set)
        self.beside = collections.defaultdict[int, set[tuple[int, int]]](set)
        # Why it is unknown, unless a product or a lookup says what it is.
        self.obstacle = ""

    def multiply(self, product: Product) -> None:
        if min(math.prod(lengths(self.shape, list(axes))) for axes in product[:2]) == 1:
            product = product._replace(flaw=product.flaw or "it has one input or one output")
        if self.product is None or self.is_normalised or (self.product.flaw and not product.flaw):
            self.product, self.is_normalised = product, False

    def decisive(self) -> Product | None:
        """A table may serve as a head too. But rows that are multiplied as matrices are experts."""
        product = self.product
        return (
            None
            if product and self.rows and (product.flaw or self.rows & set.union(*product[:2]))
            else product
        )

    def own_stack(self) -> set[int]:
        if (product := self.decisive()) is None:
            indexed = {axis for axis in self.indexed if sum(len(part) == 1 for part in self.parts[axis]) > 1}
            return (self.stacked | indexed) - self.rows
        left = other_axes(product.inputs | product.outputs, len(self.shape))
        return {axis for axis in left if self.shape[axis] > 1} | (self.stacked - product.inputs)

    def _widths(self, axis: int, whole: range) -> list[int]:
        """The widths of the finest parts that fill `whole`."""
        inside = (p for p in self.parts[axis] if p != whole and whole.start <= p.start < p.stop <= whole.stop)
        widest, parts = {part.start: part for part in sorted(inside, key=len)}, [whole[:0]]
        while parts[-1].stop in widest:
            parts.append(widest[parts[-1].stop])
        if parts[-1].stop != whole.stop:
            return [len(whole)]
        return [width for part in parts[1:] for width in (self._widths(axis, part) if part[1:] else [1])]

    def layout(self, own: set[int], stacks: Sequence[set[int]], is_used: bool, feeds: bool) -> LeafLayout:
        """`stacks` has each leaf's `own_stack`. `feeds` says that its result reaches a weight's product."""
        shape, product = self.shape, self.decisive()
        if product is None:  # A bias or a scale has the stack of the matrix beside it.
            tied = {a for a, others in self.beside.items() if any(b in stacks[leaf] for leaf, b in others)}
            stacked, rows = tuple(sorted(own | (tied - self.rows))), tuple(sorted(self.rows))
            if rows and (features := other_axes(stacked + rows, len(shape))):
                return LeafLayout(shape, "table", stacked, rows, features, reason="its rows are looked up")
            obstacle = self.obstacle or "the function does not use it" * (not is_used)
            kind = "unknown" if obstacle else "no matrix"
            return LeafLayout(shape, kind, stacked, reason=obstacle or "no product sums over it")
        stacked, inputs = tuple(sorted(own)), tuple(sorted(product.inputs))
        averaged = tuple(sorted(product.window)) or inputs
        if product.flaw:
            return LeafLayout(shape, "no matrix", stacked, (), averaged, reason=product.flaw)
        first = min((axis for axis in product.outputs - own if shape[axis] > 1), default=0)
        unit = math.gcd(*(widths := self._widths(first, range(shape[first]))))
        kind, reached = ("matrix", "another") if feeds else ("head", "no other")
        splits = tuple(width // unit for width in widths)
        return LeafLayout(
            shape, kind, stacked, inputs, averaged, splits, f"its result reaches {reached} weight"
        )
