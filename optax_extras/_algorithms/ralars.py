"""RAdam, LARS's trust ratio, and RaLars."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, TypeAlias

import jax
import jax.numpy as jnp

from optax_extras._algorithms.adamw import Adam
from optax_extras._base import checks
from optax_extras._base.types import Scalar
from optax_extras._engine import Transformation, kinds, public
from optax_extras._engine.elementwise import Elementwise
from optax_extras._numerics.averages import divide, log_decay, root, safe_sqrt
from optax_extras._numerics.dtypes import cast, like
from optax_extras._stages.clipping import clipping
from optax_extras._stages.descent import Decay, Descend
from optax_extras._stages.trust_ratio import Layerwise, TrustRatio


def _langevin(x: jax.Array) -> jax.Array:
    """coth(x) - 1/x for x <= 1, by its continued fraction: exact in float64 at this depth."""
    tail = jnp.full_like(x, 19)
    for odd in range(17, 1, -2):
        tail = odd + x * x / tail
    return x / tail


def _sample_sizes(b2: Scalar, t: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The paper's rho at step `t`, and its limit."""
    half_rate, limit = -log_decay(b2, t.dtype) / 2, cast(2 / (1 - b2) - 1, t.dtype)
    elapsed = t * half_rate
    late = limit - 2 * t * jnp.exp(-2 * elapsed) / -jnp.expm1(-2 * elapsed)
    # Early on, that formula subtracts two numbers near `limit` to get one near `t`, and float32
    # keeps no digit of it. This is the same quantity with the large terms cancelled on paper.
    early = t + _langevin(jnp.minimum(half_rate, 1)) - t * _langevin(jnp.minimum(elapsed, 1))
    return jnp.where(elapsed < 1, early, late), limit


class RectifiedAdam(Adam):
    threshold: Scalar
    always_adaptive: Any

    def factors(self, t: jax.Array) -> tuple[jax.Array, ...]:
        (first, second), (rho, limit) = super().factors(t), _sample_sizes(self.b2, t)
        rectified = (rho > self.threshold) & (limit > 4)
        # Equal stand-ins make r exactly 1, and keep NaN out of the branch that is not taken.
        rho, limit = jnp.where(rectified, rho, 5), jnp.where(rectified, limit, 5)
        r = jnp.sqrt((rho - 4) / (limit - 4) * (rho - 2) / (limit - 2) * limit / rho)
        # Without adaptation, 0·v + 1 under the root and no eps leave m̂ as it is.
        adaptive = rectified | self.always_adaptive
        eps_root, eps = cast(self.eps_root, t.dtype), cast(self.eps, t.dtype)
        return (
            r * first,
            jnp.where(adaptive, second, 0),
            jnp.where(adaptive, eps_root, 1),
            jnp.where(adaptive, eps, 0),
        )

    def direction(self, new: Any, g: jax.Array, factors: Sequence[jax.Array]) -> jax.Array:
        first, second, eps_root, eps = factors
        return divide(new.mu * first, root(new.nu * second, eps_root), eps)


def lars_ratio(weight_squares: jax.Array, update_squares: jax.Array, low: Scalar, high: Scalar) -> jax.Array:
    """clip(‖w‖)/‖u‖, or 1 if either of those is 0."""
    scale = jnp.clip(safe_sqrt(weight_squares), like(low, weight_squares), like(high, weight_squares))
    defined = (scale != 0) & (update_squares != 0)
    return jnp.where(defined, scale, 1) / jnp.sqrt(jnp.where(defined, update_squares, 1))


def _read_bounds(name: str, given: Any) -> tuple[Scalar, Scalar]:
    pair = (0.0, 10.0) if given is None else given
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"`{name}` must be a pair (low, high), got {given!r}.")
    low = checks.NON_NEGATIVE(f"{name}[0]", pair[0])
    high = checks.LIMIT(f"{name}[1]", math.inf if pair[1] is None else pair[1])
    checks.ordered(f"{name}[0]", low, f"{name}[1]", high)
    return low, high


Bounds: TypeAlias = Annotated[tuple[Scalar, Scalar | None] | None, _read_bounds]


@public
def scale_by_rectified_adam(
    b1: kinds.DecayRate = 0.9,
    b2: kinds.DecayRate = 0.999,
    eps: kinds.NonNegative = 1e-8,
    *,
    eps_root: kinds.NonNegative = 0.0,
    threshold: Annotated[Scalar, checks.Range(4)] = 4.0,
    force_adaptive_momentum: kinds.Flag = False,
) -> Transformation:
    """Rescales updates as RAdam does: Adam, damped in the first steps as a warmup would damp it.

    With `ρ∞ = 2/(1-b2) - 1` and `ρ = ρ∞ - 2t·b2ᵗ/(1-b2ᵗ)`, the update is `r·m̂/(√v̂ + eps)` once
    `ρ > threshold`, where `r = √[(ρ-4)(ρ-2)ρ∞ / ((ρ∞-4)(ρ∞-2)ρ)]`. Until then it is `m̂`.
    See Liu et al., [RAdam](https://arxiv.org/abs/1908.03265).

    Args:
        b1: Decay rate of `m`, in [0, 1).
        b2: Decay rate of `v`, in [0, 1).
        eps: Added to the square root.
        eps_root: Added under the square root.
        threshold: At least 4, the paper's value. PyTorch uses 5.
        force_adaptive_momentum: Take Adam's step, not `m̂`, until the threshold is passed.

    Examples:
        >>> tx = ox.scale_by_rectified_adam()
        >>> grads = jnp.array([3.0])
        >>> print(tx.update(grads, tx.init(grads))[0].round(4))
        [3.]
    """
    return Elementwise(
        RectifiedAdam(b1, b2, eps, eps_root, None, threshold, force_adaptive_momentum)
    ).transformation()


