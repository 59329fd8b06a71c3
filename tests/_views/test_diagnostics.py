import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization

import optax_extras as ox
from support import assert_close, cpu_mesh, first_update, seven_bytes, train
from support.catalogue import CATALOGUE, OPTIMIZERS, own_rule
from support.devices import over_x

PARAMS = {"a": {"w": jnp.array([3.0, 4.0])}, "b": jnp.array([[6.0, 8.0], [0.0, 0.0]])}
GRADS = {"a": {"w": jnp.array([0.0, 3.0])}, "b": jnp.array([[0.0, 4.0], [0.0, 0.0]])}


def after_a_step(tx, grads=GRADS):
    return jax.jit(ox.diagnostics)(train(tx, PARAMS, [grads])[1])


def test_every_key_through_any_nesting():
    parts = optax.partition({"x": ox.lamb(0.1), "y": ox.lamb(0.1, stacked=True)}, {"a": "x", "b": "y"})
    tx = optax.chain(
        optax.inject_hyperparams(ox.clip_by_global_norm)(1.0),
        optax.MultiSteps(parts, 1).gradient_transformation(),
    )
    found = after_a_step(
        ox.with_dynamic_loss_scale(ox.with_master_weights(tx), 8.0), optax.tree.scale(8, GRADS)
    )
    expected = {"grad_norm": 5, "loss_scale": 8, "skipped_steps": 0, "consecutive_skips": 0}
    assert_close(found, expected | {"trust_ratio/a/w": 5, "trust_ratio/b": np.array([10, 1])})


def test_parts_that_record_the_same_key_keep_their_labels():
    tx = optax.partition(dict.fromkeys("xy", ox.adamw(0.1, max_grad_norm=1.0)), {"a": "x", "b": "y"})
    assert after_a_step(tx) == {"grad_norm/x": 3, "grad_norm/y": 4}
    assert after_a_step(ox.skip_nonfinite(tx))["grad_norm"] == 5


def test_the_norm_is_unscaled_whichever_stage_takes_it():
    for tx in (
        ox.adamw(0.1, loss_scale=2.0, max_grad_norm=1.0),
        ox.skip_nonfinite(ox.adamw(0.1, loss_scale=2.0)),
        ox.skip_nonfinite(ox.with_dynamic_loss_scale(ox.adamw(0.1), 2.0)),
    ):
        assert after_a_step(tx)["grad_norm"] == 2.5


def test_ralars_reports_its_local_rate():
    assert_close(after_a_step(ox.ralars(0.1))["trust_ratio/a/w"], 5 / 3)


def test_paths_that_read_alike_keep_a_ratio_each():
    params = {"a": {"b": 2.0}, "a/b": 3.0}
    assert_close(sorted(ox.diagnostics(train(ox.lamb(0.1), params, [params])[1]).values()), [2, 3])
    assert_close(first_update(ox.lamb(1.0), params, params), {"a": {"b": -2}, "a/b": -3})


@pytest.mark.cheap
@pytest.mark.parametrize("tx", [ox.skip_nonfinite(optax.sgd(0.1)), ox.lamb(0.1), ox.clip_by_global_norm(1.0)])
def test_a_state_without_its_types_is_refused(tx):
    optimizer = nnx.Optimizer(nnx.Linear(1, 1, rngs=nnx.Rngs(0)), tx, wrt=nnx.Param)
    assert ox.diagnostics(optimizer)
    for plain in (nnx.state(optimizer), serialization.to_state_dict(tx.init(PARAMS))):
        with pytest.raises(TypeError, match="plain dicts"):
            ox.diagnostics(plain)


def test_it_only_reads_what_was_recorded():
    assert after_a_step(optax.adam(0.1)) == {}
    assert not jax.make_jaxpr(ox.diagnostics)(ox.skip_nonfinite(ox.lamb(0.1)).init(PARAMS)).eqns


def test_two_optimizers_are_never_merged():
    first, second = (train(ox.lamb(0.1), {"w": w}, [{"w": 1.0}])[1] for w in (3.0, 4.0))
    assert_close(ox.diagnostics({"g": first, "d": second}), {"trust_ratio/g/w": 3, "trust_ratio/d/w": 4})
    assert_close(ox.diagnostics((first, second)), {"trust_ratio/w": 3, "trust_ratio/1/w": 4})


