"""Moments in 8 bits: their size, their format and their arithmetic."""

import json
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_extras as ox
from optax_extras._formats.eight_bits import codes
from support import (
    assert_close,
    assert_identical,
    bytes_each,
    curvature_like,
    distance,
    random_tree,
    seven_bytes,
    six_bytes,
    train,
    types,
)
from support.catalogue import CATALOGUE, OPTIMIZERS
from support.formats import decoded

pytestmark = pytest.mark.optimized

SHAPE = (16, 128)
NOISY = jax.random.normal(jax.random.key(0), (300, *SHAPE)) + 0.3
slow = pytest.mark.slow


def run(tx, gradients, params=None):
    """The updates for each of `gradients`, at weights that stand still, and the last state."""
    params = random_tree(0, gradients.shape[1:]) if params is None else params

    def step(state, grads):
        return tx.update(grads, state, params, hessian_diag=curvature_like(grads))[::-1]

    return jax.lax.scan(step, tx.init(params), gradients)[::-1]


def both(tx, gradients):
    return run(ox.with_8bit_state(tx), gradients)[0], run(tx, gradients)[0]


def size_of(tx, shapes):
    params = jax.tree.map(
        lambda s: jax.ShapeDtypeStruct(s, jnp.bfloat16), shapes, is_leaf=lambda s: type(s) is tuple
    )
    return bytes_each(jax.eval_shape(tx.init, params), params)


@pytest.mark.parametrize(
    "shape",
    [
        *[(50257, 768), (768, 50257), (1_000_003,), (1_000_003, 1), (1, 1009, 1013), (100_003, 3)],
        *[(3, 3, 64, 32), (12, 768, 12, 64), (7,) * 7, (4096, 65), (4096, 257), (4096, 63)],
    ],
)
def test_no_large_leaf_escapes_whatever_its_shape(shape):
    assert size_of(seven_bytes(ox.adamw(1.0)), shape) <= 3.13
    assert size_of(six_bytes(ox.adamw(1.0)), shape) <= 2.13
    assert size_of(seven_bytes(ox.adan(1.0)), shape) <= 5.26


@pytest.mark.parametrize(
    ("shape", "scales"),
    [
        ((1023,), (1023,)),
        ((1024,), (16,)),
        ((4, 768), (4, 8)),
        ((4, 11008), (4, 128)),
        ((4, 50257), (4, 393)),
        ((48, 48), (16, 1)),
        ((8, 12, 32), (8, 4, 1)),
        ((1009, 3), (24, 1)),
    ],
)
def test_the_blocks_of_a_shape_never_change(shape, scales):
    state = jax.eval_shape(ox.with_8bit_state(ox.scale_by_adam()).init, jnp.zeros(shape)).inner_state
    assert (state.mu.scales.shape, state.mu.codes.dtype, state.nu.codes.dtype) == (scales, np.int8, np.uint8)


@pytest.mark.parametrize(("shape", "block"), [(SHAPE, (1, 64)), ((4, 263), (1, 128)), ((367, 3), (43, 3))])
def test_the_state_holds_what_the_manual_says(shape, block):
    grads = random_tree(0, shape) * jnp.exp(random_tree(1, shape))
    state = run(ox.with_8bit_state(ox.scale_by_adam(0.0, 0.0)), grads[None])[1].inner_state
    for moment, exact, top, power in ((state.mu, grads, 127, 4), (state.nu, grads**2, 255, 8)):
        found, scale = decoded(moment, block, top, power)
        assert np.isin(moment.scales, np.abs(exact)).all() and (np.abs(exact) <= scale).all()
        assert (np.sign(found) * np.sign(exact) >= 0).all()
        codes_apart = top * np.abs(
            np.abs(found / scale) ** (1 / power) - np.abs(exact / scale) ** (1 / power)
        )
        assert codes_apart[np.abs(moment.codes) > 20].max() < 1.001


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_our_optimizers_follow_float32(name):
    # The clip divides the curvature by the gradient's norm of 47, which `rho` makes up for.
    rho = {"rho": 0.04 * 47} if name == "sophia" else {}
    found, expected = both(CATALOGUE[name].factory(0.1, max_grad_norm=1.0, **rho), NOISY[:40])
    # Orthogonalisation gives the rounding's noise the weight of any other direction.
    assert 0 < distance(found, expected) < (0.06 if name == "muon" else 0.05)


class Sums(NamedTuple):
    m: Any
    v: Any


def users_adam():
    def update(grads, state, params=None, **extra):
        new = Sums(0.9 * state.m + 0.1 * grads, 0.99 * state.v + 0.01 * grads**2)
        return new.m / (jnp.sqrt(new.v) + 1e-12), new

    return optax.GradientTransformationExtraArgs(lambda params: Sums(*[jnp.zeros_like(params)] * 2), update)


