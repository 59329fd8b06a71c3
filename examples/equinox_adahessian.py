"""AdaHessian with Equinox."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

import optax_extras as ox

model = eqx.nn.MLP(2, "scalar", 32, depth=1, activation=jnp.tanh, key=jax.random.key(0))
params, static = eqx.partition(model, eqx.is_array)
tx = ox.adahessian(0.05, weight_decay=1e-3, mask=ox.weights_only)
x = jax.random.normal(jax.random.key(1), (256, 2))


def loss(params: Any, x: jax.Array) -> jax.Array:
    return jnp.mean((jax.vmap(eqx.combine(params, static))(x) - x[:, 0] * x[:, 1]) ** 2)


@jax.jit
def step(params: Any, state: Any, x: jax.Array, key: jax.Array) -> tuple[Any, Any, jax.Array]:
    value, grads, diag = ox.value_grad_and_hessian_diag(loss)(params, x, key=key)
    updates, state = tx.update(grads, state, params, hessian_diag=diag)
    return optax.apply_updates(params, updates), state, value


state = tx.init(params)
for index, key in enumerate(jax.random.split(jax.random.key(2), 301)):
    params, state, value = step(params, state, x, key)
    if index % 100 == 0:
        print(f"step {index}: loss {value:.4f}")
