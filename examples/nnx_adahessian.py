"""AdaHessian with Flax NNX, on a model with Dropout and BatchNorm."""

import jax
import jax.numpy as jnp
from flax import nnx

import optax_extras as ox
from optax_extras.flax import nnx_value_grad_and_hessian_diag

rngs = nnx.Rngs(0)
model = nnx.Sequential(
    # A bias before BatchNorm has no effect, and so no curvature to divide by.
    nnx.Linear(2, 64, use_bias=False, rngs=rngs),
    nnx.BatchNorm(64, rngs=rngs),
    nnx.gelu,
    nnx.Dropout(0.05, rngs=rngs),
    nnx.Linear(64, 1, rngs=rngs),
)
optimizer = nnx.Optimizer(model, ox.adahessian(0.05), wrt=nnx.Param)
x = jax.random.normal(rngs(), (256, 2))
y = x[:, :1] * x[:, 1:]


def loss(model: nnx.Module, x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.mean((model(x) - y) ** 2)


@nnx.jit
def step(
    model: nnx.Module, optimizer: nnx.Optimizer, x: jax.Array, y: jax.Array, key: jax.Array
) -> jax.Array:
    value, grads, diag = nnx_value_grad_and_hessian_diag(loss)(model, x, y, key=key)
    optimizer.update(model, grads, hessian_diag=diag)
    return value


for index in range(301):
    value = step(model, optimizer, x, y, rngs())
    if index % 100 == 0:
        print(f"step {index}: loss {value:.4f}")
