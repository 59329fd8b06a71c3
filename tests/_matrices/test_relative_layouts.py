"""`Layout.relative_to`, against learning rates and weight decays that are written out for each leaf."""

import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P

import optax_extras as ox
from support import (
    assert_close,
    assert_identical,
    cpu_mesh,
    first_update,
    mixed_precision,
    place,
    random_tree,
    seven_bytes,
    state_specs,
    train,
)
from support.catalogue import CATALOGUE, build, takes

RATE, DECAY = 0.02, 0.5


def shapes(width, depth=2):
    """Keys and values keep their width, as in grouped-query attention."""
    layers = {"qkv": (depth, width, width + 8), "out": (depth, width, width), "gain": (depth, width)}
    return {
        "table": (10, width),
        "stem": (3, width),
        "layers": layers,
        "neck": (width, 4),
        "head": (4 + width, 10),
    }


def forward(params, tokens, features):
    def layer(x, w):
        q, k, v = jnp.split((x * w["gain"]) @ w["qkv"], (x.shape[1], x.shape[1] + 4), axis=1)
        return x + (jnp.tanh(q) * (k * v).sum(1, keepdims=True)) @ w["out"], None

    x = jax.lax.scan(layer, params["table"][tokens] + features @ params["stem"], params["layers"])[0]
    return jnp.concatenate([jnp.tanh(x @ params["neck"]), x], 1) @ params["head"]


def layout_at(width, depth=2):
    return ox.trace_layout(forward, random_tree(0, shapes(width, depth)), jnp.arange(5), jnp.ones((5, 3)))


PLAIN, NARROW = layout_at(32), layout_at(8)
RELATIVE = PLAIN.relative_to(NARROW)
PARAMS, *GRADS = (random_tree(seed, shapes(32)) for seed in range(5))


def factors(qkv, out, stem, neck):
    parts = np.repeat(qkv, (32, 8))
    return {
        "table": 1,
        "stem": stem,
        "layers": {"qkv": parts, "out": out, "gain": 1},
        "neck": neck,
        "head": 12 / 36,
    }


ADAMS = factors((1 / 4, 1 / 4), 1 / 4, 1, 1 / 4)
# s·√(inputs/outputs) is 0.2·√inputs if the outputs are more, and else 0.2·inputs/√outputs.
MUONS = factors((1 / 2, 1 / 4), 1 / 2, 1, 1 / 4)
# Here it is 1, or else √(inputs/outputs).
SPECTRAL = factors((1, 1 / 2), 1, 1, 1 / 2)
CASES = {
    "adamw": (ox.adamw, {}, ADAMS),
    "adan": (ox.adan, {}, ADAMS),
    "adan-plain": (ox.adan, {"proximal": False}, ADAMS),
    "sparse_adan": (ox.sparse_adan, {}, ADAMS),
    "muon": (ox.muon, {}, MUONS),
    "normuon": (ox.muon, {"neuron_b2": 0.9}, MUONS),
    "muon-spectral": (ox.muon, {"scale": "spectral"}, SPECTRAL),
    "muon-without-matrices": (ox.muon, {"input_axes": None}, ADAMS),
    "muon-restated": (ox.muon, {"splits": ox.by_path({"*/qkv": (32, 4, 4)})}, MUONS),
    "muon-whole": (ox.muon, {"splits": 1}, factors((1 / 2, 1 / 2), 1 / 2, 1, 1 / 4)),
}


def relative(name, rate=RATE, **options):
    factory, own, _ = CASES[name]
    return factory(rate, **{"weight_decay": DECAY, "layout": RELATIVE} | own | options)


def expected_update(name, rate=RATE, **options):
    """With `η·f` and `λ/f`, the weight decay's part of an update stays, and the rest is `f` times as long."""
    tx = relative(name, rate, layout=PLAIN, **options)
    whole, decay = (first_update(tx, PARAMS, g) for g in (GRADS[0], optax.tree.zeros_like(PARAMS)))
    return jax.tree.map(lambda u, d, f: d + f * (u - d), whole, decay, CASES[name][2])


@pytest.mark.by_version
@pytest.mark.parametrize("name", CASES)
def test_each_leaf_gets_its_factor(name):
    assert_close(first_update(relative(name), PARAMS, GRADS[0]), expected_update(name))


@pytest.mark.parametrize("name", ["adan", "muon"])
@pytest.mark.parametrize(
    "rate",
    [
        optax.linear_schedule(0.03, 0.0, 5),
        ox.by_path({"*/out": 0.1, "head": optax.constant_schedule(0.3)}, default=RATE),
        ox.layerwise_decay(RATE, 0.5, layers="layers/*", stacked=True),
    ],
    ids=["schedule", "by_path", "layerwise"],
)
def test_it_multiplies_any_form_of_learning_rate(name, rate):
    assert_close(first_update(relative(name, rate), PARAMS, GRADS[0]), expected_update(name, rate))


