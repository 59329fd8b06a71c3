"""Rates and decays by path, `layerwise_decay`, and rules inside rules."""

import json
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import traverse_util

import optax_extras as ox
from support import assert_close, cpu_mesh, first_update, place, random_tree, six_bytes, train, types
from support.catalogue import CATALOGUE, accepted, takes

SHAPES = {"embed": (4, 4), "h": [{"kernel": (4, 4), "bias": (4,)}] * 3, "head": (4, 4)}
PARAMS, *GRADIENTS = (random_tree(seed, SHAPES) for seed in range(4))
ONES = optax.tree.ones_like(PARAMS)
HALVING = ox.layerwise_decay(1.0, 0.5, layers="h/{}/*", before=["embed"])
RAMP = ox.schedule("linear", init_value=0.1, end_value=0.3, transition_steps=2)


def plain(rate):
    return ox.scale_by_proximal_step(rate)


def rates_of(tx, params=ONES):
    return jax.tree.map(lambda update: -update, jax.jit(tx.update)(params, tx.init(params), params)[0])


def by_layer(rates):
    return [float(leaf.mean()) for leaf in (rates["embed"], *(h["bias"] for h in rates["h"]), rates["head"])]


@pytest.mark.parametrize(
    "name", [n for n in CATALOGUE if takes(n, "weight_decay") and takes(n, "learning_rate")]
)
def test_rates_by_path_equal_separate_optimizers(name):
    def make(rate, decay):
        options = {"learning_rate": rate, "weight_decay": decay, **accepted(name, max_grad_norm=None)}
        return CATALOGUE[name].factory(**CATALOGUE[name].arguments | options)

    rates = ox.by_path({"h/*": RAMP, "embed": 0}, default=0.02)
    tx = make(rates, ox.by_path({"h/*": 0.5, "embed": RAMP}))
    parts = {"embed": make(0.0, RAMP), "h": make(RAMP, 0.5), "head": make(0.02, 0.0)}
    apart = optax.partition(parts, {key: key for key in parts})
    assert_close(train(tx, PARAMS, GRADIENTS)[0], train(apart, PARAMS, GRADIENTS)[0])
    assert types(tx.init(PARAMS)) == types(make(0.1, 0.1).init(PARAMS))


def test_a_schedule_is_evaluated_once_for_all_leaves():
    calls = []
    rate = ox.layerwise_decay(lambda count: calls.append(count) or 1.0, 0.5, layers="h/{}/*")
    assert by_layer(rates_of(plain(rate))) == [1 / 16, 1 / 8, 1 / 4, 1 / 2, 1] and len(calls) == 1


def test_layers_count_by_number_and_not_by_spelling():
    params = {f"layer_{number}": {"w": 1.0} for number in range(12)}
    rates = rates_of(plain(ox.layerwise_decay(1.0, 0.5, layers="*{}/w")), params)
    assert [rates[f"layer_{number}"]["w"] for number in range(12)] == [0.5**n for n in range(12, 0, -1)]


BELOW = """embedding Embed_0/embedding wte/weight wpe tok_emb/w net/embed_tokens/weight shared/weight
cls_token net/embeddings/LayerNorm/bias patch_embed/proj/kernel PatchEmbedding_0/Conv_0/bias
posembed_input/pos_embedding embedder/input_embedding stem/positional_encoding net/embed_in/weight
item_embed/weight BertEmbeddings_0/word/embedding BertEmbeddings_0/LayerNorm_0/bias embed/kernel
text_embed/w embedding_layer/kernel obs_embed/kernel"""
ABOVE = """lm_head/embedding embed_out/weight unembed/kernel net/ln_f/scale net/emb_layer_norm_after/bias
output_embedding cls/predictions/bias member/w vision/patch_embed/kernel vision/layers/0/w
class_embed/kernel bbox_embed/weight bbox_embed/bias pose_embed/w pose_embed/b
projection/embedding/kernel"""


@pytest.mark.cheap
@pytest.mark.parametrize("outer", ["", "embedding_model/"])
@pytest.mark.parametrize("separator", ["/", ".", None])
def test_embeddings_lie_below_the_first_layer(outer, separator):
    def tree(rates):
        flat = {(outer + name).replace("/", separator or "/"): rate for name, rate in rates.items()}
        return flat if separator else traverse_util.unflatten_dict(flat, "/")

    layers = {"net/h/0/w": 1 / 4, "net/h/1/w": 1 / 2, "net/h/1/rotary_emb": 1 / 2}
    rates = tree(dict.fromkeys(BELOW.split(), 1 / 8) | layers | dict.fromkeys(ABOVE.split(), 1.0))
    assert ox.layerwise_decay(1.0, 0.5, layers="*net?h?{}?*").resolve(rates) == rates


