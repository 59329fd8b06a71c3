"""Without a layout, `init` refuses the leaves that names probably misread, and no others."""

import fnmatch
import glob
import json
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen as nn
from flax import nnx

import optax_extras as ox
from optax_extras._engine import Leaves
from support import DATA, assert_identical, catalogue, cpu_mesh, first_update, mixed_precision, seven_bytes
from support.layouts import shaped

pytestmark = pytest.mark.cheap


def doubted(tx, params):
    try:
        jax.eval_shape(lambda params: tx.init(params), params)
    except ValueError as error:
        assert "trace_layout" in str(error) and 'layout="names"' in str(error)
        return {name for names in re.findall(r"^- (.*?): it", str(error), re.M) for name in names.split(", ")}
    return set()


def readings(params, **options):
    """For each leaf that holds matrices: its stacked axes and its input axes."""
    leaves, reading = Leaves(params), ox.muon(0.1, **options).init.__self__.node.stages[1].reading
    return {leaves.names[index]: found[1:3] for index, (found, *_) in reading.matrices(leaves).items()}


def assert_doubts_the_misread(params, expected, **options):
    found = readings(params, **options)
    misread = {name for name in found | expected if found.get(name) != expected.get(name)}
    assert doubted(ox.muon(0.1, **options), params) == misread
    assert not doubted(ox.muon(0.1, layout="names", **options), params)
    return misread


# Model-labelled: the leaves of rank 2 or more that take AdamW. Only GPT-2 has its inputs first.
NO_MATRICES = {
    "openai-community/gpt2": ["wte.*", "wpe.*", "*.attn.bias"],
    "google-t5/t5-small": ["shared.weight", "*.relative_attention_bias.weight"],
    "google-bert/bert-base-uncased": ["bert.embeddings.*", "cls.seq_relationship.weight"],
    "google/vit-base-patch16-224": ["*.cls_token", "*.position_embeddings", "classifier.weight"],
    "microsoft/resnet-50": ["classifier.1.weight"],
    "timm/resnet18.a1_in1k": ["fc.weight"],
    "HuggingFaceTB/SmolLM2-135M-Instruct": ["model.embed_tokens.weight"],
    "openai/whisper-tiny": ["*.embed_positions.weight", "*.embed_tokens.weight"],
    "facebook/dinov2-small": ["*_token", "*.position_embeddings"],
    "facebook/wav2vec2-base-960h": ["lm_head.weight", "*.weight_g"],
    "facebook/bart-large-mnli": ["model.shared.weight", "*.embed_positions.weight", "*_head.out_proj.weight"],
}
CHECKPOINTS = json.loads((DATA / "checkpoint_shapes.json").read_text("utf-8"))


def expected_of(model):
    return {
        name: ((), (0,) if "gpt2" in model else tuple(range(1, len(shape))))
        for name, shape in CHECKPOINTS[model].items()
        if len(shape) > 1 and not any(fnmatch.fnmatchcase(name, each) for each in NO_MATRICES[model])
    }


def nested(flat, separator="/"):
    tree = {}
    for name, value in flat.items():
        *modules, last = name.split(separator)
        node = tree
        for module in modules:
            node = node.setdefault(module, {})
        node[last] = value
    return tree


@pytest.mark.parametrize("model", NO_MATRICES)
def test_a_public_checkpoint_is_read_rightly_or_refused(model):
    flat, expected = shaped(CHECKPOINTS[model]), expected_of(model)
    assert_doubts_the_misread(flat, expected)
    as_nested = {name.replace(".", "/"): axes for name, axes in expected.items()}
    assert_doubts_the_misread(nested(flat, "."), as_nested, input_axes="torch")


