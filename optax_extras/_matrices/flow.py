"""What happens to the leaves where traced arrays are combined, cut, looked up and multiplied."""

import collections
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from optax_extras._matrices.uses import Product, Uses
from optax_extras._matrices.views import Value, View
from optax_extras._tree.layout import LeafLayout
from optax_extras._tree.stacks import other_axes

_ONLY_WITH_LEAVES = "it is only multiplied by another leaf, and either may be the input"


class Operand(NamedTuple):
    """One side of a product. For each axis of the result, `sources` has its own axis, or `None`."""

    value: Value
    summed: Sequence[int]
    batch: Sequence[int]
    sources: Sequence[int | None]
    window: Sequence[int] = ()
    flaw: str = ""

    @property
    def free(self) -> Sequence[int]:
        return other_axes((*self.summed, *self.batch), len(self.value.shape))

    def oddity(self) -> tuple[int, ...]:
        """The lower, the more it looks like the weight: learned queries, say, have a batch's axis."""
        views, axes = self.value.views, range(len(self.value.shape))
        foreign = sum(not any(view.axes[axis] for view in views) for axis in axes)
        return not self.value.is_weight, foreign, not self.free, any(view.inner for view in views)


class Flow:
    def __init__(self, shapes: Iterable[tuple[int, ...]]) -> None:
        self.uses = list(map(Uses, shapes))
        # A bit for each leaf that has been used, and for each whose result has reached a weight's product.
        self.used = self.feeding = 0

    def layouts(self) -> list[LeafLayout]:
        stacks = [uses.own_stack() for uses in self.uses]
        return [
            uses.layout(stacks[leaf], stacks, bool(self.used >> leaf & 1), bool(self.feeding >> leaf & 1))
            for leaf, uses in enumerate(self.uses)
        ]

    def combined(self, values: Sequence[Value], sizes: Sequence[int] = ()) -> Value:
        """One value of several of a shape. In arithmetic, `sizes` are theirs before broadcasting."""
        pairs = list(zip(values, sizes or [1] * len(values), strict=True))
        weight = max((size for value, size in pairs if value.is_weight), default=0)
        is_data = any(value.is_data or value.is_activation for value in values)
        # A weight stays one under a mask, or when it is divided by something smaller, such as its norm.
        is_activation = any(value.is_activation and size >= weight for value, size in pairs)
        is_activation |= is_data and bool(sizes) and 0 < weight < math.prod(values[0].shape)
        leaves, views = 0, dict[tuple[int, tuple[int, ...]], View]()
        for value in values:
            leaves |= value.leaves
            for view in value.views if is_activation or value.is_weight else ():
                known = views.setdefault((view.leaf, view.starts), view)
                if known is not view and len(known.along()) < len(view.along()):
                    views[view.leaf, view.starts] = view
        kept = tuple(views.values())
        if is_activation:
            self.used, kept = self.used | leaves, self._met(values, kept)
        elif any(value.is_activation for value in values):
            for view in kept:
                self.uses[view.leaf].is_normalised = True
        is_one_hot = any(value.is_one_hot for value in values) and all(
            value.is_one_hot or not (value.is_data or value.leaves) or size < max(sizes, default=0)
            for value, size in pairs
        )
        return Value(values[0].shape, leaves, kept, is_data, is_activation, is_one_hot)

    def _met(self, values: Sequence[Value], views: tuple[View, ...]) -> tuple[View, ...]:
        """The views that are still worth following, once these values are one activation."""
        results = [view for value in values if value.is_activation for view in value.views]
        for view in (view for value in values if value.is_weight for view in value.views):
            for axis in range(len(view.axes)):
                for own in view.only_along([axis]):
                    beside = ((other.leaf, each) for other in results for each in other.along([axis]))
                    self.uses[view.leaf].beside[own].update(beside)
        if not any(self.feeding >> view.leaf & 1 for view in results):
            return views
        return tuple(view._replace(is_mixed=True) for view in views if not self.feeding >> view.leaf & 1)

    def gated(self, value: Value, gate: Value, constant: Sequence[int]) -> Value:
        """`value` as it is multiplied by `gate`, which does not vary along the axes `constant`."""

        def marked(view: View) -> View:
            is_router = gate.is_activation and gate.leaves and not gate.leaves >> view.leaf & 1
            if view.is_mixed or not (is_router and value.is_activation and view.along(constant)):
                return view
            return view._replace(gated=frozenset(view.only_along(other_axes(constant, len(view.axes)))))

        return value._replace(views=tuple(map(marked, value.views)))

    def sum_gated(self, value: Value, axes: Sequence[int]) -> list[int]:
        """Those of `axes` that index experts, as their results are weighted by a router and summed."""
        found = [(view, a) for view in value.views for a in axes if view.gated & view.along([a])]
        for view, axis in found:
            self.uses[view.leaf].stacked |= view.gated & view.along([axis])
        return [axis for _, axis in found]

    def cut(self, value: Value, axis: int, start: int, size: int) -> Value:
        shape, views = (*value.shape[:axis], size, *value.shape[axis + 1 :]), []
        for view in value.views:
            shifted = view.shifted(axis, size) and view.shifted(axis, start)
            part, uses = (shifted or view).moved(range(len(shape)), shape), self.uses[view.leaf]
            if shifted and (own := view.axes[axis][0].axis) is not None:
                if (span := part.span(own)).stop <= 0 or span.start >= uses.shape[own]:
                    continue  # This part belongs to a leaf that was concatenated with it.
                if not view.is_mixed:
                    uses.parts[own].add(span)
                if value.is_weight and len(span) == 1:
                    uses.indexed.add(own)
            views.append(part)
        return value._replace(shape=shape, views=tuple(views))

    def loop_over(self, value: Value, axis: int) -> None:
        for view in (view for view in value.views if view.axes[axis]):
            if value.is_weight:
                self.uses[view.leaf].stacked |= view.only_along([axis])
            for place in range(value.shape[axis]):
                self.cut(value._replace(views=(view,)), axis, place, 1)

    def concatenated(self, values: Sequence[Value], axis: int, shape: Sequence[int]) -> Value:
        """Parts that fill the result are joined again, if they lie along `axis` or were rotated together."""
        held = collections.defaultdict[tuple[int, int], dict[int, list[range]]](dict)
        for index, value in enumerate(values):
            for view in (view for view in value.views if not view.is_mixed):
                for own in self.uses[view.leaf].parts:
                    copies = 1 + (own in view.along([axis]))
                    held[view.leaf, own].setdefault(index, []).extend([view.span(own)] * copies)
        for (leaf, own), each in held.items():
            spans = [span for spans in each.values() for span in spans]
            whole = range(min(span.start for span in spans), max(span.stop for span in spans))
            if len(each) > 1 and sum(len(s[0]) * (len(s) > 1) for s in each.values()) == len(whole):
                parts = self.uses[leaf].parts[own]
                parts -= {part for part in parts if part != whole and part[0] in whole and part[-1] in whole}
        placed, start = [], 0
        for value in values:
            views = tuple(view.shifted(axis, -start) or view for view in value.views)
            placed.append(value._replace(views=views).moved(range(len(shape)), shape))
            start += value.shape[axis]
        return self.combined(placed)

    def looked_up(self, table: Value, rows: Sequence[int], found: Value) -> Value:
        """`found` is the result. Rows that are matrices stay weights, since they may be experts."""
        is_activation = not table.is_weight and (table.is_activation or table.is_data)
        for view in (view for view in table.views if table.is_weight and view.along(rows)):
            self.uses[view.leaf].rows |= view.along(rows)
            is_activation |= len(view.along() - view.along(rows)) < 2
        return found._replace(is_activation=is_activation)

    def product(self, sides: Sequence[Operand], shape: Sequence[int]) -> Value:
        weight, other = sorted(sides, key=Operand.oddity)
        ours, theirs = weight.value, other.value
        result = Value(tuple(shape), ours.leaves | theirs.leaves, (), ours.is_data or theirs.is_data, True)
        # A Jacobian's basis is one-hot too, but is no data, and comes after the weight's own product.
        is_basis = not theirs.is_data and any(self.uses[view.leaf].product for view in ours.views)
        if ours.is_weight and theirs.is_one_hot and not is_basis:
            views = ours.moved(weight.sources, shape).views
            return self.looked_up(ours, weight.summed, result._replace(views=views))
        is_merged = any(view.inner for view in ours.views)
        if ours.is_weight and weight.oddity() == other.oddity() and not is_merged:
            views = tuple(self._merged(view, side, shape) for side in sides for view in side.value.views)
            return result._replace(views=views, is_activation=False)
        if ours.is_weight and not (is_merged and (theirs.is_weight or _has_heads(weight))):
            return self._layer(weight, other, result)
        self._settle(weight)
        self._settle(other)
        for side, partner in (sides, sides[::-1]):
            if _is_frozen_layer(side, partner):
                self._feed(partner)
                return result
            if not side.free:  # It weights what it sums.
                self.sum_gated(self.gated(partner.value, side.value, partner.free), partner.summed)
        moved = (view.moved(side.sources, shape) for side in sides for view in side.value.views)
        views = tuple(view._replace(is_mixed=True, gated=frozenset()) for view in moved if view.along())
        return result._replace(views=views)

    def _merged(self, view: View, side: Operand, shape: Sequence[int]) -> View:
        if side.free:
            self.uses[view.leaf].obstacle = _ONLY_WITH_LEAVES
        return view.moved(side.sources, shape)._replace(inner=frozenset(view.along(side.summed)))

    def _settle(self, side: Operand) -> None:
        """A product of two leaves is an activation after all, so the one whose axes go on is the weight."""
        views = [view for view in side.value.views if view.inner and not self.uses[view.leaf].product]
        axes = side.batch if any(view.along(side.batch) for view in views) else side.summed
        for view in views:
            if view.along(axes):
                self.uses[view.leaf].multiply(Product(set(view.inner), view.along(), set()))
            elif any(each.along(axes) for each in views):
                self.uses[view.leaf].obstacle = ""

    def _feed(self, side: Operand) -> list[int]:
        """Notes that this is the input of a layer. Gives the summed axes that index experts."""
        self.feeding |= side.value.leaves
        for view in (view for view in side.value.views if view.along() - view.along(side.batch)):
            self.uses[view.leaf].stacked |= view.only_along(side.batch)
        return [side.summed.index(axis) for axis in self.sum_gated(side.value, side.summed)]

    def _layer(self, weight: Operand, other: Operand, result: Value) -> Value:
        for view in weight.value.views:
            first = self.uses[view.leaf].product
            if first and not first.flaw and view.along(weight.summed) & first.outputs:
                if not self.uses[view.leaf].is_normalised:  # A derivative runs backwards, and feeds no layer.
                    return result._replace(leaves=0)
        self._settle(other)
        experts = [weight.summed[place] for place in self._feed(other)]
        summed, batch, views = [a for a in weight.summed if a not in experts], [*weight.batch, *experts], []
        for view in weight.value.views:
            uses, inputs, outputs = self.uses[view.leaf], view.along(summed), view.along(weight.free)
            if inputs & outputs or view.along(batch) & (inputs | outputs):
                uses.obstacle = "a reshape gives one of its axes several roles"
            elif inputs or view.inner:
                # Of a merged pair, the factor that meets the activation feeds the other.
                inputs, outputs = (inputs, outputs | view.inner) if inputs else (set(view.inner), outputs)
                self.feeding &= ~(uses.is_normalised << view.leaf)
                self.feeding |= bool(view.inner & outputs) << view.leaf
                uses.multiply(Product(inputs, outputs, view.along(weight.window), weight.flaw))
                views.append(View(view.leaf, view.axes, view.starts).moved(weight.sources, result.shape))
        return result._replace(views=tuple(views))


def _has_heads(merged: Operand) -> bool:
    """Learned queries times a weight look like a LoRA pair, until only one factor has the batch axis."""
    views = merged.value.views
    has_base = merged.value.is_data or not all(view.inner for view in views)
    return not has_base and len({bool(view.along(merged.batch)) for view in views}) > 1


def _is_frozen_layer(side: Operand, other: Operand) -> bool:
    """An outside array may also be labels or a graph, but no layer's outputs are summed with those."""
    value, views = side.value, other.value.views
    is_fixed = value.is_data and not (value.leaves or value.is_activation or value.is_one_hot or side.flaw)
    return is_fixed and bool(side.free) and (not views or any(view.along(other.summed) for view in views))
