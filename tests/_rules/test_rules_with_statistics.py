"""Rules that read the weights, keep statistics or take matrices, and the examples of them."""

import functools
import inspect
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from jax import P

import optax_extras as ox
from examples import rules
from support import (
    assert_close,
    assert_identical,
    cpu_mesh,
    distance,
    first_update,
    formulas,
    pairwise,
    place,
    random_tree,
    seven_bytes,
    state_specs,
    stepper,
    train,
    types,
)

SHAPES = {"tall": (12, 8), "wide": (8, 12), "cube": (2, 8, 10), "small": (2, 3), "bias": (8,), "one": (1,)}
PARAMS, *GRADIENTS = (random_tree(seed, SHAPES) for seed in range(5))


@pytest.mark.cheap
@pytest.mark.parametrize("rule", [rules.Adafactor, rules.Shampoo, rules.AdEMAMix, rules.SoapMuon, rules.Muon])
def test_an_example_is_short(rule):
    assert len(inspect.getsource(rule).splitlines()) <= 25


def test_adafactor_is_optaxs():
    options = {"min_dim_size_to_factor": 8, "decay_rate": 0.7, "clipping_threshold": 0.9}
    found, expected = (
        train(make(0.1, **options), PARAMS, GRADIENTS)[0] for make in (rules.adafactor, optax.adafactor)
    )
    assert_close(found, expected)


def test_ademamix_is_optaxs():
    def b3(count):
        done = jnp.minimum((count + 1) / 3, 1)
        half_life = (1 - done) * np.log(0.5) / np.log(0.9) + done * np.log(0.5) / np.log(0.99)
        return 0.5 ** (1 / half_life)

    peer = optax.contrib.ademamix(0.1, b2=0.9, b3=b3, alpha=lambda count: 5 * jnp.minimum((count + 1) / 3, 1))
    found, expected = (
        train(tx, PARAMS, GRADIENTS)[0] for tx in (rules.ademamix(0.1, b2=0.9, b3=0.99, warmup_steps=3), peer)
    )
    assert_close(found, expected)


def shampoo(grads):
    def root(squares):
        values, vectors = np.linalg.eigh(formulas.from_zero(squares, 0.95))
        return vectors @ np.diag(values**-0.25) @ vectors.T

    u = root(grads @ grads.mT) @ formulas.from_zero(grads, 0.9) @ root(grads.mT @ grads)
    return 0.2 * u / np.sqrt(np.mean(u**2))


def soap_muon(grads):
    p, q = np.linalg.eigh(grads[0] @ grads[0].T)[1], np.linalg.eigh(grads[0].T @ grads[0])[1]
    m, v = formulas.from_zero(p.T @ grads @ q, 0.95), formulas.from_zero((p.T @ grads @ q) ** 2, 0.95)
    return 0.2 * np.sqrt(len(p)) * formulas.orthogonalized(p @ (m / (np.sqrt(v) + 1e-8)) @ q.T, 5, 1e-7)


@pytest.mark.parametrize(("make", "formula"), [(rules.shampoo, shampoo), (rules.soap_muon, soap_muon)])
def test_a_matrix_example_follows_its_formula(make, formula):
    w, *grads = np.random.default_rng(0).standard_normal((4, 4, 4))
    with jax.enable_x64():
        found = train(make(0.1, input_axes="torch"), w, grads)[0]
        assert_close(found, w - 0.1 * sum(formula(np.array(grads[:t])) for t in (1, 2, 3)), 1e-6, 1e-6)


FUSED = {"experts": (2, 4, 2, 8), "fused": (4, 2, 2, 6), "scale": (4, 2)}
READING = {"stacked": {"experts": (0, 2), "fused": (1,), "scale": (1,)}, "input_axes": (0,)}
SPLITS = {"splits": {"experts": 1, "fused": (4, 1, 1), "scale": 1}}


def test_muon_as_a_rule_is_ours():
    make = rules.own_muon
    params, *gradients = (random_tree(seed, FUSED) for seed in range(4))
    options = READING | SPLITS | {"weight_decay": 0.1, "adam_learning_rate": 0.01, "adam_weight_decay": 1.0}
    found, expected = (train(each(0.1, **options), params, gradients)[0] for each in (make, ox.muon))
    assert_close(found, expected, atol=1e-5)
    assert re.search(r"scale .* adamw +0.01 ", table := repr(ox.describe(make(0.1, **options), params)))
    assert "2 × (4→8) + 4 × (4→2)" in table


