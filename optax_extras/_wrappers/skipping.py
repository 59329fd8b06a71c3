"""Skipping steps whose gradient or curvature is not finite."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from optax_extras._base.types import AxisNames, Path, PyTree, Scalar, is_traced
from optax_extras._engine import Context, Leaves, Node, Step, Transformation, both, flush, public, successor
from optax_extras._engine.norms import global_squares
from optax_extras._engine.shard_specs import shard_specs_of
from optax_extras._interop import hidden_scales
from optax_extras._interop.opaque import node_of
from optax_extras._numerics.dtypes import is_zero, like
from optax_extras._sharding.placement import manual_axes, varying_axes
from optax_extras._sharding.splits import max_over_devices, on_any_device, require_bound
from optax_extras._stages.descent import Unscale
from optax_extras._state import Role, find, state_type, unboxed
from optax_extras._tree import paths
from optax_extras._wrappers.accumulate import Accumulate, WindowState
from optax_extras._wrappers.cycle_arguments import require_own_gradients
from optax_extras._wrappers.sums import weight_of
from optax_extras._wrappers.wrapper import Wrapper

# From here on, the square in a second moment overflows float32.
_LARGEST_NORM = 1e18


def _report(state: Any, inside: Mapping[str, jax.Array]) -> dict[str, Any]:
    own = {name: unboxed(getattr(state, name)) for name in ("grad_norm", *state._fields[:2])}
    # Nested wrappers never count a step twice, and a stage further in has seen the gradient unscaled.
    return own | {k: v if k == "grad_norm" else v + own[k] for k, v in inside.items() if k in own}


@state_type(
    Role.SKIPPING,
    "skip_nonfinite",
    stepped=lambda old, new: new.skipped_steps == old.skipped_steps,
    report=_report,
)
class GuardState(NamedTuple):
    """The total and consecutive counts of skips, the last accepted gradient's norm, and the inner state."""

    skipped_steps: jax.Array
    consecutive_skips: jax.Array
    grad_norm: jax.Array
    inner_state: PyTree


def _norm(arrays: Sequence[jax.Array], axes: Sequence[AxisNames], step: Step) -> jax.Array:
    """The global norm, with NaN counted as infinite."""
    total = lax.stop_gradient(global_squares(arrays, axes, step.scalar_dtype))
    return jnp.sqrt(jnp.where(jnp.isnan(total), jnp.inf, total))


def _skipping_together(inside: Sequence[tuple[Node, PyTree]]) -> AxisNames:
    """All devices, and the members of a `vmap` that share a cycle."""
    shared = tuple(axis for node, _ in inside if isinstance(node, Accumulate) for axis in node.axes)
    require_bound(shared)
    return tuple(dict.fromkeys((*manual_axes(), *shared)))


def _skipping_over(context: Context, axes: AxisNames) -> Context:
    outer = context.held.skipping_over
    agreed = frozenset(axes) if outer is None else outer.intersection(axes)
    return context._replace(held=context.held._replace(skipping_over=agreed))


def _split_axes(step: Step, specs: Mapping[Path, jax.P]) -> list[AxisNames]:
    """For each leaf, the axes over which it differs, or which a spec given further in says split it."""
    devices, found = manual_axes(), []
    for index, entry in enumerate(step.entries):
        named = step.split(index, specs[entry.path]).axes if entry.path in specs else ()
        found.append(tuple(axis for axis in devices if axis in (*named, *varying_axes(entry.value))))
    return found


def _drop_derivatives(step: Step, condition: jax.Array) -> None:
    step.map(lambda _, gradient: flush.zeros_where(condition, gradient))
    if (diag := step.context.extra.get("hessian_diag")) is not None:
        step.context = step.context.with_extra(hessian_diag=flush.zeros_where(condition, diag))


