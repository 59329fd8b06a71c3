"""AdamW, Adan, LAMB, RaLars and AdaHessian for optax, step for step with their original code."""

from optax_extras._config import from_config, get_config, schedule
from optax_extras._core.rows import SparseRows
from optax_extras._core.rules import by_path, weights_only
from optax_extras._curvature.estimator import value_grad_and_hessian_diag
from optax_extras._diagnostics import diagnostics
from optax_extras._optimizers.adahessian import adahessian
from optax_extras._optimizers.adamw import adamw
from optax_extras._optimizers.adan import adan
from optax_extras._optimizers.lamb import lamb
from optax_extras._optimizers.ralars import ralars
from optax_extras._sparse import apply_updates, sparse_adan
from optax_extras._transforms.adam import scale_by_adam
from optax_extras._transforms.adan import scale_by_adan
from optax_extras._transforms.clipping import clip_by_global_norm
from optax_extras._transforms.hutchinson import hutchinson_precondition
from optax_extras._transforms.rectified_adam import scale_by_rectified_adam
from optax_extras._transforms.trust_ratio import scale_by_lamb_trust_ratio, scale_by_lars_trust_ratio
from optax_extras._transforms.weight_decay import add_decayed_weights, scale_by_proximal_step
from optax_extras._wrappers.accumulate import accumulate
from optax_extras._wrappers.bfloat16_state import with_bfloat16_state
from optax_extras._wrappers.loss_scale import get_loss_scale, with_dynamic_loss_scale
from optax_extras._wrappers.master_weights import with_master_weights
from optax_extras._wrappers.skip_nonfinite import skip_nonfinite

__version__ = "0.1.0"

__all__ = [
    "SparseRows",
    "accumulate",
    "adahessian",
    "adamw",
    "adan",
    "add_decayed_weights",
    "apply_updates",
    "by_path",
    "clip_by_global_norm",
    "diagnostics",
    "from_config",
    "get_config",
    "get_loss_scale",
    "hutchinson_precondition",
    "lamb",
    "ralars",
    "scale_by_adam",
    "scale_by_adan",
    "scale_by_lamb_trust_ratio",
    "scale_by_lars_trust_ratio",
    "scale_by_proximal_step",
    "scale_by_rectified_adam",
    "schedule",
    "skip_nonfinite",
    "sparse_adan",
    "value_grad_and_hessian_diag",
    "weights_only",
    "with_bfloat16_state",
    "with_dynamic_loss_scale",
    "with_master_weights",
]
