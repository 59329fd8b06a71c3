"""Aids for arithmetic that is repeated for every leaf."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

T = TypeVar("T")
# Below this size a leaf stays in the cache anyway, and a trick would only lengthen compilation.
LARGE = 2**15


def kernel(function: Callable[..., T]) -> Callable[..., T]:
    """Traces `function` once for each shape, not once for each leaf. Python numbers stay constants."""
    jitted = functools.cache(lambda static: jax.jit(function, static_argnums=static))

    @functools.wraps(function)
    def call(*args: Any) -> T:
        result: T = jitted(tuple(i for i, arg in enumerate(args) if isinstance(arg, int | float)))(*args)
        return result

    return call


def computed_once(value: jax.Array, non_negative: jax.Array) -> jax.Array:
    """`value`, divided by a 1 that the compiler cannot foresee.

    XLA copies cheap arithmetic into every loop that reads its result, where it slows compilation
    and can stop vectorisation. It does not copy a division, so the copying ends here.
    """
    # Some versions turn the division of an array by a scalar back into a product.
    unused = value if value.ndim else 2
    return value / jnp.where(non_negative < 0, unused, 1).astype(value.dtype)


class Turns:
    """Makes large leaves take turns, on a lone CPU.

    There each moment is a loop of its own, and XLA runs one loop of every leaf before the next
    loop of any, so each reads from memory again. In turns, a leaf's later loops find it in the
    cache. Elsewhere the loops fuse, and reading one element of a split leaf would move data.
    """

    def __init__(self, count: jax.Array) -> None:
        self._never = count < 0
        self._one: jax.Array | None = None

    @staticmethod
    def _applies(array: jax.Array) -> bool:
        if array.size < LARGE or not isinstance(array, jax.core.Tracer):
            return False
        lone_cpu = jax.default_backend() == "cpu" and jax.device_count() == 1
        return lone_cpu and jax.typeof(array).sharding.mesh.empty

    def wait(self, gradient: jax.Array) -> jax.Array:
        """`gradient` times a 1 that exists only once the last large leaf is `done`."""
        if self._one is None or not self._applies(gradient):
            return gradient
        return gradient * self._one.astype(gradient.dtype)

    def done(self, moment: jax.Array) -> None:
        if self._applies(moment):
            self._one = 1 / jnp.where(self._never, moment[(0,) * moment.ndim].real, 1)
