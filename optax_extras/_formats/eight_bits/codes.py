"""What one byte stands for: a share of the largest magnitude in its block.

In a signed block the code c means sign(c)·(c/127)⁴, and in a block of squares it means (c/255)⁸. So a
momentum and the root of a second moment lie on the same curve, and a step is as precise for a small gradient
beside a large one.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_extras._state import Moment
from optax_extras._xla import reductions

# A square that is not 0 gets at least this code. Below it, the codes are too far apart to divide by.
_LEAST_SQUARE = 20


def _either(signed: bool | jax.Array, if_signed: Any, if_squares: Any) -> Any:
    """`jnp.where`, which leaves nothing to compile if all blocks are of one kind."""
    if isinstance(signed, bool):
        return if_signed if signed else if_squares
    return jnp.where(signed, if_signed, if_squares)


def _share(code: jax.Array, signed: bool | jax.Array) -> jax.Array:
    """The magnitude that a code stands for."""
    root = code * _either(signed, np.float32(1 / 127), np.float32(1 / 255))
    fourth = jnp.square(jnp.square(root))
    return _either(signed, fourth, jnp.square(fourth))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Code:
    """int8 blocks are signed, and uint8 ones squares. If `mixed`, a negative scale marks the other kind."""

    is_int8: bool
    mixed: bool

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.int8 if self.is_int8 else np.uint8)

    def _signed(self, like_scale: jax.Array) -> bool | jax.Array:
        # From an array of the leaf's size, or a GPU would compare the scales in a kernel of their own.
        return (like_scale > 0 if self.is_int8 else like_scale < 0) if self.mixed else self.is_int8

    def scales_of(self, rows: jax.Array) -> jax.Array:
        """The scale of each block, whose values lie along the last axis. One with a negative is signed."""
        if not self.mixed:
            return reductions.largest_in_rows(rows)
        return reductions.signed_largest_in_rows(rows, if_any_negative=1 if self.is_int8 else -1)

    def value_with(self, scale: jax.Array) -> jax.Array:
        """A value that gives its block this scale."""
        return -scale if self.mixed and self.is_int8 else scale

    def decode(self, codes: jax.Array, scale: jax.Array) -> jax.Array:
        with_sign, without = (codes.astype(kind).astype(np.float32) for kind in (np.int8, np.uint8))
        signed = self._signed(without * scale)
        # A negative scale is only a mark, so the root of such a block is negated too.
        sign = -1 if self.mixed else 1
        to_signed, to_squares = (1, sign) if self.is_int8 else (sign, 1)
        root = _either(signed, with_sign * (to_signed / 127), jnp.square(without * (1 / 255)) * to_squares)
        for _ in range(2):
            root *= root if signed is False else jnp.abs(root)
        return root * scale

    def encode(self, value: jax.Array, scale: jax.Array, noise: jax.Array | float) -> jax.Array:
        """One of the two nearest codes, with the odds that keep the mean. `noise` is uniform in (0, 1)."""
        # Rounding can take it past 1. With that bound on the code instead, JAX 0.10 stores the quotient.
        ratio = lax.clamp(np.float32(-1), (jnp.abs(value) if self.mixed else value) / scale, np.float32(1))
        signed = self._signed(ratio)
        share, top = ratio if signed is False else jnp.abs(ratio), _either(signed, 127.0, 255.0)
        root = jnp.sqrt(jnp.sqrt(share))
        lower = jnp.floor(_either(signed, root, jnp.sqrt(root)) * top)
        below, above = _share(lower, signed), _share(upper := lower + 1, signed)
        code = jnp.where(share > below + noise * (above - below), upper, lower)
        code = _either(signed, code, jnp.maximum(code, _LEAST_SQUARE))
        # A share that underflows gets 0. In a block of zeros it is NaN, and the scale makes 0 of any code.
        sign = jnp.sign(value) * jnp.sign(share) if self.mixed else jnp.sign(ratio)
        return (sign * code).astype(np.int32).astype(self.dtype)


SIGNED, SQUARES = Code(is_int8=True, mixed=False), Code(is_int8=False, mixed=False)
# For a moment that may be a square, and for curvature, which mostly is not negative.
EITHER, CURVATURE = Code(is_int8=False, mixed=True), Code(is_int8=True, mixed=True)


def code_for(declared: Moment | None) -> Code:
    if declared is None or declared.by_name:
        return EITHER
    return SQUARES if declared.squares else CURVATURE if declared.real else SIGNED
