"""Which axes of a `shard_map` split a leaf or hold its replicas, and sums over them."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from optax_extras._base.types import AxisNames, PyTree
from optax_extras._sharding.placement import manual_axes, vary_over, varying_axes

ShardSpec = PartitionSpec | AxisNames | None


def read_shard_spec(label: str, value: Any) -> ShardSpec:
    if isinstance(value, NamedSharding):
        return value.spec
    if value is None or isinstance(value, PartitionSpec):
        return value
    names = (value,) if isinstance(value, str) else value
    if isinstance(names, tuple) and all(isinstance(name, str) for name in names):
        return names
    raise TypeError(f"{label} must be a PartitionSpec, mesh axis names or None, got {value!r}.")


def tracks_variation(axis: str) -> bool:
    return bool(varying_axes(lax.axis_index(axis)))


def sum_over_devices(value: jax.Array, axes: AxisNames) -> jax.Array:
    return lax.psum(value, axes) if axes else value


def mean_over_devices(value: jax.Array, axes: AxisNames) -> jax.Array:
    return lax.pmean(value, axes) if axes else value


def max_over_devices(value: jax.Array, axes: AxisNames) -> jax.Array:
    return lax.pmax(value, axes) if axes else value


def on_any_device(condition: jax.Array, axes: AxisNames | None = None) -> jax.Array:
    return max_over_devices(condition.astype(np.int32), manual_axes() if axes is None else axes) > 0


def _is_bound(axis: str, leaf_name: str) -> bool:
    try:
        lax.axis_size(axis)
    except NameError:
        mesh = jax.sharding.get_abstract_mesh()
        if mesh.manual_axes and axis not in mesh.axis_names:
            raise ValueError(
                f"`shard_axes` at '{leaf_name}' names the axis {axis!r}, but the mesh has {mesh.axis_names}."
            ) from None
        return False  # Outside `shard_map` the leaf is whole, and the compiler does the rest.
    return True


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Shard:
    """Which part of a leaf this device holds: the manual axes that split each dimension, if any do."""

    by_dimension: tuple[AxisNames, ...] = ()

    def axes_of(self, dimension: int) -> AxisNames:
        return self.by_dimension[dimension] if self.by_dimension else ()

    def after(self, layer_axes: int) -> "Shard":
        """The part of each layer."""
        return Shard(self.by_dimension[layer_axes:])

    def transposed(self, order: Sequence[int]) -> "Shard":
        return Shard(tuple(map(self.axes_of, order))) if self.by_dimension else self

    def part_of(self, values: Any) -> Any:
        """Of values that broadcast to the whole leaf, and have its rank, those for this device's part."""
        for dimension, size in enumerate(np.shape(values)):
            if size > 1 and (axes := self.axes_of(dimension)):
                held = size // lax.axis_size(axes)
                values = lax.dynamic_slice_in_dim(values, lax.axis_index(axes) * held, held, dimension)
        return values

    def whole_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(size * math.prod(map(lax.axis_size, self.axes_of(d))) for d, size in enumerate(shape))


WHOLE = Shard()


class Split(NamedTuple):
    """The manual mesh axes that split one leaf; `by_dimension` is known only from a spec."""

    axes: AxisNames = ()
    by_dimension: tuple[AxisNames, ...] | None = None

    def over(self, dimensions: Sequence[int], leaf_name: str, purpose: str) -> AxisNames:
        """The mesh axes that split `dimensions` of the leaf."""
        if not self.axes:
            return ()
        if self.by_dimension is None:
            raise ValueError(
                f"{purpose} needs to know which dimensions of '{leaf_name}' are split, and the axis"
                f" names {self.axes} do not say. Give `shard_axes` the parameters' PartitionSpecs."
            )
        return tuple(axis for dimension in dimensions for axis in self.by_dimension[dimension])

    def shard(self, rank: int, leaf_name: str, purpose: str = "rounding") -> Shard:
        return Shard(tuple(self.over([d], leaf_name, purpose) for d in range(rank))) if self.axes else WHOLE


def split_of(leaf: Any, leaf_name: str, shard_spec: ShardSpec) -> Split:
    """How `leaf` is split, given its `shard_axes` value."""
    varying = varying_axes(leaf)
    if shard_spec is None:
        if varying:
            raise ValueError(
                f"'{leaf_name}' differs between devices over {varying}, so its norm, matrix, noise or blocks"
                " would be one shard's. Give `shard_axes` the parameters' PartitionSpecs, or"
                " `shard_axes=()` if each device holds a whole array of its own."
            )
        return Split()
    if isinstance(shard_spec, PartitionSpec):
        return _split_by_spec(leaf, leaf_name, shard_spec)
    bound = [axis for axis in shard_spec if _is_bound(axis, leaf_name)]
    if not all(map(tracks_variation, bound)):
        raise ValueError(
            f"`shard_axes` names {shard_spec}, but with `check_vma=False` or under `pmap` nothing says"
            f" whether '{leaf_name}' is split or replicated. Give it the parameters' PartitionSpecs."
        )
    return Split(tuple(axis for axis in varying if axis in bound))


def _split_by_spec(leaf: Any, leaf_name: str, spec: PartitionSpec) -> Split:
    def splitting(part: Any) -> AxisNames:
        names = part if isinstance(part, tuple) else (part,) if isinstance(part, str) else ()
        return tuple(
            axis
            for axis in names
            if _is_bound(axis, leaf_name) and (axis in varying_axes(leaf) or not tracks_variation(axis))
        )

    parts = [splitting(part) for part in spec]
    rank = np.ndim(leaf)
    if any(parts[rank:]):
        raise ValueError(f"`shard_axes` gives {spec} for '{leaf_name}', which has only {rank} dimensions.")
    return Split(sum(parts, ()), (*parts, *[()] * rank)[:rank])


def axis_names(axis_name: Any) -> AxisNames:
    names = () if axis_name is None else (axis_name,) if isinstance(axis_name, str) else axis_name
    if not isinstance(names, tuple | list) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"`axis_name` must be a name, a tuple of names or None, got {axis_name!r}.")
    return tuple(names)


def require_bound(axes: AxisNames) -> None:
    for axis in axes:
        try:
            lax.axis_size(axis)
        except NameError:
            raise ValueError(
                f"`axis_name` {axis!r} is not an axis of an enclosing `shard_map` or `pmap`."
                " Under `jit` with shardings, leave it out."
            ) from None


def differing(array: Any, axes: AxisNames) -> AxisNames:
    """Those of `axes` over which each device has its own `array`, as far as JAX knows."""
    return tuple(axis for axis in axes if axis in varying_axes(array) or not tracks_variation(axis))


def mean_of_replicas(tree: PyTree, axes: AxisNames) -> PyTree:
    return jax.tree.map(lambda array: mean_over_devices(array, differing(array, axes)), tree)


def each_devices_own(tree: PyTree, axes: AxisNames) -> PyTree:
    """Inside `shard_map`, `tree` with the type of what differs over `axes`."""
    tracked = tuple(axis for axis in axes if axis in manual_axes() and tracks_variation(axis))
    return jax.tree.map(lambda array: vary_over(array, tracked), tree)
