"""Skipping steps whose gradient or curvature is not finite."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from optax_extras._algorithms.descent import Unscale
from optax_extras._base.types import AxisNames, PyTree
from optax_extras._engine import Context, Leaves, Node, Step, Transformation, both, public, successor
from optax_extras._engine.norms import global_squares
from optax_extras._interop import hidden_scales
from optax_extras._interop.opaque import node_of
from optax_extras._numerics.dtypes import is_inexact, is_zero, like
from optax_extras._sharding.placement import manual_axes, varying_axes
from optax_extras._sharding.splits import max_over_devices, on_any_device, require_bound
from optax_extras._state import Role, find, state_type, unboxed
from optax_extras._wrappers.accumulate import Accumulate, WindowState
from optax_extras._wrappers.tally import holds_weights, if_weighed, weight_of
from optax_extras._wrappers.wrapper import Wrapper, shard_specs_of

# From here on, the square in a second moment overflows float32.
_LARGEST_NORM = 1e18


def _report(state: Any, inside: Mapping[str, jax.Array]) -> dict[str, Any]:
    own = {name: unboxed(getattr(state, name)) for name in ("grad_norm", *state._fields[:2])}
    # Nested guards never count a step twice, and a stage further in has seen the gradient unscaled.
    return own | {k: v if k == "grad_norm" else v + own[k] for k, v in inside.items() if k in own}


@state_type(
    Role.GUARD, "guard", stepped=lambda old, new: new.skipped_steps == old.skipped_steps, report=_report
)
class GuardState(NamedTuple):
    """The total and consecutive counts of skips, the last accepted gradient's norm, and the inner state."""

    skipped_steps: jax.Array
    consecutive_skips: jax.Array
    grad_norm: jax.Array
    inner_state: PyTree


def _norm(
    arrays: Sequence[jax.Array], axes: Sequence[AxisNames], devices: AxisNames, step: Step
) -> jax.Array:
    """The global norm, the same on every device, with NaN counted as infinite."""
    total = lax.stop_gradient(global_squares(arrays, axes, step.scalar_dtype))
    return jnp.sqrt(max_over_devices(jnp.where(jnp.isnan(total), jnp.inf, total), devices))


def _skipping_together(inside: Sequence[tuple[Node, PyTree]]) -> AxisNames:
    """All devices, and the members of a `vmap` that share a window."""
    shared = tuple(axis for node, _ in inside if isinstance(node, Accumulate) for axis in node.axes)
    require_bound(shared)
    return tuple(dict.fromkeys((*manual_axes(), *shared)))


def _guarded_over(context: Context, axes: AxisNames) -> Context:
    outer = context.held.guarded_over
    agreed = frozenset(axes) if outer is None else outer.intersection(axes)
    return context._replace(held=context.held._replace(guarded_over=agreed))


def _split_axes(step: Step, inside: Sequence[tuple[Node, PyTree]]) -> list[AxisNames]:
    """For each leaf, the axes over which it differs, or which a spec given further in says split it."""
    devices, found = manual_axes(), []
    specs = {path: spec for path, spec in shard_specs_of(inside) if isinstance(spec, jax.P)}
    for index, entry in enumerate(step.entries):
        named = step.split(index, specs[entry.path]).axes if entry.path in specs else ()
        found.append(tuple(axis for axis in devices if axis in (*named, *varying_axes(entry.value))))
    return found


def _drop_if_weightless(step: Step, weight: jax.Array) -> None:
    """Whatever a micro-batch of weight 0 holds, it must not cost the other devices their call."""
    step.map(lambda _, gradient: if_weighed(gradient, weight))
    if (diag := step.context.extra.get("hessian_diag")) is not None:
        diag = jax.tree.map(lambda leaf: if_weighed(leaf, weight) if is_inexact(leaf) else leaf, diag)
        step.context = step.context.with_extra(hessian_diag=diag)


