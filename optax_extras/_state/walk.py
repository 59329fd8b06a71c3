"""The one way through a state, in any nesting of chains, partitions and wrappers.

A state shows what it is even where its transformation cannot be seen, so decisions that must not
depend on that are taken from the state.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_extras._base.types import Path, PyTree
from optax_extras._state.traits import Role, Traits, traits_of
from optax_extras._tree import paths


class Place(NamedTuple):
    """A node of a state, and where it lies. One of Flax's boxes adds nothing to a path."""

    node: Any
    path: Path = ()
    field: str = ""
    holder: Any = None  # The place of the node that has this one as its `field`.

    @property
    def traits(self) -> Traits:
        return traits_of(self.node)

    @property
    def holder_traits(self) -> Traits:
        return traits_of(self.holder and self.holder.node)

    @property
    def is_per_leaf(self) -> bool:
        """Whether it is declared to hold arrays for each leaf, and so no stage's state."""
        return self.field in (*self.holder_traits.trees, *self.holder_traits.by_leaf_name)

    def inside(self) -> list["Place"]:
        named = paths.children(self.node) or ()
        is_box = named and paths.is_box(self.node)
        return [Place(child, self.path if is_box else (*self.path, key), key, self) for key, child in named]


def walk(state: PyTree, until: Callable[[Place], Any] = lambda place: place.is_per_leaf) -> Iterator[Place]:
    """Every place, outermost first. Nothing is visited inside one for which `until` is true."""
    pending = [Place(state)]
    while pending:
        yield (place := pending.pop())
        pending += () if until(place) else reversed(place.inside())


def outermost(state: PyTree, wanted: Callable[[Place], Any]) -> list[Place]:
    return list(filter(wanted, walk(state, lambda place: place.is_per_leaf or wanted(place))))


def find(state: PyTree, wanted: type | Role | Callable[[Traits], Any]) -> list[Any]:
    """The states of this type or role, or whose traits pass this test, outermost first."""
    if isinstance(wanted, type):
        return [place.node for place in walk(state) if isinstance(place.node, wanted)]
    test = (lambda traits: traits.role is wanted) if isinstance(wanted, Role) else wanted
    return [place.node for place in walk(state) if test(place.traits)]


def rewrite(state: PyTree, change: Callable[[Place], Any]) -> PyTree:
    """`state` with `change(place)` in each place. Where that gives `...`, the walk goes on inside."""

    def visit(place: Place) -> Any:
        if (new := change(place)) is not ...:
            return new
        if not (inside := place.inside()):
            return place.node
        structure = jax.tree.structure(place.node, lambda child: child is not place.node)
        return jax.tree.unflatten(structure, map(visit, inside))

    return visit(Place(state))


def unboxed(field: Any) -> jax.Array:
    """The array in a field of a state; `nnx.Optimizer` keeps each in a variable."""
    (array,) = jax.tree.leaves(field)
    return jnp.asarray(array[...] if isinstance(array, jax.Ref) else array)
