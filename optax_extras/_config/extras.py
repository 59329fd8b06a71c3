"""Expresses what a config says beyond an optimizer's arguments with what we have."""

from collections.abc import Mapping
from typing import Any

from optax_extras._algorithms.clipping import clip_by_global_norm
from optax_extras._base.checks import brief
from optax_extras._config import text
from optax_extras._config.keys import Extra
from optax_extras._config.problems import Problems
from optax_extras._engine import Transformation
from optax_extras._tree.rules import LeafRule
from optax_extras._wrappers.accumulate import accumulate
from optax_extras._wrappers.composition import chain


def take_in(
    extras: dict[Extra, Any], arguments: dict[str, Any], parameters: Mapping[str, Any], problems: Problems
) -> None:
    """Moves those `extras` that the optimizer itself can express into its `arguments`."""
    decay = arguments.get("weight_decay", 0)
    decays = not text.is_one_of(decay, 0)
    if decays and (reason := extras.get(Extra.OTHER_DECAY)):
        problems.add(ValueError(f"`weight_decay: {brief(decay)}` is not supported here: {reason}."))
    # timm gives a trust ratio only to what decays.
    if not extras.get(Extra.ALWAYS_ADAPT, True) and "trust_ratio_mask" not in arguments:
        if isinstance(decay, LeafRule):
            problems.add(ValueError("a `weight_decay` by path needs `always_adapt` or a `trust_ratio_mask`."))
        arguments["trust_ratio_mask"] = arguments.get("mask") if decays else False
    if {Extra.WINDOW, Extra.SCHEDULED_BY_CALL} <= extras.keys() and callable(arguments.get("learning_rate")):
        problems.add(
            ValueError(
                "with `gradient_accumulation_steps`, Keras's schedule counts calls, and ours counts steps."
                " Nest the optimizer in accumulate, with the schedule's lengths in steps."
            )
        )
    if Extra.CLIP in extras:
        if not text.is_one_of(mode := extras.get(Extra.CLIP_MODE), None, "norm"):
            problems.add(ValueError(f"`clip_mode: {brief(mode)}` is not supported. We clip by the norm."))
        if "max_grad_norm" in parameters and arguments.get("max_grad_norm") is None:
            arguments["max_grad_norm"] = extras.pop(Extra.CLIP)


def wrapped(tx: Transformation, extras: dict[Extra, Any]) -> Transformation:
    """`tx` inside the rest. As in every origin, a window's mean gradient is what gets clipped."""
    if Extra.CLIP in extras:
        tx = chain(clip_by_global_norm(extras[Extra.CLIP]), tx)
    return accumulate(tx, extras[Extra.WINDOW]) if Extra.WINDOW in extras else tx
