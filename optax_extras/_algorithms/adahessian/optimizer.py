"""AdaHessian."""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from optax_extras._algorithms.adahessian.spatial_average import AverageAxes, SpatialAverage
from optax_extras._base import checks
from optax_extras._base.types import PyTree, Scalar
from optax_extras._curvature.value_fn import estimate
from optax_extras._engine import Leaves, Step, Transformation, kinds, pipeline, public
from optax_extras._engine.elementwise import Elementwise, MomentRule
from optax_extras._numerics.averages import average, bias_correction, capped, divide, root
from optax_extras._numerics.dtypes import cast, real_dtype
from optax_extras._stages.clipping import clipping
from optax_extras._stages.descent import Decay, Descend
from optax_extras._stages.momentum import Momentum
from optax_extras._state import Moment, Role, state_type

Power: TypeAlias = Annotated[Scalar, checks.Range(0, 1, "[]")]


@state_type(Role.MOMENTS, "AdaHessian", moments={"nu": Moment(squares=True)}, curvature=estimate)
class HutchinsonState(NamedTuple):
    """The number of curvature estimates so far, and the exponential moving average of their square."""

    count: jax.Array  # type: ignore[assignment]
    nu: PyTree


class Curvature(MomentRule):
    """Divides by the running curvature. With `mindspore`, eps is bias-corrected too, as in MindFlow."""

    b2: Scalar
    eps: Scalar
    eps_root: Scalar
    power: Scalar
    mindspore: bool = False

    State, caps_input = HutchinsonState, False  # Its stage does, since a spatial mean may overflow.

    def advance(self, old: Any, h: jax.Array, started: jax.Array) -> tuple[jax.Array, ...]:
        return (average(self.b2, old.nu, h * h),)

    def factors(self, t: jax.Array) -> tuple[jax.Array, ...]:
        correction = bias_correction(self.b2, t)
        return correction, root(correction, power=self.power) * self.eps

    def direction(self, new: Any, g: jax.Array, factors: Sequence[jax.Array]) -> jax.Array:
        correction, corrected_eps = factors
        size = root(new.nu * correction, self.eps_root, self.power)
        if self.mindspore:
            return divide(g, size, corrected_eps)
        # Without any curvature there is no Newton step, and `g / eps` would be thousands of times too long.
        return jnp.where((new.nu == 0) & (self.power > 0), jnp.sign(g), divide(g, size, self.eps))


class Precondition(Elementwise):
    """Advances its rule by the spatial mean of `abs(hessian_diag)`. Nothing moves before the first."""

    averaging: SpatialAverage

    def first_state(self, leaves: Leaves) -> Any:
        self.averaging.check(leaves)
        return super().first_state(leaves)

    def inputs(self, step: Step) -> tuple[list[jax.Array] | None, jax.Array | None]:
        if (estimates := step.curvature()) is None:
            return None, None
        leaves = zip(self.averaging.neighbourhoods(step), estimates, step.updates, strict=True)
        return [
            cast(capped(near.mean(jnp.abs(h))), real_dtype(u.dtype)) for near, h, u in leaves
        ], step.context.estimated

    def advance(self, step: Step, state: Any) -> Any:
        state = super().advance(step, state)
        if step.context.extra["hessian_diag"] is None or step.context.estimated is not None:
            step.move_only_if(jnp.asarray(state.count) > 0)
        return state


@public
def hutchinson_precondition(
    b2: kinds.DecayRate = 0.999,
    eps: kinds.NonNegative = 1e-4,
    *,
    eps_root: kinds.NonNegative = 0.0,
    hessian_power: Power = 1.0,
    average_axes: AverageAxes = "flax",
    block_size: kinds.OptionalCount = None,
    stacked: kinds.Stacked = None,
    layout: kinds.AnyLayout = None,
    shard_axes: kinds.ShardAxes = None,
) -> Transformation:
    """Divides updates by the running curvature: `u / ((√ŝ)^hessian_power + eps)`.

    `ŝ` is the bias-corrected exponential moving average of `h²`, and `h` the spatial mean of
    `abs(hessian_diag)`. `update` needs the loss as `value_fn`, or `hessian_diag`, where `None` reuses `ŝ`
    and gives zero updates before the first estimate. Where `ŝ` is 0, the result is the sign of `u`.

    Args:
        b2: Decay rate of `s`, in [0, 1). It counts estimates, not steps.
        eps: Added to the denominator.
        eps_root: Added under the square root.
        hessian_power: In [0, 1]: from no preconditioning to Newton's.
        average_axes: The axes of the spatial mean: a tuple, `None`, or `"flax"` or `"torch"` to go by
            names. The default yields to `layout`. Ranks 0 and 1 are never averaged.
        block_size: Average rank-2 leaves in C-order runs of this length instead.
        stacked: The axes that index layers or experts, as a tuple or a number of leading axes. Axes and
            ranks count after them.
        layout: What each leaf is: a `Layout` from `trace_layout`, optax's dimension numbers, or `"names"`.
        shard_axes: How the parameters are sharded inside `shard_map`.

    Examples:
        >>> tx = ox.hutchinson_precondition(eps=0.0, block_size=2)
        >>> grads, diag = jnp.full((1, 4), 6.0), jnp.array([[1.0, 3.0, 5.0, 7.0]])
        >>> print(tx.update(grads, tx.init(grads), hessian_diag=diag)[0].round(4))
        [[3. 3. 1. 1.]]
    """
    averaging = SpatialAverage(average_axes, block_size, stacked, shard_axes)
    return Precondition(Curvature(b2, eps, eps_root, hessian_power), averaging).transformation()


