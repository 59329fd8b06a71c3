"""What optax's states would say about themselves. Any other is judged by its fields, shapes and paths."""

from typing import Any

import optax

from optax_extras._state.traits import TRAITS, Moment, Role, Traits

_SIGNED, _SQUARES, _MOMENTUM = Moment(), Moment(squares=True), Moment(momentum=True)
# Its own fields are sums, copies of the parameters, or arrays of which only a small difference is used.
_PRECISE = Traits(lists_all_moments=True)
_INJECTION = Traits(Role.INJECTION, "inject_hyperparams")


def _never(old: Any, new: Any) -> bool:
    """Nothing in the state shows a step, so only the updates can."""
    return False


# The moments decide what the bytes in an 8-bit checkpoint mean, so none may be added or changed.
_OPTAX = {
    optax.ScaleByAdamState: Traits(Role.MOMENTS, "Adam", {"mu": _MOMENTUM, "nu": _SQUARES}),
    optax.ScaleByLionState: Traits(Role.MOMENTS, "momentum", {"mu": _MOMENTUM}),
    # These two have Adam's fields, but their `nu` is not the average of the squared gradient.
    optax.ScaleByBeliefState: Traits(moments={"mu": _SIGNED, "nu": _SQUARES}),
    optax.ScaleByNovogradState: Traits(moments={"mu": _SIGNED}),
    optax.TraceState: Traits(moments={"trace": _SIGNED}),
    optax.ScaleByRmsState: Traits(moments={"nu": _SQUARES}),
    optax.ScaleByRssState: Traits(moments={"sum_of_squares": _SQUARES}),
    optax.FactoredState: Traits(moments={"v": _SQUARES}),
    optax.ScaleByAmsgradState: Traits(moments={"mu": _SIGNED, "nu": _SQUARES, "nu_max": _SQUARES}),
    optax.ScaleByAdaDeltaState: Traits(moments={"e_g": _SQUARES, "e_x": _SQUARES}),
    optax.ScaleByAdanState: Traits(moments={"m": _SIGNED, "v": _SIGNED, "n": _SQUARES, "g": _SIGNED}),
    optax.ScaleByScheduleState: Traits(Role.SCHEDULE, "schedule"),
    optax.ZeroNansState: Traits(Role.RECORD, "zero_nans"),
    optax.AddNoiseState: Traits(Role.RECORD, "add_noise"),
    optax.InjectHyperparamsState: _INJECTION,
    optax.InjectStatefulHyperparamsState: _INJECTION._replace(lists_all_moments=True),
    optax.MultiStepsState: Traits(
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
    optax.ApplyIfFiniteState: Traits(
        Role.SKIPPING,
        "apply_if_finite",
        stepped=lambda old, new: new.last_finite,
        aliases={"skipped_steps": "total_notfinite", "consecutive_skips": "notfinite_count"},
    ),
    optax.ConditionallyMaskState: Traits(stepped=_never, intermittent=True),
    optax.ConditionallyTransformState: Traits(intermittent=True),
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
TRAITS.update(_OPTAX)

# The formats have always found this moment by its shapes, so only `migrate` may be told of it.
OPTAX_MUON = Traits(Role.MOMENTS, "momentum", {"mu": _MOMENTUM})
