"""A recommender on made-up ratings: `sparse_adan` for its tables, and AdamW for the rest."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

import optax_extras as ox
from optax_extras.flax import TrainState, value_and_sparse_grad

USERS, ITEMS = 2000, 500


class Recommender(nn.Module):
    @nn.compact
    def __call__(self, users: jax.Array, items: jax.Array) -> jax.Array:
        return nn.Dense(1)(nn.Embed(USERS, 8)(users) * nn.Embed(ITEMS, 8)(items))[:, 0]


def loss(params: Any, users: jax.Array, items: jax.Array, ratings: jax.Array) -> jax.Array:
    return jnp.mean((Recommender().apply(params, users, items) - ratings) ** 2)


# Without donation, every step would copy the tables.
@functools.partial(jax.jit, donate_argnums=0)
def step(state: TrainState, *batch: jax.Array) -> tuple[TrainState, jax.Array]:
    value, grads = value_and_sparse_grad(loss)(state.params, *batch)
    return state.apply_gradients(grads=grads), value


parts = ox.partition(
    {"tables": ox.sparse_adan(0.05), "rest": ox.adamw(0.01)},
    ox.by_path({"*/embedding": "tables"}, default="rest"),
)
tx = ox.skip_nonfinite(ox.chain(ox.clip_by_global_norm(5.0), parts))
params = Recommender().init(jax.random.key(0), np.zeros(1, int), np.zeros(1, int))
state = TrainState.create(apply_fn=None, params=params, tx=tx)

generator = np.random.default_rng(0)
tastes, traits = generator.normal(size=(USERS, 2)), generator.normal(size=(ITEMS, 2))
for index in range(1001):
    users, items = generator.integers(USERS, size=512), generator.integers(ITEMS, size=512)
    state, value = step(state, users, items, (tastes[users] * traits[items]).sum(1))
    if index % 250 == 0:
        print(f"step {index}: loss {value:.4f}")
