"""Gradient and curvature accumulation."""

import functools
from collections.abc import Container, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_extras._base.types import AxisNames, Frozen, Path, PyTree, is_traced
from optax_extras._engine import Context, Leaves, Step, Transformation, both, flush, kinds, public, successor
from optax_extras._engine.noise import next_count, seed_of
from optax_extras._interop import hidden_scales, lookahead
from optax_extras._interop.opaque import node_of
from optax_extras._numerics.averages import reached
from optax_extras._numerics.dtypes import at_least_float32, cast, dtype_of, real_dtype
from optax_extras._sharding.placement import varying_axes
from optax_extras._sharding.splits import axis_names, each_devices_own
from optax_extras._stages.clipping import ClipByGlobalNormState
from optax_extras._state import Role, find, state_type
from optax_extras._wrappers.cycle_arguments import (
    names_argument,
    require_a_reader_of_weight,
    require_own_gradients,
    require_replicas,
)
from optax_extras._wrappers.gaps import across_gaps
from optax_extras._wrappers.sums import Sums, is_loss, weight_of
from optax_extras._wrappers.wrapper import Wrapper
from optax_extras._xla import fusion

_cycle = functools.partial(state_type, Role.CYCLE, "accumulate", like_params=("grad_sum", "hessian_diag_sum"))


@_cycle(optional=("hessian_diag_sum",), stepped=lambda old, new: new.mini_step == 0)
class AccumulateState(NamedTuple):
    """The number of micro-batches and curvature estimates in this cycle, their sums, and the inner state."""

    mini_step: jax.Array
    estimates: jax.Array
    grad_sum: PyTree
    hessian_diag_sum: PyTree  # `None` where the inner transformation takes no curvature.
    inner_state: PyTree


@_cycle(
    optional=("hessian_diag_sum", "weight_sum", "loss_sum"), stepped=lambda old, new: new.count != old.count
)
class WindowState(NamedTuple):
    """The state of `accumulate` with `weighted`, `axis_name`, bfloat16 sums or a schedule.

    It also counts the steps. If `weighted`, `weight_sum` and `estimates` are sums of the calls' weights,
    and `loss_sum` is the weighted sum of their `value`s, with the sum of those calls' weights.
    """

    count: jax.Array  # type: ignore[assignment]
    mini_step: jax.Array
    estimates: jax.Array
    weight_sum: Any
    loss_sum: Any
    grad_sum: PyTree
    hessian_diag_sum: PyTree
    inner_state: PyTree


@jax.tree_util.register_static
class _UnkeptCurvature(Frozen):
    """Handed on for a `hessian_diag` that has no buffer, so that a stage which reads it fails."""


_UNKEPT = _UnkeptCurvature()


def _sums_in(step: Step, sums: PyTree, total: Any) -> Sums:
    return Sums(list(map(jnp.asarray, step.take(sums))), jnp.asarray(total))


def _seed(step: Step, state: WindowState, field: str) -> jax.Array | None:
    """For this call's rounding, if the sums in `field` need any."""
    if not any(dtype_of(leaf) == jnp.bfloat16 for leaf in step.take(getattr(state, field))):
        return None
    return seed_of(seed_of(seed_of(state.count), state.mini_step), state._fields.index(field))


def _takes_a_norm(state: PyTree) -> bool:
    return bool(find(state, ClipByGlobalNormState) or find(state, Role.SKIPPING))


