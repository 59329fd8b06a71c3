"""Carries moments, with the counts that correct their bias."""

from collections.abc import Mapping, Set
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_extras._algorithms.muon.optimizer import NeuronState
from optax_extras._base.types import Path
from optax_extras._state import TRAITS, Moment, Role
from optax_extras._state.optax_states import OPTAX_MUON
from optax_extras._switching.arrays import Stored, carry, fill, load
from optax_extras._switching.counts import Clock
from optax_extras._switching.decay_rates import averages_of, rescaling
from optax_extras._switching.outline import Cell, name_of
from optax_extras._switching.pieces import Piece, Pieces, about, agreed, counterpart, held_by, listed, places

_MAPPING = '`{"count": one number, "mu": tree, "nu": tree}`, under just these names'
_ANEW = 'To keep only the schedules\' position, migrate from `{"count": steps}`.'


def _meaning(piece: Piece, field: str) -> tuple[str, str]:
    """A field's name says what it holds only within one algorithm, but for the gradient's average."""
    return "momentum" if piece.traits.moments.get(field, Moment()).momentum else piece.traits.name, field


def _fields(piece: Piece, leaf: Path) -> list[str]:
    return [
        field for field, tree in piece.trees.items() if leaf in tree and field not in piece.traits.like_params
    ]


def _holding(pieces: Pieces, meaning: tuple[str, str], leaf: Path) -> list[Piece]:
    found = pieces.at(Role.MOMENTS, leaf)
    return [piece for piece in found if any(_meaning(piece, f) == meaning for f in _fields(piece, leaf))]


