"""Row-sparse gradients from ordinary Flax embedding lookups.

A table's gradient is that of each lookup's result, listed under the ids that were looked up.
So the loss is differentiated with respect to zeros added to those results, not to the table.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.custom_derivatives import SymbolicZero

from optax_extras._base.checks import value_and_aux
from optax_extras._base.types import AxisNames, PerLeaf, PyTree
from optax_extras._engine import Leaves
from optax_extras._flax.lookups import Table, replayable
from optax_extras._flax.nnx_state import PureLoss
from optax_extras._numerics.dtypes import at_least_float32
from optax_extras._sharding.placement import manual_axes, vary_over, varying_axes, zeros_of
from optax_extras._tree.options import Option, read_flag
from optax_extras._tree.rows import SparseRows, flatten_rows
from optax_extras._tree.rules import LeafRule


class _FlaxTables(LeafRule):
    def value(self, entry: Any, layer_axes: int = 0) -> bool:
        return bool(entry.path[-1:] == ("embedding",))


def _only_for_lookups(table: jax.Array, stub: jax.Array, name: str) -> jax.Array:
    """`table`, with an error in place of any gradient that reaches it and would be lost.

    The scalar `stub` is differentiated instead of the table, whose zeros would be table-sized.
    """

    def backward(_: None, cotangent: Any) -> tuple[None, None]:
        if not isinstance(cotangent, SymbolicZero):
            raise TypeError(
                f"value_and_sparse_grad: '{name}' is used other than by looking up whole rows, as `attend`"
                " or a penalty does, or inside `scan`, `cond`, `remat` or `shard_map`."
                " Move the lookup out of these, or leave the table out of `tables`."
            )
        return None, None

    identity = jax.custom_vjp(lambda array, _: array)
    identity.defvjp(lambda array, _: (array.value, None), backward, symbolic_zeros=True)
    return identity(table, stub)


def _table_names(params: PyTree, tables: PerLeaf) -> dict[int, str]:
    """The name of each table, by its position among the leaves."""
    found = Leaves(params)
    chosen = found.option(Option("tables", _FlaxTables() if tables is None else tables, read_flag))
    sparse = {entry.path for entry, is_table in zip(found.entries, chosen, strict=True) if is_table}
    if not sparse:
        raise ValueError(
            "value_and_sparse_grad: `tables` selects no leaf. By default it takes those named 'embedding'."
        )
    present = [entry for entry in found.found if jax.tree.leaves(entry.value)]
    return {position: entry.name for position, entry in enumerate(present) if entry.path in sparse}


def _on_mesh(array: jax.Array, mesh: jax.sharding.AbstractMesh) -> jax.Array:
    """A lookup with `out_sharding` runs with an Explicit mesh turned Auto, and types must follow."""
    own = jax.typeof(array).sharding.mesh
    if own.empty or mesh.empty or own == mesh:
        return array
    return jax.sharding.reshard(array, jax.NamedSharding(mesh, jax.P()))


def _joined(table: jax.Array, parts: list[SparseRows], name: str) -> tuple[jax.Array, jax.Array]:
    dtype = at_least_float32(table.dtype)
    nothing = SparseRows(jnp.zeros(0, jnp.int32), jnp.zeros((0, *table.shape[1:]), dtype))
    indices, values = zip(
        *(flatten_rows(part, table.shape, name) for part in parts or [nothing]), strict=True
    )
    return jnp.concatenate(indices), jnp.concatenate([rows.astype(dtype) for rows in values])


class _Lookup(NamedTuple):
    """A table's position among the leaves, the type of the rows found, and the axes that split the ids."""

    table: int
    rows: Any
    batch_axes: AxisNames


def _trace(
    run: Callable[..., Any], leaves: list[Any], watched: list[int]
) -> tuple[Callable[..., Any], list[_Lookup]]:
    replay, lookups = replayable(run, leaves), []

    def note(position: int, ids: jax.Array, rows: jax.Array) -> jax.Array:
        axes = tuple(axis for axis in varying_axes(ids) if axis not in varying_axes(leaves[position]))
        lookups.append(_Lookup(position, jax.typeof(rows), axes))
        return rows

    jax.eval_shape(
        lambda flat: replay([Table(i, leaf) if i in watched else leaf for i, leaf in enumerate(flat)], note),
        leaves,
    )
    return replay, lookups