class Accumulate(Wrapper):
    """Every call runs the inner transformation behind a gate, which opens when the cycle is complete."""

    steps: int | optax.Schedule
    weighted: bool
    axes: AxisNames
    in_bfloat16: bool

    def _stored(self, state: WindowState) -> AccumulateState | WindowState:
        """The plain form keeps only the fields that it needs."""
        is_plain = not (callable(self.steps) or self.weighted or self.axes or self.in_bfloat16)
        return AccumulateState(*state[1:3], *state[5:]) if is_plain else state

    def _loaded(self, state: Any) -> WindowState:
        is_plain = not hasattr(state, "weight_sum")
        cycle = WindowState._make([0, *state[:2], None, None, *state[2:]]) if is_plain else state
        if type(self._stored(cycle)) is not type(state) or self.weighted == (cycle.weight_sum is None):
            raise ValueError(
                "`state` was made with another `weighted`, `axis_name`, `dtype` or kind of `steps`."
            )
        return cycle

    def _sum_dtype(self, leaf: np.dtype) -> np.dtype:
        dtype = at_least_float32(leaf)
        return np.dtype(jnp.bfloat16) if self.in_bfloat16 and dtype == np.float32 else dtype

    def start(self, params: PyTree, context: Context) -> PyTree:
        leaves = Leaves(params)
        inner_state, inside = self.start_inner(leaves, context), list(self.inner.descendants(params, context))
        if flush.holds_weights(inner_state) and not self.weighted:
            raise ValueError(
                "`tx` is weighted, and would get only the last call's weight. Pass `weighted=True`."
            )
        ours = find(inner_state, lambda traits: traits.curvature)
        curved = ours or any(names_argument(node, "hessian_diag") for node, _ in inside)
        dtype = np.result_type(np.float32, *{real_dtype(dtype_of(entry.value)) for entry in leaves.entries})
        zeros = [leaves.scalar(0, dtype) for _ in range(4)]
        diag_sum = leaves.zeros(lambda leaf: self._sum_dtype(real_dtype(leaf))) if curved else None
        sums = leaves.zeros(self._sum_dtype), diag_sum
        zeros, sums = each_devices_own((zeros, sums), self.axes) if self.axes else (zeros, sums)
        totals = (*zeros[:2], tuple(zeros[2:])) if self.weighted else (leaves.counter(), None, None)
        return self._stored(
            WindowState._make([leaves.counter(), leaves.counter(), *totals, *sums, inner_state])
        )

    def run(self, updates: PyTree, state: PyTree, params: PyTree, context: Context) -> tuple[PyTree, PyTree]:
        cycle = self._loaded(state)

        def run(gradients: PyTree, gaps: dict[Path, jax.Array]) -> tuple[PyTree, PyTree]:
            step = Step(gradients, params, hidden_scales.heeding(context, state), takes_rows=False)
            step.moves = [gaps.get(entry.path) for entry in step.entries]
            self._check_call(step, cycle, gaps)
            new = self._stored(self._advance(step, cycle, gaps))
            return self.finish(step, new), new

        return across_gaps(run, lookahead.for_both_copies(updates, params), cycle.grad_sum, params)

    def _check_call(self, step: Step, state: WindowState, gaps: Iterable[Path]) -> None:
        if self.axes:
            require_replicas(step, self.axes, self.inner)
            require_own_gradients(step, self.axes, step.paths.difference(gaps))
        if self.in_bfloat16 and any(dtype_of(leaf) == np.float32 for leaf in step.take(state.grad_sum)):
            raise ValueError("`state` holds sums of another `dtype`. Convert it with `migrate`.")
        if step.context.extra.get("weight") is not None and not step.context.held.weight_is_used:
            require_a_reader_of_weight([node for node, _ in step.context.nodes()])

    def _is_due(self, state: WindowState, extra: Mapping[str, Any]) -> jax.Array:
        calls = jnp.asarray(state.mini_step) + 1
        if not callable(self.steps):
            due = reached(calls, self.steps)
        elif np.shape(length := self.steps(state.count)) != ():
            raise ValueError(f"the schedule `steps` must give one number, got shape {np.shape(length)}.")
        else:
            due = ~(calls.astype(np.float32) < jnp.round(cast(length, np.dtype(np.float32))))
        return due if (early := flush.flushes(extra, self.axes)) is None else due | early

    def _advance(self, step: Step, state: WindowState, gaps: Container[Path]) -> WindowState:
        outer, due = step.context, self._is_due(state, step.context.extra)
        weight = weight_of(step)[0] if self.weighted else jnp.ones((), np.int32)
        if (void := flush.void_in(outer)) is not None:
            weight = jnp.where(void, 0, weight)
            step.map(lambda _, gradient: flush.zeros_where(void, gradient))
        ends = closes = both(outer.gate, due)
        if outer.skipped is not None and hidden_scales.holds_one(state):
            ends |= outer.skipped  # That scale backs off, and the sums so far have the old one.

        before = _sums_in(step, state.grad_sum, state.weight_sum if self.weighted else state.mini_step)
        seed = _seed(step, state, "grad_sum")
        gradients = before.plus(step, step.updates, weight, self.axes, seed)
        # While a norm inside waits for the last gradient, only the stored sums need to stay in memory.
        is_stored_first = seed is not None or (outer.gate is None and _takes_a_norm(state.inner_state))
        if is_stored_first:
            gradients = gradients._replace(sums=list(map(fusion.written_out, gradients.sums)))
        whole = gradients.of_all_devices(closes, self.axes)
        context = outer._replace(gate=closes, seldom=True)
        if self.weighted or void is not None:  # A cycle without weight takes no step.
            due &= whole.total > 0
            context = context._replace(gate=both(outer.gate, due))
        if void is not None:
            context = context.with_extra(flush=outer.extra["flush"] != 0)
            if flush.cycles_in(state.inner_state):  # This cycle may be empty while one further in is not.
                passed_on = void & ~due & flush.is_pending(state.inner_state)
                due |= passed_on
                context = flush.voided(context, passed_on)._replace(gate=both(outer.gate, due))
        if self.weighted:
            context = context.with_extra(weight=whole.total)
            state, context = self._with_loss(step, state, context, weight, ends)
        if state.hessian_diag_sum is not None:
            state, context = self._with_curvature(step, state, context, weight, ends, gaps)

        step.replace(whole.means())
        inner_state = self._run_inner(step, state, context) if is_traced(ends) or ends else state.inner_state
        step.move_only_if(due)
        kept = gradients.stored(step, before, ends)
        calls = step.commit(jnp.asarray(state.mini_step) + 1, state.mini_step)
        return state._replace(
            count=successor(next_count(state.count), state.count, context.gate),
            mini_step=jnp.where(ends, jnp.zeros_like(calls), calls),
            weight_sum=kept.total if self.weighted else None,
            grad_sum=step.put(state.grad_sum, kept.sums),
            inner_state=inner_state,
        )

    def _with_loss(
        self, step: Step, state: WindowState, context: Context, weight: jax.Array, ends: jax.Array
    ) -> tuple[WindowState, Context]:
        """Hands on the mean `value`: the last call's may have no weight, and then be NaN."""
        added = before = Sums([jnp.asarray(state.loss_sum[0])], jnp.asarray(state.loss_sum[1]))
        if is_loss(loss := context.extra.get("value")):
            added = added.plus(step, [loss], weight, tuple(dict.fromkeys((*self.axes, *varying_axes(loss)))))
            (mean,) = added.of_all_devices(ends, self.axes).means()
            context = context.with_extra(value=mean)
        kept = added.stored(step, before, ends)
        return state._replace(loss_sum=(*kept.sums, kept.total)), context

    def _with_curvature(
        self,
        step: Step,
        state: WindowState,
        context: Context,
        weight: jax.Array,
        ends: jax.Array,
        gaps: Container[Path],
    ) -> tuple[WindowState, Context]:
        """The state with this call's estimate added, and a context that holds the estimates' mean."""
        given = step.context.estimated
        added = before = _sums_in(step, state.hessian_diag_sum, state.estimates)
        terms = step.curvature(optional=gaps)
        if terms is not None:
            weight = weight if given is None else jnp.where(given, weight, 0)
            added = added.plus(step, terms, weight, self.axes, _seed(step, state, "hessian_diag_sum"))
        whole, kept = added.of_all_devices(ends, self.axes), added.stored(step, before, ends)
        is_certain = terms is not None and given is None and not self.weighted
        is_certain &= flush.void_in(step.context) is None
        context = context.with_extra(hessian_diag=step.put(state.hessian_diag_sum, whole.means()))
        context = context._replace(estimated=None if is_certain else whole.total > 0)
        diag_sum = step.put(state.hessian_diag_sum, kept.sums)
        return state._replace(hessian_diag_sum=diag_sum, estimates=kept.total), context

    def _run_inner(self, step: Step, state: WindowState, context: Context) -> PyTree:
        if state.hessian_diag_sum is not None or context.extra.get("hessian_diag") is None:
            return self.run_inner(step, state.inner_state, context)
        unkept = context.with_extra(hessian_diag=_UNKEPT)._replace(estimated=None)
        try:
            return self.run_inner(step, state.inner_state, unkept)
        except (AttributeError, LookupError, TypeError, ValueError):
            self.run_inner(step, state.inner_state, context)  # If this fails too, its own error speaks.
        raise TypeError(
            "a transformation in `tx` reads `hessian_diag`, which `init` could not see, so it was not"
            " averaged. Give it an `update` that names the argument `hessian_diag`, and chain it with ours."
        )