MAXTEXT = {
    "token_embedder/embedding": ((96, 32), None),
    "decoder/logits_dense/kernel": ((32, 96), None),
    "decoder/decoder_norm/scale": ((32,), None),
    "decoder/layers/pre_self_attention_layer_norm/scale": ((32, 4), None),
    "decoder/layers/self_attention/query/kernel": ((32, 4, 4, 8), ((1,), (0,))),
    "decoder/layers/self_attention/key/kernel": ((32, 4, 2, 8), ((1,), (0,))),
    "decoder/layers/self_attention/qkv_proj/kernel": ((32, 4, 3, 4, 8), ((1,), (0,))),
    "decoder/layers/self_attention/wkv_b/kernel": ((16, 4, 4, 8), ((1,), (0,))),
    "decoder/layers/self_attention/out/kernel": ((4, 4, 8, 32), ((1,), (0, 2))),
    "decoder/layers/mlp/wi_0/kernel": ((32, 4, 64), ((1,), (0,))),
    "decoder/layers/mlp/wo/kernel": ((64, 4, 32), ((1,), (0,))),
    "decoder/layers/MoeBlock_0/gate/kernel": ((32, 4, 8), ((1,), (0,))),
    "decoder/layers/MoeBlock_0/wi_0": ((8, 4, 32, 64), ((0, 1), (2,))),
    "decoder/layers/MoeBlock_0/wo": ((8, 4, 64, 32), ((0, 1), (2,))),
}
BODY, EXPERT, FIRST = {"body/kernel": ((16, 16), ((), (0,)))}, ((0,), (1,)), ((), (0,))
# Each leaf's shape, and how it should be read. The readings are model-labelled.
DOUBTS = {
    **{
        name: {name: ((100, 16), None)}
        for name in ("output.weight", "output_layer.weight", "lm_head.decoder.weight")
    },
    "unknown table": {"tok.weight": ((32000, 4096), None), "final.weight": ((32000, 4096), None)},
    "unknown head": {"Embed_0/embedding": ((50257, 16), None), "Dense_9/kernel": ((16, 50257), None)} | BODY,
    "named head": {"Embed_0/embedding": ((99, 16), None), "output/kernel": ((16, 99), None)} | BODY,
    "no matrices": {"cls": ((1, 1, 16), None), "mixer/A_log": ((32, 16), None), "rel_pos_h": ((7, 4), None)},
    "experts": {"experts": ((4, 16, 32), EXPERT), "other": ((4, 8), FIRST)},
    "mirrored": {"a": ((4, 16, 32), EXPERT), "c": ((4, 32, 16), EXPERT), "b1": ((4, 32), None)} | BODY,
    "routed": {"m/w": ((4, 16, 16), EXPERT), "m/router": ((4, 16), FIRST)},
    "beside a bias": {"a/kernel": ((3, 16, 32), EXPERT), "a/bias": ((3, 32), None)} | BODY,
    "beside a scale": {"h/a/kernel": ((3, 8, 8), EXPERT), "h/n/scale": ((3, 8), None), "h/D": ((3, 8), None)},
    "gated": {"mlp/gating_einsum": ((2, 16, 64), EXPERT), "mlp/linear": ((64, 16), FIRST)},
    "gated experts": {"mlp/w_in": ((8, 2, 16, 64), ((0, 1), (2,))), "mlp/w_out": ((8, 64, 16), EXPERT)},
    "many experts": {"moe/w1": ((32, 16, 64), EXPERT), "moe/router/kernel": ((16, 32), FIRST)},
    "one key head": {"attn/kv_einsum/w": ((2, 1, 64, 16), ((0, 1), (2,)))},
    **{name: {f"{name}/kernel": ((3, 16, 32), EXPERT)} for name in ("ScanB_0/a", "a/Dense_0", "blocks/up")},
    "two-layer classifier": {
        "classifier/0/kernel": ((64, 32), FIRST),
        "classifier/1/kernel": ((32, 10), None),
    },
    "bare scan": {"h/wq": ((2, 16, 16), EXPERT), "h/wo": ((2, 16, 16), EXPERT)} | BODY,
    **{name: {f"{name}/kernel": ((64, 8, 16), FIRST)} for name in ("qkv_proj", "wq", "to_q", "c_attn")},
    "by its bias": {"a/kernel": ((6, 8, 8), FIRST), "a/bias": ((8, 8), None)},
    "torch's window": {"conv.weight": ((64, 32, 3, 3), ((), (1, 2, 3)))},
    "odd names": {'e[0]"*?/experts': ((4, 16, 32), EXPERT), "e0/x/kernel": ((4, 8), FIRST)},
    "MaxText": MAXTEXT,
    "last of several": {"Dense_0/kernel": ((8, 16), FIRST), "Dense_1/kernel": ((16, 10), None)},
    "bare and numbered": {"w1": ((8, 16), FIRST), "w2": ((16, 10), None)},
    "pairs": {"0/0": ((8, 16), FIRST), "0/1": ((16,), None), "1/0": ((16, 10), None)},
    "Haiku's numbers": {"mlp/linear/w": ((8, 16), FIRST), "mlp/linear_1/w": ((16, 32), None)},
    "two towers": {
        f"Dense_{n}/kernel": (shape, None if n % 2 else FIRST)
        for n, shape in enumerate([(8, 16), (16, 2), (8, 16), (16, 1)])
    },
    "logits beside a table": {"embed/w": ((99, 16), None), "to_logits/w": ((16, 99), None)},
    "logits": {"action_logits/kernel": ((16, 2), None)} | BODY,
    "depthwise": {"depthwise_conv/kernel": ((4, 1, 64), None)},
    "Mamba": {"m/in_proj/kernel": ((64, 128), FIRST), "m/conv1d/kernel": ((4, 1, 64), None)},
    "outputs first": {"c_fc/kernel": ((32, 8), ((), (1,))), "c_fc/bias": ((32,), None)},
}


