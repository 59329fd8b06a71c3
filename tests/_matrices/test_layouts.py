"""What `layout=` supplies to each optimizer, and how a layout is printed and stored."""

import inspect
import json
import pickle

import hydra
import jax
import jax.numpy as jnp
import ml_collections
import optax
import pytest
import yaml
from flax import serialization
from optax.contrib import MuonDimensionNumbers as Numbers

import optax_extras as ox
from support import (
    DATA,
    assert_close,
    assert_identical,
    cpu_mesh,
    first_update,
    random_tree,
    seven_bytes,
    train,
)
from support.catalogue import CATALOGUE, takes
from support.layouts import shaped

SHAPES = {
    "bias": (3, 8, 4),
    "gain": (4, 3),
    "head": (2, 4, 4),
    "rows": (9, 4),
    "scale": (5, 4),
    "unused": (2,),
}
PARAMS, GRADS = (random_tree(seed, SHAPES) for seed in range(2))


def forward(params, tokens):
    """Every name misleads. `bias` is a fused kernel with its outputs first, and `head` a convolution."""

    def layer(x, weights):
        a, b = jnp.split((x * weights[1]) @ weights[0].T, 2, -1)
        return a * b, None

    x = jax.lax.scan(layer, params["rows"][tokens], (params["bias"], params["gain"].T))[0]
    x = jax.lax.conv_general_dilated(x, params["head"], (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC"))
    return x @ params["scale"].T


TOKENS = jnp.zeros((1, 6), int)
LAYOUT = ox.trace_layout(forward, PARAMS, TOKENS)
WEIGHTS = {name: name not in ("gain", "unused") for name in SHAPES}
BY_HAND = {
    "stacked": ox.by_path({"bias": 1, "gain": (1,)}, default=0),
    "input_axes": ox.by_path({"bias": (1,), "head": (0, 1)}, default=None),
    "average_axes": ox.by_path({"head": (0,)}, default=(1,)),
    "splits": ox.by_path({"bias": 2}),
}
TAKING = [name for name in CATALOGUE if "-" not in name and any(takes(name, a) for a in ("stacked", "mask"))]


def step(tx, params=PARAMS, grads=GRADS):
    return jax.jit(lambda: tx.update(grads, tx.init(params), params, hessian_diag=params))()


def built(name, **options):
    entry = CATALOGUE[name]
    return entry.factory(**entry.arguments | {key: v for key, v in options.items() if takes(name, key)})


@pytest.mark.parametrize("name", TAKING)
def test_a_layout_is_the_options_that_one_would_write(name):
    assert (
        inspect.signature(CATALOGUE[name].factory).parameters["layout"].kind == inspect.Parameter.KEYWORD_ONLY
    )
    traced = built(name, layout=LAYOUT, mask=ox.weights_only, trust_ratio_mask=ox.weights_only)
    by_hand = built(name, layout="names", mask=WEIGHTS, trust_ratio_mask=WEIGHTS, **BY_HAND)
    assert_identical(step(traced), step(by_hand))


def matrices(params=PARAMS, **options):
    rows = ox.describe(ox.muon(0.1, **{"layout": LAYOUT} | options), params)._rows
    return {row.name: row.matrices for row in rows if row.matrices}


@pytest.mark.cheap
@pytest.mark.parametrize(
    ("options", "changed"),
    [
        ({"input_axes": "flax", "stacked": None, "splits": None}, {}),
        ({"input_axes": ox.by_path({"head": None, "scale": (1,)})}, {"head": "", "scale": "1 × (4→5)"}),
        ({"input_axes": ox.by_path({"bias": (1,)})}, {}),
        ({"input_axes": ox.by_path({"bias": (0,)})}, {"bias": "3 × (8→4)"}),
        ({"stacked": ox.by_path({"head": 1})}, {"head": "2 × (4→4)"}),
        ({"stacked": ox.by_path({"bias": 0})}, {"bias": "1 × (4→24)"}),
        ({"splits": ox.by_path({"bias": 1, "head": 2})}, {"bias": "3 × (4→8)", "head": "2 × (8→2)"}),
    ],
)
def test_an_option_wins_leaf_by_leaf(options, changed):
    expected = {"bias": "6 × (4→4)", "head": "1 × (8→4)"} | changed
    assert matrices(**options) == {name: text for name, text in expected.items() if text}


AROUND = {
    "formats": lambda tx: ox.skip_nonfinite(ox.accumulate(seven_bytes(tx), 1)),
    "freeze": lambda tx: ox.freeze(tx, ox.by_path({"head": True, "rows": True})),
    "partition": lambda tx: ox.partition({0: tx, 1: tx}, ox.by_path({"bias": 0, "head": 0}, default=1)),
    "masked": lambda tx: optax.masked(optax.chain(tx), WEIGHTS),
    "pickled": lambda tx: pickle.loads(pickle.dumps(tx)),
}


@pytest.mark.parametrize("around", AROUND.values(), ids=AROUND)
def test_it_serves_the_leaves_that_a_wrapper_leaves(around):
    del (options := dict(BY_HAND))["average_axes"]
    traced, by_hand = ox.muon(0.1, layout=LAYOUT), ox.muon(0.1, **options)
    assert_identical(step(around(traced)), step(around(by_hand)))


@pytest.mark.cheap
def test_weights_only_goes_by_the_layout_in_freeze_and_as_a_function():
    params = PARAMS | {"count": jnp.ones((), int)}
    tx = ox.adamw(0.1, weight_decay=0.5, mask=ox.weights_only.resolve, layout=LAYOUT)
    assert {row.name: row.decay.base == "0.5" for row in ox.describe(tx, PARAMS)._rows} == WEIGHTS
    rows = ox.describe(
        ox.freeze(ox.sparse_adan(0.1, layout=LAYOUT), ox.weights_only, layout=LAYOUT), params
    )._rows
    assert {row.name: row.frozen == "yes" for row in rows} == WEIGHTS | {"count": False}


def test_injected_and_scheduled_hyperparameters_keep_the_layout():
    expected = step(ox.lamb(0.1, b1=0.5, layout=LAYOUT))[0]
    assert_close(step(ox.lamb(0.1, b1=lambda count: 0.5, layout=LAYOUT))[0], expected)
    updates, state = step(optax.inject_hyperparams(ox.lamb)(0.1, b1=0.5, layout=LAYOUT))
    assert_close(updates, expected, 1e-4)
    assert "layout" not in state.hyperparams


@pytest.mark.by_version
@pytest.mark.parametrize("make", [ox.muon, ox.lamb])
def test_inside_shard_map(make):
    specs = dict.fromkeys(SHAPES, jax.P()) | {"bias": jax.P(None, "x"), "rows": jax.P(None, "x")}
    tx = make(0.1, weight_decay=0.1, mask=ox.weights_only, layout=LAYOUT, shard_axes=specs)
    local = jax.shard_map(
        lambda w, g: first_update(tx, w, g), mesh=cpu_mesh(), in_specs=(specs, specs), out_specs=specs
    )
    assert_close(jax.jit(local)(PARAMS, GRADS), step(tx)[0], 1e-4)


@pytest.mark.cheap
@pytest.mark.parametrize("make", [ox.adamw, ox.muon, ox.scale_by_soap])
def test_a_leaf_that_it_lacks_or_of_another_shape_is_an_error(make):
    tx = make(0.1, layout=LAYOUT)
    with pytest.raises(ValueError, match=r"`layout` lacks params/bias.*It has: bias"):
        tx.init({"params": PARAMS})
    with pytest.raises(ValueError, match=r"traced with shape \(9, 4\) for 'rows', not \(8, 4\)"):
        tx.init(PARAMS | {"rows": jnp.ones((8, 4))})


@pytest.mark.cheap
def test_an_unknown_leaf_is_refused_where_it_matters_until_an_option_describes_it():
    params = shaped(SHAPES | {"spare": (4, 4)})
    layout, spare = ox.trace_layout(forward, params, TOKENS), lambda value: ox.by_path({"spare": value})
    for tx in (
        ox.muon(0.1, layout=layout, stacked=spare(0)),
        ox.lamb(0.1, layout=layout),
        ox.adamw(0.1, weight_decay=0.1, mask=ox.weights_only, layout=layout),
    ):
        with pytest.raises(ValueError, match=r"unknown to `layout`:\n- spare: the function does not use it"):
            jax.eval_shape(tx.init, params)
        jax.eval_shape(ox.freeze(tx, spare(True)).init, params)
    options = {"layout": layout, "weight_decay": 0.1}
    for tx in (
        ox.muon(0.1, input_axes=spare(None), mask=ox.weights_only, **options),
        ox.lamb(0.1, stacked=spare(0), **options),
        ox.adamw(0.1, mask=ox.by_path({"spare": False}, default=ox.weights_only), **options),
        ox.adamw(0.1, **options),
    ):
        jax.eval_shape(tx.init, params)


@pytest.mark.cheap
@pytest.mark.parametrize(
    "layout",
    [
        ox.trace_layout(lambda p: jnp.ones(3) @ p["w"], shaped({"w": (3, 4)})),
        {"w": None},
        lambda _: {"w": None},
    ],
)
def test_muon_refuses_a_layout_without_a_matrix(layout):
    with pytest.raises(ValueError, match="`layout` holds no matrix"):
        ox.muon(0.1, layout=layout).init({"w": jnp.ones((3, 4))})
    assert not matrices(shaped({"w": (3, 4)}), layout=layout, input_axes=None)


NUMBERS = dict.fromkeys(SHAPES) | {"bias": Numbers(-1, (1,)), "head": Numbers((0, 1), 2)}


@pytest.mark.parametrize("given", [NUMBERS, lambda params: NUMBERS], ids=["tree", "function"])
def test_dimension_numbers_mean_what_they_do_in_optax(given):
    ours = ox.muon(0.1, scale="spectral", eps=1e-8, layout=given)
    theirs = optax.contrib.muon(0.1, muon_weight_dimension_numbers=NUMBERS)
    found, expected = step(ours)[0], first_update(theirs, PARAMS, GRADS)
    assert_close(*([each[name] for name in ("bias", "head")] for each in (found, expected)), atol=1e-5)
    assert matrices(layout=given) == {"bias": "3 × (4→8)", "head": "1 × (8→4)"}
    by_hand = ox.adahessian(0.1, stacked=BY_HAND["stacked"], average_axes=BY_HAND["average_axes"])
    found, expected = step(ox.adahessian(0.1, layout=given))[0], step(by_hand)[0]
    assert_identical(*([each[name] for name in ("bias", "head")] for each in (found, expected)))
    rows = ox.describe(ox.adamw(0.1, weight_decay=0.5, mask=ox.weights_only, layout=given), PARAMS)._rows
    assert {row.name for row in rows if row.decay.base == "0.5"} == {"bias", "head", "rows"}


@pytest.mark.cheap
@pytest.mark.parametrize("bad", ["flax", 3, {"bias": (0, 1)}, Numbers("in", "out"), ox.weights_only])
def test_what_is_no_layout(bad):
    with pytest.raises(TypeError, match=r"muon: `layout`.* must be what `trace_layout` returns"):
        ox.muon(0.1, layout=bad)


@pytest.mark.cheap
def test_a_layout_is_a_value_that_prints_as_a_table():
    again = ox.trace_layout(forward, shaped(SHAPES), TOKENS)
    assert again == LAYOUT == pickle.loads(pickle.dumps(LAYOUT)) and hash(again) == hash(LAYOUT)
    assert "bias    (3, 8, 4)  matrix     (0,)     (2,)    6 × (4→4)  its result reaches another" in repr(
        LAYOUT
    )
    odd = ox.trace_layout(lambda params: 0, {"<b>\n": jnp.ones(2)})
    assert odd != LAYOUT and "<b>\\n" in repr(odd) and "&lt;b&gt;" in odd._repr_html_()
    with pytest.raises(AttributeError):
        LAYOUT.leaves = {}


CONTAINERS = {
    "json": lambda config: json.loads(json.dumps(config, sort_keys=True)),
    "yaml": lambda config: yaml.safe_load(yaml.safe_dump(config)),
    "ConfigDict": ml_collections.ConfigDict,
}


@pytest.mark.cheap
@pytest.mark.parametrize("container", CONTAINERS.values(), ids=CONTAINERS)
@pytest.mark.parametrize(
    "layout", [LAYOUT, NUMBERS, "names", None], ids=["traced", "numbers", "names", "none"]
)
def test_a_config_holds_it(layout, container):
    config = ox.get_config(ox.muon(0.1, layout=layout))
    rebuilt = ox.from_config(container(config))
    assert config["version"] == 2 and ox.get_config(rebuilt) == config
    assert repr(ox.describe(rebuilt, PARAMS)) == repr(ox.describe(ox.muon(0.1, layout=layout), PARAMS))


@pytest.mark.cheap
def test_it_passes_through_hydra_and_beside_a_config():
    expected = ox.get_config(ox.muon(0.1, layout=LAYOUT))
    block = {"_target_": "optax_extras.muon", "learning_rate": 0.1}
    assert ox.get_config(hydra.utils.instantiate(block, layout=LAYOUT)) == expected
    assert ox.get_config(ox.from_config(block | {"layout": LAYOUT})) == expected


@pytest.mark.cheap
@pytest.mark.parametrize(
    "change",
    [
        {"stacked": [0, 0]},
        {"inputs": [5]},
        {"inputs": []},
        {"kind": "x"},
        {"splits": [0]},
        {"path": "a"},
        {"shpe": 1},
    ],
)
def test_a_damaged_layout_is_refused(change):
    config = ox.get_config(ox.muon(0.1, layout=LAYOUT))
    config["layout"]["leaves"][0] |= change
    with pytest.raises((TypeError, ValueError), match="`layout`"):
        ox.from_config(config)


@pytest.mark.cheap
@pytest.mark.parametrize(
    ("outer", "inner", "expected"),
    [
        ({}, {}, None),
        ({"version": 1}, {}, "names"),
        ({}, {"version": 1}, "names"),
        ({"version": 2}, {"layout": " Names"}, "names"),
    ],
)
def test_version_1_goes_by_names_with_all_that_it_nests(outer, inner, expected):
    parts = {"name": "partition", "labels": "a", "transforms": {"a": {"name": "lamb", "lr": 0.1} | inner}}
    config = ox.get_config(ox.from_config({"name": "chain", "transformations": [parts]} | outer))
    assert config["transformations"][0]["transforms"]["a"]["layout"] == expected


@pytest.mark.parametrize("name", ["muon", "lamb", "soap"])
def test_a_run_that_version_0_2_stored_resumes_although_its_model_is_now_refused(name):
    stored = serialization.msgpack_restore((DATA / "doubtful_run_v1.msgpack").read_bytes())[name]
    params, grads, config = stored["params"], stored["grads"], json.loads(stored["config"])
    with pytest.raises(ValueError, match='layout="names"'):
        ox.from_config(config | {"version": 2}).init(params)
    pickled = pickle.loads(stored["pickle"])
    for tx in (ox.from_config(config), ox.from_config(ox.get_config(pickled.tx)), pickled.tx):
        state = serialization.from_state_dict(tx.init(params), stored["state"])
        assert_identical(state, pickled.opt_state)
        assert_close(train(tx, params, [grads], state)[0], stored["next"])


@pytest.mark.cheap
def test_a_rule_may_keep_its_own_layout():
    class Own(ox.Rule):
        layout: str = "rows"

        def step(self, t, g):
            return g * len(self.layout)

    ox.register("own_layout", Own)
    tx = ox.from_config({"name": "own_layout", "lr": 1.0, "version": 1})
    assert first_update(tx, 0.0, 1.0) == -4
