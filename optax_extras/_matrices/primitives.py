"""Walks a traced model once, and tells a `Flow` what each of JAX's primitives does to its operands' axes."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from optax_extras._base.types import Shape
from optax_extras._matrices.flow import Flow, Operand
from optax_extras._matrices.views import Sources, Value, remembered, reshaped, size_of
from optax_extras._tree.stacks import other_axes
from optax_extras._xla import jaxprs


class Walk(Flow):
    """A method `_name` takes the operands, the result's shape and the parameters of that primitive."""

    def run(self, jaxpr: Any, inputs: Sequence[Value]) -> list[Value]:
        known = {c: Value(jaxprs.shape_of(c), is_data=not counts) for c, counts in jaxprs.constants(jaxpr)}
        known |= zip(jaxpr.invars, map(_fitted, inputs, map(jaxprs.shape_of, jaxpr.invars)), strict=True)

        def read(operand: Any) -> Value:
            return known[operand] if jaxprs.is_variable(operand) else Value(jaxprs.shape_of(operand))

        is_backward = self.is_backward
        for equation in jaxpr.eqns:
            values = list(map(read, equation.invars))
            self.is_backward = is_backward or jaxprs.is_backward(equation)
            known.update(zip(equation.outvars, self.results(equation, values), strict=True))
            if equation.primitive.name in ("swap", "addupdate"):  # It writes to a mutable array.
                known[equation.invars[0]] = self.elementwise(values, values[0].shape)
        self.is_backward = is_backward
        return list(map(read, jaxpr.outvars))

    def results(self, equation: Any, values: list[Value]) -> list[Value]:
        name, params = equation.primitive.name, equation.params
        shapes = list(map(jaxprs.shape_of, equation.outvars))
        if rule := getattr(self, f"_{name}", None):
            return [rule(values, shapes[0], **params)]
        if not jaxprs.is_resize(equation) and (programs := jaxprs.called(equation)):
            each = [self.call(program, values, shapes, name in ("scan", "while")) for program in programs]
            return list(map(self.combined, zip(*each, strict=True))) if each[1:] else each[0]
        if name in ("split", "unstack"):
            axis, sizes = params["axis"], list(map(int, params.get("sizes", [1] * len(shapes))))
            places = zip(itertools.accumulate(sizes, initial=0), sizes, strict=False)
            parts = [self.cut(values[0], axis, start, size) for start, size in places]
            return parts if name == "split" else [self._squeeze([p], shapes[0], (axis,)) for p in parts]
        if name.startswith(("reduce", "arg")) and "axes" in params:
            self.sum_gated(values[0], params["axes"])
            result = values[0].moved(other_axes(params["axes"], len(values[0].shape)), shapes[0])
            return [result._replace(views=tuple(view.ungated() for view in result.views if view.along()))]
        if name.startswith("random_"):  # Noise is neither data nor constant, so it has a bit as a leaf would.
            return [Value(shape, (), 1 << len(self.uses)) for shape in shapes]
        if name.startswith("scatter"):
            values = [value._replace(views=tuple(view.ungated() for view in value.views)) for value in values]
        if shapes and jaxprs.is_opaque(equation):
            values = self.hidden_in(name, values)
        results = [self.elementwise(values, shape) for shape in shapes]
        return [results[0]._replace(is_one_hot=True)] if name == "eq" else results

    def call(self, program: Any, values: list[Value], shapes: Sequence[Shape], is_loop: bool) -> list[Value]:
        """Its operands come last. A scan gives it one slice of some, and stacks some of its results."""
        inputs, scanned = values[len(values) - len(program.invars) :], 0
        for index, value in enumerate(inputs if is_loop else ()):
            if len(value.shape) > len(jaxprs.shape_of(program.invars[index])):
                self.loop_over(value, 0)
                inputs[index], scanned = value.moved(range(1, len(value.shape)), value.shape[1:]), scanned + 1
        results = self.run(program, inputs)
        if is_loop:  # In a second turn, the end of the body feeds its start.
            carried = [r for r, shape in zip(results, shapes, strict=True) if len(r.shape) == len(shape)]
            inputs[len(inputs) - scanned - len(carried) : len(inputs) - scanned] = carried
            pairs = zip(results, self.run(program, inputs), strict=True)
            results = [second._replace(views=first.views or second.views) for first, second in pairs]
        return list(map(_fitted, results, shapes))

    def elementwise(self, values: Sequence[Value], shape: Shape) -> Value:
        """Also for whatever else keeps the axes in their order, as padding, pooling and collectives do."""

        def aligned(value: Value) -> Value:
            if value.shape == shape:
                return value
            is_alike = len(value.shape) == len(shape)
            return value.spread(range(len(shape)), shape) if is_alike else Value(shape, (), *value[2:])

        values = [value for value in values if any(value[2:])] or [Value(shape)]  # Constants change nothing.
        if len(values) == 1:
            return aligned(values[0])
        return self.combined(list(map(aligned, values)), [math.prod(value.shape) for value in values])

    def _mul(self, values: Sequence[Value], shape: Shape, **_: Any) -> Value:
        if values[0].is_activation and values[1].is_activation:
            ones = [tuple(axis for axis, size in enumerate(v.shape) if size == 1) for v in values[::-1]]
            pairs = zip(values, values[::-1], ones, strict=True)
            values = [self.gated(value, gate, axes * (value.shape == shape)) for value, gate, axes in pairs]
        return self.elementwise(values, shape)

    def _select_n(self, values: Sequence[Value], shape: Shape) -> Value:
        """A choice between weights is a weight, as when `vmap` has turned a `cond` into one."""
        is_weight = any(value.is_weight for value in values[1:])
        return self.elementwise(
            [Value(shape, (), values[0].leaves), *values[1:]] if is_weight else values, shape
        )

    def _transpose(self, values: Sequence[Value], shape: Shape, permutation: Shape) -> Value:
        return values[0].moved(permutation, shape)

    def _broadcast_in_dim(self, values: Sequence[Value], shape: Shape, /, **params: Any) -> Value:
        return values[0].spread(params["broadcast_dimensions"], shape)

    def _squeeze(self, values: Sequence[Value], shape: Shape, dimensions: Shape) -> Value:
        for view in values[0].views if values[0].is_weight else ():
            uses = self.uses[view.leaf]  # Inside `shard_map`, a device may hold just one layer.
            uses.looped |= {a for a in view.along(dimensions) if uses.shape[a] > 1 and not uses.parts[a]}
        return values[0].moved(other_axes(dimensions, len(values[0].shape)), shape)

    def _reshape(self, values: Sequence[Value], shape: Shape, dimensions: Any = None, **_: Any) -> Value:
        value, views = values[0] if dimensions is None else _permuted(values[0], dimensions), []
        for view in value.views:
            if (axes := reshaped(view.axes, value.shape, shape)) is not None:
                views.append(view._replace(axes=axes))
            elif value.is_weight:
                self.uses[view.leaf].obstacle = "a reshape cuts across its axes"
        return Value(shape, tuple(views), *value[2:])

    def _slice(self, values: Sequence[Value], shape: Shape, **params: Any) -> Value:
        value = values[0]
        for axis, (start, size) in enumerate(zip(params["start_indices"], shape, strict=True)):
            if size < value.shape[axis] and size == params["limit_indices"][axis] - start:
                value = self.cut(value, axis, start, size)
        return _fitted(value, shape)

    def _concatenate(self, values: Sequence[Value], shape: Shape, dimension: int) -> Value:
        return self.concatenated(values, dimension, shape)

    def _stack(self, values: Sequence[Value], shape: Shape, axis: int) -> Value:
        places, one = other_axes([axis], len(shape)), (*shape[:axis], 1, *shape[axis + 1 :])
        return self.concatenated([value.spread(places, one) for value in values], axis, shape)

    def _all_gather(self, values: Sequence[Value], shape: Shape, **params: Any) -> Value:
        places = other_axes([params["all_gather_dimension"]], len(shape))
        return _fitted(values[0], shape) if params["tiled"] else values[0].spread(places, shape)

    _all_gather_invariant = _all_gather_reduced = _all_gather

    def indexed(self, table: Value, index: Value, rows: Shape, sources: Sources, shape: Shape) -> Value:
        """A loop's counter takes one slice at a time. Any other index looks up rows."""
        found = table.moved(sources, shape)._replace(leaves=table.leaves | index.leaves)
        if index.is_data or index.is_activation or len(index.shape) > 1:
            return self.looked_up(table, rows, found._replace(is_data=True)) if rows else found
        for axis in rows:
            self.loop_over(table, axis)
        return found

    def _dynamic_slice(self, values: Sequence[Value], shape: Shape, **_: Any) -> Value:
        table, *starts = values
        rows = tuple(axis for axis, size in enumerate(shape) if size == 1 < table.shape[axis])
        sources = tuple(None if axis in rows else axis for axis in range(len(shape)))
        return self.indexed(table, self.elementwise([starts[a] for a in rows], ()), rows, sources, shape)

    def _gather(self, values: Sequence[Value], shape: Shape, **params: Any) -> Value:
        (table, index), sizes = values, params["slice_sizes"]
        offsets, collapsed, indexed, batch, index_batch = params["dimension_numbers"]
        rows = tuple(axis for axis in indexed if sizes[axis] == 1 < table.shape[axis])
        kept = zip(offsets, other_axes((*collapsed, *batch), len(sizes)), strict=True)
        source = {place: axis for place, axis in kept if axis not in rows}
        for axis, place in zip(batch, index_batch, strict=True):
            source[other_axes(offsets, len(shape))[place]] = axis
            self.loop_over(table._replace(views=table.views * table.is_weight), axis)
        return self.indexed(table, index, rows, tuple(map(source.get, range(len(shape)))), shape)

    def _dot_general(self, values: Sequence[Value], shape: Shape, groups: Shape = (), **params: Any) -> Value:
        left, right = values[:2]
        axes = _dot_axes(params["dimension_numbers"], groups, len(left.shape), len(right.shape), len(shape))
        sides = Operand(left, *axes[0]), Operand(right, *axes[1])
        if sides[0].summed:
            return self.product(sides, shape)
        # Without a sum it is a scale, as in a norm.
        shapes = (tuple(1 if a is None else side.value.shape[a] for a in side.sources) for side in sides)
        return self._mul([s.value.moved(s.sources, own) for s, own in zip(sides, shapes, strict=True)], shape)

    def _ragged_dot_general(self, values: Sequence[Value], shape: Shape, **params: Any) -> Value:
        numbers = params["ragged_dot_dimension_numbers"]
        groups = tuple(numbers.rhs_group_dimensions)
        return self._dot_general(values, shape, groups, dimension_numbers=numbers.dot_dimension_numbers)

    def _conv_general_dilated(self, values: Sequence[Value], shape: Shape, **params: Any) -> Value:
        """As a product of (batch, layers, inputs, *space) and (layers, outputs, inputs, *window)."""
        specs, groups = params["dimension_numbers"], params["feature_group_count"]
        x, kernel = map(_permuted, values, specs)
        # `vmap` merges its axis into the groups.
        layers = math.gcd(groups, max((size_of(view.axes[0][:-1]) for view in kernel.views), default=1))
        if kernel.is_activation:  # A kernel that each example modulates.
            views = tuple(view for view in kernel.views if not self.uses[view.leaf].product)
            kernel = kernel._replace(views=views, is_activation=not views)
        x = self._reshape([x], (x.shape[0], layers, x.shape[1] // layers, *x.shape[2:]))
        kernel = self._reshape([kernel], (layers, kernel.shape[0] // layers, *kernel.shape[1:]))
        flaw = "it is a depthwise convolution" * (groups > layers and kernel.shape[2] == 1)
        (batch, features, *space), window = (shape[axis] for axis in specs[2]), range(3, len(x.shape))
        sides = (
            Operand(
                x._replace(is_activation=True, is_one_hot=False), (2,), (1,), (0,), (0, 1, None, *window)
            ),
            Operand(kernel, (2, *window), (0,), (1,), (None, 0, 1, *[None] * len(window)), window, flaw),
        )
        result = self.product(sides, (batch, layers, features // layers, *space))
        return self._reshape([result], (batch, features, *space)).spread(specs[2], shape)


@remembered
def _dot_axes(numbers: Any, groups: Shape, left: int, right: int, rank: int) -> tuple[Any, Any]:
    """The result has the batch axes, and then the free ones of each side. It lacks the ragged `groups`."""
    summed, batch = numbers
    lefts, rights = (
        other_axes((*summed[0], *batch[0]), left),
        other_axes((*summed[1], *batch[1], *groups), right),
    )
    first = [None] * (rank - len(batch[0]) - len(lefts) - len(rights))
    return (
        (summed[0], batch[0], lefts, (*first, *batch[0], *lefts, *[None] * len(rights))),
        (summed[1], (*batch[1], *groups), rights, (*first, *batch[1], *[None] * len(lefts), *rights)),
    )


def _permuted(value: Value, order: Shape) -> Value:
    return value.moved(order, tuple(value.shape[axis] for axis in order))


def _fitted(value: Value, shape: Shape) -> Value:
    """Inside `shard_map` an array is smaller, and a scan gives its results a first axis."""
    if value.shape == shape:
        return value
    return value.moved((*[None] * (len(shape) - len(value.shape)), *range(len(value.shape))), shape)
