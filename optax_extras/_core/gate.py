"""Lets a guard skip a step at no cost.

Choosing between the old and the finished state needs both in memory at once. So a guard
hands its verdict down, and our stages choose as they write, in place. The guard then
chooses for whatever is left, such as the state of an optax stage.
"""

import weakref
from typing import Any

import jax
import jax.numpy as jnp

from optax_extras._core.dtypes import cast
from optax_extras._core.shards import vary_like
from optax_extras._core.types import PyTree

# The extra argument of `update` that carries a gate.
GATE = "optax_extras_gate"


@jax.tree_util.register_pytree_node_class
class Gate:
    """A verdict on this step, and a record of the arrays that already obey it."""

    def __init__(self, is_open: jax.Array) -> None:
        self.is_open = is_open
        self._settled: dict[int, tuple[weakref.ref[Any], int]] = {}

    # Across a `jit` boundary the record is lost, which costs a second choice and nothing else.
    def tree_flatten(self) -> tuple[tuple[jax.Array], None]:
        return (self.is_open,), None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: tuple[jax.Array]) -> "Gate":
        return cls(*leaves)

    def settle(self, new: jax.Array, old: Any) -> jax.Array:
        """Records that `new` is the right successor of `old`, whatever the verdict."""
        if isinstance(new, jax.Array):  # `optax.tree.set` can put a plain number in a state.
            self._settled[id(new)] = (weakref.ref(new), id(old))
        return new

    def choose(self, new: jax.Array, old: Any) -> jax.Array:
        reference, predecessor = self._settled.get(id(new), (None, None))
        if reference is not None and reference() is new and predecessor == id(old):
            return new
        return self.settle(jnp.where(self.is_open, typed_like(new, old), old), old)


def typed_like(new: Any, old: Any) -> Any:
    """`new` with the type of `old`, so that a state's types never change after `init`."""
    if not hasattr(old, "dtype") or jax.dtypes.issubdtype(old.dtype, jax.dtypes.prng_key):
        return new
    return vary_like(cast(new, jax.dtypes.canonicalize_dtype(old.dtype)), old)


def commit(new: PyTree, old: PyTree, gate: Gate | None) -> PyTree:
    """The state to store: `new` with the types of `old`, or `old` if the gate is shut."""
    return jax.tree.map(typed_like if gate is None else gate.choose, new, old)
