import json
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import yaml

import optax_extras as ox
from support import DATA, assert_close, assert_identical, mixed_precision, random_tree, train
from support.catalogue import CATALOGUE, build

PARAMS, *GRADIENTS = map(random_tree, range(4))
RAMP = {"init_value": 0.1, "end_value": 0.0, "transition_steps": 4}
RICH = {
    "schedules": ox.adamw(
        ox.schedule(
            "join_schedules",
            schedules=[ox.schedule("linear", **RAMP), ox.schedule("constant", value=0.2)],
            boundaries=[1],
        ),
        weight_decay=ox.schedule(
            "piecewise_constant_schedule", init_value=0.1, boundaries_and_scales={1: 0.5}
        ),
        mu_dtype=jnp.bfloat16,
    ),
    "rules": ox.lamb(
        np.float32(0.5),
        max_ratio=float("inf"),
        weight_decay=0.1,
        mask=ox.weights_only,
        trust_ratio_mask=ox.by_path({"dense/k*": True, "*": False}),
        stacked=ox.by_path({"*/kernel": 1}, default=0),
    ),
    "trees": ox.adahessian(
        0.1,
        average_axes={"dense": {"kernel": (1,), "bias": None}},
        shard_axes={"dense": jax.P(None, ("x", "y"))},
    ),
    "wrappers": mixed_precision(ox.ralars(0.1, scale_clip=(0.5, None), shard_axes=("x",))),
}


@pytest.mark.parametrize("name", [*CATALOGUE, *RICH])
def test_round_trip_through_json(name):
    tx = RICH.get(name) or build(name)
    stored = json.loads(json.dumps(ox.get_config(tx), allow_nan=False, sort_keys=True))
    rebuilt = ox.from_config(stored)
    assert ox.get_config(rebuilt) == stored == ox.get_config(tx)
    assert_identical(train(rebuilt, PARAMS, GRADIENTS), train(tx, PARAMS, GRADIENTS))


def test_the_saved_config_still_takes_its_steps():
    saved = json.loads((DATA / "config_v1.json").read_text())
    params, _ = train(ox.from_config(saved["config"]), PARAMS, GRADIENTS)
    assert_close(params["dense"]["kernel"], np.array(saved["kernel"]))


