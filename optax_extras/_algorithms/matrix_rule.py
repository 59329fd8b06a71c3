"""The stage for a user's rule that takes matrices. Each travels to one device with its moments, and back."""

from collections.abc import Sequence
from typing import Any

from optax_extras._algorithms.own_rule import Rule, advance_rule, first_rule_state, rule_plans
from optax_extras._algorithms.rule_calls import View
from optax_extras._engine import Leaves, Step
from optax_extras._engine.whole_layers import LayerPlan
from optax_extras._matrices.reading import Found
from optax_extras._matrices.stage import MatricesOrAdam, States
from optax_extras._tree.matrices import Run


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
        return (advance_rule(self.rule, step, self._plans(found), state[0]),)
