"""Sophia."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_extras._base.types import PyTree, Scalar
from optax_extras._curvature.value_fn import estimate
from optax_extras._engine import Step, Transformation, kinds, pipeline, public
from optax_extras._engine.elementwise import Elementwise, MomentRule
from optax_extras._numerics.averages import average
from optax_extras._numerics.dtypes import cast, real_dtype
from optax_extras._stages.clipping import clipping
from optax_extras._stages.descent import Decay, Descend
from optax_extras._stages.momentum import PlainMomentum
from optax_extras._state import Moment, Role, state_type


@state_type(Role.MOMENTS, "Sophia", moments={"hessian": Moment(real=True)}, curvature=estimate)
class SophiaState(NamedTuple):
    """The number of curvature estimates so far, and their exponential moving average."""

    count: jax.Array  # type: ignore[assignment]
    hessian: PyTree


class ClippedNewton(MomentRule):
    b2: Scalar
    eps: Scalar
    rho: Scalar

    State, caps_input = SophiaState, False

    def advance(self, old: Any, h: jax.Array, started: jax.Array) -> tuple[jax.Array, ...]:
        return (average(self.b2, old.hessian, h),)

    def factors(self, t: jax.Array) -> tuple[jax.Array, ...]:
        return ()

    def direction(self, new: Any, m: jax.Array, factors: Sequence[jax.Array]) -> jax.Array:
        # clip(m/d, -1, 1) as m/max(|m|, d), which cannot overflow, and suits a complex m too.
        size = jnp.maximum(jnp.abs(m), self.rho * jnp.maximum(new.hessian, 0) + self.eps)
        return m / jnp.maximum(size, math.sqrt(jnp.finfo(size.dtype).tiny))


class ByCurvature(Elementwise):
    """Advances its rule by `hessian_diag`, where there is one."""

    def inputs(self, step: Step) -> tuple[list[jax.Array] | None, jax.Array | None]:
        if (estimates := step.curvature()) is None:
            return None, None
        pairs = zip(estimates, step.updates, strict=True)
        return [cast(h, real_dtype(update.dtype)) for h, update in pairs], step.context.estimated


@public
def scale_by_sophia(
    b1: kinds.DecayRate = 0.965,
    b2: kinds.DecayRate = 0.99,
    eps: kinds.NonNegative = 1e-15,
    *,
    rho: kinds.NonNegative = 0.04,
) -> Transformation:
    """Rescales updates to `clip(m / (rho·max(h, 0) + eps), -1, 1)`.

    `m` and `h` are the exponential moving averages of the gradient and of `hessian_diag`, without bias
    correction. `update` needs the loss as `value_fn`, or `hessian_diag`, where `None` keeps `h` as it is.

    Args:
        b1: Decay rate of `m`, in [0, 1).
        b2: Decay rate of `h`, in [0, 1). It counts estimates, not steps.
        eps: Added to the denominator.
        rho: The weight of the curvature. A larger one clips fewer elements.

    Examples:
        >>> tx = ox.scale_by_sophia(0.0, 0.0, rho=1.0)
        >>> grads, diag = jnp.array([2.0, -2.0]), jnp.array([8.0, 0.5])
        >>> tx.update(grads, tx.init(grads), hessian_diag=diag)[0].tolist()
        [0.25, -1.0]
    """
    return pipeline(Elementwise(PlainMomentum(b1)), ByCurvature(ClippedNewton(b2, eps, rho)))


@public
def sophia(
    learning_rate: kinds.Rate,
    b1: kinds.DecayRate = 0.965,
    b2: kinds.DecayRate = 0.99,
    eps: kinds.NonNegative = 1e-15,
    *,
    rho: kinds.NonNegative = 0.04,
    weight_decay: kinds.Rate = 0.0,
    mask: kinds.Mask = None,
    max_grad_norm: kinds.OptionalLimit = None,
    layout: kinds.AnyLayout = None,
    shard_axes: kinds.ShardAxes = None,
) -> Transformation:
    """A clipped second-order optimizer: `w ← w - η(clip(m/(rho·max(h, 0) + eps), -1, 1) + λw)`.

    `update` needs `hessian_diag`, from `value_grad_and_gauss_newton_diag`. `None` keeps the running
    estimate `h`. Before the first estimate, the step is the sign of `m`. Given the loss as `value_fn`
    instead, it makes Hutchinson's estimate itself.
    See Liu et al., [Sophia](https://github.com/Liuhong99/Sophia).

    Args:
        learning_rate: The learning rate `η`: a number >= 0, a schedule, a `by_path` rule or a pytree.
        b1: Decay rate of the momentum `m`, the gradient's exponential moving average, in [0, 1).
        b2: Decay rate of the curvature's average `h`, in [0, 1). It counts estimates, not steps.
        eps: Added to the denominator.
        rho: The weight of the curvature. A larger one clips fewer elements.
        weight_decay: The weight decay `λ`: a number >= 0, a schedule, a `by_path` rule or a pytree.
        mask: The leaves that get weight decay. By default, all do.
        max_grad_norm: Turns on gradient clipping, to this global norm. It scales `hessian_diag` alike.
        layout: What each leaf is: a `Layout` from `trace_layout`, optax's dimension numbers, or `"names"`.
        shard_axes: How the parameters are sharded inside `shard_map`.

    Examples:
        >>> tx = ox.sophia(0.5)
        >>> float(tx.update(3.0, tx.init(1.0), 1.0, hessian_diag=None)[0])
        -0.5
    """
    return pipeline(
        clipping(max_grad_norm, shard_axes),
        Elementwise(PlainMomentum(b1)),
        ByCurvature(ClippedNewton(b2, eps, rho)),
        Decay(weight_decay, mask),
        Descend(learning_rate),
    )
