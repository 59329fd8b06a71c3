"""What one byte stands for: a share of the largest magnitude in its block."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_extras._state import Moment


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Code:
    """The code c means sign(c) * (|c| / top)^(2^roots). A share that is not 0 gets at least `least`."""

    top: int
    roots: int
    least: int

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.int8 if self.top < 128 else np.uint8)

    def _magnitude(self, code: jax.Array) -> jax.Array:
        share = code * np.float32(1 / self.top)
        for _ in range(self.roots):
            share = share * share
        return share

    def scales(self, value: jax.Array, largest: Callable[[jax.Array], jax.Array]) -> jax.Array:
        """`largest` gives the largest magnitude in each block."""
        return largest(value)

    def value_with(self, scale: jax.Array) -> jax.Array:
        """A value that gives its block this scale."""
        return scale

    def decode(self, codes: jax.Array, scale: jax.Array) -> jax.Array:
        code = codes.astype(np.float32)
        return jnp.where(code < 0, -self._magnitude(code), self._magnitude(code)) * scale

    def encode(self, value: jax.Array, scale: jax.Array, noise: jax.Array | float) -> jax.Array:
        """One of the two nearest codes, with the odds that keep the mean. `noise` is uniform in (0, 1)."""
        size = jnp.abs(value)
        root = size / scale
        for _ in range(self.roots):
            root = jnp.sqrt(root)
        code = jnp.minimum(jnp.floor(root * self.top), self.top - 1)
        below, above = self._magnitude(code), self._magnitude(code + 1)
        code = jnp.where(size > scale * (below + noise * (above - below)), code + 1, code)
        code = jnp.where(size > 0, jnp.maximum(code, self.least), 0)
        return jnp.where(value < 0, -code, code).astype(self.dtype)


# A momentum and the root of a second moment lie on the same curve, so a step is as precise for a
# small gradient beside a large one. Below `least`, the codes are too far apart to divide by.
SIGNED = Code(top=127, roots=2, least=0)
SQUARES = Code(top=255, roots=3, least=20)


@jax.tree_util.register_static
class _Either(Code):
    """For a moment that may be a square: a block with a negative value is `SIGNED`, and negates its scale."""

    def scales(self, value: jax.Array, largest: Callable[[jax.Array], jax.Array]) -> jax.Array:
        size = largest(value)
        return jnp.where(largest(jnp.minimum(value, 0)) > 0, -size, size)

    def decode(self, codes: jax.Array, scale: jax.Array) -> jax.Array:
        signed = SIGNED.decode(lax.bitcast_convert_type(codes, np.int8), -scale)
        return jnp.where(scale < 0, signed, SQUARES.decode(codes, scale))

    def encode(self, value: jax.Array, scale: jax.Array, noise: jax.Array | float) -> jax.Array:
        signed = lax.bitcast_convert_type(SIGNED.encode(value, jnp.abs(scale), noise), np.uint8)
        return jnp.where(scale < 0, signed, SQUARES.encode(value, jnp.abs(scale), noise))


EITHER = _Either(**vars(SQUARES))


@jax.tree_util.register_static
class _Curvature(Code):
    """`EITHER` in int8 and with the opposite scale, so that what `SIGNED` has written reads the same."""

    def scales(self, value: jax.Array, largest: Callable[[jax.Array], jax.Array]) -> jax.Array:
        return 0 - EITHER.scales(value, largest)

    def value_with(self, scale: jax.Array) -> jax.Array:
        return -scale

    def decode(self, codes: jax.Array, scale: jax.Array) -> jax.Array:
        return EITHER.decode(lax.bitcast_convert_type(codes, np.uint8), -scale)

    def encode(self, value: jax.Array, scale: jax.Array, noise: jax.Array | float) -> jax.Array:
        return lax.bitcast_convert_type(EITHER.encode(value, -scale, noise), np.int8)


CURVATURE = _Curvature(**vars(SIGNED))


def code_for(declared: Moment | None) -> Code:
    if declared is None or declared.by_name:
        return EITHER
    return SQUARES if declared.squares else CURVATURE if declared.real else SIGNED
