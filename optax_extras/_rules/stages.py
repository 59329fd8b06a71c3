"""The stages that run a user's rule: on elements, on whole layers, or on matrices."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_extras._base.types import Axes, PyTree
from optax_extras._engine import Leaves, Stage, Step, layer_state
from optax_extras._engine.elementwise import MomentRule, advance_leaves, leaf_direction
from optax_extras._engine.slots import slot_of
from optax_extras._engine.spreading import Arrays, left_to_the_compiler
from optax_extras._engine.whole_layers import LayerPlan, step_layers
from optax_extras._matrices.doubts import require_sure
from optax_extras._matrices.reading import Found
from optax_extras._matrices.stage import MatricesOrAdam, States
from optax_extras._rules.calls import LayerView, RuleCall, Statistics, declared
from optax_extras._rules.rule import Rule, RuleState, RuleStatisticsState
from optax_extras._sharding.placement import split_like
from optax_extras._sharding.splits import ShardSpec
from optax_extras._state import Moment
from optax_extras._tree.matrices import EqualParts
from optax_extras._tree.options import Option, StackedOption
from optax_extras._tree.stacks import lengths, other_axes
from optax_extras._xla import fusion
from optax_extras._xla.tracing import traced_apart


def _with_statistics(
    rule: Rule, plans: Sequence[LayerPlan], shapes: Sequence[Sequence[int]]
) -> list[LayerPlan]:
    """Adds the names and the shapes of the rule's statistics, for whole leaves of these shapes."""
    if not declared(rule, "init_statistics"):
        return list(plans)

    @functools.cache
    def kept(view: LayerView) -> tuple[LayerView, dict[str, Any]]:
        return view.for_rule(rule), jax.eval_shape(functools.partial(view.first_values, rule))

    def completed(plan: LayerPlan, shape: Sequence[int]) -> LayerPlan:
        (view, values), layers = kept(plan.option), lengths(shape, plan.stacked)
        return plan._replace(option=view, shapes={key: (*layers, *v.shape) for key, v in values.items()})

    return list(map(completed, plans, shapes))


def _first_state(rule: Rule, leaves: Leaves, plans: Callable[[], Sequence[LayerPlan]]) -> Any:
    state = RuleState(leaves.counter(), {name: leaves.zeros() for name in rule.moments})
    if not declared(rule, "init_statistics"):
        return state
    table = {
        name: jax.tree.map(
            functools.partial(layer_state.for_each_layer, entry, plan.shard, plan.stacked),
            plan.option.first_values(rule),
        )
        for name, entry, plan in zip(leaves.names, leaves.entries, plans(), strict=True)
        if plan.shapes
    }
    return RuleStatisticsState(*state, layer_state.as_field(leaves, table))


def _moments_in(state: Any, rule: Rule) -> list[PyTree]:
    if set(state.moments) != set(rule.moments):
        raise ValueError(f"the state has the moments {tuple(state.moments)}, not {rule.moments}.")
    return [state.moments[name] for name in rule.moments]


def _advance_layers(rule: Rule, step: Step, plans: Sequence[LayerPlan], state: Any) -> Any:
    t = optax.safe_increment(jnp.asarray(state.count))
    moments = [(tree, Moment()) for tree in _moments_in(state, rule)]
    tables = [state.statistics] if declared(rule, "init_statistics") else []
    reads = [step.params] if declared(rule, "takes_weights") else []
    trees, tables = step_layers(step, RuleCall.of(rule), plans, t, moments, tables, reads=reads)
    kind = RuleStatisticsState if tables else RuleState
    return kind(step.counted(state.count), dict(zip(rule.moments, trees, strict=True)), *tables)


