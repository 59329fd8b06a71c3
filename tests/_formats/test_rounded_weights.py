"""24-bit master weights, stochastic rounding, and `get_master_weights`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

import optax_extras as ox
from optax_extras._numerics import rounding
from support import (
    assert_close,
    assert_identical,
    distance,
    random_tree,
    repeat,
    seven_bytes,
    six_bytes,
    train,
)
from support.catalogue import CATALOGUE, OPTIMIZERS

pytestmark = pytest.mark.optimized

with_24_bits = functools.partial(ox.with_master_weights, bits=24)
FORMATS = pytest.mark.parametrize("wrap", [with_24_bits, ox.with_stochastic_rounding], ids=["24", "16"])
HALVES = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])


def gap(values, dtype):
    info = jnp.finfo(dtype)
    return float(info.eps) * 2 ** np.floor(np.log2(np.maximum(np.abs(values), float(info.tiny))))


def awkward_weights(dtype):
    """Powers of two and their neighbours, zero, float16's subnormals, and numbers of every size."""
    powers = jnp.array([1, -1, 2.0**-14, -(2.0**-20), 0, 256], dtype)
    edges = [powers, jnp.nextafter(powers, 0 * powers), jnp.nextafter(powers, 2 * powers)]
    rest = random_tree(0, (4096,)) * 10 ** jnp.linspace(-8, 3, 4096)
    return jnp.concatenate([jnp.tile(jnp.concatenate(edges), 200), rest.astype(dtype)])


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [with_24_bits, ox.with_stochastic_rounding, seven_bytes, six_bytes])
def test_steps_near_the_last_bytes_spacing_add_up(recipe):
    ones = jnp.ones((16, 128), jnp.bfloat16)
    params, state = repeat(recipe(ox.adamw(2e-5)), ones, ones, 5000)
    assert params.dtype == jnp.bfloat16
    assert ox.get_master_weights(state, params).mean() == pytest.approx(0.9, abs=0.0015)


@HALVES
@pytest.mark.parametrize("size", [1e-5, 1e-2, 1.0, 100.0])
def test_24_bits_hold_each_step_to_a_256th_of_a_gap(dtype, size):
    tx, params = with_24_bits(optax.sgd(1.0)), awkward_weights(dtype)
    state = tx.init(params)

    def held():
        """Beside a weight of 0 the byte counts in later steps, but is not exported."""
        tiny = rounding.joined(jnp.zeros(params.shape), state.low_bytes, dtype)
        return jnp.where(params == 0, tiny, ox.get_master_weights(state, params))

    for seed in range(3):
        before = np.asarray(held(), float)
        grads = size * random_tree(seed, params.shape) * jnp.clip(jnp.abs(before), 1e-8, 1)
        params, state = train(tx, params, [grads], state)
        master, exact = held(), before - np.asarray(grads)
        rounding_of_float32 = 2.0**-22 * np.maximum(np.abs(before), np.abs(exact))
        assert (np.abs(master - exact) <= gap(exact, dtype) / 256 + rounding_of_float32).all()
        assert (ox.get_master_weights(state, params).astype(dtype) == params).all()


@HALVES
@FORMATS
@pytest.mark.parametrize("start", [1.0, -1.0, 1.5, 3e-6])
@pytest.mark.parametrize("sign", [1, -1])
def test_rounding_keeps_the_mean(dtype, wrap, start, sign):
    params = jnp.full(2**16, start, dtype)
    step = sign * 0.3 * gap(float(params[0]), dtype) / (256 if wrap is with_24_bits else 1)
    moved, state = repeat(wrap(optax.sgd(1.0)), params, jnp.full(params.shape, step, jnp.float32), 1)
    exact = np.float32(params[0]) - np.float32(step)
    found = np.asarray(ox.get_master_weights(state, moved), float)
    assert len(np.unique(found)) == 2 and abs(found.mean() - exact) < 0.03 * abs(step)


@HALVES
@FORMATS
def test_no_step_changes_no_weight(dtype, wrap):
    tx, params = wrap(optax.sgd(1.0)), jnp.append(awkward_weights(dtype), jnp.array([-jnp.inf], dtype))
    params, state = train(tx, params, [1e-3 * random_tree(0, params.shape)])
    same, later = train(tx, params, [jnp.zeros(params.shape)] * 3, state)
    assert (same == params).all()
    assert (ox.get_master_weights(later, same) == ox.get_master_weights(state, params)).all()


@FORMATS
def test_noise_differs_between_leaves_and_steps(wrap):
    tx, ones = wrap(optax.sgd(2.0**-17 if wrap is with_24_bits else 2.0**-9)), jnp.ones(4096, jnp.bfloat16)
    params, state = train(tx, [ones, ones], [[ones, ones]])
    first, second = ox.get_master_weights(state, params)
    later = ox.get_master_weights(*train(tx, params, [[ones, ones]], state)[::-1])[0] - first
    for other in (second, later, jnp.roll(first, 1)):
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.06


