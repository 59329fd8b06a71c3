"""Runs maths on the layers of one batch, so that each layer is whole, and on one device only."""

import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optax_extras._base.types import AxisNames, PyTree
from optax_extras._numerics.dtypes import is_half
from optax_extras._sharding import scattering, slices
from optax_extras._sharding.placement import explicit_sharding, manual_axes
from optax_extras._sharding.slices import UNCUT, Cut
from optax_extras._sharding.splits import WHOLE, Shard
from optax_extras._xla.fence import fenced, placed_like
from optax_extras._xla.tracing import traced_apart, unless_transformed

# A device works on about this many elements at once: enough to fill a GPU, at a bounded cost in scratch.
AT_ONCE = 2**25


class Arrays(NamedTuple):
    """Arrays of a leaf's shape, and others with its leading axes, which a `shard_map` holds whole."""

    like_leaf: tuple[jax.Array, ...]
    beside: PyTree = ()


class Stack(NamedTuple):
    """One leaf's work."""

    arrays: Arrays
    layer_axes: int
    # The part that this device holds inside the user's `shard_map`, and how `jit` is thought to split it.
    shard: Shard
    under_jit: Shard
    # A constant for the maths.
    option: Any = None

    def holding(self, like_leaf: Sequence[jax.Array], beside: PyTree = ()) -> "Stack":
        return self._replace(arrays=Arrays(tuple(like_leaf), beside))

    @property
    def devices(self) -> int:
        return max(1, jax.typeof(self.arrays.like_leaf[0]).sharding.mesh.size)


def _each(change: Callable[..., Any], shards: tuple[Shard, PyTree], *trees: Arrays) -> Arrays:
    """Maps over arrays, with the first of `shards` for those like the leaf, and the second beside them."""
    like_leaf = jax.tree.map(functools.partial(change, shards[0]), *(tree.like_leaf for tree in trees))
    beside = jax.tree.map(change, shards[1], *(tree.beside for tree in trees), is_leaf=_is_shard)
    return Arrays(like_leaf, beside)


def _is_shard(node: Any) -> bool:
    return isinstance(node, Shard)


