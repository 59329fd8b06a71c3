"""The random bits behind stochastic rounding and the estimates of curvature."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_extras as ox
from optax_extras._engine import noise
from optax_extras._xla import separation
from support import assert_identical, random_tree, seven_bytes, train

pytestmark = pytest.mark.optimized


@pytest.mark.parametrize("shape", [(32_768, 262_144), (8, 4096, 262_144)])
def test_noise_does_not_repeat_after_2_to_the_32_elements(shape):
    @jax.jit
    def corners(seeds):  # The compiler computes these alone.
        bits = noise.random_bits(jnp.broadcast_to(0.0, shape), seeds)
        return [bits[(row, *[0] * (len(shape) - 2))][:4096] for row in (0, shape[0] // 2, 1)]

    rows = np.array(corners(jnp.array([1, 2], np.uint32)))
    assert len(np.unique(rows)) > rows.size - 3 and np.abs(np.corrcoef(rows) - np.eye(3)).max() < 0.06


def test_keeping_large_leaves_apart_changes_no_bit(monkeypatch):
    params, *gradients = (random_tree(s, {"a": (4, 2, 128), "b": (8,)}, jnp.bfloat16) for s in range(3))
    expected = train(tx := seven_bytes(ox.adamw(1e-3)), params, gradients)
    monkeypatch.setattr(separation, "_APART", 1024)
    jax.clear_caches()
    assert_identical(train(tx, params, gradients), expected)


@pytest.mark.parametrize(
    "wrap",
    [ox.with_stochastic_rounding, functools.partial(ox.with_master_weights, bits=24)],
    ids=["16", "24"],
)
def test_weights_go_on_moving_after_the_largest_count(wrap):
    tx, params = wrap(optax.sgd(1e-3)), jnp.full(512, 0.75, jnp.bfloat16)
    state = tx.init(params)._replace(count=jnp.int32(2**31 - 1))
    params, state = train(tx, params, [jnp.ones_like(params)] * 100, state)
    assert np.abs(ox.get_master_weights(state, params) - 0.65).max() < 0.08 and 0 < state.count < 2**31 - 1