def test_a_masked_part_does_not_speak_for_the_whole():
    part = ox.skip_nonfinite(ox.adamw(0.1, max_grad_norm=1.0))
    tx = optax.chain(*(optax.masked(part, {"a": first, "b": not first}) for first in (True, False)))
    found = after_a_step(ox.skip_nonfinite(tx))
    assert [found[f"grad_norm{label}"] for label in ("", "/0", "/1")] == [5, 3, 4]
    found = after_a_step(tx, optax.tree.scale(jnp.nan, GRADS))
    assert (found["skipped_steps/0"], found["skipped_steps/1"], "skipped_steps" in found) == (1, 1, False)


def test_the_optimizer_is_no_state():
    with pytest.raises(TypeError, match="the optimizer itself"):
        ox.diagnostics(ox.lamb(0.1))


RAMP = optax.linear_schedule(0.0, 1.0, 4)


@pytest.mark.parametrize("name", [*OPTIMIZERS, "sparse_adan", "lamb-mindspore"])
def test_the_rates_of_the_next_step(name):
    inner = CATALOGUE[name].factory(
        **CATALOGUE[name].arguments | {"learning_rate": RAMP, "weight_decay": 0.1}
    )
    tx = ox.freeze(ox.skip_nonfinite(ox.accumulate(seven_bytes(inner), 2)), {"a": True, "b": False})
    state = train(tx, PARAMS, [GRADS, optax.tree.scale(np.nan, GRADS), *[GRADS] * 4])[1]
    found = jax.jit(ox.diagnostics, static_argnums=1)(state, tx)
    assert_close(found, ox.diagnostics(state) | {"step": 2, "learning_rate": 0.5, "weight_decay": 0.1})


@pytest.mark.parametrize("make", [ox.adamw, ox.muon, ox.sparse_adan, own_rule])
def test_a_rule_gives_a_rate_for_each_leaf(make):
    rate = ox.layerwise_decay(RAMP, 0.5, layers="b", before="a/*", stacked=True)
    tx = ox.with_8bit_state(make(rate, weight_decay=ox.by_path({"b": 0.1})))
    rates = {
        "learning_rate": 1 / 4,
        "learning_rate/a/w": 1 / 32,
        "learning_rate/b": np.array([1 / 16, 1 / 8]),
    }
    expected = {"step": 1, **rates, "weight_decay/a/w": 0, "weight_decay/b": 0.1}
    assert_close(ox.diagnostics(train(tx, PARAMS, [GRADS])[1], tx), expected)


def test_the_rates_of_parts_keep_their_labels():
    tx = ox.partition({"x": ox.adamw(0.1), "y": ox.adan(ox.by_path({"b": 0.2}))}, {"a": "x", "b": "y"})
    expected = {"learning_rate/x": 0.1, "learning_rate/b": 0.2, "weight_decay/x": 0, "weight_decay/y": 0}
    assert_close(ox.diagnostics(tx.init(PARAMS), tx), expected | {"step": 0})


@pytest.mark.parametrize("other", ["a", "z"])
def test_a_part_and_a_leaf_of_one_name_both_keep_their_rates(other):
    parts = {"b": ox.adamw(0.1), other: ox.adan(ox.by_path({"b": 0.2}))}
    tx = ox.partition(parts, {"a": "b", "b": other})
    rates = {key: value for key, value in ox.diagnostics(tx.init(PARAMS), tx).items() if "learning" in key}
    assert_close(rates, {"learning_rate/b": 0.1, f"learning_rate/{other}/b": 0.2})


def test_an_opaque_stage_gives_only_its_step():
    for tx in (optax.chain(ox.adahessian(RAMP)), ox.skip_nonfinite(optax.adam(0.1))):
        state = train(tx, PARAMS, [GRADS] * 2)[1]
        assert ox.diagnostics(state, tx) == ox.diagnostics(state) | {"step": 2}


def test_the_state_of_another_optimizer():
    with pytest.raises(ValueError, match="not a state of `tx`"):
        ox.diagnostics(ox.adan(0.1).init(PARAMS), ox.adamw(0.1))


