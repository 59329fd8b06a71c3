"""Gradient and curvature accumulation."""

import functools
import inspect
from collections.abc import Container
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_extras._base.traces import is_traced
from optax_extras._base.types import Frozen, Path, PyTree
from optax_extras._engine import hidden_scales, tricks
from optax_extras._engine.arguments import Count
from optax_extras._engine.context import Context, both
from optax_extras._engine.leaves import Leaves
from optax_extras._engine.node import Transformation, public
from optax_extras._engine.opaque import Opaque, node_of
from optax_extras._engine.stage import Wrapper, for_both_copies
from optax_extras._engine.states import TRAITS, AccumulateState, find
from optax_extras._engine.step import Step
from optax_extras._numerics.averages import reached
from optax_extras._numerics.dtypes import cast, real_dtype
from optax_extras._wrappers.gaps import across_gaps


@jax.tree_util.register_static
class _UnkeptCurvature(Frozen):
    """Handed on for a `hessian_diag` that has no buffer, so that a stage which reads it fails."""


_UNKEPT = _UnkeptCurvature()


def _added(step: Step, sums: list[Any], terms: list[jax.Array]) -> list[jax.Array]:
    return [
        step.commit(total + cast(term, total.dtype), total) for total, term in zip(sums, terms, strict=True)
    ]


def _shares(sums: list[jax.Array], count: jax.Array) -> list[jax.Array]:
    """1 / count, in the dtype of each sum."""
    shares = {dtype: 1 / cast(jnp.maximum(count, 1), real_dtype(dtype)) for dtype in {s.dtype for s in sums}}
    return [cast(shares[total.dtype], total.dtype) for total in sums]


def _means(sums: list[jax.Array], count: jax.Array) -> list[jax.Array]:
    return list(map(jnp.multiply, sums, _shares(sums, count)))


class Accumulate(Wrapper):
    """Every call runs the inner transformation behind a gate, which opens when the window is full."""

    steps: int

    def start(self, params: PyTree, context: Context) -> AccumulateState:
        leaves = Leaves(params)
        inner_state = self.start_inner(leaves, context)
        ours = find(inner_state, tuple(kind for kind, traits in TRAITS.items() if traits.curvature))
        others = [node.tx for node, _ in self.inner.walk(params, context) if isinstance(node, Opaque)]
        curved = ours or any("hessian_diag" in inspect.signature(tx.update).parameters for tx in others)
        curvature = leaves.zeros(real_dtype) if curved else None
        return AccumulateState(leaves.counter(), leaves.counter(), leaves.zeros(), curvature, inner_state)

    def run(self, updates: PyTree, state: PyTree, params: PyTree, context: Context) -> tuple[PyTree, PyTree]:
        def run(gradients: PyTree, gaps: dict[Path, jax.Array]) -> tuple[PyTree, PyTree]:
            step = Step(gradients, params, hidden_scales.heeding(context, state), takes_rows=False)
            step.moves = [gaps.get(entry.path) for entry in step.entries]
            new = self._advance(step, state, gaps)
            return self.finish(step, new), new

        return across_gaps(run, for_both_copies(updates, params), state.grad_sum, params)

    def _advance(self, step: Step, state: AccumulateState, gaps: Container[Path]) -> AccumulateState:
        outer, calls, estimates = step.context, jnp.asarray(state.mini_step) + 1, jnp.asarray(state.estimates)
        due = reached(calls, self.steps)
        ends = both(outer.gate, due)
        context = outer._replace(gate=ends, seldom=True)
        if outer.skipped is not None and hidden_scales.holds_one(state):
            ends |= outer.skipped  # That scale backs off, and the sums so far have the old one.

        def keep(new: jax.Array) -> jax.Array:
            return jnp.where(ends, jnp.zeros_like(new), new)

        diag_sum = state.hessian_diag_sum
        if diag_sum is not None:
            terms, diags = step.curvature(optional=gaps), step.take(diag_sum)
            if terms is not None:
                estimates += 1 if outer.estimated is None else outer.estimated.astype(estimates.dtype)
            sums = list(map(jnp.asarray, diags)) if terms is None else _added(step, diags, terms)
            context = context._replace(
                extra={**outer.extra, "hessian_diag": step.put(diag_sum, _means(sums, estimates))},
                estimated=estimates > 0 if terms is None or outer.estimated is not None else None,
            )
            diag_sum = step.put(diag_sum, list(map(keep, sums)))

        olds = step.take(state.grad_sum)
        sums = _added(step, olds, step.updates)
        leaves = zip(step.entries, olds, step.updates, _shares(sums, calls), strict=True)
        again = {entry.path: functools.partial(tricks.second_mean, *leaf) for entry, *leaf in leaves}
        context = context._replace(again=again)
        step.replace(_means(sums, calls))
        inner_state = self._run_inner(step, state, context) if is_traced(ends) or ends else state.inner_state
        step.move_only_if(due)
        grad_sum = step.put(state.grad_sum, list(map(keep, sums)))
        return AccumulateState(
            keep(step.commit(calls, state.mini_step)),
            keep(step.commit(estimates, state.estimates)),
            grad_sum,
            diag_sum,
            inner_state,
        )

    def _run_inner(self, step: Step, state: AccumulateState, context: Context) -> PyTree:
        if state.hessian_diag_sum is not None or context.extra.get("hessian_diag") is None:
            return self.run_inner(step, state.inner_state, context)
        unkept = context._replace(extra={**context.extra, "hessian_diag": _UNKEPT}, estimated=None)
        try:
            return self.run_inner(step, state.inner_state, unkept)
        except (AttributeError, LookupError, TypeError, ValueError):
            self.run_inner(step, state.inner_state, context)  # If this fails too, its own error speaks.
        raise TypeError(
            "a stage of `tx` reads `hessian_diag`, which `init` could not see, so it was not averaged."
            " Give it an `update` that names the argument `hessian_diag`, and chain it with ours."
        )


@public
def accumulate(tx: optax.GradientTransformation, steps: Count) -> Transformation:
    """Takes one step of `tx` for every `steps` calls, on the mean gradient, summed in float32.

    The other calls give zero updates. `tx` gets the mean of the `hessian_diag` estimates that
    were supplied, or `None` if all were `None`, and the last call's other extra arguments.

    Args:
        tx: Any gradient transformation. Curvature is kept only if it holds AdaHessian
            or Sophia, or its `update` names the argument `hessian_diag`.
        steps: The number of micro-batches in a step.

    Examples:
        >>> tx = ox.accumulate(optax.sgd(1.0), 2)
        >>> first, state = tx.update(1.0, tx.init(0.0))
        >>> second, state = tx.update(3.0, state)
        >>> float(first), float(second)
        (0.0, -2.0)
    """
    return Accumulate(node_of(tx), int(steps)).transformation()