@pytest.mark.slow
@pytest.mark.parametrize(
    "tx",
    [
        *(CATALOGUE[name].factory(0.003, weight_decay=1.0) for name in OPTIMIZERS),
        ox.chain(ox.scale_by_adam(), ox.add_decayed_weights(1.0), optax.scale(-0.003)),
        ox.partition({"a": ox.adamw(0.003), "b": optax.adam(0.001)}, ["a", "b"]),
        ox.skip_nonfinite(ox.with_master_weights(ox.adamw(0.003, weight_decay=1.0))),
        ox.accumulate(ox.adamw(0.003), 3),
    ],
    ids=[*OPTIMIZERS, "chain", "partition", "guard", "accumulate"],
)
def test_24_bits_follow_a_float32_copy(tx):
    params, *gradients = (random_tree(seed, [(256, 128), (8,)], jnp.bfloat16) for seed in range(8))
    found, expected = (
        ox.get_master_weights(*train(wrap(tx), params, gradients)[::-1])
        for wrap in (with_24_bits, ox.with_master_weights)
    )
    # A rounding's deviation is at most half its unit, which is at most 2^-15 of the weight.
    assert 0 < distance(found, expected) < len(gradients) ** 0.5 * 2.0**-16 < distance(params, expected) / 10


@FORMATS
def test_wider_leaves_take_their_steps_unchanged(wrap):
    tx, params = ox.adamw(0.01), {"full": jnp.linspace(1, 2, 9), "complex": jnp.array([1j])}
    assert_identical(train(wrap(tx), params, [params] * 2)[0], train(tx, params, [params] * 2)[0])


@HALVES
def test_24_bits_follow_parameters_that_the_user_sets(dtype):
    tx, params = with_24_bits(optax.sgd(1e-3)), random_tree(0, (512,), dtype)
    state = train(tx, params, [params])[1]
    pruned = (params * (jnp.arange(512) % 2)).astype(dtype)
    assert (train(tx, pruned, [0 * params], state)[0] == pruned).all()
    moved = ox.migrate(state, ox.with_master_weights(optax.sgd(1e-3)), pruned)
    assert not any(ox.get_master_weights(each, pruned)[::2].any() for each in (state, moved))


@FORMATS
def test_the_derivative_is_that_of_the_smooth_step(wrap):
    def moved(rate):
        ones = jnp.ones(4, jnp.bfloat16)
        return repeat(wrap(ox.adamw(rate)), ones, ones, 3)[0].sum(dtype=jnp.float32)

    assert jax.grad(moved)(0.01) == pytest.approx(-12, rel=1e-3)


@FORMATS
@pytest.mark.parametrize("between", [optax.chain, optax.flatten])
def test_an_opaque_stage_never_hides_the_dtypes_silently(wrap, between):
    tx, ones = ox.skip_nonfinite(between(wrap(optax.sgd(1e-3)))), {"w": jnp.ones(4096, jnp.bfloat16)}
    if between is optax.flatten and wrap is ox.with_stochastic_rounding:
        with pytest.raises(ValueError, match="outside that stage"):
            tx.init(ones)
    else:
        assert repeat(tx, ones, ones, 100)[0]["w"].mean(dtype=jnp.float32) == pytest.approx(0.9, abs=0.002)


@FORMATS
def test_lookahead_goes_inside(wrap):
    ones = jnp.ones(4096, jnp.bfloat16)
    params = optax.LookaheadParams.init_synced(ones)
    moved = repeat(wrap(optax.lookahead(optax.sgd(1e-3), 5, 0.5)), params, ones, 200)[0]
    assert moved.slow.mean(dtype=jnp.float32) == pytest.approx(0.9, abs=0.002)
    with pytest.raises(ValueError, match="Put it inside"):
        ox.skip_nonfinite(optax.lookahead(wrap(optax.sgd(1e-3)), 5, 0.5)).init(params)


def test_master_weights_are_exported_from_any_part():
    sgd, params = optax.sgd(2.0**-10), dict.fromkeys("abc", jnp.ones(2, jnp.bfloat16)) | {"id": jnp.arange(2)}
    parts = {"a": ox.with_master_weights(sgd), "b": with_24_bits(ox.with_master_weights(sgd)), "c": sgd}
    tx = ox.skip_nonfinite(ox.partition(parts, {"a": "a", "b": "b", "c": "c", "id": "a"}))
    params, state = train(tx, params, [params])
    moved = np.full(2, 1 - 2.0**-10, np.float32)
    expected = {"a": moved, "b": moved, "c": np.ones(2, np.float32), "id": params["id"]}
    assert_identical(jax.jit(ox.get_master_weights)(state, params), expected)
    assert_close(ox.get_master_weights(state, params | {"a": 5 * params["a"]})["a"], np.full(2, 5))


@pytest.mark.parametrize("wrap", [ox.with_master_weights, with_24_bits])
def test_an_export_that_would_lose_the_master_weights_is_refused(wrap):
    tx, params = wrap(ox.adamw(0.1)), {"w": jnp.ones(2, jnp.bfloat16)}
    state = tx.init(params)
    for arguments, message in [
        ((params, state), "state, and then the parameters"),
        ((tx, params), "state, and then the parameters"),
        ((serialization.to_state_dict(state), params), "plain dicts"),
        ((state, {"params": params}), "lacks these leaves.*: w"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            ox.get_master_weights(*arguments)
