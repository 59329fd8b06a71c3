"""Lets the library stand in for a function that a user's rule calls, and do that work elsewhere."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import jax

from optax_extras._xla.jaxprs import equations, trace_state

_STAND_IN = contextvars.ContextVar[tuple[Any, Callable[..., Any]] | None]("stand_in", default=None)
# What a partitioner does well on split arrays: arithmetic on each element, and reductions.
_LIGHT = """abs add and broadcast_in_dim clamp conj convert_element_type custom_jvp_call div eq exp expm1 ge
gt imag integer_pow is_finite jit le log log1p logistic lt max min mul ne neg not or pow real reduce_max
reduce_min reduce_sum rsqrt select_n sign sqrt square stop_gradient sub tanh transpose"""


@contextlib.contextmanager
def standing_in(function: Callable[..., Any]) -> Iterator[None]:
    token = _STAND_IN.set((trace_state(), function))
    try:
        yield
    finally:
        _STAND_IN.reset(token)


def stand_in() -> Callable[..., Any] | None:
    """There is none inside a further transformation: a `jit` there would keep it in its cache."""
    active = _STAND_IN.get()
    return active[1] if active is not None and active[0] == trace_state() else None


def is_light(function: Callable[..., Any], *args: Any) -> bool:
    used = {equation.primitive.name for equation in equations(jax.make_jaxpr(function)(*args))}
    return used <= set(_LIGHT.split())
