"""Half precision: the arithmetic, master weights and bfloat16 state."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_extras as ox
from support import (
    assert_close,
    assert_identical,
    cpu_mesh,
    first_update,
    place,
    random_tree,
    repeat,
    train,
)
from support.catalogue import CATALOGUE, OPTIMIZERS

pytestmark = pytest.mark.optimized


@pytest.mark.parametrize(
    ("dtype", "size"), [("float16", 100.0), ("bfloat16", 1e30), ("float32", 1e19), ("float32", 1e35)]
)
def test_clipping_survives_squares_that_overflow(dtype, size):
    grads = jnp.array([3 * size, 4 * size], dtype)
    assert_close(
        first_update(ox.clip_by_global_norm(1.0), grads, grads),
        np.array([0.6, 0.8]),
        2 * float(jnp.finfo(dtype).eps),
    )


@pytest.mark.slow
def test_norm_of_many_bfloat16_leaves():
    tx, grads = ox.clip_by_global_norm(1.0), [jnp.ones(1, jnp.bfloat16)] * 1000
    assert ox.diagnostics(tx.update(grads, tx.init(grads))[1])["grad_norm"] == pytest.approx(31.62, abs=0.01)


def test_float16_gradients_neither_underflow_nor_overflow():
    assert_close(
        first_update(ox.adamw(1.0), jnp.ones(2), jnp.array([1e-3, 300], jnp.float16)), -np.ones(2), 1e-4
    )


def test_unscaling_happens_in_float32():
    tx, grads = ox.adamw(1.0, eps=1e-12, loss_scale=2.0**15), jnp.array([1e-4], jnp.float16)
    assert_close(first_update(tx, grads, grads), -np.ones(1), 2e-3)


def test_bfloat16_moments_do_not_stall():
    tx, one = ox.adamw(1.0), jnp.ones((), jnp.bfloat16)
    assert tx.update(one, repeat(tx, one, one, 4999)[1], one)[0] == -1


def test_lamb_norms_in_float16():
    params = jnp.full((256, 256), 0.02, jnp.float16)
    assert_close(first_update(ox.lamb(1.0), params, jnp.ones_like(params)), -params, 1e-3)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(("weights", "gradients"), [("bfloat16", "float32"), ("float32", "bfloat16")])
def test_mixed_dtypes_under_scan(name, weights, gradients):
    params, _ = repeat(CATALOGUE[name].factory(0.1), jnp.ones(2, weights), jnp.ones(2, gradients), 2)
    assert params.dtype == weights and (params < 1).all()


@pytest.mark.parametrize("factory", [ox.adamw, optax.adam, optax.sgd])
def test_master_weights_add_up_small_steps(factory):
    one = jnp.ones((), jnp.bfloat16)
    assert (repeat(factory(1e-3), one, one, 500)[0] == 1) == (factory is not ox.adamw)
    assert repeat(ox.with_master_weights(factory(1e-3)), one, one, 500)[0] == 0.5


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_parameters_are_the_rounded_float32_run(name, dtype):
    tx = CATALOGUE[name].factory(0.03, weight_decay=0.1)
    params, *gradients = (random_tree(seed, dtype=dtype) for seed in range(20))
    gradients = optax.tree.cast(gradients, jnp.float32)
    half, state = train(ox.with_master_weights(tx), params, gradients)
    assert_close(state.master, train(tx, optax.tree.cast(params, jnp.float32), gradients)[0])
    assert_identical(half, optax.tree.cast(state.master, dtype))


def test_master_weights_follow_parameters_that_the_user_sets():
    tx, params = ox.with_master_weights(optax.sgd(1e-3)), jnp.ones(2, jnp.bfloat16)
    params, state = train(tx, params, [jnp.ones(2)])
    _, state = train(tx, params.at[0].set(5), [jnp.ones(2)], state)
    assert_close(state.master, np.array([4.999, 0.998]))


@pytest.mark.parametrize(
    ("tx", "size"),
    [(ox.adan(1.0), 8), (optax.adam(1.0), 4), (ox.with_master_weights(ox.adan(1.0)), 12)],
)
def test_bfloat16_state_size(tx, size):
    _, state = train(ox.with_bfloat16_state(tx), jnp.ones(1000), [jnp.ones(1000)])
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(state)) // 1000 == size


def test_bfloat16_state_narrows_nothing_but_moments():
    tx = ox.with_bfloat16_state(
        ox.with_dynamic_loss_scale(ox.accumulate(ox.with_master_weights(ox.lamb(1.0, stacked=True)), 2))
    )
    leaves = jax.tree.leaves_with_path(tx.init(jnp.ones((2, 3))))
    assert [path[-1].name for path, leaf in leaves if leaf.dtype == jnp.bfloat16] == ["mu", "nu"]


@pytest.mark.parametrize("factory", [ox.adamw, optax.adam])
def test_stochastic_rounding_keeps_a_slow_average_moving(factory):
    ones = {"a": jnp.ones((64, 64)), "b": jnp.ones((64, 64))}
    nu = optax.tree.get(repeat(ox.with_bfloat16_state(factory(1e-3)), ones, ones, 2000)[1], "nu")
    a, b = (np.asarray(leaf, np.float32) for leaf in nu.values())
    assert a.mean() == pytest.approx(1 - 0.999**2000, rel=3e-3)
    for first, second in ((a, b), (a[1:], a[:-1]), (a[:, 1:], a[:, :-1])):  # Leaves, rows and columns.
        assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.06


def test_every_replica_rounds_alike():
    tx, mesh = ox.with_bfloat16_state(ox.adan(0.1)), cpu_mesh()

    def moments(grads):
        return repeat(tx, grads, grads, 5)[1].inner_state[1].nu

    copies = place(jnp.tile(jnp.linspace(1, 2, 64), (4, 1)), mesh, jax.P("x"))
    found = np.asarray(
        jax.jit(jax.shard_map(moments, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x")))(copies)
    )
    assert (found == found[0]).all()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_the_master_follows_a_change_of_one_unit(dtype):
    tx, first = ox.with_master_weights(optax.sgd(0.0)), jnp.array([1.0, 1.5, 1.99, -2.0], dtype)
    for towards in (0, 9):
        params = jnp.nextafter(first, jnp.full_like(first, towards))
        assert tx.update(params, tx.init(first), params)[0].tolist() == [0] * 4


@pytest.mark.parametrize("tx", [optax.contrib.dog(), optax.contrib.schedule_free_adamw(1e-4)])
def test_bfloat16_state_leaves_copies_of_the_parameters_alone(tx):
    params, *gradients = (random_tree(seed) for seed in range(3))
    assert_close(train(ox.with_bfloat16_state(tx), params, gradients)[0], train(tx, params, gradients)[0])


@pytest.mark.parametrize("shapes", [(4, 4), {"kernel": (4, 3), "bias": (3,)}])
def test_bfloat16_state_leaves_constants_alone(shapes):
    state = ox.with_bfloat16_state(optax.contrib.muon(0.01)).init(random_tree(0, shapes))
    assert optax.tree.get(state, "ns_coeffs").dtype == jnp.float32
    assert jnp.bfloat16 in [leaf.dtype for leaf in jax.tree.leaves(state)]


@pytest.mark.parametrize("wrap", [ox.with_bfloat16_state, ox.with_8bit_state])
def test_a_sum_stays_float32(wrap):
    tx, params, *gradients = (
        optax.chain(optax.apply_every(4)),
        *(random_tree(seed, (16, 64)) for seed in range(5)),
    )
    assert_identical(train(wrap(tx), params, gradients)[0], train(tx, params, gradients)[0])


@pytest.mark.parametrize("wrap", [ox.with_bfloat16_state, ox.with_8bit_state])
def test_a_variance_that_is_a_small_difference_stays_float32(wrap):
    tx, params = optax.rmsprop(1e-3, centered=True), random_tree(0, (16, 64))
    assert_close(repeat(wrap(tx), params, params, 60)[0], repeat(tx, params, params, 60)[0])


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.float8_e4m3fn, jnp.float8_e5m2])
def test_a_moment_of_short_range_gets_a_warning_and_never_overflows(dtype):
    with pytest.warns(UserWarning, match="with_8bit_state"):
        tx = ox.skip_nonfinite(ox.adamw(1.0, mu_dtype=dtype))
    params, state = train(tx, jnp.zeros(2), [jnp.array([1e6, -1e6])] * 3)
    assert optax.tree.get(state, "mu").tolist() == [jnp.finfo(dtype).max, jnp.finfo(dtype).min]
    assert 1 < -params[0] == params[1] < 3