OTHERS = {
    "adamw": optax.adamw(0.1),
    "adagrad": optax.adagrad(0.1),
    "a user's": users_adam(),
    "ours, hidden": optax.chain(ox.adan(0.1)),
    "adan": optax.adan(0.1),
    "momentum": optax.sgd(0.1, 0.9),
    "rmsprop": optax.rmsprop(0.1),
    "yogi": optax.yogi(0.1),
    "adamax": optax.adamax(0.1),
    "amsgrad": optax.amsgrad(0.1),
    "adabelief": optax.adabelief(0.1),
    "adadelta": optax.adadelta(0.1),
    "muon": optax.contrib.muon(0.1),
    "injected": optax.inject_hyperparams(optax.adam)(0.1),
    "flattened": optax.flatten(optax.adam(0.1)),
}


@pytest.mark.parametrize("name", [n if i < 4 else pytest.param(n, marks=slow) for i, n in enumerate(OTHERS)])
def test_other_optimizers_follow_float32_in_a_quarter_of_the_memory(name):
    tx = OTHERS[name]
    assert 0 < distance(*both(tx, NOISY[:40])) < 0.06
    assert size_of(ox.with_8bit_state(tx), SHAPE) < 0.28 * size_of(ox.skip_nonfinite(tx), SHAPE)


@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_a_scale_neither_vanishes_nor_overflows(size):
    assert distance(*both(ox.adamw(1.0, eps=1e-20), size * NOISY[:40])) < 0.05


@pytest.mark.parametrize(
    "tx", [ox.adamw(1.0), optax.adam(1.0), users_adam()], ids=["ours", "optax", "a user's"]
)
@pytest.mark.parametrize("ratio", [1e4, *(pytest.param(r, marks=slow) for r in (3e2, 3e4, 1e6, 1e9))])
def test_neighbours_of_a_large_gradient_take_no_large_step(tx, ratio):
    updates, _ = run(ox.with_8bit_state(tx), NOISY.at[:, :, ::64].mul(ratio))
    assert np.abs(updates).max() < 4


@pytest.mark.parametrize("tx", [ox.adamw(1.0), users_adam()], ids=["ours", "a user's"])
def test_neighbours_of_a_large_gradient_still_learn(tx):
    gradients = NOISY.at[:, :, ::64].mul(1e4)
    (found, state), expected = run(ox.with_8bit_state(tx), gradients), run(tx, gradients)[0]
    assert optax.tree.get(state, "v" if isinstance(state.inner_state, Sums) else "nu").codes.min() > 0
    assert distance(found.sum(0), expected.sum(0)) < 0.25 and found.sum() / expected.sum() == pytest.approx(
        1, abs=0.1
    )


def sophia_steps(tx, gradients, state=None):
    def step(state, grads):
        return tx.update(grads, state, grads, hessian_diag=grads**2)[::-1]

    return jax.lax.scan(step, tx.init(gradients[0]) if state is None else state, gradients)[::-1]


@pytest.mark.parametrize("ratio", [1e2, 1e3, 1e4])
def test_sophias_steps_keep_their_size_beside_a_large_curvature(ratio):
    tx, gradients = ox.sophia(1.0, rho=10.0), NOISY.at[:, :, ::64].mul(ratio)
    expected, state = sophia_steps(tx, gradients)
    small = ox.with_8bit_state(tx)
    assert 0.75 < sophia_steps(small, gradients)[0][100:].mean() / expected[100:].mean() < 1.3
    moved = ox.migrate(state, small, gradients[0])
    found, expected = (sophia_steps(t, gradients[:3], s)[0] for t, s in ((small, moved), (tx, state)))
    assert 0.75 < found.mean() / expected.mean() < 1.3


def test_sophias_curvature_may_be_negative_and_survives_a_skip():
    tx, diag = ox.skip_nonfinite(ox.with_8bit_state(ox.sophia(1.0, b2=0.0))), NOISY[0].at[::2].power(2)
    state = tx.update(diag, tx.init(diag), diag, hessian_diag=diag)[1]
    scales = optax.tree.get(state, "hessian").scales
    assert (scales[::2] < 0).all() and (scales[1::2] > 0).all()
    assert distance(optax.tree.get(ox.migrate(state, ox.sophia(1.0), diag), "hessian"), diag) < 0.02
    assert_identical(
        tx.update(np.nan * diag, state, diag, hessian_diag=-diag)[1].inner_state, state.inner_state
    )


