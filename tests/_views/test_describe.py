import re
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import optax_extras as ox
from support import seven_bytes
from support.catalogue import CATALOGUE, build

pytestmark = pytest.mark.cheap


def shape(*sizes):
    return jax.ShapeDtypeStruct(sizes, jnp.bfloat16)


def model(layers, width=32):
    block = {"ln_1": {"scale": shape(width)}, "ln_2": {"scale": shape(width)}, "kernel": shape(width, width)}
    return {"embedding": shape(100, width), "h": [block] * layers, "head": {"kernel": shape(width, 100)}}


def table(tx, params):
    """The cells of each row, by its name."""
    lines = str(ox.describe(tx, params)).split("\n\n")[0].splitlines()
    header, _, *rows = (re.split(r"  +", line) for line in lines)
    return {row[0]: dict(zip(header, row, strict=True)) for row in rows}


def column(tx, params, name):
    return {leaf: row[name] for leaf, row in table(tx, params).items()}


def test_each_column():
    rate = ox.layerwise_decay(0.8, 0.5, layers="h/{}/*")
    lamb = ox.lamb(rate, weight_decay=0.1, mask=ox.weights_only, trust_ratio_mask=ox.weights_only)
    tx = ox.freeze(ox.with_master_weights(lamb), ox.by_path({"embedding": True, "h/0/*": True}))
    rows = {name: list(row.values())[1:] for name, row in table(tx, model(4)).items()}
    assert rows["embedding"] == ["(100, 32)", "-", "-", "-", "-", "yes", "0 B"]
    assert rows["h/0/kernel"][-2:] == ["yes", "0 B"]
    assert rows["h/{1..3}/kernel"] == ["(32, 32)", "lamb", "0.1 to 0.4", "0.1", "yes", "no", "36.9 kB"]
    assert rows["h/{1..3}/ln_2/scale"] == ["(32,)", "lamb", "0.1 to 0.4", "0", "no", "no", "1.2 kB"]
    assert rows["head/kernel"][2] == "0.8" and len(rows) == 8


def test_a_layer_that_differs_is_never_folded_away():
    rates = column(
        ox.adamw(ox.by_path({"h/10/*": 0.10001}, 0.1)),
        {"h": {str(n): {"w": 1.0} for n in range(12)}},
        "learning rate",
    )
    assert list(rates) == ["h/{0..9,11}/w", "h/10/w"]


def test_experts_fold_within_layers():
    assert list(table(ox.adamw(0.1), [[{"w": 1.0}] * 8] * 4)) == ["{0..3}/{0..7}/w"]


def test_muon_says_which_leaves_take_adamw():
    algorithms = column(ox.muon(0.1), model(1), "algorithm")
    assert {name for name, algorithm in algorithms.items() if algorithm == "muon"} == {"h/0/kernel"}
    assert set(algorithms.values()) == {"muon", "adamw"}


def test_schedules_are_named():
    ramp = ox.schedule("linear", init_value=1e-3, end_value=0, transition_steps=9)
    rate = ox.layerwise_decay(ramp, 0.5, layers="*", stacked=True)
    text = str(ox.describe(ox.adamw(rate, weight_decay=lambda _: 0.25), {"w": shape(2, 3)}))
    assert "0.25*s1 to 0.5*s1  s2" in text and "s2 is a schedule that starts at 0.25" in text
    assert "s1 is linear_schedule(init_value=0.001, end_value=0, transition_steps=9)" in text


def test_it_says_where_a_stage_is_opaque():
    parts = {"a": optax.chain(ox.adamw(0.1)), "b": ox.chain(ox.adan(0.1), optax.scale(2)), "c": ox.adan(0.1)}
    tx, params = ox.partition(parts, {key: key for key in parts}), dict.fromkeys(parts, 1.0)
    assert column(tx, params, "algorithm") == {"a": "adamw", "b": "adan + opaque", "c": "adan"}
    assert column(tx, params, "learning rate") == {"a": "0.1", "b": "0.1", "c": "0.1"}
    assert column(tx, params, "state") == {"a": "8 B", "b": "16 B", "c": "16 B"}
    assert "is not ours" in str(ox.describe(tx, params)) and "opaque" not in str(
        ox.describe(parts["c"], params)
    )


