"""The row-sparse leaf, and its normal form."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from optax_extras._base.pickling import PublicName
from optax_extras._base.types import is_traced
from optax_extras._numerics.dtypes import dtype_of

# The dtypes of indices by the number of bits that hold one. A spare bit marks those without a sign.
_DTYPES = {n + spare: np.dtype(f"{'u' * spare}int{n}") for n in (8, 16, 32, 64) for spare in (0, 1)}
_WIDTHS = {dtype: width for width, dtype in _DTYPES.items()}


class _Fields(NamedTuple):
    indices: jax.Array
    values: jax.Array


class SparseRows(_Fields):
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

    __slots__ = ()

    def __new__(cls, indices: Any, values: Any) -> Self:
        held: Any = indices if isinstance(indices, np.ndarray) else _as_bits(indices)
        return super().__new__(cls, held, values)

    @classmethod
    def _make(cls, fields: Any) -> Self:  # type: ignore[override]
        return cls(*fields)

    @property
    def indices(self) -> jax.Array:
        held: Any = super().indices
        if getattr(held, "dtype", None) != np.bool_ or not held.ndim or held.shape[-1] not in _DTYPES:
            return held
        return _converted(_from_bits, held)

    def __reduce__(self) -> tuple[Any, ...]:
        return PublicName("SparseRows"), tuple(self)

    def __repr__(self) -> str:
        return f"SparseRows(indices={self.indices!r}, values={self.values!r})"

    def __iter__(self) -> Iterator[jax.Array]:
        return iter((self.indices, self.values))

    def __getitem__(self, key: Any) -> Any:
        return (self.indices, self.values)[key]


def _place_values(dtype: np.dtype, rank: int) -> np.ndarray:
    values = np.array([2**n % 2**64 for n in range(_WIDTHS[dtype])], np.uint64)
    return values.astype(dtype).reshape(*[1] * (rank - 1), -1)


def _to_bits(indices: Any) -> Any:
    """They are inverted, so that rows which a stage multiplies by 0 become padding, and not row 0."""
    return indices[..., None] & _place_values(indices.dtype, indices.ndim + 1) == 0


def _from_bits(bits: Any) -> Any:
    dtype = _DTYPES[bits.shape[-1]]
    if not isinstance(bits, np.ndarray) and dtype != jax.dtypes.canonicalize_dtype(dtype):
        # Without x64, an index that needs the high bits must not wrap into the table.
        return jnp.where(bits[..., 31:].all(-1), _from_bits(bits[..., :32]), -1)
    return ((~bits).astype(dtype) * _place_values(dtype, bits.ndim)).sum(-1, dtype)


def _converted(convert: Callable[[Any], Any], array: Any) -> Any:
    """A NumPy array stays on the host, a shape stays a shape, and a known array stays known under `jit`."""
    if isinstance(array, np.ndarray):
        return np.broadcast_to(new := convert(array), new.shape)  # Read-only, since a write would be lost.
    if isinstance(array, jax.ShapeDtypeStruct):
        return array.update(shape=(new := jax.eval_shape(convert, array)).shape, dtype=new.dtype)
    with contextlib.nullcontext() if is_traced(array) else jax.ensure_compile_time_eval():
        return jax.jit(convert)(array)


def _as_bits(indices: Any) -> Any:
    """Each index as its bits, in booleans, which is how JAX sees them in the pytree.

    optax's stages do arithmetic on every leaf, and so would move other rows. Bits either come through that
    unchanged, as from a schedule, or change their dtype, which is noticed. Users' rows are held as ours are,
    so that `lax.cond` can choose between the two. What is no such array, as a `PartitionSpec`, passes.
    """
    if not isinstance(indices, jax.Array | np.ndarray | jax.ShapeDtypeStruct) or indices.dtype not in _WIDTHS:
        return indices
    # JAX may take int64 for int32, but no value may be lost here.
    if isinstance(indices, np.ndarray) and np.array_equal(
        taken := indices.astype(dtype_of(indices)), indices
    ):
        indices = taken
    return _converted(_to_bits, indices)


def _flatten(rows: SparseRows) -> tuple[Any, None]:
    # A NumPy array is converted only now, since its owner may still write into it.
    indices, values = tuple.__iter__(rows)
    leaves = _as_bits(indices) if isinstance(indices, np.ndarray) else indices, values
    return zip(map(jax.tree_util.GetAttrKey, rows._fields), leaves, strict=True), None


jax.tree_util.register_pytree_with_keys(SparseRows, _flatten, lambda _, two: tuple.__new__(SparseRows, two))

# The index of padding: past the end of every table, so scatters drop it.
PADDING = 2**31 - 1
_TAMPERED = (
    "If an optax transformation or a `tree.map` came between, it has changed the indices: keep rows away."
)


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
    mesh = sharding.mesh if is_traced(array) else array.sharding.mesh  # type: ignore[attr-defined]
    return jax.sharding.reshard(array, jax.NamedSharding(mesh, spec))


def flatten_rows(rows: SparseRows, shape: tuple[int, ...] | None, name: str) -> tuple[jax.Array, jax.Array]:
    """Checks `rows` against its parameter's shape; gives 1-D indices, with padding marked."""
    indices, values = _as_indices(rows.indices), jnp.asarray(rows.values)
    if not jnp.issubdtype(dtype_of(indices), jnp.integer):
        raise TypeError(f"SparseRows at '{name}' needs integer indices, got {indices.dtype}. {_TAMPERED}")
    row_shape = values.shape[indices.ndim :] if shape is None else shape[1:]
    if shape == () or values.shape != indices.shape + row_shape:
        raise ValueError(
            f"SparseRows at '{name}' has indices of shape {indices.shape} and values of shape"
            f" {values.shape}, for a parameter of shape {shape}. Values need one row for each index."
            f" {_TAMPERED}"
        )
    indices, values = _whole_along(indices.ndim, indices).reshape(-1), _whole_along(indices.ndim, values)
    indices = at_least_int32(indices)
    real = (indices >= 0) & (indices < (PADDING if shape is None else shape[0]))
    indices = jnp.where(real, indices.astype(jnp.int32), PADDING)
    return indices, values.reshape(indices.size, *row_shape)


def sum_duplicates(indices: jax.Array, values: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Lists each row once and zeroes the padding. Takes the result of `flatten_rows`."""
    if indices.size == 0:
        return indices, values
    unique, slot = jnp.unique(indices, return_inverse=True, size=indices.size, fill_value=PADDING)
    slot = jnp.where(indices == PADDING, PADDING, slot)
    return unique, jnp.zeros_like(values).at[slot].add(values, mode="drop")