def case(leaves):
    params = shaped(nested({name: shape for name, (shape, _) in leaves.items()}))
    return params, {name: axes for name, (_, axes) in leaves.items() if axes}


@pytest.mark.parametrize("name", DOUBTS)
def test_a_doubt_is_refused_until_options_describe_the_leaf(name):
    params, expected = case(DOUBTS[name])
    misread = assert_doubts_the_misread(params, expected)
    stacked, input_axes = ({}, {})
    for leaf in misread:
        stack, inputs = expected.get(leaf, ((), None))
        stacked[glob.escape(leaf)] = stack
        input_axes[glob.escape(leaf)] = inputs and tuple(a - sum(b < a for b in stack) for a in inputs)
    options = {"stacked": ox.by_path(stacked), "input_axes": ox.by_path(input_axes)}
    assert misread and not assert_doubts_the_misread(params, expected, **options)


class Elementwise(ox.Rule):
    elementwise = True

    def step(self, t, g):
        return g


class ByLayer(Elementwise):
    elementwise = False


STACKS = {"h/a/kernel", "h/n/scale", "h/D"}
TORCH = {"conv.weight"}
# The leaves that each refuses of a stack, of a model with an unnamed head, and of one of PyTorch's.
CONCERNS = {
    "muon": (ox.muon(0.1), {"h/a/kernel", "h/D"}, {"Dense_1/kernel"}, TORCH),
    "scale_by_muon": (ox.scale_by_muon(), {"h/a/kernel", "h/D"}, {"Dense_1/kernel"}, TORCH),
    "matrix rule": (catalogue.matrix_rule(0.1), {"h/a/kernel", "h/D"}, {"Dense_1/kernel"}, TORCH),
    "muon without matrices": (ox.muon(0.1, input_axes=None), set(), set(), set()),
    "lamb": (ox.lamb(0.1), STACKS, set(), set()),
    "lamb, told": (ox.lamb(0.1, stacked=0), set(), set(), set()),
    "lamb, masked": (ox.lamb(0.1, trust_ratio_mask=False), set(), set(), set()),
    "ralars": (ox.ralars(0.1), STACKS, set(), set()),
    "trust ratio": (ox.scale_by_lamb_trust_ratio(), STACKS, set(), set()),
    "soap": (ox.soap(0.1), STACKS, set(), set()),
    "rule by layer": (ox.register("by_layer", ByLayer)(0.1), STACKS, set(), set()),
    "elementwise rule": (ox.register("by_element", Elementwise)(0.1), set(), set(), set()),
    "adahessian": (ox.adahessian(0.1), {"h/a/kernel", "h/D"}, set(), TORCH),
    "adahessian without a mean": (ox.adahessian(0.1, average_axes=None), set(), set(), set()),
    "adamw": (ox.adamw(0.1, weight_decay=0.1), set(), set(), set()),
    "adamw, weights only": (ox.adamw(0.1, weight_decay=0.1, mask=ox.weights_only), {"h/D"}, set(), set()),
    "adamw without decay": (ox.adamw(0.1, mask=ox.weights_only), set(), set(), set()),
}


