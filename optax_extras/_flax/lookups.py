"""Finds the row lookups in a traced function, and replays it with their results altered.

Working on the trace, not on the layers, catches a lookup however it was written, and leaves
whatever the model does to the rows to ordinary differentiation.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Literal

# Called with a table's number, the ids and the rows found. It gives the rows to use instead.
OnLookup: TypeAlias = Callable[[int, jax.Array, jax.Array], jax.Array]

# These change an array's type or place, and hand a gradient back row for row.
_ROW_FOR_ROW = ("convert_element_type", "copy", "name", "pvary", "reshard", "sharding_constraint")


class Table(NamedTuple):
    """Marks an array as a table whose lookups are wanted."""

    number: int
    array: jax.Array


def _array(value: Any) -> Any:
    return value.array if isinstance(value, Table) else value


def _gathers_rows(equation: Any) -> bool:
    if equation.primitive.name != "gather":
        return False
    table, ids = (variable.aval for variable in equation.invars)
    row_axes = tuple(range(ids.ndim - 1, ids.ndim + table.ndim - 2))
    whole_rows = tuple(equation.params["slice_sizes"]) == (1, *table.shape[1:])
    return whole_rows and equation.params["dimension_numbers"] == lax.GatherDimensionNumbers(
        row_axes, (0,), (0,)
    )


def _ids(equation: Any, indices: jax.Array, length: int) -> jax.Array:
    """The row that each index sends its gradient to. One outside the table is padding to `SparseRows`."""
    ids = indices[..., 0].astype(jnp.int32) if indices.dtype.itemsize < 4 else indices[..., 0]
    return jnp.clip(ids, 0, length - 1) if equation.params["mode"] == lax.GatherScatterMode.CLIP else ids


def _apply(equation: Any, inputs: Sequence[Any], on_lookup: OnLookup) -> Sequence[Any]:
    primitive = equation.primitive
    if primitive.name == "jit" and any(isinstance(value, Table) for value in inputs):
        return _evaluate(equation.params["jaxpr"], inputs, on_lookup)
    result = primitive.bind(*map(_array, inputs), **primitive.get_bind_params(equation.params))
    if primitive.multiple_results:
        return list(result)
    first = inputs[0] if inputs else None
    if isinstance(first, Table) and _gathers_rows(equation):
        return [on_lookup(first.number, _ids(equation, jnp.asarray(inputs[1]), len(first.array)), result)]
    if isinstance(first, Table) and primitive.name in _ROW_FOR_ROW:
        return [Table(first.number, result) if jnp.issubdtype(result.dtype, jnp.inexact) else result]
    return [result]


def _evaluate(closed: Any, inputs: Sequence[Any], on_lookup: OnLookup) -> list[Any]:
    jaxpr = closed.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *inputs], strict=True))

    def read(variables: Sequence[Any]) -> list[Any]:
        return [variable.val if isinstance(variable, Literal) else values[variable] for variable in variables]

    for equation in jaxpr.eqns:
        with equation.ctx.manager:
            values.update(
                zip(equation.outvars, _apply(equation, read(equation.invars), on_lookup), strict=True)
            )
    return read(jaxpr.outvars)


def replayable(
    function: Callable[..., Any], example: Sequence[Any]
) -> Callable[[Sequence[Any], OnLookup], Any]:
    """Traces `function(*example)`. The result runs it again, on inputs of which some are a `Table`."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*example)

    def replay(inputs: Sequence[Any], on_lookup: OnLookup) -> Any:
        outputs = [jnp.asarray(_array(output)) for output in _evaluate(closed, inputs, on_lookup)]
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return replay
