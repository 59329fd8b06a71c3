"""The warning about leaves that a layout probably misreads, and the arguments that it offers."""

import fnmatch
import json
import re
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen as nn
from flax import nnx

import optax_extras as ox
from optax_extras._engine import Leaves
from support import DATA, ROOT, cpu_mesh, mixed_precision, seven_bytes

pytestmark = pytest.mark.cheap


def shaped(shapes):
    return jax.tree.map(
        lambda shape: jax.ShapeDtypeStruct(tuple(shape), "float32"),
        shapes,
        is_leaf=lambda x: not isinstance(x, dict),
    )


def warnings_of(tx, params):
    with warnings.catch_warnings(record=True, action="always") as caught:
        jax.eval_shape(lambda params: tx.init(params), params)
    assert all(each.category is UserWarning for each in caught)
    return [str(each.message) for each in caught]


def readings(tx, params):
    """For each leaf that holds matrices: its stacked axes and its input axes."""
    leaves, reading = Leaves(params), tx.init.__self__.node.stages[1].reading
    return {leaves.names[index]: found[1:3] for index, (found, *_) in reading.matrices(leaves).items()}


def mended(params, **options):
    """The readings once the warning's last line is pasted. It must name just the leaves that this changes."""
    before = readings(ox.muon(0.1, **options), params)
    (message, *others) = warnings_of(ox.muon(0.1, **options), params) or [""]
    tx = ox.muon(0.1, **options | eval(f"dict({message.rpartition(chr(10))[2]})"))
    assert not others and not warnings_of(tx, params)
    after = readings(tx, params)
    named = {name for names in re.findall(r"^- (.*?): read as", message, re.M) for name in names.split(", ")}
    assert named == {name for name in before | after if before.get(name) != after.get(name)}
    return after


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
def test_a_public_checkpoint_is_read_rightly_or_warned_of(model):
    flat, expected = shaped(CHECKPOINTS[model]), expected_of(model)
    assert mended(flat) == expected
    as_nested = {name.replace(".", "/"): axes for name, axes in expected.items()}
    assert mended(nested(flat, "."), input_axes="torch") == as_nested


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
}


def case(leaves):
    params = shaped(nested({name: shape for name, (shape, _) in leaves.items()}))
    return params, {name: axes for name, (_, axes) in leaves.items() if axes}


@pytest.mark.parametrize("name", DOUBTS)
def test_a_doubt_is_named_and_mended(name):
    params, expected = case(DOUBTS[name])
    assert readings(ox.muon(0.1), params) != expected == mended(params)


def test_the_offer_keeps_what_the_user_has_said():
    params, expected = case(MAXTEXT)
    said = ox.by_path({"*/gate/kernel": None, "*/logits_dense/kernel": (1,), "*/out/kernel": (2,)})
    expected |= {
        "decoder/logits_dense/kernel": ((), (1,)),
        "decoder/layers/self_attention/out/kernel": ((1,), (3,)),
    }
    del expected["decoder/layers/MoeBlock_0/gate/kernel"]
    assert mended(params, stacked=ox.by_path({"decoder/layers/*": (1,)}), input_axes=said) == expected


def test_the_manuals_settings():
    page, namespace = (ROOT / "docs/matrices.md").read_text("utf-8"), {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), namespace)
    params, expected = case(MAXTEXT)
    del expected["decoder/layers/MoeBlock_0/gate/kernel"]
    assert readings(namespace["maxtext"], params) == expected and not warnings_of(
        namespace["maxtext"], params
    )
    for name, model in {
        "llama": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "t5": "google-t5/t5-small",
        "gpt2": "openai-community/gpt2",
    }.items():
        params = shaped(CHECKPOINTS[model])
        assert readings(namespace[name], params) == expected_of(model)
        assert not warnings_of(namespace[name], params)
    assert "3 × (768→768)" in repr(ox.describe(namespace["gpt2"], params))
    table = repr(
        ox.describe(namespace["per_head"], shaped(CHECKPOINTS["HuggingFaceTB/SmolLM2-135M-Instruct"]))
    )
    assert re.search(r"q_proj.* 9 × \(576→64\)", table) and re.search(r"k_proj.* 3 × \(576→64\)", table)
    params = shaped(
        {"blocks": {"attention": {"query": {"kernel": (2, 32, 4, 8)}, "out": {"kernel": (2, 4, 8, 32)}}}}
    )
    table = repr(ox.describe(namespace["per_head_in_flax"], params))
    assert "8 × (32→8)" in table and "2 × (32→32)" in table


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


