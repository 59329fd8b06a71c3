"""The stage for a user's rule that takes matrices.

In general each matrix travels to one device with its moments, and back. But most such rules only
orthogonalise once, between steps that work on each element. Then those steps run where the shards lie, and
only the matrix travels, exactly as Muon's does: at a quarter of the bytes, or less.
"""

import collections
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from optax_extras._algorithms.orthogonalize import Orthogonalize
from optax_extras._algorithms.own_rule import Rule, advance_rule, first_rule_state, rule_plans
from optax_extras._algorithms.rule_calls import RuleCall, Statistics, View, declared, first_statistics
from optax_extras._engine import Leaves, Step
from optax_extras._engine.spreading import Arrays, Stack
from optax_extras._engine.whole_layers import LayerPlan, results_of
from optax_extras._matrices.reading import Found
from optax_extras._matrices.stage import MatricesOrAdam, States
from optax_extras._sharding.placement import manual_axes
from optax_extras._tree.matrices import Run
from optax_extras._xla.fusion import written_out
from optax_extras._xla.interception import is_light, standing_in
from optax_extras._xla.tracing import kernel


class _Asking(RuleCall):
    """Gives what the rule wants orthogonalised, in the place of its direction."""

    def call(self, t: jax.Array, arrays: Sequence[jax.Array], statistics: Statistics) -> list[jax.Array]:
        asked: list[jax.Array] = []
        with standing_in(lambda _, x: asked.append(x) or x):  # type: ignore[func-returns-value]
            _, *others = super().call(t, arrays, statistics)
        return [*asked, *others]


class _Answered(RuleCall):
    """The last array is the orthogonalised matrix."""

    def call(self, t: jax.Array, arrays: Sequence[jax.Array], statistics: Statistics) -> list[jax.Array]:
        with standing_in(lambda *_: arrays[-1]):
            return super().call(t, arrays[:-1], statistics)


@kernel
def _in_place(call: RuleCall, t: jax.Array, stack: Stack) -> Arrays:
    return call.in_place(t, stack)


def _only_iteration(rule: Rule, t: jax.Array, view: View, dtype: np.dtype) -> tuple[Any, ...] | None:
    """The settings of the rule's one call of `orthogonalize`, if all else that it does is light."""
    calls: list[tuple[Any, ...] | None] = []

    def probe(arrays: list[jax.Array], statistics: Statistics) -> Any:
        def note(iteration: Orthogonalize, x: jax.Array) -> jax.Array:
            fits = (x.shape, x.dtype) == (arrays[0].shape, dtype) and isinstance(iteration.eps, float)
            calls.append(tuple(vars(iteration).values()) if fits else None)
            return x

        with standing_in(note):
            return call.call(t, arrays, statistics)

    call, count = RuleCall.of(rule), 1 + len(rule.moments) + bool(declared(rule, "takes_weights"))
    for done, shape in enumerate(view.shapes, 1):
        statistics = jax.eval_shape(functools.partial(first_statistics, rule, shape))
        arrays = [jax.ShapeDtypeStruct(shape, dtype)] * count
        if not is_light(probe, arrays, statistics) or len(calls) != done:
            return None
    return calls[0] if len(set(calls)) == 1 else None


class MatrixRule(MatricesOrAdam):
    rule: Rule

    def _plans(self, found: Sequence[Found]) -> list[LayerPlan]:
        def plan(matrices: Any, shard: Any, shard_spec: Any) -> LayerPlan:
            outs, ins, runs = matrices.output_axes, matrices.input_axes, matrices.runs
            shape = matrices.size(outs), matrices.size(ins)
            view = View(shape, () if runs == (Run(1, shape[0]),) else runs)
            return LayerPlan(matrices.stacked, shard, True, None, view, shard_spec, (*outs, *ins))

        return rule_plans(self.rule, [plan(*each) for each in found], [each.matrices.shape for each in found])

    def first_for_matrices(self, leaves: Leaves, found: Sequence[Found]) -> States:
        return (first_rule_state(self.rule, leaves, lambda: self._plans(found)),)

    def advance_matrices(self, step: Step, found: Sequence[Found], state: Sequence[Any]) -> States:
        work = functools.partial(self._results, found)
        return (advance_rule(self.rule, step, self._plans(found), state[0], work),)

    def _results(
        self,
        found: Sequence[Found],
        call: RuleCall,
        t: jax.Array,
        plans: Sequence[LayerPlan],
        arrays: Sequence[Arrays],
        wanted: Any,
    ) -> list[Arrays]:
        def where_they_lie(kind: type[RuleCall], index: int, given: Arrays) -> Arrays:
            return plans[index].unstacked(_in_place(kind.of(self.rule), t, plans[index].stack(given)))

        iteration_of = functools.cache(functools.partial(_only_iteration, self.rule, t))
        groups, results = collections.defaultdict(list), dict[int, Arrays]()
        for index, (plan, given) in enumerate(zip(plans, arrays, strict=True)):
            # Inside `shard_map` a rule would see the shape of a shard.
            settings = None if manual_axes() else iteration_of(plan.option, given.like_leaf[0].dtype)
            groups[settings].append(index)
        for settings, indices in groups.items():
            if settings is None:
                done = results_of(call, t, [plans[i] for i in indices], [arrays[i] for i in indices], wanted)
                results.update(zip(indices, done, strict=True))
                continue
            iteration = Orthogonalize(*settings)
            asked = [
                Arrays((written_out(where_they_lie(_Asking, i, arrays[i]).like_leaf[0]),)) for i in indices
            ]
            answers = results_of(iteration, None, [iteration.plan(*found[i]) for i in indices], asked, wanted)
            for i, answer in zip(indices, answers, strict=True):
                given = arrays[i]._replace(like_leaf=(*arrays[i].like_leaf, *answer.like_leaf))
                results[i] = where_they_lie(_Answered, i, given)
        return [results[index] for index in range(len(plans))]
