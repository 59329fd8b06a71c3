"""Tricks that decide which computations XLA joins into one loop, repeats, or keeps in memory."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_extras._numerics.dtypes import cast
from optax_extras._sharding.placement import split_like, varying_axes
from optax_extras._xla.turns import LARGE

T = TypeVar("T")
U = TypeVar("U")


class Never(NamedTuple):
    """A false that no compiler can foresee, and one that all but a CPU's fold away with its trick."""

    anywhere: jax.Array
    on_cpu: jax.Array

    @classmethod
    def negative(cls, count: jax.Array) -> "Never":
        is_cpu = lax.platform_dependent(cpu=lambda: np.True_, default=lambda: np.False_)
        return cls(count < 0, is_cpu & (count < 0))


def computed_once(value: jax.Array, never: jax.Array) -> jax.Array:
    """`value`, divided by a 1.

    XLA copies cheap arithmetic into every loop that reads its result, where it slows compilation
    and can stop vectorisation. It does not copy a division, so the copying ends here.
    """
    # Some versions turn the division of an array by a scalar back into a product.
    return value / jnp.where(never, value if value.ndim else 2, 1).astype(value.dtype)


def stored_once(slot: Any, never: jax.Array) -> Any:
    """Where a moment's input is small, XLA would advance it again for the update, and keep an old copy."""
    return dataclasses.replace(slot, array=computed_once(slot.array, never))


def cast_once(new: jax.Array, old: jax.Array, never: jax.Array) -> jax.Array:
    """`new`. XLA copies a final cast into each loop that reads it, and would keep what it casts in memory."""
    return jnp.where(never, old, new)


def unfolded(constant: jax.Array) -> jax.Array:
    """`constant`, which XLA would otherwise reduce while it compiles, at two seconds for each million."""
    return constant + lax.optimization_barrier(jnp.zeros((), constant.dtype))


def written_out(value: jax.Array) -> jax.Array:
    """`value`, kept in memory. A GPU would fuse its sum with a moment's update, and then copy that moment."""
    return lax.optimization_barrier(value) if value.size >= LARGE else value


def in_order(earlier: T, later: U) -> tuple[T, U]:
    """The same arrays, with nothing read from `later` until `earlier` is complete.

    A GPU's scheduler starts independent work early, and would hold the scratch memory of both at once.
    """
    if len(set(map(varying_axes, jax.tree.leaves((earlier, later))))) > 1:
        return earlier, later  # In JAX 0.10's `shard_map`, the barrier would make them all vary alike.
    return lax.optimization_barrier((earlier, later))


def after(value: jax.Array, readers: Sequence[jax.Array], never: jax.Array) -> jax.Array:
    """`value`, made to depend on the results of what reads the array that it overwrites.

    Unless XLA sees that the reads come first, it copies the whole array to be safe. On a GPU this
    also keeps the write in the readers' kernel.
    """
    if not readers:
        return value
    return jnp.where(never, split_like(cast(sum(jnp.real(r) for r in readers), value.dtype), value), value)


def disguised(inputs: T, nth: int = 1, *, everywhere: bool = False) -> T:
    """The same inputs, for the `nth` repeat of a computation.

    A trust ratio reads the direction twice, and a format with scales a moment. On CPU, XLA would merge equal
    computations into one parameter-sized temporary; it cannot see through the barrier. A GPU's
    compiler repeats a short computation by itself, and only a long one needs this `everywhere`.
    """

    def hidden(inputs: T) -> T:
        # One each: in JAX 0.10's `shard_map`, a shared barrier would make them all vary across devices.
        return jax.tree.map(lambda array: lax.optimization_barrier((array, np.int32(nth)))[0], inputs)

    return hidden(inputs) if everywhere else lax.platform_dependent(inputs, cpu=hidden, default=lambda x: x)


def second_mean(total: jax.Array, term: jax.Array, share: Any) -> jax.Array:
    """`(total + term) * share` once more, for a norm. XLA would write out a mean that is read twice."""
    return (lax.optimization_barrier(total) + cast(term, total.dtype)) * share


def cast_after_select(array: jax.Array, dtype: np.dtype) -> jax.Array:
    """A cast. For AVX2, LLVM aborts the process on a select that is then converted to bfloat16."""
    return _to_bfloat16(array) if dtype == jnp.bfloat16 and array.dtype == np.float32 else cast(array, dtype)


@jax.custom_jvp
@jax.jit
def _to_bfloat16(array: jax.Array) -> jax.Array:
    def upper_half(array: jax.Array) -> jax.Array:
        bits = lax.bitcast_convert_type(lax.reduce_precision(array, 8, 7), np.uint32)
        return lax.bitcast_convert_type((bits >> 16).astype(np.uint16), jnp.bfloat16)

    return lax.platform_dependent(array, cpu=upper_half, default=lambda array: array.astype(jnp.bfloat16))


_to_bfloat16.defjvps(lambda tangent, *_: tangent.astype(jnp.bfloat16))
