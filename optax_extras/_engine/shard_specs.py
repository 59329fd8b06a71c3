"""How one stage learns from the others which part of each leaf it holds inside `shard_map`."""

from collections.abc import Iterable
from typing import Any

from optax_extras._base.types import Path, PyTree
from optax_extras._numerics.dtypes import is_inexact
from optax_extras._sharding.placement import manual_axes
from optax_extras._sharding.splits import ShardSpec, read_shard_spec
from optax_extras._tree import paths
from optax_extras._tree.options import Option


def specs_by_path(option: Option[ShardSpec], params: PyTree) -> dict[Path, ShardSpec]:
    found = paths.entries(params)
    present = [
        e for e in found if not paths.is_absent(e.value) and (paths.is_entry(e.value) or is_inexact(e.value))
    ]
    return dict(zip((e.path for e in present), option.resolve(params, found, present, None), strict=True))


def shard_specs_of(nodes: Iterable[tuple[Any, PyTree]]) -> list[tuple[Path, ShardSpec]]:
    """What the factories of these nodes were given as `shard_axes`, leaf by leaf."""
    return [
        pair
        for node, params in (nodes if manual_axes() else ())
        if (given := dict(getattr(node, "arguments", ())).get("shard_axes")) is not None
        for pair in specs_by_path(Option("shard_axes", given, read_shard_spec), params).items()
    ]