@pytest.mark.parametrize("name", CATALOGUE)
def test_the_bytes_are_the_states(name):
    tx, params = build(name), {"count": jnp.ones((2, 2)), "mu": jnp.ones(2)}
    sizes = [leaf.nbytes for leaf in jax.tree.leaves(tx.init(params))]
    shared = sum(leaf.nbytes for leaf in jax.tree.leaves(tx.init({})))
    rows = sum(int(cell.split()[0]) for cell in column(tx, params, "state").values())
    assert ox.describe(tx, params).state_bytes == sum(sizes)
    assert 0 <= rows - (sum(sizes) - shared) <= 8  # Without leaves, a table by path is one scalar.


def test_a_70b_model_allocates_nothing():
    params = model(80, 29_568)
    tx = ox.skip_spikes(
        ox.accumulate(seven_bytes(ox.adamw(ox.layerwise_decay(1.0, 0.9, layers="h/{}/*"))), 4)
    )
    before = sum(array.nbytes for array in jax.live_arrays())
    description = ox.describe(tx, params)
    assert sum(array.nbytes for array in jax.live_arrays()) < before + 1000
    assert 7.0 < description.state_bytes / 70e9 < 7.2 and len(str(description).splitlines()) < 15


def test_names_stay_text():
    name = '<script>&"$x$\n\x1b[2J'
    description = ox.describe(ox.adamw(0.1), {name: 1.0})
    cells = [cell.text for cell in ElementTree.fromstring(description._repr_html_()).iter("td")]
    assert cells[0] == '<script>&"$x$\\n\\x1b[2J' and cells[0] in str(description)


def test_an_nnx_model_that_does_not_exist():
    params = nnx.state(nnx.eval_shape(lambda: nnx.Linear(4, 2, rngs=nnx.Rngs(0))), nnx.Param)
    assert column(ox.adamw(0.1), params, "state") == {"bias": "16 B", "kernel": "64 B"}


def test_bad_input_is_named():
    with pytest.raises(TypeError, match="describe: `tx`"):
        ox.describe({"w": 1.0}, ox.adamw(0.1))
    with pytest.raises(TypeError, match="'activation'"):
        ox.describe(ox.adamw(0.1), {"activation": jax.nn.relu})


def test_frozen_is_unknown_where_another_stage_has_the_last_word():
    frozen = ox.freeze(ox.adamw(0.1), True)
    answers = {
        ox.chain(optax.clip(1.0), frozen): "yes",
        ox.chain(frozen, ox.add_decayed_weights(0.1)): "?",
        optax.chain(frozen): "?",
    }
    assert {tx: column(tx, {"w": shape(2)}, "frozen")["w"] for tx in answers} == answers


def test_folded_numbers_keep_their_zeros():
    assert list(table(ox.adamw(0.1), {f"layer_{n:02}": shape(2) for n in range(12)})) == ["layer_{00..11}"]


def test_wrappers_side_by_side_are_not_shown_as_nested():
    parts = {0: ox.with_8bit_state(ox.adamw(0.1)), 1: ox.accumulate(ox.adamw(0.1), 2), 2: ox.adamw(0.1)}
    text = str(ox.describe(ox.skip_nonfinite(ox.partition(parts, [0, 1, 2])), [shape(2)] * 3))
    assert re.findall("outside in: (.*)", text) == [
        "skip_nonfinite, with_8bit_state.",
        "skip_nonfinite, accumulate.",
        "skip_nonfinite.",
    ]