@public
def adahessian(
    learning_rate: kinds.Rate,
    b1: kinds.DecayRate = 0.9,
    b2: kinds.DecayRate = 0.999,
    eps: kinds.NonNegative = 1e-4,
    *,
    eps_root: kinds.NonNegative = 0.0,
    hessian_power: Power = 1.0,
    average_axes: AverageAxes = "flax",
    block_size: kinds.OptionalCount = None,
    stacked: kinds.Stacked = None,
    convention: kinds.Convention = "paper",
    weight_decay: kinds.Rate = 0.0,
    mask: kinds.Mask = None,
    max_grad_norm: kinds.OptionalLimit = None,
    layout: kinds.AnyLayout = None,
    shard_axes: kinds.ShardAxes = None,
) -> Transformation:
    """A second-order optimizer that divides momentum by curvature: `w ← w - η(m̂/((√ŝ)^k + eps) + λw)`.

    `update` needs the loss as `value_fn`, or `hessian_diag` from `value_grad_and_hessian_diag`. There `None`
    reuses the running estimate, and gives zero updates before the first.
    `hutchinson_precondition` defines `ŝ`.
    See Yao et al., [AdaHessian](https://arxiv.org/abs/2006.00719).

    Args:
        learning_rate: The learning rate `η`: a number >= 0, a schedule, a `by_path` rule or a pytree.
        b1: Decay rate of the momentum `m`, the gradient's exponential moving average, in [0, 1).
        b2: Decay rate of the squared curvature's average `s`, in [0, 1).
        eps: Added to the denominator.
        eps_root: Added under the square root, to keep derivatives of the step finite.
        hessian_power: `k`, in [0, 1].
        average_axes: The axes over which curvature is averaged: a tuple, `None`, or `"flax"` or `"torch"`
            to go by names. The default yields to `layout`.
        block_size: Average rank-2 leaves in C-order runs of this length instead.
        stacked: The axes that index layers or experts, as a tuple or a number of leading axes.
        convention: `"paper"`, or `"mindspore"`: `eps` is added before the bias correction,
            and `λw` is added to the gradient.
        weight_decay: The weight decay `λ`: a number >= 0, a schedule, a `by_path` rule or a pytree.
        mask: The leaves that get weight decay. By default, all do.
        max_grad_norm: Turns on gradient clipping, to this global norm. It scales `hessian_diag` alike.
        layout: What each leaf is: a `Layout` from `trace_layout`, optax's dimension numbers, or `"names"`.
        shard_axes: How the parameters are sharded inside `shard_map`.

    Examples:
        >>> derivatives = ox.value_grad_and_hessian_diag(lambda x: 3 * x**2)
        >>> value, grads, diag = derivatives(5.0, key=jax.random.key(0))
        >>> tx = ox.adahessian(1.0)
        >>> updates, state = tx.update(grads, tx.init(5.0), 5.0, hessian_diag=diag)
        >>> round(float(updates), 3)  # Newton's step
        -5.0
    """
    mindspore, decay = convention == "mindspore", Decay(weight_decay, mask, stacked)
    averaging = SpatialAverage(average_axes, block_size, stacked, shard_axes)
    newton = (
        Elementwise(Momentum(b1)),
        Precondition(Curvature(b2, eps, eps_root, hessian_power, mindspore), averaging),
    )
    direction = (decay, *newton) if mindspore else (*newton, decay)
    return pipeline(clipping(max_grad_norm, shard_axes), *direction, Descend(learning_rate))