@pytest.mark.parametrize("mask", [ox.weights_only, {"a": False, "b": True}])
@pytest.mark.parametrize("bare", [False, True])
def test_a_leaf_outside_the_mask_has_no_decay(mask, bare):
    decay = {"weight_decay": ox.by_path({"*": 0.1}), "mask": mask}
    tx = ox.chain(ox.scale_by_adan(), ox.add_decayed_weights(**decay)) if bare else ox.adamw(0.1, **decay)
    found = ox.diagnostics(tx.init(PARAMS), tx)
    assert_close((found["weight_decay/a/w"], found["weight_decay/b"]), (0, 0.1))


@pytest.mark.parametrize(("inner", "steps"), [(optax.adam(0.1), 2), (optax.sgd(0.1), None)])
def test_a_count_of_calls_is_not_the_step(inner, steps):
    tx = ox.with_stochastic_rounding(ox.accumulate(inner, 2))
    assert ox.diagnostics(train(tx, PARAMS, [GRADS] * 4)[1], tx).get("step") == steps


def test_the_rates_of_a_stack_on_devices():
    tx = ox.adamw(ox.layerwise_decay(RAMP, 0.5, layers="*", stacked=True), shard_axes=jax.P("x"))
    state = train(tx, jnp.ones((4, 2)), [jnp.ones((4, 2))])[1]
    alone = ox.diagnostics(state, tx)
    replicated = ox.diagnostics(jax.tree.map(lambda leaf: jnp.stack([leaf] * 3), state), tx)
    assert_close(replicated, jax.tree.map(lambda leaf: jnp.stack([leaf] * 3), alone))
    specs = jax.tree.map(lambda leaf: jax.P("x") if leaf.ndim else jax.P(), state)
    read = jax.shard_map(
        lambda s: ox.diagnostics(s, tx), mesh=cpu_mesh(), in_specs=(specs,), out_specs=jax.P()
    )
    assert_close(jax.jit(read)(state), {"step": 1, "learning_rate": 1 / 4, "weight_decay": 0})


def test_a_mask_that_reads_the_parameters_is_not_guessed_at():
    tx = ox.adamw(0.1, weight_decay=ox.by_path({"*": 0.1}), mask=lambda leaf: leaf.dtype == jnp.bfloat16)
    assert set(ox.diagnostics(tx.init(jnp.ones(2, jnp.bfloat16)), tx)) == {"step", "learning_rate"}


def test_a_schedule_outside_a_window_is_not_the_step():
    injected = optax.inject_hyperparams(lambda rate: ox.accumulate(optax.adam(rate), 2))(RAMP)
    for tx in (injected, optax.chain(ox.accumulate(ox.adamw(0.1), 2), optax.scale_by_schedule(RAMP))):
        assert ox.diagnostics(train(tx, PARAMS, [GRADS] * 4)[1], tx)["step"] == 2


@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(ox.adamw(1e-3, loss_scale=1024)),
        optax.masked(optax.chain(ox.skip_spikes(optax.chain(ox.adamw(1e-3, loss_scale=1024)))), True),
        optax.inject_hyperparams(ox.adamw)(1e-3, loss_scale=1024),
    ],
)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_guard_finds_a_fixed_loss_scale_behind_optaxs_combinators(tx, dtype):
    tx, grads = ox.skip_nonfinite(tx), 1024 * jnp.array([3.0, 4.0], dtype)
    state = jax.jit(tx.update)(grads, tx.init(grads), grads)[1]
    assert state.grad_norm == ox.diagnostics(state)["grad_norm"] == 5


def test_a_guard_finds_shard_axes_behind_optaxs_combinators():
    tx = ox.skip_nonfinite(optax.chain(ox.lamb(0.1, shard_axes=jax.P("x"))))
    norms = over_x(lambda w: tx.update(w, tx.init(w), w)[1].grad_norm[None], jnp.ones(4), check_vma=False)
    assert norms.tolist() == [2] * 4


def test_looking_behind_them_breaks_no_step():
    placed = optax.GradientTransformation(lambda w: jnp.zeros(2, device=w.sharding), lambda u, s, w: (u, s))
    for inner in (optax.chain(placed, ox.adamw(1.0)), optax.inject_hyperparams(ox.adamw)(1.0)):
        tx, w = ox.skip_nonfinite(inner), jnp.array([3.0, 4.0])
        state = tx.init(w)
        with jax.checking_leaks():
            assert jax.jit(tx.update)(w, state, w)[1].grad_norm == 5
