import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

import optax_extras as ox
from support import assert_close, assert_identical, distance, seven_bytes, stepper, train, types
from support.fixtures import SAVED, path_of
from support.switching import AFTER, BEFORE, GRADIENTS, PARAMS, RATE, as_dicts, drift, moves, stopped

ADAMW = ox.adamw(RATE, weight_decay=0.1)
HALVES = optax.tree.cast(PARAMS, jnp.bfloat16)
HEAD = ox.by_path({"head/*": True}, default=False)
SPLIT = ox.partition({False: ADAMW, True: ADAMW}, HEAD)


@pytest.mark.parametrize("name", SAVED)
def test_a_saved_state_moves_unchanged_to_its_own_optimizer_and_under_a_guard(name):
    tx, stored = SAVED[name], serialization.msgpack_restore(path_of(name).read_bytes())
    params = stored["params"]
    typed = serialization.from_state_dict(tx.init(params), stored["state"])
    for source in (stored["state"], typed):
        assert_identical(ox.migrate(source, tx, params), typed)
    guarded = ox.migrate(stored["state"], ox.skip_nonfinite(tx), params)
    assert_identical(guarded.inner_state, typed)
    assert guarded.skipped_steps == 0


SAME_STEPS = {
    "plain": ADAMW,
    "clipped": ox.adamw(RATE, weight_decay=0.1, max_grad_norm=1e9),
    "guarded": ox.skip_spikes(ox.with_weight_average(ox.with_master_weights(ADAMW), 0.9)),
    "split": SPLIT,
    "hidden": optax.chain(
        optax.masked(ADAMW, HEAD.resolve), optax.masked(ADAMW, {"body": True, "head": False})
    ),
}


@pytest.mark.parametrize("there", list(SAME_STEPS)[1:])
def test_wrappers_clips_and_groups_come_and_go(there):
    for old, new in ((ADAMW, SAME_STEPS[there]), (SAME_STEPS[there], ADAMW)):
        params, state = stopped(old)
        migrated = ox.migrate(state, new, params)
        assert types(migrated) == types(new.init(params))
        assert drift(old, new, params, state, migrated) < 1e-5


@pytest.mark.parametrize(
    "tx",
    [
        ox.adan(RATE),
        ox.adahessian(RATE),
        ox.sophia(RATE),
        ox.muon(RATE, neuron_b2=0.9),
        ox.soap(RATE, refresh_every=3),
        optax.chain(optax.lion(RATE), optax.ema(0.5)),
        optax.adabelief(RATE),
        optax.adan(RATE),
        optax.adafactor(RATE, min_dim_size_to_factor=8),
    ],
    ids=["adan", "adahessian", "sophia", "normuon", "soap", "lion", "adabelief", "optax.adan", "adafactor"],
)
def test_every_algorithm_keeps_its_state_under_a_new_wrapper(tx):
    params, state = stopped(tx)
    assert_identical(ox.migrate(state, ox.skip_nonfinite(tx), params).inner_state, state)


@pytest.mark.parametrize(
    "tx", [ox.adan(RATE), ox.muon(RATE, neuron_b2=0.9), ox.soap(RATE)], ids=["adan", "normuon", "soap"]
)
def test_a_split_and_a_merge_lose_nothing(tx):
    params, state = stopped(tx)
    split = ox.migrate(state, ox.partition({False: tx, True: tx}, HEAD), params)
    assert_identical(ox.migrate(as_dicts(split), tx, params), state)


FORMATS = {"float32": lambda tx: tx, "bfloat16": ox.with_bfloat16_state, "8 bits": ox.with_8bit_state}


