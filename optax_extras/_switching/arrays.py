"""Takes one array into the place, the dtype and the format of another."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from optax_extras._engine.slots import saturated
from optax_extras._numerics.dtypes import at_least_float32, cast, dtype_of, is_inexact
from optax_extras._state import Moment
from optax_extras._switching.outline import Cell


class Stored(NamedTuple):
    """One leaf of a tree in a state. If a format has packed it, `cell` holds the codes."""

    cell: Cell
    scales: Cell | None = None
    packing: Any = None
    declared: Moment | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return np.shape(self.cell.array)

    @property
    def dtype(self) -> np.dtype:
        return dtype_of(self.cell.array)

    @property
    def is_coded(self) -> bool:
        return self.scales is not None and np.shape(self.scales.array) != self.shape

    @property
    def whole(self) -> Cell:
        """The values of a leaf that is not coded, or else the scales."""
        return self.cell if self.scales is None else self.scales

    @property
    def holds_floats(self) -> bool:
        return not _is_key(self.whole.array) and is_inexact(self.whole.array)


def _home(array: Any, model: Any) -> jax.sharding.Sharding | None:
    """Where `model` lives, unless `array` is split further over that mesh: to move it would gather it."""
    if not (isinstance(model, jax.Array) and model.committed):
        return None
    own, wanted = getattr(array, "sharding", None), model.sharding
    if isinstance(own, NamedSharding) and own.mesh == getattr(wanted, "mesh", None):
        return min(wanted, own, key=lambda sharding: math.prod(sharding.shard_shape(model.shape)))
    return wanted


def _is_key(array: Any) -> bool:
    return isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def _put(array: Any, home: jax.sharding.Sharding | None) -> jax.Array:
    if home is None or (
        isinstance(array, jax.Array) and (array.committed or home.is_fully_addressable or _is_key(array))
    ):
        return jax.device_put(array if isinstance(array, jax.Array) else np.asarray(array), home)
    # `device_put` would gather every host's copy, to compare them.
    values = np.asarray(array)
    dtype = jax.dtypes.canonicalize_dtype(values.dtype)
    return jax.make_array_from_callback(values.shape, home, lambda part: np.asarray(values[part], dtype))


def placed(array: Any, model: Any) -> jax.Array:
    home = _home(array, model)
    if home is None and np.ndim(array) == 0:  # It must be free to join the parameters, wherever they are.
        if _is_key(array):
            return jax.random.wrap_key_data(
                jax.device_get(jax.random.key_data(array)), impl=jax.random.key_impl(array)
            )
        array = jax.device_get(array)
    return _put(array, home)


def fill(cell: Cell, array: Any) -> None:
    """Gives `cell` a copy of `array` that shares no buffer, so that either may be donated."""
    model = cell.array
    value = placed(array, model)
    # Some stages start from the Python 0 and go on with fractions.
    if not _is_key(value) and (hasattr(model, "dtype") or not is_inexact(value)):
        value = cast(saturated(value, model), dtype_of(model))
    cell.array = placed(jnp.copy(value), model)


def _beside(scales: Any, codes: jax.Array) -> jax.Array:
    """`scales` on the devices of their codes, split as far as they divide."""
    home = codes.sharding if codes.committed else None
    if isinstance(home, NamedSharding):
        parts = (n // shard for n, shard in zip(codes.shape, home.shard_shape(codes.shape), strict=True))
        spec = (
            None if n % part else axes for n, part, axes in zip(scales.shape, parts, home.spec, strict=False)
        )
        home = home.update(spec=jax.P(*spec))
    return _put(scales, home)


def load(stored: Stored, model: Any) -> jax.Array:
    """The values, at least as wide as float32 if they are floats, where `model` lives."""
    if stored.scales is None or not stored.is_coded:
        value = placed(stored.whole.array, model)
        return cast(value, at_least_float32(value.dtype)) if stored.holds_floats else value
    codes = placed(stored.cell.array, model)
    return stored.packing.unpack(codes, _beside(stored.scales.array, codes))


def store(stored: Stored, value: jax.Array) -> None:
    """Rounds to the nearest that the format holds."""
    if stored.scales is None or not stored.is_coded:
        fill(stored.whole, value)
        return
    codes, scales = stored.packing.pack(cast(value, np.dtype(np.float32)), stored.declared)
    fill(stored.cell, codes)
    fill(stored.scales, scales)


def require_fit(old: Stored, new: Stored, what: str) -> None:
    if old.shape != new.shape:
        is_transposed = old.shape == new.shape[::-1]
        raise ValueError(
            f"{what} has shape {old.shape} in `source`, but `tx` needs {new.shape}."
            + (
                " Transpose it as you did its parameter."
                if is_transposed
                else " To start that leaf anew, first migrate to `freeze(tx, ...)` with that leaf frozen."
            )
        )
    if old.holds_floats and jnp.iscomplexobj(old.whole.array) and not jnp.iscomplexobj(new.whole.array):
        raise ValueError(f"{what} is complex in `source`, but real in `tx`.")
    if old.is_coded and old.packing.scales_shape(old.shape) != (found := np.shape(old.whole.array)):
        bits = 8 * old.dtype.itemsize
        raise ValueError(
            f"{what} has {bits}-bit codes of shape {old.shape}, which scales of {found} do not fit."
        )


def carry(old: Stored, new: Stored, what: str, factor: float = 1.0) -> None:
    """Within one format, no bit changes, but by `factor`."""
    require_fit(old, new, what)
    if factor != 1:
        store(new, load(old, new.cell.array) * factor)
    elif old.is_coded and new.is_coded and (old.packing, old.dtype) == (new.packing, new.dtype):
        fill(new.cell, old.cell.array)
        fill(new.whole, old.whole.array)
    else:
        store(new, load(old, new.cell.array))
