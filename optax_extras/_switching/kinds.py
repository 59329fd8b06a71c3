"""What a part of a state is, by its type, or in a checkpoint by its fields."""

import enum
from collections.abc import Set
from typing import Any, NamedTuple

import optax

from optax_extras._algorithms.adahessian import HutchinsonState
from optax_extras._algorithms.adamw import ScaleByAdamState
from optax_extras._algorithms.adan import ScaleByAdanState
from optax_extras._algorithms.clipping import ClipByGlobalNormState
from optax_extras._algorithms.descent import ScheduleState
from optax_extras._algorithms.momentum import MomentumState
from optax_extras._algorithms.muon import NeuronState
from optax_extras._algorithms.soap import ScaleBySoapState
from optax_extras._algorithms.sophia import SophiaState
from optax_extras._algorithms.sparse_adan import SparseAdanState
from optax_extras._engine import states
from optax_extras._engine.own_rule import RuleState
from optax_extras._engine.trust_ratio import TrustRatioState
from optax_extras._switching.outline import Branch, is_array
from optax_extras._wrappers.bfloat16_state import Bfloat16State
from optax_extras._wrappers.eight_bit_state import EightBitState


class Role(enum.Enum):
    MOMENTS = enum.auto()
    SCHEDULE = enum.auto()
    SEED = enum.auto()
    INJECTION = enum.auto()
    WINDOW = enum.auto()
    GUARD = enum.auto()
    LOSS_SCALE = enum.auto()
    SPIKES = enum.auto()
    WEIGHTS = enum.auto()
    AVERAGE = enum.auto()
    NEURONS = enum.auto()
    # The steps are as right without it as with it.
    RECORD = enum.auto()


class Kind(NamedTuple):
    """`trees` are its fields that are like the parameters. `None` means that we do not know this stage."""

    role: Role
    name: str
    trees: tuple[str, ...] | None = ()


ADAM = Kind(Role.MOMENTS, "Adam", ("mu", "nu"))
ADAN = Kind(Role.MOMENTS, "Adan", ("mu", "delta", "nu", "previous_grad", "seen"))
MOMENTUM = Kind(Role.MOMENTS, "momentum", ("mu",))
CURVATURE = (Kind(Role.MOMENTS, "AdaHessian", ("nu",)), Kind(Role.MOMENTS, "Sophia", ("hessian",)))
_SCHEDULE = Kind(Role.SCHEDULE, "schedule")
_SEED = Kind(Role.SEED, "format")
_INJECTION = Kind(Role.INJECTION, "inject_hyperparams")
_WINDOW = Kind(Role.WINDOW, "accumulate", ("grad_sum", "hessian_diag_sum"))
_KINDS: dict[Any, Kind] = {
    ScaleByAdamState: ADAM,
    ScaleByAdanState: ADAN,
    SparseAdanState: ADAN,
    MomentumState: MOMENTUM,
    HutchinsonState: CURVATURE[0],
    SophiaState: CURVATURE[1],
    ScaleBySoapState: Kind(Role.MOMENTS, "SOAP", ("rotated_mu", "rotated_nu")),
    RuleState: Kind(Role.MOMENTS, "rule", ("moments",)),
    NeuronState: Kind(Role.NEURONS, "NorMuon"),
    ScheduleState: _SCHEDULE,
    Bfloat16State: _SEED,
    EightBitState: _SEED,
    states.StochasticRoundingState: _SEED,
    optax.InjectHyperparamsState: _INJECTION,
    optax.InjectStatefulHyperparamsState: _INJECTION,
    states.AccumulateState: _WINDOW,
    states.WindowState: _WINDOW,
    optax.MultiStepsState: Kind(Role.WINDOW, "MultiSteps", ("acc_grads",)),
    states.GuardState: Kind(Role.GUARD, "guard"),
    optax.ApplyIfFiniteState: Kind(Role.GUARD, "apply_if_finite"),
    states.DynamicLossScaleState: Kind(Role.LOSS_SCALE, "with_dynamic_loss_scale"),
    states.SpikeState: Kind(Role.SPIKES, "skip_spikes"),
    states.MasterWeightsState: Kind(Role.WEIGHTS, "with_master_weights", ("master",)),
    states.MasterWeights24State: Kind(Role.WEIGHTS, "with_master_weights", ("low_bytes",)),
    states.WeightAverageState: Kind(Role.AVERAGE, "with_weight_average", ("average",)),
    ClipByGlobalNormState: Kind(Role.RECORD, "clip"),
    TrustRatioState: Kind(Role.RECORD, "trust ratio"),
    optax.ZeroNansState: Kind(Role.RECORD, "zero_nans"),
    optax.AddNoiseState: Kind(Role.RECORD, "add_noise"),
}
# The fields that hold other stages.
INNER = ("inner_state", "inner_opt_state", "hyperparams_states")
# These can be empty, and then NNX leaves them out of a checkpoint.
_OPTIONAL = {*INNER, "hessian_diag_sum", "weight_sum", "loss_sum", "skip_state", "moments"}
# Their fields are Adam's, but their `nu` is not the average of the squared gradient.
_LOOKALIKES = (optax.ScaleByBeliefState, optax.ScaleByNovogradState)


def _by_fields(fields: Set[str]) -> Kind | None:
    fitting = [known for known in _KINDS if set(known._fields) - _OPTIONAL <= fields <= set(known._fields)]
    return _KINDS[min(fitting, key=lambda known: len(known._fields))] if fitting else None


def kind_of(node: Branch) -> Kind | None:
    if node.kind in _KINDS:
        return _KINDS[node.kind]
    if "count" in node.fields and not is_array(node.fields["count"]):  # It is the name of a stage.
        return None
    kind = _by_fields(node.fields.keys())
    if not issubclass(node.kind, tuple):
        return kind
    return kind if kind in (ADAM, MOMENTUM, _SCHEDULE) and node.kind not in _LOOKALIKES else None


def unknown_kind(node: Branch, fields: Set[str]) -> Kind:
    """It matches only a stage that keeps the same fields."""
    is_lookalike = issubclass(node.kind, tuple) and _by_fields(node.fields.keys())
    name = node.kind.__name__ if is_lookalike else f"a stage with ({', '.join(sorted(fields))})"
    return Kind(Role.MOMENTS, name, None)
