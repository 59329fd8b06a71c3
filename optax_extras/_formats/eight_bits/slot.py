"""How an 8-bit moment is loaded and stored: in a step, and by `migrate`."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from optax_extras._engine import successor
from optax_extras._engine.noise import Noise
from optax_extras._engine.slots import Slot
from optax_extras._formats.eight_bits.blocks import Blocks, blocks_of
from optax_extras._formats.eight_bits.codes import CURVATURE, EITHER, Code, code_for
from optax_extras._numerics.dtypes import cast
from optax_extras._sharding.placement import split_like
from optax_extras._state.traits import Packing
from optax_extras._xla import fusion
from optax_extras._xla.tracing import traced_once


class EightBitSlot(Slot):
    """A moment as a byte for each element, and the largest magnitude in each block."""

    scales: jax.Array
    noise: Noise
    blocks: Blocks
    code: Code

    @property
    def relative_error(self) -> float:
        return 4 / 127 if self.code.is_int8 else 8 / 255

    def load(self) -> jax.Array:
        return self.code.decode(self.array, self.blocks.broadcast(self.scales, self.array))

    def store(self, value: jax.Array, gate: jax.Array | None) -> Self:
        value = measured = _without_derivative(split_like(cast(value, np.dtype(np.float32)), self.array))
        if gate is not None:
            # Where it is shut, each block gets its old scale again. Choosing between the finished scales
            # would take a kernel of its own.
            measured = jnp.where(gate, value, self.blocks.broadcast(self.code.value_with(self.scales), value))
        scales = successor(self.blocks.reduce(measured, self.code.scales_of), self.scales, None)
        # With only 14 bits, a value that is stored again keeps its code despite float32's own rounding.
        noise = self.noise.uniform(value, bits=14)
        codes = self.code.encode(value, self.blocks.broadcast(scales, value), noise)
        return dataclasses.replace(self, array=successor(codes, self.array, gate), scales=scales)


@jax.custom_jvp
def _without_derivative(value: jax.Array) -> jax.Array:
    return value


@_without_derivative.defjvp
def _refuse_derivative(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    raise TypeError(
        "8-bit moments are integers, which carry no derivative from one step to the next. To"
        " differentiate through the steps, use `with_bfloat16_state` in place of `with_8bit_state`."
    )


@traced_once
def nearest_codes(value: jax.Array, code: Code, blocks: Blocks) -> tuple[jax.Array, jax.Array]:
    value = fusion.unfolded(value)
    scales = blocks.reduce(value, code.scales_of)
    return code.encode(value, blocks.broadcast(scales, value), 0.5), scales


@traced_once
def _decoded(codes: jax.Array, scales: jax.Array) -> jax.Array:
    blocks: Any = blocks_of(codes.shape)
    code = CURVATURE if codes.dtype == np.int8 else EITHER  # These also read the other code of their dtype.
    return code.decode(codes, blocks.broadcast(scales, codes))


PACKING = Packing(
    dtypes=(np.int8, np.uint8),
    pack=lambda value, declared: nearest_codes(value, code_for(declared), blocks_of(value.shape)),
    unpack=_decoded,
    scales_shape=lambda shape: None if (blocks := blocks_of(shape)) is None else blocks.counts(shape),
)
