"""A state as a list of pieces: the part of each stage, with its arrays and the leaves that it serves."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterable, Sequence, Set
from typing import Any

import jax
import numpy as np
import optax

from optax_extras._base.checks import brief
from optax_extras._base.types import Path
from optax_extras._state import TRAITS, Moment, Role, Traits
from optax_extras._state.optax_states import OPTAX_MUON
from optax_extras._switching.arrays import Stored
from optax_extras._switching.outline import Branch, Cell, Outline, by_path, is_array, name_of


@dataclasses.dataclass(eq=False)
class Piece:
    traits: Traits
    # If not, its `traits` are a guess, and it matches only a piece that keeps the same fields.
    is_known: bool
    where: Path
    # The pieces that enclose it.
    around: tuple["Piece", ...]
    # Its fields that are like the parameters, by leaf.
    trees: dict[str, dict[Path, Stored]] = dataclasses.field(default_factory=dict)
    # All that it holds besides, such as ("count",) or ("bases", "dense/kernel", "0").
    arrays: dict[Path, Cell] = dataclasses.field(default_factory=dict)
    leaves: Set[Path] = frozenset()

    def __str__(self) -> str:
        return f"{self.traits.name} at '{name_of(self.where)}'" if self.where else self.traits.name

    @functools.cached_property
    def by_name(self) -> dict[str | None, dict[Path, Cell]]:
        """The arrays that its tables hold under each leaf's name."""
        tables: dict[str | None, dict[Path, Cell]] = {}
        for path, cell in self.arrays.items():
            if path[0] in self.traits.by_leaf_name and len(path) > 1:
                tables.setdefault(path[1], {})[path] = cell
        return tables

    def has(self, field: str) -> bool:
        """Here and below, a field goes by our name for it, whichever library's state this is."""
        return (self.traits.field(field),) in self.arrays

    def cell(self, field: str, *path: str) -> Cell:
        return self.arrays[(self.traits.field(field), *path)]

    def number(self, *path: str) -> Any:
        return np.asarray(jax.device_get(self.cell(*path).array)).item()


_TRAITS = collections.ChainMap(TRAITS, {optax.contrib.MuonState: OPTAX_MUON})


def _inner_fields() -> set[str]:
    """The fields that hold other stages' states. `optax.inject_hyperparams` has one for its schedules."""
    return {"hyperparams_states", *(traits.inner for traits in TRAITS.values() if traits.role)}


def _by_fields(fields: Set[str]) -> Traits | None:
    """The smallest declared state that has these fields, and needs no other; among equals, optax's."""
    inner = _inner_fields()
    fitting = [
        ((len(kind._fields), traits.ours), traits)
        for kind, traits in _TRAITS.items()
        if traits.role and set(kind._fields) - {*inner, *traits.optional} <= fields <= set(kind._fields)
    ]
    return min(fitting, key=lambda pair: pair[0])[1] if fitting else None


def _known_traits(node: Branch) -> Traits | None:
    """What `node` is: by its type, or in a checkpoint by its fields."""
    if node.kind in _TRAITS:
        return _TRAITS[node.kind] if _TRAITS[node.kind].role else None
    if "count" in node.fields and not is_array(node.fields["count"]):  # It is the name of a stage.
        return None
    traits = _by_fields(node.fields.keys())
    # Other libraries have their own types for optax's Adam, momentum and schedule, but for nothing else.
    is_common = traits is not None and not traits.ours and traits.role in (Role.MOMENTS, Role.SCHEDULE)
    return traits if is_common or not issubclass(node.kind, tuple) else None


