"""Walks a traced model once, and tells a `Flow` what each of JAX's primitives does to its operands' axes."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from optax_extras._matrices.flow import Flow, Operand
from optax_extras._matrices.views import Value, size_of
from optax_extras._tree.stacks import other_axes
from optax_extras._xla import jaxprs

Shape = tuple[int, ...]


class Walk(Flow):
    """A method `_name` takes the operands, the result's shape and the parameters of that primitive."""

    def run(self, jaxpr: Any, inputs: Sequence[Value]) -> list[Value]:
        known = {
            c: Value(jaxprs.shape_of(c), is_data=not is_count) for c, is_count in jaxprs.constants(jaxpr)
        }
        known |= zip(jaxpr.invars, map(_fitted, inputs, jaxpr.invars), strict=True)

        def read(operand: Any) -> Value:
            is_variable = jaxprs.is_variable(operand)
            return (
                known[operand]
                if is_variable
                else Value(shape := jaxprs.shape_of(operand), is_data=bool(shape))
            )

        for equation in jaxpr.eqns:
            values = list(map(read, equation.invars))
            known.update(zip(equation.outvars, self.results(equation, values), strict=True))
            if equation.primitive.name in ("swap", "addupdate"):  # It writes to a mutable array.
                known[equation.invars[0]] = self.elementwise(values, values[0].shape)
        return list(map(read, jaxpr.outvars))

    def results(self, equation: Any, values: list[Value]) -> list[Value]:
        name, shapes = equation.primitive.name, list(map(jaxprs.shape_of, equation.outvars))
        if programs := jaxprs.called(equation):
            each = (self.call(program, values, shapes, name in ("scan", "while")) for program in programs)
            results = zip(*each, strict=True)
            return [options[0] if len(options) == 1 else self.combined(options) for options in results]
        if name in ("split", "unstack"):
            axis = equation.params["axis"]
            sizes = [int(size) for size in equation.params.get("sizes", [1] * len(shapes))]
            starts = itertools.accumulate(sizes, initial=0)
            parts = [self.cut(values[0], axis, *part) for part in zip(starts, sizes, strict=False)]
            return parts if name == "split" else [self._squeeze([p], shapes[0], [axis]) for p in parts]
        if rule := getattr(self, f"_{name}", None):
            return [rule(values, shape, **equation.params) for shape in shapes]
        if name.startswith(("reduce", "arg")) and "axes" in equation.params:
            self.sum_gated(values[0], equation.params["axes"])
            return [values[0].moved(other_axes(equation.params["axes"], len(values[0].shape)), shapes[0])]
        if name.startswith("random_"):  # Noise on a weight leaves it a weight.
            return list(map(Value, shapes))
        if shapes and jaxprs.is_opaque(equation):
            if weights := [view for value in values if value.is_weight for view in value.views]:
                for view in weights:
                    self.uses[view.leaf].obstacle = f"it goes into a `{name}`, which hides what it does"
                for value in values if any(len(view.along()) > 1 for view in weights) else ():
                    self.feeding |= value.leaves * value.is_activation
            values = [value._replace(views=(), is_activation=True) for value in values]
        results = [self.elementwise(values, shape) for shape in shapes]
        return [result._replace(is_one_hot=True) for result in results] if name == "eq" else results

    def call(self, program: Any, values: list[Value], shapes: Sequence[Shape], is_loop: bool) -> list[Value]:
        """Its operands come last. A scan gives it one slice of some, and stacks some of its results."""
        inputs = values[len(values) - len(program.invars) :]
        scanned = [i for i, v in enumerate(program.invars) if len(inputs[i].shape) > len(jaxprs.shape_of(v))]
        for index in scanned:
            self.loop_over(inputs[index], 0)
            inputs[index] = inputs[index].moved(range(1, len(inputs[index].shape)), inputs[index].shape[1:])
        results = self.run(program, inputs)
        if is_loop:  # In a second turn, the end of the body feeds its start.
            carried = [r for r, shape in zip(results, shapes, strict=True) if len(r.shape) == len(shape)]
            inputs[len(inputs) - len(scanned) - len(carried) : len(inputs) - len(scanned)] = carried
            pairs = zip(results, self.run(program, inputs), strict=True)
            results = [second._replace(views=first.views or second.views) for first, second in pairs]
        return list(map(_stacked_to, results, shapes))

    def elementwise(self, values: Sequence[Value], shape: Shape) -> Value:
        """Also for whatever else keeps the axes in their order, as padding, pooling and collectives do."""
        if len(values) == 1 and values[0].shape == shape:
            return values[0]

        def aligned(value: Value) -> Value:
            if len(value.shape) != len(shape) or not value.views:
                return value._replace(shape=shape, views=())
            kept = (axis if value.shape[axis] > 1 or shape[axis] == 1 else None for axis in range(len(shape)))
            return value if value.shape == shape else value.moved(kept, shape)

        sizes = [math.prod(value.shape) for value in values]
        return self.combined(list(map(aligned, values)) or [Value(shape)], sizes)

    def _mul(self, values: Sequence[Value], shape: Shape, **_: Any) -> Value:
        def gated(value: Value, gate: Value) -> Value:
            constant = [axis for axis, size in enumerate(gate.shape) if size == 1]
            return self.gated(value, gate, constant) if constant and value.views else value

        return self.elementwise([gated(*values), gated(*values[::-1])], shape)

    def _transpose(self, values: Sequence[Value], shape: Shape, permutation: Shape) -> Value:
        return values[0].moved(permutation, shape)

    def _broadcast_in_dim(self, values: Sequence[Value], shape_: Shape, **params: Any) -> Value:
        return values[0].spread(params["broadcast_dimensions"], shape_)

    def _squeeze(self, values: Sequence[Value], shape: Shape, dimensions: Sequence[int]) -> Value:
        for view in values[0].views if values[0].is_weight else ():
            uses = self.uses[view.leaf]  # Inside `shard_map`, a device may hold just one layer.
            uses.stacked |= {a for a in view.along(dimensions) if uses.shape[a] > 1 and not uses.parts[a]}
        return values[0].moved(other_axes(dimensions, len(values[0].shape)), shape)

    def _reshape(self, values: Sequence[Value], shape: Shape, dimensions: Any = None, **_: Any) -> Value:
        value = values[0]
        if dimensions is not None:
            value = value.moved(dimensions, [value.shape[axis] for axis in dimensions])
        views = [view.reshaped(value.shape, shape) for view in value.views]
        for old, new in zip(value.views, views, strict=True):
            if new is None and value.is_weight:
                self.uses[old.leaf].obstacle = "a reshape cuts across its axes"
        return value._replace(shape=shape, views=tuple(filter(None, views)))

    def _slice(self, values: Sequence[Value], shape: Shape, **params: Any) -> Value:
        value = values[0]
        for axis, (start, size) in enumerate(zip(params["start_indices"], shape, strict=True)):
            if size < value.shape[axis] and size == params["limit_indices"][axis] - start:
                value = self.cut(value, axis, start, size)
        return value.moved(range(len(shape)), shape)

    def _concatenate(self, values: Sequence[Value], shape: Shape, dimension: int) -> Value:
        return self.concatenated(values, dimension, shape)

    def _stack(self, values: Sequence[Value], shape: Shape, axis: int) -> Value:
        places, one = other_axes([axis], len(shape)), (*shape[:axis], 1, *shape[axis + 1 :])
        return self.concatenated([value.spread(places, one) for value in values], axis, shape)

    def _all_gather(self, values: Sequence[Value], shape: Shape, **params: Any) -> Value:
        if params["tiled"]:
            return values[0].moved(range(len(shape)), shape)
        return values[0].spread(other_axes([params["all_gather_dimension"]], len(shape)), shape)

    _all_gather_invariant = _all_gather_reduced = _all_gather

    def indexed(
        self, table: Value, index: Value, rows: list[int], sources: Sequence[Any], shape: Shape
    ) -> Value:
        """A loop's counter takes one slice at a time. Any other index looks up rows."""
        found = table.moved(sources, shape)._replace(leaves=table.leaves | index.leaves)
        if index.is_data or index.is_activation or math.prod(index.shape[:-1]) > 1:
            return self.looked_up(table, rows, found._replace(is_data=True)) if rows else found
        for axis in rows:
            self.loop_over(table, axis)
        return found

    def _dynamic_slice(self, values: Sequence[Value], shape: Shape, **_: Any) -> Value:
        table, *starts = values
        rows = [axis for axis, size in enumerate(shape) if size == 1 < table.shape[axis]]
        sources = [None if axis in rows else axis for axis in range(len(shape))]
        return self.indexed(table, self.elementwise([starts[a] for a in rows], ()), rows, sources, shape)

    def _gather(self, values: Sequence[Value], shape: Shape, **params: Any) -> Value:
        (table, index), numbers, sizes = values, params["dimension_numbers"], params["slice_sizes"]
        rows = [axis for axis in numbers.start_index_map if sizes[axis] == 1 < table.shape[axis]]
        kept = other_axes((*numbers.collapsed_slice_dims, *numbers.operand_batching_dims), len(sizes))
        source = {
            place: axis for place, axis in zip(numbers.offset_dims, kept, strict=True) if axis not in rows
        }
        places = other_axes(numbers.offset_dims, len(shape))
        for axis, place in zip(
            numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True
        ):
            source[places[place]] = axis
            self.loop_over(table._replace(views=table.views * table.is_weight), axis)
        return self.indexed(table, index, rows, list(map(source.get, range(len(shape)))), shape)

    def multiplied(self, values: Sequence[Value], shape: Shape, numbers: Any, groups: Shape = ()) -> Value:
        """The result has the batch axes, and then the other axes of each side. `groups` are ragged."""
        (left, right), (summed, batch) = values[:2], numbers
        lefts = other_axes((*summed[0], *batch[0]), len(left.shape))
        rights = other_axes((*summed[1], *batch[1], *groups), len(right.shape))
        first = [None] * (len(shape) - len(batch[0]) - len(lefts) - len(rights))
        sides = [
            Operand(left, summed[0], batch[0], (*first, *batch[0], *lefts, *[None] * len(rights))),
            Operand(
                right, summed[1], (*batch[1], *groups), (*first, *batch[1], *[None] * len(lefts), *rights)
            ),
        ]
        if summed[0]:
            return self.product(sides, shape)
        # Without a sum it is a scale, as in a norm.
        kept = (
            [1 if source is None else side.value.shape[source] for source in side.sources] for side in sides
        )
        return self._mul([s.value.moved(s.sources, own) for s, own in zip(sides, kept, strict=True)], shape)

    def _dot_general(self, values: Sequence[Value], shape: Shape, **params: Any) -> Value:
        return self.multiplied(values, shape, params["dimension_numbers"])

    def _ragged_dot_general(self, values: Sequence[Value], shape: Shape, **params: Any) -> Value:
        numbers = params["ragged_dot_dimension_numbers"]
        return self.multiplied(values, shape, numbers.dot_dimension_numbers, numbers.rhs_group_dimensions)

    def _conv_general_dilated(self, values: Sequence[Value], shape: Shape, **params: Any) -> Value:
        """As a product of (batch, layers, inputs, *space) and (layers, outputs, inputs, *window)."""
        specs, groups = params["dimension_numbers"], params["feature_group_count"]
        x, kernel = (
            v.moved(spec, [v.shape[a] for a in spec]) for v, spec in zip(values, specs, strict=False)
        )
        # `vmap` merges its axis into the groups.
        layers = math.gcd(groups, max((size_of(view.axes[0][:-1]) for view in kernel.views), default=1))
        if kernel.is_activation:  # A kernel that each example modulates.
            views = tuple(view for view in kernel.views if not self.uses[view.leaf].product)
            kernel = kernel._replace(views=views, is_activation=not views)
        x = self._reshape([x], (x.shape[0], layers, x.shape[1] // layers, *x.shape[2:]))
        kernel = self._reshape([kernel], (layers, kernel.shape[0] // layers, *kernel.shape[1:]))
        window, flaw = (
            range(3, len(x.shape)),
            "it is a depthwise convolution" * (groups > layers) * (kernel.shape[2] == 1),
        )
        batch, features, *space = (shape[axis] for axis in specs[2])
        sides = [
            Operand(x._replace(is_activation=True, is_one_hot=False), (2,), (1,), (0, 1, None, *window)),
            Operand(kernel, (2, *window), (0,), (None, 0, 1, *[None] * len(window)), window, flaw),
        ]
        result = self.product(sides, (batch, layers, features // layers, *space))
        return self._reshape([result], (batch, features, *space)).spread(specs[2], shape)


def _fitted(value: Value, variable: Any) -> Value:
    """Inside `shard_map` an array is smaller."""
    shape = jaxprs.shape_of(variable)
    return value if value.shape == shape else value.moved(range(len(shape)), shape)


def _stacked_to(value: Value, shape: Shape) -> Value:
    sources = [*[None] * (len(shape) - len(value.shape)), *range(len(value.shape))]
    return value if value.shape == shape else value.moved(sources, shape)