@pytest.mark.parametrize(
    ("width", "heads", "use_bias"), [(16, 4, True), (16, 4, False), (4, 4, True), (32, 2, False)]
)
def test_ordinary_linen_models_get_no_warning(width, heads, use_bias):
    params = jax.eval_shape(Ordinary(width, heads, use_bias).init, jax.random.key(0), jnp.zeros((1, 4), int))
    assert not warnings_of(ox.muon(0.1), params)


def test_ordinary_nnx_and_equinox_models_get_no_warning():
    def in_nnx():
        rngs = nnx.Rngs(0)
        convolutions = (nnx.Conv(a, b, 3, use_bias=False, rngs=rngs) for a, b in ((8, 16), (16, 8)))
        attention = nnx.MultiHeadAttention(4, 16, decode=False, rngs=rngs)
        return nnx.state(nnx.Sequential(*convolutions, attention, nnx.Linear(16, 3, rngs=rngs)), nnx.Param)

    assert not warnings_of(ox.muon(0.1), nnx.eval_shape(in_nnx))
    key = jax.random.key(0)
    layers = {
        "tokens": eqx.nn.Embedding(50, 8, key=key),
        "features": [eqx.nn.Conv1d(3, 8, 9, key=key), eqx.nn.LayerNorm((8, 5))],
        "attention": eqx.nn.MultiheadAttention(2, 8, key=key),
        "cell": eqx.nn.GRUCell(8, 8, key=key),
        "body": eqx.nn.MLP(8, 8, 32, 2, key=key),
        "output": eqx.nn.Linear(8, 10, key=key),
    }
    assert not warnings_of(ox.muon(0.1, input_axes="torch"), eqx.filter(layers, eqx.is_array))


WRAPPED = {
    "ours": lambda tx: mixed_precision(ox.skip_spikes(tx)),
    "through optax": lambda tx: seven_bytes(optax.chain(optax.clip(1.0), tx)),
    "twice": lambda tx: ox.partition({0: tx, 1: tx}, ox.by_path({"experts": 0}, default=1)),
}


@pytest.mark.parametrize("wrap", WRAPPED.values(), ids=WRAPPED)
def test_init_warns_once_and_describe_takes_notes(wrap):
    tx, params = (
        wrap(ox.muon(0.1)),
        {"experts": jnp.ones((4, 16, 32), jnp.bfloat16), "A_log": jnp.ones((4, 4))},
    )
    with pytest.warns(UserWarning, match="(?s)(?=.*experts)(?=.*A_log)") as caught:
        state = tx.init(params)
    assert [each.filename for each in caught] == [__file__]
    jax.eval_shape(tx.update, params, state, params)
    assert "experts: read as 1 × (64→32), but probably stacked: 4 × (16→32)." in repr(ox.describe(tx, params))


def test_a_shard_is_judged_by_the_whole_leaf():
    spec = jax.P("x")
    init = jax.shard_map(
        lambda w: ox.muon(0.1, shard_axes=spec).init({"experts": w})[-1],
        mesh=cpu_mesh(),
        in_specs=spec,
        out_specs=jax.P(),
    )
    with pytest.warns(UserWarning, match=r"4 × \(16→32\)"):
        jax.eval_shape(init, jnp.ones((4, 16, 32)))


def test_flattening_is_a_mistake():
    params = {"kernel": jnp.ones((4, 4))}
    (message,) = warnings_of(optax.flatten(ox.muon(0.1)), params)
    assert "optax.flatten" in message and message.endswith("input_axes=None")
    assert not warnings_of(optax.flatten(ox.muon(0.1, input_axes=None)), params)


def test_the_wide_matrices_of_numbered_layers_are_no_tables():
    layer = shaped({"up": (2048, 8192), "down": (8192, 2048)})
    assert not warnings_of(ox.muon(0.1), [layer] * 3)
    assert not warnings_of(ox.muon(0.1), {"layer_0": {"w1": layer["up"], "w2": layer["down"]}})
    assert warnings_of(ox.muon(0.1), layer)
