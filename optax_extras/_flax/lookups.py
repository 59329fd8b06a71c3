"""Finds the row lookups in a traced function, and replays it with their results altered.

Working on the trace, not on the layers, catches a lookup however it was written, and leaves
whatever the model does to the rows to ordinary differentiation.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from optax_extras._tree.rows import at_least_int32
from optax_extras._xla import jaxprs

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


def _gathered_ids(params: Mapping[str, Any], shape: tuple[int, ...], indices: jax.Array) -> jax.Array | None:
    if tuple(params["slice_sizes"]) != (1, *shape[1:]):
        return None
    batch, rank, numbers = indices.ndim - 1, len(shape), params["dimension_numbers"]
    clipped, ids = params["mode"] == lax.GatherScatterMode.CLIP, at_least_int32(indices[..., 0])
    if clipped:
        ids = jnp.clip(ids, 0, shape[0] - 1)
    if numbers == lax.GatherDimensionNumbers(tuple(range(batch, batch + rank - 1)), (0,), (0,)):
        return ids
    # `table[i]` under `vmap` keeps an axis of one row. Its other indices are clipped to 0.
    mapped_slice = lax.GatherDimensionNumbers(tuple(range(batch, batch + rank)), (), tuple(range(rank)))
    return ids[..., None] if clipped and numbers == mapped_slice else None


def _ids(equation: Any, table: jax.Array, operands: Sequence[Any], result: jax.Array) -> jax.Array | None:
    """Where each row of `result` sends its gradient, or `None` if these are not whole rows of `table`.

    An id outside the table is padding to `SparseRows`.
    """
    name, params = equation.primitive.name, equation.params
    if name == "gather":
        return _gathered_ids(params, table.shape, jnp.asarray(operands[0]))
    if name not in ("slice", "dynamic_slice") or result.shape[1:] != table.shape[1:]:
        return None
    if name == "slice":
        return params["start_indices"][0] + (params["strides"] or (1,))[0] * jnp.arange(len(result))
    first = jnp.clip(at_least_int32(operands[0]), 0, len(table) - len(result))
    return first + jnp.arange(len(result), dtype=first.dtype)


def _apply(equation: Any, inputs: Sequence[Any], on_lookup: OnLookup) -> Sequence[Any]:
    primitive = equation.primitive
    if primitive.name == "jit" and any(isinstance(value, Table) for value in inputs):
        return _evaluate(equation.params["jaxpr"], inputs, on_lookup)
    results = jaxprs.apply(equation, list(map(_array, inputs)))
    if primitive.multiple_results or not inputs or not isinstance(inputs[0], Table):
        return results
    first, (result,) = inputs[0], results
    if primitive.name in _ROW_FOR_ROW:
        return [Table(first.number, result) if jnp.issubdtype(result.dtype, jnp.inexact) else result]
    ids = _ids(equation, first.array, inputs[1:], result)
    return [result if ids is None else on_lookup(first.number, ids, result)]


def _evaluate(jaxpr: Any, inputs: Sequence[Any], on_lookup: OnLookup) -> list[Any]:
    return jaxprs.replay(jaxpr, inputs, lambda equation, values: _apply(equation, values, on_lookup))


def replayable(
    function: Callable[..., Any], example: Sequence[Any]
) -> Callable[[Sequence[Any], OnLookup], Any]:
    """Traces `function(*example)`. The result runs it again, on inputs of which some are a `Table`."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*example)

    def replay(inputs: Sequence[Any], on_lookup: OnLookup) -> Any:
        outputs = [jnp.asarray(_array(output)) for output in _evaluate(closed, inputs, on_lookup)]
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return replay
