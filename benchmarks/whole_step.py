"""Whole training steps of an unrolled model, whose memory depends on when the gradients can be freed."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import optax_extras as ox
from benchmarks.speed.optimizers import seven_bytes, six_bytes


class Model(NamedTuple):
    """Residual MLP layers in bfloat16, each recomputed in the backward pass."""

    layers: int = 24
    width: int = 2048
    tokens: int = 128

    def shapes(self) -> tuple[Any, jax.ShapeDtypeStruct]:
        """Those of the parameters and of a batch."""
        array = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.bfloat16)
        layer = {"up": array((self.width, 4 * self.width)), "down": array((4 * self.width, self.width))}
        return [layer] * self.layers, array((self.tokens, self.width))


@jax.checkpoint
def _layer(x: jax.Array, weights: dict[str, jax.Array]) -> jax.Array:
    return x + jax.nn.gelu(x @ weights["up"]) @ weights["down"]


def _loss(params: Any, x: jax.Array) -> jax.Array:
    return jnp.mean(functools.reduce(_layer, params, x).astype(jnp.float32) ** 2)


def training_step(tx: optax.GradientTransformation, loss: Callable[..., jax.Array] = _loss) -> Any:
    def step(params: Any, state: Any, batch: jax.Array) -> Any:
        updates, state = tx.update(jax.grad(loss)(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    return step


_adamw = functools.partial(ox.adamw, 1e-3, weight_decay=0.1)
_CLIPPED = seven_bytes(_adamw(max_grad_norm=1.0))
BY_LEAF = ox.chain(optax.clip_by_block_rms(1e-4), _adamw())
_in_bfloat16 = functools.partial(ox.accumulate, steps=4, dtype=jnp.bfloat16)
# Each step, and the most bytes for each parameter that its plan for an H100 may need.
STEPS = {
    "Guard, float32 sums, clip": (ox.skip_nonfinite(ox.accumulate(_CLIPPED, 4)), 11.5),
    "Guard, bfloat16 sums, clip": (ox.skip_nonfinite(_in_bfloat16(_CLIPPED)), 9.5),
    "float32 sums, guard, clip": (ox.accumulate(ox.skip_nonfinite(_CLIPPED), 4), 9.5),
    "bfloat16 sums, guard, clip": (_in_bfloat16(ox.skip_nonfinite(_CLIPPED)), 7.6),
    "Guard, clip": (ox.skip_nonfinite(_CLIPPED), 7.6),
    "No global norm": (seven_bytes(_adamw()), 5.5),
    "A clip for each leaf": (seven_bytes(BY_LEAF), 5.5),
    "A clip for each leaf, stochastic rounding": (six_bytes(BY_LEAF), 4.5),
    "Muon, stochastic rounding": (six_bytes(ox.muon(1e-3, weight_decay=0.1)), 4.5),
}