@pytest.mark.parametrize("tx", [ox.adan(RATE), optax.adam(RATE)], ids=["ours", "optax's"])
@pytest.mark.parametrize(("name", "rounding"), [("bfloat16", 2**-9), ("8 bits", 2**-6)])
def test_moments_change_format_either_way(tx, name, rounding):
    params, state = stopped(tx)
    small = ox.migrate(state, FORMATS[name](tx), params)
    back = ox.migrate(as_dicts(small), tx, params)
    assert small.count == 7
    assert 0 < max(jax.tree.leaves(jax.tree.map(distance, back, state))) < rounding
    assert_identical(ox.migrate(back, FORMATS[name](tx), params), small)
    assert drift(tx, FORMATS[name](tx), params, state, small) < 4 * rounding


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_master_weights_change_format_either_way(dtype):
    full, short = (ox.with_master_weights(ADAMW, bits=bits) for bits in (32, 24))
    params, state = stopped(full, optax.tree.cast(PARAMS, dtype))
    bytes_only = ox.migrate(as_dicts(state), short, params)
    shortened = ox.get_master_weights(bytes_only, params)
    assert_close(shortened, state.master, rtol=float(jnp.finfo(dtype).eps) / 256, atol=1e-9)
    assert distance(params, state.master) > 50 * distance(shortened, state.master)
    assert_close(ox.migrate(bytes_only, full, params).master, shortened, rtol=2e-7, atol=0)


def test_a_master_copy_of_other_weights_is_not_used():
    params, state = stopped(ox.with_master_weights(ADAMW), HALVES)
    others = optax.tree.scale(2, params)
    assert_close(ox.get_master_weights(ox.migrate(state, seven_bytes(ADAMW), others), others), others, 0, 0)


def scaled_run(tx, params, state, gradients):
    step = jax.jit(stepper(tx))
    for grads in gradients:
        params, state = step(
            params, state, optax.tree.scale(ox.diagnostics(state).get("loss_scale", 1), grads)
        )
    return params, state


SGD = optax.sgd(RATE)  # Unlike Adam, it shows a wrong scale.
WINDOWS = {
    "no scale": ox.accumulate(SGD, 5),
    "scale outside": ox.with_dynamic_loss_scale(ox.accumulate(SGD, 5), 8.0, growth_interval=3),
    "scale inside": ox.accumulate(ox.with_dynamic_loss_scale(SGD, 32.0, growth_interval=1), 5),
    "scheduled": ox.accumulate(SGD, lambda step: 5),
    "optax's": ox.with_dynamic_loss_scale(optax.MultiSteps(SGD, 5), 2.0),
}


@pytest.mark.slow
@pytest.mark.parametrize("old", WINDOWS)
def test_a_half_filled_window_and_the_loss_scale_come_along(old):
    params, state = scaled_run(WINDOWS[old], PARAMS, WINDOWS[old].init(PARAMS), BEFORE)
    expected, scale = (
        train(WINDOWS["no scale"], PARAMS, GRADIENTS)[0],
        ox.diagnostics(state).get("loss_scale"),
    )
    for tx in WINDOWS.values():
        migrated = ox.migrate(as_dicts(state), tx, params)
        assert scale is None or ox.diagnostics(migrated).get("loss_scale", scale) == scale
        assert_close(scaled_run(tx, params, migrated, AFTER)[0], expected)


def test_a_part_without_leaves_keeps_its_counts():
    empty = ox.accumulate(ox.with_weight_average(ADAMW, 0.5), 5)
    params, state = stopped(tx := ox.partition({"all": ADAMW, "none": empty}, "all"))
    assert_identical(ox.migrate(as_dicts(state), tx, params), state)


def test_a_window_can_go_once_it_is_empty():
    params, state = train(ox.accumulate(ADAMW, 3), PARAMS, BEFORE[:6])
    assert_identical(ox.migrate(state, ADAMW, params), state.inner_state)


def test_leaves_are_frozen_and_dropped():
    params, state = stopped(ADAMW)
    expected = moves(ADAMW, params, state)["body"]
    frozen = ox.freeze(ADAMW, HEAD)
    assert_close(moves(frozen, params, ox.migrate(state, frozen, params))["body"], expected)
    rest, gradients = {"body": params["body"]}, [{"body": grads["body"]} for grads in AFTER]
    assert_close(moves(ADAMW, rest, ox.migrate(state, ADAMW, rest), gradients)["body"], expected)