@pytest.mark.parametrize(
    ("tx", "argument"),
    [
        (ox.adan(optax.constant_schedule(0.1)), "learning_rate"),
        (ox.skip_nonfinite(ox.adan(0.1, weight_decay=lambda step: 0.1)), "weight_decay"),
        (ox.lamb(0.1, trust_ratio_mask=lambda params: True), "trust_ratio_mask"),
        (ox.skip_nonfinite(optax.adam(0.1)), "tx"),
        (optax.chain(ox.adan(0.1)), "tx"),
        (ox.adan(0.1)._replace(init=lambda params: ()), "tx"),
    ],
)
def test_what_cannot_be_stored_is_named(tx, argument):
    with pytest.raises(TypeError, match=f"`{argument}`"):
        ox.get_config(tx)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "{name: ADAN, lr: 1e-3, betas: [0.9, '0.8', 0.7], no_prox: true, max_grad_norm: 0}",
            ox.adan(0.001, 0.9, 0.8, 0.7, proximal=False),
        ),
        (
            "{Name: ' AdamW', LR: 1, beta_1: 0.5, beta2: .6, epsilon: 1E-6, clip: 'True'}",
            ox.adamw(1, 0.5, 0.6, 1e-6, max_grad_norm=5.0),
        ),
        (
            "{name: adamw, lr: 1, clip: false, weight-decay: 1e-2, mask: weights_only}",
            ox.adamw(1, weight_decay=0.01, mask=ox.weights_only),
        ),
        (
            "{name: RaLars, lr: 1, scale_clip: [1e-1, 3], max_grad_norm: '0.0'}",
            ox.ralars(1, scale_clip=(0.1, 3)),
        ),
        (
            "{name: lamb, lr: 1, max_ratio: None, mask: {by_path: {'*/bias': no}}}",
            ox.lamb(1, max_ratio=None, mask=ox.by_path({"*/bias": False})),
        ),
        (
            "{name: adahessian, lr: 1, average_axes: ['0', 1], block_size: '2'}",
            ox.adahessian(1, average_axes=(0, 1), block_size=2),
        ),
        (
            "{name: accumulate, steps: 1e1, tx: {name: adan,"
            " lr: {name: Linear, init_value: 1e-1, end_value: 0, transition_steps: '4'}}}",
            ox.accumulate(ox.adan(ox.schedule("linear", **RAMP)), 10),
        ),
    ],
)
def test_configs_as_people_write_them(text, expected):
    assert ox.get_config(ox.from_config(types.MappingProxyType(yaml.safe_load(text)))) == ox.get_config(
        expected
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{name: adamm, lr: 1}", "Did you mean 'adamw'"),
        ("{name: os.system, lr: 1}", "unknown name"),
        ("{name: adan, lr: 1, esp: 1}", "Did you mean 'eps'"),
        ("{name: adan, lr: 1, weight_decy: 1}", "Did you mean 'weight_decay'"),
        ("{name: adamw, lr: 1, beta3: 0.9}", "unknown key for adamw 'beta3'"),
        ("{name: adan, lr: 1, learning_rate: 1}", "'lr' and 'learning_rate'"),
        ("{name: adan, lr: 1, LR: 1}", "twice"),
        ("{name: adamw, lr: 1, betas: [0.9, 0.9], beta_2: 0.9}", "'betas' and 'beta_2'"),
        ("{name: adamw, lr: 1, clip: true, max_grad_norm: 1}", "'clip' and 'max_grad_norm'"),
        ("{name: adamw, lr: 1, clip: 1.5}", "`clip`"),
        ("{name: adamw, lr: 1, max_grad_norm: false}", "`max_grad_norm`"),
        ("{name: adan, lr: 1, betas: [0.9, 0.9]}", "3 numbers"),
        ("{name: adan, lr: '1,5'}", "`learning_rate`"),
        ("{name: adan, lr: 2*3}", "`learning_rate`"),
        ("{name: adan}", "learning_rate"),
        ("{lr: 1}", "'name'"),
        ("[adan]", "mapping"),
        ("{name: adan, lr: 1, version: 3}", "`version` 3"),
        ("{name: adan, lr: {schedule: inject_hyperparams}}", "unknown schedule"),
        ("{name: adan, lr: {schedule: constant, valeu: 1}}", "Did you mean 'value'"),
        ("{name: adan, lr: {schedule: constant, value: fast}}", "`value`"),
        ("{name: adan, lr: {schedule: constant, value: -0.1}}", "`value`"),
        ("{name: adan, lr: {schedule: constant, value: null}}", "`value`"),
        ("{name: adan, lr: {schedule: constant, value: true}}", "`value`"),
        ("{name: adan, lr: {schedule: constant, value: [1, 2]}}", "`value`"),
        ("{name: adan, lr: {schedule: join_schedules, schedules: [], boundaries: [5]}}", "`boundaries`"),
        ("{name: adan, lr: {schedule: piecewise_constant, boundaries_and_scales: [[1, 2]]}}", "a mapping"),
        ("{name: adan, lr: {schedule: piecewise_constant, boundaries_and_scales: {10k: 2}}}", "'10k'"),
        ("{name: adamw, lr: 1, trust_clip: true}", r"'trust_clip'\. (?!Did you mean 'clip')"),
        ("&loop {name: skip_nonfinite, tx: *loop}", "at most 32 levels"),
    ],
)
def test_bad_configs(text, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ox.from_config(yaml.safe_load(text))


def test_words_in_any_case_and_no_decay_as_null():
    config = {"convention": "MindSpore", "average_axes": "Torch", "weight_decay": None}
    tx = ox.from_config({"name": "adahessian", "lr": 1, "mask": {"BY_PATH": {"a": 0}, "Default": 1}} | config)
    expected = ox.adahessian(1, convention="mindspore", average_axes="torch", mask=ox.by_path({"a": 0}, 1))
    assert ox.get_config(tx) == ox.get_config(expected)


def test_a_schedule_keeps_arrays_as_plain_data():
    parts = [ox.schedule(name="constant", value=value) for value in (jnp.sqrt(4.0), np.float32(3))]
    rate = ox.schedule("join_schedules", schedules=parts, boundaries=np.array([5]))
    assert [rate(step) for step in (4, 5)] == [2, 3]
    assert json.loads(json.dumps(ox.get_config(ox.adan(rate))))["learning_rate"]["boundaries"] == [5]


def test_a_config_describes_the_optimizer_as_it_was_built():
    bounds = [0.0, 5.0]
    tx = ox.ralars(0.1, scale_clip=bounds)
    bounds[1] = 99.0
    assert ox.get_config(tx)["scale_clip"] == [0, 5]
