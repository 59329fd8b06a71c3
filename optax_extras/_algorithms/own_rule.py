"""The public form of a rule, and the stage that runs one."""

import copy
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_extras._base.types import Axes, Frozen, PyTree
from optax_extras._engine import Leaves, Stage, Step
from optax_extras._engine.batches import LayerRule
from optax_extras._engine.elementwise import in_precision_of
from optax_extras._engine.spreading import Arrays
from optax_extras._engine.whole_layers import LayerPlan, step_layers
from optax_extras._numerics.dtypes import cast, real_dtype
from optax_extras._sharding.splits import WHOLE, ShardSpec
from optax_extras._state import Moment, Role, state_type
from optax_extras._tree.options import Option, StackedOption
from optax_extras._tree.stacks import other_axes


class Rule(Frozen):
    """The maths of your own algorithm. `register` makes an optimizer of a subclass.

    A subclass is an immutable dataclass, and its annotated fields are its hyperparameters. A `float`
    may be traced, as by `optax.inject_hyperparams`. An `int`, a `bool` or a `str` is a constant.

    Attributes:
        moments: The names of the arrays that it keeps. Each has its parameter's shape, and starts at 0.
        elementwise: Set it if each element's step depends on nothing but that element. A step inside
            `shard_map` then needs neither `shard_axes` nor communication.
    """

    moments: ClassVar[Sequence[str]] = ()
    elementwise: ClassVar[bool] = False

    def step(self, t: jax.Array, g: jax.Array, /, *moments: Any) -> tuple[jax.Array, ...]:
        """The direction `u` of `w ← w - η(u + λw)`, and then the next value of each moment.

        Args:
            t: The number of this step, from 1, as a float.
            g: The gradient of one whole layer, in at least float32.
            *moments: Its moments, in the order of their names and in the dtype of `g`.
        """
        raise NotImplementedError


@state_type(Role.MOMENTS, "rule", moments={"moments": Moment(by_name=True)}, optional=("moments",))
class RuleState(NamedTuple):
    """Steps taken, and for each moment's name a tree like the parameters."""

    count: jax.Array  # type: ignore[assignment]
    moments: dict[str, PyTree]


class _Checked(LayerRule):
    """A user's rule, apart from those of its hyperparameters that are arrays."""

    constants: Rule
    arrays: dict[str, jax.Array]

    def on_layer(self, t: jax.Array, option: None, layer: Arrays) -> Arrays:
        g, rule = layer.like_leaf[0], copy.copy(self.constants)
        vars(rule).update(in_precision_of(g, self.arrays))
        with jax.numpy_dtype_promotion("standard"):
            results = rule.step(t.astype(real_dtype(g.dtype)), *layer.like_leaf)
        results = results if isinstance(results, tuple | list) else (results,)
        found = [getattr(result, "shape", type(result).__name__) for result in results]
        if found != [g.shape] * len(layer.like_leaf):
            raise ValueError(
                f"`{type(rule).__name__}.step` must give the direction and then the moments"
                f" {tuple(rule.moments)}, each an array of the gradient's shape {g.shape}. It gave {found}."
            )
        if not jnp.iscomplexobj(g) and any(map(jnp.iscomplexobj, results)):
            raise TypeError(f"`{type(rule).__name__}.step` gave a complex array for a real gradient.")
        return Arrays(tuple(cast(result, g.dtype) for result in results))


class OwnRule(Stage):
    rule: Rule
    stacked: StackedOption
    shard_axes: Option[Any]

    def first_state(self, leaves: Leaves) -> RuleState:
        leaves.stacked_axes(self.stacked)
        return RuleState(leaves.counter(), {name: leaves.zeros() for name in self.rule.moments})

    def _plan(self, step: Step, index: int, stacked: Axes, shard_spec: ShardSpec) -> LayerPlan:
        shard = WHOLE if self.rule.elementwise else step.shard(index, shard_spec, "this rule")
        g = step.updates[index]
        is_cut = any(map(shard.axes_of, other_axes(stacked, g.ndim)))
        return LayerPlan(stacked, shard, batched=is_cut and g.size > 0)

    def advance(self, step: Step, state: RuleState) -> RuleState:
        if set(state.moments) != set(self.rule.moments):
            raise ValueError(f"the state has the moments {tuple(state.moments)}, not {self.rule.moments}.")
        traced = {name: value for name, value in vars(self.rule).items() if isinstance(value, jax.Array)}
        constants = copy.copy(self.rule) if traced else self.rule
        vars(constants).update(dict.fromkeys(traced))  # `jit`'s cache would keep a tracer alive.
        options = enumerate(zip(step.stacked_axes(self.stacked), step.option(self.shard_axes), strict=True))
        plans = [self._plan(step, index, *leaf) for index, leaf in options]
        t = optax.safe_increment(jnp.asarray(state.count))
        moments = [(state.moments[name], Moment()) for name in self.rule.moments]
        trees, _ = step_layers(step, _Checked(constants, traced), plans, t, moments)
        return RuleState(step.counted(state.count), dict(zip(self.rule.moments, trees, strict=True)))
