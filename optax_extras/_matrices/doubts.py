"""Refuses a leaf whose step depends on what names probably misread, or on what a layout does not know."""

import collections
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from optax_extras._engine import Leaves
from optax_extras._matrices.evidence import CONCERNS, Concern, Evidence
from optax_extras._sharding.placement import manual_axes
from optax_extras._tree import paths
from optax_extras._tree.options import Option, Source

_MOST_NAMES = 300
_BY_NAMES = (
    "going by their names would probably misread these leaves:\n{}\nPass `layout=ox.trace_layout(loss,"
    " params, batch)` to read the model itself, or describe them with {}. To go by names all the same, as an"
    ' older checkpoint needs, pass `layout="names"`.'
)
_UNKNOWN = (
    "these leaves are unknown to `layout`:\n{}\nGive `trace_layout` a function that shows their use, freeze"
    " them, or describe them with {}."
)


def _signs(leaves: Leaves, source: Source) -> list[dict[str, str]]:
    """For each leaf, what is in doubt, and why."""
    entries, is_whole = list(leaves.entries), [not manual_axes()] * len(leaves)
    given = {name: leaves.option(option) for name, option in source.options.items()}
    for index, spec in enumerate(given.get("shard_axes", ()) if manual_axes() else ()):
        if isinstance(spec, jax.P):
            shape = leaves.shard(index, spec, "a layout").whole_shape(np.shape(entries[index].value))
            entries[index] = entries[index]._replace(value=jax.ShapeDtypeStruct(shape, np.float32))
            is_whole[index] = True
    stacks = given.get("stacked", [None] * len(leaves))
    axes = given.get("input_axes") or given.get("average_axes") or ["flax"] * len(leaves)
    if source.layout is None:
        model = leaves.found if leaves.context.whole is None else paths.entries(leaves.context.whole)
        return Evidence(entries, stacks, axes, model).signs()
    layouts, signs = source.read(leaves.tree, leaves.found, entries, is_whole), []
    for leaf, stacked, wanted in zip(layouts, stacks, axes, strict=True):
        is_open = leaf is not None and leaf.is_unknown(stacked) and wanted == "flax"
        about = CONCERNS if stacked is None else ("matrix", "average")
        signs.append(dict.fromkeys(about, leaf.reason) if leaf and is_open else {})
    return signs


def require_sure(leaves: Leaves, source: Source, concern: Concern, where: Sequence[bool] = ()) -> None:
    """`concern` is what a stage needs to know, of all leaves or of some."""
    if source.layout == "names" or (source.layout is None and where and not any(where)):
        return
    found = collections.defaultdict(list)
    for index, sign in enumerate(_signs(leaves, source)):
        if concern in sign and (not where or where[index]):
            found[sign[concern]].append(leaves.entries[index])
    if found:
        lines = (f"- {paths.list_names(each, _MOST_NAMES)}: {reason}." for reason, each in found.items())
        option = {"stack": "`stacked`", "weight": "`by_path` in the mask"}.get(concern)
        option = option or f"`stacked` and `{'input' if concern == 'matrix' else 'average'}_axes`"
        leaves.refuse((_UNKNOWN if source.layout else _BY_NAMES).format("\n".join(lines), option))


def require_weights(leaves: Leaves, mask: Option[Any], matters: bool = True) -> None:
    asked = mask.asks_weights_only(leaves.tree, leaves.found, leaves.entries)
    require_sure(leaves, mask.source, "weight", [matters and each for each in asked])
