"""Cautious decay, schedules for decay rates, trees of learning rates, and layers in several groups."""

import functools
import inspect
import json
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import optax_extras as ox
from optax_extras._engine import kinds
from support import assert_close, first_update, random_tree, seven_bytes, train, types
from support.catalogue import CATALOGUE, OPTIMIZERS, accepted, own_rule, wraps

PARAMS, *GRADIENTS = (random_tree(seed) for seed in range(5))
RISING = ox.schedule("linear", init_value=0.5, end_value=0.9, transition_steps=3)


def through_a_config(tx):
    config = json.loads(json.dumps(ox.get_config(tx)))
    again = ox.from_config(config)
    assert ox.get_config(again) == config
    return again


@pytest.mark.parametrize("make", [ox.adamw, ox.muon, own_rule])
def test_cautious_decay(make):
    params, grads = PARAMS, GRADIENTS[0]
    directions = jax.tree.map(lambda update: -np.float64(update), first_update(make(1.0), params, grads))
    expected = jax.tree.map(lambda u, w: -0.1 * (u + 3 * w * (u * w >= 0)), directions, params)
    tx = through_a_config(make(0.1, weight_decay=3.0, cautious_decay=True))
    assert_close(first_update(tx, params, grads), expected)
    assert "Weight decay is cautious." in repr(ox.describe(tx, params))


@pytest.mark.cheap
def test_caution_goes_by_signs_however_small():
    w, u = jnp.array([1e-30, 1e-30, 2.0]), jnp.array([-1e-30, 1e-30, 0.0])
    assert (
        first_update(ox.add_decayed_weights(1.0, cautious=True), w, u).tolist()
        == (u + w * np.array([0, 1, 1], "f")).tolist()
    )
    assert_close(
        first_update(ox.add_decayed_weights(1.0, cautious=True), jnp.array([1j, 1j]), jnp.array([1j, -1j])),
        np.array([2j, -1j]),
    )


def scheduled_arguments(name):
    parameters = inspect.signature(CATALOGUE[name].factory).parameters
    return [
        key
        for key, each in parameters.items()
        if each.annotation in (kinds.DecayRate, kinds.OptionalDecayRate, kinds.Real)
    ]


@pytest.mark.parametrize(
    "name",  # An average needs its schedule's past too, which injection hides.
    [
        name
        for name in CATALOGUE
        if scheduled_arguments(name) and "-" not in name and name != "with_weight_average"
    ],
)
def test_a_schedule_steps_as_injection_does_with_a_numbers_state(name):
    make = functools.partial(CATALOGUE[name].factory, **CATALOGUE[name].arguments)
    schedules = dict.fromkeys(scheduled_arguments(name), RISING)
    injected = optax.inject_hyperparams(lambda value: make(**dict.fromkeys(schedules, value)))(RISING)
    found, expected = (train(tx, PARAMS, GRADIENTS) for tx in (through_a_config(make(**schedules)), injected))
    assert_close(found, (expected[0], expected[1].inner_state))
    assert types(found[1]) == types(make(**dict.fromkeys(schedules, 0.5)).init(PARAMS))


def test_a_schedule_follows_the_steps_and_not_the_estimates_or_a_new_moments_count():
    tx, seen = ox.sophia(0.1, b2=RISING), []
    state = ox.migrate({"count": 1}, tx, PARAMS)
    for _ in range(2):
        seen.append(ox.diagnostics(state, tx)["b2"])
        _, state = jax.jit(tx.update)(PARAMS, state, PARAMS, hessian_diag=None)
    assert_close(seen, [RISING(1), RISING(2)])


@pytest.mark.by_version
@pytest.mark.parametrize("make", [ox.muon, own_rule])
def test_a_scheduled_optimizer_is_described_pickled_and_skipped(make):
    tx = pickle.loads(pickle.dumps(ox.skip_nonfinite(seven_bytes(make(0.1, RISING)))))
    assert f"b1 of {make.__name__} follows s1.\ns1 is linear_schedule(" in repr(ox.describe(tx, PARAMS))
    broken = optax.tree.scale(np.nan, PARAMS)
    assert_close(train(tx, PARAMS, [broken, *GRADIENTS])[0], train(make(0.1, RISING), PARAMS, GRADIENTS)[0])


