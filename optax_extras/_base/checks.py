"""Checks of hyperparameters, which give the form that the arithmetic uses, and the errors' wording."""

import contextlib
import dataclasses
import math
import numbers
import re
import reprlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_extras._base.types import Scalar, ScalarOrSchedule, is_traced


@dataclasses.dataclass(frozen=True)
class Range:
    """An interval of allowed values; `ends` says which ends belong to it, as in "[)"."""

    low: float
    high: float = math.inf
    ends: str = "[)"

    def __contains__(self, value: float) -> bool:
        above = value >= self.low if self.ends[0] == "[" else value > self.low
        below = value <= self.high if self.ends[1] == "]" else value < self.high
        return above and below

    def __str__(self) -> str:
        return f"{self.ends[0]}{self.low:g}, {self.high:g}{self.ends[1]}"

    def __call__(self, name: str, value: Any) -> Scalar:
        return number(name, value, self)


@dataclasses.dataclass(frozen=True)
class OrSchedule:
    """Reads what `read` does, or a schedule whose values `read` then reads at each step."""

    read: Callable[[str, Any], Any]

    def __call__(self, name: str, value: Any) -> Any:
        return value if callable(value) else self.read(name, value)


DECAY_RATE = Range(0, 1)
NON_NEGATIVE = Range(0)
POSITIVE = Range(0, ends="()")
LIMIT = Range(0, ends="(]")
_INJECTION_HINT = "With `optax.inject_hyperparams`, pass `hyperparam_dtype=jnp.float32`."
_DTYPE_NAME = re.compile(r"[<>=|]?[A-Za-z]\w{0,40}")


class _Brief(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxstring, self.maxother = 3, 60, 80

    def repr_int(self, x: int, level: int) -> str:
        # Python refuses to write out a very long integer.
        return f"about 10**{math.log10(abs(x)):.0f} in size" if abs(x) > 1e30 else repr(x)


def shortened(message: str, length: int) -> str:
    return message if len(message) <= length else f"{message[: length * 3 // 4]}...{message[-length // 5 :]}"


def brief(value: Any) -> str:
    """`value` for an error message: short, however large it is."""
    return shortened(_Brief().repr(value), 120)


def number(name: str, value: Any, allowed: Range, *, half_precision_ok: bool = False) -> Scalar:
    """A real scalar in `allowed`. A traced array can be checked for its type only."""
    is_array = isinstance(value, jax.Array | np.ndarray | np.generic)
    if is_array:
        is_real = jnp.issubdtype(value.dtype, jnp.floating) or jnp.issubdtype(value.dtype, jnp.integer)
        valid = is_real and value.shape == ()
    else:
        valid = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not valid:
        raise TypeError(
            f"`{name}` must be one real number in {allowed}, got {brief(value)}.{_complex_hint(value)}"
        )
    if is_array and not half_precision_ok and _is_half(value.dtype):
        raise TypeError(
            f"`{name}` arrived as {value.dtype}, which is too coarse: it rounds 0.999 to 1 or 1e-8 to 0."
            f" Pass a Python number or float32. {_INJECTION_HINT}"
        )
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        raise ValueError(f"`{name}` is too large for a float, got {brief(value)}.")
    if not is_traced(value) and float(value) not in allowed:
        raise ValueError(f"`{name}` must be in {allowed}, got {brief(value)}.")
    if isinstance(value, jax.Array):
        return value if value.dtype == np.float64 else value.astype(np.float32)
    return float(value)


def _complex_hint(value: Any) -> str:
    is_complex = isinstance(value, jax.Array | np.ndarray | np.generic) and jnp.iscomplexobj(value)
    return f" {_INJECTION_HINT}" if is_complex else ""


def _is_half(dtype: np.dtype) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating)) and dtype.itemsize < 4


def number_or_schedule(name: str, value: Any, where: str = "") -> ScalarOrSchedule:
    if callable(value):
        return value
    try:
        return number(name, value, NON_NEGATIVE, half_precision_ok=True)
    except TypeError:
        forms = " or a schedule" if where else ", a schedule, or a `by_path` rule or a pytree of those"
        raise TypeError(
            f"`{name}`{where} must be a number >= 0{forms}, got {brief(value)}.{_complex_hint(value)}"
        ) from None