@pytest.mark.parametrize("how", ["thawed", "added"])
def test_a_new_group_corrects_its_own_bias_and_follows_the_schedule(how):
    rate = optax.piecewise_constant_schedule(1.0, {5000: 0.01})
    tx = ox.partition({False: ox.adamw(rate), True: ox.adamw(rate)}, HEAD)
    ones = jax.tree.map(jnp.ones_like, PARAMS)
    body = {"body": ones["body"]} | ({"head": optax.MaskedNode()} if how == "thawed" else {})
    state = ox.migrate({"count": 10_000, "mu": body, "nu": body}, tx, PARAMS)
    for _ in range(20):
        updates, state = tx.update(ones, state, PARAMS)
        assert_close(updates, optax.tree.scale(-0.01, ones), rtol=1e-4)
    assert_identical(ox.migrate(as_dicts(state), ox.skip_nonfinite(tx), PARAMS).inner_state, state)


@pytest.mark.parametrize(
    "tx",
    [
        optax.contrib.sam(optax.adam(0.1), optax.adam(0.01, b1=0.5), reset_state=False),
        ox.chain(*(optax.trace(place / 20) for place in range(11))),
    ],
    ids=["sam", "long chain"],
)
def test_stages_of_one_kind_keep_their_places_although_a_checkpoint_sorts_them(tx):
    state = tx.init(PARAMS)
    for grads in BEFORE[:3]:
        _, state = tx.update(grads, state, PARAMS)
    restored = jax.tree.map(np.asarray, as_dicts(state))
    assert_identical(ox.migrate(restored, tx, PARAMS), jax.tree.map(jnp.asarray, state))


def test_a_leaf_can_be_frozen_in_mid_window():
    params, state = stopped(old := ox.accumulate(ADAMW, 5))
    new = ox.freeze(old, HEAD)
    assert_close(
        moves(new, params, ox.migrate(state, new, params))["body"], moves(old, params, state)["body"]
    )


def test_freeze_can_move_inside_a_half_filled_window():
    old, new = ox.freeze(ox.accumulate(ADAMW, 5), HEAD), ox.accumulate(ox.freeze(ADAMW, HEAD), 5)
    params, state = stopped(old)
    assert drift(old, new, params, state, ox.migrate(state, new, params)) < 1e-5


@pytest.mark.slow
def test_a_sum_that_is_not_finite_never_passes_the_guard():
    inside, outside = ox.accumulate(ox.skip_nonfinite(ADAMW), 4), ox.skip_nonfinite(ox.accumulate(ADAMW, 4))
    calls = [optax.tree.scale(np.nan, PARAMS), *BEFORE[:3]]
    params, state = train(inside, PARAMS, calls[:2])
    assert np.isnan(ox.migrate(state, inside, params).grad_sum["head"]["kernel"]).all()
    with pytest.raises(ValueError, match="`grad_sum` for 'body/bias' is not finite"):
        ox.migrate(state, outside, params)
    params, state = train(optax.MultiSteps(ox.skip_nonfinite(ADAMW), 4), PARAMS, calls)
    assert optax.tree.norm(ox.migrate(state, outside, params).inner_state.grad_sum) == 0


@pytest.mark.parametrize("bits", [24, 32])
def test_weights_that_change_dtype_keep_their_precision(bits):
    before, state = stopped(tx := ox.with_master_weights(ADAMW, bits=bits), HALVES)
    exact = ox.get_master_weights(state, before)
    params = optax.tree.cast(exact, jnp.float16)
    for earlier in (exact, before):
        migrated = ox.migrate({"opt_state": state, "params": earlier}, tx, params)
        assert_close(ox.get_master_weights(migrated, params), exact, rtol=2**-18, atol=1e-9)


def test_a_thawed_leaf_joins_the_average_where_it_stands():
    params, state = stopped(old := ox.freeze(ox.with_weight_average(ADAMW, 0.9), HEAD))
    migrated = ox.migrate(state, ox.with_weight_average(SPLIT, 0.9), params)
    assert migrated.count == 7 == ox.diagnostics(state, old)["step"]
    assert_identical(ox.get_weight_average(migrated, params), ox.get_weight_average(state, params))


