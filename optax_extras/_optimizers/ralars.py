"""RaLars."""

from optax_extras._core.options import mask_option
from optax_extras._core.stage import Transformation, chain, public
from optax_extras._core.types import PerLeaf, Scalar, ScalarOrSchedule
from optax_extras._optimizers.common import optional_clipping
from optax_extras._transforms.rectified_adam import scale_by_rectified_adam
from optax_extras._transforms.scaling import scale_by_learning_rate
from optax_extras._transforms.trust_ratio import scale_by_lars_trust_ratio
from optax_extras._transforms.weight_decay import add_decayed_weights


@public
def ralars(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    *,
    eps_root: Scalar = 0.0,
    force_adaptive_momentum: bool = False,
    scale_clip: tuple[Scalar, Scalar | None] | None = (0.0, 10.0),
    trust_ratio_mask: PerLeaf = None,
    stacked: PerLeaf = None,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: PerLeaf = None,
    max_grad_norm: Scalar | None = None,
    shard_axes: PerLeaf = None,
) -> Transformation:
    """RAdam's step plus decay, `u`, scaled as in LARS: `w ← w - η·clip(‖w‖)/‖u‖·u`.

    This is Holocron's RaLars. See Liu et al., [RAdam](https://arxiv.org/abs/1908.03265), and
    You et al., [LARS](https://arxiv.org/abs/1708.03888).

    Args:
        learning_rate: `η`: a number >= 0, or a schedule.
        b1: Decay rate of the gradient's average `m`, in [0, 1).
        b2: Decay rate of the squared gradient's average `v`, in [0, 1).
        eps: Added to the square root.
        eps_root: Added under the square root; keeps derivatives of the step finite.
        force_adaptive_momentum: Take Adam's step, not plain momentum, before rectification starts.
        scale_clip: The bounds of the weight norm; an upper bound of `None` lifts the cap.
        trust_ratio_mask: The leaves that get a trust ratio; by default all.
        stacked: The number of leading axes that index layers. Each layer gets its own ratio.
        weight_decay: `λ`: a number >= 0, or a schedule.
        mask: The leaves that decay; by default all.
        max_grad_norm: Clip the gradient to this global norm first.
        shard_axes: How the parameters are split inside `shard_map`.

    Examples:
        >>> tx = ox.ralars(1.0)
        >>> params = jnp.array([30.0, 40.0])
        >>> updates, state = tx.update(jnp.ones(2), tx.init(params), params)
        >>> [round(update, 3) for update in updates.tolist()]
        [-7.071, -7.071]
    """
    trusted = mask_option(trust_ratio_mask, "trust_ratio_mask", stacked)
    return chain(
        optional_clipping(max_grad_norm, shard_axes),
        scale_by_rectified_adam(
            b1, b2, eps, eps_root=eps_root, force_adaptive_momentum=force_adaptive_momentum
        ),
        add_decayed_weights(weight_decay, mask_option(mask, stacked=stacked)),
        scale_by_lars_trust_ratio(scale_clip, mask=trusted, stacked=stacked, shard_axes=shard_axes),
        scale_by_learning_rate(learning_rate),
    )