@pytest.mark.parametrize("name", CONCERNS)
def test_an_optimizer_refuses_only_what_would_change_its_step(name):
    tx, *expected = CONCERNS[name]
    models = (case(DOUBTS[model])[0] for model in ("beside a scale", "last of several", "torch's window"))
    assert [doubted(tx, params) for params in models] == expected


class Ordinary(nn.Module):
    width: int
    heads: int
    use_bias: bool

    @nn.compact
    def __call__(self, tokens):
        x, bias = nn.Embed(100, self.width)(tokens), {"use_bias": self.use_bias}
        x += self.param("pos_embedding", nn.zeros_init(), (1, 4, self.width))
        x = nn.MultiHeadAttention(self.heads, normalize_qk=True, **bias)(nn.LayerNorm()(x))
        x = nn.Conv(self.width, (4,), **bias)(nn.Conv(24, (4,), **bias)(x))
        x = nn.MultiHeadAttention(self.heads, **bias)(x, x[..., :3])
        x = nn.Conv(self.width, (4,), name="up_0", **bias)(nn.Conv(24, (4,), name="down_0", **bias)(x))
        image = nn.Conv(8, (3, 3), name="up", **bias)(x[..., None])
        image = nn.ConvTranspose(3, (3, 3), transpose_kernel=True, **bias)(nn.GroupNorm(2)(image))
        x = nn.RNN(nn.LSTMCell(8))(nn.Dense(16384, name="fc", **bias)(image.reshape(1, 4, -1)))
        return nn.Dense(100)(x), nn.Dense(1, name="output")(x)


def ordinary(width=16, heads=4, use_bias=True):
    return jax.eval_shape(Ordinary(width, heads, use_bias).init, jax.random.key(0), jnp.zeros((1, 4), int))


@pytest.mark.parametrize("sizes", [(16, 4, True), (16, 4, False), (4, 4, True), (32, 2, False)])
@pytest.mark.parametrize("make", [ox.muon, ox.lamb, ox.adahessian])
def test_ordinary_linen_models_need_nothing(make, sizes):
    assert not doubted(make(0.1, weight_decay=0.1, mask=ox.weights_only), ordinary(*sizes))


NOT_EVIDENCE = {
    "no head": {"Dense_0/kernel": (8, 8), "Dense_1/kernel": (8, 8)},
    "one dense layer": {"Conv_0/kernel": (3, 3, 1, 8), "Dense_0/kernel": (32, 10)},
    "a named head": {"Dense_0/kernel": (8, 16), "Dense_1/kernel": (16, 12), "head/kernel": (12, 3)},
    "a concatenation": {"Dense_0/kernel": (8, 16), "Dense_1/kernel": (16, 12), "head/kernel": (20, 3)},
    "fused": {
        "Dense_0/kernel": (8, 24),
        "Dense_1/kernel": (8, 8),
        "Dense_2/kernel": (8, 16),
        "head/w": (8, 3),
    },
    "mirrored convolutions": {"down/w": (3, 3, 8, 16), "up/w": (3, 3, 16, 8)},
    "many pixels": {"fc/w": (12544, 128), "fc/b": (128,), "head/w": (128, 10)},
    "a convolution in an MLP": {"ffn/0/kernel": (3, 8, 8), "ffn/0/bias": (8,)},
    "wide": {f"{n}/{name}": s for n in "01" for name, s in [("up", (2048, 8192)), ("down", (8192, 2048))]},
}


@pytest.mark.parametrize("name", NOT_EVIDENCE)
def test_what_is_no_evidence_stays_none_when_leaves_are_hidden(name):
    params = shaped(nested(NOT_EVIDENCE[name]))
    for hidden in ["", *NOT_EVIDENCE[name]]:
        rule = ox.by_path({hidden: True} if hidden else {}, default=False)
        shown = jax.tree.map(lambda flag: not flag, rule.resolve(params))
        assert not doubted(ox.freeze(ox.muon(0.1), rule), params)
        assert not doubted(optax.masked(ox.muon(0.1), shown), params)