def test_it_multiplies_muons_second_rates():
    options = {"adam_learning_rate": 0.1, "adam_weight_decay": 0.2, "mask": ox.weights_only}
    assert_close(
        first_update(relative("muon", **options), PARAMS, GRADS[0]), expected_update("muon", **options)
    )


@pytest.mark.parametrize(
    "wrap",
    [
        mixed_precision,
        seven_bytes,
        lambda tx: ox.freeze(tx, ox.by_path({"neck": True}), layout=PLAIN),
        lambda tx: optax.partition(
            {True: tx, False: optax.sgd(0.1)}, ox.by_path({"*o*": True}, default=False).resolve
        ),
    ],
    ids=["mixed", "7 bytes", "freeze", "optax.partition"],
)
def test_a_wrapped_run_is_that_of_rates_by_hand(wrap):
    each = jax.tree.map(lambda f: float(np.max(f)), ADAMS)
    rates, decays = jax.tree.map(lambda f: RATE * f, each), jax.tree.map(lambda f: DECAY / f, each)
    by_hand = ox.adamw(rates, weight_decay=decays, layout=PLAIN)
    assert_close(*(train(wrap(tx), PARAMS, GRADS) for tx in (relative("adamw"), by_hand)))


def test_injected_rates_are_multiplied_too():
    tx = optax.inject_hyperparams(ox.muon)(RATE, weight_decay=DECAY, layout=RELATIVE)
    assert_close(jax.jit(lambda g: first_update(tx, PARAMS, g))(GRADS[0]), expected_update("muon"))


@pytest.mark.by_version
def test_each_device_takes_the_factors_of_its_own_outputs():
    mesh, specs = cpu_mesh(), jax.tree.map(lambda _: P(), PARAMS)
    specs["layers"] |= {"qkv": P(None, None, "x"), "out": P(None, "x")}
    tx = relative("muon", shard_axes=specs)
    in_specs = specs, state_specs(tx, PARAMS, specs), specs
    update = jax.shard_map(lambda *a: tx.update(*a)[0], mesh=mesh, in_specs=in_specs, out_specs=specs)
    given = place((GRADS[0], tx.init(PARAMS), PARAMS), mesh, in_specs)
    assert_close(jax.jit(update)(*given), expected_update("muon"))


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_the_same_width_and_another_scanned_depth_change_nothing(name):
    layouts = PLAIN.relative_to(layout_at(32, depth=1)), PLAIN
    assert_identical(*(train(relative(name, layout=layout), PARAMS, GRADS) for layout in layouts))


@pytest.mark.cheap
@pytest.mark.parametrize(
    "name", [name for name in CATALOGUE if takes(name, "layout") and "-" not in name and name != "freeze"]
)
def test_whatever_would_ignore_the_factors_refuses_them(name):
    tx = CATALOGUE[name].factory(**CATALOGUE[name].arguments, layout=RELATIVE)
    if name in CASES:
        jax.eval_shape(tx.init, PARAMS)
        return
    for call in (lambda: tx.init(PARAMS), lambda: tx.update(PARAMS, build(name).init({}), PARAMS)):
        with pytest.raises(ValueError, match="relative_to"):
            call()


@pytest.mark.parametrize("wrap", [lambda tx: tx, ox.skip_nonfinite, optax.chain])
def test_freeze_refuses_factors_that_no_optimizer_inside_applies(wrap):
    def frozen(layout):
        return ox.freeze(wrap(relative("adamw", layout=layout)), ox.by_path({"neck": True}), layout=RELATIVE)

    expected = expected_update("adamw") | {"neck": np.zeros((32, 4))}
    assert_close(first_update(frozen(RELATIVE), PARAMS, GRADS[0]), expected)
    for layout in (None, PLAIN):
        with pytest.raises(ValueError, match=r"freeze.*relative_to"):
            frozen(layout).init(PARAMS)


@pytest.mark.cheap
def test_configs_and_pickles_keep_the_base():
    tx = relative("muon")
    assert RELATIVE != PLAIN and pickle.loads(pickle.dumps(RELATIVE)) == RELATIVE
    config = json.loads(json.dumps(ox.get_config(tx)))
    for opened in (ox.from_config(config), pickle.loads(pickle.dumps(tx))):
        assert_close(first_update(opened, PARAMS, GRADS[0]), expected_update("muon"))
    head = config["layout"]["leaves"][0]
    lacking = [
        {key: value for key, value in head.items() if key != gone} for gone in ("base_shape", "inputs")
    ]
    for broken in (head | {"base_shape": [0, 10]}, head | {"base_shape": [12]}, *lacking):
        with pytest.raises(ValueError, match="base_shape"):
            ox.from_config(config | {"layout": {"leaves": [broken]}})


