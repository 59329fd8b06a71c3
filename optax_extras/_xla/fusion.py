"""Tricks that decide which computations XLA joins into one loop, and which results it keeps in memory."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_extras._base.types import is_traced
from optax_extras._numerics.dtypes import cast, is_inexact
from optax_extras._sharding.placement import split_like, varying_axes

T = TypeVar("T")
U = TypeVar("U")

# Below this size a leaf stays in the cache anyway, and a trick would only lengthen compilation.
LARGE = 2**15


def _on_cpu(trick: Callable[[T], T], value: T) -> T:
    return lax.platform_dependent(value, cpu=trick, default=lambda value: value)


def as_operand(constant: int) -> jax.Array:
    """A uint32 that a kernel reads. Written into it, it would make each leaf's kernel another to compile."""
    return lax.optimization_barrier(np.uint32(constant))


def _never() -> jax.Array:
    """A false that no compiler can foresee."""
    return lax.optimization_barrier(np.False_)


def computed_once(value: jax.Array) -> jax.Array:
    """`value`, kept in memory on a CPU.

    There XLA copies cheap arithmetic into every loop that reads its result, where it slows compilation and
    can stop vectorisation. It does not copy a division, so this divides by a 1.
    """
    # Some versions turn the division of an array by a scalar back into a product.
    return _on_cpu(lambda x: x / jnp.where(_never(), x if x.ndim else 2, 1).astype(x.dtype), value)


def stored_once(new: T, old: T) -> T:
    """`new`, for later loops on a CPU to read. They would compute it again, and so need a copy of `old`."""

    def kept(new: jax.Array, old: jax.Array) -> jax.Array:
        if new is old:
            return new
        return computed_once(new) if is_inexact(new) else _on_cpu(lambda x: jnp.where(_never(), old, x), new)

    return jax.tree.map(kept, new, old)


def _disguised(array: jax.Array) -> jax.Array:
    # A barrier of its own: in JAX 0.10's `shard_map`, a shared one would make all vary across devices.
    return lax.optimization_barrier((array, np.int32(1)))[0]


def computed_anew(inputs: T) -> T:
    """The same inputs, for a computation that is cheaper to repeat than to keep in memory.

    A GPU's compiler repeats a short one by itself. On a CPU, XLA would merge the two into one
    parameter-sized temporary, if it saw that these are equal.
    """
    return _on_cpu(functools.partial(jax.tree.map, _disguised), inputs)


def decoded_anew(slot: Any) -> Any:
    """The same for a slot with scales, whose decoding can be so long that a GPU would keep its result too."""
    return jax.tree.map(lambda leaf: leaf if leaf is slot.array else _disguised(leaf), slot)


def read_anew(slot: Any) -> Any:
    """The same for codes that were just written, of which a GPU would keep a float32 copy."""
    return slot if is_inexact(slot.array) else jax.tree.map(_disguised, slot)


def is_alone(array: jax.Array) -> bool:
    """Whether no mesh of several devices is known to hold `array`."""
    meshes = jax.typeof(array).sharding.mesh, jax.sharding.get_abstract_mesh()
    return is_traced(array) and all(mesh.size <= 1 for mesh in meshes)


def one_at_a_time(
    work: Callable[[int, jax.Array], tuple[jax.Array, T]], leaves: Mapping[int, jax.Array]
) -> dict[int, tuple[jax.Array, T]]:
    """`work` for each leaf. On a lone CPU, a large one waits for the first result of the one before it.

    XLA would start them all at once, and so keep a temporary for each where they can share one.
    """
    results, corner = {}, None
    for index, leaf in leaves.items():
        waits = leaf.size >= LARGE and is_alone(leaf)
        if waits and corner is not None:
            leaf = _on_cpu(functools.partial(after, others=[corner]), leaf)
        first, rest = work(index, leaf)
        if waits:
            first = _on_cpu(lax.optimization_barrier, first)
            corner = computed_once(first[(0,) * first.ndim].astype(np.float32))
        results[index] = first, rest
    return results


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


def after(value: jax.Array, others: Sequence[Any]) -> jax.Array:
    """`value`, made to depend on `others` by a choice that never falls on them.

    Unless XLA sees that all reads of an array come before it is overwritten, it copies the array to be safe.
    On a GPU this also keeps `value` in the kernel that writes the others, and so saves a pass.
    """
    if not others:
        return value
    total = split_like(cast(sum(cast(other, np.dtype(np.float32)) for other in others), value.dtype), value)
    return jnp.where(_never(), total, value)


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