def test_ordinary_nnx_and_equinox_models_need_nothing():
    def in_nnx():
        rngs = nnx.Rngs(0)
        convolutions = (nnx.Conv(a, b, 3, use_bias=False, rngs=rngs) for a, b in ((8, 16), (16, 8)))
        attention = nnx.MultiHeadAttention(4, 16, decode=False, rngs=rngs)
        return nnx.state(nnx.Sequential(*convolutions, attention, nnx.Linear(16, 3, rngs=rngs)), nnx.Param)

    assert not doubted(ox.muon(0.1), nnx.eval_shape(in_nnx))
    key = jax.random.key(0)
    layers = {
        "tokens": eqx.nn.Embedding(50, 8, key=key),
        "features": [eqx.nn.Conv1d(3, 8, 9, key=key), eqx.nn.LayerNorm((8, 5))],
        "attention": eqx.nn.MultiheadAttention(2, 8, key=key),
        "cell": eqx.nn.GRUCell(8, 8, key=key),
        "body": eqx.nn.MLP(8, 8, 32, 2, key=key),
        "output": eqx.nn.Linear(8, 10, key=key),
    }
    assert not doubted(ox.muon(0.1), eqx.filter(layers, eqx.is_array))


def test_equinox_says_that_outputs_come_first_but_only_of_its_layers():
    params = eqx.nn.Conv1d(3, 8, 5, use_bias=False, key=jax.random.key(0))

    def step(**options):
        return first_update(ox.adahessian(0.1, **options), params, params, hessian_diag=params).weight

    assert_identical(step(), step(average_axes=(2,)))
    assert_identical(step(layout="names"), step(average_axes=(0,)))

    class Own(eqx.Module):
        weight: jax.Array
        bias: jax.Array | None

    assert doubted(ox.muon(0.1), Own(jnp.ones((4, 8)), None)) == {"weight"}
    assert not doubted(ox.muon(0.1), own := Own(jnp.ones((4, 8)), jnp.ones(8)))
    assert readings(own) == {"weight": ((), (0,))}


def test_frozen_or_described_vectors_still_reveal_their_stack():
    params, _ = case(DOUBTS["beside a bias"])
    assert doubted(ox.freeze(ox.lamb(0.1), ox.by_path({"*bias": True})), params) == {"a/kernel"}
    assert doubted(ox.lamb(0.1, stacked=ox.by_path({"*bias": 1})), params) == {"a/kernel"}


WRAPPED = {
    "ours": lambda tx: mixed_precision(ox.skip_spikes(tx)),
    "through optax": lambda tx: seven_bytes(optax.chain(optax.clip(1.0), tx)),
    "partition": lambda tx: ox.partition({0: tx, 1: optax.sgd(1.0)}, ox.by_path({"a": 1}, default=0)),
    "freeze": lambda tx: ox.freeze(tx, ox.by_path({"a": True, "w1": True})),
    "masked": lambda tx: optax.masked(tx, {"a": True, "w1": False, "w2": True}),
}


@pytest.mark.parametrize("wrap", WRAPPED.values(), ids=WRAPPED)
def test_a_wrapper_hides_no_doubt_and_describe_still_prints(wrap):
    params = shaped({"a": (8, 8), "w1": (8, 16), "w2": (16, 3)})
    tx = wrap(ox.muon(0.1))
    assert re.search(
        r"(?s)w2 .*`init` refuses.*- w2: it may be an output head", repr(ox.describe(tx, params))
    )
    assert doubted(tx, params) == {"w2"}


def test_a_shard_is_judged_by_the_whole_leaf():
    spec = jax.P("x")
    init = jax.shard_map(
        lambda w: ox.muon(0.1, shard_axes=spec).init({"experts": w})[-1],
        mesh=cpu_mesh(),
        in_specs=spec,
        out_specs=jax.P(),
    )
    with pytest.raises(ValueError, match="experts: it may be a stack"):
        jax.eval_shape(init, jnp.ones((4, 16, 32)))


def test_flattening_is_a_mistake():
    params = {"kernel": jnp.ones((4, 4))}
    with pytest.raises(ValueError, match=r"optax\.flatten"):
        optax.flatten(ox.muon(0.1)).init(params)
    assert not doubted(optax.flatten(ox.muon(0.1, input_axes=None)), params)