@pytest.mark.cheap
def test_the_tables_and_the_diagnostics_show_the_factors():
    def row(table, name):
        return " ".join(next(line for line in repr(table).splitlines() if line.startswith(name)).split())

    assert "1 × (32→4) 1 × (8→4)" in row(RELATIVE, "neck")
    tx = relative("muon", optax.constant_schedule(RATE))
    assert "0.25*s1 2 " in row(ox.describe(tx, PARAMS), "neck")
    assert "0.5*s1 to 0.25*s1 1 to 2 " in row(ox.describe(tx, PARAMS), "layers/qkv")
    layers = ox.layerwise_decay(1.0, 0.5, layers="layers/*", stacked=True)
    assert "0.0625 to 0.25 " in row(ox.describe(relative("muon", layers), PARAMS), "layers/qkv")
    report = ox.diagnostics(tx.init(PARAMS), tx)
    assert_close([report["learning_rate"], report["learning_rate/neck"]], [RATE, RATE / 4])
    assert_close(report["learning_rate/layers/qkv"], np.array([RATE / 2, RATE / 4]))
    tx = relative("muon", layers)
    by_part_and_layer = np.outer([1 / 2, 1 / 4], [1 / 4, 1 / 2]).ravel()
    assert_close(ox.diagnostics(tx.init(PARAMS), tx)["learning_rate/layers/qkv"], by_part_and_layer)
    injected = optax.inject_hyperparams(ox.adamw)(RATE, weight_decay=DECAY, layout=RELATIVE)
    assert "0.25*injected 4*injected " in row(ox.describe(injected, PARAMS), "neck")


def mlp(width, names="ab", transposed=False):
    def apply(p, x):
        return jnp.tanh(x @ p["a"]) @ (p["b"].T if transposed else p["b"])

    sizes = {"a": (4, width), "b": (3, width) if transposed else (width, 3), "c": (width, width)}
    params = random_tree(0, {name: sizes[name] for name in names})
    return ox.trace_layout(apply, params, jnp.ones((2, 4))), params


@pytest.mark.cheap
@pytest.mark.parametrize(
    ("base", "error", "message"),
    [
        (mlp(4)[1], TypeError, "`trace_layout` returns"),
        (mlp(4, "abc")[0], ValueError, "this layout lacks c"),
        (NARROW, ValueError, "`base` lacks a, b"),
        (mlp(4, transposed=True)[0], ValueError, "'b' is read as head"),
        (mlp(4)[0].relative_to(mlp(2)[0]), ValueError, "itself relative"),
    ],
)
def test_a_base_that_is_another_model_is_refused(base, error, message):
    with pytest.raises(error, match=f"relative_to.*{message}"):
        mlp(8)[0].relative_to(base)


@pytest.mark.cheap
def test_an_unknown_leaf_that_grew_is_refused_unless_it_is_frozen():
    layout, params = mlp(8, "abc")
    tx = ox.adamw(1.0, layout=layout.relative_to(mlp(4, "abc")[0]))
    with pytest.raises(ValueError, match=r"relative_to.* c, .*does not use it"):
        tx.init(params)
    update = first_update(ox.freeze(tx, ox.by_path({"c": True})), params, params)
    assert_close(abs(update["b"]), np.full((8, 3), 0.5))


@pytest.mark.cheap
@pytest.mark.parametrize(("splits", "message"), [((1,) * 16, "cannot pair"), (8, "or 2 of the same size")])
def test_splits_that_say_nothing_sure_of_the_base_are_refused(splits, message):
    with pytest.raises(ValueError, match=f"relative_to.*{message}"):
        relative("muon", splits=ox.by_path({"stem": splits})).init(PARAMS)


@pytest.mark.parametrize("option", [{"splits": ox.by_path({"q": 8})}, {"stacked": ox.by_path({"q": (1,)})}])
def test_heads_that_are_orthogonalised_apart_keep_their_width_in_the_base(option):
    def attention(heads):
        params = random_tree(0, {"q": (4 * heads, heads, 4), "o": (heads, 4, 3)})
        apply = lambda p, x: jnp.tensordot(jnp.tanh(jnp.tensordot(x, p["q"], 1)), p["o"], 2)  # noqa: E731
        return ox.trace_layout(apply, params, jnp.ones((2, 4 * heads))), params

    layout, params = attention(8)
    plain, scaled = (
        first_update(ox.muon(1.0, layout=each, **option), params, params)["q"]
        for each in (layout, layout.relative_to(attention(2)[0]))
    )
    assert_close(scaled, plain / 4)


@pytest.mark.cheap
def test_an_axis_that_the_user_stacks_is_no_input_of_an_adamw_leaf():
    def experts(count, width):
        params = random_tree(0, {"down": (count, width, 3)})
        apply = lambda p, x: jnp.tensordot(x, p["down"], 2)  # noqa: E731
        return ox.trace_layout(apply, params, jnp.ones((2, count, width))), params

    layout, params = experts(8, 4)
    tx = ox.muon(1.0, stacked=1, input_axes=None, layout=layout.relative_to(experts(2, 2)[0]))
    assert_close(abs(first_update(tx, params, params)["down"]), np.full((8, 4, 3), 0.5))
