"""What happens to the leaves where traced arrays are combined, cut, looked up and multiplied."""

import collections
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from optax_extras._base.types import Shape
from optax_extras._matrices.uses import Uses
from optax_extras._matrices.views import Sources, Value, View
from optax_extras._tree.stacks import other_axes


class Operand(NamedTuple):
    """One side of a product, and what its axes do there."""

    value: Value
    summed: Shape
    batch: Shape
    free: Shape
    sources: Sources
    window: Sequence[int] = ()
    flaw: str = ""

    def oddity(self) -> tuple[int, ...]:
        """Of two leaves, the lower is the weight. Learned queries, say, have a batch's axis."""
        views, axes = self.value.views, range(len(self.value.shape))
        foreign = sum(not any(view.axes[axis] for view in views) for axis in axes)
        return foreign, not self.free, any(view.inner for view in views)

    def has_heads(self) -> bool:
        """Learned queries times a weight look like a LoRA pair, until only one factor has a batch axis."""
        views = self.value.views
        has_base = self.value.is_data or not all(view.inner for view in views)
        return not has_base and len({bool(view.along(self.batch)) for view in views}) > 1


class Flow:
    def __init__(self, shapes: Iterable[Shape]) -> None:
        self.uses = list(map(Uses, shapes))
        # A bit for each leaf that has been used, and for each whose result has reached a weight's product.
        self.used = self.feeding = 0
        # A derivative runs through the weights again, and must not make a head look like a hidden layer.
        self.is_backward = False

    def combined(self, values: Sequence[Value], sizes: Sequence[int] = ()) -> Value:
        """One value of several of a shape. In arithmetic, `sizes` are theirs before broadcasting."""
        pairs = list(zip(values, sizes or [1] * len(values), strict=True))
        leaves, is_data, weight, activation = 0, False, 0, -1
        for value, size in pairs:
            leaves, is_data = leaves | value.leaves, is_data or value.is_data or value.is_activation
            activation = max(activation, size) if value.is_activation else activation
            weight = max(weight, size) if value.is_weight else weight
        # A weight stays one under a mask, or when it is divided by something smaller, such as its norm.
        is_activation = activation >= weight or bool(
            is_data and sizes and 0 < weight < math.prod(value.shape)
        )
        if is_data and weight and not is_activation:  # A prompt that is repeated for each example is none.
            is_activation = any(
                v.is_weight and not (v.views[0].inner or all(v.views[0].axes)) for v in values
            )
            is_activation &= any(v.is_data and not v.is_weight and size >= weight for v, size in pairs)
        views: dict[tuple[int, Shape], View] = {}
        for view in [view for value in values if is_activation or value.is_weight for view in value.views]:
            known = views.setdefault((view.leaf, view.starts), view)
            if known is not view and len(known.along()) < len(view.along()):
                views[view.leaf, view.starts] = view
        kept = tuple(views.values())
        if is_activation:
            self.used, kept = self.used | leaves, self.met(values, kept)
        for view in kept if activation >= 0 and not is_activation else ():
            self.uses[view.leaf].is_normalised = True
        is_one_hot = not weight and any(value.is_one_hot for value in values)
        is_one_hot = is_one_hot and all(
            v.is_one_hot or not (v.is_data or v.leaves) or n < max(sizes or [0]) for v, n in pairs
        )
        return Value(values[0].shape, kept, leaves, is_data, is_activation, is_one_hot)

    def met(self, values: Sequence[Value], views: tuple[View, ...]) -> tuple[View, ...]:
        """The views that are still worth following, once these values are one activation."""
        results = [view for value in values if value.is_activation for view in value.views]
        for view in [view for value in values if value.is_weight for view in value.views]:
            if len(self.uses[view.leaf].shape) > 1:
                self.uses[view.leaf].meetings.append((view, results))
        fresh = [view for view in views if not self.feeding >> view.leaf & 1]
        if (
            len(fresh) == len(views)
            or len({v.views[0].leaf for v in values if v.is_activation and v.views}) < 2
        ):
            return views
        return tuple(view._replace(is_mixed=True) for view in fresh)

    def gated(self, value: Value, gate: Value, constant: Shape) -> Value:
        """`value` as it is multiplied by `gate`, which does not vary along the axes `constant`."""

        def marked(view: View) -> View:
            if view.is_mixed or gate.leaves >> view.leaf & 1 or not view.along(constant):
                return view
            return view._replace(gated=view.only_along(other_axes(constant, len(view.axes))))

        is_router = constant and gate.leaves and gate.is_activation and value.is_activation
        return value._replace(views=tuple(map(marked, value.views))) if is_router else value

    def sum_gated(self, value: Value, axes: Shape) -> list[int]:
        """Those of `axes` that index experts, as their results are weighted by a router and summed."""
        found = [
            (view, a) for view in value.views if view.gated for a in axes if view.gated & view.along((a,))
        ]
        for view, axis in found:
            uses = self.uses[view.leaf]
            uses.experts |= view.gated & view.along((axis,)) if uses.product else set()
        return [axis for view, axis in found if len(view.axes[axis]) == 1]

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
        return Value(shape, tuple(views), *value[2:])

    def loop_over(self, value: Value, axis: int) -> None:
        for view in (view for view in value.views if view.axes[axis]):
            if value.is_weight and (whole := view.only_along((axis,))):
                self.uses[view.leaf].looped |= whole
                continue
            for place in range(value.shape[axis]):
                self.cut(value._replace(views=(view,)), axis, place, 1)

    def concatenated(self, values: Sequence[Value], axis: int, shape: Shape) -> Value:
        """Parts that fill the result are joined again, if they lie along `axis` or were rotated together."""
        held = collections.defaultdict[tuple[int, int], dict[int, list[range]]](dict)
        placed, start = [], 0
        for index, value in enumerate(values):
            for view in (view for view in value.views if not view.is_mixed):
                for own in self.uses[view.leaf].parts:
                    copies = 1 + (own in view.along((axis,)))
                    held[view.leaf, own].setdefault(index, []).extend([view.span(own)] * copies)
            views = tuple(view.shifted(axis, -start) or view for view in value.views)
            placed.append(value._replace(views=views).moved(range(len(shape)), shape))
            start += value.shape[axis]
        for (leaf, own), each in held.items():
            spans, parts = [span for spans in each.values() for span in spans], self.uses[leaf].parts[own]
            whole = range(min(span.start for span in spans), max(span.stop for span in spans))
            if len(each) > 1 and sum(len(s[0]) * (len(s) > 1) for s in each.values()) == len(whole):
                parts -= {p for p in parts if p != whole and whole.start <= p.start and p.stop <= whole.stop}
        return self.combined(placed)

    def looked_up(self, table: Value, rows: Shape, found: Value) -> Value:
        """`found` is the result. Rows that are matrices stay weights, since they may be experts."""
        is_activation = not table.is_weight and (table.is_activation or table.is_data)
        for view in (view for view in table.views if table.is_weight and view.along(rows)):
            self.uses[view.leaf].rows |= view.along(rows)
            is_activation |= len(view.along() - view.along(rows)) < 2
        return found._replace(is_activation=is_activation)

    def hidden_in(self, kernel: str, values: Sequence[Value]) -> list[Value]:
        """The operands as they come out of a kernel that we cannot see into."""
        weights = [view for value in values if value.is_weight for view in value.views]
        for view in weights:
            self.uses[view.leaf].obstacle = f"it goes into a `{kernel}`, which hides what it does"
        for value in values if any(len(view.along()) > 1 for view in weights) else ():
            self.feeding |= value.leaves * value.is_activation
        return [value._replace(views=(), is_activation=True) for value in values]

    def product(self, sides: Sequence[Operand], shape: Shape) -> Value:
        weight, other = sides if sides[0].value.is_weight else sides[::-1]
        if other.value.is_weight:
            weight, other = sorted(sides, key=Operand.oddity)
        ours, theirs = weight.value, other.value
        result = Value(shape, (), ours.leaves | theirs.leaves, ours.is_data or theirs.is_data, True)
        if ours.is_weight and not any(view.inner for view in ours.views):
            if theirs.is_weight and weight.oddity() == other.oddity():
                views = tuple(self.merged(view, side, shape) for side in sides for view in side.value.views)
                return result._replace(views=views, is_activation=False)
            return self.layer(weight, other, result)
        if ours.is_weight and not (theirs.is_weight or weight.has_heads()):
            return self.layer(weight, other, result)
        self.settle(weight)
        self.settle(other)
        for side, partner in (sides, sides[::-1]):
            if self.is_frozen_layer(side, partner):
                self.feed(partner)
                return result
            if not side.free:  # It weights what it sums.
                self.sum_gated(self.gated(partner.value, side.value, partner.free), partner.summed)
        moved = (view.moved(side.sources, shape) for side in sides for view in side.value.views)
        return result._replace(views=tuple(View(*v[:4], is_mixed=True) for v in moved if v.along()))

    def is_frozen_layer(self, side: Operand, other: Operand) -> bool:
        """An outside array may also be labels or a graph, but no layer's outputs are summed with those."""
        fixed, views = side.value, other.value.views
        if (
            fixed.leaves
            or fixed.is_activation
            or fixed.is_one_hot
            or side.flaw
            or not (fixed.is_data and side.free)
        ):
            return False
        return not views or any(view.along(other.summed) & self.uses[view.leaf].outputs for view in views)

    def is_routed(self, side: Operand) -> bool:
        """Whether all the outputs of some layer lie on its batch axes."""
        return any(
            view.along(side.batch) >= self.uses[view.leaf].outputs
            for view in side.value.views
            if self.uses[view.leaf].product
        )

    def merged(self, view: View, side: Operand, shape: Shape) -> View:
        if side.free:
            self.uses[view.leaf].obstacle = "it is only multiplied by a leaf, and either may be the input"
        return view.moved(side.sources, shape)._replace(inner=view.along(side.summed))

    def settle(self, side: Operand) -> None:
        """A product of two leaves is an activation after all, so the one whose axes go on is the weight."""
        views = [view for view in side.value.views if view.inner and not self.uses[view.leaf].product]
        axes = side.batch if views and any(view.along(side.batch) for view in views) else side.summed
        for view in views:
            if view.along(axes):
                self.uses[view.leaf].multiply(view.inner, view.along())
            elif any(each.along(axes) for each in views):
                self.uses[view.leaf].obstacle = ""

    def feed(self, side: Operand) -> list[int]:
        """Notes that this is the input of a layer. Gives the places of the summed axes that index experts."""
        self.feeding |= side.value.leaves * (not self.is_backward)
        for view in side.value.views if side.batch else ():
            if view.along() > view.along(side.batch):  # A router's outputs become such an axis too.
                self.uses[view.leaf].experts |= view.only_along(side.batch)
        return list(map(side.summed.index, self.sum_gated(side.value, side.summed)))

    def layer(self, weight: Operand, other: Operand, result: Value) -> Value:
        earlier = [(v, self.uses[v.leaf]) for v in weight.value.views if self.uses[v.leaf].product]
        # A Jacobian's basis is one-hot too, but is no data, and comes after the weight's own product.
        if other.value.is_one_hot and (other.value.is_data or not earlier):
            views = weight.value.moved(weight.sources, result.shape).views
            return self.looked_up(weight.value, weight.summed, result._replace(views=views))
        if earlier and self.is_backward:
            return result
        is_own_vector = other.value.leaves == weight.value.leaves and all(
            other.value.shape[a] == 1 for a in other.free
        )
        if is_own_vector and any(uses.is_reversed(view.along(weight.summed)) for view, uses in earlier):
            return result._replace(leaves=0)  # A power iteration for its norm feeds no layer.
        self.settle(other)
        summed, batch, results = weight.summed, weight.batch, []
        if experts := [summed[place] for place in self.feed(other)]:
            summed, batch = tuple(axis for axis in summed if axis not in experts), (*batch, *experts)
        for view in weight.value.views:
            uses, inputs, outputs = self.uses[view.leaf], view.along(summed), view.along(weight.free)
            if inputs & outputs or view.along(batch) & (inputs | outputs):
                uses.obstacle = "a reshape gives one of its axes several roles"
            elif inputs or view.inner:
                if uses.is_normalised:
                    self.feeding &= ~(1 << view.leaf)
                if inputs and view.inner:  # Of a merged pair, this factor feeds the other.
                    self.feeding, outputs = self.feeding | 1 << view.leaf, outputs | view.inner
                uses.multiply(inputs or view.inner, outputs, view.along(weight.window), weight.flaw)
                # Where a router has weighted each expert's input, the next product may sum over the experts.
                gated = view.along(batch) if batch and self.is_routed(other) else frozenset()
                results.append(View(*view[:3], gated=gated).moved(weight.sources, result.shape))
        return Value(result.shape, tuple(results), *result[2:])
