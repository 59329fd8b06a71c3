"""The random bits behind stochastic rounding and the estimates of curvature."""

import functools
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_extras as ox
from optax_extras._curvature.probes import random_bits
from optax_extras._engine.noise import Noise, seed_of
from optax_extras._xla.jaxprs import equations, is_variable
from support import seven_bytes, stepper, train

pytestmark = pytest.mark.optimized


@pytest.mark.parametrize("shape", [(32_768, 262_144), (8, 4096, 262_144)])
def test_noise_does_not_repeat_after_2_to_the_32_elements(shape):
    @jax.jit
    def corners(seeds):  # The compiler computes these alone.
        bits = random_bits(jnp.broadcast_to(0.0, shape), seeds)
        return [bits[(row, *[0] * (len(shape) - 2))][:4096] for row in (0, shape[0] // 2, 1)]

    rows = np.array(corners(jnp.array([1, 2], np.uint32)))
    assert len(np.unique(rows)) > rows.size - 3 and np.abs(np.corrcoef(rows) - np.eye(3)).max() < 0.06


def uniform(shape, count=0, path="a", draw=0):
    return np.asarray(Noise.of(seed_of(count), (path,), draw=draw).uniform(jnp.zeros(shape), bits=24), float)


@pytest.mark.parametrize("shape", [(2**16,), (256, 256), (16, 64, 64), (2**14, 4)])
@pytest.mark.parametrize("count", range(3))
def test_roundings_are_unrelated_between_neighbours_steps_leaves_and_draws(shape, count):
    noise = uniform(shape, count)
    others = [np.roll(noise, 1, axis) for axis in range(len(shape))]
    others += [uniform(shape, count + 1), uniform(shape, count, "b")]
    others += [uniform(shape, count, draw=draw) for draw in (-1, 1, 2, 3, 4)]
    assert max(abs(np.corrcoef(noise.ravel(), other.ravel())[0, 1]) for other in others) < 0.06
    # Muon would amplify errors of low rank. Independent ones give a norm of 2·√256 deviations.
    assert np.linalg.norm(noise.reshape(256, 256) - 0.5, 2) < 1.1 * 32 / 12**0.5


@pytest.mark.parametrize("shape", [(1024,), (32, 32), (256, 4), (4, 16, 16)])
@pytest.mark.parametrize("draw", range(3))
def test_no_two_elements_and_no_two_steps_round_alike(shape, draw):
    def rounds_up(count):
        return Noise.of(seed_of(count), ("a",), draw=draw).uniform(jnp.zeros(shape), bits=24).ravel() < 0.5

    roundings = np.array(jax.vmap(rounds_up)(jnp.arange(1024)))
    for samples in (roundings, roundings.T):  # Independent ones reach 5 deviations of 1/32.
        assert np.abs(np.corrcoef(samples) - np.eye(1024)).max() < 0.2


def test_one_elements_draws_are_fair_and_independent_over_the_steps():
    def draws(count):
        return [Noise.of(seed_of(count), ("a",), draw=n).uniform(jnp.zeros(()), bits=24) for n in range(5)]

    halves = np.array(jax.vmap(draws)(jnp.arange(2**16))) < 0.5
    shares = np.bincount(2 ** np.arange(5) @ halves) / 2**16
    assert np.abs(32 * shares - 1).max() < 0.08


def test_equal_leaves_compile_to_equal_kernels():
    """Each leaf's stream is an operand. As a constant inside its kernel, it would make that one of a kind."""
    params, tx = [jnp.ones((16, 128), jnp.bfloat16)] * 2, seven_bytes(ox.adamw(1e-3))
    program = jax.make_jaxpr(stepper(tx))(params, tx.init(params), params)
    streams = {zlib.crc32(repr((name,)).encode()) for name in "01"}
    uses = [
        (equation.primitive.name, int(operand.val))
        for equation in equations(program)
        for operand in equation.invars
        if not is_variable(operand) and operand.aval.dtype == np.uint32 and int(operand.val) in streams
    ]
    assert set(uses) == {("optimization_barrier", stream) for stream in streams}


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
