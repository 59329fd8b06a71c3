"""The guide's Lion has all that the guide promises, and a rule that is wrong gets a clear error."""

import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_extras as ox
from support import (
    ROOT,
    assert_close,
    assert_identical,
    bytes_each,
    cpu_mesh,
    distance,
    first_update,
    place,
    random_tree,
    stepper,
    train,
)

_, GUIDE, *_ = re.findall(
    r"```python\n(.*?)```", (ROOT / "docs/own-algorithms.md").read_text("utf-8"), re.DOTALL
)
PARAMS, *GRADIENTS = (random_tree(seed, {"kernel": (256, 256), "bias": (256,)}) for seed in range(9))


@pytest.fixture
def lion():
    namespace = {"jnp": jnp, "ox": ox}
    exec(GUIDE, namespace)
    return namespace["lion"]


def test_the_guides_lion_is_short_and_is_optaxs(lion):
    assert len(GUIDE.splitlines()) <= 15
    found, expected = (
        train(make(0.1, 0.8, weight_decay=0.1), PARAMS, GRADIENTS)[0] for make in (lion, optax.lion)
    )
    assert distance(found, expected) < 1e-6


def test_a_skip_is_free(lion):
    def scratch(tx):
        step = jax.jit(stepper(tx), donate_argnums=(0, 1))
        return step.lower(PARAMS, tx.init(PARAMS), PARAMS).compile().memory_analysis().temp_size_in_bytes

    tx, broken = ox.skip_nonfinite(lion(0.1)), optax.tree.scale(np.nan, PARAMS)
    faulty, clean = (train(tx, PARAMS, gradients) for gradients in ([broken, *GRADIENTS, broken], GRADIENTS))
    assert_identical((faulty[0], faulty[1].inner_state), (clean[0], clean[1].inner_state))
    assert scratch(tx) - scratch(lion(0.1)) < 0.1 * PARAMS["kernel"].nbytes


def test_its_moments_take_8_bits(lion):
    (found, state), (expected, _) = (
        train(tx, optax.tree.zeros_like(PARAMS), GRADIENTS)
        for tx in (ox.with_8bit_state(lion(1.0)), lion(1.0))
    )
    assert bytes_each(state, PARAMS) < 1.1 and 0.95 < np.mean(found["kernel"] == expected["kernel"]) < 1


def test_it_needs_no_communication_in_shard_map(lion):
    mesh, spec = cpu_mesh(), jax.P("x")
    run = jax.jit(
        jax.shard_map(lambda w, g: train(lion(0.1), w, g)[0], mesh=mesh, in_specs=spec, out_specs=spec)
    )
    inputs = place((PARAMS, GRADIENTS[:2]), mesh, spec)
    assert_close(run(*inputs), train(lion(0.1), PARAMS, GRADIENTS[:2])[0])
    assert not re.search("all_|all-", run.lower(*inputs).as_text())


def test_configs_know_it_by_name(lion):
    tx = ox.with_8bit_state(lion(0.1, b2=0.9, stacked=ox.by_path({"kernel": 1})))
    config = json.loads(json.dumps(ox.get_config(tx)))
    assert (config["tx"]["name"], config["tx"]["b2"]) == ("lion", 0.9)
    assert ox.get_config(ox.from_config(config)) == config
    assert ox.get_config(ox.from_config({"name": "Lion", "lr": "1e-4", "betas": [0.5, 0.6]}))["b2"] == 0.6


class Normalized(ox.Rule):
    beta1: "float"
    power: int = 1
    negate: bool = False
    note: str = "1"

    def __post_init__(self):
        if self.power > 2:
            raise ValueError("`power` is too high.")

    def step(self, t, g):
        return (-1 if self.negate else 1) * self.beta1 * t**self.power * g / jnp.linalg.norm(g)


@pytest.fixture
def normalized():
    # For each test, since the guide registers this name too.
    return ox.register("normalized", Normalized)


def test_a_rule_sees_one_layer_at_a_time(normalized):
    grads = jnp.array([[3.0, 4.0], [0.0, 0.1]])
    moved = train(normalized(1.0, 2.0, 2, stacked=True), jnp.zeros((2, 2)), [grads] * 2)[0]
    assert_close(moved, -2 * (1 + 4) * np.array([[0.6, 0.8], [0, 1]]))


def test_hyperparameters_of_each_kind_come_from_a_config(normalized):
    given = {"name": "normalized", "lr": 1, "beta1": "2", "power": "2e0", "negate": "True", "note": "3"}
    config = ox.get_config(ox.from_config(given))
    assert [config[key] for key in ("beta1", "power", "negate", "note")] == [2, 2, True, "3"]
    for key, value in (("power", 3), ("power", 0.5), ("negate", "perhaps"), ("note", 3), ("beta1", "x")):
        with pytest.raises((TypeError, ValueError), match=f"normalized: `{key}`"):
            ox.from_config(given | {key: value})


def rule(**body):
    return type("Mine", (ox.Rule,), {"step": lambda self, t, g, *moments: (g, *moments)} | body)


@pytest.mark.parametrize(
    ("name", "given", "message"),
    [
        ("adamw", rule(), "library's own"),
        ("My Rule", rule(), "`name`"),
        ("mine", rule()(), "subclass"),
        ("mine", ox.Rule, "defines `step`"),
        ("mine", rule(moments="mu"), "`moments`"),
        ("mine", rule(moments=("mu", "mu")), "`moments`"),
        ("mine", rule(__annotations__={"weight_decay": float}), "`weight_decay` needs another name"),
        ("mine", rule(__annotations__={"moments": tuple}), "no annotation"),
        ("mine", rule(__annotations__={"betas": list}), "`betas` must be annotated"),
    ],
)
def test_register_refuses(name, given, message):
    with pytest.raises((TypeError, ValueError), match=f"register: .*{message}"):
        ox.register(name, given)


@pytest.mark.parametrize("step", [lambda s, t, g, mu: g, lambda s, t, g, mu: (g, mu.sum()), lambda *_: None])
def test_a_step_with_the_wrong_results(step):
    tx = ox.register("mine", rule(moments=("mu",), step=step))(0.1)
    with pytest.raises(ValueError, match=r"mine: `Mine.step` must give the direction"):
        first_update(tx, jnp.ones(2), jnp.ones(2))


def test_a_state_with_other_moments_is_refused():
    first, second = (ox.register("mine", rule(moments=(name,)))(0.1) for name in ("mu", "nu"))
    with pytest.raises(ValueError, match="the state has the moments"):
        second.update(1.0, first.init(1.0))


def test_a_complex_step_for_a_real_leaf_is_refused():
    with pytest.raises(TypeError, match="complex"):
        first_update(ox.register("mine", rule(step=lambda self, t, g: 1j * g))(0.1), 1.0, 1.0)


def test_a_default_integer_survives_injection(normalized):
    tx = optax.inject_hyperparams(normalized)(1.0, 2.0)
    assert jax.jit(tx.update)(3.0, tx.init(0.0), 0.0)[0] == -2
