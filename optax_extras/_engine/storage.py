"""How a moment is loaded and stored: whole, rounded to bfloat16, in 8 bits, or as some rows of a table.

A step that is skipped must leave the state as it was. Choosing between the old and the finished
state would need both in memory, so the choice is made as each array is written.
"""

import dataclasses
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_extras._base.types import FrozenTree
from optax_extras._engine import tricks
from optax_extras._engine.noise import Noise, random_bits
from optax_extras._numerics.codes import Code
from optax_extras._numerics.dtypes import cast, dtype_of, has_short_range
from optax_extras._sharding.blocks import Blocks
from optax_extras._sharding.placement import explicit_sharding, split_like, vary_over, varying_axes
from optax_extras._tree.rows import PADDING

_KINDS: tuple[Any, ...] = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)


def _kind(leaf: Any) -> int:
    return next(rank for rank, kind in enumerate(_KINDS) if jnp.issubdtype(dtype_of(leaf), kind))


def successor(new: Any, old: Any, gate: jax.Array | None) -> Any:
    """What replaces `old` in a state: `new` with the type of `old`, or `old` if the gate is shut."""
    if hasattr(old, "dtype") and not jax.dtypes.issubdtype(old.dtype, jax.dtypes.prng_key):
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

    def load(self) -> jax.Array:
        return jnp.asarray(self.array)

    def store(self, value: jax.Array, gate: jax.Array | None) -> Self:
        return dataclasses.replace(self, array=successor(saturated(value, self.array), self.array, gate))


def is_slot(node: Any) -> bool:
    return isinstance(node, Slot)


class Rounded(Slot):
    """A moment in bfloat16, rounded stochastically with the noise of two `seeds`."""

    seeds: jax.Array

    def load(self) -> jax.Array:
        return jnp.asarray(self.array, np.float32)

    def store(self, value: jax.Array, gate: jax.Array | None) -> Self:
        return super().store(_round_stochastically(cast(value, np.dtype(np.float32)), self.seeds), gate)


@jax.custom_jvp
def _round_stochastically(value: jax.Array, seeds: jax.Array) -> jax.Array:
    """Rounds float32 up or down, with the odds that make the mean exact."""
    # bfloat16 is the upper half of float32, so noise in the lower half carries with those odds.
    noisy = lax.bitcast_convert_type(value, np.uint32) + (random_bits(value, seeds) >> 16)
    rounded = lax.bitcast_convert_type(noisy & np.uint32(0xFFFF0000), np.float32)
    return jnp.where(jnp.isfinite(value), rounded, value).astype(jnp.bfloat16)


@_round_stochastically.defjvp
def _round_stochastically_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return _round_stochastically(*primals), tangents[0].astype(jnp.bfloat16)


class Coded(Slot):
    """A moment as a byte for each element, and the largest magnitude in each block."""

    scales: jax.Array
    noise: Noise
    blocks: Blocks
    code: Code

    def load(self) -> jax.Array:
        return self.code.decode(self.array, self.blocks.spread(self.scales, self.array))

    def store(self, value: jax.Array, gate: jax.Array | None, twin: jax.Array | None = None) -> Self:
        """`twin` is `value` computed a second time, for the scales."""
        value, twin = (self._storable(x) for x in (value, value if twin is None else twin))
        if gate is not None:  # Choosing between the finished scales would take a kernel of its own.
            twin = jnp.where(gate, twin, self.blocks.spread(self.scales, twin))
        scales = successor(scales_of(twin, self.code, self.blocks), self.scales, None)
        # With 14 bits, a value that is stored again keeps its code despite float32's own rounding.
        noise = self.noise.like(value, 14)
        codes = self.code.encode(value, self.blocks.spread(scales, value), noise)
        return dataclasses.replace(self, array=successor(codes, self.array, gate), scales=scales)

    def _storable(self, value: jax.Array) -> jax.Array:
        return _without_derivative(split_like(cast(value, np.dtype(np.float32)), self.array))


def scales_of(value: jax.Array, code: Code, blocks: Blocks) -> jax.Array:
    return code.scales(value, functools.partial(blocks.reduce, rows=tricks.largest_in_rows))


@jax.custom_jvp
def _without_derivative(value: jax.Array) -> jax.Array:
    return value


@_without_derivative.defjvp
def _refuse_derivative(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    raise TypeError(
        "8-bit moments are integers, which carry no derivative from one step to the next. To"
        " differentiate through the steps, use `with_bfloat16_state` in place of `with_8bit_state`."
    )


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
        table, rows = (
            jnp.asarray(self.array),
            self.rows if gate is None else jnp.where(gate, self.rows, PADDING),
        )
        table = table.at[rows].set(
            cast(value, table.dtype), mode="drop", out_sharding=explicit_sharding(table)
        )
        return dataclasses.replace(self, array=table)


def unslotted(slot: Slot, was: Any) -> Any:
    """What goes back into the state: a slot only where a format has put one."""
    return slot if is_slot(was) else slot.array


def slot_of(leaf: Any, rows: jax.Array | None = None) -> Slot:
    return leaf if is_slot(leaf) else Slot(leaf) if rows is None else Rows(leaf, rows)
