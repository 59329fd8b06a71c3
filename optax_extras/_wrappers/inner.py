"""How a wrapper talks to the transformation inside it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from optax_extras._core.dtypes import at_least_float32, cast, dtype_of, is_inexact
from optax_extras._core.gate import GATE, Gate, commit
from optax_extras._core.leaves import Step
from optax_extras._core.paths import entries, is_numeric
from optax_extras._core.shards import zeros_like
from optax_extras._core.stage import Transformation, recipe_of
from optax_extras._core.states import holds, stage_states
from optax_extras._core.types import PyTree


class MasterWeightsState(NamedTuple):
    """The parameters in at least float32, and the state of the transformation that moves them."""

    master: PyTree
    inner_state: PyTree


def checked(tx: Any) -> Transformation:
    if not (callable(getattr(tx, "init", None)) and callable(getattr(tx, "update", None))):
        raise TypeError(f"`tx` must be a gradient transformation, such as `adamw(1e-3)`, got {tx!r}.")
    if isinstance(tx, optax.MultiSteps):  # It takes extra arguments, but its type does not say so.
        return Transformation(tx.init, tx.update)
    return optax.with_extra_args_support(tx)


def widened(tree: PyTree) -> PyTree:
    """`tree` with its half-precision leaves in float32."""

    def widen(leaf: Any) -> Any:
        if not (is_numeric(leaf) and is_inexact(leaf)):
            return leaf
        dtype = at_least_float32(dtype_of(leaf))
        return zeros_like(leaf, dtype) if isinstance(leaf, jax.ShapeDtypeStruct) else cast(leaf, dtype)

    return jax.tree.map(widen, tree)


def init_in_float32(tx: Transformation, params: PyTree) -> PyTree:
    """The state for float32 gradients. optax's stages take their dtype from the parameters."""
    return firmly_typed(tx.init(widened(params)))


def firmly_typed(state: PyTree) -> PyTree:
    """`state` with firm dtypes: a weak one would change at the first step, and retrace."""
    return jax.tree.map(
        lambda leaf: cast(leaf, leaf.dtype) if getattr(leaf, "weak_type", False) else leaf, state
    )


def float32_dtypes(step: Step) -> list[np.dtype]:
    return [at_least_float32(dtype) for dtype in step.result_dtypes]


def float32_params(tx: Transformation, step: Step, params: PyTree, inner_state: PyTree) -> PyTree:
    """The parameters as `init_in_float32` showed them to `tx`, unless it is ours and widens them itself."""
    if params is None or recipe_of(tx) is not None:
        return params
    # Master weights must see the true dtype, to round to it.
    masters = [state.master for state in stage_states(inner_state) if isinstance(state, MasterWeightsState)]
    mastered = {entry.path for tree in masters for entry in entries(tree) if is_numeric(entry.value)}
    if not mastered <= {entry.path for entry in step.found}:  # `tx` rearranges the tree.
        return params
    # Of a table, only a few rows will be read.
    kept = [
        entry.path in mastered or rows is not None
        for entry, rows in zip(step.entries, step.rows, strict=True)
    ]
    pairs = zip(step.entries, kept, strict=True)
    return step.put(params, [entry.value if keep else widened(entry.value) for entry, keep in pairs])


def output_dtypes(step: Step, inner_state: PyTree) -> list[np.dtype]:
    """Updates from master weights must stay in float32, or they miss their target."""
    return float32_dtypes(step) if holds(inner_state, MasterWeightsState) else step.result_dtypes


def run(
    tx: Transformation,
    updates: PyTree,
    state: PyTree,
    params: PyTree,
    extra: Mapping[str, Any],
    gate: Gate | None,
) -> tuple[PyTree, PyTree]:
    """Steps `tx`. The state keeps its types, and its values too if the gate is shut."""
    extra = {name: value for name, value in extra.items() if name != GATE}
    gated = {GATE: gate} if gate is not None and holds(state) else {}
    try:
        updates, new_state = tx.update(updates, state, params, **extra, **gated)
    except TypeError as error:
        # Some stages, such as optax's line searches, refuse an argument that they do not know.
        if GATE not in str(error):
            raise
        updates, new_state = tx.update(updates, state, params, **extra)
    return updates, commit(new_state, state, gate)
