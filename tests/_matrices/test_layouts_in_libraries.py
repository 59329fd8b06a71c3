"""`trace_layout` on the layers of Linen, NNX and Equinox. The readings are model-labelled."""

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn
from flax import nnx

import optax_extras as ox
from optax_extras.flax import nnx_trace_layout
from support.layouts import readings, shaped

pytestmark = [pytest.mark.cheap, pytest.mark.by_version]

KEY = jax.random.key(0)


def weights(layout):
    return {name: text for name, text in readings(layout).items() if text != "no matrix"}


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        x += nn.MultiHeadAttention(2, use_bias=False, name="a")(nn.RMSNorm(name="n")(x))
        return nn.Dense(8, kernel_init=nn.with_partitioning(nn.zeros_init(), (None, None)), name="d")(x), None


class Linen(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = (table := nn.Embed(9, 8, name="e"))(tokens)
        options = {"split_rngs": {"params": True}, "metadata_params": {nn.PARTITION_NAME: None}, "length": 3}
        x = nn.scan(nn.remat(Block), variable_axes={"params": 1}, **options)(name="s")(x, None)[0]
        x = nn.Conv(8, (4,), feature_group_count=8, name="depthwise")(x)
        x = nn.ConvTranspose(6, (2,), transpose_kernel=True, name="up")(x)
        x = nn.RNN(nn.OptimizedLSTMCell(4, name="cell"))(nn.BatchNorm(use_running_average=False)(x))
        x = nn.SpectralNorm(nn.Dense(5, name="spectral"))(x, update_stats=True)
        x = nn.WeightNorm(nn.Dense(8, name="normed"))(x)
        return table.attend(x), nn.SpectralNorm(nn.Dense(2, name="policy"))(x, update_stats=True)


def test_linen():
    variables = jax.eval_shape(Linen().init, KEY, tokens := jnp.zeros((1, 5), int))

    def forward(params, rest):
        return Linen().apply(rest | {"params": params}, tokens, mutable=True)

    assert weights(ox.trace_layout(forward, variables.pop("params"), variables)) == {
        "e/embedding": "table",
        **{f"s/{name}/kernel": "3 × (8→8) on 1" for name in ("a/query", "a/key", "a/value", "a/out", "d")},
        **dict.fromkeys(["s/n/scale", "s/d/bias"], "no matrix on 1"),
        "up/kernel": "1 × (16→6)",
        **{f"cell/i{gate}/kernel": "1 × (6→4)" for gate in "ifgo"},
        **{f"cell/h{gate}/kernel": "1 × (4→4)" for gate in "ifgo"},
        "spectral/kernel": "1 × (4→5)",
        "normed/kernel": "1 × (5→8)",
        "policy/kernel": "head 1 × (8→2)",
    }


class Nnx(nnx.Module):
    def __init__(self, rngs):
        self.proj, self.cell = nnx.LinearGeneral(8, (2, 3), rngs=rngs), nnx.GRUCell(6, 4, rngs=rngs)
        self.stack = nnx.vmap(lambda key: nnx.Linear(4, 4, rngs=nnx.Rngs(key)))(jax.random.split(KEY, 3))
        self.norm, self.dropout = nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        self.head, self.last = nnx.LoRALinear(4, 5, lora_rank=2, rngs=rngs), nnx.Linear(5, 3, rngs=rngs)

    def __call__(self, x, rngs=None):
        x = self.cell(jnp.zeros((len(x), 4)), self.proj(x).reshape(-1, 6))[1]
        x = nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)(x, self.stack)
        return self.last(self.head(self.dropout(self.norm(x), rngs=rngs)))


LORA = {"head/lora/lora_a": "1 × (4→2)", "head/lora/lora_b": "1 × (2→5)"}


def test_nnx_by_its_shapes():
    model = nnx.eval_shape(lambda: Nnx(nnx.Rngs(0)))
    assert weights(nnx_trace_layout(Nnx.__call__, model, shaped((2, 8)))) == LORA | {
        "proj/kernel": "1 × (8→6)",
        "cell/dense_i/kernel": "3 × (6→4)",
        "cell/dense_h/kernel": "3 × (4→4)",
        "stack/kernel": "3 × (4→4) on 0",
        "stack/bias": "no matrix on 0",
        "head/kernel": "1 × (4→5)",
        "last/kernel": "head 1 × (5→3)",
    }


def test_nnx_counts_other_variables_as_frozen_and_changes_nothing():
    model, rngs, x = Nnx(nnx.Rngs(0)), nnx.Rngs(dropout=1), jnp.ones((2, 8))
    before = jax.tree.leaves(nnx.state((model, rngs)))
    layout = nnx_trace_layout(Nnx.__call__, model, x, wrt=nnx.LoRAParam, rngs=rngs)
    assert readings(layout) == LORA
    assert all(a is b for a, b in zip(before, jax.tree.leaves(nnx.state((model, rngs))), strict=True))
    optimizer = nnx.Optimizer(model, ox.muon(0.1, layout=layout), wrt=nnx.LoRAParam)
    assert "1 × (2→5)" in repr(ox.describe(optimizer.tx, nnx.state(model, nnx.LoRAParam)))


def test_equinox():
    layers = {
        "e": eqx.nn.Embedding(9, 8, key=KEY),
        "a": eqx.nn.MultiheadAttention(2, 8, key=KEY),
        "c": eqx.nn.Conv1d(8, 6, 3, key=KEY),
        "r": eqx.nn.LSTMCell(6, 4, key=KEY),
        "m": eqx.nn.MLP(4, 2, 5, 1, key=KEY),
    }

    def forward(model, tokens):
        x = jax.vmap(model["e"])(tokens)
        x = model["c"](model["a"](x, x, x).T).T
        return model["m"](jax.lax.scan(lambda c, x: (model["r"](x, c), None), (jnp.zeros(4),) * 2, x)[0][0])

    layout = ox.trace_layout(
        lambda model, tokens: jax.vmap(lambda row: forward(model, row))(tokens),
        layers,
        jnp.zeros((2, 5), int),
    )
    assert weights(layout) == {
        "e/weight": "table",
        **{f"a/{name}_proj/weight": "1 × (8→8)" for name in ("query", "key", "value", "output")},
        "c/weight": "1 × (24→6)",
        "r/weight_ih": "4 × (6→4)",
        "r/weight_hh": "4 × (4→4)",
        "m/layers/0/weight": "1 × (4→5)",
        "m/layers/1/weight": "head 1 × (5→2)",
    }
    jax.eval_shape(ox.muon(0.1, layout=layout).init, eqx.filter(layers, eqx.is_array))
