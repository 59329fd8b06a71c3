"""Sets the counts that follow the steps: those of schedules, and those that seed the rounding."""

from collections.abc import Iterable
from typing import TypeAlias

from optax_extras._base.types import Path
from optax_extras._switching.arrays import fill
from optax_extras._switching.kinds import CURVATURE, Role
from optax_extras._switching.stages import Stage, Stages, about, agreed, places

Counts: TypeAlias = list[tuple[Path | None, int]]


def _gates(stage: Stage) -> list[Stage]:
    """What may hold calls back from `stage`."""
    return [s for s in stage.around if s.kind.role in (Role.WINDOW, Role.GUARD) or s.kind.trees is None]


def _step_count(stage: Stage) -> int | None:
    """Curvature counts estimates, and a stage that we do not know may count anything."""
    field = "gradient_step" if stage.has("gradient_step") else "count"
    follows = stage.has(field) and stage.kind not in CURVATURE and stage.kind.trees is not None
    return int(stage.number(field)) if follows else None


class Clock:
    """Says where a stage of `target` would stand, had it run as long as `source` has."""

    def __init__(self, source: Stages, target: Stages) -> None:
        self._source, self._target = source, target
        self._counts = {stage: count for stage in source.all if (count := _step_count(stage)) is not None}

    def _schedules(self, stages: Stages, leaf: Path | None, windows: int) -> list[Stage]:
        """Those that lie outside so many windows, and so count their calls."""
        return [s for s in stages.at(Role.SCHEDULE, leaf) if stages.outside(s, Role.WINDOW, leaf) == windows]

    def _scheduled(self, stage: Stage, leaf: Path | None) -> int | None:
        source, target = self._source, self._target
        windows = target.outside(stage, Role.WINDOW, leaf)
        found = self._schedules(source, leaf, windows) or self._schedules(source, leaf, 0)
        if (
            len(counts := {self._counts[other] for other in found}) <= 1
            or stage.kind.role is not Role.SCHEDULE
        ):
            return max(counts, default=None)
        if len(peers := self._schedules(target, leaf, windows)) == len(found):
            return self._counts[found[peers.index(stage)]]
        # One outside a guard has counted the skipped calls too. If `tx` has none there, it has moved inside.
        guards = {other: source.outside(other, Role.GUARD, leaf) for other in found}
        vacated = set(guards.values()) - {0, *(target.outside(peer, Role.GUARD, leaf) for peer in peers)}
        wanted = max(vacated, default=target.outside(stage, Role.GUARD, leaf))
        if len(chosen := {self._counts[other] for other in found if guards[other] == wanted}) != 1:
            raise ValueError(
                f"the schedules' `count`{about(leaf)} is ambiguous: `source` has {sorted(counts)}."
                " Pass as `source` only the part that should go on."
            )
        return chosen.pop()

    def _counted(self, stages: Iterable[Stage]) -> int | None:
        return max((self._counts[stage] for stage in stages if stage in self._counts), default=None)

    def _unscheduled(self, leaf: Path | None) -> int | None:
        """A leaf that joined late has counted fewer steps than the run, so ask all that step with it."""
        if (count := self._counted(self._source.at(Role.WINDOW, leaf)[-1:])) is not None:
            return count
        if not (moments := self._source.at(Role.MOMENTS, leaf)):
            return None
        return self._counted(stage for stage in self._counts if _gates(stage) == _gates(moments[-1]))

    def _by_leaf(self, stage: Stage) -> Counts:
        found = [(leaf, self._scheduled(stage, leaf)) for leaf in places(stage)]
        if all(count is None for _, count in found):
            found = [(leaf, self._unscheduled(leaf)) for leaf in places(stage)]
        return [(leaf, count) for leaf, count in found if count is not None]

    def _of_the_run(self) -> int | None:
        def counts_steps(stage: Stage) -> bool:
            return not any(self._source.outside(stage, Role.WINDOW, leaf) for leaf in places(stage))

        return self._counted(filter(counts_steps, self._counts))

    def steps(self, stage: Stage) -> int:
        """For a count on which no schedule depends."""
        return max((count for _, count in self._by_leaf(stage)), default=self._of_the_run() or 0)

    def set_schedule(self, stage: Stage) -> None:
        count = agreed("count", self._by_leaf(stage), self._of_the_run())
        if count is None:
            raise ValueError(
                "`source` holds no `count` of steps for the schedules to go on from. Add one, as in"
                ' `[opt_state, {"count": 1000}]`.'
            )
        fill(stage.arrays[("count",)], count)

    def set_count(self, stage: Stage, field: str = "count") -> None:
        """From the same wrapper, if `source` has it."""
        role, counts = stage.kind.role, []
        for leaf in places(stage):
            ours, theirs = self._target.at(role, leaf), self._source.at(role, leaf)
            if len(ours) == len(theirs) and (twin := theirs[ours.index(stage)]) in self._counts:
                counts.append(self._counts[twin])
        fill(stage.arrays[(field,)], max(counts) if counts else self.steps(stage))