def test_a_new_average_starts_its_own_count():
    params, state = stopped(ADAMW)
    tx = ox.with_weight_average(ADAMW, 0.99)
    params, state = train(tx, params, AFTER[:1], ox.migrate(state, tx, params))
    assert_close(ox.get_weight_average(state, params), params)


@pytest.mark.parametrize("window", [4, 16])
def test_recent_norms_fit_another_window_but_not_other_leaves(window):
    params, state = stopped(ox.skip_spikes(ADAMW, window=8, factor=100.0))
    tx, kept = ox.skip_spikes(ADAMW, window=window), min(window, 7)
    migrated = ox.migrate(state, tx, params)
    assert migrated.norms_held == kept and not migrated.norms[kept:].any()
    assert_identical(migrated.norms[:kept], state.norms[:kept])
    assert ox.migrate(state, ox.freeze(tx, HEAD), params).norms_held == 0
    assert ox.migrate(state, ox.skip_spikes(ox.accumulate(ADAMW, 2)), params).norms_held == 0


def test_the_skips_of_nested_guards_add_up():
    old = ox.skip_nonfinite(ox.skip_nonfinite(ADAMW))
    params, state = train(old, PARAMS, [optax.tree.scale(np.nan, PARAMS)] * 2)
    assert ox.migrate(state, ox.skip_nonfinite(ADAMW), params).skipped_steps == 2


def test_adams_moments_serve_lamb_and_muon():
    params, state = stopped(ADAMW)
    assert_identical(ox.migrate(state, ox.lamb(RATE), params)[1], state[2])
    momentum, _, adam = ox.migrate(state, ox.muon(RATE), params)[1]
    assert_identical(momentum.mu["body"]["kernel"], state[2].mu["body"]["kernel"])
    assert_identical(adam.nu["head"], state[2].nu["head"])


def test_dense_and_sparse_adan():
    for old, new in ((ox.adan(RATE), ox.sparse_adan(RATE)), (ox.sparse_adan(RATE), ox.adan(RATE))):
        params, state = stopped(old)
        assert drift(old, new, params, state, ox.migrate(state, new, params)) < 1e-5


def test_a_late_table_takes_a_constant_rate_but_no_schedule():
    params, state = stopped(ox.freeze(ADAMW, HEAD))
    ox.migrate(state, ox.partition({False: ADAMW, True: ox.sparse_adan(0.1)}, HEAD), params)
    with pytest.raises(ValueError, match=r"one `count`.*'head/kernel'"):
        ox.migrate(state, ox.partition({False: ADAMW, True: ox.sparse_adan(RATE)}, HEAD), params)


@pytest.mark.slow
def test_noise_goes_on_from_its_key():
    old, new = (ox.chain(optax.add_noise(1.0, 0.5, seed), ADAMW) for seed in (0, 1))
    params, state = stopped(old)
    assert drift(old, new, params, state, ox.migrate(state, new, params)) == 0


def test_lookahead():
    old, new = (ox.chain(optax.lookahead(tx, 3, 0.5)) for tx in (optax.adam(RATE), ox.adamw(RATE)))
    params, state = stopped(old, optax.LookaheadParams.init_synced(PARAMS))
    assert drift(old, new, params, state, ox.migrate(as_dicts(state), new, params)) < 1e-5


def test_shapes_serve_as_parameters():
    params, state = stopped(ADAMW)
    assert_identical(ox.migrate(state, ADAMW, jax.eval_shape(lambda: params)), state)


@pytest.mark.slow
@pytest.mark.parametrize("on_host", [False, True])
def test_the_result_can_be_donated_and_the_source_stays_whole(on_host):
    old = ox.with_dynamic_loss_scale(ox.accumulate(ox.with_master_weights(ADAMW), 2), 1.0)
    new = ox.with_dynamic_loss_scale(ox.accumulate(ox.with_master_weights(SPLIT), 2), 1.0)
    params, state = stopped(old)
    source = jax.tree.map(np.array, state) if on_host else state
    before, step = jax.tree.map(np.array, state), jax.jit(stepper(new), donate_argnums=(0, 1))
    step(*step(params, ox.migrate(source, new, params), AFTER[0]), AFTER[1])
    assert_identical(source, before)
    assert step._cache_size() == 1
