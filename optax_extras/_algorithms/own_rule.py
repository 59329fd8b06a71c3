"""The public form of a rule, and the stage that runs one."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_extras._algorithms.rule_calls import RuleCall, Statistics, View, declared
from optax_extras._base.types import Axes, Frozen, PyTree
from optax_extras._engine import Leaves, Stage, Step, layer_state
from optax_extras._engine.elementwise import MomentRule, advance_leaves, leaf_direction
from optax_extras._engine.slots import slot_of
from optax_extras._engine.whole_layers import LayerPlan, step_layers
from optax_extras._matrices.doubts import require_sure
from optax_extras._sharding.placement import split_like
from optax_extras._sharding.splits import ShardSpec
from optax_extras._state import Moment, Role, state_type
from optax_extras._tree.options import Option, StackedOption
from optax_extras._tree.stacks import lengths, other_axes
from optax_extras._xla import fusion


class Rule(Frozen):
    """The maths of your own algorithm. `register` makes an optimizer of a subclass.

    A subclass is an immutable dataclass, and its annotated fields are its hyperparameters. A `float` may be
    given as a schedule, or be traced. An `int`, a `bool`, a `str` or a `tuple` is a constant.

    A subclass may define `init_statistics(self, shape)`, which gives a dict with the first values of further
    arrays for one layer. They may have any shape, and are never quantized. They are float32, or float64
    beside float64 weights, unless they start as complex numbers or integers.

    Attributes:
        moments: The names of the arrays that it keeps. Each has its parameter's shape, and starts at 0.
        elementwise: Set this if each element's step depends on nothing but that element. A step inside
            `shard_map` then needs neither `shard_axes` nor communication.
        takes_weights: If true, `step` also gets the layer's weights as the keyword `w`.
        takes_matrices: If true, `step` sees one matrix, outputs × inputs. Leaves are read as `muon`
            reads them, and those that hold no matrix take AdamW's step.
    """

    # The other attributes have no default here, which a hyperparameter of that name would inherit.
    moments: ClassVar[Sequence[str]] = ()
    elementwise: ClassVar[bool] = False

    def step(self, t: jax.Array, g: jax.Array, /, *moments: Any) -> tuple[jax.Array, ...]:
        """The direction `u` of `w ← w - η(u + λw)`, and then the next value of each moment and statistic.

        Args:
            t: The number of this step, from 1, as a float.
            g: The gradient of one whole layer, in at least float32.
            *moments: Its moments, in the order of their names and in the dtype of `g`; then its statistics.
        """
        raise NotImplementedError


@state_type(Role.MOMENTS, "rule", moments={"moments": Moment(by_name=True)}, optional=("moments",))
class RuleState(NamedTuple):
    """The step count, and a tree like the parameters under the name of each moment."""

    count: jax.Array  # type: ignore[assignment]
    moments: dict[str, PyTree]


@state_type(
    Role.MOMENTS,
    "rule",
    moments={"moments": Moment(by_name=True)},
    optional=("moments",),
    filed=("statistics",),
)
class RuleStatisticsState(NamedTuple):
    """The state of a rule with `init_statistics`, which also holds its statistics by path and name."""

    count: jax.Array  # type: ignore[assignment]
    moments: dict[str, PyTree]
    statistics: Any


def rule_plans(rule: Rule, plans: Sequence[LayerPlan], shapes: Sequence[Sequence[int]]) -> list[LayerPlan]:
    """Adds the names and the shapes of the rule's statistics, for whole leaves of these shapes."""
    if not declared(rule, "init_statistics"):
        return list(plans)

    @functools.cache
    def kept(view: View) -> tuple[View, dict[str, Any]]:
        return view.for_rule(rule), jax.eval_shape(functools.partial(view.first_values, rule))

    def completed(plan: LayerPlan, shape: Sequence[int]) -> LayerPlan:
        (view, values), layers = kept(plan.option), lengths(shape, plan.stacked)
        return plan._replace(option=view, shapes={key: (*layers, *v.shape) for key, v in values.items()})

    return list(map(completed, plans, shapes))


def first_rule_state(rule: Rule, leaves: Leaves, plans: Callable[[], Sequence[LayerPlan]]) -> Any:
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
    return RuleStatisticsState(*state, layer_state.filed(leaves, table))


def _moments_in(state: Any, rule: Rule) -> list[PyTree]:
    if set(state.moments) != set(rule.moments):
        raise ValueError(f"the state has the moments {tuple(state.moments)}, not {rule.moments}.")
    return [state.moments[name] for name in rule.moments]


def advance_rule(rule: Rule, step: Step, plans: Sequence[LayerPlan], state: Any) -> Any:
    t = optax.safe_increment(jnp.asarray(state.count))
    moments = [(tree, Moment()) for tree in _moments_in(state, rule)]
    tables = [state.statistics] if declared(rule, "init_statistics") else []
    reads = [step.params] if declared(rule, "takes_weights") else []
    trees, tables = step_layers(step, RuleCall.of(rule), plans, t, moments, tables, reads=reads)
    kind = RuleStatisticsState if tables else RuleState
    return kind(step.counted(state.count), dict(zip(rule.moments, trees, strict=True)), *tables)


class OwnRule(Stage):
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
            return LayerPlan(stacked, shard, is_cut and 0 not in shape, option=View(lengths(shape, within)))

        options = leaves.stacked_axes(self.stacked), leaves.option(self.shard_axes)
        return rule_plans(self.rule, list(map(plan, range(len(leaves)), *options)), shapes)

    def first_state(self, leaves: Leaves) -> Any:
        leaves.stacked_axes(self.stacked)
        require_sure(leaves, self.stacked.source, "stack")
        return first_rule_state(self.rule, leaves, lambda: self._plans(leaves))

    def advance(self, step: Step, state: Any) -> Any:
        return advance_rule(self.rule, step, self._plans(step), state)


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
        return self.call.call(self.t, arrays, Statistics())

    def advance(self, old: Any, g: jax.Array, started: jax.Array) -> list[jax.Array]:
        return self._results(old, g)[1:]

    def direction(self, old: Any, g: jax.Array, factors: Sequence[jax.Array]) -> jax.Array:
        """Unlike our rules, it reads the moments as they were before this step."""
        return self._results(old, g)[0]


class ElementwiseRule(Stage):
    rule: Rule
    stacked: StackedOption
    shard_axes: Option[Any]

    def first_state(self, leaves: Leaves) -> RuleState:
        leaves.stacked_axes(self.stacked), leaves.option(self.shard_axes)
        return first_rule_state(self.rule, leaves, list)

    def advance(self, step: Step, state: RuleState) -> RuleState:
        call, t = RuleCall.of(self.rule), optax.safe_increment(jnp.asarray(state.count))
        weights = zip(step.params) if declared(self.rule, "takes_weights") else [()] * len(step)
        rules, trees = [_OneStep(call, t, w) for w in weights], _moments_in(state, self.rule)
        olds = [list(map(slot_of, step.take(tree))) for tree in trees]
        _, trees = advance_leaves(step, rules, trees, step.updates, None, step.context.gate)
        step.map(lambda i, g: leaf_direction(rules[i], [fusion.decoded_anew(old[i]) for old in olds], g, ()))
        return RuleState(step.counted(state.count), dict(zip(self.rule.moments, trees, strict=True)))
