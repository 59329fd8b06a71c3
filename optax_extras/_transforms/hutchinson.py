"""Division by the running curvature."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_extras._core import checks, moments
from optax_extras._core.dtypes import abs_squared, cast, like, real_dtype
from optax_extras._core.kernels import computed_once
from optax_extras._core.leaves import Leaves, Step
from optax_extras._core.stage import Transformation, public, stage_of, transformation
from optax_extras._core.states import stage_states
from optax_extras._core.types import PerLeaf, PyTree, Scalar
from optax_extras._transforms.spatial_average import SpatialAverage


class HutchinsonState(NamedTuple):
    """Estimates seen (not steps taken), and the running average of their square."""

    count: jax.Array  # type: ignore[assignment]
    nu: PyTree


def _advance_average(step: Step, b2: Scalar, count: jax.Array, old: jax.Array, mean: jax.Array) -> jax.Array:
    new = step.commit(moments.average(b2, old, abs_squared(cast(mean, old.dtype))), old)
    if mean.shape == old.shape:
        return new
    # With so small a second operand, XLA would redo this average for the update, and so keep
    # a copy of the old one.
    new = computed_once(new, count)
    return new if step.gate is None else step.gate.settle(new, old)


def precondition(
    b2: Scalar,
    eps: Scalar,
    eps_root: Scalar,
    hessian_power: Scalar,
    averaging: SpatialAverage,
    *,
    correct_eps: bool = False,
) -> Transformation:
    """`hutchinson_precondition`; with `correct_eps`, eps is bias-corrected too, as in MindFlow."""
    b2 = checks.number("b2", b2, checks.DECAY_RATE)
    eps, eps_root = checks.epsilons(eps, eps_root)
    power = checks.number("hessian_power", hessian_power, checks.Range(0, 1, "[]"))

    def root(value: jax.Array) -> jax.Array:
        return jnp.sqrt(value) if isinstance(power, float) and power == 1 else value ** like(power / 2, value)

    def init(leaves: Leaves) -> HutchinsonState:
        averaging.neighbourhoods(leaves)
        return HutchinsonState(leaves.counter(), leaves.zeros(real_dtype))

    def advance(step: Step, state: HutchinsonState) -> HutchinsonState:
        estimates, count, nu = step.curvature(), state.count, step.take(state.nu)
        if estimates is not None:
            count = jnp.asarray(optax.safe_increment(count))
            nu = [
                _advance_average(step, b2, count, old, neighbourhood.mean(jnp.abs(estimate)))
                for neighbourhood, estimate, old in zip(
                    averaging.neighbourhoods(step), estimates, nu, strict=True
                )
            ]
            state = HutchinsonState(step.commit(count, state.count), step.put(state.nu, nu))
        correction = moments.bias_correction(b2, jnp.maximum(count, 1), step.scalar_dtype)
        margin = like(eps, correction) * root(correction) if correct_eps else eps

        def divide(index: int, update: jax.Array) -> jax.Array:
            return moments.divide(update, root(moments.corrected(nu[index], correction, eps_root)), margin)

        step.map(divide)
        _wait_for_an_estimate(step, state)
        return state

    return transformation(init, advance)


def _wait_for_an_estimate(step: Step, state: HutchinsonState) -> None:
    if step.extra["hessian_diag"] is None:
        step.map(lambda _, update: jnp.where(state.count > 0, update, 0))


def still_until_first_estimate(tx: Transformation) -> Transformation:
    """Keeps a chain's later stages, such as weight decay, from moving before there is curvature."""
    stage = stage_of(tx)

    def advance(step: Step, state: PyTree) -> PyTree:
        state = stage.advance(step, state)
        _wait_for_an_estimate(step, next(s for s in stage_states(state) if isinstance(s, HutchinsonState)))
        return state

    return transformation(stage.init, advance)


@public
def hutchinson_precondition(
    b2: Scalar = 0.999,
    eps: Scalar = 1e-4,
    *,
    eps_root: Scalar = 0.0,
    hessian_power: Scalar = 1.0,
    average_axes: PerLeaf = "flax",
    block_size: int | None = None,
    stacked: PerLeaf = None,
    shard_axes: PerLeaf = None,
) -> Transformation:
    """Divides updates by the running curvature: `u / ((√ŝ)^hessian_power + eps)`.

    `ŝ` is the bias-corrected running average of `h²`, and `h` the spatial mean of
    `abs(hessian_diag)`. `update` needs the argument `hessian_diag`; `None` reuses `ŝ`,
    and gives zero updates before the first estimate.

    Args:
        b2: Decay rate of `s`, in [0, 1). It counts estimates, not steps.
        eps: Added to the denominator.
        eps_root: Added under the square root.
        hessian_power: In [0, 1]: from no preconditioning to Newton's.
        average_axes: The axes of the spatial mean: a tuple, `None`, or the layout `"flax"`
            or `"torch"` (Equinox too). Ranks 0 and 1 are never averaged.
        block_size: Average rank-2 leaves in C-order runs of this length instead.
        stacked: The number of leading axes that index layers. Axes and ranks count after them.
        shard_axes: How the parameters are split inside `shard_map`.

    Examples:
        >>> tx = ox.hutchinson_precondition(eps=0.0, block_size=2)
        >>> grads, diag = jnp.full((1, 4), 6.0), jnp.array([[1.0, 3.0, 5.0, 7.0]])
        >>> print(tx.update(grads, tx.init(grads), hessian_diag=diag)[0].round(4))
        [[3. 3. 1. 1.]]
    """
    return precondition(
        b2, eps, eps_root, hessian_power, SpatialAverage(average_axes, block_size, stacked, shard_axes)
    )