class OnLayers(Stage):
    rule: Rule
    stacked: StackedOption
    shard_axes: Option[Any]

    def _plans(self, leaves: Leaves) -> list[LayerPlan]:
        has_statistics, shapes = bool(declared(self.rule, "init_statistics")), []

        def plan(index: int, stacked: Axes, shard_spec: ShardSpec) -> LayerPlan:
            shard = leaves.shard(index, shard_spec, "this rule")
            shapes.append(shape := shard.whole_shape(np.shape(leaves.entries[index].value)))
            within = other_axes(stacked, len(shape))
            # Each device holds the statistics of all layers, and a batch finds those of its own.
            is_cut = any(map(shard.axes_of, range(len(shape)) if has_statistics else within))
            return LayerPlan(
                stacked, shard, is_cut and 0 not in shape, option=LayerView(lengths(shape, within))
            )

        options = leaves.stacked_axes(self.stacked), leaves.option(self.shard_axes)
        return _with_statistics(self.rule, list(map(plan, range(len(leaves)), *options)), shapes)

    def first_state(self, leaves: Leaves) -> Any:
        leaves.stacked_axes(self.stacked)
        require_sure(leaves, self.stacked.source, "stack")
        return _first_state(self.rule, leaves, lambda: self._plans(leaves))

    def advance(self, step: Step, state: Any) -> Any:
        return _advance_layers(self.rule, step, self._plans(step), state)


class _OneStep(MomentRule):
    """A user's elementwise rule at the step `t`, beside one leaf's `weights` if it takes them."""

    call: RuleCall
    t: jax.Array
    weights: tuple[jax.Array, ...]

    caps_input = False

    def moments(self) -> dict[str, Moment]:
        return dict.fromkeys(self.call.constants.rule.moments, Moment(by_name=True))

    def _results(self, old: Any, g: jax.Array) -> list[jax.Array]:
        arrays = g, *vars(old).values(), *(split_like(w, g) for w in self.weights)
        if not self.weights:  # On an Explicit mesh, such a rule may say how its results split.
            return self.call.call(self.t, arrays, Statistics())
        bound, traced = traced_apart(RuleCall.call, (self.call, self.t))

        def work(traced: Any, leaves: list[Arrays]) -> list[Arrays]:
            return [Arrays(tuple(bound(traced, leaves[0].like_leaf, Statistics())))]

        return list(left_to_the_compiler(work, traced, [Arrays(arrays)])[0].like_leaf)

    def advance(self, old: Any, g: jax.Array, started: jax.Array) -> list[jax.Array]:
        return self._results(old, g)[1:]

    def direction(self, old: Any, g: jax.Array, factors: Sequence[jax.Array]) -> jax.Array:
        """Unlike our rules, it reads the moments as they were before this step."""
        return self._results(old, g)[0]


class OnElements(Stage):
    rule: Rule
    stacked: StackedOption
    shard_axes: Option[Any]

    def first_state(self, leaves: Leaves) -> RuleState:
        leaves.stacked_axes(self.stacked), leaves.option(self.shard_axes)
        return _first_state(self.rule, leaves, list)

    def advance(self, step: Step, state: RuleState) -> RuleState:
        call, t = RuleCall.of(self.rule), optax.safe_increment(jnp.asarray(state.count))
        weights = zip(step.params) if declared(self.rule, "takes_weights") else [()] * len(step)
        rules, trees = [_OneStep(call, t, w) for w in weights], _moments_in(state, self.rule)
        olds = [list(map(slot_of, step.take(tree))) for tree in trees]
        _, trees = advance_leaves(step, rules, trees, step.updates, None, step.context.gate)
        step.map(lambda i, g: leaf_direction(rules[i], [fusion.decoded_anew(old[i]) for old in olds], g, ()))
        return RuleState(step.counted(state.count), dict(zip(self.rule.moments, trees, strict=True)))


class OnMatrices(MatricesOrAdam):
    rule: Rule

    def _plans(self, found: Sequence[Found]) -> list[LayerPlan]:
        def plan(matrices: Any, shard: Any, shard_spec: Any) -> LayerPlan:
            outs, ins, groups = matrices.output_axes, matrices.input_axes, matrices.groups
            shape = matrices.size(outs), matrices.size(ins)
            view = LayerView(shape, () if groups == (EqualParts(1, shape[0]),) else groups)
            return LayerPlan(matrices.stacked, shard, True, None, view, shard_spec, (*outs, *ins))

        return _with_statistics(
            self.rule, [plan(*each) for each in found], [each.matrices.shape for each in found]
        )

    def first_for_matrices(self, leaves: Leaves, found: Sequence[Found]) -> States:
        return (_first_state(self.rule, leaves, lambda: self._plans(found)),)

    def advance_matrices(self, step: Step, found: Sequence[Found], state: Sequence[Any]) -> States:
        return (_advance_layers(self.rule, step, self._plans(found), state[0]),)