class Pieces:
    """The pieces of one state, outermost first."""

    def __init__(self, state: Outline, leaves: Set[Path]) -> None:
        self._leaves, self._inner = leaves, _inner_fields()
        self.all: list[Piece] = []
        self._serve(self._read(state, (), ()), leaves)
        self._by_leaf: dict[tuple[Role | None, Path | None], list[Piece]] = collections.defaultdict(list)
        for piece in self.all:
            for leaf in places(piece):
                self._by_leaf[piece.traits.role, leaf].append(piece)

    def of(self, role: Role) -> list[Piece]:
        return [piece for piece in self.all if piece.traits.role is role]

    def at(self, role: Role | None, leaf: Path | None) -> list[Piece]:
        """Those that serve `leaf`, or for `None` those that serve no leaf."""
        return self._by_leaf.get((role, leaf), [])

    def outside(self, piece: Piece, role: Role, leaf: Path | None) -> int:
        """How many wrappers of this role hold back calls that `piece` still sees."""
        return sum(other is not piece and other not in piece.around for other in self.at(role, leaf))

    def _read(self, node: Outline, where: Path, around: tuple[Piece, ...]) -> list[Piece]:
        """Notes the pieces in `node`, and gives those whose leaves are still unknown."""
        if isinstance(node, Cell):
            node = Branch(dict, {"": node})
        first, piece = len(self.all), self._piece(node, where, around)
        inside = node.fields
        if piece is not None:
            self.all.append(piece)
            own = {*piece.trees, *(path[0] for path in piece.arrays)}
            names = self._inner if piece.is_known else inside.keys() - own
            inside, around = {k: child for k, child in inside.items() if k in names}, (*around, piece)
        waiting = [piece] if piece is not None and not piece.trees else []
        for name, child in sorted(inside.items(), key=canonical):
            is_partition = name == "inner_states" and isinstance(child, Branch)
            waiting += (self._read_parts if is_partition else self._read)(child, (*where, name), around)
        # A stage without a tree serves the leaves of the nearest ones that have.
        if not any(piece.trees for piece in self.all[first:]):
            return waiting
        self._serve(waiting, held_by(self.all[first:]))
        return []

    def _read_parts(self, node: Any, where: Path, around: tuple[Piece, ...]) -> list[Piece]:
        """A part without a tree serves whichever leaves the other parts do not hold."""
        parts = []
        for label, part in sorted(node.fields.items(), key=canonical):
            first = len(self.all)
            self._serve(self._read(part, (*where, label), around), self._leaves)
            parts.append(self.all[first:])
        held = held_by(piece for part in parts for piece in part)
        for part in parts:
            others = held - held_by(part)
            for piece in part:
                piece.leaves -= others
        return []

    @staticmethod
    def _serve(pieces: Iterable[Piece], leaves: Set[Path]) -> None:
        for piece in pieces:
            piece.leaves = frozenset(leaves)

    def _piece(self, node: Branch, where: Path, around: tuple[Piece, ...]) -> Piece | None:
        """`None` for a mere container, such as a chain."""
        if (traits := (known := _known_traits(node))) is not None:
            trees = {name: node.fields[name] for name in traits.trees if name in node.fields}
            others = {name: c for name, c in node.fields.items() if name not in (*trees, *self._inner)}
            for field in (field for field, moment in traits.moments.items() if moment.by_name):
                if isinstance(named := trees.pop(field, None), Branch):
                    trees |= {f"{field}/{name}": tree for name, tree in named.fields.items()}
        else:
            trees = {name: child for name, child in node.fields.items() if self._is_tree(name, child)}
            others = {name: c for name, c in node.fields.items() if name not in trees and is_array(c)}
            if not (trees or others):
                return None
            is_lookalike = issubclass(node.kind, tuple) and _by_fields(node.fields.keys())
            by_contents = f"a state with ({', '.join(sorted({*trees, *others}))})"
            traits = Traits(Role.MOMENTS, node.kind.__name__ if is_lookalike else by_contents)
        arrays = {(name, *path): cell for name, c in others.items() for path, cell in by_path(c).items()}
        stored = {name: self._tree(tree, traits.moments.get(name)) for name, tree in trees.items()}
        piece = Piece(traits, known is not None, where, around, stored, arrays)
        piece.leaves = frozenset(held_by([piece]))
        return piece

    def _is_tree(self, field: str, node: Outline) -> bool:
        """A count is still a count, although a parameter may have its path."""
        found = {} if field in (*self._inner, "inner_states") else self._tree(node)
        fitting = [leaf in self._leaves and stored.holds_floats for leaf, stored in found.items()]
        return any(fitting) and (all(fitting) or isinstance(node, Cell) or _known_traits(node) is None)

    def _tree(self, node: Outline, declared: Moment | None = None) -> dict[Path, Stored]:
        for kind, traits in TRAITS.items():
            if traits.packing and isinstance(node, Branch) and node.fields.keys() == set(kind._fields):
                codes, scales = (by_path(node.fields[name], self._leaves) for name in kind._fields)
                coded = {
                    leaf: Stored(cell, scales.get(leaf), traits.packing, declared)
                    for leaf, cell in codes.items()
                }
                are_codes = (stored.dtype in traits.packing.dtypes for stored in coded.values())
                if codes.keys() == scales.keys() and all(are_codes):
                    return coded
        return {leaf: Stored(cell) for leaf, cell in by_path(node, self._leaves).items()}