class Everything(ox.Rule):
    """Statistics of rank 2, 1 and 0, in an order that is not the alphabet's."""

    rates: tuple[float, ...] = (0.5, 0.25)
    moments = ("mu",)
    takes_weights = True

    def init_statistics(self, shape):
        return {"square": jnp.eye(shape[0]), "rows": np.ones(shape[0]), "count": 2}

    def step(self, t, g, mu, square, rows, count, *, w):
        flat = g.reshape(len(g), -1)
        square, rows = square + self.rates[0] * flat @ flat.T, rows + self.rates[1] * jnp.sum(flat**2, 1)
        u = (square @ flat / rows[:, None]).reshape(g.shape) + mu
        return u / jnp.linalg.norm(u) * jnp.linalg.norm(w) / count, mu / 2 + g, square, rows, count + t


class OnMatrices(Everything):
    takes_matrices = True


class Light(ox.Rule):
    takes_matrices = takes_weights = True

    def init_statistics(self, shape):
        return {"rows": jnp.ones((shape[0], 1))}

    def step(self, t, g, rows, w):
        x = ox.orthogonalize(g + w, steps=2)
        return x / rows, rows + jnp.mean(x**2, 1, keepdims=True)


everything, on_matrices, light = (
    ox.register(rule.__name__.lower(), rule) for rule in (Everything, OnMatrices, Light)
)
RULES = {
    "layers": functools.partial(everything, 0.1, stacked=READING["stacked"]),
    "matrices": functools.partial(on_matrices, 0.1, **READING, **SPLITS),
    "light": functools.partial(light, 0.1, **READING, **SPLITS),
}


def by_hand(rule, w, grads):
    """For one layer or matrix, in float64."""
    state = [*(0 * w for _ in rule.moments), *rule.init_statistics(w.shape).values()]
    for t, g in enumerate(grads, 1):
        u, *state = rule.step(t, g, *state, w=w)
        w = w - 0.1 * u
    return w


@pytest.mark.parametrize("name", RULES)
def test_each_layer_or_matrix_steps_as_the_rule_says(name):
    rule = Light() if name == "light" else Everything()
    with jax.enable_x64():
        params, *gradients = (random_tree(seed, FUSED, float) for seed in range(4))
        found, history = train(RULES[name](), params, gradients)[0], [params, *gradients]
        cut = (lambda x: x[:, 1]) if name == "layers" else lambda x: x[:, 1].reshape(4, 12)[:, 8:10].T
        w, *grads = (cut(tree["fused"]) for tree in history)
        assert_close(cut(found["fused"]), by_hand(rule, w, grads), 1e-9, 1e-9)


LAYOUTS = {
    "layers": {"experts": P("x", None, "y"), "fused": P(None, "y"), "scale": P(None, "x")},
    "within": {"experts": P(None, "x", "y"), "fused": P("y", None, None, "x"), "scale": P("x", "y")},
}


@pytest.mark.slow
@pytest.mark.by_version
@pairwise(name=RULES, layout=LAYOUTS, kind=["Auto", "Explicit", "shard_map"])
def test_on_a_mesh(name, layout, kind):
    mesh, specs = cpu_mesh((2, 2), ("x", "y"), kind.replace("shard_map", "Auto")), LAYOUTS[layout]
    tx, (start, *gradients) = RULES[name](shard_axes=specs), (random_tree(seed, FUSED) for seed in range(3))
    step = stepper(tx)
    if kind == "shard_map":
        states = state_specs(tx, start, specs)
        step = jax.shard_map(step, mesh=mesh, in_specs=(specs, states, specs), out_specs=(specs, states))
    with jax.set_mesh(mesh):
        params = place(start, mesh, specs)
        first = last = params, jax.jit(tx.init)(params)
        step = jax.jit(step)
        for grads in gradients:
            last = step(*last, place(grads, mesh, specs))
    assert types(last) == types(first)
    assert_close(last, train(RULES[name](), start, gradients), 1e-4, 2e-5)


class Looping(ox.Rule):
    takes_matrices = True

    def init_statistics(self, shape):
        return {"calls": jnp.int32(2**24)}

    def step(self, t, g, calls):
        v = jax.lax.fori_loop(0, 2, lambda _, v: g.T @ (g @ v), jnp.ones(g.shape[1]))
        return jax.lax.cond(calls % 2, lambda: g / jnp.linalg.norm(v), lambda: jnp.zeros(g.shape)), calls + 1


