"""A state as a list of stages, each with its arrays and the leaves that it serves."""

import collections
import dataclasses
import itertools
from collections.abc import Collection, Iterable, Sequence, Set
from typing import Any

import jax
import numpy as np

from optax_extras._base.checks import brief
from optax_extras._base.types import Path
from optax_extras._switching.arrays import Stored
from optax_extras._switching.kinds import INNER, Kind, Role, kind_of, unknown_kind
from optax_extras._switching.outline import Branch, Cell, Outline, by_path, is_array, name_of


@dataclasses.dataclass(eq=False)
class Stage:
    kind: Kind
    where: Path
    # The stages that enclose it.
    around: tuple["Stage", ...]
    # Its fields that are like the parameters, by leaf.
    trees: dict[str, dict[Path, Stored]] = dataclasses.field(default_factory=dict)
    # All that it holds besides, such as ("count",) or ("bases", "dense/kernel", "0").
    arrays: dict[Path, Cell] = dataclasses.field(default_factory=dict)
    leaves: Set[Path] = frozenset()

    def __str__(self) -> str:
        return f"{self.kind.name} at '{name_of(self.where)}'" if self.where else self.kind.name

    def has(self, field: str) -> bool:
        return (field,) in self.arrays

    def number(self, *path: str) -> Any:
        return np.asarray(jax.device_get(self.arrays[path].array)).item()


class Stages:
    """The stages of one state, outermost first."""

    def __init__(self, state: Outline, leaves: Set[Path]) -> None:
        self._leaves = leaves
        self.all: list[Stage] = []
        self._serve(self._read(state, (), ()), leaves)
        self._by_leaf: dict[tuple[Role, Path | None], list[Stage]] = collections.defaultdict(list)
        for stage in self.all:
            for leaf in places(stage):
                self._by_leaf[stage.kind.role, leaf].append(stage)

    def of(self, role: Role) -> list[Stage]:
        return [stage for stage in self.all if stage.kind.role is role]

    def at(self, role: Role, leaf: Path | None) -> list[Stage]:
        """Those that serve `leaf`, or for `None` those that serve no leaf."""
        return self._by_leaf.get((role, leaf), [])

    def outside(self, stage: Stage, role: Role, leaf: Path | None) -> int:
        """How many wrappers of this role hold back calls that `stage` still sees."""
        return sum(other is not stage and other not in stage.around for other in self.at(role, leaf))

    def _read(self, node: Outline, where: Path, around: tuple[Stage, ...]) -> list[Stage]:
        """Notes the stages in `node`, and gives those whose leaves are still unknown."""
        if isinstance(node, Cell):
            node = Branch(dict, {"": node})
        first, stage = len(self.all), self._stage(node, where, around)
        inside = node.fields
        if stage is not None:
            self.all.append(stage)
            own = {*stage.trees, *(path[0] for path in stage.arrays)}
            names = [name for name in inside if name not in own] if stage.kind.trees is None else INNER
            inside, around = {name: inside[name] for name in names if name in inside}, (*around, stage)
        waiting = [stage] if stage is not None and not stage.trees else []
        for name, child in sorted(inside.items(), key=_canonical):
            is_partition = name == "inner_states" and isinstance(child, Branch)
            waiting += (self._read_parts if is_partition else self._read)(child, (*where, name), around)
        # A stage without a tree serves the leaves of the nearest ones that have.
        if not any(stage.trees for stage in self.all[first:]):
            return waiting
        self._serve(waiting, held_by(self.all[first:]))
        return []

    def _read_parts(self, node: Any, where: Path, around: tuple[Stage, ...]) -> list[Stage]:
        """A part without a tree serves whichever leaves the other parts do not hold."""
        parts = []
        for label, part in sorted(node.fields.items(), key=_canonical):
            first = len(self.all)
            self._serve(self._read(part, (*where, label), around), self._leaves)
            parts.append(self.all[first:])
        held = held_by(stage for part in parts for stage in part)
        for part in parts:
            others = held - held_by(part)
            for stage in part:
                stage.leaves -= others
        return []

    @staticmethod
    def _serve(stages: Iterable[Stage], leaves: Set[Path]) -> None:
        for stage in stages:
            stage.leaves = frozenset(leaves)

    def _stage(self, node: Branch, where: Path, around: tuple[Stage, ...]) -> Stage | None:
        """`None` for a mere container, such as a chain."""
        if (kind := kind_of(node)) is not None:
            trees = {name: node.fields[name] for name in kind.trees or () if name in node.fields}
            others = {name: child for name, child in node.fields.items() if name not in (*trees, *INNER)}
            if isinstance(moments := trees.pop("moments", None), Branch):
                trees = {f"moments/{name}": tree for name, tree in moments.fields.items()}
        else:
            trees = {name: child for name, child in node.fields.items() if self._is_tree(name, child)}
            others = {name: c for name, c in node.fields.items() if name not in trees and is_array(c)}
            if not (trees or others):
                return None
            kind = unknown_kind(node, {*trees, *others})
        arrays = {(name, *path): cell for name, c in others.items() for path, cell in by_path(c).items()}
        stage = Stage(kind, where, around, {name: self._tree(tree) for name, tree in trees.items()}, arrays)
        stage.leaves = frozenset(held_by([stage]))
        return stage

    def _is_tree(self, field: str, node: Outline) -> bool:
        """A count is still a count, although a parameter may have its path."""
        found = {} if field in (*INNER, "inner_states") else self._tree(node)
        fitting = [leaf in self._leaves and stored.holds_floats for leaf, stored in found.items()]
        return any(fitting) and (all(fitting) or isinstance(node, Cell) or kind_of(node) is None)

    def _tree(self, node: Outline) -> dict[Path, Stored]:
        if isinstance(node, Branch) and node.fields.keys() == {"codes", "scales"}:
            codes, scales = (by_path(node.fields[name], self._leaves) for name in ("codes", "scales"))
            coded = {leaf: Stored(cell, scales.get(leaf)) for leaf, cell in codes.items()}
            if codes.keys() == scales.keys() and all(s.dtype in (np.int8, np.uint8) for s in coded.values()):
                return coded
        return {leaf: Stored(cell) for leaf, cell in by_path(node, self._leaves).items()}


