"""Nodes that work on flat lists of leaves: stages, pipelines of them, and wrappers."""

from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax

from optax_extras._base.types import PyTree
from optax_extras._engine.context import Context, Repeats
from optax_extras._engine.leaves import Leaves
from optax_extras._engine.node import Node, Transformation, by_position
from optax_extras._engine.rates import Rates
from optax_extras._engine.states import WEIGHT_FORMATS, find
from optax_extras._engine.step import Step
from optax_extras._engine.tricks import cast_after_select
from optax_extras._numerics.dtypes import at_least_float32, is_half


class Stage(Node):
    """`advance` rewrites a step's updates, and returns the next state. This one does nothing."""

    takes_rows: ClassVar[bool] = False

    def first_state(self, leaves: Leaves) -> Any:
        return optax.EmptyState()

    def advance(self, step: Step, state: Any) -> Any:
        return state

    def rates(self) -> list[Rates]:
        """The learning rate and the weight decay that it applies, by the `count` in its state."""
        return []

    def finish(self, step: Step, state: Any) -> PyTree:
        return step.result(step.result_dtypes)

    def start(self, params: PyTree, context: Context) -> PyTree:
        return self.first_state(Leaves(params))

    def run(self, updates: PyTree, state: PyTree, params: PyTree, context: Context) -> tuple[PyTree, PyTree]:
        step = Step(updates, params, context, takes_rows=self.takes_rows)
        state = self.advance(step, state)
        if context.repeats is not None:
            step.offer_repeats(context.repeats)
        return self.finish(step, state), state


class Pipeline(Stage):
    """An optimizer's stages. The trees are checked once, and nothing is rounded between them."""

    stages: tuple[Stage, ...]

    def children(self, params: PyTree, context: Context) -> list[tuple[Node, PyTree]]:
        return [(stage, params) for stage in self.stages]

    def states_inside(self, state: PyTree) -> list[tuple[str, Node, PyTree]]:
        return by_position(self.stages, state)

    def first_state(self, leaves: Leaves) -> tuple[Any, ...]:
        return tuple(stage.first_state(leaves) for stage in self.stages)

    def advance(self, step: Step, state: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(stage.advance(step, part) for stage, part in zip(self.stages, state, strict=True))


def pipeline(*stages: Stage) -> Transformation:
    return Pipeline(stages).transformation()


class Wrapper(Stage):
    """A stage that runs another transformation, in float32. It defines `start` itself."""

    inner: Node

    def children(self, params: PyTree, context: Context) -> list[tuple[Node, PyTree]]:
        return [(self.inner, params)]

    def states_inside(self, state: PyTree) -> list[tuple[str, Node, PyTree]]:
        return [("inner", self.inner, state.inner_state)]

    def start_inner(self, leaves: Leaves, context: Context, params: PyTree = None) -> PyTree:
        return self.inner.start(leaves.tree if params is None else params, _inside(context, leaves))

    def run_inner(
        self,
        step: Step,
        state: PyTree,
        context: Context,
        params: PyTree = None,
        repeats: Repeats | None = None,
    ) -> PyTree:
        """Passes the step's updates through `inner`, and returns its next state."""
        passed_on: Repeats = {}
        if params is None:
            params, repeats = step.given_params, None if context.repeats is None else passed_on
        inside = _inside(context, step)._replace(repeats=repeats)
        updates, state = self.inner.run(step.inward(), state, params, inside)
        step.adopt(updates, passed_on)
        return state

    def finish(self, step: Step, state: Any) -> PyTree:
        # Updates from a weight format must stay in float32, or they miss their target.
        aimed, dtypes = find(state, WEIGHT_FORMATS), step.result_dtypes
        return step.result(list(map(at_least_float32, dtypes)) if aimed else dtypes, cast_after_select)

    def run(self, updates: PyTree, state: PyTree, params: PyTree, context: Context) -> tuple[PyTree, PyTree]:
        return super().run(for_both_copies(updates, params), state, params, context)


def _inside(context: Context, leaves: Leaves) -> Context:
    halves = {(entry.path, entry.value.dtype) for entry in leaves.found if is_half(entry.value)}
    if isinstance(leaves.tree, optax.LookaheadParams):  # What is inside lookahead sees one copy.
        halves |= {(path[1:], dtype) for path, dtype in halves}
    return context._replace(wrapped=True, held=context.held._replace(dtypes=context.held.dtypes | halves))


def for_both_copies(gradients: PyTree, params: PyTree) -> PyTree:
    """`optax.lookahead` takes the gradient of one copy of the parameters, and moves two."""
    if isinstance(params, optax.LookaheadParams) and not isinstance(gradients, optax.LookaheadParams):
        return optax.LookaheadParams(gradients, jax.tree.map(jnp.zeros_like, gradients))
    return gradients