@pytest.mark.by_version
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_loops_branches_and_integers_on_a_mesh(kind):
    tx, w = ox.register("looping", Looping)(1.0, stacked=1), random_tree(0, (3, 4, 4))
    expected = train(tx, w, [w] * 3)
    with jax.set_mesh(mesh := cpu_mesh((2, 2), ("x", "y"), kind)):
        split = place(w, mesh, P(None, "x"))
        found = train(tx, split, [split] * 3)
    assert_close(found, expected)
    assert jax.tree.leaves(optax.tree.get(found, "statistics"))[0].tolist() == [2**24 + 3] * 3


@pytest.mark.parametrize("make", [everything, on_matrices, light])
def test_small_formats_and_skips(make):
    exact, *gradients = (random_tree(seed, {"kernel": (32, 64)}) for seed in range(4))
    params, tx = optax.tree.cast(exact, jnp.bfloat16), ox.skip_nonfinite(seven_bytes(make(1e-3)))
    found, state = train(tx, params, [gradients[0], optax.tree.scale(np.nan, exact), *gradients[1:]])
    start = optax.tree.cast(params, jnp.float32)
    expected, plain = train(make(1e-3), start, gradients)
    moved = (optax.tree.sub(tree, start) for tree in (ox.get_master_weights(state, found), expected))
    assert distance(*moved) < 0.2
    kept, wanted = (optax.tree.get(each, "statistics") for each in (state, plain))
    assert types(kept) == types(wanted) and distance(kept, wanted) < 1e-4


def test_the_weights_are_the_master_weights():
    class Copy(ox.Rule):
        takes_weights = True

        def step(self, t, g, w):
            return w

    tx, w = ox.with_master_weights(ox.register("copy", Copy)(1e-3)), jnp.ones(2, jnp.bfloat16)
    params, state = train(tx, w, [w] * 3)
    assert_close(ox.get_master_weights(state, params), np.full(2, 0.999**3), 1e-6, 0)


@pytest.mark.parametrize("make", [everything, on_matrices, light, rules.adafactor])
def test_configs_and_migration(make):
    params, *gradients = (random_tree(seed) for seed in range(4))
    tx = ox.from_config(json.loads(json.dumps(ox.get_config(make(0.1)))))
    params, state = train(tx, params, gradients)
    for source in (state, serialization.to_state_dict(state)):
        assert_identical(ox.migrate(source, ox.skip_nonfinite(tx), params).inner_state, state)
    with pytest.raises(ValueError, match="`source` lacks"):
        ox.migrate(ox.adamw(0.1).init(params), tx, params)
    with pytest.raises(ValueError, match="New leaves cannot share"):
        ox.migrate(state, tx, params | {"new": jnp.ones((2, 2))})
    anew = ox.migrate({"count": 5}, tx, params)
    assert_identical(anew[1], tx.init(params)[1])


def rule(**body):
    return ox.register("mine", type("Mine", (ox.Rule,), body))


@pytest.mark.cheap
@pytest.mark.parametrize(
    ("statistics", "step", "message"),
    [
        ([1.0], lambda self, t, g, s: (g, s), "`Mine.init_statistics` must give a dict"),
        ({"s": "x"}, lambda self, t, g, s: (g, s), "`Mine.init_statistics`.* for 's'"),
        ({"s": True}, lambda self, t, g, s: (g, s), "floats or integers, got True for 's'"),
        ({"s": jax.random.key(0)}, lambda self, t, g, s: (g, s), "a random key for 's'.*key_data"),
        ({"s": 1.0}, lambda self, t, g, s: (g, jax.random.key(0)), "a random key for `s`"),
        ({"s": np.int32(1)}, lambda self, t, g, s: (g, s / 2), "gave floats for `s`"),
        ({"s": 1.0}, lambda self, t, g: g, r"`Mine.step` must take \(t, g, s\)"),
        ({"s": 1.0}, lambda self, t, g, s: g, "`Mine.step` must give the direction and then `s`, but gave 1"),
        ({"s": 1.0}, lambda self, t, g, s: (g, g), r"For `s` it gave \(2,\), not an array of shape \(\)"),
        ({"s": 1.0}, lambda self, t, g, s: (g, 1j * s), "complex array for `s`"),
    ],
)
def test_a_wrong_shape_or_count_names_the_rule_and_the_array(statistics, step, message):
    with pytest.raises((TypeError, ValueError), match=f"mine: .*{message}"):
        first_update(
            rule(init_statistics=lambda self, shape: statistics, step=step)(0.1), jnp.ones(2), jnp.ones(2)
        )


