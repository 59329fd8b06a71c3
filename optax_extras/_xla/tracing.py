"""Tricks that decide what is traced, and how often."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax

from optax_extras._base.types import is_traced
from optax_extras._sharding.placement import vary_over, zeros_of

T = TypeVar("T")


def traced_once(function: Callable[..., T]) -> Callable[..., T]:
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
        return jitted(structure, constants, *(x for x, c in zip(leaves, constants, strict=True) if c is ...))

    return call


def traced_apart(function: Callable[..., T], args: tuple[Any, ...]) -> tuple[Callable[..., T], list[Any]]:
    """`function` as one of the traced arrays in `args`, and those. JAX would make arrays of the constants."""
    leaves, structure = jax.tree.flatten(args)
    constants = [... if is_traced(leaf) else leaf for leaf in leaves]

    def call(traced: list[Any], *others: Any, **options: Any) -> T:
        rest = iter(traced)
        rebuilt = jax.tree.unflatten(structure, [next(rest) if leaf is ... else leaf for leaf in constants])
        return function(*rebuilt, *others, **options)

    return call, list(filter(is_traced, leaves))


def with_derivative_of(other: Callable[..., T], function: Callable[..., T], *args: Any) -> T:
    """`function(*args)`, with the derivative of `other`, which is traced only if that is needed."""
    (value, traced), (smooth, _) = traced_apart(function, args), traced_apart(other, args)
    both = jax.custom_jvp(value)
    both.defjvp(lambda primals, tangents: (both(*primals), jax.jvp(smooth, primals, tangents)[1]))
    return both(traced)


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


def switch_or_idle(
    index: jax.Array, branches: Sequence[Callable[..., T]], idle: Callable[..., T], *operands: Any
) -> T:
    """`lax.switch` with `idle` as its last branch, which first gets the types that the others give.

    All branches must give the same types, and `jax.eval_shape` would trace the work a second time.
    """
    kinds: list[Any] = []

    def noting_types(branch: Callable[..., T], *operands: Any) -> T:
        result = branch(*operands)
        kinds.append(jax.tree.map(jax.typeof, result))
        return result

    noting = [functools.partial(noting_types, branch) for branch in branches]

    def typed_idle(*operands: Any) -> T:
        if not kinds:  # Under `jax.disable_jit`, only the chosen branch is called.
            noting[-1](*operands)
        return idle(kinds[-1], *operands)

    return lax.switch(index, [*noting, typed_idle], *operands)


def self_contained(work: Callable[[], T]) -> Callable[[], T]:
    """JAX's `grad` fails on a value from inside `auto_axes` that a branch keeps for its backward pass."""
    return jax.checkpoint(work, prevent_cse=False)


def zeros_unless(wanted: jax.Array, work: Callable[[], T]) -> T:
    """`work()`, or zeros at no cost. A `where` would compute, and communicate, in either case."""
    return switch_or_idle(
        (~wanted).astype(np.int32), [self_contained(work)], functools.partial(jax.tree.map, zeros_of)
    )


def same_unless(wanted: jax.Array, work: Callable[[], T], same: T) -> T:
    """`work()`, or at no cost `same`, which inside `shard_map` gets the types of its results."""

    def retyped(kinds: Any) -> T:
        return jax.tree.map(
            lambda array, kind: vary_over(array, tuple(kind.manual_axis_type.varying)), same, kinds
        )

    return switch_or_idle((~wanted).astype(np.int32), [self_contained(work)], retyped)