def test_an_average_whose_decay_reaches_one_stays_finite():
    tx = ox.with_weight_average(optax.sgd(1.0), optax.linear_schedule(0.5, 1.0, 1))
    params, state = train(tx, 0.0, [-1.0] * 3)
    assert ox.get_weight_average(state, params) == pytest.approx(2.0)


@pytest.mark.cheap
def test_schedules_of_one_name_are_all_reported():
    class Named(ox.Rule):
        decay: float
        loss_scale: float

        def __post_init__(self):
            assert not isinstance(self.decay, float) or self.decay > 1

        def step(self, t, g):
            return g

    tx = ox.register("named", Named)(0.1, lambda _: 2.0, lambda _: 3.0)
    tx = ox.with_dynamic_loss_scale(ox.with_weight_average(tx, RISING), 4.0)
    expected = {"decay": 0.5, "named/decay": 2, "named/loss_scale": 3, "loss_scale": 4}
    assert_close({name: ox.diagnostics(tx.init(0.0), tx)[name] for name in expected}, expected)


@pytest.mark.cheap
def test_a_schedule_must_start_in_range():
    with pytest.raises(ValueError, match=r"adamw: `b2` must be in \[0, 1\)"):
        ox.adamw(0.1, b2=optax.constant_schedule(1.0)).init(PARAMS)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_trees_of_rates_equal_rules(name):
    make, schedule = CATALOGUE[name].factory, ox.schedule("constant", value=0.2)
    by_tree = make(
        {"dense": {"kernel": 0.1, "bias": schedule}}, weight_decay={"dense": 0.5}, **accepted(name, max_dim=4)
    )
    by_rule = make(
        ox.by_path({"*/kernel": 0.1}, default=schedule), weight_decay=0.5, **accepted(name, max_dim=4)
    )
    found, expected = (train(tx, PARAMS, GRADIENTS[:2]) for tx in (through_a_config(by_tree), by_rule))
    assert_close(found, expected)
    assert ox.diagnostics(found[1], by_tree)["learning_rate/dense/bias"] == pytest.approx(0.2)


def test_rates_from_shapes_with_nnx_in_a_partition_and_under_vmap():
    params = nnx.state(nnx.Linear(4, 2, rngs=nnx.Rngs(0)), nnx.Param)

    def step(base):
        tx = ox.scale_by_learning_rate(jax.tree.map(lambda w: base / len(w), params))
        return first_update(
            ox.partition({True: tx, False: tx}, ox.weights_only), params, optax.tree.ones_like(params)
        )

    bias, kernel = jax.tree.leaves(jax.vmap(step)(jnp.array([1.0, 2.0])))
    assert_close([bias[:, 0], kernel[:, 0, 0]], [np.array([-0.5, -1]), np.array([-0.25, -0.5])])


@pytest.mark.cheap
@pytest.mark.parametrize(
    ("rate", "message"),
    [
        (lambda params: jax.tree.map(lambda w: 1 / w.shape[0], params), "Pass the pytree"),
        (lambda params: jax.tree.map(lambda w: 0.1 if w.ndim == 2 else 0.2, params), "Pass the pytree"),
        ({"dense": {"kernel": 0.1}}, "no value for the leaf 'dense/bias'"),
        ({"dense": 0.1, "head": 0.1}, "'head', which is not among the parameters"),
        ({"dense": {"kernel": 0.1, "bias": None}}, "no pattern.*dense/bias"),
        ({"dense": np.ones(3)}, "`learning_rate` at 'dense' must be a number"),
        ({"dense": ox.by_path({"*": 0.1})}, "at 'dense' must be a number >= 0 or a schedule,"),
        ({"dense": -1}, r"must be in \[0"),
    ],
)
def test_bad_rates_are_named(rate, message):
    for call in (lambda tx: tx.init(PARAMS), lambda tx: ox.describe(tx, PARAMS)):
        with pytest.raises((TypeError, ValueError), match=message):
            call(ox.adamw(rate))


