"""The kinds of argument that public factories take. `public` checks each by its annotation."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeAlias

import jax.numpy as jnp
import numpy as np

from optax_extras._base import checks
from optax_extras._base.types import Frozen, PerLeaf, Scalar
from optax_extras._numerics.dtypes import has_short_range
from optax_extras._sharding.splits import axis_names, read_shard_spec
from optax_extras._tree.layout import DimensionNumbers, Layout, read_dimension_numbers
from optax_extras._tree.options import Option, is_value, read_flag, read_stacked
from optax_extras._tree.rates import GivenRate, read_rate


class EachLeaf(Frozen):
    """Reads a per-leaf option, of which `read` reads one value."""

    read: Callable[[str, Any], Any]
    default: Any = None

    def __call__(self, name: str, given: PerLeaf) -> Option[Any]:
        return Option(name, given, self.read, self.default)


def _is_dimension_numbers(value: Any) -> bool:
    return isinstance(value, DimensionNumbers) or is_value(value)


def _layout(name: str, given: Any) -> Any:
    if given is None or isinstance(given, Layout) or (isinstance(given, str) and given == "names"):
        return given
    return Option(name, given, read_dimension_numbers, is_value=_is_dimension_numbers)


class OrNone(Frozen):
    """Reads what `read` does, and `None` as `meaning`."""

    read: Callable[[str, Any], Any]
    meaning: Any = None

    def __call__(self, name: str, given: Any) -> Any:
        return self.meaning if given is None else self.read(name, given)


def _moment_dtype(name: str, given: Any) -> np.dtype | None:
    dtype = checks.floating_dtype(name, given)
    if dtype is not None and has_short_range(dtype):
        info = jnp.finfo(dtype)
        warnings.warn(
            f"`{name}={dtype}` stores a moment below {float(info.smallest_subnormal) / 2:.1g} as 0, and"
            f" caps it at {float(info.max):g}. `with_8bit_state` takes a byte, and has float32's range.",
            stacklevel=3,
        )
    return dtype


def _sum_dtype(name: str, given: Any) -> np.dtype | None:
    dtype = checks.floating_dtype(name, given)
    if dtype is not None and dtype not in (jnp.bfloat16, np.float32):
        raise ValueError(f"`{name}` must be bfloat16, float32 or None, got {dtype}.")
    return dtype


def product_dtype(name: str, given: Any) -> np.dtype | None:
    dtype = checks.floating_dtype(name, given)
    if dtype is not None and (dtype.kind == "c" or dtype.itemsize < 2):
        raise ValueError(
            f"`{name}` must be a real dtype of 16 bits or more, or None, got {checks.brief(given)}."
        )
    return dtype


def coefficients(name: str, given: Any) -> Any:
    if isinstance(given, str):
        return checks.choice(name, given, ("jordan", "polar_express"))
    try:
        table = np.array(given)
    except (TypeError, ValueError):  # Rows of several lengths, or traced ones.
        table = np.zeros(0)
    if (
        table.shape[1:] != (3,)
        or not table.size
        or table.dtype.kind not in "iuf"
        or not np.isfinite(table).all()
    ):
        raise ValueError(
            f"`{name}` must be 'jordan', 'polar_express', or a sequence with one constant triple (a, b, c) of"
            f" finite numbers for each iteration, got {checks.brief(given)}."
            " With `optax.inject_hyperparams`, give it as a list or a tuple, not as an array."
        )
    return tuple(map(tuple, table.astype(float).tolist()))


def _count_or_schedule(name: str, given: Any) -> Any:
    return given if callable(given) else checks.positive_integer(name, given)


def _window(name: str, given: Any) -> int:
    if not 2 <= (length := checks.integer(name, given)) <= 1_000_000:
        raise ValueError(f"`{name}` must be from 2 to 1,000,000, got {checks.brief(given)}.")
    return length


def one_of(*allowed: str) -> Callable[[str, Any], str]:
    return lambda name, given: checks.choice(name, given, allowed)


# A caller may pass a schedule for these three, but a factory always gets one step's number.
DecayRate: TypeAlias = Annotated[Any, checks.OrSchedule(checks.DECAY_RATE)]
OptionalDecayRate: TypeAlias = Annotated[Any, checks.OrSchedule(OrNone(checks.DECAY_RATE))]
Real: TypeAlias = Annotated[Any, checks.OrSchedule(checks.Range(-math.inf, math.inf, "[]"))]
NonNegative: TypeAlias = Annotated[Scalar, checks.NON_NEGATIVE]
Positive: TypeAlias = Annotated[Scalar, checks.POSITIVE]
Limit: TypeAlias = Annotated[Scalar, checks.LIMIT]
OptionalLimit: TypeAlias = Annotated[Scalar | None, OrNone(checks.LIMIT)]
Cap: TypeAlias = Annotated[Scalar | None, OrNone(checks.LIMIT, math.inf)]
Rate: TypeAlias = Annotated[GivenRate, read_rate]
OptionalRate: TypeAlias = Annotated[GivenRate | None, OrNone(read_rate)]
Flag: TypeAlias = Annotated[bool | np.bool_, checks.flag]
# As a default, write a NumPy integer: `optax.inject_hyperparams` would trace a Python one.
Count: TypeAlias = Annotated[int | np.integer, checks.positive_integer]
CountOrSchedule: TypeAlias = Annotated[int | np.integer | Callable[[Any], Any], _count_or_schedule]
AxisName: TypeAlias = Annotated[str | Sequence[str] | None, lambda _, given: axis_names(given)]
Window: TypeAlias = Annotated[int | np.integer, _window]
Integer: TypeAlias = Annotated[int | np.integer, checks.integer]
Tuple: TypeAlias = Annotated[tuple[Any, ...], checks.constant_tuple]
Text: TypeAlias = Annotated[str, checks.text]
OptionalCount: TypeAlias = Annotated[int | np.integer | None, OrNone(checks.positive_integer)]
Dtype: TypeAlias = Annotated[Any, _moment_dtype]
SumDtype: TypeAlias = Annotated[Any, _sum_dtype]
ProductDtype: TypeAlias = Annotated[Any, product_dtype]
Coefficients: TypeAlias = Annotated[Any, coefficients]
Scale: TypeAlias = Annotated[str, one_of("adamw", "spectral")]
Convention: TypeAlias = Annotated[str, one_of("paper", "mindspore")]
Mask: TypeAlias = Annotated[PerLeaf, EachLeaf(read_flag)]
Stacked: TypeAlias = Annotated[PerLeaf, EachLeaf(read_stacked)]
# `public` hands it to the per-leaf options of the same call, so a factory does nothing with it.
AnyLayout: TypeAlias = Annotated[Layout | PerLeaf, _layout]
ShardAxes: TypeAlias = Annotated[PerLeaf, EachLeaf(read_shard_spec)]
