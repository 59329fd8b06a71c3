"""Flax's boxes name the mesh axes that split a leaf, and trainers place a state by those names alone.

So an array of another shape than its leaf needs names of its own.
"""

import math
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.sharding import NamedSharding

from optax_extras._base.types import PyTree
from optax_extras._tree import paths
from optax_extras._tree.paths import is_nnx_variable

# For each axis of an array, the axis of the leaf whose split it takes, if any.
SourceAxes: TypeAlias = Sequence[int | None]
# An NNX variable's names. `nnx.Optimizer` prefers the first.
_NAMES = ("optimizer_sharding", "out_sharding")
# Its other metadata may describe the leaf's own axes, as a trainer's note of the scanned one does.
_ABOUT_NO_AXIS = ("mesh", "sharding_rules", "eager_sharding", "hijax", "ref")


def _padded(names: Any, rank: int) -> tuple[Any, ...]:
    return (*(names.spec if isinstance(names, NamedSharding) else names), *[None] * rank)[:rank]


def names_of(box: Any, rank: int) -> tuple[Any, ...] | None:
    """A name or `None` for each axis of the leaf in `box`, if that has names."""
    given = map(box.get_metadata().get, _NAMES) if is_nnx_variable(box) else [getattr(box, "names", None)]
    names = next((names for names in given if isinstance(names, tuple | jax.P | NamedSharding)), None)
    return None if names is None or not any(_padded(names, rank)) else _padded(names, rank)


def _mesh_of(box: Any) -> Any:
    """The mesh that its names are for, which is empty if that is not known yet."""
    mesh = getattr(box, "mesh", None) or jax.sharding.get_abstract_mesh()
    return jax.typeof(jax.tree.leaves(box)[0]).sharding.mesh if mesh.empty else mesh


def surely_fits(box: Any, size: int, split_as: int) -> bool:
    """Whether the devices that split an axis of `split_as` divide `size`, however they are arranged.

    With only one device, this may be a program for a mesh of any size.
    """
    devices = math.lcm(jax.device_count(), max(1, _mesh_of(box).size))
    return size % math.gcd(split_as, devices if devices > 1 else split_as) == 0


def boxed_like(box: Any, rank: int, sources: SourceAxes, array: Any) -> Any:
    """`array` in a box with the names of those axes of the leaf. Without names it needs none."""

    def taken(names: Any) -> Any:
        if isinstance(names, NamedSharding):
            return names.update(spec=taken(names.spec))
        kept = [None if axis is None else _padded(names, rank)[axis] for axis in sources]
        return jax.P(*kept) if isinstance(names, jax.P) else tuple(kept)

    if names_of(box, rank) is None:
        return array
    if not is_nnx_variable(box):
        return box.replace(value=array, names=taken(box.names))
    metadata = box.get_metadata()
    kept = {key: metadata[key] for key in _ABOUT_NO_AXIS if key in metadata}
    return box.from_metadata(
        array, kept | {key: taken(metadata[key]) for key in filter(metadata.get, _NAMES)}
    )


def boxed_by_layer(entry: paths.Entry, stacked: Sequence[int], array: jax.Array) -> Any:
    """For an array that starts with the leaf's stacked axes, and is split along no others."""
    names = names_of(entry.box, rank := np.ndim(entry.value))
    if names is None or not any(names[axis] for axis in stacked):
        return array
    return boxed_like(entry.box, rank, (*stacked, *[None] * (array.ndim - len(stacked))), array)


def _devices_by_axis(box: Any, rank: int) -> list[int | None]:
    """How many devices split each axis, where the mesh is known and has an axis of that name.

    A trainer that applies logical rules itself may trace `init` both inside and outside its mesh. It must get
    the same names, so its rules are not read.
    """
    names, mesh = names_of(box, rank) or (), _mesh_of(box)
    if is_nnx_variable(box) and box.eager_sharding:
        (spec,) = jax.tree.leaves(
            sys.modules["flax.nnx"].get_partition_spec(box.copy(out_sharding=names, ref=False))
        )
        names = _padded(spec, rank)
    axes = [() if name is None else name if isinstance(name, tuple | list) else (name,) for name in names]
    return [math.prod(map(mesh.shape.get, each)) if set(each) <= set(mesh.shape) else None for each in axes]


def fitting_axes(box: Any, leaf: Sequence[int], shape: Sequence[int]) -> SourceAxes:
    """For an array with the leaf's axes but shorter ones: those that can be split as the leaf's are."""
    axes = enumerate(zip(shape, leaf, _devices_by_axis(box, len(leaf)), strict=True))
    return [
        axis if (surely_fits(box, size, whole) if devices is None else size % devices == 0) else None
        for axis, (size, whole, devices) in axes
    ]


def unboxed_leaves(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jax.tree.leaves(x)[0] if paths.is_box(x) else x, tree, is_leaf=paths.is_box)