def ordered(low_name: str, low: Scalar, high_name: str, high: Scalar) -> None:
    if not (is_traced(low) or is_traced(high)) and low > high:
        raise ValueError(f"`{low_name}` ({low}) must not exceed `{high_name}` ({high}).")


def static(name: str, value: Any) -> Any:
    """An option that shapes the computation, with a scalar array read as a Python value."""
    if is_traced(value):
        raise TypeError(
            f"`{name}` decides the structure of the step, so it cannot be a traced array ({brief(value)})."
            f" With `optax.inject_hyperparams`, pass `static_args=({name!r},)`."
        )
    if isinstance(value, jax.Array | np.ndarray | np.generic) and value.shape == ():
        return value.item()
    return value


def flag(name: str, value: Any) -> bool:
    value = static(name, value)
    if not isinstance(value, bool):
        raise TypeError(f"`{name}` must be True or False, got {brief(value)}.")
    return value


def integer(name: str, value: Any) -> int:
    value = static(name, value)
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"`{name}` must be an integer, got {brief(value)}.")
    return value


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"`{name}` must be text, got {brief(value)}.")
    return value


def constant_tuple(name: str, value: Any) -> tuple[Any, ...]:
    def item(given: Any) -> Any:
        if isinstance(given, tuple | list):
            return tuple(map(item, given))
        if not isinstance(given := static(name, given), int | float | str | None):
            raise TypeError(
                f"`{name}` must hold only numbers, flags, text or tuples of those, got {brief(value)}."
            )
        return given

    if not isinstance(value, tuple | list):
        raise TypeError(f"`{name}` must be a tuple, got {brief(value)}.")
    return item(value)


def positive_integer(name: str, value: Any) -> int:
    value = static(name, value)
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"`{name}` must be an integer >= 1, got {brief(value)}.")
    if value < 1:
        raise ValueError(f"`{name}` must be an integer >= 1, got {brief(value)}.")
    return value


def choice(name: str, value: Any, allowed: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(f"`{name}` must be one of {', '.join(map(repr, allowed))}, got {brief(value)}.")
    return value


def floating_dtype(name: str, value: Any) -> np.dtype | None:
    if value is None:
        return None
    message = f"`{name}` must be a floating dtype or None, got {brief(value)}."
    if isinstance(value, jax.Array):
        # `inject_hyperparams` takes `jnp.bfloat16` for a schedule and calls it.
        raise TypeError(f"{message} With `optax.inject_hyperparams`, pass `static_args=({name!r},)`.")
    if isinstance(value, str) and not _DTYPE_NAME.fullmatch(value):  # NumPy would parse it as Python.
        raise TypeError(message)
    try:
        dtype = jnp.dtype(value)
    except (ArithmeticError, LookupError, SyntaxError, TypeError, ValueError):  # Of a malformed record type.
        raise TypeError(message) from None
    if not jnp.issubdtype(dtype, jnp.inexact):
        raise ValueError(message)
    return jax.dtypes.canonicalize_dtype(dtype)


def value_and_aux(result: Any, has_aux: bool) -> tuple[Any, Any]:
    """What a loss gave, as a pair whose `aux` is `None` without `has_aux`."""
    if has_aux != isinstance(result, tuple | list) or (has_aux and len(result) != 2):
        wanted = "a pair (value, aux)" if has_aux else "one scalar"
        raise TypeError(f"with `has_aux={has_aux}` the loss must give {wanted}, got {type(result).__name__}.")
    return (result[0], result[1]) if has_aux else (result, None)


# A class, because a generator's context manager cannot be pickled, nor a function that it decorates.
class errors_from(contextlib.ContextDecorator):
    """Puts `name` in front of the message of a `TypeError` or `ValueError`."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and kind in (TypeError, ValueError) and len(error.args) == 1:
            error.args = (f"{self._name}: {error.args[0]}",)