@pytest.mark.cheap
def test_an_equinox_model_of_rates_goes_in_a_list():
    model = eqx.nn.Linear(2, 2, key=jax.random.key(0))
    rates = jax.tree.map(lambda w: float(w.ndim), model)
    with pytest.raises(TypeError, match="in a list"):
        ox.adamw(rates).init(model)
    assert first_update(ox.scale_by_learning_rate([rates]), [model], [model])[0].bias[0] == -model.bias[0]


@pytest.mark.cheap
def test_a_config_needs_the_word_tree():
    tx = ox.from_config(
        {"name": "adamw", "lr": {"tree": {"name": "1e-3", "schedule": {"name": "constant", "value": 2}}}}
    )
    assert_close(first_update(tx, *[{"name": 1.0, "schedule": 1.0}] * 2), {"name": -1e-3, "schedule": -2})
    with pytest.raises(TypeError, match='"tree"'):
        ox.from_config({"name": "adamw", "lr": [1, 2]})


def test_optaxs_optimizers_get_rates_by_path():
    tx = ox.chain(
        optax.scale_by_adam(), ox.scale_by_learning_rate(ox.by_path({"*/bias": RISING}, default=0.1))
    )
    apart = optax.partition({False: optax.adam(RISING), True: optax.adam(0.1)}, ox.weights_only.resolve)
    assert_close(train(tx, PARAMS, GRADIENTS)[0], train(apart, PARAMS, GRADIENTS)[0])


STAGES = {"stages": [{"blocks": [{"w": 0.0}] * count} for count in (2, 3, 1)], "stem": 0.0, "top": 0.0}
T5 = dict.fromkeys(
    ["decoder.block.0.w", "decoder.block.1.w", "encoder.block.10.w", "encoder.block.9.w", "neck.w"], 0.0
)


@pytest.mark.cheap
@pytest.mark.parametrize(
    ("params", "options", "powers"),
    [
        (STAGES, {"layers": "stages/{}/blocks/{}/*", "before": "stem"}, [6, 5, 4, 3, 2, 1, 7, 0]),
        (T5, {"layers": ["encoder.block.{}.*", "neck.*", "decoder.block.{}.*"]}, [2, 1, 4, 5, 3]),
        ({"attn_0": 0.0, "attn_1": 0.0, "mlp_0": 0.0}, {"layers": "*_{}"}, [2, 1, 2]),
        ({"a": np.ones(2), "b": np.ones(3)}, {"layers": ["b", "a"], "stacked": True}, [2, 1, 5, 4, 3]),
    ],
)
def test_layers_are_numbered_in_a_row(params, options, powers):
    tx = through_a_config(ox.scale_by_learning_rate(ox.layerwise_decay(1, 0.5, **options)))
    updates = first_update(tx, params, optax.tree.ones_like(params))
    assert_close(np.hstack(jax.tree.leaves(updates)), -(0.5 ** np.array(powers)))


@pytest.mark.cheap
@pytest.mark.parametrize(
    ("params", "layers"),
    [
        (STAGES, "stages/*/blocks/{}/*"),
        (T5 | {"encoder.block.0.w": 0.0}, "*.block.{}.*"),
        (T5 | {"encoder.block.0.w": 0.0}, ["neck.*", "*.block.{}.*"]),
        ({"image": STAGES, "text": STAGES}, "*/stages/{}/blocks/{}/*"),
    ],
)
def test_numbers_that_repeat_are_refused(params, layers):
    rate = ox.layerwise_decay(1, 0.5, layers=layers)
    for use in (through_a_config(ox.adamw(rate)).init, rate.resolve):
        with pytest.raises(ValueError, match="numbers repeat"):
            use(params)


