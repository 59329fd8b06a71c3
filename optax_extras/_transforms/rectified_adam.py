"""RAdam's direction."""

import jax
import jax.numpy as jnp
import numpy as np

from optax_extras._core import checks, moments
from optax_extras._core.dtypes import cast, like
from optax_extras._core.kernels import computed_once
from optax_extras._core.leaves import Step
from optax_extras._core.stage import Transformation, public, transformation
from optax_extras._core.types import Scalar
from optax_extras._transforms.adam import ScaleByAdamState, advance_moments, init_moments, set_direction


def _langevin(x: jax.Array) -> jax.Array:
    """coth(x) - 1/x for x <= 1, by its continued fraction: exact in float64 at this depth."""
    tail = jnp.full_like(x, 19)
    for odd in range(17, 1, -2):
        tail = odd + x * x / tail
    return x / tail


def _sample_sizes(b2: Scalar, count: jax.Array, dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
    """The paper's rho at step `count`, and its limit."""
    steps, half_rate = count.astype(dtype), -moments.log_decay(b2, dtype) / 2
    limit = cast(2 / (1 - b2) - 1, dtype)
    elapsed = steps * half_rate
    late = limit - 2 * steps * jnp.exp(-2 * elapsed) / -jnp.expm1(-2 * elapsed)
    # Early on, that formula subtracts two numbers near `limit` to get one near `steps`, and float32
    # keeps no digit of it. This is the same quantity with the large terms cancelled on paper.
    early = steps + _langevin(jnp.minimum(half_rate, 1)) - steps * _langevin(jnp.minimum(elapsed, 1))
    return jnp.where(elapsed < 1, early, late), limit


@public
def scale_by_rectified_adam(
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    *,
    eps_root: Scalar = 0.0,
    threshold: Scalar = 4.0,
    force_adaptive_momentum: bool = False,
) -> Transformation:
    """Rescales updates as RAdam does: Adam, damped while its variance estimate is young.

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
    b1, b2 = checks.number("b1", b1, checks.DECAY_RATE), checks.number("b2", b2, checks.DECAY_RATE)
    eps, eps_root = checks.epsilons(eps, eps_root)
    threshold = checks.number("threshold", threshold, checks.Range(4))
    forced = checks.flag("force_adaptive_momentum", force_adaptive_momentum)

    def advance(step: Step, state: ScaleByAdamState) -> ScaleByAdamState:
        now, state = advance_moments(step, state, b1, b2)
        rho, limit = _sample_sizes(b2, now.count, step.scalar_dtype)
        rectified = (rho > like(threshold, rho)) & (limit > 4)
        # Equal stand-ins make r exactly 1, and keep NaN out of the branch that is not taken.
        rho, limit = jnp.where(rectified, rho, 5), jnp.where(rectified, limit, 5)
        r = jnp.sqrt((rho - 4) / (limit - 4) * (rho - 2) / (limit - 2) * limit / rho)

        # Without adaptation, 0·v + 1 under the root and no eps leave m̂ as it is.
        adaptive, (first, second) = rectified | forced, now.corrections
        scalars = (
            r * first,
            jnp.where(adaptive, second, 0),
            jnp.where(adaptive, cast(eps_root, r.dtype), 1),
            jnp.where(adaptive, cast(eps, r.dtype), 0),
        )

        def direction(index: int, *factors: jax.Array) -> jax.Array:
            return moments.adaptive_step(now.mu[index], now.nu[index], *factors)

        set_direction(step, direction, *(computed_once(scalar, now.count) for scalar in scalars))
        return state

    return transformation(init_moments, advance)
