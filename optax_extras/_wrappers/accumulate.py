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
        curved = state.hessian_diag_sum is not None
        curvature = step.curvature() if curved else None
        others = {name: value for name, value in extra.items() if name != "hessian_diag"}
        if not curved and extra.get("hessian_diag") is not None:
            others["hessian_diag"] = _UnkeptCurvature()
        dtypes = inner.output_dtypes(step, state.inner_state)

        def add(sums: PyTree, terms: list[jax.Array]) -> PyTree:
            pairs = zip(step.take(sums), terms, strict=True)
            return step.put(
                sums, [step.commit(total + cast(term, total.dtype), total) for total, term in pairs]
            )

        added = state._replace(
            mini_step=step.commit(state.mini_step + 1, state.mini_step),
            estimates=step.commit(state.estimates + int(curvature is not None), state.estimates),
            grad_sum=add(state.grad_sum, step.updates),
            hessian_diag_sum=add(state.hessian_diag_sum, curvature) if curvature else state.hessian_diag_sum,
        )

        weights = inner.float32_params(step, params, state.inner_state)
        # A loss scale further in must hear of a skip, to back off. The sums so far are then dropped.
        gate = step.gate if holds(state.inner_state, DynamicLossScaleState) else None
        zeros: list[Callable[[], jax.Array]] = [
            functools.partial(jnp.zeros_like, total, dtype)
            for total, dtype in zip(step.take(added.grad_sum), dtypes, strict=True)
        ]

        def wait(sums: AccumulateState) -> tuple[list[jax.Array], AccumulateState]:
            return [make() for make in zeros], sums

        def emit(sums: AccumulateState, fresh: bool = False) -> tuple[list[jax.Array], AccumulateState]:
            arguments = {**others, "hessian_diag": None} if curved else others
            if fresh:
                mean = [
                    total / sums.estimates.astype(total.dtype) for total in step.take(sums.hessian_diag_sum)
                ]
                arguments["hessian_diag"] = step.put(sums.hessian_diag_sum, mean)
            whole = copy.copy(step)  # This branch's tracers must not outlive it in `step`.
            whole.replace([jnp.asarray(total) / steps for total in step.take(sums.grad_sum)])
            gradients = whole.result(inner.float32_dtypes(step))
            with _explaining_unkept_curvature():
                changes, inner_state = inner.run(
                    wrapped, gradients, sums.inner_state, weights, arguments, gate
                )
            whole.adopt(changes)
            if manual_axes():  # Where `tx` averages over devices, its updates no longer vary as the sums do.
                zeros[:] = map(zeros_maker, whole.updates, dtypes)
            cleared = jax.tree.map(jnp.zeros_like, sums._replace(inner_state=None))
            return list(map(cast, whole.updates, dtypes)), cleared._replace(inner_state=inner_state)

        branches: list[Callable[..., Any]] = [emit, wait]
        if curved:
            branches.append(functools.partial(emit, fresh=True))
        due = added.mini_step >= steps
        if step.gate is not None:
            due = jnp.where(step.gate.is_open, due, gate is not None)
        branch = jnp.where(due, jnp.where(added.estimates > 0, 2, 0), 1)
        if isinstance(branch, jax.core.Tracer):
            changes, new_state = lax.switch(branch, branches, added)
        else:  # An eager `switch` would compile all its branches on every call.
            changes, new_state = branches[int(branch)](added)
        if step.gate is not None:
            jax.tree.map(step.gate.settle, new_state, state)
        step.replace(changes)
        return step.result(dtypes), new_state

    return Transformation(init, update)