@pytest.mark.slow
@pytest.mark.parametrize("shape", [SHAPE, (128, 16)], ids=["whole blocks", "shared blocks"])
@pytest.mark.parametrize("recipe", [seven_bytes, six_bytes])
def test_rows_without_a_gradient_never_move(shape, recipe):
    params, gradients = random_tree(0, shape, jnp.bfloat16), NOISY[:20].reshape(-1, *shape).at[:, ::2].set(0)
    moved = train(recipe(ox.adan(0.1)), params, gradients)[0]
    assert_identical(moved[::2], params[::2])
    assert (moved[1::2] != params[1::2]).mean() > 0.99


@pytest.mark.slow
@pytest.mark.parametrize(
    "tx", [ox.scale_by_adam(), optax.with_extra_args_support(optax.scale_by_adam())], ids=["ours", "optax"]
)
def test_a_slow_average_follows_a_falling_gradient(tx):
    """One element of each block keeps its gradient, so the scale cannot do the falling."""
    gradients = jnp.ones((6000, *SHAPE)).at[1000:].set(0.01).at[:, :, ::64].set(1)
    nu = decoded(run(ox.with_8bit_state(tx), gradients)[1].inner_state.nu, (1, 64), 255, 8)[0]
    exact = run(tx, gradients)[1].nu
    assert exact[0, 1] < 0.005 and nu[:, 1:64].mean() == pytest.approx(float(exact[0, 1]), rel=0.05)


SKIPPING = {
    "outside": lambda tx: ox.skip_nonfinite(seven_bytes(tx)),
    "hidden": lambda tx: ox.skip_nonfinite(optax.chain(seven_bytes(tx))),
    "around optax": lambda tx: ox.with_dynamic_loss_scale(seven_bytes(optax.chain(tx)), 1.0),
    "unknown moments": lambda _: ox.skip_nonfinite(seven_bytes(optax.contrib.ademamix(0.01))),
    "inside": lambda tx: seven_bytes(ox.skip_nonfinite(tx)),
    "optax's, inside": lambda tx: seven_bytes(optax.apply_if_finite(tx, 9)),
    "waiting": lambda tx: ox.accumulate(seven_bytes(tx), 2),
    "waiting, hidden": lambda tx: ox.accumulate(six_bytes(optax.chain(tx)), 2),
}


@pytest.mark.parametrize(
    "name", [n if i < 2 else pytest.param(n, marks=slow) for i, n in enumerate(SKIPPING)]
)
def test_a_skipped_step_leaves_every_code_as_it_was(name):
    def stored(params, state):
        return params, [
            leaf
            for leaf in jax.tree.leaves(state)
            if leaf.ndim and (leaf.shape != SHAPE or leaf.itemsize == 1)
        ]

    tx = SKIPPING[name](ox.adan(0.01, weight_decay=0.1))
    params, state = train(tx, NOISY[9].astype(jnp.bfloat16), NOISY[:4])
    assert len(stored(params, state)[1]) >= 6
    assert_identical(
        stored(*train(tx, params, [NOISY[4].at[0, 0].set(jnp.nan)], state)), stored(params, state)
    )


def test_a_nan_without_a_guard_shows_in_the_steps():
    updates = run(ox.with_8bit_state(ox.adamw(1.0)), NOISY[:2].at[0, 0, 3].set(jnp.nan))[0]
    assert np.isnan(updates[:, 0, 3]).all() and np.isfinite(updates[:, 1:]).all()


@pytest.mark.slow
def test_small_complex_and_frozen_leaves_keep_their_precision():
    params = {
        "small": NOISY[0, :7],
        "complex": NOISY[0] + 1j * NOISY[1],
        "frozen": NOISY[0],
        "id": jnp.arange(3),
    }
    tx, grads = ox.chain(ox.scale_by_adam(b2=0.0)), params | {"frozen": None, "id": None}
    (found, state), (expected, exact) = (
        t.update(grads, t.init(params), params) for t in (ox.with_8bit_state(tx), tx)
    )
    assert_close(
        (found["small"], state.inner_state[0].mu.scales["complex"]),
        (expected["small"], exact[0].mu["complex"]),
    )
    assert found["frozen"] is None and not state.inner_state[0].mu.codes["frozen"].any()


def test_nothing_but_moments_is_coded():
    inner = ox.chain(
        ox.sparse_adan(1.0), optax.contrib.schedule_free_adamw(1.0), ox.scale_by_lamb_trust_ratio()
    )
    state = jax.eval_shape(ox.with_8bit_state(ox.accumulate(ox.with_master_weights(inner), 2)).init, NOISY[0])
    leaves = jax.tree.leaves_with_path(state, lambda node: isinstance(node, ox.EightBitMoment))
    coded = [path[-1].name for path, leaf in leaves if isinstance(leaf, ox.EightBitMoment)]
    assert coded == ["mu", "delta", "nu", "previous_grad", "nu"]