@pytest.mark.cheap
def test_a_rules_own_hyperparameter_wins():
    names = {
        "b": float,
        "takes_weights": bool,
        "takes_matrices": bool,
        "init_statistics": int,
        "cautious_decay": float,
    }
    make = rule(__annotations__=names, step=lambda self, t, g: self.b * self.cautious_decay * g)
    assert first_update(make(1.0, 2.0, True, True, 1, 3.0, weight_decay=1.0), -1.0, 1.0) == -5


class Annotated(ox.Rule):
    takes_matrices: bool = True
    takes_weights: bool = True

    def step(self, t, g, w):
        return w * len(g)


def test_an_annotated_mode_is_on_unless_it_is_turned_off():
    make, w = ox.register("annotated", Annotated), jnp.ones((2, 3))
    assert_close(first_update(ox.from_config(ox.get_config(make(1.0, input_axes="flax"))), w, w), -3 * w)
    assert_close(first_update(make(1.0, takes_matrices=False), w, w), -2 * w)


class Counting(ox.Rule):
    def init_statistics(self, shape):
        return {"columns": jnp.zeros(shape[-1])}

    def step(self, t, g, columns):
        return g, columns + 1 + g.sum(0)


@pytest.mark.by_version
@pytest.mark.parametrize(
    ("shape", "spec", "stacked"), [((0, 4), P("x"), 0), ((0, 4), P(None, "x"), 0), ((4, 0, 4), P("x"), 1)]
)
def test_an_empty_leaf_keeps_its_statistics_in_shard_map(shape, spec, stacked):
    tx, w = ox.register("counting", Counting)(1.0, stacked=stacked, shard_axes=spec), jnp.ones(shape)
    specs = spec, state_specs(tx, w, spec)
    state = jax.jit(jax.shard_map(tx.update, mesh=cpu_mesh(), in_specs=specs, out_specs=specs))(
        w, tx.init(w)
    )[1]
    assert_close(jax.tree.leaves(optax.tree.get(state, "statistics")), [np.ones((*shape[:stacked], 4))])


@pytest.mark.cheap
def test_a_tuple_is_a_constant():
    for given in ([0.5, "1e-1"], "(0.5, 0.1)"):
        assert ox.get_config(ox.from_config({"name": "everything", "lr": 1, "rates": given}))["rates"] == [
            0.5,
            0.1,
        ]
    assert "rates" not in optax.inject_hyperparams(everything)(0.1).init(jnp.ones(2)).hyperparams
    with pytest.raises(TypeError, match="`rates` must be a tuple"):
        everything(0.1, 0.5)
    with pytest.raises(ValueError, match="`rates` holds the text '1'"):
        ox.get_config(everything(0.1, ("1",)))


@pytest.mark.parametrize("shape", [(3, 8), (8, 3), (2, 3, 4, 4)])
def test_orthogonalize(shape):
    x = np.random.default_rng(0).standard_normal(shape)
    expected = np.reshape([formulas.orthogonalized(m, 3, 1e-3) for m in x.reshape(-1, *shape[-2:])], shape)
    with jax.enable_x64():
        assert_close(ox.orthogonalize(x, steps=3, eps=1e-3), expected, 1e-10, 1e-10)
    half = ox.orthogonalize(jnp.asarray(x, jnp.bfloat16), steps=3, dtype="float16")
    assert half.dtype == jnp.bfloat16 and distance(half, expected) < 0.03


@pytest.mark.cheap
@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        ([1.0], {}, "a matrix"),
        ([[1.0]], {"steps": 0}, "`steps`"),
        ([[1.0]], {"steps": 6, "coefficients": "polar_express"}, "Leave out `steps`"),
    ],
)
def test_orthogonalize_refuses(x, options, message):
    with pytest.raises(ValueError, match=f"orthogonalize: .*{message}"):
        ox.orthogonalize(x, **options)


def test_an_elementwise_rule_with_weights_need_not_say_how_an_explicit_mesh_splits_it():
    class Warm(ox.Rule):
        elementwise, takes_weights = True, True
        gain: float = 1.0

        def step(self, t, g, *, w):
            return jax.lax.cond(t > 1, lambda: jnp.zeros(g.shape), lambda: self.gain * g * jnp.abs(w))

    tx = ox.register("warm", Warm)(1.0, gain=lambda count: count + 2.0)
    with jax.set_mesh(cpu_mesh(kind="Explicit")):
        weights = jax.device_put(jnp.arange(8.0), jax.P("x"))
        updates, _ = jax.jit(tx.update)(weights, tx.init(weights), weights)
    assert updates.sharding == weights.sharding
    np.testing.assert_array_equal(updates, -2 * np.arange(8.0) ** 2)
