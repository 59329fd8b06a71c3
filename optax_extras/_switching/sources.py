"""Finds the optimizer's state in what a user passes as `source`, and checks it."""

import sys
from collections.abc import Mapping, Set
from typing import Any

import jax
import numpy as np
import optax

from optax_extras._base.types import Path, PyTree, is_traced
from optax_extras._state import Place, Role
from optax_extras._switching.outline import Outline, cells, name_of, outline
from optax_extras._switching.pieces import Piece, Pieces, held_by, listed
from optax_extras._tree import paths


def _unwrapped(source: Any) -> tuple[PyTree, PyTree, Any]:
    """A `TrainState`, an `nnx.Optimizer` and their checkpoints hold the state as `opt_state`."""

    def field(name: str) -> Any:
        return source.get(name) if isinstance(source, Mapping) else getattr(source, name, None)

    if field("opt_state") is None or field("adv_state") is not None:  # SAM's state has both.
        return source, None, None
    state, params, tx = _unwrapped(field("opt_state"))
    return (
        state,
        params if field("params") is None else field("params"),
        tx if field("tx") is None else field("tx"),
    )


def contents(source: Any) -> tuple[Outline, Outline, Any]:
    """The state, and the parameters and the optimizer if they came with it."""
    if isinstance(source, optax.GradientTransformation | optax.MultiSteps) or source is None:
        raise TypeError(
            f"`source` must be the state that the old optimizer reached, got {type(source).__name__}."
        )
    *trees, tx = _unwrapped(source)
    state, params = (outline(Place(tree)) for tree in trees)
    for path, cell in cells(state):
        if is_traced(cell.array):
            raise TypeError(
                "it reads the counts in `source`, so call it outside `jit`, `vmap` and `shard_map`."
            )
        if not paths.is_numeric(cell.array) or isinstance(cell.array, jax.ShapeDtypeStruct):
            raise TypeError(
                f"`source` must hold JAX or NumPy arrays, but has a {type(cell.array).__name__} at"
                f" '{name_of(path)}'."
            )
    return state, params, tx


def as_source_holds_them(
    source: Any, tx: optax.GradientTransformation, params: PyTree
) -> tuple[PyTree, PyTree]:
    """The parameters and the first state. An `nnx.Optimizer` wants each array of that in a variable."""
    nnx = sys.modules.get("flax.nnx")  # Flax is optional.
    if not (nnx and any(isinstance(x, nnx.OptState) for x in jax.tree.leaves(source, paths.is_box))):
        return params, tx.init(params)
    if isinstance(params, nnx.Module):
        params = nnx.state(params, getattr(source, "wrt", nnx.Param))
    return params, nnx.Optimizer(params, tx, wrt=...).opt_state


def _check_counts(piece: Piece) -> None:
    for field in filter(piece.has, map(piece.traits.field, ("count", "mini_step"))):
        if shape := np.shape(piece.cell(field).array):
            raise ValueError(
                f"`{field}` of {piece} must be one number, but has shape {shape}. If `pmap` has replicated"
                " the state, pass one device's copy. With `accumulate`'s `axis_name`, do so between"
                " two accumulation cycles."
            )
        count = piece.number(field)
        if type(count) not in (int, float) or not 0 <= count < 2**31 or count % 1:
            raise ValueError(f"`{field}` of {piece} must be a whole number from 0 to 2**31 - 1, got {count}.")


def check(source: Pieces, target: Pieces, leaves: Set[Path]) -> None:
    for piece in source.all:
        if piece.is_known:
            _check_counts(piece)
    held, needed = (held_by(pieces.of(Role.MOMENTS)) for pieces in (source, target))
    if held and needed and () in held ^ needed:
        raise ValueError(
            f"`source` has moments for {listed(held, 3)}, and `tx` for {listed(needed, 3)}. Those for"
            " '<root>' are one flat array, as `optax.flatten` keeps them, and cannot be matched by path."
        )
    if held and leaves and held.isdisjoint(leaves):
        raise ValueError(
            f"`source` has moments for {listed(held, 3)}, but the parameters are {listed(leaves, 3)}. No path"
            " is in both. Is one of the two trees nested a level deeper?"
        )