def canonical(field: tuple[str, Outline]) -> tuple[int, str]:
    """One order for a typed state and its checkpoint, which sorts "10" before "2"."""
    return len(field[0]), field[0]


def held_by(pieces: Iterable[Piece]) -> set[Path]:
    return {leaf for piece in pieces for tree in piece.trees.values() for leaf in tree}


def places(piece: Piece) -> Sequence[Path | None]:
    return sorted(piece.leaves) or [None]


def listed(leaves: Collection[Path], most: int = 5) -> str:
    names = ", ".join(f"'{name_of(leaf)}'" for leaf in sorted(leaves)[:most])
    return names if len(leaves) <= most else f"{names} and {len(leaves) - most} more"


def about(leaf: Path | None) -> str:
    return "" if leaf is None else f" for '{name_of(leaf)}'"


def _forks(pieces: Sequence[Piece]) -> list[str]:
    """The names that tell these stages apart, where their order does not."""
    steps = zip(*(piece.where for piece in pieces), strict=False)
    depth = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, steps)))
    names = ("".join(piece.where[depth : depth + 1]) for piece in pieces)
    return ["" if name.isdigit() or name in _inner_fields() else name for name in names]


def counterpart(
    piece: Piece, ours: Sequence[Piece], theirs: Sequence[Piece], field: str, leaf: Path | None
) -> Piece | None:
    """Which of `theirs` goes with `piece`, one of `ours`. Where a leaf has several, they must match up."""
    if theirs and _forks(theirs) != _forks(ours):
        raise ValueError(
            f"`{field}`{about(leaf)} is ambiguous: `source` has {' and '.join(map(str, theirs))}, but `tx`"
            f" has {' and '.join(map(str, ours))}."
            + " Pass as `source` only the part that should go on."
            * (len(theirs) > len(ours))
        )
    return theirs[ours.index(piece)] if theirs else None


def counterparts(piece: Piece, source: Pieces, target: Pieces, field: str) -> dict[Path | None, Piece]:
    """The wrapper that goes with `piece`, for each of its leaves that has one in `source`."""
    role = piece.traits.role
    found = {
        leaf: counterpart(piece, target.at(role, leaf), source.at(role, leaf), field, leaf)
        for leaf in places(piece)
    }
    return {leaf: donor for leaf, donor in found.items() if donor is not None}


def twins(piece: Piece, source: Pieces, target: Pieces) -> list[Piece]:
    """For what may as well start anew: the stages in its place, for those leaves where that is plain."""
    role, found = piece.traits.role, []
    name = piece.traits.name if role in (Role.RECORD, Role.STATISTICS) else None
    for leaf in places(piece):
        ours, theirs = (
            [other for other in pieces.at(role, leaf) if name in (None, other.traits.name)]
            for pieces in (target, source)
        )
        if len(ours) == len(theirs):
            found.append(theirs[ours.index(piece)])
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
