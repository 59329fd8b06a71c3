"""Adds updates, dense or in rows, to the parameters."""

from optax_extras._base.errors import errors_from
from optax_extras._base.types import PyTree
from optax_extras._engine.context import Context
from optax_extras._engine.step import Step
from optax_extras._engine.storage import slot_of
from optax_extras._numerics.dtypes import cast, dtype_of


@errors_from("apply_updates")
def apply_updates(params: PyTree, updates: PyTree) -> PyTree:
    """`optax.apply_updates` that also takes `SparseRows`, and refuses an update of the wrong shape.

    Args:
        params: The parameters. They keep their dtypes, and integer leaves their values.
        updates: For each leaf an array, `SparseRows`, or `None` for no change.

    Examples:
        >>> updates = {"table": ox.SparseRows(jnp.array([0]), jnp.array([2.0])), "bias": 1.0}
        >>> new = ox.apply_updates({"table": jnp.ones(2), "bias": 1.0}, updates)
        >>> new["table"].tolist(), float(new["bias"])
        ([3.0, 1.0], 2.0)
    """
    step = Step(updates, params, Context({}), takes_rows=True)
    moved = []
    for entry, weight, update, rows in zip(step.entries, step.params, step.updates, step.rows, strict=True):
        total = cast(weight + update, dtype_of(entry.value))
        moved.append(total if rows is None else slot_of(entry.value, rows).store(total, None).array)
    return step.put(params, moved)