@pytest.mark.cheap
def test_hidden_layers_count_and_a_hidden_stage_is_refused():
    tx = ox.scale_by_learning_rate(ox.layerwise_decay(1, 0.5, layers="stages/{}/blocks/{}/*"))
    ones = optax.tree.ones_like(STAGES)
    assert (
        first_update(ox.freeze(tx, ox.by_path({"stages/1/*": True})), STAGES, ones)["stages"][0]["blocks"][0][
            "w"
        ]
        == -1 / 64
    )
    with pytest.raises(ValueError, match="hidden from this optimizer"):
        optax.masked(tx, {"stages": [True, False, True], "stem": True, "top": True}).init(STAGES)
    with pytest.raises(ValueError, match=r"'x/\{\}' matches no leaf"):
        ox.layerwise_decay(1, 0.5, layers=["stages/{}/*", "x/{}"]).resolve(STAGES)


@pytest.mark.cheap
@pytest.mark.parametrize(("warmup", "decay"), [(2, 4), (0, 10), (10, 0), (5, 5)])
def test_warmup_stable_decay(warmup, decay):
    options = {
        "peak_value": 2.0,
        "warmup_steps": warmup,
        "decay_steps": decay,
        "total_steps": 10,
        "end_value": 0.5,
    }
    schedule = pickle.loads(pickle.dumps(ox.schedule("warmup_stable_decay", **options)))
    for t in range(12):
        falling = min(1, max(0, t - 10 + decay) / decay) if decay else 0
        assert schedule(t) == pytest.approx(2 * t / warmup if t < warmup else 2 - 1.5 * falling)
    through_a_config(ox.adamw(schedule))
    with pytest.raises(ValueError, match="must fit in `total_steps`"):
        ox.schedule("warmup_stable_decay", **options | {"total_steps": 3})
    with pytest.raises(ValueError, match="not shares of the run"):
        ox.schedule("warmup_stable_decay", **options | {"warmup_steps": 0.1})


@pytest.mark.parametrize(
    "name",
    [
        name
        for name in CATALOGUE
        if wraps(name) and name not in ("freeze", "accumulate", "accumulate-scheduled")
    ],
)
def test_a_wrapper_can_be_injected_at_its_defaults(name):
    tx = optax.inject_hyperparams(CATALOGUE[name].factory.func)(optax.sgd(1.0), **accepted(name, decay=0.5))
    assert jax.jit(tx.update)(1.0, tx.init(0.0), 0.0)[0] < 0


RISE, CYCLE = {"init_value": 0, "peak_value": 4}, {"transition_steps": 4, "peak_value": 4, "div_factor": 4}


@pytest.mark.cheap
@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("warmup_constant", RISE | {"warmup_steps": 0}, [4, 4, 4, 4, 4]),
        ("warmup_constant", RISE | {"warmup_steps": 2}, [0, 2, 4, 4, 4]),
        ("warmup_cosine_decay", RISE | {"warmup_steps": 0, "decay_steps": 2}, [4, 2, 0, 0, 0]),
        (
            "warmup_exponential_decay",
            RISE | {"warmup_steps": 0, "transition_steps": 0, "decay_rate": 0.5},
            [4] * 5,
        ),
        ("linear", {"init_value": 0, "end_value": 4, "transition_steps": 0}, [4, 4, 4, 4, 4]),
        ("linear", {"init_value": 4, "end_value": 0, "transition_steps": 0}, [4, 4, 4, 4, 4]),
        (
            "polynomial",
            {"init_value": 1, "end_value": 4, "power": 2, "transition_steps": 0, "transition_begin": 2},
            [1, 1, 4, 4, 4],
        ),
        ("linear_onecycle", CYCLE | {"pct_start": 0, "pct_final": 0.75}, [4, 3, 2, 1, 0]),
        ("linear_onecycle", CYCLE | {"pct_start": 0.5, "pct_final": 0.5}, [1, 2.5, 1, 0.5, 0]),
        ("linear_onecycle", CYCLE | {"pct_start": 0.5, "pct_final": 1}, [1, 2.5, 4, 2.5, 0]),
        ("cosine_onecycle", CYCLE | {"pct_start": 1}, [1, 1.439, 2.5, 3.561, 0]),
    ],
)
def test_a_phase_of_no_steps_is_left_out(name, options, expected):
    schedule = pickle.loads(pickle.dumps(ox.schedule(name, **options)))
    assert jax.jit(jax.vmap(schedule))(jnp.arange(5)).tolist() == pytest.approx(expected, abs=1e-3)
