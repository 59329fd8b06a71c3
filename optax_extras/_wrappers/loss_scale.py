"""Dynamic loss scaling."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_extras._core import checks
from optax_extras._core.dtypes import cast, is_inexact, like, real_dtype
from optax_extras._core.gate import typed_like
from optax_extras._core.leaves import Leaves, Step
from optax_extras._core.stage import Transformation, public
from optax_extras._core.states import stage_states, unboxed
from optax_extras._core.types import PyTree, Scalar
from optax_extras._wrappers import inner
from optax_extras._wrappers.guard import GuardState, guarded_step, init_guard


class DynamicLossScaleState(NamedTuple):
    """The scale for the next loss, good steps since it last changed, and the guard's state."""

    loss_scale: jax.Array
    good_steps: jax.Array
    inner_state: GuardState


@public
def with_dynamic_loss_scale(
    tx: optax.GradientTransformation,
    initial_scale: Scalar = 2.0**15,
    *,
    growth_interval: int = 2000,
    growth_factor: Scalar = 2.0,
    backoff_factor: Scalar = 0.5,
    min_scale: Scalar = 2.0**-14,
    max_scale: Scalar = 2.0**24,
) -> Transformation:
    """Unscales gradients and `hessian_diag`, skips overflows, and adapts the scale.

    Multiply the loss, in float32, by `get_loss_scale(state)`. The wrapper divides the scale out
    in float32 and then acts as `skip_nonfinite` does. Takes `SparseRows`. Other extra arguments
    pass unchanged, so a `value` must be the unscaled loss.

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
    guarded = inner.checked(tx)
    # Outside this range a scale or its reciprocal is no longer a normal float32.
    usable = checks.Range(2.0**-126, 2.0**126, "[]")
    initial_scale = checks.number("initial_scale", initial_scale, usable)
    min_scale, max_scale = (
        checks.number("min_scale", min_scale, usable),
        checks.number("max_scale", max_scale, usable),
    )
    checks.ordered("min_scale", min_scale, "initial_scale", initial_scale)
    checks.ordered("initial_scale", initial_scale, "max_scale", max_scale)
    growth_factor = checks.number("growth_factor", growth_factor, checks.Range(1))
    backoff_factor = checks.number("backoff_factor", backoff_factor, checks.Range(0, 1, "(]"))
    growth_interval = checks.positive_integer("growth_interval", growth_interval)

    def init(params: PyTree) -> DynamicLossScaleState:
        leaves = Leaves(params)
        guard = init_guard(leaves, inner.init_in_float32(guarded, params))
        return DynamicLossScaleState(leaves.scalar(initial_scale), leaves.counter(), guard)

    def adapt(state: DynamicLossScaleState, healthy: jax.Array) -> tuple[jax.Array, jax.Array]:
        scale = jnp.asarray(state.loss_scale)
        good_steps = jnp.where(healthy, state.good_steps + 1, 0)
        grows = good_steps >= growth_interval
        kept = jnp.where(grows, scale * like(growth_factor, scale), scale)
        scale = jnp.where(healthy, kept, scale * like(backoff_factor, scale))
        return jnp.clip(scale, like(min_scale, scale), like(max_scale, scale)), jnp.where(
            grows, 0, good_steps
        )

    def update(
        updates: PyTree, state: DynamicLossScaleState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, DynamicLossScaleState]:
        def unscale(leaf: Any) -> Any:
            if not is_inexact(leaf):
                return leaf
            return leaf * like(1 / cast(state.loss_scale, real_dtype(leaf.dtype)), leaf)

        if extra.get("hessian_diag") is not None:
            extra["hessian_diag"] = jax.tree.map(unscale, inner.widened(extra["hessian_diag"]))
        step = Step(updates, params, extra, sparse=True)
        step.map(lambda _, gradient: unscale(gradient))
        healthy, guard = guarded_step(guarded, step, state.inner_state, params)
        adapted = jax.tree.map(typed_like, adapt(state, healthy), state[:2])
        if step.gate is not None:
            # The scale must back off even when an outer guard skips, or every later step overflows.
            jax.tree.map(step.gate.settle, adapted, state[:2])
        return step.result(inner.output_dtypes(step, guard)), DynamicLossScaleState(
            adapted[0], adapted[1], guard
        )

    return Transformation(init, update)


def get_loss_scale(state: PyTree) -> jax.Array:
    """The factor by which to multiply the next loss.

    Args:
        state: An optimizer state that holds one `with_dynamic_loss_scale`, at any depth.

    Examples:
        >>> tx = ox.with_dynamic_loss_scale(ox.adamw(1e-3))
        >>> float(ox.get_loss_scale(tx.init(1.0)))
        32768.0
    """
    found = [found for found in stage_states(state) if isinstance(found, DynamicLossScaleState)]
    if len(found) != 1:
        raise ValueError(
            f"get_loss_scale: `state` must hold one `with_dynamic_loss_scale`, but holds {len(found)}."
            " Wrap the whole optimizer in it once."
        )
    return unboxed(found[0].loss_scale)
