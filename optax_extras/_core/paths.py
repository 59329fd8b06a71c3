"""Names for leaves that read the same in Linen, NNX and Equinox, at `init` and at `update`."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from optax_extras._core.rows import SparseRows
from optax_extras._core.types import Path, PyTree


class Entry(NamedTuple):
    """A leaf, or the place of one that is `None` or hidden by `optax.masked`."""

    path: Path
    value: Any
    holder: type | None
    siblings: Path = ()

    @property
    def name(self) -> str:
        return "/".join(self.path) or "<root>"


def is_hidden(value: Any) -> bool:
    return isinstance(value, optax.MaskedNode)


def is_entry(value: Any) -> bool:
    return value is None or isinstance(value, SparseRows | optax.MaskedNode)


def is_numeric(value: Any) -> bool:
    kinds = jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct | int | float | complex
    return isinstance(value, kinds)


def children(node: Any) -> list[tuple[str, Any]] | None:
    """A pytree node's children by name, or `None` for a leaf."""
    if is_numeric(node):
        return None
    flat, _ = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    if flat and not flat[0][0]:
        return None
    return [(jax.tree_util.keystr(keys, simple=True), child) for keys, child in flat]


@functools.cache
def _is_flax_box(kind: type) -> bool:
    # NNX boxes parameters at `init` and unboxes them at `update`, so a box adds nothing to a path.
    return any(
        base.__module__.startswith("flax.") and base.__name__ in ("Variable", "AxisMetadata")
        for base in kind.__mro__
    )


def entries(tree: PyTree, is_leaf: Any = is_entry) -> list[Entry]:
    """The entries of `tree`, in the order of `jax.tree.leaves(tree, is_leaf)`."""

    def walk(node: Any, path: Path, holder: type | None, siblings: Path) -> Iterator[Entry]:
        named = None if is_leaf(node) else children(node)
        if named is None:
            yield Entry(path, node, holder, siblings)
        elif len(named) == 1 and _is_flax_box(type(node)):  # type: ignore[arg-type]
            yield from walk(named[0][1], path, holder, siblings)
        else:
            keys = tuple(key for key, _ in named)
            for key, child in named:
                yield from walk(child, (*path, key), type(node), keys)

    return list(walk(tree, (), None, ()))


def list_names(found: Sequence[Entry], most: int = 40) -> str:
    names = ", ".join(entry.name for entry in found[:most])
    return names if len(found) <= most else f"{names} and {len(found) - most} more"
