"""What optax's states would say about themselves. Any other is judged by its fields, shapes and paths."""

from typing import Any

import optax

from optax_extras._state.spec import SPECS, Moment, Role, StateSpec

_SIGNED, _SQUARES, _MOMENTUM = Moment(), Moment(squares=True), Moment(momentum=True)
# Its own fields are sums, copies of the parameters, or arrays of which only a small difference is used.
_PRECISE = StateSpec(lists_all_moments=True)
_INJECTION = StateSpec(Role.INJECTION, "inject_hyperparams")


def _never(old: Any, new: Any) -> bool:
    """Nothing in the state shows a step, so only the updates can."""
    return False


# The moments decide what the bytes in an 8-bit checkpoint mean, so none may be added or changed.
_OPTAX = {
    optax.ScaleByAdamState: StateSpec(Role.MOMENTS, "Adam", {"mu": _MOMENTUM, "nu": _SQUARES}),
    optax.ScaleByLionState: StateSpec(Role.MOMENTS, "momentum", {"mu": _MOMENTUM}),
    # These two have Adam's fields, but their `nu` is not the average of the squared gradient.
    optax.ScaleByBeliefState: StateSpec(moments={"mu": _SIGNED, "nu": _SQUARES}),
    optax.ScaleByNovogradState: StateSpec(moments={"mu": _SIGNED}),
    optax.TraceState: StateSpec(moments={"trace": _SIGNED}),
    optax.ScaleByRmsState: StateSpec(moments={"nu": _SQUARES}),
    optax.ScaleByRssState: StateSpec(moments={"sum_of_squares": _SQUARES}),
    optax.FactoredState: StateSpec(moments={"v": _SQUARES}),
    optax.ScaleByAmsgradState: StateSpec(moments={"mu": _SIGNED, "nu": _SQUARES, "nu_max": _SQUARES}),
    optax.ScaleByAdaDeltaState: StateSpec(moments={"e_g": _SQUARES, "e_x": _SQUARES}),
    optax.ScaleByAdanState: StateSpec(moments={"m": _SIGNED, "v": _SIGNED, "n": _SQUARES, "g": _SIGNED}),
    optax.ScaleByScheduleState: StateSpec(Role.SCHEDULE, "schedule"),
    optax.ZeroNansState: StateSpec(Role.RECORD, "zero_nans"),
    optax.AddNoiseState: StateSpec(Role.RECORD, "add_noise"),
    optax.InjectHyperparamsState: _INJECTION,
    optax.InjectStatefulHyperparamsState: _INJECTION._replace(lists_all_moments=True),
    optax.MultiStepsState: StateSpec(
        Role.CYCLE,
        "MultiSteps",
        like_params=("acc_grads",),
        inner="inner_opt_state",
        optional=("skip_state",),
        stepped=lambda old, new: new.gradient_step != old.gradient_step,
        lists_all_moments=True,
        intermittent=True,
        aliases={"count": "gradient_step", "grad_sum": "acc_grads"},
    ),
    optax.ApplyIfFiniteState: StateSpec(
        Role.SKIPPING,
        "apply_if_finite",
        stepped=lambda old, new: new.last_finite,
        aliases={"skipped_steps": "total_notfinite", "consecutive_skips": "notfinite_count"},
    ),
    optax.ConditionallyMaskState: StateSpec(stepped=_never, intermittent=True),
    optax.ConditionallyTransformState: StateSpec(intermittent=True),
    optax.ApplyEvery: _PRECISE._replace(stepped=_never),
    optax.ScaleByRStdDevState: _PRECISE,
    optax.ScaleByLBFGSState: _PRECISE,
    optax.ScaleByBacktrackingLinesearchState: _PRECISE,
    optax.ScaleByZoomLinesearchState: _PRECISE,
    optax.contrib.COCOBState: _PRECISE,
    optax.contrib.MadgradState: _PRECISE,
    optax.contrib.MechanicState: _PRECISE._replace(inner="base_optimizer_state"),
    optax.contrib.ScheduleFreeState: _PRECISE._replace(inner="base_optimizer_state"),
    optax.contrib.SAMState: _PRECISE._replace(inner="opt_state"),
}
SPECS.update(_OPTAX)

# The formats have always found this moment by its shapes, so only `migrate` may be told of it.
OPTAX_MUON = StateSpec(Role.MOMENTS, "momentum", {"mu": _MOMENTUM})
