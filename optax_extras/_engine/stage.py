"""Nodes that work on flat lists of leaves: stages, and pipelines of them."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import optax

from optax_extras._base.types import PyTree
from optax_extras._engine.context import Context
from optax_extras._engine.leaves import Leaves
from optax_extras._engine.node import Node, Transformation, by_position
from optax_extras._engine.rates import Rates
from optax_extras._engine.step import Step
from optax_extras._tree.paths import Entry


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

    @property
    def applies_learning_rate(self) -> bool:
        return any(rates.name == "learning_rate" for rates in self.rates())

    def facts(self, leaves: Leaves) -> Iterator[tuple[str, Entry, Any]]:
        for rates in self.rates():
            yield from ((rates.name, *pair) for pair in zip(leaves.entries, rates.of(leaves), strict=True))

    def finish(self, step: Step, state: Any) -> PyTree:
        return step.result(step.result_dtypes)

    def start(self, params: PyTree, context: Context) -> PyTree:
        return self.first_state(Leaves(params, context))

    def run(self, updates: PyTree, state: PyTree, params: PyTree, context: Context) -> tuple[PyTree, PyTree]:
        step = Step(updates, params, context, takes_rows=self.takes_rows)
        state = self.advance(step, state)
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
