"""The base of every wrapper."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from optax_extras._base.types import Path, PyTree
from optax_extras._engine import Context, Leaves, Node, Stage, Step
from optax_extras._engine.node import Look
from optax_extras._engine.shard_specs import shard_specs_of, specs_by_path
from optax_extras._interop import lookahead
from optax_extras._numerics.dtypes import at_least_float32, is_half
from optax_extras._sharding.splits import ShardSpec
from optax_extras._state import find
from optax_extras._tree.options import Option
from optax_extras._tree.rows import SparseRows, flatten_rows
from optax_extras._xla import fusion


class Wrapper(Stage):
    """A stage that runs another transformation, in float32. It defines `start` and `advance`."""

    inner: Node

    def children(self, params: PyTree, context: Context) -> list[tuple[Node, PyTree]]:
        return [(self.inner, params)]

    def visit(self, look: Look, params: PyTree, context: Context, around: tuple[Node, ...] = ()) -> None:
        super().visit(look, params, context._replace(wrapped=True), around)

    def states_inside(self, state: PyTree) -> list[tuple[str, Node, PyTree]]:
        return [("inner", self.inner, state.inner_state)]

    def start_inner(self, leaves: Leaves, context: Context, params: PyTree = None) -> PyTree:
        return self.inner.start(leaves.tree if params is None else params, _inside(context, leaves))

    def run_inner(self, step: Step, state: PyTree, context: Context, params: PyTree = None) -> PyTree:
        """Passes the step's updates through `inner`, and returns its next state.

        `params` are shown to it in place of the step's own.
        """
        params = step.given_params if params is None else params
        updates, state = self.inner.run(step.as_tree(step.updates), state, params, _inside(context, step))
        _adopt(step, updates)
        return state

    def finish(self, step: Step, state: Any) -> PyTree:
        # Updates from a weight format must stay in float32, or they miss their target.
        aimed, dtypes = find(state, lambda traits: traits.weights), step.result_dtypes
        return step.result(list(map(at_least_float32, dtypes)) if aimed else dtypes, fusion.cast_after_select)

    def run(self, updates: PyTree, state: PyTree, params: PyTree, context: Context) -> tuple[PyTree, PyTree]:
        return super().run(lookahead.for_both_copies(updates, params), state, params, context)

    def shard_specs(self, own: Option[ShardSpec], leaves: Leaves, context: Context) -> dict[Path, ShardSpec]:
        """Its `own` `shard_axes`, or else those of the transformations inside, where a spec says most."""
        if own.given is not None:
            return specs_by_path(own, leaves.tree)
        inside = shard_specs_of(self.inner.descendants(leaves.tree, context))
        found = [pair for pair in inside if pair[1] is not None]
        return dict(sorted(found, key=lambda pair: not isinstance(pair[1], tuple)))


def _inside(context: Context, leaves: Leaves) -> Context:
    halves = {(entry.path, entry.value.dtype) for entry in leaves.found if is_half(entry.value)}
    halves |= lookahead.in_one_copy(halves, leaves.tree)
    return context._replace(wrapped=True, held=context.held._replace(dtypes=context.held.dtypes | halves))


def _adopt(step: Step, updates: PyTree) -> None:
    """Replaces the step's updates by those that the inner transformation returned."""
    leaves = step.leaves_of(updates, "inner transformation's updates")
    found = [
        flatten_rows(leaf, None if step.given_params is None else np.shape(entry.value), entry.name)
        if isinstance(leaf, SparseRows)
        else (None, jnp.asarray(leaf))
        for leaf, entry in zip(leaves, step.entries, strict=True)
    ]
    step.rows = [rows for rows, _ in found]
    step.replace([values for _, values in found])
