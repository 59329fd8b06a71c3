"""Everything that a config can name."""

from collections.abc import Callable

from optax_extras._core.stage import Transformation
from optax_extras._optimizers.adahessian import adahessian
from optax_extras._optimizers.adamw import adamw
from optax_extras._optimizers.adan import adan
from optax_extras._optimizers.lamb import lamb
from optax_extras._optimizers.ralars import ralars
from optax_extras._sparse import sparse_adan
from optax_extras._transforms.adam import scale_by_adam
from optax_extras._transforms.adan import scale_by_adan
from optax_extras._transforms.clipping import clip_by_global_norm
from optax_extras._transforms.hutchinson import hutchinson_precondition
from optax_extras._transforms.rectified_adam import scale_by_rectified_adam
from optax_extras._transforms.trust_ratio import scale_by_lamb_trust_ratio, scale_by_lars_trust_ratio
from optax_extras._transforms.weight_decay import add_decayed_weights, scale_by_proximal_step
from optax_extras._wrappers.accumulate import accumulate
from optax_extras._wrappers.bfloat16_state import with_bfloat16_state
from optax_extras._wrappers.loss_scale import with_dynamic_loss_scale
from optax_extras._wrappers.master_weights import with_master_weights
from optax_extras._wrappers.skip_nonfinite import skip_nonfinite

VERSION = 1

_FACTORIES: tuple[Callable[..., Transformation], ...] = (
    adahessian,
    adamw,
    adan,
    lamb,
    ralars,
    sparse_adan,
    add_decayed_weights,
    clip_by_global_norm,
    hutchinson_precondition,
    scale_by_adam,
    scale_by_adan,
    scale_by_lamb_trust_ratio,
    scale_by_lars_trust_ratio,
    scale_by_proximal_step,
    scale_by_rectified_adam,
    accumulate,
    skip_nonfinite,
    with_bfloat16_state,
    with_dynamic_loss_scale,
    with_master_weights,
)
FACTORIES = {factory.__name__: factory for factory in _FACTORIES}

PER_LEAF = ("mask", "trust_ratio_mask", "stacked", "average_axes", "shard_axes")