@public
def accumulate(
    tx: optax.GradientTransformation,
    steps: kinds.CountOrSchedule,
    *,
    weighted: kinds.Flag = False,
    axis_name: kinds.AxisName = None,
    dtype: kinds.SumDtype = None,
) -> Transformation:
    """Gradient accumulation: takes one step of `tx` on the mean gradient of `steps` micro-batches.

    Call `update` for each micro-batch. All but the last of an accumulation cycle return zero updates.
    `update(..., flush=True)` ends the cycle with that call, or with the earlier ones if a wrapper such as
    `skip_nonfinite` skips it. `tx` gets the mean of the `hessian_diag` estimates that were supplied, or
    `None` if all were `None`, and the last call's other extra arguments.

    Args:
        tx: Any gradient transformation. Curvature is kept only if it holds AdaHessian
            or Sophia, or its `update` names the argument `hessian_diag`.
        steps: The number of micro-batches in a step, or a schedule of the steps taken, which is
            rounded to a whole number of at least 1.
        weighted: If true, `update` needs `weight=`, such as a number of tokens, and `tx` gets
            weighted means, of a loss passed as `value=` too. A weight of 0 counts for nothing, and a cycle
            whose weights are all 0 takes no step. A weight outside [0, 1e18) is an error. If it is traced,
            it counts as 0, and a `skip_nonfinite` around this wrapper skips the call.
        axis_name: Inside `pmap` or `shard_map`, the axes over which each device passes its own
            gradient and weight. Without it, replicas must pass equal weights. Within a cycle each device
            has its own sums, so save them all, or save between cycles.
        dtype: By default the sums are float32. `jnp.bfloat16` keeps them in two bytes, and rounds each
            addition stochastically, so the mean stays unbiased. Complex and float64 sums are not narrowed.

    Examples:
        >>> tx = ox.accumulate(optax.sgd(1.0), 2, weighted=True)
        >>> first, state = tx.update(8.0, tx.init(0.0), weight=1)
        >>> second, state = tx.update(0.0, state, weight=7)
        >>> float(first), float(second)
        (0.0, -1.0)
    """
    length = steps if callable(steps) else int(steps)
    node = Accumulate(node_of(tx), length, bool(weighted), axis_names(axis_name), dtype == jnp.bfloat16)
    return node.transformation()
