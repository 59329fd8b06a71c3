"""A leaf with stacked axes or splits steps as its parts would as separate leaves."""

import functools
import itertools
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import P

import optax_extras as ox
from support import (
    assert_close,
    cpu_mesh,
    distance,
    first_update,
    pairwise,
    place,
    random_tree,
    state_specs,
    stepper,
    train,
    types,
)


class Centred(ox.Rule):
    moments = ("mu",)

    def step(self, t, g, mu):
        return (mu + g - g.mean(0) if g.ndim else g) / jnp.linalg.norm(g), mu / 2 + g


DECAY = {"weight_decay": 0.1, "mask": ox.weights_only}
METHODS = {
    "muon": functools.partial(ox.muon, 0.1, input_axes=(-1,), scale="spectral", **DECAY),
    "normuon": functools.partial(ox.muon, 0.1, input_axes=(0,), neuron_b2=0.9, **DECAY),
    # With these sides and this `max_dim`, no Gram matrix is singular.
    "soap": functools.partial(ox.soap, 0.1, eps=0.1, refresh_every=2, max_dim=2, **DECAY),
    "lamb": functools.partial(ox.lamb, 0.1, **DECAY),
    "ralars": functools.partial(ox.ralars, 0.1, **DECAY),
    "adahessian": functools.partial(ox.adahessian, 0.1, **DECAY),
    "blocks": functools.partial(ox.adahessian, 0.1, block_size=2, average_axes=(-1,), **DECAY),
    "own": functools.partial(ox.register("centred", Centred), 0.1, **DECAY),
}


def slices(array, axes):
    moved = np.moveaxis(np.asarray(array), axes, range(len(axes)))
    return list(moved.reshape(-1, *moved.shape[len(axes) :]))


