"""Carries master weights, between 32 and 24 bits too, and the average of the weights."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from optax_extras._base.types import Path
from optax_extras._formats.master_weights import precise_beside
from optax_extras._numerics.dtypes import dtype_of, is_half
from optax_extras._state import Role, WeightFormat
from optax_extras._switching.arrays import Stored, carry, fill, load, placed, require_fit, store
from optax_extras._switching.outline import Cell
from optax_extras._switching.pieces import Piece, Pieces, about, agreed, counterparts, listed


def _values(weight: Any, leaf: Path) -> Any:
    if isinstance(weight, jax.ShapeDtypeStruct):
        raise TypeError(
            f"master weights and averages need the parameter's values{about(leaf)}, not its shape."
        )
    return weight


def _beside(weight: Any, array: jax.Array, leaf: Path) -> jax.Array:
    return jax.device_put(_values(weight, leaf), array.sharding if array.committed else None)


def _format(piece: Piece) -> WeightFormat:
    assert piece.traits.weights is not None
    return piece.traits.weights


def _kept(piece: Piece, leaf: Path) -> tuple[str, Stored]:
    ((field, tree),) = piece.trees.items()
    return field, tree[leaf]


class WeightCarrier:
    def __init__(
        self, source: Pieces, target: Pieces, params: Mapping[Path, Any], earlier: Mapping[Path, Cell]
    ) -> None:
        """`earlier` are the parameters that came with `source`, which may be more precise than `params`."""
        self._source, self._target, self._params, self._earlier = source, target, params, earlier

    def _was_cast(self, leaf: Path) -> bool:
        """Then what `source` keeps beside that weight is for another dtype."""
        old, new = self._earlier.get(leaf), self._params.get(leaf)
        return old is not None and is_half(new) and dtype_of(old.array) != dtype_of(new)

    def _precise(self, leaf: Path, new: Stored) -> jax.Array | None:
        """The weight beyond its half precision, if `source` knows that."""
        if not is_half(self._params.get(leaf)):
            return None
        if self._earlier and self._earlier.keys().isdisjoint(self._params):
            raise ValueError(
                f"the `params` in `source` have {listed(self._earlier, 3)}, so they cannot give the master"
                f" weights{about(leaf)}. Is one of the two trees nested a level deeper?"
            )
        held = self._earlier[leaf].array if self._was_cast(leaf) else self._params[leaf]
        if (formats := self._source.at(Role.WEIGHTS, leaf)) and is_half(held):
            field, old = _kept(formats[0], leaf)
            require_fit(old, new, f"`{field}`{about(leaf)}")
            kept = load(old, new.cell.array)
            value = _format(formats[0]).read(_beside(held, kept, leaf), kept)
        elif self._was_cast(leaf) and np.shape(held) == new.shape:
            value = load(Stored(Cell(held)), new.cell.array)
        else:
            return None
        return precise_beside(_beside(self._params[leaf], value, leaf), value)

    def carry_masters(self, piece: Piece) -> None:
        for leaf in sorted(piece.leaves):
            (field, new), depth = _kept(piece, leaf), self._target.at(Role.WEIGHTS, leaf).index(piece)
            theirs = self._source.at(Role.WEIGHTS, leaf)[depth : depth + 1]
            if theirs and field in theirs[0].trees and not self._was_cast(leaf):
                carry(theirs[0].trees[field][leaf], new, f"`{field}`{about(leaf)}")
            elif depth == 0 and (exact := self._precise(leaf, new)) is not None:
                weight = _beside(self._params[leaf], exact, leaf)
                store(new, _format(piece).write(weight, exact))

    def carry_average(self, piece: Piece) -> None:
        """A leaf that joins an average is taken to have stood still so far, as a thawed one has."""
        donors = counterparts(piece, self._source, self._target, "average")
        counts = [(leaf, donor.number("count")) for donor, leaf in {d: k for k, d in donors.items()}.items()]
        if not (count := agreed("count", counts, 0)):
            return
        fill(piece.cell("count"), count)
        for leaf, new in piece.trees["average"].items():
            if leaf in donors:
                carry(donors[leaf].trees["average"][leaf], new, f"`average`{about(leaf)}")
            elif (exact := self._precise(leaf, new)) is not None:
                store(new, exact)
            else:
                store(new, placed(_values(self._params[leaf], leaf), new.cell.array))
