"""Carries what guards remember: their skips, the loss scale, and the recent norms and losses."""

import jax
import numpy as np

from optax_extras._switching.arrays import fill
from optax_extras._switching.kinds import Role
from optax_extras._switching.stages import Stage, Stages, agreed, counterparts, places

# Our names for a guard's counts, and those of `optax.apply_if_finite`.
_SKIPS = (("skipped_steps", "total_notfinite"), ("consecutive_skips", "notfinite_count"))


def skips(guard: Stage) -> int:
    return int(guard.number(*filter(guard.has, _SKIPS[0])))


def carry_loss_scale(stage: Stage, source: Stages, target: Stages) -> None:
    donors = {donor: leaf for leaf, donor in counterparts(stage, source, target, "loss_scale").items()}
    if not donors and len(everywhere := source.of(Role.LOSS_SCALE)) == 1:  # All its leaves are new.
        donors = {everywhere[0]: None}
    if donors:
        scales = [(leaf, donor.number("loss_scale")) for donor, leaf in donors.items()]
        fill(stage.arrays[("loss_scale",)], agreed("loss_scale", scales))
        fill(stage.arrays[("good_steps",)], min(donor.number("good_steps") for donor in donors))


def _predecessors(stage: Stage, source: Stages, target: Stages) -> list[Stage]:
    """Pairs from the inside out. The outermost also takes over those that are left, innermost first."""
    for leaf in places(stage):
        ours, theirs = (stages.at(stage.kind.role, leaf)[::-1] for stages in (target, source))
        if theirs:
            depth = ours.index(stage)
            return theirs[depth:] if stage is ours[-1] else theirs[depth : depth + 1]
    return []


def carry_skips(stage: Stage, source: Stages, target: Stages) -> None:
    if not (donors := _predecessors(stage, source, target)):
        return
    for field in filter(stage.has, ("grad_norm", "last_finite")):
        if donors[0].has(field):
            fill(stage.arrays[(field,)], donors[0].number(field))
    for names in _SKIPS:
        total = sum(donor.number(*filter(donor.has, names)) for donor in donors)
        fill(stage.arrays[tuple(filter(stage.has, names))], total)


def carry_spikes(stage: Stage, source: Stages, target: Stages) -> None:
    if not (donors := _predecessors(stage, source, target)):
        return
    fill(stage.arrays[("spikes",)], sum(donor.number("spikes") for donor in donors))
    leaf = places(stage)[0]
    is_moved = source.outside(donors[0], Role.WINDOW, leaf) != target.outside(stage, Role.WINDOW, leaf)
    if is_moved or donors[0].leaves != stage.leaves:  # Other norms would pass for spikes.
        return
    for field in ("norms", "values"):
        length = len(stage.arrays[(field,)].array)
        recent = np.asarray(jax.device_get(donors[0].arrays[(field,)].array))[:length]
        fill(stage.arrays[(field,)], np.pad(recent, (0, length - len(recent))))
        fill(stage.arrays[(f"{field}_held",)], min(donors[0].number(f"{field}_held"), length))
