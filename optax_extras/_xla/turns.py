"""Tricks that make the large leaves take turns on a lone CPU, to share its cache and its scratch memory."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_extras._base.types import is_traced
from optax_extras._sharding.placement import varying_axes

# Below this size a leaf stays in the cache anyway, and a CPU's trick would only lengthen compilation.
LARGE = 2**15


def is_alone(array: jax.Array) -> bool:
    """Whether no mesh of several devices is known to hold `array`."""
    return (
        is_traced(array)
        and max(jax.typeof(array).sharding.mesh.size, jax.sharding.get_abstract_mesh().size) <= 1
    )


def _takes_turns(array: jax.Array) -> bool:
    return is_alone(array) and array.size >= LARGE and not varying_axes(array)


class Turns:
    """Makes the large leaves of a rule with many moments take turns, on a lone CPU.

    There each moment is a loop of its own, and XLA runs one loop of every leaf before the next
    loop of any, so each reads from memory again. In turns, a leaf's later loops find it in the cache.
    """

    def __init__(self, never: jax.Array, moments: int) -> None:
        self._never, self._wanted = never, moments > 2
        self._last: jax.Array | None = None

    def _applies(self, array: jax.Array) -> bool:
        return self._wanted and _takes_turns(array)

    def wait(self, gradient: jax.Array) -> jax.Array:
        """`gradient` times a 1 that exists only once the last large leaf is `done`."""
        if self._last is None or not self._applies(gradient):
            return gradient
        return gradient * _one_after(self._last, self._never).astype(gradient.dtype)

    def done(self, moment: jax.Array) -> None:
        if self._applies(moment):
            self._last = moment


class Copies:
    """Copies of the low bytes of 24-bit weights, made one leaf after another on a lone CPU.

    A weight and its byte are two loops there, and each overwrites what the other reads. XLA would
    copy every byte first; these copies can share their memory.
    """

    def __init__(self, never: jax.Array, earlier: Sequence[Any]) -> None:
        self._never, self._earlier = never, list(earlier)

    def of(self, low_byte: jax.Array) -> jax.Array:
        if not _takes_turns(low_byte):
            return low_byte
        never = self._never
        for array in filter(_takes_turns, self._earlier):
            never &= _one_after(array, self._never) == 0
        return jnp.where(never, jnp.zeros_like(low_byte), low_byte)

    def done(self, low_byte: jax.Array) -> None:
        self._earlier = [low_byte] if _takes_turns(low_byte) else self._earlier


@jax.jit
def _one_after(array: jax.Array, never: jax.Array) -> jax.Array:
    def from_an_element() -> jax.Array:
        return 1 / jnp.where(never, array[(0,) * array.ndim].real.astype(np.float32), 1)

    return lax.platform_dependent(cpu=from_an_element, default=lambda: jnp.ones_like(never, np.float32))
