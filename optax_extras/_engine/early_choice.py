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

from optax_extras._base import traces
from optax_extras._base.types import PyTree
from optax_extras._engine.storage import is_slot


def choosing_early(step: Callable[[], Any], old: PyTree, gate: Any) -> tuple[Any, list[bool]]:
    """`step()`, which gives updates and a state, and for each leaf of that whether it obeys `gate`."""
    jaxpr, shapes = jax.make_jaxpr(step, return_shape=True)()
    olds, first = jax.tree.leaves(old, is_slot), len(jax.tree.leaves(shapes[0]))
    chosen = [False] * (len(jaxpr.outvars) - first)

    def replay(jaxpr: Any, inputs: Sequence[Any], places: dict[int, int]) -> list[Any]:
        """`places` says which results of `jaxpr` are which leaves of the state."""
        results = jaxpr.outvars
        leaf_of = {results[k]: leaf for k, leaf in places.items() if traces.is_variable(results[k])}

        def run(equation: Any, values: list[Any]) -> list[Any]:
            ours = {k: leaf_of[result] for k, result in enumerate(equation.outvars) if result in leaf_of}
            if ours and equation.primitive.name == "jit":
                return replay(equation.params["jaxpr"], values, ours)
            values = traces.apply(equation, values)
            for k, leaf in ours.items():
                if isinstance(olds[leaf], jax.Array) and jax.typeof(olds[leaf]) == jax.typeof(values[k]):
                    choice = jnp.where(gate, values[k], olds[leaf])
                    if jax.typeof(choice) == jax.typeof(values[k]):
                        values[k], chosen[leaf] = choice, True
            return values

        return traces.replay(jaxpr, inputs, run)

    places = {first + leaf: leaf for leaf in range(len(olds))} if len(olds) == len(chosen) else {}
    return jax.tree.unflatten(jax.tree.structure(shapes), replay(jaxpr, [], places)), chosen
