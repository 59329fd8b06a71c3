"""Carries what may as well start anew, such as the last norms, and checks injected hyperparameters."""

import collections
import warnings

import jax
import numpy as np

from optax_extras._state import Role
from optax_extras._switching.arrays import Stored, carry
from optax_extras._switching.outline import name_of
from optax_extras._switching.pieces import Piece, Pieces, about, twins


def carry_records(piece: Piece, source: Pieces, target: Pieces) -> None:
    found = twins(piece, source, target)
    for path, cell in piece.arrays.items():
        for old in [twin.arrays[path] for twin in found if path in twin.arrays][:1]:
            if np.shape(old.array) == np.shape(cell.array) or piece.spec.role is Role.STATISTICS:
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