class Measures(NamedTuple):
    """What a guard sees of one call. All but `weight` are the same on all `devices`."""

    devices: AxisNames
    norm: jax.Array
    finite: jax.Array
    weight: jax.Array | None
    # False where every device's weight is 0, or any is not allowed.
    counts: jax.Array
    # Where true, the call is skipped although nothing has overflowed.
    refused: jax.Array | None


class Guard(Wrapper):
    takes_rows = True

    def start(self, params: PyTree, context: Context) -> GuardState:
        leaves = Leaves(params)
        inner_state = self.start_inner(leaves, context)
        hidden_scales.require_reachable(inner_state)
        return GuardState(leaves.counter(), leaves.counter(), leaves.scalar(0), inner_state)

    def advance(self, step: Step, state: GuardState) -> GuardState:
        return self.admit(step, state, self.measure(step, state))

    def measure(self, step: Step, state: GuardState) -> Measures:
        inside = list(self.inner.descendants(step.tree, step.context))
        axes, devices = _split_axes(step, inside), _skipping_together(inside)
        weight, counts, refused = None, jnp.asarray(True), None
        if holds_weights(state):
            weight, allowed = weight_of(step)
            _drop_if_weightless(step, weight)
            refused = on_any_device(~allowed, devices)
            counts = on_any_device(weight > 0, devices) & ~refused
        norm = _norm(step.updates, axes, devices, step)
        scales = (node.loss_scale for node, _ in inside if isinstance(node, Unscale))
        norm /= like(next((scale for scale in scales if not is_zero(scale - 1)), 1.0), norm)
        finite = norm < _LARGEST_NORM
        if step.context.extra.get("hessian_diag") is not None:
            finite &= _norm(step.curvature(optional=step.paths) or [], axes, devices, step) < _LARGEST_NORM
        return Measures(devices, norm, finite, weight, counts, refused)

    def admit(self, step: Step, state: GuardState, seen: Measures) -> GuardState:
        """Steps the inner transformation, unless something is not finite or the call is refused."""
        context, accepted = step.context.rejecting(~seen.finite).offering(bounded=True), seen.finite
        if find(state, WindowState):
            context = _guarded_over(context, seen.devices)
        if seen.refused is not None:
            # A loss scale must not hear of this. Behind an opaque stage, only a branch can keep it still.
            seldom = context.seldom or hidden_scales.holds_one(state)
            context = context._replace(gate=both(context.gate, ~seen.refused), seldom=seldom)
            accepted &= ~seen.refused
        inner_state = self.run_inner(step, state.inner_state, context)
        step.move_only_if(accepted)
        is_good = accepted if seen.weight is None else accepted & seen.counts
        skips, in_a_row = (jnp.where(accepted, count, optax.safe_increment(count)) for count in state[:2])
        recorded = skips, jnp.where(is_good, 0, in_a_row), successor(seen.norm, state.grad_norm, is_good)
        return GuardState._make([*map(step.commit, recorded, state[:3]), inner_state])


@public
def skip_nonfinite(tx: optax.GradientTransformation) -> Transformation:
    """Skips every step whose gradient or `hessian_diag` would ruin the optimizer state.

    That is a global norm that is NaN or not below 1e18, where the moments overflow. A skipped
    step gives zero updates and leaves the inner state untouched, however often it happens.
    All devices of a `shard_map` or `pmap` skip together. `diagnostics` reports the skips.
    It accepts `SparseRows`.

    Args:
        tx: Any gradient transformation. It works in at least float32, since half-precision
            moments would overflow far below that limit.

    Examples:
        >>> tx = ox.skip_nonfinite(ox.adamw(0.1))
        >>> updates, state = tx.update(jnp.array([jnp.nan, 1.0]), tx.init(jnp.ones(2)))
        >>> updates.tolist(), int(ox.diagnostics(state)["skipped_steps"])
        ([0.0, 0.0], 1)
    """
    return Guard(node_of(tx)).transformation()