class Measures(NamedTuple):
    """What is measured of one call. All but `own_norm` and `weight` are the same on all `devices`."""

    devices: AxisNames
    own_norm: jax.Array
    norm: jax.Array
    finite: jax.Array
    weight: jax.Array | None
    # False where every device's weight is 0, or any is not allowed, or the call is void.
    counts: jax.Array
    # Where true, the call is skipped although nothing has overflowed.
    refused: jax.Array | None


class SkipNonfinite(Wrapper):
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
        loss_scale, specs = self._settings(step, state, inside)
        axes, devices = _split_axes(step, specs), _skipping_together(inside)
        weight, counts, refused = None, jnp.asarray(True), None
        if flush.holds_weights(state):
            weight, allowed = weight_of(step)
            for node, seen in inside:  # The next line hides where they came from.
                if isinstance(node, Accumulate) and node.axes:
                    require_own_gradients(step, node.axes, {entry.path for entry in paths.leaves(seen)})
            # A weightless call's NaN must not cost the other devices theirs. `accumulate` tests its weight in
            # the same words, so that XLA need not wait for this norm before it takes one inside.
            _drop_derivatives(step, ~(weight > 0))
            refused = on_any_device(~allowed, devices)
            counts = on_any_device(weight > 0, devices) & ~refused
        if (void := flush.void_in(step.context)) is not None:
            counts &= ~void
        own = _norm(step.updates, axes, step)
        own /= like(loss_scale, own)
        finite = (norm := max_over_devices(own, devices)) < _LARGEST_NORM
        if step.context.extra.get("hessian_diag") is not None:
            curvature = _norm(step.curvature(optional=step.paths) or [], axes, step)
            finite &= max_over_devices(curvature, devices) < _LARGEST_NORM
        return Measures(devices, own, norm, finite, weight, counts, refused)

    def _settings(
        self, step: Step, state: GuardState, inside: Sequence[tuple[Node, PyTree]]
    ) -> tuple[Scalar, dict[Path, jax.P]]:
        """AdamW's `loss_scale` and the specs of `shard_axes`, wherever they lie inside."""
        injected = [each.hyperparams for each in find(state, Role.INJECTION)]
        scales = [each["loss_scale"] for each in injected if "loss_scale" in each]
        specs: dict[Path, jax.P] = {}

        def look(node: Node, seen: PyTree, *_: Any) -> None:
            specs.update(
                (path, spec) for path, spec in shard_specs_of([(node, seen)]) if isinstance(spec, jax.P)
            )
            if isinstance(node, Unscale) and not (injected and is_traced(node.loss_scale)):
                scales.append(node.loss_scale)

        for node, seen in inside:
            look(node, seen)
        if any(node.is_opaque for node, _ in inside) and find(state.inner_state, lambda traits: traits.ours):
            with contextlib.suppress(Exception):  # Not every `init` can be traced, but its step may be.
                self.visit(look, step.tree, step.context)
        return next((scale for scale in scales if not is_zero(scale - 1)), 1.0), specs

    def admit(self, step: Step, state: GuardState, seen: Measures) -> GuardState:
        """Steps the inner transformation, unless something is not finite or the call is refused."""
        moves = accepted = seen.finite if seen.refused is None else seen.finite & ~seen.refused
        if flush.cycles_in(state) and (early := flush.flushes(step.context.extra, seen.devices)) is not None:
            early &= flush.is_pending(state)
            moves |= early
            _drop_derivatives(step, ~accepted)
            step.context = flush.voided(step.context, early & ~accepted)
        gate = both(step.context.gate, moves)
        context = step.context.rejecting(~seen.finite)._replace(gate=gate, bounded=True)
        if find(state, WindowState):
            context = _skipping_over(context, seen.devices)
        if seen.refused is not None:
            # A loss scale must not hear of this. Behind an opaque stage, only a branch can keep it still.
            context = context._replace(seldom=context.seldom or hidden_scales.holds_one(state))
        inner_state = self.run_inner(step, state.inner_state, context)
        step.move_only_if(moves)
        is_good = accepted & seen.counts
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
    return SkipNonfinite(node_of(tx)).transformation()
