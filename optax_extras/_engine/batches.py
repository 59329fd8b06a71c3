"""Runs maths that needs a whole layer: in batches of one shape, each layer on one device only."""

import collections
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from optax_extras._base.types import PyTree, is_traced
from optax_extras._engine.step import Step
from optax_extras._sharding import dealing
from optax_extras._sharding.placement import explicit_sharding, manual_axes
from optax_extras._sharding.splits import WHOLE, Shard
from optax_extras._xla.fence import fenced, placed_like
from optax_extras._xla.tracing import kernel, unless_transformed, zeros_unless

# A device works on about this many elements at once: enough to fill a GPU, at a bounded cost in scratch.
_AT_ONCE = 2**25


class Arrays(NamedTuple):
    """Arrays of a leaf's shape, and others with its leading axes, which a `shard_map` holds whole."""

    like_leaf: tuple[jax.Array, ...]
    beside: PyTree = ()


class Stack(NamedTuple):
    """One leaf's work. `option` is a constant for the maths."""

    arrays: Arrays
    layer_axes: int
    shard: Shard
    option: Any = None


# `maths(shared, option, arrays)` takes one layer. `beside` must keep its structure and shapes.
Maths: TypeAlias = Callable[[Any, Any, Arrays], Arrays]


def _each(change: Callable[..., Any], shards: tuple[Shard, PyTree], *trees: Arrays) -> Arrays:
    """Maps over arrays, with the first of `shards` for those like the leaf, and the second beside them."""
    like_leaf = jax.tree.map(functools.partial(change, shards[0]), *(tree.like_leaf for tree in trees))
    beside = jax.tree.map(change, shards[1], *(tree.beside for tree in trees), is_leaf=_is_shard)
    return Arrays(like_leaf, beside)


def _is_shard(node: Any) -> bool:
    return isinstance(node, Shard)