@public
def scale_by_lars_trust_ratio(
    scale_clip: Bounds = (0.0, 10.0),
    *,
    mask: kinds.Mask = None,
    stacked: kinds.Stacked = None,
    layout: kinds.AnyLayout = None,
    shard_axes: kinds.ShardAxes = None,
) -> Transformation:
    """Scales each layer's update `u` by `clip(‖w‖)/‖u‖`, or by 1 if either of those is 0.

    Args:
        scale_clip: The bounds of the weight norm; an upper bound of `None` lifts the cap.
            As in Holocron, `scale_clip=None` means the default.
        mask: The leaves to scale; the others pass unchanged.
        stacked: The axes that index layers or experts, as a tuple or a number of leading axes. Each layer
            gets its own ratio.
        layout: What each leaf is: a `Layout` from `trace_layout`, optax's dimension numbers, or `"names"`.
        shard_axes: How the parameters are sharded inside `shard_map`.

    Examples:
        >>> tx = ox.scale_by_lars_trust_ratio()
        >>> params = jnp.array([30.0, 40.0])
        >>> tx.update(jnp.array([3.0, 4.0]), tx.init(params), params)[0].tolist()
        [6.0, 8.0]
    """
    return TrustRatio(lars_ratio, scale_clip, mask, stacked, shard_axes).transformation()


@public
def ralars(
    learning_rate: kinds.Rate,
    b1: kinds.DecayRate = 0.9,
    b2: kinds.DecayRate = 0.999,
    eps: kinds.NonNegative = 1e-8,
    *,
    eps_root: kinds.NonNegative = 0.0,
    force_adaptive_momentum: kinds.Flag = False,
    scale_clip: Bounds = (0.0, 10.0),
    trust_ratio_mask: kinds.Mask = None,
    stacked: kinds.Stacked = None,
    weight_decay: kinds.Rate = 0.0,
    mask: kinds.Mask = None,
    max_grad_norm: kinds.OptionalLimit = None,
    layout: kinds.AnyLayout = None,
    shard_axes: kinds.ShardAxes = None,
) -> Transformation:
    """RAdam's step plus weight decay, `u`, scaled as in LARS: `w ← w - η·clip(‖w‖)/‖u‖·u`.

    This is Holocron's RaLars, but the ratio is 1 where `u` is nothing but weight decay.
    See Liu et al., [RAdam](https://arxiv.org/abs/1908.03265), and You et al., [LARS](https://arxiv.org/abs/1708.03888).

    Args:
        learning_rate: The learning rate `η`: a number >= 0, a schedule, a `by_path` rule or a pytree.
        b1: Decay rate of the momentum `m`, the gradient's exponential moving average, in [0, 1).
        b2: Decay rate of the second moment `v`, in [0, 1).
        eps: Added to the square root.
        eps_root: Added under the square root, to keep derivatives of the step finite.
        force_adaptive_momentum: Take Adam's step, not plain momentum, before rectification starts.
        scale_clip: The bounds of the weight norm; an upper bound of `None` lifts the cap.
        trust_ratio_mask: The leaves that get a trust ratio; by default all.
        stacked: The axes that index layers or experts, as a tuple or a number of leading axes. Each layer
            gets its own ratio.
        weight_decay: The weight decay `λ`: a number >= 0, a schedule, a `by_path` rule or a pytree.
        mask: The leaves that get weight decay. By default, all do.
        max_grad_norm: Turns on gradient clipping, to this global norm.
        layout: What each leaf is: a `Layout` from `trace_layout`, optax's dimension numbers, or `"names"`.
        shard_axes: How the parameters are sharded inside `shard_map`.

    Examples:
        >>> tx = ox.ralars(1.0)
        >>> params = jnp.array([30.0, 40.0])
        >>> updates, state = tx.update(jnp.ones(2), tx.init(params), params)
        >>> [round(update, 3) for update in updates.tolist()]
        [-7.071, -7.071]
    """
    stages = (
        clipping(max_grad_norm, shard_axes),
        Elementwise(RectifiedAdam(b1, b2, eps, eps_root, None, 4.0, force_adaptive_momentum)),
        Decay(weight_decay, mask, stacked),
        TrustRatio(lars_ratio, scale_clip, trust_ratio_mask, stacked, shard_axes),
        Descend(learning_rate),
    )
    return Layerwise(stages).transformation()
