"""Makes arrays that live where another does."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from optax_extras._base.types import AxisNames, is_traced
from optax_extras._numerics.dtypes import cast
from optax_extras._tree.paths import is_box


def manual_axes() -> AxisNames:
    """The axes of the enclosing `shard_map` or `pmap`."""
    return tuple(jax.sharding.get_abstract_mesh().manual_axes)


def varying_axes(array: Any) -> AxisNames:
    """The axes over which `shard_map` knows `array` to differ; none with `check_vma=False`."""
    if not (isinstance(array, jax.Array) and manual_axes()):
        return ()
    return tuple(name for name in manual_axes() if name in jax.typeof(array).manual_axis_type.varying)


def vary_over(array: jax.Array, axes: AxisNames) -> jax.Array:
    missing = tuple(name for name in axes if name not in varying_axes(array))
    return lax.pcast(array, missing, to="varying") if missing else array


def explicit_sharding(array: jax.Array) -> NamedSharding | None:
    """The sharding in the type of `array`, where an Explicit mesh splits it."""
    sharding = jax.typeof(array).sharding
    return sharding if any(part is not None for part in sharding.spec) else None


def split_like(array: jax.Array, model: Any) -> jax.Array:
    """On an Explicit mesh, `array` split as `model` is. They differ where only the state is split."""
    if not isinstance(model, jax.Array) or array.shape != model.shape:
        return array
    wanted = jax.typeof(model).sharding
    if wanted.mesh.empty or explicit_sharding(array) == explicit_sharding(model):
        return array
    return jax.sharding.reshard(array, wanted if is_traced(model) else model.sharding)


def zeros_of(kind: Any, dtype: np.dtype | None = None) -> jax.Array:
    """Zeros of a type that `jax.typeof` gave, which outlives the trace of its array."""
    sharding = kind.sharding if any(part is not None for part in kind.sharding.spec) else None
    zeros = jnp.zeros(kind.shape, dtype or kind.dtype, out_sharding=sharding)
    return vary_over(zeros, tuple(axis for axis in manual_axes() if axis in kind.manual_axis_type.varying))


def tied_to(model: jax.Array, array: jax.Array) -> jax.Array:
    """`array`, made to depend on `model` until the partitioner has handed on its split over Auto axes."""
    mesh, never = jax.typeof(model).sharding.mesh, jnp.zeros((), bool)
    if mesh.auto_axes:  # A GPU's compiler would fold a plain false away before it partitions.
        never = lax.with_sharding_constraint(never, NamedSharding(mesh, PartitionSpec()))
    return jnp.where(never, cast(model, array.dtype), array)


def zeros_like(leaf: Any, dtype: np.dtype) -> jax.Array:
    """Zeros with the shape and the sharding of `leaf`, in a buffer of their own."""
    zeros = jnp.zeros_like(leaf, dtype)
    # On an Auto mesh `jit` replicates plain zeros, which depend on nothing.
    return tied_to(jnp.real(leaf), zeros) if is_traced(leaf) else zeros


def allocated(tree: Any) -> Any:
    """`tree` with zeros for the leaves that are only shapes."""
    return jax.tree.map(lambda x: zeros_like(x, x.dtype) if isinstance(x, jax.ShapeDtypeStruct) else x, tree)


def replicated(value: Any, dtype: Any, beside: Any) -> jax.Array:
    """A scalar on every device of `beside`, where a step would put it: so step two does not retrace."""
    if isinstance(value, jax.Array):
        return value.astype(dtype) + replicated(0, dtype, beside)
    if not (_is_concrete(beside) and beside.committed):
        return jnp.full((), value, dtype)
    sharding = beside.sharding
    if isinstance(sharding, NamedSharding):
        return jnp.full((), value, dtype, device=sharding.update(spec=PartitionSpec()))
    return jnp.full((), value, dtype, device=sharding if len(sharding.device_set) == 1 else None)


def with_scalars_beside(params: Any, state: Any) -> Any:
    """`state` with its loose scalars on the mesh of `params`. A part without leaves cannot put them there.

    A step would move them, but a checkpoint is restored to where `init` put them, on one device.
    """
    split = (x for x in jax.tree.leaves(params) if _is_concrete(x) and len(x.sharding.device_set) > 1)
    if (beside := next(split, None)) is None:
        return state

    def placed(leaf: Any) -> Any:
        is_loose = _is_concrete(leaf) and not leaf.committed and leaf.ndim == 0
        return (
            replicated(leaf, leaf.dtype, beside)
            if is_loose and not jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
            else leaf
        )

    return jax.tree.map(placed, state)


def _is_concrete(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and not is_traced(leaf)


def readable(leaf: Any) -> Any:
    """A parameter as an array to compute with: out of a `Ref`, and out of the host's memory."""
    if isinstance(leaf, jax.Ref) or is_box(leaf):  # With `hijax=True`, a variable of NNX is a leaf.
        leaf = leaf[...]
    if is_traced(leaf) and jax.typeof(leaf).memory_space == jax.memory.Space.Host:
        return jax.device_put(leaf, jax.memory.Space.Device)
    return leaf
