"""AdaHessian with Flax Linen, refreshing the curvature every fifth step."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

import optax_extras as ox
from optax_extras.flax import TrainState

model = nn.Sequential([nn.Dense(32), nn.tanh, nn.Dense(1)])
x = jax.random.normal(jax.random.key(0), (256, 2))
y = jnp.sin(2 * x[:, :1]) * x[:, 1:]


def loss(params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.mean((model.apply(params, x) - y) ** 2)


# `refresh` is static, so Python chooses between two compiled steps. On CPU, `lax.cond` would
# make the gradients of convolutions many times slower.
@functools.partial(jax.jit, static_argnames="refresh", donate_argnums=0)
def step(state: TrainState, x: jax.Array, y: jax.Array, refresh: bool) -> tuple[TrainState, jax.Array]:
    if refresh:
        key = jax.random.fold_in(jax.random.key(1), state.step)
        value, grads, diag = ox.value_grad_and_hessian_diag(loss)(state.params, x, y, key=key)
    else:
        (value, grads), diag = jax.value_and_grad(loss)(state.params, x, y), None
    return state.apply_gradients(grads=grads, hessian_diag=diag), value


tx = ox.adahessian(0.05, weight_decay=1e-3, mask=ox.weights_only)
state = TrainState.create(apply_fn=model.apply, params=model.init(jax.random.key(2), x), tx=tx)
for index in range(301):
    state, value = step(state, x, y, refresh=index % 5 == 0)
    if index % 100 == 0:
        print(f"step {index}: loss {value:.4f}")