@pytest.mark.parametrize(
    ("tx", "at_risk"),
    [
        (ox.adamw(1e-5), None),
        (optax.chain(ox.adamw(1e-5)), None),
        (optax.adamw(1e-5), "a, b"),
        (ox.with_8bit_state(optax.adamw(1e-5)), "a, b"),
        (ox.freeze(optax.adamw(1e-5), ox.by_path({"a": True})), "b"),
        (
            ox.partition(
                {0: ox.with_master_weights(ox.adamw(1e-5)), 1: optax.adamw(1e-5)}, {"a": 0, "b": 1, "c": 1}
            ),
            "b",
        ),
        (ox.with_stochastic_rounding(optax.adamw(1e-5)), None),
        (optax.chain(ox.with_master_weights(ox.adamw(1e-5), bits=24)), None),
    ],
)
def test_half_precision_weights_that_nothing_rounds_get_a_note(tx, at_risk):
    params = {"a": jnp.ones(2, jnp.bfloat16), "b": jnp.ones(2, jnp.float16), "c": jnp.ones(2)}
    text = repr(ox.describe(tx, params))
    assert f"lost in the half-precision weights of {at_risk}:" in text if at_risk else "lost" not in text


BEHIND_OPTAX = {
    "chain": lambda tx: optax.chain(optax.clip_by_global_norm(1.0), tx),
    "masked": lambda tx: optax.masked(tx, True),
    "partition": lambda tx: optax.partition({"all": tx}, "all"),
    "MultiSteps": lambda tx: optax.MultiSteps(tx, 2),
    "twice": lambda tx: optax.chain(ox.chain(optax.apply_if_finite(tx, 3))),
}


@pytest.mark.parametrize("hide", BEHIND_OPTAX.values(), ids=BEHIND_OPTAX)
@pytest.mark.parametrize("wrap", [lambda tx: tx, seven_bytes], ids=["bare", "wrapped"])
def test_our_stages_are_shown_behind_optaxs_combinators(hide, wrap):
    rate = ox.schedule("linear", init_value=0.1, end_value=0.0, transition_steps=9)
    tx, params = ox.muon(rate, adam_learning_rate=0.5, weight_decay=0.25), model(2)
    for name in ("algorithm", "matrices", "learning rate", "weight decay"):
        assert column(wrap(hide(tx)), params, name) == column(tx, params, name)
    text = str(ox.describe(wrap(hide(ox.skip_nonfinite(tx))), params))
    assert re.findall("Wrappers, from the outside in: .*?(skip_nonfinite)", text) == ["skip_nonfinite"]
    assert "s1 is linear_schedule(" in text and "may change any column" in text


def test_only_the_leaves_that_reach_a_hidden_stage_are_shown_as_its():
    parts = {"a": ox.adan(0.1), "b": optax.adam(0.1), "c": optax.chain(ox.scale_by_adam(), optax.scale(-1))}
    tx, params = optax.partition(parts, {key: key for key in parts}), dict.fromkeys(parts, 1.0)
    assert column(tx, params, "algorithm") == {"a": "adan", "b": "opaque", "c": "opaque + scale_by_adam"}
    assert column(tx, params, "learning rate") == {"a": "0.1", "b": "?", "c": "?"}


@pytest.mark.parametrize(
    "rate",
    [
        lambda given: given,
        lambda given: optax.linear_schedule(given / 2, 0, 10),
        lambda given: ox.layerwise_decay(0.1, given, layers="h/{}"),
    ],
)
def test_an_injected_rate_is_named_as_such(rate):
    tx = optax.inject_hyperparams(lambda given: ox.muon(rate(given), layout="names"))(0.5)
    with jax.checking_leaks():
        row = table(tx, {"h": [jnp.ones((4, 8))] * 2})["h/0"]
    assert (row["algorithm"], row["learning rate"], row["matrices"]) == ("muon", "injected", "1 × (4→8)")


def test_our_learning_rate_does_not_stand_for_optaxs_algorithm():
    tx = optax.chain(optax.scale_by_adam(), ox.scale_by_learning_rate(0.1))
    assert column(tx, {"w": 1.0}, "algorithm") == {"w": "opaque + scale_by_learning_rate"}
