"""Gradient and curvature accumulation."""

import contextlib
import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from optax_extras._core import checks
from optax_extras._core.dtypes import cast, real_dtype
from optax_extras._core.leaves import Leaves, Step
from optax_extras._core.shards import manual_axes, zeros_maker
from optax_extras._core.stage import Transformation, public, recipe_of
from optax_extras._core.states import holds
from optax_extras._core.types import PyTree
from optax_extras._transforms.hutchinson import HutchinsonState
from optax_extras._wrappers import inner
from optax_extras._wrappers.loss_scale import DynamicLossScaleState


class AccumulateState(NamedTuple):
    """Calls and estimates since the last inner step, their sums, and the inner state."""

    mini_step: jax.Array
    estimates: jax.Array
    grad_sum: PyTree
    hessian_diag_sum: PyTree  # `None` where the inner transformation takes no curvature.
    inner_state: PyTree


# The updates of one call, and the state after it.
_Outcome = tuple[list[jax.Array], AccumulateState]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _UnkeptCurvature:
    """Handed on for a `hessian_diag` that has no buffer, so that a stage which reads it fails."""


@contextlib.contextmanager
def _explaining_unkept_curvature() -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        if _UnkeptCurvature.__name__ not in str(error):
            raise
        raise TypeError(
            "a stage of `tx` reads `hessian_diag`, which `init` could not see, so it was not averaged."
            " Give `tx` an `update` that names the argument `hessian_diag`."
        ) from error


def _declares_curvature(tx: Any) -> bool:
    """Whether a transformation of the user's own, under our wrappers, has a `hessian_diag` argument."""
    recipe = recipe_of(tx)
    if recipe is not None:
        return "tx" in recipe.arguments and _declares_curvature(recipe.arguments["tx"])
    return "hessian_diag" in inspect.signature(tx.update).parameters


def _add_to_sums(step: Step, state: AccumulateState) -> AccumulateState:
    curvature = None if state.hessian_diag_sum is None else step.curvature()

    def add(sums: PyTree, terms: list[jax.Array]) -> PyTree:
        pairs = zip(step.take(sums), terms, strict=True)
        return step.put(sums, [step.commit(total + cast(term, total.dtype), total) for total, term in pairs])

    return state._replace(
        mini_step=step.commit(state.mini_step + 1, state.mini_step),
        estimates=step.commit(state.estimates + int(curvature is not None), state.estimates),
        grad_sum=add(state.grad_sum, step.updates),
        hessian_diag_sum=add(state.hessian_diag_sum, curvature) if curvature else state.hessian_diag_sum,
    )


class _Outcomes:
    """What one call can do with the sums: wait for more, or step `tx` on their means."""

    def __init__(
        self, tx: Transformation, steps: int, step: Step, params: PyTree, sums: AccumulateState
    ) -> None:
        self._tx, self._steps, self._step = tx, steps, step
        self._params = inner.float32_params(tx, step, params, sums.inner_state)
        # A loss scale further in must hear of a skip, to back off. The sums so far are then dropped.
        self._gate = step.gate if holds(sums.inner_state, DynamicLossScaleState) else None
        self.dtypes = inner.output_dtypes(step, sums.inner_state)
        self._zeros: list[Callable[[], jax.Array]] = [
            functools.partial(jnp.zeros_like, total, dtype)
            for total, dtype in zip(step.take(sums.grad_sum), self.dtypes, strict=True)
        ]

    def choose(self, sums: AccumulateState) -> _Outcome:
        # `_emit` comes first, because tracing it tells `_wait` where its zeros must live.
        branches: list[Callable[[AccumulateState], _Outcome]] = [self._emit, self._wait]
        if sums.hessian_diag_sum is not None:
            branches.append(functools.partial(self._emit, estimated=True))
        due = sums.mini_step >= self._steps
        if self._step.gate is not None:
            due = jnp.where(self._step.gate.is_open, due, self._gate is not None)
        branch = jnp.where(due, jnp.where(sums.estimates > 0, 2, 0), 1)
        if not isinstance(branch, jax.core.Tracer):  # An eager `switch` would compile on every call.
            return branches[int(branch)](sums)
        outcome: _Outcome = lax.switch(branch, branches, sums)
        return outcome

    def _wait(self, sums: AccumulateState) -> _Outcome:
        return [make() for make in self._zeros], sums

    def _emit(self, sums: AccumulateState, estimated: bool = False) -> _Outcome:
        step = copy.copy(self._step)  # This branch's tracers must not outlive it.
        step.replace([jnp.asarray(total) / self._steps for total in step.take(sums.grad_sum)])
        gradients, extra = step.result(inner.float32_dtypes(step)), self._extra(sums, estimated)
        with _explaining_unkept_curvature():
            changes, state = inner.run(self._tx, gradients, sums.inner_state, self._params, extra, self._gate)
        step.adopt(changes)
        if manual_axes():  # Where `tx` averages over devices, its updates no longer vary as the sums do.
            self._zeros = list(map(zeros_maker, step.updates, self.dtypes))
        cleared = jax.tree.map(jnp.zeros_like, sums._replace(inner_state=None))
        return list(map(cast, step.updates, self.dtypes)), cleared._replace(inner_state=state)

    def _extra(self, sums: AccumulateState, estimated: bool) -> dict[str, Any]:
        """This call's extra arguments, with the mean curvature in place of its own."""
        step, extra = self._step, dict(self._step.extra)
        supplied = extra.pop("hessian_diag", None)
        if estimated:
            means = [total / sums.estimates.astype(total.dtype) for total in step.take(sums.hessian_diag_sum)]
            extra["hessian_diag"] = step.put(sums.hessian_diag_sum, means)
        elif sums.hessian_diag_sum is not None:
            extra["hessian_diag"] = None
        elif supplied is not None:
            extra["hessian_diag"] = _UnkeptCurvature()
        return extra


@public
def accumulate(tx: optax.GradientTransformation, steps: int) -> Transformation:
    """Takes one step of `tx` for every `steps` calls, on the mean gradient, summed in float32.

    The other calls give zero updates. `tx` gets the mean of the `hessian_diag` estimates that
    were supplied, or `None` if all were `None`, and the last call's other extra arguments.

    Args:
        tx: Any gradient transformation. Curvature is kept only if it holds
            `hutchinson_precondition`, or its `update` names the argument `hessian_diag`.
        steps: The number of micro-batches in a step.

    Examples:
        >>> tx = ox.accumulate(optax.sgd(1.0), 2)
        >>> first, state = tx.update(1.0, tx.init(0.0))
        >>> second, state = tx.update(3.0, state)
        >>> float(first), float(second)
        (0.0, -2.0)
    """
    wrapped = inner.checked(tx)
    steps = checks.positive_integer("steps", steps)

    def init(params: PyTree) -> AccumulateState:
        leaves, inner_state = Leaves(params), inner.init_in_float32(wrapped, params)
        curved = holds(inner_state, HutchinsonState) or _declares_curvature(tx)
        curvature = leaves.zeros(real_dtype) if curved else None
        return AccumulateState(leaves.counter(), leaves.counter(), leaves.zeros(), curvature, inner_state)

    def update(
        updates: PyTree, state: AccumulateState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, AccumulateState]:
        step = Step(updates, params, extra)
        added = _add_to_sums(step, state)
        outcomes = _Outcomes(wrapped, steps, step, params, added)
        changes, new_state = outcomes.choose(added)
        if step.gate is not None:
            jax.tree.map(step.gate.settle, new_state, state)
        step.replace(changes)
        return step.result(outcomes.dtypes), new_state

    return Transformation(init, update)