@pytest.mark.cheap
@pytest.mark.parametrize(("before", "expected"), [(None, 1 / 8), ((), 1), ("head", 1)])
def test_a_table_is_known_by_its_class_unless_before_is_given(before, expected):
    params = {"words": eqx.nn.Embedding(weight=jnp.ones((1, 1))), "h": jnp.ones(2), "head": 1.0}
    tx = plain(ox.layerwise_decay(1.0, 0.5, layers="h", before=before, stacked=True))
    for each in (
        tx,
        ox.from_config(json.loads(json.dumps(ox.get_config(tx)))),
        pickle.loads(pickle.dumps(tx)),
    ):
        assert rates_of(each, params)["words"].weight == expected


TOP_HIDDEN = {"embed": "on", "h": ["on", "on", "off"], "head": "on"}


@pytest.mark.parametrize(
    "hide",
    [
        lambda tx: ox.freeze(tx, ox.by_path({"h/2/*": True})),
        lambda tx: ox.partition({"on": tx, "off": optax.set_to_zero()}, TOP_HIDDEN),
        lambda tx: ox.skip_nonfinite(optax.partition({"on": tx, "off": optax.set_to_zero()}, TOP_HIDDEN)),
    ],
)
def test_a_hidden_layer_still_counts(hide):
    assert by_layer(rates_of(hide(plain(HALVING)))) == [1 / 16, 1 / 8, 1 / 4, 0, 1]


def test_an_unknown_depth_is_refused_only_where_it_is_needed():
    def with_part(key):
        return optax.masked(plain(HALVING), {name: name == key for name in SHAPES})

    assert_close(rates_of(with_part("head"))["head"], ONES["head"])
    with pytest.raises(ValueError, match="'embed' depends on the number of layers"):
        with_part("embed").init(ONES)


STACKED = {"embed": jnp.ones(4), "h": {"kernel": jnp.ones((4, 8, 2)), "gate": jnp.ones(4)}}
BY_ROW = ox.layerwise_decay(RAMP, 0.5, layers="h/*", before="embed", stacked=True)


@pytest.mark.parametrize("name", ["adamw", "adan", "lamb", "muon", "soap"])
def test_stacked_layers_equal_separate_ones(name):
    def stack(tree):
        return tree | {"h": jax.tree.map(lambda *layers: jnp.stack(layers), *tree["h"])}

    def make(rate, **options):
        arguments = {"learning_rate": rate, "weight_decay": rate} | accepted(name, **options)
        return CATALOGUE[name].factory(**CATALOGUE[name].arguments | arguments)

    apart = make(ox.layerwise_decay(RAMP, 0.5, layers="h/{}/*", before="embed"))
    together = make(BY_ROW, stacked=ox.by_path({"h/*": 1}))
    found = train(together, stack(PARAMS), list(map(stack, GRADIENTS)))[0]
    assert_close(found, stack(train(apart, PARAMS, GRADIENTS)[0]), atol=1e-5)


@pytest.mark.parametrize("mode", ["Auto", "Explicit", "checked", "unchecked"])
def test_a_stack_that_is_split_by_layers(mode):
    mesh, spec = cpu_mesh(kind="Explicit" if mode == "Explicit" else "Auto"), jax.P("x")

    def run(params, tx=ox.adamw(BY_ROW, shard_axes=spec)):  # noqa: B008
        return first_update(tx, params, params)

    def mapped(function):
        return jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=mode == "checked")

    with jax.set_mesh(mesh):
        found = jax.jit(mapped(run) if "checked" in mode else run)(place(STACKED, mesh, spec))
    assert_close(found, run(STACKED))
    assert_close(found["h"]["gate"], -0.1 * 0.5 ** np.arange(4, 0, -1))
    if mode == "checked":
        with pytest.raises(ValueError, match="shard_axes"):
            jax.jit(mapped(lambda params: run(params, ox.adamw(BY_ROW))))(STACKED)


def test_rules_combine_in_both_directions():
    outer = ox.by_path({"head": 3.0}, default=HALVING)
    inner = ox.layerwise_decay(ox.by_path({"*/bias": 2.0}, default=1.0), 0.5, layers="h/{}/*")
    assert by_layer(rates_of(plain(outer))) == [1 / 16, 1 / 8, 1 / 4, 1 / 2, 3]
    assert by_layer(rates_of(plain(inner))) == by_layer(jax.tree.map(np.float32, inner.resolve(ONES)))
    assert by_layer(rates_of(plain(inner))) == [1 / 16, 1 / 4, 1 / 2, 1, 1]


