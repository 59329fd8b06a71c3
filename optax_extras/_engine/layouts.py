"""How a wrapper learns which part of each leaf it holds inside `shard_map`."""

from collections.abc import Iterable

from optax_extras._base.types import Path, PyTree
from optax_extras._engine.context import Context
from optax_extras._engine.leaves import Leaves
from optax_extras._engine.node import Described, Node
from optax_extras._engine.stage import Wrapper
from optax_extras._numerics.dtypes import is_inexact
from optax_extras._sharding.placement import manual_axes
from optax_extras._sharding.splits import Layout, read_layout
from optax_extras._tree import paths
from optax_extras._tree.options import Option


def _by_path(option: Option[Layout], params: PyTree) -> dict[Path, Layout]:
    found = paths.entries(params)
    present = [
        e for e in found if not paths.is_absent(e.value) and (paths.is_entry(e.value) or is_inexact(e.value))
    ]
    return dict(zip((e.path for e in present), option.resolve(params, found, present, None), strict=True))


def given_to(nodes: Iterable[tuple[Node, PyTree]]) -> list[tuple[Path, Layout]]:
    """What these transformations were given as `shard_axes`, leaf by leaf."""
    return [
        pair
        for node, params in (nodes if manual_axes() else ())
        if isinstance(node, Described) and (given := dict(node.arguments).get("shard_axes")) is not None
        for pair in _by_path(Option("shard_axes", given, read_layout), params).items()
    ]


class Format(Wrapper):
    """A wrapper that rounds by each element's place in the whole leaf."""

    shard_axes: Option[Layout]

    def layouts(self, leaves: Leaves, context: Context) -> dict[Path, Layout]:
        """Its own `shard_axes`, or else those of the transformations inside, where a spec says most."""
        if self.shard_axes.given is not None:
            return _by_path(self.shard_axes, leaves.tree)
        found = [pair for pair in given_to(self.inner.walk(leaves.tree, context)) if pair[1] is not None]
        return dict(sorted(found, key=lambda pair: not isinstance(pair[1], tuple)))
