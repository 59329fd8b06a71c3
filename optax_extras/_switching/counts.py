"""Sets the counts that follow the steps: those of schedules, and those that seed the rounding."""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

from optax_extras._base.types import Path
from optax_extras._switching.arrays import fill
from optax_extras._switching.kinds import CURVATURE, Role
from optax_extras._switching.stages import Stage, Stages, about, agreed, places

Counts: TypeAlias = list[tuple[Path | None, int]]


def _outside(stage: Stage, role: Role, stages: Stages, leaf: Path | None) -> int:
    """How many such wrappers hold calls back that `stage` still counts."""
    return sum(other is not stage and other not in stage.around for other in stages.at(role, leaf))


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

    def _alike(self, stage: Stage, others: Iterable[Stage], role: Role, leaf: Path | None) -> list[Stage]:
        """Those of `others`, in the source, that miss the same calls as `stage` does."""
        wanted = _outside(stage, role, self._target, leaf)
        return [other for other in others if _outside(other, role, self._source, leaf) == wanted]

    def _scheduled(self, stage: Stage, leaf: Path | None) -> int | None:
        found = self._source.at(Role.SCHEDULE, leaf)
        found = self._alike(stage, found, Role.WINDOW, leaf) or [
            other for other in found if not _outside(other, Role.WINDOW, self._source, leaf)
        ]
        found = self._alike(stage, found, Role.GUARD, leaf) or found
        counts = [self._counts[other] for other in found]
        if len(set(counts)) <= 1 or stage.kind.role is not Role.SCHEDULE:
            return max(counts, default=None)
        peers = self._target.at(Role.SCHEDULE, leaf)
        if len(peers) != len(all_theirs := self._source.at(Role.SCHEDULE, leaf)):
            raise ValueError(
                f"the schedules' `count`{about(leaf)} is ambiguous: `source` has {sorted(set(counts))}."
                " Pass as `source` only the part that should go on."
            )
        return self._counts[all_theirs[peers.index(stage)]]

    def _counted(self, stages: Sequence[Stage]) -> int | None:
        return max((self._counts[stage] for stage in stages if stage in self._counts), default=None)

    def _by_leaf(self, stage: Stage) -> Counts:
        """Schedules know best: the moments of a leaf that joined late have counted fewer steps."""
        found = [(leaf, self._scheduled(stage, leaf)) for leaf in places(stage)]
        for role in (Role.WINDOW, Role.MOMENTS):
            if all(count is None for _, count in found):
                found = [(leaf, self._counted(self._source.at(role, leaf)[-1:])) for leaf in places(stage)]
        return [(leaf, count) for leaf, count in found if count is not None]

    def _of_the_run(self) -> int | None:
        def counts_steps(stage: Stage) -> bool:
            return not any(_outside(stage, Role.WINDOW, self._source, leaf) for leaf in places(stage))

        return self._counted(list(filter(counts_steps, self._counts)))

    def steps(self, stage: Stage) -> int:
        """For a count on which no schedule depends."""
        return max((count for _, count in self._by_leaf(stage)), default=self._of_the_run() or 0)

    def set_schedule(self, stage: Stage) -> None:
        count = agreed("count", self._by_leaf(stage), self._of_the_run())
        if count is None:
            raise ValueError(
                "`source` holds no `count` of steps for the schedules to go on from. Add one, as in"
                ' `[source, {"count": 1000}]`.'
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
