"""The row-sparse leaf, and its normal form."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_extras._core.dtypes import dtype_of


class SparseRows(NamedTuple):
    """A gradient or update that is zero outside some rows of its parameter.

    Duplicate indices are summed. An index that is negative or past the last row is
    padding: it and its values, even NaN, are ignored. Negative indices never wrap.

    Attributes:
        indices: Integer row numbers, of any shape.
        values: One row for each index, of shape `indices.shape + parameter.shape[1:]`.

    Examples:
        >>> rows = ox.SparseRows(jnp.array([2, 2, -1]), jnp.array([[1.0], [2.0], [9.0]]))
        >>> ox.apply_updates(jnp.zeros((3, 1)), rows).tolist()
        [[0.0], [0.0], [3.0]]
    """

    indices: jax.Array
    values: jax.Array


# The index of padding: past the end of every table, so scatters drop it.
PADDING = 2**31 - 1


def _as_indices(indices: Any) -> jax.Array:
    if isinstance(indices, np.ndarray | np.generic) and indices.dtype in (np.int64, np.uint64):
        # JAX would keep the low 32 bits, and a huge index would wrap into the table.
        wide: Any = indices
        indices = np.where((wide >= 0) & (wide < PADDING), wide, PADDING).astype(np.int32)
    return jnp.asarray(indices)


def at_least_int32(indices: Any) -> jax.Array:
    """Indices that can be compared with any table's length."""
    ids = jnp.asarray(indices)
    return ids.astype(jnp.int32) if ids.dtype.itemsize < 4 else ids


def _whole_along(leading_axes: int, array: jax.Array) -> jax.Array:
    """On an Explicit mesh, gives every device all the rows of a batch: duplicates may lie on any."""
    sharding = jax.typeof(array).sharding
    if all(part is None for part in sharding.spec[:leading_axes]):
        return array
    spec = jax.P(*[None] * leading_axes, *sharding.spec[leading_axes:])
    mesh = array.sharding.mesh if not isinstance(array, jax.core.Tracer) else sharding.mesh  # type: ignore[attr-defined]
    return jax.sharding.reshard(array, jax.NamedSharding(mesh, spec))


def flatten_rows(rows: SparseRows, shape: tuple[int, ...] | None, name: str) -> SparseRows:
    """Checks `rows` against its parameter's shape; gives 1-D indices, with padding marked."""
    indices, values = _as_indices(rows.indices), jnp.asarray(rows.values)
    if not jnp.issubdtype(dtype_of(indices), jnp.integer):
        raise TypeError(
            f"SparseRows at '{name}' needs integer indices, got {indices.dtype}. A transformation"
            " that does not take SparseRows, such as one of optax's, may have changed them."
        )
    row_shape = values.shape[indices.ndim :] if shape is None else shape[1:]
    if shape == () or values.shape != indices.shape + row_shape:
        raise ValueError(
            f"SparseRows at '{name}' has indices of shape {indices.shape} and values of shape"
            f" {values.shape}, for a parameter of shape {shape}. Values need one row for each index."
        )
    indices, values = _whole_along(indices.ndim, indices).reshape(-1), _whole_along(indices.ndim, values)
    indices = at_least_int32(indices)
    real = (indices >= 0) & (indices < (PADDING if shape is None else shape[0]))
    indices = jnp.where(real, indices.astype(jnp.int32), PADDING)
    return SparseRows(indices, values.reshape(indices.size, *row_shape))


def sum_duplicates(rows: SparseRows) -> SparseRows:
    """Lists each row once and zeroes the padding. Takes the result of `flatten_rows`."""
    indices, values = rows
    if indices.size == 0:
        return rows
    unique, slot = jnp.unique(indices, return_inverse=True, size=indices.size, fill_value=PADDING)
    slot = jnp.where(indices == PADDING, PADDING, slot)
    return SparseRows(unique, jnp.zeros_like(values).at[slot].add(values, mode="drop"))
