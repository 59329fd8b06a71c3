"""Carries what may as well start anew: the last norms, the counts of skips, the loss scale, and the like."""

import collections
import warnings

import jax
import numpy as np

from optax_extras._state import Role
from optax_extras._switching.arrays import Stored, carry, fill
from optax_extras._switching.outline import name_of
from optax_extras._switching.pieces import Piece, Pieces, about, agreed, counterparts, places, twins
from optax_extras._wrappers.spikes import HELD_BELOW


def carry_records(piece: Piece, source: Pieces, target: Pieces) -> None:
    found = twins(piece, source, target)
    for path, cell in piece.arrays.items():
        for old in [twin.arrays[path] for twin in found if path in twin.arrays][:1]:
            if np.shape(old.array) == np.shape(cell.array) or piece.traits.role is Role.STATISTICS:
                carry(Stored(old), Stored(cell), f"`{path[0]}` for '{name_of(path[1:])}'")
    for field, tree in piece.trees.items():
        olds = collections.ChainMap(*(twin.trees.get(field, {}) for twin in found))
        for leaf in tree.keys() & olds.keys():
            carry(olds[leaf], tree[leaf], f"`{field}`{about(leaf)}")


def carry_hyperparameters(piece: Piece, source: Pieces, target: Pieces) -> None:
    """Those of `tx` stand, as they do without `inject_hyperparams`. A scheduled one is only a record."""
    scheduled = {other.where[len(piece.where) + 1] for other in target.all if _is_schedule_of(piece, other)}
    changed = {}
    for twin in twins(piece, source, target):
        for path in sorted(piece.arrays.keys() & twin.arrays.keys() - {("count",)}):
            old, new = twin.arrays[path], piece.arrays[path]
            if np.shape(old.array) != np.shape(new.array):
                continue
            before, now = jax.device_get((old.array, new.array))
            if path[1] in scheduled:
                carry(Stored(old), Stored(new), f"`{path[1]}`")
            elif not np.allclose(np.asarray(before, complex), np.asarray(now, complex), rtol=1e-6, atol=0):
                changed[path[1]] = f"`{path[1]}` from {before!s} to {now!s}"
    if changed:
        warnings.warn(
            f"migrate: `tx` changes {', '.join(changed.values())}. To keep such a value, give it to `tx`.",
            stacklevel=5,
        )


def _is_schedule_of(piece: Piece, other: Piece) -> bool:
    return other.where[: len(piece.where) + 1] == (*piece.where, "hyperparams_states")


def carry_loss_scale(piece: Piece, source: Pieces, target: Pieces) -> None:
    donors = {donor: leaf for leaf, donor in counterparts(piece, source, target, "loss_scale").items()}
    if not donors and len(everywhere := source.of(Role.LOSS_SCALE)) == 1:  # All its leaves are new.
        donors = {everywhere[0]: None}
    if donors:
        scales = [(leaf, donor.number("loss_scale")) for donor, leaf in donors.items()]
        fill(piece.cell("loss_scale"), agreed("loss_scale", scales))
        fill(piece.cell("good_steps"), min(donor.number("good_steps") for donor in donors))


def _predecessors(piece: Piece, source: Pieces, target: Pieces) -> list[Piece]:
    """Pairs from the inside out. The outermost also takes over those that are left, innermost first."""
    for leaf in places(piece):
        ours, theirs = (pieces.at(piece.traits.role, leaf)[::-1] for pieces in (target, source))
        if theirs:
            depth = ours.index(piece)
            return theirs[depth:] if piece is ours[-1] else theirs[depth : depth + 1]
    return []


def carry_skips(piece: Piece, source: Pieces, target: Pieces) -> None:
    if not (donors := _predecessors(piece, source, target)):
        return
    for field in filter(piece.has, ("grad_norm", "last_finite")):
        if donors[0].has(field):
            fill(piece.cell(field), donors[0].number(field))
    for field in ("skipped_steps", "consecutive_skips"):
        fill(piece.cell(field), sum(donor.number(field) for donor in donors))


def carry_spikes(piece: Piece, source: Pieces, target: Pieces) -> None:
    if not (donors := _predecessors(piece, source, target)):
        return
    fill(piece.cell("spikes"), sum(donor.number("spikes") for donor in donors))
    leaf = places(piece)[0]
    is_moved = source.outside(donors[0], Role.CYCLE, leaf) != target.outside(piece, Role.CYCLE, leaf)
    if is_moved or donors[0].leaves != piece.leaves:  # Other norms would pass for spikes.
        return
    for field in ("norms", "values"):
        length = len(piece.cell(field).array)
        recent = np.asarray(jax.device_get(donors[0].cell(field).array))[:length]
        fill(piece.cell(field), np.pad(recent, (0, length - len(recent))))
        note, held = divmod(donors[0].number(f"{field}_held"), HELD_BELOW)
        fill(piece.cell(f"{field}_held"), note * HELD_BELOW + min(held, length))
