"""Skipping steps whose gradient or curvature is not finite."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from optax_extras._algorithms.descent import Unscale
from optax_extras._base.types import AxisNames, PyTree
from optax_extras._engine import hidden_scales, layouts
from optax_extras._engine.context import Context, both
from optax_extras._engine.leaves import Leaves
from optax_extras._engine.node import Node, Transformation, public
from optax_extras._engine.norms import global_squares
from optax_extras._engine.opaque import node_of
from optax_extras._engine.stage import Wrapper
from optax_extras._engine.states import GuardState, WindowState, find
from optax_extras._engine.step import Step
from optax_extras._engine.storage import successor
from optax_extras._numerics.dtypes import is_inexact, is_zero, like
from optax_extras._sharding.placement import manual_axes, varying_axes
from optax_extras._sharding.replicas import require_bound
from optax_extras._sharding.splits import max_over_devices, on_any_device
from optax_extras._wrappers.accumulate import Accumulate
from optax_extras._wrappers.call_weights import holds_weights, if_weighed, weight_of

# From here on, the square in a second moment overflows float32.
_LARGEST_NORM = 1e18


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


def _split_axes(step: Step, inside: Sequence[tuple[Node, PyTree]]) -> list[AxisNames]:
    """For each leaf, the axes over which it differs, or which a spec given further in says split it."""
    devices, found = manual_axes(), []
    specs = {path: spec for path, spec in layouts.given_to(inside) if isinstance(spec, jax.P)}
    for index, entry in enumerate(step.entries):
        named = step.split(index, specs[entry.path]).axes if entry.path in specs else ()
        found.append(tuple(axis for axis in devices if axis in (*named, *varying_axes(entry.value))))
    return found


def _drop_if_weightless(step: Step, weight: jax.Array) -> None:
    """Whatever a micro-batch of weight 0 holds, it must not cost the other devices their call."""
    step.map(lambda _, gradient: if_weighed(gradient, weight))
    if (diag := step.context.extra.get("hessian_diag")) is not None:
        diag = jax.tree.map(lambda leaf: if_weighed(leaf, weight) if is_inexact(leaf) else leaf, diag)
        step.context = step.context._replace(extra={**step.context.extra, "hessian_diag": diag})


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
        inner_state = self.start_inner(leaves, context._replace(guarded=True))
        return GuardState(leaves.counter(), leaves.counter(), leaves.scalar(0), inner_state)

    def advance(self, step: Step, state: GuardState) -> GuardState:
        return self.admit(step, state, self.measure(step, state))

    def measure(self, step: Step, state: GuardState) -> Measures:
        inside = list(self.inner.walk(step.tree, step.context))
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
        context, accepted = step.context.rejecting(~seen.finite)._replace(bounded=True), seen.finite
        if find(state, WindowState):
            context = context.guarded_over(seen.devices)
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
    """Skips every step whose gradient or `hessian_diag` would ruin the state.

    That is a global norm that is NaN or not below 1e18, where the moments overflow. A skipped
    step gives zero updates and leaves the inner state untouched, however often it happens.
    All devices of a `shard_map` or `pmap` skip together. `diagnostics` reports the skips.
    Takes `SparseRows`.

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