def _differentiate(
    run: Callable[[PyTree], tuple[jax.Array, Any]], params: PyTree, tables: PerLeaf
) -> tuple[tuple[jax.Array, Any], PyTree]:
    names, (leaves, structure) = _table_names(params, tables), jax.tree.flatten(params)
    # Flax broadcasts a table of one row and never looks it up. Its dense gradient is one row anyway.
    watched = [position for position in names if len(leaves[position]) != 1]

    def flat_run(*flat: Any) -> tuple[jax.Array, Any]:
        return run(jax.tree.unflatten(structure, flat))

    replay, lookups = _trace(flat_run, leaves, watched)
    batch_axes = tuple(axis for axis in manual_axes() if any(axis in found.batch_axes for found in lookups))
    if batch_axes and (len(watched) < len(names) or any(found.batch_axes != batch_axes for found in lookups)):
        # `shard_map` would sum the gradient of rows that all devices read, as in a table of positions.
        leaves = [vary_over(leaf, batch_axes) if i in names else leaf for i, leaf in enumerate(leaves)]
        replay, lookups = _trace(flat_run, leaves, watched)

    def objective(inputs: list[Any], offsets: list[jax.Array]) -> tuple[jax.Array, Any]:
        looked_up: list[jax.Array] = []

        def shift(_: int, ids: jax.Array, rows: jax.Array) -> jax.Array:
            looked_up.append(ids)
            offset = _on_mesh(offsets[len(looked_up) - 1], jax.typeof(rows).sharding.mesh)
            return jax.lax.stop_gradient(rows) + offset.astype(rows.dtype)

        marked = {i: Table(i, _only_for_lookups(leaves[i], inputs[i], names[i])) for i in watched}
        value, aux = replay([marked.get(i, leaf) for i, leaf in enumerate(inputs)], shift)
        return value, (aux, [_on_mesh(ids, jax.sharding.get_abstract_mesh()) for ids in looked_up])

    inputs = [jnp.zeros(()) if position in watched else leaf for position, leaf in enumerate(leaves)]
    # Zeros that vary as the rows do: `shard_map` would sum the gradient of shared ones over devices.
    offsets = [zeros_of(found.rows, at_least_float32(found.rows.dtype)) for found in lookups]
    (value, (aux, ids)), (grads, rows) = jax.value_and_grad(objective, (0, 1), has_aux=True)(inputs, offsets)
    for position, name in names.items():
        parts = [SparseRows(ids[i], rows[i]) for i, found in enumerate(lookups) if found.table == position]
        if position not in watched:
            parts = [SparseRows(jnp.zeros(1, jnp.int32), grads[position])]
        joined = _joined(leaves[position], parts, name)
        grads[position] = SparseRows(*(vary_over(part, batch_axes) for part in joined))
    return (value, aux), jax.tree.unflatten(structure, grads)


def value_and_sparse_grad(
    loss: Callable[..., Any], *, has_aux: bool = False, tables: PerLeaf = None, wrt: Any = nnx.Param
) -> Callable[..., Any]:
    """Like `jax.value_and_grad`, but each embedding table's gradient is `SparseRows`.

    No table-sized gradient ever exists. The model needs no change: it looks rows up with
    `linen.Embed`, `nnx.Embed`, `table[ids]` or a slice, as often as it likes. A gradient that
    reaches a table in any other way is an error. The loss is traced, as `jit` would trace it.

    Args:
        loss: A function `loss(params, *args, **kwargs)` of any pytree, such as Linen's, or
            `loss(model, *args, **kwargs)` for an NNX model.
        has_aux: Whether `loss` gives `(value, aux)`.
        tables: A mask of the tables, in any per-leaf form. By default, leaves named `embedding`.
        wrt: For NNX, the filter of the variables to differentiate.

    Returns:
        A function with the arguments of `loss` that gives `(value, grads)`.

    Examples:
        >>> from flax import linen
        >>> from optax_extras.flax import value_and_sparse_grad
        >>> model, ids = linen.Embed(1000, 2), jnp.array([7, 3])
        >>> variables = model.init(jax.random.key(0), ids)
        >>> _, grads = value_and_sparse_grad(lambda v: model.apply(v, ids).sum())(variables)
        >>> rows = grads["params"]["embedding"]
        >>> rows.indices.tolist(), rows.values.tolist()
        ([7, 3], [[1.0, 1.0], [1.0, 1.0]])
    """

    def derivatives(params: PyTree, /, *args: Any, **kwargs: Any) -> tuple[Any, PyTree]:
        if isinstance(params, nnx.Module):
            pure = PureLoss(loss, has_aux, wrt, params, args, kwargs)
            results, grads = _differentiate(pure, pure.params, tables)
            return pure.finish(results), grads
        results, grads = _differentiate(
            lambda params: value_and_aux(loss(params, *args, **kwargs), has_aux), params, tables
        )
        return results if has_aux else results[0], grads

    return derivatives
