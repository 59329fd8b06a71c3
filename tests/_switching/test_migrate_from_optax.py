import types

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen as nn
from flax import nnx
from flax.training.train_state import TrainState

import optax_extras as ox
from support import assert_close, assert_identical, distance, random_tree, seven_bytes, train
from support.switching import AFTER, BEFORE, PARAMS, RATE, as_dicts, drift, from_orbax, moves, stopped

pytestmark = pytest.mark.by_version

# With b2=0.999, optax's own bias correction is 1e-5 off in its first steps, which a window prolongs.
ADAMW = tuple(library.adamw(RATE, b2=0.99, weight_decay=0.1) for library in (optax, ox))
LABELS = {"body": "body", "head": "head"}
# optax's RAdam loses digits to cancellation unless its average is short.
RADAM = ox.chain(ox.scale_by_rectified_adam(b2=0.8, threshold=5.0), ox.scale_by_proximal_step(RATE))
PAIRS = {
    "adam": (optax.adam(RATE), ox.adamw(RATE)),
    "adamw": ADAMW,
    "constant rate": (optax.adam(0.1), ox.adamw(0.1)),
    "lamb": (optax.lamb(RATE, weight_decay=0.1), ox.lamb(RATE, weight_decay=0.1, max_ratio=None)),
    "radam": (optax.radam(RATE, b2=0.8), RADAM),
    "masked, scheduled decay": (
        optax.adamw(0.1, weight_decay=RATE, mask=ox.weights_only.resolve),
        ox.adamw(0.1, weight_decay=RATE, mask=ox.weights_only),
    ),
    "chain": (
        optax.chain(optax.zero_nans(), optax.clip_by_global_norm(1.0), optax.adam(RATE)),
        ox.skip_nonfinite(ox.adamw(RATE, max_grad_norm=1.0)),
    ),
    "named chain": (optax.named_chain(("count", optax.clip(9.0)), ("mu", ADAMW[0])), ADAMW[1]),
    "partition": (
        optax.partition({"body": optax.adam(RATE), "head": optax.adam(0.01)}, LABELS),
        ox.adamw(ox.by_path({"head/*": 0.01}, default=RATE)),
    ),
    "frozen part": (
        optax.partition({"body": optax.set_to_zero(), "head": ADAMW[0]}, LABELS),
        ox.freeze(ADAMW[1], ox.by_path({"body/*": True})),
    ),
    "part that stays optax's": (
        optax.partition({"body": ADAMW[0], "head": optax.sgd(RATE, 0.9)}, LABELS),
        ox.partition({"body": ADAMW[1], "head": optax.sgd(RATE, 0.9)}, LABELS),
    ),
    "parts with other windows": (
        optax.partition({"body": optax.MultiSteps(optax.sgd(RATE), 2), "head": ADAMW[0]}, LABELS),
        ox.partition({"body": ox.accumulate(optax.sgd(RATE), 2), "head": ADAMW[1]}, LABELS),
    ),
    "MultiSteps": (optax.MultiSteps(ADAMW[0], 5), ox.accumulate(ADAMW[1], 5)),
    "scheduled MultiSteps": (
        optax.MultiSteps(optax.adam(0.1), lambda step: step + 2),
        ox.accumulate(ox.adamw(0.1), lambda step: step + 2),
    ),
    "schedule of calls": (
        optax.chain(optax.MultiSteps(ADAMW[0], 3).gradient_transformation(), optax.scale_by_schedule(RATE)),
        ox.chain(ox.accumulate(ADAMW[1], 3), optax.scale_by_schedule(RATE)),
    ),
    "inject_hyperparams": (
        optax.inject_hyperparams(optax.adamw)(RATE, b2=0.5),
        ox.adamw(RATE, b2=0.5, weight_decay=1e-4),
    ),
    "into inject_hyperparams": (optax.adam(RATE, b2=0.5), optax.inject_hyperparams(ox.adamw)(RATE, b2=0.5)),
    "apply_if_finite": (optax.apply_if_finite(ADAMW[0], 3), ox.skip_nonfinite(ADAMW[1])),
}


@pytest.mark.parametrize("name", PAIRS)
def test_a_moved_run_goes_on_as_it_would_have(name):
    old, new = PAIRS[name]
    params, state = stopped(old)
    migrated = ox.migrate(state, new, params)
    assert drift(old, new, params, state, migrated) < 1e-5
    assert_identical(ox.migrate(as_dicts(state), new, params), migrated)


@pytest.mark.parametrize("name", PAIRS)
def test_a_checkpoint_restored_without_a_target_gives_the_same(name, tmp_path):
    old, new = PAIRS[name]
    params, state = stopped(old)
    restored = from_orbax({"params": params, "opt_state": state}, tmp_path)
    assert_identical(ox.migrate(restored, new, restored["params"]), ox.migrate(state, new, params))


@pytest.mark.parametrize("name", ["adamw", "partition", "MultiSteps", "apply_if_finite"])
def test_the_way_back_is_open(name):
    new, old = PAIRS[name]
    params, state = stopped(old)
    assert drift(old, new, params, state, ox.migrate(state, new, params)) < 1e-5


@pytest.mark.parametrize("mapping", [dict, types.MappingProxyType])
@pytest.mark.parametrize("count", [7, 7.0, jnp.float32(7)])
def test_a_mapping_of_moments(mapping, count):
    params, state = stopped(ADAMW[0])
    source = mapping({"count": count, "mu": jax.device_get(state[0].mu), "nu": state[0].nu})
    assert_identical(ox.migrate(source, ADAMW[1], params), ox.migrate(state, ADAMW[1], params))