def _canonical(field: tuple[str, Outline]) -> tuple[int, str]:
    """One order for a typed state and its checkpoint, which sorts "10" before "2"."""
    return len(field[0]), field[0]


def held_by(stages: Iterable[Stage]) -> set[Path]:
    return {leaf for stage in stages for tree in stage.trees.values() for leaf in tree}


def places(stage: Stage) -> Sequence[Path | None]:
    return sorted(stage.leaves) or [None]


def listed(leaves: Collection[Path], most: int = 5) -> str:
    names = ", ".join(f"'{name_of(leaf)}'" for leaf in sorted(leaves)[:most])
    return names if len(leaves) <= most else f"{names} and {len(leaves) - most} more"


def about(leaf: Path | None) -> str:
    return "" if leaf is None else f" for '{name_of(leaf)}'"


def _forks(stages: Sequence[Stage]) -> list[str]:
    """The names that tell these stages apart, where their order does not."""
    steps = zip(*(stage.where for stage in stages), strict=False)
    depth = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, steps)))
    names = ("".join(stage.where[depth : depth + 1]) for stage in stages)
    return ["" if name.isdigit() or name in INNER else name for name in names]


def counterpart(
    stage: Stage, ours: Sequence[Stage], theirs: Sequence[Stage], field: str, leaf: Path | None
) -> Stage | None:
    """Which of `theirs` goes with `stage`, one of `ours`. Where a leaf has several, they must match up."""
    if theirs and _forks(theirs) != _forks(ours):
        raise ValueError(
            f"`{field}`{about(leaf)} is ambiguous: `source` has {' and '.join(map(str, theirs))}, but `tx`"
            f" has {' and '.join(map(str, ours))}."
            + " Pass as `source` only the part that should go on."
            * (len(theirs) > len(ours))
        )
    return theirs[ours.index(stage)] if theirs else None


def counterparts(stage: Stage, source: Stages, target: Stages, field: str) -> dict[Path | None, Stage]:
    """The wrapper that goes with `stage`, for each of its leaves that has one in `source`."""
    role = stage.kind.role
    found = {
        leaf: counterpart(stage, target.at(role, leaf), source.at(role, leaf), field, leaf)
        for leaf in places(stage)
    }
    return {leaf: donor for leaf, donor in found.items() if donor is not None}


def twins(stage: Stage, source: Stages, target: Stages) -> list[Stage]:
    """For what may as well start anew: the stages in its place, for those leaves where that is plain."""
    role, found = stage.kind.role, []
    for leaf in places(stage):
        ours, theirs = (
            [other for other in stages.at(role, leaf) if role is not Role.RECORD or other.kind == stage.kind]
            for stages in (target, source)
        )
        if len(ours) == len(theirs):
            found.append(theirs[ours.index(stage)])
    return list(dict.fromkeys(found))


def agreed(field: str, donors: Iterable[tuple[Path | None, Any]], default: Any = None) -> Any:
    """The one value that these leaves have for a field that they are about to share."""
    values = {value: leaf for leaf, value in donors}
    if len(values) > 1:
        found = " but ".join(f"{brief(value)}{about(leaf)}" for value, leaf in list(values.items())[:2])
        raise ValueError(
            f"`{field}` is {found} in `source`, and `tx` keeps one for both. Leave them in separate"
            " parts of a `partition`."
        )
    return next(iter(values), default)