class MomentCarrier:
    def __init__(
        self,
        source: Pieces,
        target: Pieces,
        clock: Clock,
        names: Mapping[Path, str],
        optimizers: tuple[Any, Any],
    ) -> None:
        """`names` has the leaves that train, each with the name that tables hold it under."""
        self._source, self._target, self._clock, self._names = source, target, clock, names
        self._optimizers = optimizers

    def _factors(self, piece: Piece, donors: Mapping[Path | None, Piece]) -> dict[tuple[Piece, str], float]:
        """For each donor and moment, where both optimizers are known."""
        old_tx, tx = self._optimizers
        if old_tx is None:
            return {}
        last = max(self._clock.steps(piece) - 1, 0)
        olds, new = averages_of(old_tx, self._source, last), averages_of(tx, self._target, last).get(piece)
        factors: dict[tuple[Piece, str], float] = {}
        for donor, leaf in {donor: leaf for leaf, donor in donors.items()}.items():
            if new is None or (old := olds.get(donor)) is None:
                continue
            if old.lookalike != new.lookalike and new.name == "Adam":
                raise ValueError(
                    f"`nu`{about(leaf)} is {old.lookalike or 'Adam'}'s in `source`, which does not"
                    f" mean the same as {new.lookalike or 'Adam'}'s. {_ANEW}"
                )
            factors |= {(donor, f): rescaling(old, new, f, donor.number("count")) for f in piece.trees}
        return factors

    def _left_over(self, leaf: Path) -> list[tuple[Piece, str]]:
        return [
            (piece, field)
            for piece in self._source.at(Role.MOMENTS, leaf)
            for field in _fields(piece, leaf)
            if not _holding(self._target, _meaning(piece, field), leaf)
        ]

    def _donor(self, piece: Piece, leaf: Path) -> Piece | None:
        """The stage of the source that has all these moments, or `None` if the leaf is new to them."""
        donors = {}
        for field in _fields(piece, leaf):
            ours, theirs = (_holding(s, _meaning(piece, field), leaf) for s in (self._target, self._source))
            donors[field] = counterpart(piece, ours, theirs, field, leaf)
        missing, others = [field for field, donor in donors.items() if donor is None], self._left_over(leaf)
        if missing and leaf in self._names and (others or len(missing) < len(donors)):
            held = ", ".join(f"`{field}`" for _, field in others)
            instead = (
                f" It has {held} of {others[0][0]}, which is not known to mean the same." if others else ""
            )
            is_mapping = others and not others[0][0].where and not others[0][0].is_known
            advice = f"Adam's moments are given as {_MAPPING}." if is_mapping else _ANEW
            needed = ", ".join(f"`{field}`" for field in missing)
            raise ValueError(
                f"`source` lacks {needed} of {piece.traits.name}{about(leaf)}.{instead} {advice}"
            )
        if len(set(donors.values())) > 1 and not missing:
            raise ValueError(
                f"`mu`{about(leaf)} is ambiguous: `source` has its transformations in another order."
            )
        return None if missing else next(iter(donors.values()), None)

    def _twin(self, piece: Piece, leaf: Path | None) -> Piece | None:
        """For a stage without moments to go by."""
        ours, theirs = (
            [other for other in pieces.at(Role.MOMENTS, leaf) if other.traits.name == piece.traits.name]
            for pieces in (self._target, self._source)
        )
        if leaf is None:
            return theirs[ours.index(piece)] if len(ours) == len(theirs) else None
        return counterpart(piece, ours, theirs, name_of(next(iter(piece.arrays))), leaf)

    def _keeper(self, piece: Piece, leaf: Path) -> Piece | None:
        """`_donor`, for a rule that keeps statistics and no moment."""
        ours, theirs = (
            [
                p
                for p in pieces.of(Role.MOMENTS)
                if p.traits.name == piece.traits.name and self._names[leaf] in p.by_name
            ]
            for pieces in (self._target, self._source)
        )
        if not theirs and self._left_over(leaf):
            raise ValueError(f"`source` lacks the `statistics` of this rule{about(leaf)}. {_ANEW}")
        return counterpart(piece, ours, theirs, "statistics", leaf)

    def carry(self, piece: Piece) -> None:
        named = [leaf for leaf, name in self._names.items() if name in piece.by_name]
        held, find = (sorted(piece.leaves), self._donor) if piece.trees else (named, self._keeper)
        found: dict[Path | None, Piece | None] = {leaf: find(piece, leaf) for leaf in held}
        found = found or {leaf: self._twin(piece, leaf) for leaf in places(piece)}
        donors = {leaf: donor for leaf, donor in found.items() if donor is not None}
        if not donors:
            if not held and piece.is_known and not piece.traits.curvature:
                fill(piece.cell("count"), self._clock.steps(piece))
            return
        _require_own_group(piece, {leaf for leaf in held if leaf in self._names} - donors.keys(), donors)
        factors = self._factors(piece, donors)
        _carry_scalars(piece, donors)
        for leaf in held:
            if leaf in donors:
                _carry_leaf(donors[leaf], piece, leaf, factors)
                _carry_seen(donors[leaf], piece, leaf)
                _carry_by_name(donors[leaf], piece, leaf, self._names.get(leaf))

    def require_same_matrices(self) -> None:
        """optax's Muon takes every leaf of rank 2 for a matrix, and no other. Ours goes by names too."""
        was = held_by(piece for piece in self._source.all if piece.traits is OPTAX_MUON)
        muons = {piece.where[:-1] for piece in self._target.all if piece.traits is TRAITS[NeuronState]}
        halves = [piece for piece in self._target.of(Role.MOMENTS) if was and piece.where[:-1] in muons]
        now, trained = (
            held_by(p for p in halves if p.traits.name == "momentum"),
            held_by(self._source.of(Role.MOMENTS)),
        )
        lost, gained = (held_by(halves) - now) & was, (now & trained) - was
        if lost or gained:
            raise ValueError(
                "optax's Muon and `tx` must take the same leaves for matrices."
                + f" `tx` gives {listed(lost)} to AdamW, for which `source` has no `nu`." * bool(lost)
                + f" `tx` orthogonalises {listed(gained)}, which took Adam's step." * bool(gained)
                + " Read them as before with `input_axes`: `(0,)` for a matrix, and None for AdamW."
            )

    def require_all_understood(self) -> None:
        """Without knowing what a stage does, we cannot say that the run goes on without it."""
        kinds = {piece.traits.name for piece in self._target.all}
        for piece in self._source.of(Role.MOMENTS):
            if piece.is_known:
                continue
            for leaf in sorted(piece.leaves):
                ours = {other.traits.name for other in self._target.at(Role.MOMENTS, leaf)}
                if piece.traits.name not in (ours if piece.trees else kinds) and (ours or not piece.trees):
                    raise ValueError(
                        f"`source` has {piece}{about(leaf) if piece.trees else ''}, which `tx` has no place"
                        " for. Pass the optimizer's entry of a checkpoint, or the part of a state that should"
                        f" go on, or for Adam {_MAPPING}."
                    )


