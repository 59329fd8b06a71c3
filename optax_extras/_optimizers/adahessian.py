"""AdaHessian."""

from optax_extras._core import checks
from optax_extras._core.options import mask_option
from optax_extras._core.stage import Transformation, chain, public
from optax_extras._core.types import PerLeaf, Scalar, ScalarOrSchedule
from optax_extras._optimizers.common import optional_clipping
from optax_extras._transforms.hutchinson import precondition, still_until_first_estimate
from optax_extras._transforms.momentum import scale_by_momentum
from optax_extras._transforms.scaling import scale_by_learning_rate
from optax_extras._transforms.spatial_average import SpatialAverage
from optax_extras._transforms.weight_decay import add_decayed_weights


@public
def adahessian(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-4,
    *,
    eps_root: Scalar = 0.0,
    hessian_power: Scalar = 1.0,
    average_axes: PerLeaf = "flax",
    block_size: int | None = None,
    stacked: PerLeaf = None,
    convention: str = "paper",
    weight_decay: ScalarOrSchedule = 0.0,
    mask: PerLeaf = None,
    max_grad_norm: Scalar | None = None,
    shard_axes: PerLeaf = None,
) -> Transformation:
    """Momentum divided by the running curvature: `w ← w - η(m̂/((√ŝ)^k + eps) + λw)`.

    `update` needs `hessian_diag`, from `value_grad_and_hessian_diag`. `None` reuses the running
    estimate, and gives zero updates before the first. `hutchinson_precondition` defines `ŝ`.
    See Yao et al., [AdaHessian](https://arxiv.org/abs/2006.00719).

    Args:
        learning_rate: `η`: a number >= 0, or a schedule.
        b1: Decay rate of the gradient's average `m`, in [0, 1).
        b2: Decay rate of the squared curvature's average `s`, in [0, 1).
        eps: Added to the denominator.
        eps_root: Added under the square root; keeps derivatives of the step finite.
        hessian_power: `k`, in [0, 1].
        average_axes: The axes over which curvature is averaged: a tuple, `None`, or the
            layout `"flax"` or `"torch"` (Equinox too).
        block_size: Average rank-2 leaves in C-order runs of this length instead.
        stacked: The number of leading axes that index layers.
        convention: `"paper"`, or `"mindspore"`: `eps` is added before the bias correction,
            and `λw` is added to the gradient.
        weight_decay: `λ`: a number >= 0, or a schedule.
        mask: The leaves that decay; by default all.
        max_grad_norm: Clip the gradient to this global norm first.
        shard_axes: How the parameters are split inside `shard_map`.

    Examples:
        >>> derivatives = ox.value_grad_and_hessian_diag(lambda x: 3 * x**2)
        >>> value, grads, diag = derivatives(5.0, key=jax.random.key(0))
        >>> tx = ox.adahessian(1.0)
        >>> updates, state = tx.update(grads, tx.init(5.0), 5.0, hessian_diag=diag)
        >>> round(float(updates), 3)  # Newton's step
        -5.0
    """
    mindspore = checks.choice("convention", convention, ("paper", "mindspore")) == "mindspore"
    averaging = SpatialAverage(average_axes, block_size, stacked, shard_axes)
    decay = add_decayed_weights(weight_decay, mask_option(mask, stacked=stacked))
    newton = [
        scale_by_momentum(b1),
        precondition(b2, eps, eps_root, hessian_power, averaging, correct_eps=mindspore),
    ]
    return still_until_first_estimate(
        chain(
            optional_clipping(max_grad_norm, shard_axes),
            *([decay, *newton] if mindspore else [*newton, decay]),
            scale_by_learning_rate(learning_rate),
        )
    )
