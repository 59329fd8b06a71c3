"""AdamW."""

from typing import Any

from optax_extras._core.stage import Transformation, chain, public
from optax_extras._core.types import PerLeaf, Scalar, ScalarOrSchedule
from optax_extras._optimizers.common import optional_clipping
from optax_extras._transforms.adam import scale_by_adam
from optax_extras._transforms.scaling import scale_by_learning_rate, unscale
from optax_extras._transforms.weight_decay import add_decayed_weights


@public
def adamw(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    *,
    eps_root: Scalar = 0.0,
    mu_dtype: Any = None,
    loss_scale: Scalar = 1.0,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: PerLeaf = None,
    max_grad_norm: Scalar | None = None,
    shard_axes: PerLeaf = None,
) -> Transformation:
    """Adam with decoupled weight decay: `w ← w - η(m̂/(√v̂ + eps) + λw)`.

    See Loshchilov and Hutter, [AdamW](https://arxiv.org/abs/1711.05101). Unlike optax's
    and PyTorch's, it does not decay unless asked to.

    Args:
        learning_rate: `η`: a number >= 0, or a schedule.
        b1: Decay rate of the gradient's average `m`, in [0, 1).
        b2: Decay rate of the squared gradient's average `v`, in [0, 1).
        eps: Added to the square root.
        eps_root: Added under the square root; keeps derivatives of the step finite.
        mu_dtype: Dtype in which `m` is stored. By default at least float32.
        loss_scale: The fixed factor that the loss was multiplied by. It is removed before clipping.
        weight_decay: `λ`: a number >= 0, or a schedule.
        mask: The leaves that decay; by default all.
        max_grad_norm: Clip the gradient to this global norm first.
        shard_axes: How the parameters are split inside `shard_map`.

    Examples:
        >>> tx = ox.adamw(0.1, weight_decay=0.5)
        >>> params = jnp.array([1.0, 2.0])
        >>> updates, state = tx.update(jnp.ones(2), tx.init(params), params)
        >>> [round(weight, 4) for weight in optax.apply_updates(params, updates).tolist()]
        [0.85, 1.8]
    """
    return chain(
        unscale(loss_scale),
        optional_clipping(max_grad_norm, shard_axes),
        scale_by_adam(b1, b2, eps, eps_root=eps_root, mu_dtype=mu_dtype),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )
