"""Every compiler trick. None changes a result, and each says what it avoids.

A trick is chosen for the platform that a step is compiled for, which need not be the one that
traces it: by `lax.platform_dependent`, or by `Never.on_cpu`.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_extras._base.traces import is_traced
from optax_extras._numerics.dtypes import abs_squared, cast
from optax_extras._sharding.placement import explicit_sharding, split_like, vary_over, varying_axes

T = TypeVar("T")
# Below this size a leaf stays in the cache anyway, and a CPU's trick would only lengthen compilation.
LARGE = 2**15
# The terms in a block of a sum, by what it takes to get one. The partial sums need scratch memory,
# so long blocks are lean; but a long block of long formulas is no longer vectorised.
STORED, CHEAP, COSTLY = 1, 16, 8


def kernel(function: Callable[..., T]) -> Callable[..., T]:
    """Traces `function` once for each shape, not once for each leaf. All but arrays stay constants."""

    @functools.wraps(function, assigned=("__name__",))
    def rebuilt(structure: Any, constants: tuple[Any, ...], *arrays: Any) -> T:
        rest = iter(arrays)
        return function(*structure.unflatten([next(rest) if leaf is ... else leaf for leaf in constants]))

    del rebuilt.__wrapped__  # `jit` would look for the static arguments in that signature.
    jitted = jax.jit(rebuilt, static_argnums=(0, 1))

    @functools.wraps(function)
    def call(*args: Any) -> T:
        leaves, structure = jax.tree.flatten(args)
        constants = tuple(... if isinstance(x, jax.Array | np.ndarray | np.generic) else x for x in leaves)
        result: T = jitted(
            structure, constants, *(x for x, c in zip(leaves, constants, strict=True) if c is ...)
        )
        return result

    return call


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


def coded_once(slot: Any, old: Any, never: jax.Array) -> Any:
    """XLA copies a final cast into each loop that reads it, and would keep what it casts in memory."""
    codes, scales = jnp.where(never, old.array, slot.array), computed_once(slot.scales, never)
    return dataclasses.replace(slot, array=codes, scales=scales)


def unfolded(constant: jax.Array) -> jax.Array:
    """`constant`, which XLA would otherwise reduce while it compiles, at two seconds for each million."""
    return constant + lax.optimization_barrier(jnp.zeros((), constant.dtype))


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

    A trust ratio reads the direction twice, and 8-bit storage a moment. On CPU, XLA would merge equal
    computations into one parameter-sized temporary; it cannot see through the barrier. A GPU's
    compiler repeats a short computation by itself, and only a long one needs this `everywhere`.
    """

    def hidden(inputs: T) -> T:
        # One each: in JAX 0.10's `shard_map`, a shared barrier would make them all vary across devices.
        return jax.tree.map(lambda array: lax.optimization_barrier((array, np.int32(nth)))[0], inputs)

    return (
        hidden(inputs)
        if everywhere
        else lax.platform_dependent(inputs, cpu=hidden, default=lambda same: same)
    )


def second_mean(total: jax.Array, term: jax.Array, share: Any) -> jax.Array:
    """`(total + term) * share` once more, for a norm. XLA would write out a mean that is read twice."""
    return (lax.optimization_barrier(total) + cast(term, total.dtype)) * share


def unless_transformed(fast: Callable[..., T], plain: Callable[..., T]) -> Callable[..., T]:
    """`fast`, but `plain` under `vmap` and `grad`. A `vmap` may own the mesh axes that `fast` splits over."""
    batched = jax.custom_batching.custom_vmap(fast)

    @batched.def_vmap
    def _(size: int, mapped: Any, *args: Any) -> tuple[T, Any]:
        axes = jax.tree.map(lambda is_mapped: 0 if is_mapped else None, tuple(mapped))
        results = jax.vmap(plain, axes, axis_size=size)(*args)
        return results, jax.tree.map(lambda _: True, results)

    @jax.custom_jvp
    def function(*args: Any) -> T:
        return batched(*args)

    function.defjvp(functools.partial(jax.jvp, plain))
    return function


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


def _is_alone(array: jax.Array) -> bool:
    """Whether no mesh of several devices is known to hold `array`."""
    return (
        is_traced(array)
        and max(jax.typeof(array).sharding.mesh.size, jax.sharding.get_abstract_mesh().size) <= 1
    )


def _takes_turns(array: jax.Array) -> bool:
    return _is_alone(array) and array.size >= LARGE and not varying_axes(array)


class Turns:
    """Makes the large leaves of a rule with many moments take turns, on a lone CPU.

    There each moment is a loop of its own, and XLA runs one loop of every leaf before the next
    loop of any, so each reads from memory again. In turns, a leaf's later loops find it in the cache.
    """

    def __init__(self, never: jax.Array, moments: int) -> None:
        self._never, self._wanted = never, moments > 2
        self._last: jax.Array | None = None

    def _applies(self, array: jax.Array) -> bool:
        return self._wanted and _takes_turns(array)

    def wait(self, gradient: jax.Array) -> jax.Array:
        """`gradient` times a 1 that exists only once the last large leaf is `done`."""
        if self._last is None or not self._applies(gradient):
            return gradient
        return gradient * _one_after(self._last, self._never).astype(gradient.dtype)

    def done(self, moment: jax.Array) -> None:
        if self._applies(moment):
            self._last = moment


class Copies:
    """Copies of the low bytes of 24-bit weights, made one leaf after another on a lone CPU.

    A weight and its byte are two loops there, and each overwrites what the other reads. XLA would
    copy every byte first; these copies can share their memory.
    """

    def __init__(self, never: jax.Array, earlier: Sequence[Any]) -> None:
        self._never, self._earlier = never, list(earlier)

    def of(self, low_byte: jax.Array) -> jax.Array:
        if not _takes_turns(low_byte):
            return low_byte
        never = self._never
        for array in filter(_takes_turns, self._earlier):
            never &= _one_after(array, self._never) == 0
        return jnp.where(never, jnp.zeros_like(low_byte), low_byte)

    def done(self, low_byte: jax.Array) -> None:
        self._earlier = [low_byte] if _takes_turns(low_byte) else self._earlier


@jax.jit
def _one_after(array: jax.Array, never: jax.Array) -> jax.Array:
    def from_an_element() -> jax.Array:
        return 1 / jnp.where(never, array[(0,) * array.ndim].real.astype(np.float32), 1)

    return lax.platform_dependent(cpu=from_an_element, default=lambda: jnp.ones_like(never, np.float32))


def _block_axis(array: jax.Array, block: int, layer_axes: int) -> int | None:
    """An axis of a large leaf that can be cut into blocks without cutting across a shard."""
    if array.size < LARGE or block == STORED:
        return None
    # The split may be chosen after tracing, so allow for eight devices even without a mesh.
    unit = block << (max(8, jax.typeof(array).sharding.mesh.size) - 1).bit_length()
    # Blocks of whole rows vectorise best, so the last axis is the last resort.
    axes = [*reversed(range(layer_axes, array.ndim - 1)), array.ndim - 1]
    return next((axis for axis in axes if axis >= layer_axes and array.shape[axis] % unit == 0), None)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _sum_fused(squares: jax.Array, axis: int) -> jax.Array:
    # On CPU a plain sum goes to a library that needs its whole operand in memory. The `abs`
    # changes no value, but keeps this sum in one loop with whatever computes the operand.
    zero = vary_over(jnp.zeros((), squares.dtype), varying_axes(squares))
    return lax.reduce(squares, zero, lambda total, term: total + lax.abs(term), (axis,))


@_sum_fused.defjvp
def _sum_fused_jvp(axis: int, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return _sum_fused(primals[0], axis), tangents[0].sum(axis)


@kernel
def _sum_of_squares(array: jax.Array, layer_axes: int, axis: int | None = None, block: int = 1) -> jax.Array:
    squares = abs_squared(array)
    if axis is not None:
        shape = (*array.shape[:axis], array.shape[axis] // block, block, *array.shape[axis + 1 :])
        sharding = explicit_sharding(array)
        if sharding is not None:
            spec = tuple(sharding.spec)
            sharding = sharding.update(spec=jax.P(*spec[: axis + 1], None, *spec[axis + 1 :]))
        squares = _sum_fused(lax.reshape(squares, shape, out_sharding=sharding), axis + 1)
    return jnp.sum(squares, tuple(range(layer_axes, array.ndim)))


def sum_of_squares(
    array: jax.Array, layer_axes: int, block: int, again: Callable[[], jax.Array] | None = None
) -> jax.Array:
    """This device's sum over all axes after `layer_axes`. `again` computes `array` a second time.

    On CPU a large array is summed in blocks, so that one which is computed never has to be written
    out. A GPU fuses a plain sum with its operand by itself, and blocks would only add kernels.
    """
    axis = _block_axis(array, block, layer_axes)
    array = array if again is None or array.size < LARGE else again()
    if axis is None:
        return _sum_of_squares(array, layer_axes)
    return lax.platform_dependent(
        cpu=lambda: _sum_of_squares(array, layer_axes, axis, block),
        default=lambda: _sum_of_squares(array, layer_axes),
    )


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


def _in_groups(items: Sequence[Any], kinds: Sequence[Any], apart: Any, together: Any) -> Iterator[Any]:
    """The indices and the result of each group of one kind, which an accelerator works on `together`."""
    groups = collections.defaultdict(list)
    for index, kind in enumerate(kinds):
        groups[kind].append(index)
    for kind, indices in groups.items():
        group = [items[index] for index in indices]
        single = kind is None or len(group) == 1
        yield indices, apart(group) if single else lax.platform_dependent(group, cpu=apart, default=together)


def total_of_squares(arrays: Sequence[jax.Array], dtype: np.dtype) -> jax.Array:
    """This device's sum over all `arrays`.

    On an accelerator each sum is a kernel, whose launch costs more than a small leaf does. So small
    leaves of one type are stacked first; but not on a mesh, which may split them in different ways.
    """

    def apart(group: Sequence[jax.Array]) -> jax.Array:
        return jnp.stack([cast(sum_of_squares(array, 0, CHEAP), dtype) for array in group])

    def together(group: Sequence[jax.Array]) -> jax.Array:
        return cast(_sum_of_squares(jnp.stack(group), 1), dtype)

    kinds = [jax.typeof(a) if a.size < LARGE and _is_alone(a) else None for a in arrays]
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


@kernel
def _once(formula: Callable[..., jax.Array], norms: Sequence[jax.Array], shared: Any) -> jax.Array:
    return computed_once(formula(*norms, *shared), norms[0] < 0)
