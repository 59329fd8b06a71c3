"""How a moment is loaded and stored: whole, as some rows of a table, or in a format's own way.

A step that is skipped must leave the state as it was. Choosing between the old and the finished
state would need both in memory, so the choice is made as each array is written.
"""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from optax_extras._base.types import FrozenTree
from optax_extras._numerics.dtypes import cast, dtype_of, has_short_range
from optax_extras._sharding.placement import explicit_sharding, split_like, vary_over, varying_axes
from optax_extras._tree.rows import PADDING

_KINDS: tuple[Any, ...] = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)


def _kind(leaf: Any) -> int:
    return next(rank for rank, kind in enumerate(_KINDS) if jnp.issubdtype(dtype_of(leaf), kind))


def successor(new: Any, old: Any, gate: jax.Array | None) -> Any:
    """What replaces `old` in a state: `new` with the type of `old`, or `old` if the gate is shut."""
    is_firm = isinstance(new, jax.Array) and isinstance(old, jax.Array) and not new.weak_type
    is_alike = is_firm and jax.typeof(new) == jax.typeof(old)
    if not is_alike and hasattr(old, "dtype") and not jax.dtypes.issubdtype(old.dtype, jax.dtypes.prng_key):
        # A state that starts as the Python 0 and goes on as a fraction must not be cut to an integer.
        dtype = dtype_of(new if _kind(new) > _kind(old) else old)
        new = vary_over(split_like(cast(new, dtype), old), varying_axes(old))
        old = old if gate is None else cast(old, dtype)
    return new if gate is None else jnp.where(gate, new, old)


def saturated(value: Any, stored: Any) -> Any:
    """`value`, within the range of a dtype such as float16: one infinity would ruin a moment for good."""
    if not has_short_range(dtype_of(stored)):
        return value
    largest = float(jnp.finfo(stored.dtype).max)
    return jnp.clip(value, -largest, largest)


class Slot(FrozenTree):
    """One leaf of a moment, held whole. A format puts its own slots in the state for one step."""

    array: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return np.shape(self.array)

    @property
    def relative_error(self) -> float:
        """About how far a stored value is off, as a share of its size."""
        return float(jnp.finfo(dtype_of(self.array)).eps)

    def load(self) -> jax.Array:
        return jnp.asarray(self.array)

    def store(self, value: jax.Array, gate: jax.Array | None) -> Self:
        return dataclasses.replace(self, array=successor(saturated(value, self.array), self.array, gate))


def is_slot(node: Any) -> bool:
    return isinstance(node, Slot)


class Rows(Slot):
    """The listed rows of a table. Padding reads the last row, and is dropped when it is written."""

    rows: jax.Array

    def load(self) -> jax.Array:
        table = jnp.asarray(self.array)
        sharding = explicit_sharding(table)
        if sharding is not None:
            sharding = sharding.update(spec=jax.P(None, *sharding.spec[1:]))
        return table.at[self.rows].get(mode="clip", out_sharding=sharding)

    def store(self, value: jax.Array, gate: jax.Array | None) -> Self:
        # A skipped step turns every row into padding, which costs nothing table-sized.
        rows = self.rows if gate is None else jnp.where(gate, self.rows, PADDING)
        old = jnp.asarray(self.array)
        table = old.at[rows].set(cast(value, old.dtype), mode="drop", out_sharding=explicit_sharding(old))
        return dataclasses.replace(self, array=table)


def unslotted(slot: Slot, was: Any) -> Any:
    """What goes back into the state: a slot only where a format has put one."""
    return slot if is_slot(was) else slot.array


def slot_of(leaf: Any, rows: jax.Array | None = None) -> Slot:
    return leaf if is_slot(leaf) else Slot(leaf) if rows is None else Rows(leaf, rows)
