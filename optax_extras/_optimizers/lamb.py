"""LAMB."""

from optax_extras._core import checks
from optax_extras._core.options import mask_option
from optax_extras._core.stage import Transformation, chain, public
from optax_extras._core.types import PerLeaf, Scalar, ScalarOrSchedule
from optax_extras._optimizers.common import optional_clipping
from optax_extras._transforms.adam import scale_by_adam
from optax_extras._transforms.mindspore_lamb import scale_by_mindspore_lamb
from optax_extras._transforms.scaling import scale_by_learning_rate
from optax_extras._transforms.trust_ratio import Layers, ratio_bounds, scale_by_lamb_trust_ratio
from optax_extras._transforms.weight_decay import add_decayed_weights


@public
def lamb(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-6,
    *,
    eps_root: Scalar = 0.0,
    min_ratio: Scalar = 0.0,
    max_ratio: Scalar | None = 10.0,
    trust_ratio_mask: PerLeaf = None,
    stacked: PerLeaf = None,
    convention: str = "paper",
    weight_decay: ScalarOrSchedule = 0.0,
    mask: PerLeaf = None,
    max_grad_norm: Scalar | None = None,
    shard_axes: PerLeaf = None,
) -> Transformation:
    """AdamW's step `u`, scaled layer by layer: `w ← w - η·clip(‖w‖/‖u‖)·u`.

    See You et al., [LAMB](https://arxiv.org/abs/1904.00962).

    Args:
        learning_rate: `η`: a number >= 0, or a schedule.
        b1: Decay rate of the gradient's average `m`, in [0, 1).
        b2: Decay rate of the squared gradient's average `v`, in [0, 1).
        eps: Added to the square root.
        eps_root: Added under the square root; keeps derivatives of the step finite.
        min_ratio: The smallest trust ratio.
        max_ratio: The largest trust ratio, or `None` for no cap, as in optax.
        trust_ratio_mask: The leaves that get a trust ratio; by default all.
        stacked: The number of leading axes that index layers. Each layer gets its own ratio.
        convention: `"paper"`, or `"mindspore"`: the ratio's `u` has `eps` under the root, and
            the ratio is 1 where the gradient is 0.
        weight_decay: `λ`: a number >= 0, or a schedule.
        mask: The leaves that decay; by default all.
        max_grad_norm: Clip the gradient to this global norm first.
        shard_axes: How the parameters are split inside `shard_map`.

    Examples:
        >>> tx = ox.lamb(1.0, stacked=True)
        >>> params = jnp.array([[3.0, 4.0], [0.3, 0.4]])
        >>> updates, state = tx.update(jnp.ones((2, 2)), tx.init(params), params)
        >>> [round(update, 3) for update in updates[:, 0].tolist()]
        [-3.536, -0.354]
    """
    decay = add_decayed_weights(weight_decay, mask_option(mask, stacked=stacked))
    trusted = mask_option(trust_ratio_mask, "trust_ratio_mask", stacked)
    if checks.choice("convention", convention, ("paper", "mindspore")) == "paper":
        direction = [
            scale_by_adam(b1, b2, eps, eps_root=eps_root),
            decay,
            scale_by_lamb_trust_ratio(
                min_ratio, max_ratio, mask=trusted, stacked=stacked, shard_axes=shard_axes
            ),
        ]
    else:
        bounds, layers = ratio_bounds(min_ratio, max_ratio), Layers(trusted, stacked, shard_axes)
        direction = [scale_by_mindspore_lamb(b1, b2, eps, eps_root, decay, bounds, layers)]
    return chain(
        optional_clipping(max_grad_norm, shard_axes), *direction, scale_by_learning_rate(learning_rate)
    )
