"""The public form of a rule, and the stage that runs one."""

import copy
import functools
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_extras._base.types import Frozen, PyTree
from optax_extras._engine.leaves import Leaves
from optax_extras._engine.rule import in_precision_of
from optax_extras._engine.stage import Stage
from optax_extras._engine.states import Moment, state_type
from optax_extras._engine.step import Step
from optax_extras._engine.storage import slot_of
from optax_extras._engine.whole_layers import Arrays, Stack, on_whole_layers
from optax_extras._numerics.dtypes import cast, real_dtype
from optax_extras._sharding.dealing import cutting_axes
from optax_extras._sharding.placement import split_like
from optax_extras._sharding.splits import WHOLE
from optax_extras._tree.options import Option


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


@state_type(moments=Moment(of_any_sign=True))
class RuleState(NamedTuple):
    """Steps taken, and for each moment's name a tree like the parameters."""

    count: jax.Array  # type: ignore[assignment]
    moments: dict[str, PyTree]


def _on_layer(shared: tuple[Rule, dict[str, jax.Array], jax.Array], _: None, layer: Arrays) -> Arrays:
    g, rule, (traced, t) = layer.like_leaf[0], copy.copy(shared[0]), shared[1:]
    vars(rule).update(in_precision_of(g, traced))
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
    stacked: Option[int]
    shard_axes: Option[Any]

    def first_state(self, leaves: Leaves) -> RuleState:
        leaves.layer_axes(self.stacked)
        return RuleState(leaves.counter(), {name: leaves.zeros() for name in self.rule.moments})

    def advance(self, step: Step, state: RuleState) -> RuleState:
        if set(state.moments) != set(self.rule.moments):
            raise ValueError(f"the state has the moments {tuple(state.moments)}, not {self.rule.moments}.")
        olds = {name: step.take(state.moments[name]) for name in self.rule.moments}
        traced = {name: value for name, value in vars(self.rule).items() if isinstance(value, jax.Array)}
        constants = copy.copy(self.rule) if traced else self.rule
        vars(constants).update(dict.fromkeys(traced))  # `jit`'s cache would keep a tracer alive.
        shared = constants, traced, optax.safe_increment(jnp.asarray(state.count))
        options, results, cut = (step.layer_axes(self.stacked), step.option(self.shard_axes)), {}, {}
        for index, (g, layer_axes, layout) in enumerate(zip(step.updates, *options, strict=True)):
            moments = [cast(slot_of(leaves[index]).load(), g.dtype) for leaves in olds.values()]
            arrays = Arrays((split_like(g, moments[0]) if moments else g, *moments))
            shard = WHOLE if self.rule.elementwise else step.shard(index, layout, "this rule")
            if cutting_axes(shard.after(layer_axes)) and np.size(g):
                cut[index] = Stack(arrays, layer_axes, shard)
                continue
            maths = functools.partial(_on_layer, shared, None)
            results[index] = functools.reduce(lambda f, _: jax.vmap(f), range(layer_axes), maths)(arrays)
        results |= on_whole_layers(_on_layer, shared, cut, step)
        directions, *news = (
            [results[i].like_leaf[n] for i in range(len(step))] for n in range(1 + len(olds))
        )
        step.replace(directions)
        kept = {name: step.stored(state.moments[name], new) for name, new in zip(olds, news, strict=True)}
        return RuleState(step.counted(state.count), kept)
