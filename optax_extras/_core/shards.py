"""Where a leaf lives: which mesh axes split it, and how to make arrays that live there too."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from optax_extras._core.options import Option
from optax_extras._core.types import AxisNames, PerLeaf

Layout = PartitionSpec | AxisNames | None


def _read_layout(label: str, value: Any) -> Layout:
    if isinstance(value, NamedSharding):
        return value.spec
    if value is None or isinstance(value, PartitionSpec):
        return value
    names = (value,) if isinstance(value, str) else value
    if isinstance(names, tuple) and all(isinstance(name, str) for name in names):
        return names
    raise TypeError(f"{label} must be a PartitionSpec, mesh axis names or None, got {value!r}.")


def shard_option(given: PerLeaf) -> Option[Layout]:
    return Option("shard_axes", given, _read_layout)


def manual_axes() -> AxisNames:
    """The axes of the enclosing `shard_map` or `pmap`."""
    return tuple(jax.sharding.get_abstract_mesh().manual_axes)


def varying_axes(array: Any) -> AxisNames:
    """The axes over which `shard_map` knows `array` to differ; none with `check_vma=False`."""
    if not isinstance(array, jax.core.Tracer):
        return ()
    varying = jax.typeof(array).manual_axis_type.varying
    return tuple(name for name in manual_axes() if name in varying)


def tracks_variation(axis: str) -> bool:
    return bool(varying_axes(lax.axis_index(axis)))


def vary_over(array: jax.Array, axes: AxisNames) -> jax.Array:
    missing = tuple(name for name in axes if name not in varying_axes(array))
    return lax.pcast(array, missing, to="varying") if missing else array


def vary_like(array: jax.Array, model: Any) -> jax.Array:
    return vary_over(array, varying_axes(model))


def zeros_maker(model: jax.Array, dtype: np.dtype) -> Callable[[], jax.Array]:
    """Makes zeros placed as `model` is, even after the trace that it belongs to has ended."""
    shape, sharding, varying = model.shape, explicit_sharding(model), varying_axes(model)
    return lambda: vary_over(jnp.zeros(shape, dtype, out_sharding=sharding), varying)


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


def split_of(leaf: Any, leaf_name: str, layout: Layout) -> Split:
    """How `leaf` is split, given its `shard_axes` value."""
    varying = varying_axes(leaf)
    if layout is None:
        if varying:
            raise ValueError(
                f"'{leaf_name}' differs between devices over {varying}, so its norm or probe would be"
                " one shard's. Give `shard_axes` the parameters' PartitionSpecs, or `shard_axes=()`"
                " if each device holds a whole array of its own."
            )
        return Split()
    if isinstance(layout, PartitionSpec):
        return _split_by_spec(leaf, leaf_name, layout)
    bound = [axis for axis in layout if _is_bound(axis, leaf_name)]
    if not all(map(tracks_variation, bound)):
        raise ValueError(
            f"`shard_axes` names {layout}, but with `check_vma=False` or under `pmap` nothing says"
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


def zeros_like(leaf: Any, dtype: np.dtype) -> jax.Array:
    """Zeros with the shape and the sharding of `leaf`, in a buffer of their own."""
    if isinstance(leaf, jax.core.Tracer):
        # On an Auto mesh `jit` replicates plain zeros, which depend on nothing. This
        # dependence hands on the sharding, and is then compiled away.
        return jnp.where(False, jnp.real(leaf).astype(dtype), jnp.zeros_like(leaf, dtype))
    return jnp.zeros_like(leaf, dtype)


def replicated(value: Any, dtype: Any, beside: Any) -> jax.Array:
    """A scalar on every device of `beside`, where a step would put it: so step two does not retrace."""
    if isinstance(value, jax.Array):
        return value.astype(dtype) + replicated(0, dtype, beside)
    if not isinstance(beside, jax.Array) or isinstance(beside, jax.core.Tracer) or not beside.committed:
        return jnp.full((), value, dtype)
    sharding = beside.sharding
    if isinstance(sharding, NamedSharding):
        return jnp.full((), value, dtype, device=sharding.update(spec=PartitionSpec()))
    return jnp.full((), value, dtype, device=sharding if len(sharding.device_set) == 1 else None)


def explicit_sharding(array: jax.Array) -> NamedSharding | None:
    """The sharding in the type of `array`, where an Explicit mesh splits it."""
    sharding = jax.typeof(array).sharding
    return sharding if any(part is not None for part in sharding.spec) else None
