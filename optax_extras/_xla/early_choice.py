"""A compiler trick that lets our stages skip in place, even behind an opaque one.

If a guard chose between the old state and the finished new one, the updates would be computed from
moments that are not the stored ones, and on CPU that takes a copy of each. So the step is traced,
and replayed with each choice made where that array is computed. No result changes: an open gate
chooses the same value, and behind a shut one the updates are discarded.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_extras._tree.rows import PADDING
from optax_extras._xla import jaxprs


def _rows_or_padding(equation: Any, values: Sequence[Any], old: Any, gate: Any) -> jax.Array | None:
    """If `equation` writes some rows of `old`, its indices as padding where the gate is shut.

    A choice afterwards would read the whole table.
    """
    if equation.primitive.name != "scatter" or values[0] is not old or values[1].dtype != np.int32:
        return None
    if equation.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP or equation.params["unique_indices"]:
        return None
    rows = jnp.where(gate, values[1], PADDING)
    return rows if jax.typeof(rows) == jax.typeof(values[1]) else None


def choosing_early(step: Callable[[], Any], olds: Sequence[Any], gate: Any) -> tuple[Any, list[bool]]:
    """`step()`, which gives updates and the successors of `olds`, and for each whether it obeys `gate`."""
    jaxpr, shapes = jax.make_jaxpr(step, return_shape=True)()
    first = len(jax.tree.leaves(shapes[0]))
    chosen = [False] * (len(jaxpr.outvars) - first)

    def replay(jaxpr: Any, inputs: Sequence[Any], places: dict[int, int]) -> list[Any]:
        """`places` says which results of `jaxpr` are which leaves of the state."""
        results = jaxpr.outvars
        leaf_of = {results[k]: leaf for k, leaf in places.items() if jaxprs.is_variable(results[k])}

        def run(equation: Any, values: list[Any]) -> list[Any]:
            ours = {k: leaf_of[result] for k, result in enumerate(equation.outvars) if result in leaf_of}
            if ours and equation.primitive.name == "jit":
                return replay(equation.params["jaxpr"], values, ours)
            if ours and (rows := _rows_or_padding(equation, values, olds[ours.get(0, 0)], gate)) is not None:
                chosen[ours[0]] = True
                return jaxprs.apply(equation, [values[0], rows, *values[2:]])
            values = jaxprs.apply(equation, values)
            for k, leaf in ours.items():
                if isinstance(olds[leaf], jax.Array) and jax.typeof(olds[leaf]) == jax.typeof(values[k]):
                    choice = jnp.where(gate, values[k], olds[leaf])
                    if jax.typeof(choice) == jax.typeof(values[k]):
                        values[k], chosen[leaf] = choice, True
            return values

        return jaxprs.replay(jaxpr, inputs, run)

    places = {first + leaf: leaf for leaf in range(len(olds))} if len(olds) == len(chosen) else {}
    return jax.tree.unflatten(jax.tree.structure(shapes), replay(jaxpr, [], places)), chosen
