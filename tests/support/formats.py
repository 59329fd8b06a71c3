"""The 8-bit format as the manual states it, and what it means for two runs in it to agree."""

import jax
import numpy as np

import optax_extras as ox
from support import distance


def assert_same_run(found, expected):
    """Programs may differ in float32's last bit, which moves a rare code to its neighbour."""
    assert distance(*(ox.get_master_weights(state, params) for params, state in (found, expected))) < 1e-4
    for ours, theirs in zip(*map(jax.tree.leaves, jax.device_get((found[1], expected[1]))), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert ours.itemsize > 1 or (ours != theirs).mean() < 0.01


def decoded(moment, block, top, power):
    """The value of each element, and the scale of its block."""
    codes, scales = np.asarray(moment.codes, float), np.asarray(moment.scales, float)
    scale = scales[
        tuple(index // length for index, length in zip(np.indices(codes.shape), block, strict=True))
    ]
    return np.sign(codes) * (np.abs(codes) / top) ** power * scale, scale
