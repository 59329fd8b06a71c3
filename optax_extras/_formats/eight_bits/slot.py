"""How an 8-bit moment is loaded and stored: in a step, and by `migrate`."""

import dataclasses
import functools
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
from optax_extras._state.spec import Packing
from optax_extras._xla import fusion, reductions
from optax_extras._xla.tracing import kernel


class Coded(Slot):
    """A moment as a byte for each element, and the largest magnitude in each block."""

    scales: jax.Array
    noise: Noise
    blocks: Blocks
    code: Code

    # A block's scale must be known before its codes are written.
    reads_twice = True

    @property
    def rounding(self) -> float:
        return 2**self.code.roots / self.code.top

    def load(self) -> jax.Array:
        return self.code.decode(self.array, self.blocks.spread(self.scales, self.array))

    def store(self, value: jax.Array, gate: jax.Array | None, twin: jax.Array | None = None) -> Self:
        """`twin` is `value` computed a second time, for the scales."""
        value, twin = (self._storable(x) for x in (value, value if twin is None else twin))
        if gate is not None:  # Choosing between the finished scales would take a kernel of its own.
            twin = jnp.where(gate, twin, self.blocks.spread(self.code.value_with(self.scales), twin))
        scales = successor(_scales_of(twin, self.code, self.blocks), self.scales, None)
        # With 14 bits, a value that is stored again keeps its code despite float32's own rounding.
        noise = self.noise.like(value, 14)
        codes = self.code.encode(value, self.blocks.spread(scales, value), noise)
        return dataclasses.replace(self, array=successor(codes, self.array, gate), scales=scales)

    def store_twice_computed(self, value: jax.Array, twin: jax.Array, gate: Any, never: jax.Array) -> Self:
        new = self.store(value, gate, twin)
        codes, scales = (
            fusion.cast_once(new.array, self.array, never),
            fusion.computed_once(new.scales, never),
        )
        return dataclasses.replace(new, array=codes, scales=scales)

    def _storable(self, value: jax.Array) -> jax.Array:
        return _without_derivative(split_like(cast(value, np.dtype(np.float32)), self.array))


def _scales_of(value: jax.Array, code: Code, blocks: Blocks) -> jax.Array:
    return code.scales(value, functools.partial(blocks.reduce, rows=reductions.largest_in_rows))


@jax.custom_jvp
def _without_derivative(value: jax.Array) -> jax.Array:
    return value


@_without_derivative.defjvp
def _refuse_derivative(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    raise TypeError(
        "8-bit moments are integers, which carry no derivative from one step to the next. To"
        " differentiate through the steps, use `with_bfloat16_state` in place of `with_8bit_state`."
    )


@kernel
def nearest_codes(value: jax.Array, code: Code, blocks: Blocks) -> tuple[jax.Array, jax.Array]:
    value = fusion.unfolded(value)
    scales = _scales_of(value, code, blocks)
    return code.encode(value, blocks.spread(scales, value), 0.5), scales


@kernel
def _decoded(codes: jax.Array, scales: jax.Array) -> jax.Array:
    blocks: Any = blocks_of(codes.shape)
    code = CURVATURE if codes.dtype == np.int8 else EITHER  # These also read the other code of their dtype.
    return code.decode(codes, blocks.spread(scales, codes))


PACKING = Packing(
    dtypes=(np.int8, np.uint8),
    pack=lambda value, declared: nearest_codes(value, code_for(declared), blocks_of(value.shape)),
    unpack=_decoded,
    scales_shape=lambda shape: None if (blocks := blocks_of(shape)) is None else blocks.counts(shape),
)
