"""Tricks for sums and maxima: few kernels on a GPU, and no copy of the operand on a CPU."""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_extras._base.types import Axes
from optax_extras._numerics.dtypes import abs_squared, cast
from optax_extras._sharding.placement import explicit_sharding, vary_over, varying_axes
from optax_extras._tree.stacks import other_axes
from optax_extras._xla.fusion import LARGE, computed_once, is_alone
from optax_extras._xla.tracing import traced_once

# The terms in a block of a sum, by what it takes to get one. The partial sums need scratch memory,
# so long blocks are lean; but a long block of long formulas is no longer vectorised.
STORED, CHEAP, COSTLY = 1, 16, 8


def _block_axis(array: jax.Array, block: int, stacked: Axes) -> int | None:
    """An axis of a large leaf that can be cut into blocks without cutting across a shard."""
    if array.size < LARGE or block == STORED:
        return None
    # The split may be chosen after tracing, so allow for eight devices even without a mesh.
    unit = block << (max(8, jax.typeof(array).sharding.mesh.size) - 1).bit_length()
    # Blocks of whole rows vectorise best, so the last axis is the last resort.
    axes = [*reversed(range(array.ndim - 1)), array.ndim - 1]
    return next((axis for axis in axes if axis not in stacked and array.shape[axis] % unit == 0), None)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _sum_fused(squares: jax.Array, axis: int) -> jax.Array:
    # On CPU a plain sum goes to a library that needs its whole operand in memory. The `abs`
    # changes no value, but keeps this sum in one loop with whatever computes the operand.
    zero = vary_over(jnp.zeros((), squares.dtype), varying_axes(squares))
    return lax.reduce(squares, zero, lambda total, term: total + lax.abs(term), (axis,))


