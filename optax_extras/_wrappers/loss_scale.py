"""Dynamic loss scaling."""

from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_extras._base import checks
from optax_extras._base.types import PyTree, Scalar
from optax_extras._engine import Context, Leaves, Step, Transformation, kinds, public, successor
from optax_extras._interop.hidden_scales import heeding
from optax_extras._interop.opaque import node_of
from optax_extras._numerics.averages import reached
from optax_extras._numerics.dtypes import cast, like
from optax_extras._state import Role, find, state_type, unboxed
from optax_extras._wrappers.skipping import GuardState, SkipNonfinite
from optax_extras._wrappers.wrapper import Wrapper

# Outside this range a scale or its reciprocal is no longer a normal float32.
LossScale: TypeAlias = Annotated[Scalar, checks.Range(2.0**-126, 2.0**126, "[]")]


def _report(state: Any, inside: Mapping[str, jax.Array]) -> dict[str, Any]:
    return {"loss_scale": unboxed(state.loss_scale)}


@state_type(Role.LOSS_SCALE, "with_dynamic_loss_scale", report=_report)
class DynamicLossScaleState(NamedTuple):
    """The next loss scale, the number of good steps since it changed, and a `skip_nonfinite` state."""

    loss_scale: jax.Array
    good_steps: jax.Array
    inner_state: GuardState


class DynamicLossScale(Wrapper):
    inner: SkipNonfinite
    initial_scale: Scalar
    growth_interval: Any
    growth_factor: Scalar
    backoff_factor: Scalar
    limits: tuple[Scalar, Scalar]

    takes_rows = True

    def start(self, params: PyTree, context: Context) -> DynamicLossScaleState:
        leaves = Leaves(params)
        return DynamicLossScaleState(
            leaves.scalar(self.initial_scale), leaves.counter(), self.inner.start(params, context)
        )

    def advance(self, step: Step, state: DynamicLossScaleState) -> DynamicLossScaleState:
        outer = step.context = heeding(step.context, state)
        step.scale_derivatives(1 / cast(state.loss_scale, step.scalar_dtype))
        seen = self.inner.measure(step, state.inner_state)
        skipping = self.inner.admit(step, state.inner_state, seen)
        assert outer.gate is not None and outer.skipped is not None
        # The scale must back off even when a wrapper further out skips, or every later step overflows.
        adapted = self._adapt(state, seen.finite & ~outer.skipped)
        heard = (outer.gate & seen.counts) | outer.skipped
        return DynamicLossScaleState._make([*map(successor, adapted, state[:2], [heard] * 2), skipping])

    def _adapt(self, state: DynamicLossScaleState, healthy: jax.Array) -> tuple[jax.Array, jax.Array]:
        scale = jnp.asarray(state.loss_scale)
        good_steps = jnp.where(healthy, optax.safe_increment(state.good_steps), 0)
        grows = reached(good_steps, self.growth_interval)
        kept = jnp.where(grows, scale * like(self.growth_factor, scale), scale)
        scale = jnp.where(healthy, kept, scale * like(self.backoff_factor, scale))
        scale = jnp.clip(scale, *(like(limit, scale) for limit in self.limits))
        return scale, jnp.where(grows, 0, good_steps)


@public
def with_dynamic_loss_scale(
    tx: optax.GradientTransformation,
    initial_scale: LossScale = 2.0**15,
    *,
    growth_interval: kinds.Count = np.int32(2000),
    growth_factor: Annotated[Scalar, checks.Range(1)] = 2.0,
    backoff_factor: Annotated[Scalar, checks.Range(0, 1, "(]")] = 0.5,
    min_scale: LossScale = 2.0**-14,
    max_scale: LossScale = 2.0**24,
) -> Transformation:
    """Dynamic loss scaling for float16: unscales gradients, skips overflows, and adapts the scale.

    Multiply the loss, in float32, by `get_loss_scale(state)`. The wrapper divides the gradients and
    `hessian_diag` by it in float32, and then acts as `skip_nonfinite` does. It accepts `SparseRows`. Other
    extra arguments pass unchanged, so a `value` must be the unscaled loss.

    Args:
        tx: Any gradient transformation.
        initial_scale: The first scale, from `min_scale` to `max_scale`.
        growth_interval: The scale grows after this many good steps in a row.
        growth_factor: What it is then multiplied by; at least 1.
        backoff_factor: What a skipped step multiplies it by, in (0, 1].
        min_scale: The smallest scale.
        max_scale: The largest scale.

    Examples:
        >>> tx = ox.with_dynamic_loss_scale(optax.sgd(1.0), 1024.0)
        >>> state = tx.init(3.0)
        >>> grads = jax.grad(lambda w: w**2 * ox.get_loss_scale(state))(3.0)
        >>> float(tx.update(grads, state)[0])
        -6.0
    """
    checks.ordered("min_scale", min_scale, "initial_scale", initial_scale)
    checks.ordered("initial_scale", initial_scale, "max_scale", max_scale)
    settings = initial_scale, int(growth_interval), growth_factor, backoff_factor, (min_scale, max_scale)
    return DynamicLossScale(SkipNonfinite(node_of(tx)), *settings).transformation()


def get_loss_scale(state: PyTree) -> jax.Array:
    """The factor by which to multiply the next loss.

    Args:
        state: An optimizer state that holds one `with_dynamic_loss_scale`, at any depth.

    Examples:
        >>> tx = ox.with_dynamic_loss_scale(ox.adamw(1e-3))
        >>> float(ox.get_loss_scale(tx.init(1.0)))
        32768.0
    """
    found = find(state, DynamicLossScaleState)
    if len(found) != 1:
        raise ValueError(
            f"get_loss_scale: `state` must hold one `with_dynamic_loss_scale`, but holds {len(found)}."
            " Wrap the whole optimizer in it once."
        )
    return unboxed(found[0].loss_scale)
