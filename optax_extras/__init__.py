"""Muon, SOAP, Sophia, AdamW, Adan, LAMB, RaLars and AdaHessian as optax transformations."""

from optax_extras import _old_pickles
from optax_extras._algorithms.adahessian.optimizer import HutchinsonState, adahessian, hutchinson_precondition
from optax_extras._algorithms.adamw import ScaleByAdamState, adamw, scale_by_adam
from optax_extras._algorithms.adan import ScaleByAdanState, adan, scale_by_adan
from optax_extras._algorithms.lamb import lamb, scale_by_lamb_trust_ratio
from optax_extras._algorithms.muon.optimizer import NeuronState, muon, scale_by_muon
from optax_extras._algorithms.muon.orthogonalize import orthogonalize
from optax_extras._algorithms.ralars import ralars, scale_by_lars_trust_ratio, scale_by_rectified_adam
from optax_extras._algorithms.soap.optimizer import ScaleBySoapState, scale_by_soap, soap
from optax_extras._algorithms.sophia import SophiaState, scale_by_sophia, sophia
from optax_extras._algorithms.sparse_adan import SparseAdanState, sparse_adan
from optax_extras._config.reading import from_config
from optax_extras._config.schedules import NamedSchedule, schedule
from optax_extras._config.writing import get_config
from optax_extras._curvature.estimator import value_grad_and_hessian_diag
from optax_extras._curvature.gauss_newton import value_grad_and_gauss_newton_diag
from optax_extras._engine.step import apply_updates
from optax_extras._formats.bfloat16_state import Bfloat16State, with_bfloat16_state
from optax_extras._formats.eight_bits.wrapper import EightBitMoment, EightBitState, with_8bit_state
from optax_extras._formats.master_weights import MasterWeightsState, with_master_weights
from optax_extras._formats.rounded_weights import (
    MasterWeights24State,
    StochasticRoundingState,
    with_stochastic_rounding,
)
from optax_extras._matrices.tracing import trace_layout
from optax_extras._rules.registration import register
from optax_extras._rules.rule import Rule, RuleState, RuleStatisticsState
from optax_extras._stages.clipping import ClipByGlobalNormState, clip_by_global_norm
from optax_extras._stages.descent import (
    ScheduleState,
    add_decayed_weights,
    scale_by_learning_rate,
    scale_by_proximal_step,
)
from optax_extras._stages.momentum import MomentumState
from optax_extras._stages.trust_ratio import TrustRatioState
from optax_extras._switching.migrate import migrate
from optax_extras._tree.layerwise import layerwise_decay
from optax_extras._tree.layout import Layout
from optax_extras._tree.rows import SparseRows
from optax_extras._tree.rules import ByPath, LeafRule, WeightsOnly, by_path, weights_only
from optax_extras._views.describe import describe
from optax_extras._views.description import Description
from optax_extras._views.diagnostics import diagnostics
from optax_extras._wrappers.accumulate import AccumulateState, WindowState, accumulate
from optax_extras._wrappers.composition import chain, partition
from optax_extras._wrappers.exported_weights import get_master_weights
from optax_extras._wrappers.freeze import freeze
from optax_extras._wrappers.loss_scale import DynamicLossScaleState, get_loss_scale, with_dynamic_loss_scale
from optax_extras._wrappers.skipping import GuardState, skip_nonfinite
from optax_extras._wrappers.spikes import SpikeState, skip_spikes
from optax_extras._wrappers.weight_average import WeightAverageState, get_weight_average, with_weight_average

__version__ = "0.4.0"

__all__ = [
    "AccumulateState",
    "Bfloat16State",
    "ByPath",
    "ClipByGlobalNormState",
    "Description",
    "DynamicLossScaleState",
    "EightBitMoment",
    "EightBitState",
    "GuardState",
    "HutchinsonState",
    "Layout",
    "LeafRule",
    "MasterWeights24State",
    "MasterWeightsState",
    "MomentumState",
    "NamedSchedule",
    "NeuronState",
    "Rule",
    "RuleState",
    "RuleStatisticsState",
    "ScaleByAdamState",
    "ScaleByAdanState",
    "ScaleBySoapState",
    "ScheduleState",
    "SophiaState",
    "SparseAdanState",
    "SparseRows",
    "SpikeState",
    "StochasticRoundingState",
    "TrustRatioState",
    "WeightAverageState",
    "WeightsOnly",
    "WindowState",
    "accumulate",
    "adahessian",
    "adamw",
    "adan",
    "add_decayed_weights",
    "apply_updates",
    "by_path",
    "chain",
    "clip_by_global_norm",
    "describe",
    "diagnostics",
    "freeze",
    "from_config",
    "get_config",
    "get_loss_scale",
    "get_master_weights",
    "get_weight_average",
    "hutchinson_precondition",
    "lamb",
    "layerwise_decay",
    "migrate",
    "muon",
    "orthogonalize",
    "partition",
    "ralars",
    "register",
    "scale_by_adam",
    "scale_by_adan",
    "scale_by_lamb_trust_ratio",
    "scale_by_lars_trust_ratio",
    "scale_by_learning_rate",
    "scale_by_muon",
    "scale_by_proximal_step",
    "scale_by_rectified_adam",
    "scale_by_soap",
    "scale_by_sophia",
    "schedule",
    "skip_nonfinite",
    "skip_spikes",
    "soap",
    "sophia",
    "sparse_adan",
    "trace_layout",
    "value_grad_and_gauss_newton_diag",
    "value_grad_and_hessian_diag",
    "weights_only",
    "with_8bit_state",
    "with_bfloat16_state",
    "with_dynamic_loss_scale",
    "with_master_weights",
    "with_stochastic_rounding",
    "with_weight_average",
]

_old_pickles.restore_old_names({name: globals()[name] for name in __all__})