def _require_own_group(piece: Piece, new: Set[Path], donors: Mapping[Path | None, Piece]) -> None:
    donor = next(iter(donors.values()))
    if new and piece.arrays and not (donor.has("count") and donor.number("count") == 0):
        count = f"`count` of {donor.number('count'):g}" if donor.has("count") else "counts"
        field = next(iter(piece.trees), "statistics")
        raise ValueError(
            f"`source` has no `{field}` for {listed(new)}. New leaves cannot share the old"
            f" {count}: without their own bias correction, their steps would be several times too large."
            ' Give them a group, as in `partition({"old": tx, "new": tx},'
            f' by_path({{"{name_of(min(new))}": "new"}}, default="old"))`.'
        )


def _carry_scalars(piece: Piece, donors: Mapping[Path | None, Piece]) -> None:
    distinct = {donor: leaf for leaf, donor in donors.items()}
    for path, cell in piece.arrays.items():
        if path[0] in piece.traits.by_leaf_name or not all(path in donor.arrays for donor in distinct):
            continue  # optax's Muon also keeps its coefficients, which others lack.
        arrays = [(leaf, donor.arrays[path]) for donor, leaf in distinct.items()]
        if len(arrays) > 1:
            agreed(name_of(path), [(leaf, _comparable(old.array)) for leaf, old in arrays])
        carry(Stored(arrays[0][1]), Stored(cell), f"`{name_of(path)}` of {piece.traits.name}")


def _comparable(array: jax.Array) -> object:
    values = np.asarray(jax.device_get(array))
    return tuple(values.ravel().tolist()) if values.ndim else values.item()


def _carry_leaf(donor: Piece, piece: Piece, leaf: Path, factors: Mapping[tuple[Piece, str], float]) -> None:
    for field in _fields(piece, leaf):
        old, new, what = donor.trees[field][leaf], piece.trees[field][leaf], f"`{field}`{about(leaf)}"
        is_squares = piece.traits.moments.get(field, Moment()).squares
        # optax gives squares their parameter's dtype.
        if is_squares and jnp.iscomplexobj(old.whole.array) and old.shape == new.shape:
            old = Stored(Cell(load(old, new.cell.array).real))
        carry(old, new, what, factors.get((donor, field), 1.0))
        if is_squares and jax.device_get(jnp.any(load(old, new.cell.array) < 0)):
            raise ValueError(f"{what} is negative in places, so it is no average of squares.")


def _carry_seen(donor: Piece, piece: Piece, leaf: Path) -> None:
    """Dense Adan has seen every row, from its first step on."""
    was, seen = (each.trees.get("seen", {}).get(leaf) for each in (donor, piece))
    if was and seen:
        carry(was, seen, f"`seen`{about(leaf)}")
    elif seen:
        fill(seen.cell, jnp.full_like(seen.cell.array, donor.number("count") > 0))
    elif was and piece.traits.name == donor.traits.name and donor.number("count"):
        rows = load(was, piece.trees["mu"][leaf].cell.array)
        if not jax.device_get(rows.all()):
            raise ValueError(
                f"`previous_grad`{about(leaf)} lacks the rows that `sparse_adan` has not seen yet, and `adan`"
                " cannot tell them from the others. Keep `sparse_adan`: it takes dense gradients too."
            )


def _carry_by_name(donor: Piece, piece: Piece, leaf: Path, name: str | None) -> None:
    if not piece.traits.by_leaf_name:
        return
    theirs, ours = (each.by_name.get(name, {}) for each in (donor, piece))
    if theirs.keys() != ours.keys() and "bases" not in piece.traits.by_leaf_name:
        old, new = (sorted(path[-1] for path in table) for table in (theirs, ours))
        raise ValueError(f"the `statistics`{about(leaf)} are {old} in `source`, but {new} in `tx`. {_ANEW}")
    if theirs.keys() != ours.keys():
        had, needed = (sorted({int(path[-1]) for path in table}) for table in (theirs, ours))
        raise ValueError(
            f"`bases`{about(leaf)} rotate the axes {had} in `source`, but {needed} in `tx`. Keep `max_dim`"
            " and `stacked` as they were."
        )
    for path, cell in ours.items():
        carry(Stored(theirs[path]), Stored(cell), f"`{path[0]}`{about(leaf)}")
