"""Any state as plain names and cells, so that a typed one and a checkpoint's dicts read alike."""

import dataclasses
from collections.abc import Container, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from optax_extras._base.types import Path
from optax_extras._sharding.placement import readable
from optax_extras._state import Place
from optax_extras._tree import paths

# What a checkpoint makes of one of Flax's boxes is a dict with this key.
_BOX = ("value",)


@dataclasses.dataclass(eq=False)
class Cell:
    """Holds one array. Replacing it frees the old one, so a new state is never in memory twice."""

    array: Any


class Branch(NamedTuple):
    kind: type
    fields: dict[str, Any]


Outline: TypeAlias = Branch | Cell


def outline(place: Place) -> Outline:
    node, inside = place.node, place.inside()
    if paths.children(node) is None:
        if not isinstance(node, Mapping):  # JAX takes a mapping of a class that it does not know for a leaf.
            return Cell(readable(node))
        inside = [Place(child, field=str(key)) for key, child in node.items()]
    if len(inside) == 1 and paths.is_box(node):
        return outline(inside[0])
    return Branch(type(node), {child.field: outline(child) for child in inside})


def cells(node: Outline, path: Path = ()) -> Iterator[tuple[Path, Cell]]:
    """In the order of `jax.tree.leaves`."""
    if isinstance(node, Cell):
        yield path, node
    else:
        for key, child in node.fields.items():
            yield from cells(child, (*path, key))


def by_path(node: Outline, leaves: Container[Path] = ()) -> dict[Path, Cell]:
    """The cells, out of their boxes. `leaves` tells a box from a parameter that is called "value"."""
    return {
        path[:-1] if path[-1:] == _BOX and path not in leaves else path: cell for path, cell in cells(node)
    }


def is_array(node: Outline) -> bool:
    return by_path(node).keys() == {()}


def name_of(path: Path) -> str:
    return "/".join(path) or "<root>"