@_sum_fused.defjvp
def _sum_fused_jvp(axis: int, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return _sum_fused(primals[0], axis), tangents[0].sum(axis)


@traced_once
def _sum_of_squares(array: jax.Array, stacked: Axes, axis: int | None = None, block: int = 1) -> jax.Array:
    squares = abs_squared(array)
    if axis is not None:
        shape = (*array.shape[:axis], array.shape[axis] // block, block, *array.shape[axis + 1 :])
        sharding = explicit_sharding(array)
        if sharding is not None:
            spec = tuple(sharding.spec)
            sharding = sharding.update(spec=jax.P(*spec[: axis + 1], None, *spec[axis + 1 :]))
        squares = _sum_fused(lax.reshape(squares, shape, out_sharding=sharding), axis + 1)
    return jnp.sum(squares, other_axes(stacked, array.ndim))


def sum_of_squares(array: jax.Array, stacked: Axes, block: int) -> jax.Array:
    """This device's sum over all axes but the `stacked` ones.

    On CPU a large array is summed in blocks, so that one which is computed never has to be written
    out. A GPU fuses a plain sum with its operand by itself, and blocks would only add kernels.
    """
    axis = _block_axis(array, block, stacked)
    if axis is None:
        return _sum_of_squares(array, stacked)
    return lax.platform_dependent(
        cpu=lambda: _sum_of_squares(array, stacked, axis, block),
        default=lambda: _sum_of_squares(array, stacked),
    )


def two_sums_of_squares(
    update: jax.Array, moment: jax.Array, stacked: Axes, block: int
) -> tuple[jax.Array, jax.Array]:
    """`sum_of_squares` of an update, and of a moment behind it, which is summed in blocks of `block`.

    With one more sum, a GPU would no longer advance the moments in place. So there the two are the parts of
    one complex sum.
    """

    def apart() -> tuple[jax.Array, jax.Array]:
        return sum_of_squares(update, stacked, COSTLY), sum_of_squares(moment, stacked, block)

    def together() -> tuple[jax.Array, jax.Array]:
        total = lax.complex(abs_squared(update), abs_squared(moment)).sum(other_axes(stacked, update.ndim))
        return total.real, total.imag

    return lax.platform_dependent(cpu=apart, default=together)


def largest_in_rows(array: jax.Array) -> jax.Array:
    """The largest magnitude along the last axis of a float32 array; NaN where there is one.

    On CPU a maximum of floats, or of more than 32 terms, needs its whole operand in memory. But
    magnitudes are in the order of their bits, and two maxima of different types are not merged again.
    """

    def on_cpu(sizes: jax.Array) -> jax.Array:
        bits = lax.bitcast_convert_type(sizes, np.int32)
        bits = jnp.pad(bits, [(0, 0)] * (bits.ndim - 1) + [(0, -bits.shape[-1] % 32)])
        partial = bits.reshape(*bits.shape[:-1], -1, 32).max(-1)
        return lax.bitcast_convert_type(lax.bitcast_convert_type(partial, np.uint32).max(-1), np.float32)

    return lax.platform_dependent(jnp.abs(array), cpu=on_cpu, default=lambda sizes: sizes.max(-1))


def signed_largest_in_rows(array: jax.Array, if_any_negative: int) -> jax.Array:
    """`largest_in_rows` with this sign where a row has a negative, and elsewhere with the other.

    A GPU would write out two reductions' results, and join them in a further kernel.
    """

    def signed(largest: jax.Array, has_negative: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jnp.where(has_negative == (if_any_negative > 0), largest, 0 - largest), has_negative

    def together(array: jax.Array) -> tuple[jax.Array, jax.Array]:
        first = tuple(vary_over(jnp.zeros((), kind), varying_axes(array)) for kind in (np.float32, bool))
        join = lambda a, b: signed(jnp.maximum(abs(a[0]), abs(b[0])), a[1] | b[1])  # noqa: E731
        return lax.reduce((array, array < 0), first, join, (array.ndim - 1,))

    def apart(array: jax.Array) -> tuple[jax.Array, jax.Array]:
        return signed(largest_in_rows(array), largest_in_rows(jnp.minimum(array, 0)) > 0)

    return lax.platform_dependent(array, cpu=apart, default=together)[0]


def _in_groups(items: Sequence[Any], kinds: Sequence[Any], apart: Any, together: Any) -> Iterator[Any]:
    """The indices and the result of each group of one kind, which an accelerator works on `together`."""
    groups = collections.defaultdict(list)
    for index, kind in enumerate(kinds):
        groups[kind].append(index)
    for kind, indices in groups.items():
        group = [items[index] for index in indices]
        single = kind is None or len(group) == 1
        yield indices, apart(group) if single else lax.platform_dependent(group, cpu=apart, default=together)


def total_of_squares(arrays: Sequence[jax.Array], dtype: np.dtype, scale: float) -> jax.Array:
    """This device's sum over all `arrays`, each times `scale`.

    On an accelerator each sum is a kernel, whose launch costs more than a small leaf does. So small
    leaves of one type are stacked first; but not on a mesh, which may split them in different ways.
    """

    def scaled(array: jax.Array) -> jax.Array:
        return array if scale == 1 else array * scale

    def apart(group: Sequence[jax.Array]) -> jax.Array:
        return jnp.stack([cast(sum_of_squares(scaled(array), (), CHEAP), dtype) for array in group])

    def together(group: Sequence[jax.Array]) -> jax.Array:
        # Sums at two scales share one stack: a kernel with two takes seconds to compile.
        return cast(_sum_of_squares(scaled(jnp.stack(group)), (0,)), dtype)

    kinds = [jax.typeof(a) if a.size < LARGE and is_alone(a) else None for a in arrays]
    return jnp.concatenate([sums for _, sums in _in_groups(arrays, kinds, apart, together)]).sum()


def for_each_leaf(
    formula: Callable[..., jax.Array], leaves: Sequence[tuple[jax.Array, ...]], *shared: Any
) -> list[jax.Array]:
    """`formula(*norms, *shared)` for the norms of each leaf: on an accelerator, in one kernel for all."""

    def apart(group: Sequence[tuple[jax.Array, ...]]) -> list[jax.Array]:
        return [_once(formula, norms, shared) for norms in group]

    def together(group: Sequence[tuple[jax.Array, ...]]) -> list[jax.Array]:
        results = formula(*map(jnp.stack, zip(*group, strict=True)), *shared)
        # A bare slice is a kernel of its own, but slices with a choice after them are merged.
        return [lax.select(group[0][0] < 0, group[0][0], result) for result in results]

    kinds = [None if norms[0].ndim else tuple(map(jax.typeof, norms)) for norms in leaves]
    groups = _in_groups(leaves, kinds, apart, together)
    results = {index: result for group in groups for index, result in zip(*group, strict=True)}
    return [results[index] for index in range(len(leaves))]


@traced_once
def _once(formula: Callable[..., jax.Array], norms: Sequence[jax.Array], shared: Any) -> jax.Array:
    return computed_once(formula(*norms, *shared))