def bulk(sizes: Sequence[int]) -> int:
    """What arrays of these sizes count for against `AT_ONCE`, which allows for four of them."""
    return max(*sizes, sum(sizes) // 4, 1)


def _in_turns(layer: Callable[[Arrays], Arrays], batch: Arrays) -> Arrays:
    count = len(batch.like_leaf[0])
    size = bulk([math.prod(array.shape[1:]) for array in jax.tree.leaves(batch)])
    # Products in half precision are so quick that copying each turn in and out would add a fifth to them.
    most = 8 * AT_ONCE if is_half(batch.like_leaf[0]) else AT_ONCE
    each_turn = max(1, AT_ONCE // size)
    # One turn and a remainder would run side by side all the same, and be copied apart and together.
    if count < 2 * each_turn or count * size <= most:
        return jax.vmap(layer)(batch)
    return lax.map(layer, batch, batch_size=each_turn)


def _exchanged(way: Callable[[jax.Array, Shard], jax.Array], shards: PyTree, arrays: PyTree) -> PyTree:
    """Applies `way` to each array of a batch and its shard.

    Those that are alike are stacked along a new first axis of the layer, so that they share one collective.
    """
    (flat, structure), groups = jax.tree.flatten(arrays), collections.defaultdict(list)
    for index, shard in enumerate(jax.tree.leaves(shards, _is_shard)):
        groups[jax.typeof(flat[index]), shard].append(index)
    for (_, shard), indices in groups.items():
        together = way(jnp.stack([flat[index] for index in indices], 1), Shard(((), *shard.by_dimension)))
        for place, index in enumerate(indices):
            flat[index] = together[:, place]
    return jax.tree.unflatten(structure, flat)


def _on_one_device(
    maths: Callable[..., Arrays],
    rank: int,
    cut: Cut,
    copies: AxisNames,
    shards: tuple[Shard, PyTree],
    shared: Any,
    leaves: list[Arrays],
) -> list[Arrays]:
    """The work of one device, which holds `shards` of the leaves. `rank` axes index their layers.

    Along the mesh axes `copies`, devices differ in nothing but their `shards`.
    """
    layers, layer = leaves[0].like_leaf[0].shape[:rank], functools.partial(maths, shared)
    count, apart = len(leaves) * math.prod(layers), sum(shards[0].by_dimension[:rank], ())
    batch = jax.tree.map(lambda *arrays: jnp.stack(arrays).reshape(count, *arrays[0].shape[rank:]), *leaves)
    parts = _each(lambda shard, _: shard.after(rank), shards, batch)

    def recut(arrays: Arrays, axis: int, back: bool) -> Arrays:
        way = functools.partial(slices.recut, axis=axis + 1, back=back)
        return arrays._replace(like_leaf=_exchanged(way, parts.like_leaf, arrays.like_leaf))

    if cut.axis is not None:
        results = jax.vmap(functools.partial(layer, cut=cut))(recut(batch, cut.axis, back=False))
        results = recut(results, cut.axis, back=True)
    elif axes := scattering.scatter_axes(shards[0].after(rank), count, (a for a in copies if a not in apart)):
        results = _in_turns(
            layer, _exchanged(functools.partial(scattering.scatter_layers, axes=axes), parts, batch)
        )
        parts = parts._replace(like_leaf=parts.like_leaf[: len(results.like_leaf)])
        results = _exchanged(
            functools.partial(scattering.gather_layers, axes=axes, count=count), parts, results
        )
    else:
        results = _in_turns(layer, batch)
    results = jax.tree.map(lambda array: array.reshape(len(leaves), *layers, *array.shape[1:]), results)
    return [jax.tree.map(lambda array, index=index: array[index], results) for index in range(len(leaves))]


def _by_hand(
    run: Callable[..., list[Arrays]], first: Stack, shared: Any, leaves: list[Arrays]
) -> list[Arrays]:
    """Splits the work over no axes but those of the user's `shard_map`. Any others are the compiler's."""
    split = [(d, axes) for d in range(first.layer_axes) if (axes := first.shard.axes_of(d))]

    def own_layers(array: jax.Array) -> jax.Array:
        for dimension, axes in split:
            array = scattering.own_part(array, dimension, axes)
        return array

    def all_layers(array: jax.Array) -> jax.Array:
        for dimension, axes in split:
            array = scattering.all_parts(array, dimension, axes, array.shape[dimension] * lax.axis_size(axes))
        return array

    def work(shared: Any, leaves: list[Arrays]) -> list[Arrays]:
        leaves = [leaf._replace(beside=jax.tree.map(own_layers, leaf.beside)) for leaf in leaves]
        shards = first.shard, jax.tree.map(lambda _: WHOLE, first.arrays.beside)
        results = run(UNCUT, scattering.copied_over((shared, leaves)), shards, shared, leaves)
        return [leaf._replace(beside=jax.tree.map(all_layers, leaf.beside)) for leaf in results]

    return left_to_the_compiler(work, shared, leaves)


def left_to_the_compiler(
    work: Callable[..., list[Arrays]], shared: Any, leaves: list[Arrays]
) -> list[Arrays]:
    """Treats the axes of an Explicit mesh as Auto, and splits the results as `leaves` are split."""
    if not any(map(explicit_sharding, jax.tree.leaves(leaves))):
        return work(shared, leaves)
    placed = jax.tree.map(lambda array: jax.typeof(array).sharding, leaves)
    placed = [leaf._replace(like_leaf=leaf.like_leaf[0]) for leaf in placed]
    axes = placed[0].like_leaf.mesh.explicit_axes
    return jax.sharding.auto_axes(work, axes=axes, out_sharding=placed)(shared, leaves)


def _cut_of(stacks: list[Stack], most: int) -> Cut:
    """How to slice a few oblong layers. Scattered, they would leave most devices with nothing but filling.

    Slices send more for each layer, and repeat the work on the shorter axes, so others are scattered.
    """
    first, leaf = stacks[0], stacks[0].arrays.like_leaf[0]
    rank, sizes = first.layer_axes, jax.typeof(leaf).sharding.mesh.shape

    def devices(axes: AxisNames) -> int:
        return math.prod(sizes[axis] for axis in axes)

    apart = sum(first.under_jit.by_dimension[:rank], ())
    count = len(stacks) * math.prod(leaf.shape[:rank]) // devices(apart)
    *_, second, longest = [0, *sorted(leaf.shape[rank:])]
    cut = slices.cut_along(first.under_jit.after(rank), leaf.shape[rank:].index(longest))
    lengths = [longest, *(array.shape[rank] for array in jax.tree.leaves(first.arrays.beside))]
    fits = all(length % devices(cut.mesh_axes) == 0 for length in lengths)
    are_few = count <= min(most, devices(cut.mesh_axes) // 2)
    return cut if fits and are_few and longest >= 2 * second else UNCUT


def _on_mesh(
    cut: Cut, checked: bool, run: Callable[..., list[Arrays]], first: Stack, shared: Any, leaves: list[Arrays]
) -> list[Arrays]:
    """Under `jit`. Left to itself, the partitioner would repeat the work or sum every product."""
    leaf = leaves[0].like_leaf[0]
    mesh, shard = jax.typeof(leaf).sharding.mesh, first.under_jit
    rows = Shard((*shard.by_dimension[: first.layer_axes], cut.mesh_axes)) if cut.mesh_axes else shard
    beside = functools.partial(scattering.shard_beside, rows, first.layer_axes, mesh=mesh)
    shards = shard, jax.tree.map(lambda array: beside(array.shape), first.arrays.beside)

    def placed(shard: Shard, array: jax.Array) -> jax.Array:
        wanted = jax.NamedSharding(mesh, scattering.partition_spec(shard, mesh.explicit_axes))
        return fenced(jax.sharding.reshard(array, wanted) if mesh.explicit_axes else array)

    like_leaf, others = jax.tree.map(
        lambda s: scattering.partition_spec(s, mesh.axis_names), shards, is_leaf=_is_shard
    )
    specs = [Arrays(like_leaf, others)] * len(leaves)
    work = functools.partial(run, cut, mesh.axis_names, shards)
    mapped = jax.shard_map(work, mesh=mesh, in_specs=(jax.P(), specs), out_specs=specs, check_vma=checked)
    return list(map(_placed_like, mapped(shared, [_each(placed, shards, leaf) for leaf in leaves]), leaves))


def _placed_like(results: Arrays, inputs: Arrays) -> Arrays:
    like_leaf = tuple(map(placed_like, results.like_leaf, inputs.like_leaf))
    return Arrays(like_leaf, jax.tree.map(placed_like, results.beside, inputs.beside))


def _has_free_axes(stack: Stack) -> bool:
    """JAX tells that a `vmap` has taken every axis of an Explicit mesh only by refusing a `shard_map`."""
    mesh = jax.typeof(stack.arrays.like_leaf[0]).sharding.mesh
    try:
        jax.eval_shape(jax.shard_map(lambda: (), mesh=mesh, in_specs=(), out_specs=()))
    except ValueError:
        return False
    return True


def spread(
    maths: Callable[..., Arrays],
    shared: tuple[Any, ...],
    stacks: list[Stack],
    *,
    most_sliced: int = 0,
    checked: bool = True,
) -> list[Arrays]:
    """`maths(*shared, option, arrays)` for each layer of stacks that are all alike.

    What is beside a leaf must keep its structure and shapes. Up to `most_sliced` layers may
    stay split instead, and `maths` then gets their `cut` too. Unless `checked`, `maths` need not
    say which of its arrays differ between devices.
    """
    first, (bound, traced) = stacks[0], traced_apart(maths, shared)

    def layer(traced: list[Any], arrays: Arrays, **cut: Cut) -> Arrays:
        with jax.numpy_dtype_promotion("standard"):
            return bound(traced, first.option, arrays, **cut)

    run = functools.partial(_on_one_device, layer, first.layer_axes)
    way: Callable[..., list[Arrays]] = functools.partial(_by_hand, run, first)
    if not manual_axes() and first.devices > 1 and _has_free_axes(first):
        cut = _cut_of(stacks, most_sliced) if most_sliced else UNCUT
        way = unless_transformed(functools.partial(_on_mesh, cut, checked, run, first), way)
    return way(traced, [stack.arrays for stack in stacks])