def test_a_rule_as_the_default_of_a_mask():
    params = {"cls_token": jnp.ones((1, 1, 4)), "stack": jnp.ones((3, 4)), "w": jnp.ones((4, 4)), "v": 1.0}
    mask = ox.by_path({"*cls_token": False}, default=ox.weights_only)
    assert mask.resolve(params) == {"cls_token": False, "stack": True, "w": True, "v": False}
    tx = ox.adahessian(1.0, weight_decay=1.0, mask=mask, stacked=ox.by_path({"stack": 1}))
    updates = first_update(tx, params, optax.tree.zeros_like(params), hessian_diag=params)
    assert [key for key, update in updates.items() if update.any()] == ["w"]


def test_rules_take_injected_hyperparameters():
    def make(rate, factor):
        return plain(ox.by_path({"head": 2 * rate}, ox.layerwise_decay(rate, factor, layers="h/{}/*")))

    assert by_layer(rates_of(optax.inject_hyperparams(make)(1.0, 0.5))) == [1 / 16, 1 / 8, 1 / 4, 1 / 2, 2]
    assert by_layer(rates_of(optax.inject_hyperparams(plain)(HALVING)))[0] == 1 / 16


def test_rules_go_into_configs_and_pickles():
    rate = ox.by_path({"head": RAMP}, default=ox.layerwise_decay(RAMP, 0.5, layers="h/{}/*", before="embed"))
    mask = ox.by_path({"embed": False, "h/*": ox.by_path({"*/1/*": False}, ox.weights_only)}, ox.weights_only)
    tx = six_bytes(ox.adamw(rate, weight_decay=ox.by_path({"h/*": 0.5}), mask=mask))
    rebuilt = ox.from_config(json.loads(json.dumps(ox.get_config(tx))))
    assert ox.get_config(rebuilt) == ox.get_config(tx)
    assert_close(train(rebuilt, PARAMS, GRADIENTS)[0], train(tx, PARAMS, GRADIENTS)[0], 0, 0)
    assert pickle.loads(pickle.dumps(HALVING)) == HALVING
    typed = {"Layerwise-Decay": {"LR": "1", "factor": "5e-1", "layers": "h/{}/*", "before": "embed"}}
    assert ox.get_config(ox.from_config({"name": "adamw", "lr": typed})) == ox.get_config(ox.adamw(HALVING))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ox.by_path({"h/*": 0.1}), "`learning_rate` has no pattern.*embed, head"),
        (lambda: ox.by_path({"h/*": -0.1}, 0.1), "`learning_rate` must be in"),
        (lambda: ox.by_path({"h/*": 0.1}, ox.by_path({"typo": 0.1}, 0.1)), "'typo' matches no leaf"),
        (lambda: ox.weights_only, "`learning_rate` must be a number"),
        (lambda: {"h": 0.1}, "no value for the leaf 'embed'"),
        (lambda: ox.layerwise_decay(0.1, 0.5, layers="blocks/{}/*"), "`layers` pattern.*h/0/bias"),
        (lambda: ox.layerwise_decay(0.1, 0.5, layers="h/{}/*", before="wte"), "`before` pattern"),
        (lambda: ox.layerwise_decay(0.1, 0.5, layers="h/{}/*", before="*"), "both"),
        (lambda: ox.layerwise_decay(0.1, 0.5, layers="h/*"), "`layers`.*stacked=True"),
        (lambda: ox.layerwise_decay(0.1, 0.5, layers="h/{}", stacked=True), "`layers`"),
        (lambda: ox.layerwise_decay(0.1, 0.5, layers="h/{}/*", before=3), "`before`"),
        (lambda: ox.layerwise_decay(0.1, 1.5, layers="h/{}/*"), "`factor`"),
        (lambda: ox.layerwise_decay("1e-3", 0.5, layers="h/{}/*"), "`learning_rate`"),
    ],
)
def test_a_bad_rate_is_named_by_init(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ox.adamw(make()).init(PARAMS)


def test_layers_that_cannot_be_told_are_refused():
    with pytest.raises(ValueError, match=r"numbers \[0, 1\] in 'h/0/mlp/1/w'"):
        ox.layerwise_decay(0.1, 0.5, layers="*/{}/*").resolve({"h": [{"mlp": {"1": {"w": 1.0}}}]})
    with pytest.raises(ValueError, match="first axis of one length"):
        BY_ROW.resolve(STACKED | {"h": [jnp.ones(3), jnp.ones(4)]})


@jax.tree_util.register_pytree_node_class
class Named:
    """A box that gives its array no key."""

    def __init__(self, array):
        self.array = array

    def tree_flatten(self):
        return (self.array,), None

    @classmethod
    def tree_unflatten(cls, _, arrays):
        return cls(*arrays)


NESTED = {
    "embeddings": {"LayerNorm": {"weight": (384,)}, "word": {"weight": (9, 4)}, "cls": (4,)},
    "bias_net": {"w": (4, 4), "b": (2, 4), "ln_f": {"weight": (2, 4)}},
    "lora": {"b": (4, 4)},
    "scale_net": {"bias": (2, 4), "weight": (4, 4)},
}


@pytest.mark.parametrize("join", [".".join, "/".join, tuple])
def test_weights_only_reads_a_flat_key_as_its_nested_form(join):
    def flat(tree):
        return {join([key.key for key in keys]): leaf for keys, leaf in jax.tree.leaves_with_path(tree)}

    params = random_tree(0, NESTED)
    expected = flat(ox.weights_only.resolve(params))
    assert ox.weights_only.resolve(flat(params)) == expected and sum(expected.values()) == 4


@pytest.mark.parametrize("join", [".".join, "/".join, tuple])
def test_weights_only_leaves_out_a_flat_key_whose_layer_is_a_bias_or_a_scale(join):
    left_out = [
        "relative_attention_bias weight",
        "block 0 SelfAttention relative_attention_bias embedding",
        "position_bias_table weight",
        "rel_bias 0 weight",
        "rel_bias embedding weight",
        "layer_scale_1 weight",
        "biases 0",
        "query bias value",
    ]
    selected = ["to_bias kernel", "bias_proj weight", "multi_scale conv weight", "scale_embed_net weight"]
    params = {join(name.split()): np.ones((4, 4)) for name in (*left_out, *selected)}
    assert ox.weights_only.resolve(params) == {
        key: index >= len(left_out) for index, key in enumerate(params)
    }


def test_muon_reads_such_a_key_as_its_saved_states_do():
    key = "relative_attention_bias.weight"
    tx = ox.scale_by_muon(input_axes="torch", layout="names")
    assert tx.init({key: jnp.ones((32, 8))})[0].mu[key].shape == (32, 8)


@pytest.mark.cheap
@pytest.mark.parametrize("flat", [False, True])
def test_weights_only_leaves_out_what_only_has_a_weights_rank_and_muon_reads_it_as_ever(flat):
    others = """ssm/A_log ssm/D s5/Lambda_re s5/log_step rwkv/time_decay ln_1/g ln_1/b FinalNorm/w attn_norm
    ls/gamma_1 attn/b_Q mlp/b1 x/g x/b cls_token register_tokens weight_norm/g"""
    weights = """attn/W_Q attn/g mlp/w1 lora/W_q lora/A_q lora/B_q ln_proj/w norm_mlp/up token_mixer cls
    ssm/A ssm/d_proj rwkv/time_decay_w1 film/w_gamma adaLN/w weight_norm/w"""
    shapes = dict.fromkeys([*others.split(), *weights.split()], (3, 4))
    shapes |= {"mix": (1, 1, 4), "value": (4, 1), "conv/weight": (1, 4, 1, 1), "pos_embed": (1, 3, 4)}
    params = {name: np.ones(shape) for name, shape in shapes.items()}
    params = params if flat else traverse_util.unflatten_dict(params, "/")
    found = traverse_util.flatten_dict(ox.weights_only.resolve(params), sep="/")
    assert {name for name in found if not found[name]} == {*others.split(), "mix"}
    state = jax.eval_shape(ox.scale_by_muon(layout="names").init, params)
    momentum = traverse_util.flatten_dict(state[0].mu, sep="/")
    assert all(momentum[name].shape == (3, 4) for name in others.split())


def test_weights_only_looks_through_a_box_and_paths_stay():
    params = random_tree(0, NESTED)
    boxed = jax.tree.map(Named, params)
    assert jax.tree.leaves(ox.weights_only.resolve(boxed)) == jax.tree.leaves(ox.weights_only.resolve(params))
    report = ox.diagnostics(ox.lamb(0.1).init({"a.bias": Named(1.0)}))
    assert list(report) == ["trust_ratio/a.bias/0"]


def test_a_gradient_that_is_none_changes_no_other_leafs_rate():
    tx = ox.adamw(ox.by_path({"head": 1.0}, ox.layerwise_decay(1.0, 0.5, layers="h/{}/*")))
    gaps = ONES | {"h": [*ONES["h"][:2], None], "head": None}
    assert_close(tx.update(gaps, tx.init(PARAMS))[0]["h"][:2], first_update(tx, PARAMS, ONES)["h"][:2])


def test_a_named_schedule_can_be_pickled():
    rate = ox.schedule("linear", init_value=1.0, end_value=0.0, transition_steps=4)
    copy = pickle.loads(pickle.dumps(ox.schedule("join_schedules", schedules=[rate, rate], boundaries=[2])))
    assert copy(3) == 0.75
