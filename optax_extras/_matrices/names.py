"""Which leaves Muon takes for matrices by their names, and which of their axes are inputs.

All of this decides what a saved state holds, so no name may join a list here, or leave one.
"""

import re
from typing import Any

import numpy as np

from optax_extras._base.types import Axes
from optax_extras._tree.paths import Entry
from optax_extras._tree.purposes import as_nested, purpose_of
from optax_extras._tree.rules import is_weight
from optax_extras._tree.stacks import lengths, other_axes

HEADS = {"head", "lm_head", "classifier", "logits", "logits_dense", "unembed"}
_TABLES = {"emb", "embed", "embedding", "embeddings", "wte", "wpe"}
_INTO_HEADS = {"query", "key", "value", "q", "k", "v", "q_proj", "k_proj", "v_proj"}


def by_class(entry: Entry, wanted: Any) -> Any:
    """`wanted`, but Equinox's own layers keep their outputs first."""
    classes = entry.holder.__mro__ if wanted == "flax" and entry.holder else ()
    return "torch" if any(each.__module__.startswith("equinox.nn") for each in classes) else wanted


def _is_table(entry: Entry, layer: str, name: str, rank: int) -> bool:
    """By its purpose, or by a name such as `pos_embed` or `wte/weight`, where no class says otherwise."""
    is_linear = entry.holder is not None and entry.holder.__name__.startswith("Linear")
    telling = layer if name in ("weight", "w") and rank == 2 and not is_linear else name
    by_name = purpose_of(entry) is None and not _TABLES.isdisjoint(re.split(r"[^a-z]+", telling))
    return purpose_of(entry) == "embedding" or by_name


def _by_names(order: str, entry: Entry, layer_axes: int, rank: int) -> Axes:
    nested = as_nested(entry)
    *_, layer, name = ["", "", *map(str.lower, nested.path)]
    if {layer, name} & HEADS or _is_table(nested, layer, name, rank):
        return ()
    if not is_weight(entry, layer_axes):
        return ()
    if by_class(entry, order) == "torch":
        return tuple(range(1, rank))
    return (0,) if rank == 3 and {layer, name} & _INTO_HEADS else tuple(range(rank - 1))


def input_axes_of(entry: Entry, wanted: str | Axes, stacked: Axes) -> Axes:
    """The axes of the leaf that are a layer's inputs, in order; none where it takes AdamW's step."""
    within = other_axes(stacked, np.ndim(entry.value))
    if (rank := len(within)) < 2 or 0 in np.shape(entry.value):
        return ()
    if isinstance(wanted, str):
        return lengths(within, _by_names(wanted, entry, len(stacked), rank))
    axes = {within[axis] for axis in wanted if -rank <= axis < rank}
    if not len(axes) == len(wanted) < rank:
        raise ValueError(
            f"`input_axes` is {wanted} for '{entry.name}', but must be distinct axes of its shape"
            f" {lengths(np.shape(entry.value), within)} that leave one for the outputs."
            + " They are counted without the `stacked` ones."
            * bool(stacked)
        )
    return tuple(sorted(axes))
