"""Adan."""

from optax_extras._core import checks
from optax_extras._core.stage import Transformation, chain, public
from optax_extras._core.types import PerLeaf, Scalar, ScalarOrSchedule
from optax_extras._optimizers.common import optional_clipping
from optax_extras._transforms.adan import scale_by_adan
from optax_extras._transforms.scaling import scale_by_learning_rate
from optax_extras._transforms.weight_decay import add_decayed_weights, scale_by_proximal_step


@public
def adan(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.98,
    b2: Scalar = 0.92,
    b3: Scalar = 0.99,
    eps: Scalar = 1e-8,
    *,
    eps_root: Scalar = 0.0,
    proximal: bool = True,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: PerLeaf = None,
    max_grad_norm: Scalar | None = None,
    shard_axes: PerLeaf = None,
) -> Transformation:
    """Adaptive Nesterov momentum: `w ← (w - ηu)/(1 + ηλ)`, with `u` from `scale_by_adan`.

    See Xie et al., [Adan](https://arxiv.org/abs/2208.06677). To restart, call `init` again.

    Args:
        learning_rate: `η`: a number >= 0, or a schedule.
        b1: Decay rate of the gradient's average, in [0, 1).
        b2: Decay rate of the average of the gradient's change, in [0, 1).
        b3: Decay rate of the second moment, in [0, 1).
        eps: Added to the square root.
        eps_root: Added under the square root; keeps derivatives of the step finite.
        proximal: If false, decay as AdamW does: `w ← w - η(u + λw)`.
        weight_decay: `λ`: a number >= 0, or a schedule.
        mask: The leaves that decay; by default all.
        max_grad_norm: Clip the gradient to this global norm first.
        shard_axes: How the parameters are split inside `shard_map`.

    Examples:
        >>> tx = ox.adan(0.1, weight_decay=0.5)
        >>> updates, state = tx.update(0.0, tx.init(1.0), 1.0)
        >>> round(1.0 + float(updates), 5)
        0.95238
    """
    if checks.flag("proximal", proximal):
        descend = [scale_by_proximal_step(learning_rate, weight_decay, mask)]
    else:
        descend = [add_decayed_weights(weight_decay, mask), scale_by_learning_rate(learning_rate)]
    return chain(
        optional_clipping(max_grad_norm, shard_axes),
        scale_by_adan(b1, b2, b3, eps, eps_root=eps_root),
        *descend,
    )
