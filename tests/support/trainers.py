"""The runs behind `tests/data/boxed_states_v1`, which commit 8201343 wrote. Never rewrite those files.

For each optimizer they hold the parameters and the state after two steps, that state's arrays in order, and
the parameters after two more. Orbax saved those of NNX, and Flax's serialization those of Linen.
"""

import jax
from flax import linen, nnx

import optax_extras as ox
from support import random_tree

SHAPES = {"bias": (4,), "embedding": (4, 4), "kernel": (4, 4)}
SAVED = {
    "muon": ox.muon(0.1),
    "freeze": ox.freeze(ox.adamw(0.1), ox.by_path({"embedding": True})),
    "soap": ox.soap(0.1),
}


def linen_params(seed=0):
    return jax.tree.map(lambda w: linen.Partitioned(w, ("x", None)[: w.ndim]), random_tree(seed, SHAPES))


def nnx_model(seed=0):
    def variable(w):
        return nnx.Param(w, out_sharding=("x", None)[: w.ndim], eager_sharding=False)

    return nnx.Dict(jax.tree.map(variable, random_tree(seed, SHAPES)))


def nnx_run(model, optimizer, seeds=(3, 4)):
    for seed in seeds:
        optimizer.update(model, nnx.state(nnx_model(seed)))
    return jax.tree.leaves(nnx.state(model))
