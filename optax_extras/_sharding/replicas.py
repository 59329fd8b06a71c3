"""Devices that each take a part of the batch."""

from typing import Any

import jax
from jax import lax

from optax_extras._base.types import AxisNames, PyTree
from optax_extras._sharding.placement import manual_axes, vary_over, varying_axes
from optax_extras._sharding.splits import mean_over_devices, tracks_variation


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