def test_a_count_alone_keeps_the_schedule_and_starts_the_moments():
    tx = ox.adan(RATE)
    state = ox.migrate({"count": 7}, tx, PARAMS)
    assert_close(moves(tx, PARAMS, state), moves(ox.adan(lambda t: RATE(t + 7)), PARAMS, None))


def test_skips_come_along_and_do_not_count_as_steps():
    bad = jax.tree.map(lambda g: g * jnp.nan, PARAMS)
    old, new = PAIRS["apply_if_finite"]
    params, state = train(old, PARAMS, [bad, *BEFORE, bad])
    found = ox.diagnostics(ox.migrate(state, new, params), new)
    assert [found[key] for key in ("step", "skipped_steps", "consecutive_skips")] == [7, 2, 1]


def test_injected_values_are_those_of_tx_and_a_change_warns():
    params, state = stopped(optax.inject_hyperparams(optax.adam)(0.1))
    with pytest.warns(UserWarning, match=r"changes `learning_rate` from 0.1 to 0.5\."):
        migrated = ox.migrate(state, optax.inject_hyperparams(ox.adamw)(0.5), params)
    assert migrated.hyperparams["learning_rate"] == 0.5 and migrated.count == 7


@pytest.mark.parametrize(
    "params",
    [
        jnp.ones(3),
        1.0,
        [jnp.ones(3), (jnp.ones(2), None)],
        {"count": jnp.ones(()), "mu": jnp.ones(2), "nu": jnp.ones(2)},
        {"codes": jnp.ones(2), "scales": jnp.ones(2)},
        {"value": {"value": jnp.ones(2)}, "opt_state": jnp.ones(2), "a/b": jnp.ones(1)},
        {"complex": jnp.ones(2) * 1j, "empty": jnp.ones((0, 2))},
        {"boxed": nn.Partitioned(jnp.ones(2), ("x",))},
    ],
)
def test_any_tree_of_parameters(params):
    old, new = (optax.chain(tx, optax.trace(0.5)) for tx in ADAMW)
    gradients = [jax.tree.map(lambda w, k=k: w * k, params) for k in (1.0, -3.0, 2.0)]
    params, state = train(old, params, gradients)
    migrated = ox.migrate(as_dicts(state), new, params)
    assert_close(moves(new, params, migrated, gradients), moves(old, params, state, gradients))


@pytest.mark.slow
def test_a_train_state_gives_its_float32_weights_to_the_masters():
    old = TrainState.create(apply_fn=None, params=PARAMS, tx=ADAMW[0])
    for grads in BEFORE:
        old = old.apply_gradients(grads=grads)
    tx, params = seven_bytes(ADAMW[1]), optax.tree.cast(old.params, jnp.bfloat16)
    new = old.replace(tx=tx, params=params, opt_state=ox.migrate(old, tx, params))
    start = old.params
    assert_close(ox.get_master_weights(new.opt_state, params), start, rtol=2**-15)
    for grads in AFTER:
        old, new = old.apply_gradients(grads=grads), new.apply_gradients(grads=grads)
    ends = ox.get_master_weights(new.opt_state, new.params), old.params
    assert distance(*(optax.tree.sub(end, start) for end in ends)) < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("way", ["optimizer", "opt_state", "checkpoint"])
def test_an_nnx_optimizer(way, tmp_path):
    @nnx.jit
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: jnp.sum(model(x) ** 2))(model))

    def attention():
        layer = nnx.MultiHeadAttention(2, 4, decode=False, use_bias=False, rngs=nnx.Rngs(0))
        return layer, nnx.Optimizer(layer, optax.MultiSteps(ADAMW[0], 2), wrt=nnx.Param)

    (stays, unmoved), (model, optimizer) = attention(), attention()
    tx = ox.skip_nonfinite(ox.accumulate(ADAMW[1], 2))
    for seed in range(13):
        if seed == 7 and way == "checkpoint":
            state = ox.migrate(from_orbax(nnx.state(optimizer), tmp_path), tx, nnx.state(model, nnx.Param))
            optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
            nnx.update(optimizer.opt_state, nnx.state(state))
        elif seed == 7:
            source = optimizer if way == "optimizer" else optimizer.opt_state
            optimizer.tx, optimizer.opt_state = tx, ox.migrate(source, tx, model)
        step(stays, unmoved, random_tree(seed, (3, 4)))
        step(model, optimizer, random_tree(seed, (3, 4)))
    assert ox.diagnostics(optimizer, tx)["step"] == 6
    assert_close(nnx.state(model), nnx.state(stays), atol=1e-5)


# Without Nesterov momentum, optax's bias correction changes no matrix's step, and its Adam is ours.
OPTAX_MUON = optax.contrib.muon(RATE, nesterov=False, adam_b2=0.95)


def our_muon(**options):
    return ox.muon(RATE, nesterov=False, scale="spectral", **options)


@pytest.mark.parametrize("form", [lambda state: state, as_dicts], ids=["typed", "checkpoint"])
def test_a_run_of_optaxs_muon_goes_on(form):
    (params, state), tx = stopped(OPTAX_MUON), our_muon(input_axes=(0,))
    migrated = ox.migrate(form(state), tx, params)
    assert drift(OPTAX_MUON, tx, params, state, migrated) < 1e-4
    assert_identical(ox.migrate(form(state), OPTAX_MUON, params), state)
    assert_identical(ox.migrate(migrated, OPTAX_MUON, params), state)


def test_a_leaf_that_optaxs_muon_read_otherwise_is_named():
    params = PARAMS | {"conv": jnp.ones((3, 3, 2, 4))}
    with pytest.raises(ValueError, match=r"gives 'head/kernel' to AdamW.*orthogonalises 'conv'"):
        ox.migrate(OPTAX_MUON.init(params), our_muon(), params)
