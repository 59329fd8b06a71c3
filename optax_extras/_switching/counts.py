"""Sets the counts that follow the steps: those of schedules, and those that seed the rounding.

They need not agree. One outside a cycle counts calls, one outside a skipping wrapper counts the skipped calls
too, and the moments of a leaf that joined late count from then.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from optax_extras._base.types import Path
from optax_extras._state import Role
from optax_extras._switching.arrays import fill
from optax_extras._switching.pieces import Piece, Pieces, about, agreed, places, twins

Counts: TypeAlias = list[tuple[Path | None, int]]


class Level(NamedTuple):
    """How many cycles and skipping wrappers a count lies outside of."""

    cycles: int
    skipping: int


def _level(piece: Piece, pieces: Pieces, leaf: Path | None) -> Level:
    return Level(pieces.outside(piece, Role.CYCLE, leaf), pieces.outside(piece, Role.SKIPPING, leaf))


def _schedules(pieces: Pieces, leaf: Path | None, cycles: int) -> list[Piece]:
    return [s for s in pieces.at(Role.SCHEDULE, leaf) if _level(s, pieces, leaf).cycles == cycles]


def _grouping(schedules: Sequence[Piece]) -> list[int]:
    """How many stand side by side in each chain."""
    return [len(list(group)) for _, group in itertools.groupby(schedules, lambda piece: piece.where[:-1])]


def _cycles(piece: Piece) -> tuple[Piece, ...]:
    """Those around `piece`. A wrapper that we do not know may hold calls back too."""
    return tuple(s for s in piece.around if s.traits.role is Role.CYCLE or not s.is_known)


def _skipped(piece: Piece) -> int:
    return sum(
        int(each.number("skipped_steps")) for each in piece.around if each.traits.role is Role.SKIPPING
    )


def _step_count(piece: Piece) -> int | None:
    """Curvature counts estimates, and a stage that we do not know may count anything."""
    follows = piece.has("count") and not piece.traits.curvature and piece.is_known
    return int(piece.number("count")) if follows else None


class Clock:
    """Says where a stage of `target` would stand, had it run as long as `source` has."""

    def __init__(self, source: Pieces, target: Pieces) -> None:
        self._source, self._target = source, target
        self._counts = {piece: count for piece in source.all if (count := _step_count(piece)) is not None}
        self._skipped = {piece: _skipped(piece) for piece in source.all}
        # For what lies inside the same cycles: how often it has been called, with the skips.
        self._calls: dict[tuple[Piece, ...], int] = {}
        for piece, count in self._counts.items():
            is_inside = piece.leaves and not _level(piece, source, min(piece.leaves)).cycles
            if is_inside and piece.traits.role in (Role.MOMENTS, Role.SCHEDULE):
                cycles = _cycles(piece)
                self._calls[cycles] = max(self._calls.get(cycles, 0), count + self._skipped[piece])

    def _scheduled(self, piece: Piece, level: Level, leaf: Path | None) -> int | None:
        source, target = self._source, self._target
        found = _schedules(source, leaf, level.cycles) or _schedules(source, leaf, 0)
        peers = _schedules(target, leaf, level.cycles)
        if piece in peers and len(target.at(Role.CYCLE, leaf)) < len(source.at(Role.CYCLE, leaf)):
            # Without that cycle, calls and steps are one, and each schedule keeps its own place.
            found, peers = source.at(Role.SCHEDULE, leaf), target.at(Role.SCHEDULE, leaf)
        counts = {self._counts[other] for other in found}
        alike = {self._counts[o] for o in found if _level(o, source, leaf).skipping == level.skipping}
        if len(counts) <= 1 or piece not in peers:
            return max(alike or counts, default=None)
        kept = {_level(peer, target, leaf).skipping for peer in peers}
        if len(alike) == 1 and all(_level(other, source, leaf).skipping in kept for other in found):
            return alike.pop()
        if _grouping(peers) == _grouping(found):
            return self._counts[found[peers.index(piece)]]
        raise ValueError(
            f"the schedules' `count`{about(leaf)} is ambiguous: `source` has {sorted(counts)}. Pass as"
            " `source` only the parts that should go on, in a list."
        )

    def _unscheduled(self, leaf: Path | None) -> int | None:
        for cycle in self._source.at(Role.CYCLE, leaf)[-1:]:
            if cycle in self._counts:
                return self._counts[cycle]
        if not (moments := self._source.at(Role.MOMENTS, leaf)):
            return None
        # The leaf may have joined late, so go by all that is called together with it.
        calls = self._calls.get(_cycles(moments[-1]))
        return None if calls is None else calls - self._skipped[moments[-1]]

    def _of_leaves(self, piece: Piece, leaves: Iterable[Path | None]) -> Counts:
        own = _level(piece, self._target, places(piece)[0])
        levels = {leaf: _level(piece, self._target, leaf) if leaf in piece.leaves else own for leaf in leaves}
        found = [(leaf, self._scheduled(piece, level, leaf)) for leaf, level in levels.items()]
        if all(count is None for _, count in found):
            found = [(leaf, self._unscheduled(leaf)) for leaf in levels]
        return [(leaf, count) for leaf, count in found if count is not None]

    def _of_neighbours(self, piece: Piece) -> int | None:
        """For a stage whose leaves are all new: the count of the nearest old ones with as many cycles."""
        depth = len(self._target.at(Role.CYCLE, places(piece)[0]))
        everything = {leaf for other in self._source.all for leaf in other.leaves}
        for leaves in (*(other.leaves for other in reversed(piece.around)), everything):
            alike = [leaf for leaf in leaves if len(self._target.at(Role.CYCLE, leaf)) == depth]
            if found := self._of_leaves(piece, alike) or self._of_leaves(piece, leaves):
                return max(count for _, count in found)
        return max(self._counts.values(), default=None)

    def steps(self, piece: Piece) -> int:
        """For a count on which no schedule depends."""
        found = self._of_leaves(piece, piece.leaves)
        return max(count for _, count in found) if found else self._of_neighbours(piece) or 0

    def set_schedule(self, piece: Piece) -> None:
        found = self._of_leaves(piece, places(piece))
        if (count := agreed("count", found) if found else self._of_neighbours(piece)) is None:
            raise ValueError(
                "`source` holds no `count` of steps for the schedules to go on from. Add one, as in"
                ' `[opt_state, {"count": 1000}]`.'
            )
        fill(piece.cell("count"), count)

    def set_count(self, piece: Piece) -> None:
        """From the same wrapper, if `source` has it."""
        counts = [self._counts[t] for t in twins(piece, self._source, self._target) if t in self._counts]
        fill(piece.cell("count"), max(counts) if counts else self.steps(piece))
