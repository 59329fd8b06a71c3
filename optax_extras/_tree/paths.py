"""Names for leaves that read the same in Linen, NNX and Equinox, at `init` and at `update`."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from optax_extras._base.types import Path, PyTree
from optax_extras._tree.rows import SparseRows


class Entry(NamedTuple):
    """A leaf, or the place of one that is `None` or hidden by `optax.masked`."""

    path: Path
    value: Any
    holder: type | None
    siblings: Path = ()
    box: Any = None
    # The entry of the node that holds it.
    parent: Any = None
    # What a layout says, where `weights_only` would go by its name.
    is_weight: bool | None = None

    @property
    def name(self) -> str:
        return "/".join(self.path) or "<root>"


def is_hidden(value: Any) -> bool:
    return isinstance(value, optax.MaskedNode)


def is_absent(value: Any) -> bool:
    return value is None or is_hidden(value)


def is_entry(value: Any) -> bool:
    return value is None or isinstance(value, SparseRows | optax.MaskedNode)


def is_numeric(value: Any) -> bool:
    kinds = jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct | int | float | complex
    return isinstance(value, kinds)


def key_name(keys: Any) -> str:
    return jax.tree_util.keystr(keys, simple=True)


def children(node: Any) -> list[tuple[str, Any]] | None:
    """A pytree node's children by name, or `None` for a leaf."""
    if is_numeric(node):
        return None
    flat, _ = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    if flat and not flat[0][0]:
        return None
    return [(key_name(keys), child) for keys, child in flat]


def is_nnx_variable(node: Any) -> bool:
    return bool((nnx := sys.modules.get("flax.nnx")) and isinstance(node, nnx.Variable))  # Flax is optional.


def is_box(node: Any) -> bool:
    """Whether `node` is one of Flax's boxes, which add nothing to a path: NNX has them at `init` only."""
    meta = sys.modules.get("flax.core.meta")
    return is_nnx_variable(node) or bool(meta and isinstance(node, meta.AxisMetadata))


def entries(tree: PyTree, is_leaf: Any = is_entry) -> list[Entry]:
    """The entries of `tree`, in the order of `jax.tree.leaves(tree, is_leaf)`."""

    def walk(entry: Entry) -> Iterator[Entry]:
        named = None if is_leaf(entry.value) else children(entry.value)
        if named is None:
            yield entry
        elif len(named) == 1 and is_box(entry.value):
            yield from walk(entry._replace(value=named[0][1], box=entry.value))
        else:
            keys = tuple(key for key, _ in named)
            for key, child in named:
                yield from walk(Entry((*entry.path, key), child, type(entry.value), keys, parent=entry))

    return list(walk(Entry((), tree, None)))


def leaves(tree: PyTree) -> list[Entry]:
    """The entries of `jax.tree.leaves(tree)` alone."""
    return entries(tree, is_leaf=lambda _: False)


def map_entries(change: Callable[[Entry], Any], tree: PyTree, is_leaf: Any = is_entry) -> PyTree:
    return jax.tree.unflatten(jax.tree.structure(tree, is_leaf), map(change, entries(tree, is_leaf)))


def with_none_hidden(gradients: PyTree) -> PyTree:
    """Where a gradient is `None` its parameters are still there, for a pattern to match."""
    return jax.tree.map(lambda g: optax.MaskedNode() if g is None else g, gradients, is_leaf=is_entry)


def hidden_from(state: PyTree, wanted: Iterable[Path]) -> set[Path]:
    """Those of the parameters' paths at which the trees in `state` have only what a mask has hidden."""
    endings: dict[bool, set[Path]] = {True: set(), False: set()}
    for entry in entries(state):
        endings[is_hidden(entry.value)].update(entry.path[start:] for start in range(len(entry.path)))
    return endings[True].intersection(wanted) - endings[False]


def same_structure(first: PyTree, second: PyTree, is_leaf: Any = None) -> bool:
    structures: list[Any] = [jax.tree.structure(tree, is_leaf) for tree in (first, second)]
    return bool(structures[0] == structures[1])


def list_names(found: Sequence[Entry], most: int = 40) -> str:
    names = ", ".join(entry.name for entry in found[:most])
    return names if len(found) <= most else f"{names} and {len(found) - most} more"
