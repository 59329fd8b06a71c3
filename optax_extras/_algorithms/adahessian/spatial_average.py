"""AdaHessian's spatial averaging: which elements of a leaf share one curvature."""

import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from optax_extras._base.types import Axes, AxisNames, Frozen, PerLeaf
from optax_extras._engine import Leaves, kinds
from optax_extras._matrices.doubts import require_sure
from optax_extras._matrices.names import by_class
from optax_extras._sharding.placement import explicit_sharding
from optax_extras._sharding.splits import ShardSpec, mean_over_devices
from optax_extras._tree.options import Option, StackedOption, read_axes
from optax_extras._tree.paths import Entry
from optax_extras._tree.purposes import purpose_of
from optax_extras._tree.stacks import lengths, other_axes

AverageAxes: TypeAlias = Annotated[PerLeaf, kinds.EachLeaf(read_axes, default="flax")]


def _by_names(order: str, entry: Entry, rank: int) -> tuple[int, ...]:
    kind = purpose_of(entry)
    if order == "torch":
        return () if kind == "bias" else (1,) if rank == 2 else tuple(range(2, rank))
    if kind in ("bias", "scale"):
        return ()
    return (rank - 1,) if kind == "embedding" else tuple(range(max(rank - 2, 1)))


class Neighbourhood(NamedTuple):
    """How one leaf is averaged: over `axes`, or in runs of `block_size` along these two."""

    axes: tuple[int, ...] = ()
    mesh_axes: AxisNames = ()
    block_size: int | None = None

    def mean(self, values: jax.Array) -> jax.Array:
        """The mean around each element, in a shape that broadcasts to that of `values`."""
        if values.size == 0 or not self.axes:
            return values
        if self.block_size is None:
            return mean_over_devices(jnp.mean(values, self.axes, keepdims=True), self.mesh_axes)
        sharding = explicit_sharding(values)
        if sharding is None:
            return self._block_mean(values)
        # An Explicit mesh refuses to reshape a split axis, so leave that to the compiler.
        return jax.sharding.auto_axes(
            self._block_mean, axes=sharding.mesh.explicit_axes, out_sharding=sharding
        )(values)

    def _block_mean(self, values: jax.Array) -> jax.Array:
        assert self.block_size is not None
        values = jnp.moveaxis(values, self.axes, (-2, -1))
        # Rows stay apart where they can: merging them would move a leaf that is split by columns.
        kept = values.shape[:-1] if values.shape[-1] % self.block_size == 0 else values.shape[:-2]
        blocks = values.reshape(*kept, -1, self.block_size)
        means = jnp.broadcast_to(blocks.mean(-1, keepdims=True), blocks.shape).reshape(values.shape)
        return jnp.moveaxis(means, (-2, -1), self.axes)


class SpatialAverage(Frozen):
    """The options of spatial averaging."""

    axes: Option[Any]
    block_size: Any
    stacked: StackedOption
    shard_axes: Option[ShardSpec]

    def check(self, leaves: Leaves) -> None:
        source, near = self.stacked.source, self.neighbourhoods(leaves)
        averages = [not source.goes_by_names or bool(each.axes) for each in near]
        where = [is_open and each.block_size is None for is_open, each in zip(averages, near, strict=True)]
        require_sure(leaves, source, "average", where)
        require_sure(leaves, source, "stack", [each.block_size is not None for each in near])

    def _wanted(self, leaves: Leaves, stacks: Sequence[Axes]) -> Iterator[Any]:
        source = self.stacked.source
        options = leaves.option(self.axes), stacks, leaves.layouts(source)
        for entry, wanted, stacked, leaf in zip(leaves.entries, *options, strict=True):
            if leaf is not None and wanted == "flax":
                within = other_axes(stacked, len(leaf.shape))
                yield tuple(within.index(axis) for axis in leaf.averaged if axis in within)
            else:
                yield wanted if source.layout == "names" else by_class(entry, wanted)

    def neighbourhoods(self, leaves: Leaves) -> list[Neighbourhood]:
        stacks = leaves.stacked_axes(self.stacked)
        options = self._wanted(leaves, stacks), stacks, leaves.option(self.shard_axes)
        return [
            self._neighbourhood(leaves, index, *leaf) for index, leaf in enumerate(zip(*options, strict=True))
        ]

    def _neighbourhood(
        self,
        leaves: Leaves,
        index: int,
        wanted: str | tuple[int, ...],
        stacked: Axes,
        shard_spec: ShardSpec,
    ) -> Neighbourhood:
        entry = leaves.entries[index]
        within = other_axes(stacked, np.ndim(entry.value))
        shape = lengths(np.shape(entry.value), within)
        rank = len(shape)
        if rank < 2:
            return Neighbourhood()

        def mesh_axes(dimensions: tuple[int, ...]) -> AxisNames:
            return leaves.split(index, shard_spec).over(dimensions, entry.name, "spatial averaging")

        if rank == 2 and self.block_size is not None:
            run = shape[1] if mesh_axes(within[1:]) else math.prod(shape)
            if run % self.block_size:
                raise ValueError(
                    f"`block_size` {self.block_size} must divide the {run} consecutive elements"
                    f" that a device holds of '{entry.name}', of shape {shape}."
                )
            return Neighbourhood(within, block_size=self.block_size)
        axes = _by_names(wanted, entry, rank) if isinstance(wanted, str) else wanted
        if not all(-rank <= axis < rank for axis in axes) or len({axis % rank for axis in axes}) < len(axes):
            raise ValueError(
                f"`average_axes` is {axes} for '{entry.name}',"
                f" but must be distinct axes of its shape {shape}."
            )
        axes = tuple(within[axis] for axis in axes)
        return Neighbourhood(axes, mesh_axes(axes) if axes else ())