def assert_steps_as_apart(whole, apart, cut, shape, seed):
    w, *gradients = np.random.default_rng(seed).standard_normal((5, *shape))
    gradients = [g * np.exp(2 * w) for g in gradients]  # So that the parts differ in size.
    with jax.enable_x64():
        actual, expected = train(whole, w, gradients)[0], train(apart, cut(w), list(map(cut, gradients)))[0]
        assert_close(cut(actual), expected, 1e-8, 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("name", METHODS)
@settings(max_examples=6)
@given(
    data=st.data(), shape=st.lists(st.sampled_from([2, 4]), min_size=2, max_size=4), seed=st.integers(0, 99)
)
def test_any_stacked_axes(name, data, shape, seed):
    axes = data.draw(st.lists(st.integers(0, len(shape) - 1), min_size=1, max_size=2, unique=True))
    stacked = tuple(axis - len(shape) * (seed % 2) for axis in axes)
    cut = functools.partial(slices, axes=sorted(axes))
    assert_steps_as_apart(METHODS[name](stacked=stacked), METHODS[name](), cut, shape, seed)


@pytest.mark.slow
@settings(max_examples=8)
@given(
    splits=st.sampled_from([2, 3, 6, (4, 1, 1), (2048, 512, 512), (1, 2), (1, 1, 3, 1)]),
    order=st.permutations(range(4)),
    inputs=st.sampled_from([1, 3, 16]),
    neuron_b2=st.sampled_from([None, 0.9]),
    scale=st.sampled_from(["adamw", "spectral"]),
)
def test_any_splits(splits, order, inputs, neuron_b2, scale):
    layers, ins, *outs = (order.index(role) for role in range(4))
    shares = np.cumsum([1] * splits if isinstance(splits, int) else splits)

    def cut(array):
        matrices = np.transpose(array, (layers, ins, *sorted(outs))).reshape(2, inputs, 12)
        return [part for matrix in matrices for part in np.split(matrix, 12 * shares[:-1] // shares[-1], 1)]

    make = functools.partial(ox.muon, 0.1, neuron_b2=neuron_b2, scale=scale)
    whole = make(stacked=(layers,), input_axes=(ins - (ins > layers),), splits=splits)
    assert_steps_as_apart(whole, make(), cut, [(2, inputs, 3, 4)[role] for role in order], 0)


@pytest.mark.parametrize("dtype", [None, jnp.float16])
def test_a_quiet_part_gets_its_whole_step(dtype):
    query, key = random_tree(0, [(16, 32), (16, 8)])
    parts, make = [query * 1e-12, key], functools.partial(ox.scale_by_muon, eps=0, ns_dtype=dtype)
    fused = jnp.concatenate(parts, 1)
    expected = jnp.concatenate(first_update(make(), parts, parts), 1)
    assert distance(first_update(make(splits=(4, 1)), fused, fused), expected) < (1e-2 if dtype else 1e-5)


@pytest.mark.parametrize("axis", [1, -2])
def test_layerwise_decay_on_another_axis(axis):
    tx = ox.adamw(ox.layerwise_decay(1.0, 0.5, layers="h", before="in", stacked=(axis,)))
    params = {"in": jnp.ones(2), "h": jnp.ones((2, 3, 4))}
    expected = {"in": np.full(2, -1 / 16), "h": np.broadcast_to([[-1 / 8], [-1 / 4], [-1 / 2]], (2, 3, 4))}
    assert_close(first_update(tx, params, params), expected)


SHAPES = {"experts": (2, 4, 2, 8), "fused": (4, 2, 2, 6), "scale": (4, 2)}
PARAMS, *GRADIENTS = (random_tree(seed, SHAPES) for seed in range(4))
STACKED = {"experts": (0, 2), "fused": (1,), "scale": (1,)}
ON_A_MESH = METHODS | {
    name: functools.partial(
        METHODS["normuon"], splits={"experts": 2, "fused": (4, 1, 1), "scale": 5}, neuron_b2=b2
    )
    for name, b2 in {"muon": None, "normuon": 0.9}.items()
}
ON_A_MESH["by layer"] = functools.partial(
    ox.lamb, ox.layerwise_decay(0.1, 0.5, layers="[fs]*", before="experts", stacked=(1,))
)
LAYOUTS = {
    "layers": {"experts": P("x", None, "y"), "fused": P(None, "y"), "scale": P(None, "x")},
    "within": {"experts": P(None, "x", "y"), "fused": P("y", None, None, "x"), "scale": P("x", "y")},
}


@pytest.mark.slow
@pytest.mark.by_version
@pairwise(name=ON_A_MESH, layout=LAYOUTS, kind=["Auto", "Explicit", "shard_map"])
def test_on_a_mesh(name, layout, kind):
    mesh, specs = cpu_mesh((2, 2), ("x", "y"), kind.replace("shard_map", "Auto")), LAYOUTS[layout]
    tx = ON_A_MESH[name](stacked=STACKED, shard_axes=specs)
    params, *gradients = (place(tree, mesh, specs) for tree in (PARAMS, *GRADIENTS))
    init, step = tx.init, stepper(tx)
    if kind == "shard_map":
        states = state_specs(tx, PARAMS, specs)
        init = jax.shard_map(init, mesh=mesh, in_specs=(specs,), out_specs=states)
        step = jax.shard_map(step, mesh=mesh, in_specs=(specs, states, specs), out_specs=(specs, states))
    with jax.set_mesh(mesh):
        first = last = params, jax.jit(init)(params)
        step = jax.jit(step).lower(*first, params).compile()
        for grads in gradients:
            last = step(*last, grads)
    assert types(last) == types(first)
    assert_close(last[0], train(ON_A_MESH[name](stacked=STACKED), PARAMS, GRADIENTS)[0], atol=2e-5)


@pytest.mark.slow
@pairwise(name=["muon", "soap", "adahessian", "own"], kind=["Auto", "Explicit"])
def test_split_stacked_axes_need_no_communication(name, kind):
    mesh, spec = cpu_mesh((2, 2), ("x", "y"), kind), P(None, "x", None, "y")
    w = place(random_tree(0, (2, 4, 8, 2)), mesh, spec)
    tx = METHODS[name](stacked=(1, 3), shard_axes=spec, **({"splits": 2} if name == "muon" else {}))
    with jax.set_mesh(mesh):
        program = jax.jit(stepper(tx)).lower(w, tx.init(w), w).compile().as_text()
    assert not re.search("all-(gather|reduce|to-all)|collective-permute", program)


@pytest.mark.parametrize("form", ["number", "schedule", "rule"])
def test_adams_leaves_take_their_own_rate_and_decay(form):
    def given(value):
        rule = ox.by_path({"*": value})
        return {"number": value, "schedule": optax.constant_schedule(value), "rule": rule}[form]

    params, *gradients = (
        random_tree(seed, {"w": (4, 8), "embed": (5, 4), "bias": (8,)}) for seed in range(3)
    )
    tx = ox.muon(
        ox.by_path({"w": 0.1}),
        weight_decay=0.5,
        adam_learning_rate=given(0.01),
        adam_weight_decay=given(2.0),
        mask=ox.weights_only,
    )
    adamw = ox.adamw(0.01, b2=0.95, weight_decay=2.0, mask=ox.weights_only)
    apart = ox.partition({0: ox.muon(0.1, weight_decay=0.5), 1: adamw}, ox.by_path({"w": 0}, default=1))
    actual, state = train(tx, params, gradients)
    assert_close(actual, train(apart, params, gradients)[0])
    assert types(state) == types(ox.muon(1.0).init(params))
    report = ox.diagnostics(state, tx)
    assert_close([report["learning_rate/w"], report["learning_rate/embed"]], [0.1, 0.01])
    assert ("adam_learning_rate" in report) == (form != "rule")
    assert re.search(r"embed +\(5, 4\) +adamw +(0.01|s1) ", repr(ox.describe(tx, params)))


def test_a_rule_for_adams_leaves_falls_back_on_the_main_rate():
    params = {"w": jnp.eye(2), "a": 1.0, "b": 1.0}
    updates = first_update(ox.muon(0.5, adam_learning_rate=ox.by_path({"[aw]": 0.0})), params, params)
    assert_close([updates["a"], updates["b"]], [0, -0.5])
    assert_close(updates["w"], first_update(ox.muon(0.5), params, params)["w"])


@pytest.mark.cheap
def test_describe_counts_the_matrices():
    table = repr(ox.describe(ON_A_MESH["muon"](stacked=STACKED), PARAMS))
    assert "  8 × (4→4)  " in table and "  2 × (4→8) + 4 × (4→2)  " in table
    assert "matrices" not in repr(ox.describe(ox.lamb(0.1), PARAMS))


@pytest.mark.cheap
@pytest.mark.parametrize("stacked", [(1,), STACKED, ox.by_path({"experts": (0, 2)}, default=(1,))])
def test_a_config_keeps_the_new_options(stacked):
    rate = ox.layerwise_decay(ox.schedule("constant", value=0.1), 0.5, layers="[fs]*", stacked=(1,))
    splits = ox.by_path({"fused": (4, 1, 1)}, default=2)
    tx = ox.muon(0.1, stacked=stacked, input_axes=(0,), splits=splits, adam_learning_rate=rate)
    config = json.loads(json.dumps(ox.get_config(tx)))
    assert '{"axes": [1]}' in json.dumps(config["stacked"])
    assert ox.get_config(ox.from_config(config)) == config
    assert repr(ox.describe(ox.from_config(config), PARAMS)) == repr(ox.describe(tx, PARAMS))


@pytest.mark.cheap
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stacked": (3,)}, r"`stacked` is \(3,\) for 'w'"),
        ({"stacked": (1, -2)}, "an axis once"),
        ({"stacked": (0, 0, 1, 2)}, "an axis once"),
        ({"stacked": [1]}, "write several axes as a tuple, which a config spells"),
        ({"stacked": (1,), "input_axes": (2,)}, "without the `stacked` ones"),
        ({"splits": 4}, "'w', which does not divide its 6 outputs"),
        ({"splits": (3, 1)}, "does not divide"),
        ({"splits": 10**30}, "does not divide"),
        *itertools.product([{"splits": bad} for bad in (0, (), (1, 0), 1.5, True, "3")], ["integers >= 1"]),
        ({"adam_learning_rate": -1}, "`adam_learning_rate` must"),
        ({"adam_weight_decay": ox.by_path({"x": 1})}, "in `adam_weight_decay`.*matches no leaf"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ox.muon(0.1, **options).init({"w": jnp.ones((2, 4, 6))})
