"""A two-layer model with a padded batch, for the Gauss-Newton estimate."""

import jax
import jax.numpy as jnp

from support import random_tree

PARAMS = random_tree(0, {"first": (3, 4), "second": (4, 5)})
INPUTS = random_tree(1, (4, 3, 3))
# The last device of four has nothing but padding.
WEIGHTS = jnp.array([[1, 1, 1], [2, 0.5, 0], [1, 0, 0], [0, 0, 0]])


def model(params, inputs, activation=jnp.tanh):
    return activation(inputs @ params["first"]) @ params["second"]


def on_host(function, *arrays):
    return jax.pure_callback(function, jax.ShapeDtypeStruct.like(arrays[0]), *arrays)