def _in_turns(layer: Callable[[Arrays], Arrays], batch: Arrays) -> Arrays:
    count, size = len(batch.like_leaf[0]), math.prod(batch.like_leaf[0].shape[1:])
    with jax.default_matmul_precision("highest"), jax.numpy_dtype_promotion("standard"):
        if count == 1 or count * size <= _AT_ONCE:
            return jax.vmap(layer)(batch)
        return lax.map(layer, batch, batch_size=max(1, _AT_ONCE // size))


def _dealt_out(
    maths: Maths, option: Any, rank: int, shards: tuple[Shard, PyTree], shared: Any, leaves: list[Arrays]
) -> list[Arrays]:
    """The work of one device, which holds `shards` of the leaves. `rank` axes index their layers."""
    layers = leaves[0].like_leaf[0].shape[:rank]
    count = len(leaves) * math.prod(layers)
    apart = sum(shards[0].by_dimension[:rank], ())
    axes = dealing.dealing_axes(shards[0].after(rank), count, (shared, leaves), apart)

    def dealt(shard: Shard, *arrays: jax.Array) -> jax.Array:
        return dealing.deal(
            jnp.stack(arrays).reshape(count, *arrays[0].shape[rank:]), shard.after(rank), axes
        )

    def taken_back(shard: Shard, batch: jax.Array) -> jax.Array:
        batch = dealing.take_back(batch, shard.after(rank), axes, count)
        return batch.reshape(len(leaves), *layers, *batch.shape[1:])

    results = _in_turns(functools.partial(maths, shared, option), _each(dealt, shards, *leaves))
    results = _each(taken_back, shards, results)
    return [jax.tree.map(lambda array, index=index: array[index], results) for index in range(len(leaves))]


def _by_hand(
    run: Callable[..., list[Arrays]], first: Stack, shared: Any, leaves: list[Arrays]
) -> list[Arrays]:
    """Splits the work over no axes but those of the user's `shard_map`. Any others are the compiler's."""
    split = [(d, axes) for d in range(first.layer_axes) if (axes := first.shard.axes_of(d))]

    def own_layers(array: jax.Array) -> jax.Array:
        for dimension, axes in split:
            array = dealing.own_part(array, dimension, axes)
        return array

    def all_layers(array: jax.Array) -> jax.Array:
        for dimension, axes in split:
            array = dealing.all_parts(array, dimension, axes, array.shape[dimension] * lax.axis_size(axes))
        return array

    def work(shared: Any, leaves: list[Arrays]) -> list[Arrays]:
        leaves = [leaf._replace(beside=jax.tree.map(own_layers, leaf.beside)) for leaf in leaves]
        results = run((first.shard, jax.tree.map(lambda _: WHOLE, first.arrays.beside)), shared, leaves)
        return [leaf._replace(beside=jax.tree.map(all_layers, leaf.beside)) for leaf in results]

    if not any(map(explicit_sharding, jax.tree.leaves(leaves))):
        return work(shared, leaves)
    placed = jax.tree.map(lambda array: jax.typeof(array).sharding, leaves)
    placed = [leaf._replace(like_leaf=leaf.like_leaf[0]) for leaf in placed]
    axes = placed[0].like_leaf.mesh.explicit_axes
    return jax.sharding.auto_axes(work, axes=axes, out_sharding=placed)(shared, leaves)


def _on_mesh(
    run: Callable[..., list[Arrays]], first: Stack, shared: Any, leaves: list[Arrays]
) -> list[Arrays]:
    """Under `jit`. Left to itself, the partitioner would repeat the work or sum every product."""
    leaf = leaves[0].like_leaf[0]
    mesh, shard = jax.typeof(leaf).sharding.mesh, dealing.likely_shard(leaf, first.layer_axes)
    beside = functools.partial(dealing.shard_beside, shard, first.layer_axes, mesh=mesh)
    shards = shard, jax.tree.map(lambda array: beside(array.shape), first.arrays.beside)

    def placed(shard: Shard, array: jax.Array) -> jax.Array:
        wanted = jax.NamedSharding(mesh, dealing.partition_spec(shard, mesh.explicit_axes))
        return fenced(jax.sharding.reshard(array, wanted) if mesh.explicit_axes else array)

    like_leaf, others = jax.tree.map(
        lambda s: dealing.partition_spec(s, mesh.axis_names), shards, is_leaf=_is_shard
    )
    specs = [Arrays(like_leaf, others)] * len(leaves)
    mapped = jax.shard_map(
        functools.partial(run, shards), mesh=mesh, in_specs=(jax.P(), specs), out_specs=specs
    )
    return list(map(_placed_like, mapped(shared, [_each(placed, shards, leaf) for leaf in leaves]), leaves))


def _placed_like(results: Arrays, inputs: Arrays) -> Arrays:
    like_leaf = tuple(placed_like(array, inputs.like_leaf[0]) for array in results.like_leaf)
    return Arrays(like_leaf, jax.tree.map(placed_like, results.beside, inputs.beside))


@kernel
def _batch(maths: Maths, shared: Any, stacks: list[Stack], wanted: jax.Array | None) -> list[Arrays]:
    first, flat = stacks[0], jax.tree.leaves(shared)
    on_mesh = not manual_axes() and _devices(first) > 1 and _has_free_axes(first)

    def layer(traced: list[Any], option: Any, arrays: Arrays) -> Arrays:
        values = [constant if value is None else value for constant, value in zip(flat, traced, strict=True)]
        return maths(jax.tree.unflatten(jax.tree.structure(shared), values), option, arrays)

    def work() -> list[Arrays]:
        run = functools.partial(_dealt_out, layer, first.option, first.layer_axes)
        traced = [value if is_traced(value) else None for value in flat]
        by_hand, spread = (functools.partial(way, run, first) for way in (_by_hand, _on_mesh))
        way = unless_transformed(spread, by_hand) if on_mesh else by_hand
        return way(traced, [stack.arrays for stack in stacks])

    return work() if wanted is None else zeros_unless(wanted, work)


def _devices(stack: Stack) -> int:
    return max(1, jax.typeof(stack.arrays.like_leaf[0]).sharding.mesh.size)


def _has_free_axes(stack: Stack) -> bool:
    """JAX tells that a `vmap` has taken every axis of an Explicit mesh only by refusing a `shard_map`."""
    mesh = jax.typeof(stack.arrays.like_leaf[0]).sharding.mesh
    try:
        jax.eval_shape(jax.shard_map(lambda: (), mesh=mesh, in_specs=(), out_specs=()))
    except ValueError:
        return False
    return True


def _batches(stacks: Mapping[int, Stack]) -> Iterator[list[int]]:
    groups = collections.defaultdict(list)
    for index, stack in stacks.items():
        arrays, structure = jax.tree.flatten(stack.arrays)
        groups[structure, *map(jax.typeof, arrays), stack.layer_axes, stack.shard, stack.option].append(index)
    for indices in groups.values():
        first = stacks[indices[0]]
        shape, devices = first.shard.whole_shape(first.arrays.like_leaf[0].shape), _devices(first)
        fewest = devices // math.gcd(devices, math.prod(shape[: first.layer_axes]))  # That leave none idle.
        most = fewest * max(1, _AT_ONCE * devices // (fewest * math.prod(shape)))
        yield from (indices[start : start + most] for start in range(0, len(indices), most))


def in_batches(maths: Maths, shared: Any, stacks: Mapping[int, Stack], step: Step) -> dict[int, Arrays]:
    """The results of `maths` for each stack. On a call that only accumulates they are zeros, at no cost."""
    wanted = step.context.gate if step.context.seldom else None
    results: dict[int, Arrays] = {}
    for indices in _batches(stacks):
        results.update(zip(indices, _batch(maths, shared, [stacks[i] for i in indices], wanted), strict=True))
    return results
