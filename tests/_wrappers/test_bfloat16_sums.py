"""`accumulate` with its sums in bfloat16."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

import optax_extras as ox
from support import assert_identical, cpu_mesh, distance, random_tree, seven_bytes, train, types

pytestmark = pytest.mark.optimized

in_bfloat16 = functools.partial(ox.accumulate, dtype=jnp.bfloat16)
SHAPES = {"kernel": (16, 64), "bias": (64,)}
PARAMS, *GRADIENTS = (random_tree(seed, SHAPES) for seed in range(7))


def passing_on(argument):
    def update(updates, state, params=None, *, hessian_diag, **_):
        return updates if argument == "updates" or hessian_diag is None else 2 * hessian_diag, state

    return optax.GradientTransformationExtraArgs(lambda _: (), update)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("argument", ["updates", "hessian_diag"])
def test_unbiased_over_windows_of_1000_calls(argument, weighted):
    """Rounding to nearest would stop each sum after about 256 calls."""
    tx, value = in_bfloat16(passing_on(argument), 1000, weighted=weighted), jnp.full(4096, 0.37)

    def call(state, weight):
        extra = {"hessian_diag": value / 2} | ({"weight": weight} if weighted else {})
        return tx.update(value if argument == "updates" else 0 * value, state, **extra)[::-1]

    means = np.array(jax.lax.scan(call, tx.init(value), 1 + jnp.arange(2000.0) % 3)[1][999::1000]) / 0.37
    assert np.abs(means.mean(1) - 1).max() < 3e-3 and 0 < means.std() < 0.06
    assert abs(np.corrcoef(means)[0, 1]) < 0.06


AROUND = {
    "alone": lambda make, tx: make(tx),
    "guard outside": lambda make, tx: ox.skip_nonfinite(make(tx)),
    "hidden": lambda make, tx: ox.skip_nonfinite(optax.chain(make(tx))),
    "guard and formats inside": lambda make, tx: make(ox.skip_nonfinite(seven_bytes(tx))),
    "bfloat16 state outside": lambda make, tx: ox.with_bfloat16_state(make(tx)),
    "8 bits outside": lambda make, tx: ox.with_8bit_state(make(tx)),
}


@pytest.mark.parametrize("name", AROUND)
def test_follows_float32_sums(name):
    inner, gradients = ox.adahessian(0.1, max_grad_norm=1.0), list(GRADIENTS)
    if name in ("guard outside", "hidden"):
        gradients.insert(1, optax.tree.scale(np.nan, PARAMS))
    small, full = (AROUND[name](functools.partial(f, steps=3), inner) for f in (in_bfloat16, ox.accumulate))
    (found, state), expected = train(small, PARAMS, gradients), train(full, PARAMS, gradients)[0]
    assert 0 < distance(optax.tree.sub(found, PARAMS), optax.tree.sub(expected, PARAMS)) < 0.02
    sums = [optax.tree.get(state, field) for field in ("grad_sum", "hessian_diag_sum")]
    assert {leaf.dtype.name for leaf in jax.tree.leaves(sums)} == {"bfloat16"}
    assert types(state) == types(small.init(PARAMS))


@pytest.mark.by_version
@pytest.mark.parametrize("own_sums", [False, True])
def test_over_devices(own_sums):
    tx, grads = in_bfloat16(optax.sgd(1.0), 2, weighted=True, axis_name="x"), random_tree(0, (4, 2, 64))
    weights = jnp.arange(8.0).reshape(4, 2)

    def window(state, grads, weights):
        state = tx.init(jnp.zeros(64)) if own_sums else state
        for call in range(2):
            updates, state = tx.update(grads[0, call], state, weight=weights[0, call])
        return updates

    specs = jax.P(), jax.P("x"), jax.P("x")
    found = jax.jit(jax.shard_map(window, mesh=cpu_mesh(), in_specs=specs, out_specs=jax.P()))
    expected = -np.average(grads.reshape(8, 64), 0, weights.ravel())
    assert 0 < distance(found(tx.init(jnp.zeros(64)), grads, weights), expected) < 0.01


def test_each_device_has_its_own_noise():
    tx = in_bfloat16(optax.sgd(1.0), 2, axis_name="x")

    def first_sums(grads):
        return tx.update(grads, tx.init(grads))[1].grad_sum

    sums = jax.vmap(first_sums, axis_name="x")(jnp.full((2, 4096), 1 + 2**-8)).astype(np.float32)
    assert abs(np.corrcoef(sums)[0, 1]) < 0.06


@pytest.mark.cheap
@pytest.mark.parametrize("text", ["bf16", " BF16", "BFloat16", "torch.bfloat16", "jnp.bfloat16"])
def test_a_config_takes_the_usual_spellings(text):
    config = {"name": "accumulate", "tx": {"name": "adamw", "lr": 0.1}, "steps": 2, "dtype": text}
    assert ox.get_config(ox.from_config(config))["dtype"] == "bfloat16"


def test_migrates_in_mid_window_and_rebuilds_from_a_config():
    full, small = (make(ox.adahessian(0.1), 4) for make in (ox.accumulate, in_bfloat16))
    small = ox.from_config(json.loads(json.dumps(ox.get_config(small))))
    expected = optax.tree.sub(train(full, PARAMS, GRADIENTS[:4])[0], PARAMS)
    for old, new in ((full, small), (small, full)):
        state = serialization.to_state_dict(train(old, PARAMS, GRADIENTS[:2])[1])
        found = train(new, PARAMS, GRADIENTS[2:4], ox.migrate(state, new, PARAMS))[0]
        assert 0 < distance(optax.tree.sub(found, PARAMS), expected) < 0.02


@pytest.mark.cheap
def test_other_dtypes():
    sgd, params = optax.sgd(1.0), [jnp.ones(2, jnp.complex64), jnp.ones(2, jnp.float16)]
    assert [leaf.dtype for leaf in in_bfloat16(sgd, 2).init(params).grad_sum] == [jnp.complex64, jnp.bfloat16]
    assert_identical(ox.accumulate(sgd, 2, dtype="float32").init(params), ox.accumulate(sgd, 2).init(params))
    for dtype in (jnp.float16, jnp.float8_e5m2, jnp.complex64):
        with pytest.raises(ValueError, match="accumulate: `dtype` must be bfloat16, float32 or None"):
            ox.accumulate(sgd, 2, dtype=dtype)


def test_float32_sums_are_not_taken_for_bfloat16_ones():
    small, full = (make(optax.sgd(1.0), 2, weighted=True) for make in (in_bfloat16, ox.accumulate))
    with pytest.raises(ValueError, match="sums of another `dtype`"):
        small.update(PARAMS, full.init(PARAMS), weight=1)
    assert_identical(*(tx.update(PARAMS, small.init(PARAMS), weight=1) for tx in (small, full)))