@pytest.mark.parametrize("outer", [ox.with_8bit_state, ox.with_bfloat16_state])
def test_a_second_format_leaves_coded_moments_alone(outer):
    tx, params = ox.with_8bit_state(ox.adamw(0.1)), {"large": NOISY[0], "small": NOISY[0, 0]}
    twice, once = (train(each, params, [params] * 2) for each in (outer(tx), tx))
    assert_identical((twice[0], twice[1].inner_state), once)


@slow
@pytest.mark.parametrize(
    "tx",
    [
        *(optax.adafactor(0.1), optax.novograd(0.1), optax.contrib.prodigy(), optax.contrib.ademamix(0.1)),
        *(optax.contrib.schedule_free_adamw(), optax.contrib.mechanize(optax.adam(0.1))),
    ],
)
def test_map_params_finds_the_codes_and_scales_of_any_optimizer(tx):
    tx, params = ox.with_8bit_state(tx), {"w": NOISY[0]}
    marked = optax.tree.map_params(tx, lambda *_: "found", tx.init(params), params)
    moments = jax.tree.leaves(marked, lambda node: isinstance(node, ox.EightBitMoment))
    assert set(jax.tree.leaves([node for node in moments if isinstance(node, ox.EightBitMoment)])) == {
        "found"
    }


def test_derivatives_through_coded_moments_are_refused():
    def moved(rate, size):
        return run(ox.with_8bit_state(ox.adamw(rate)), size * NOISY[:2])[0].sum()

    assert jax.grad(moved)(1.0, 1.0) == pytest.approx(float(moved(1.0, 1.0)), rel=1e-4)
    with pytest.raises(TypeError, match="with_bfloat16_state"):
        jax.grad(moved, 1)(1.0, 1.0)


def test_moments_that_were_set_by_hand_are_refused():
    tx = ox.with_8bit_state(ox.adamw(0.1))
    state = tx.init(NOISY[0])
    with pytest.raises(ValueError, match="float32 codes"):
        tx.update(NOISY[0], optax.tree.set(state, codes=NOISY[1]), NOISY[0])


def test_a_config_rebuilds_both_recipes():
    params = NOISY[0].astype(jnp.bfloat16)
    for recipe in (seven_bytes, six_bytes):
        tx = recipe(ox.adamw(0.1), shard_axes=jax.P("x"))
        config = json.loads(json.dumps(ox.get_config(tx)))
        assert ox.get_config(ox.from_config(config)) == config
        assert types(ox.from_config(config).init(params)) == types(tx.init(params))
    typed = {"name": "With-Master-Weights", "bits": " 24", "tx": {"name": "adamw", "lr": 0.1}}
    assert isinstance(ox.from_config(typed).init(params), ox.MasterWeights24State)


@pytest.mark.parametrize("code", [codes.SIGNED, codes.EITHER, codes.CURVATURE])
def test_a_value_too_small_for_its_share_to_be_a_float_is_stored_as_0(code):
    row = jnp.array([[-1e6, 1e-36, -1e-36, 0.0]])
    scale = code.scales_of(row)[:, None]
    assert_close(code.decode(code.encode(row, scale, 0.5), scale), np.array([[-1e6, 0, 0, 0]]))


@pytest.mark.parametrize("code", [codes.EITHER, codes.CURVATURE])
def test_an_accelerator_marks_the_same_blocks_as_signed(code, monkeypatch):
    rows = (
        jnp.abs(random_tree(0, (5, 64)))
        .at[0]
        .set(0)
        .at[1, 0]
        .set(-9.0)
        .at[2, 63]
        .set(-1e-9)
        .at[3, 5]
        .set(np.nan)
    )
    on_cpu = code.scales_of(rows)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *args, cpu, default: default(*args))
    np.testing.assert_array_equal(code.scales_of(rows), on_cpu)
    assert np.sign(on_cpu[1]) == np.sign(on_cpu[2]) == -np.sign(on_cpu[4]) and abs(on_cpu[1]) == 9


def test_a_very_slow_average_decays_at_its_rate():
    """Each step moves a code with odds of 1 in 1,000 or less, so the noise must be fair at its very ends."""
    plain = ox.scale_by_adam(b2=0.9999)
    tx, busy = ox.with_8bit_state(plain), jnp.zeros((256, 256), bool).at[:, ::32].set(True)
    grads = busy.astype(jnp.float32)  # These keep each block's scale.
    start = ox.migrate(plain.init(grads)._replace(nu=jnp.where(busy, 1.0, 1e-6)), tx, grads)
    end = jax.lax.fori_loop(0, 1000, lambda _, state: tx.update(grads, state)[1], start)
    before, after = (ox.migrate(state, plain, grads).nu[~busy].mean() for state in (start, end))
    assert np.log(after / before) / np.log(0.9999**1000) == pytest.approx(1, abs=0.03)
