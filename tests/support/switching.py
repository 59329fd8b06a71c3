"""A run that is stopped at step 7, and the forms in which its state may come back."""

import jax
import optax
import orbax.checkpoint as ocp
from flax import serialization

from support import distance, random_tree, train

SHAPES = {"body": {"kernel": (16, 64), "bias": (64,)}, "head": {"kernel": (64, 2)}}
PARAMS, *GRADIENTS = (random_tree(seed, SHAPES) for seed in range(14))
BEFORE, AFTER = GRADIENTS[:7], GRADIENTS[7:]
# Steep, so that a schedule which is off by one step shows.
RATE = optax.linear_schedule(0.1, 0.01, 14)


def as_dicts(state):
    return serialization.to_state_dict(jax.device_get(state))


def from_orbax(state, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "saved", state)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "saved")


def stopped(tx, params=PARAMS):
    return train(tx, params, BEFORE)


def moves(tx, params, state, gradients=AFTER):
    return jax.tree.map(lambda a, b: a - b, train(tx, params, gradients, state)[0], params)


def drift(old, new, params, state, migrated):
    """How far the moved run ends from the one that stayed, as a share of the way that both went."""
    return distance(moves(new, params, migrated), moves(old, params, state))
