"""Pretrains a small mixture-of-experts language model with Muon and with AdamW, on a mesh of three axes.

python examples/pretrain_moe.py                      on eight devices, which a CPU pretends to be
python examples/pretrain_moe.py --mesh 1 1 1 --tune  tries the same learning rates for both

The layers are scanned on axis 1, as in MaxText. The text is the help that ships with Python.
"""

import argparse
import functools
import itertools
import math
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from jax import P

import optax_extras as ox

WIDTH, LAYERS, HEADS, KEY_HEADS, EXPERTS, HIDDEN = 64, 2, 8, 2, 4, 128
BYTES, LENGTH, BATCH = 256, 32, 16
SPECS = ox.by_path(
    {
        "*/qkv/kernel": P("fsdp", None, "tensor"),
        "*/out/kernel": P("tensor", None, None, "fsdp"),
        "*/experts/up": P("expert", None, "fsdp", "tensor"),
        "*/experts/down": P("expert", None, "tensor", "fsdp"),
    },
    default=P(),
)
BY_ROWS = P("fsdp")
# The peak learning rates of the hidden matrices and of the other leaves, as --tune found them.
RATES = {"adamw": (0.01, 0.1), "muon": (0.01, 0.03)}
GRID = list(itertools.product((0.003, 0.01, 0.03), (0.01, 0.03, 0.1, 0.3)))


def muon(rate: optax.Schedule, other_rate: optax.Schedule) -> optax.GradientTransformation:
    params = jax.eval_shape(init, jax.random.key(0))
    layout = ox.trace_layout(loss, params, jax.ShapeDtypeStruct((BATCH, LENGTH + 1), jnp.int32))
    return ox.muon(
        rate, adam_learning_rate=other_rate, weight_decay=0.1, mask=ox.weights_only, max_grad_norm=1.0,
        layout=layout, shard_axes=SPECS,
    )  # fmt: skip


def adamw(rate: optax.Schedule, other_rate: optax.Schedule) -> optax.GradientTransformation:
    rates = ox.by_path(
        dict.fromkeys(["*/qkv/*", "*/out/*", "*/router/*", "*/experts/*"], rate), default=other_rate
    )
    return ox.adamw(rates, b2=0.95, weight_decay=0.1, mask=ox.weights_only, max_grad_norm=1.0)


class Experts(nn.Module):
    """For brevity every expert sees every token, and those that were not chosen get a weight of 0."""

    @nn.compact
    def __call__(self, x: jax.Array, weights: jax.Array) -> jax.Array:
        init = nn.initializers.lecun_normal(batch_axis=0)
        up = self.param("up", init, (EXPERTS, WIDTH, HIDDEN))
        down = self.param("down", init, (EXPERTS, HIDDEN, WIDTH))
        hidden = nn.gelu(jnp.einsum("btw,ewh->bteh", x, up)) * weights[..., None]
        return jnp.einsum("bteh,ehw->btw", hidden, down)


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, _: None) -> tuple[jax.Array, None]:
        x = jax.lax.with_sharding_constraint(x, BY_ROWS)
        dense = functools.partial(nn.DenseGeneral, use_bias=False)
        fused = dense((HEADS + 2 * KEY_HEADS, WIDTH // HEADS), name="qkv")(nn.RMSNorm()(x))
        query, key, value = jnp.split(fused, [HEADS, HEADS + KEY_HEADS], -2)
        x += dense(WIDTH, (-2, -1), name="out")(
            jax.nn.dot_product_attention(query, key, value, is_causal=True)
        )
        normed = nn.RMSNorm()(x)
        scores = dense(EXPERTS, name="router")(normed)
        is_top_two = scores >= jax.lax.top_k(scores, 2)[0][..., 1:]
        return x + Experts(name="experts")(normed, nn.softmax(scores, where=is_top_two)), None


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(BYTES, WIDTH)(tokens) + nn.Embed(LENGTH, WIDTH)(jnp.arange(LENGTH))
        layers = nn.scan(Layer, variable_axes={"params": 1}, split_rngs={"params": True}, length=LAYERS)
        x = jax.lax.with_sharding_constraint(layers(name="layers")(x, None)[0], BY_ROWS)
        return nn.Dense(BYTES, use_bias=False, name="lm_head")(nn.RMSNorm()(x))


def init(key: jax.Array) -> Any:
    return Transformer().init(key, jnp.zeros((BATCH, LENGTH), int))["params"]


@jax.jit
def loss(params: Any, tokens: jax.Array) -> jax.Array:
    logits = Transformer().apply({"params": params}, tokens[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


@functools.cache
def windows() -> tuple[np.ndarray, np.ndarray]:
    """For training and for validation. The topics repeat paragraphs, and each is kept once."""
    paragraphs = sorted({paragraph for topic in topics.values() for paragraph in topic.split("\n\n")})
    np.random.default_rng(0).shuffle(paragraphs)
    text = np.frombuffer("\n\n".join(paragraphs).encode(), np.uint8).astype(np.int32)
    training, validation = (
        np.lib.stride_tricks.sliding_window_view(part, LENGTH + 1)
        for part in np.split(text, [len(text) * 9 // 10])
    )
    return training, validation[np.linspace(0, len(validation) - 1, 512, dtype=int)]


def train(make: Callable[..., Any], rates: tuple[float, float], steps: int, seed: int) -> float:
    """The validation loss at the end."""
    tx = make(*(optax.warmup_cosine_decay_schedule(0, peak, steps // 10, steps) for peak in rates))
    key, (training, validation) = jax.random.key(seed), windows()
    params = jax.jit(init, out_shardings=SPECS.resolve(jax.eval_shape(init, key)))(key)
    state, generator = tx.init(params), np.random.default_rng(seed)

    @functools.partial(
        jax.jit, donate_argnums=(0, 1), out_shardings=jax.tree.map(lambda x: x.sharding, (params, state))
    )
    def step(params: Any, state: Any, tokens: jax.Array) -> tuple[Any, Any]:
        updates, state = tx.update(jax.grad(loss)(params, tokens), state, params)
        return optax.apply_updates(params, updates), state

    for _ in range(steps):
        tokens = jax.device_put(training[generator.integers(len(training), size=BATCH)], BY_ROWS)
        params, state = jax.block_until_ready(step(params, state, tokens))
    return float(loss(params, jax.device_put(validation, BY_ROWS)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--steps", type=int, default=600)
    add("--seed", type=int, default=1)
    add(
        "--mesh",
        type=int,
        nargs=3,
        choices=(1, 2, 4),
        default=(2, 2, 2),
        metavar=("FSDP", "EXPERT", "TENSOR"),
    )
    add("--tune", action="store_true", help="try a grid of learning rates")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    jax.config.update("jax_num_cpu_devices", devices := math.prod(options.mesh))
    if devices > jax.device_count():
        parser.error(
            f"the mesh needs {devices} devices, and there are {jax.device_count()}. Pass a smaller --mesh"
        )
    jax.set_mesh(jax.make_mesh(options.mesh, ("fsdp", "expert", "tensor"), (jax.sharding.AxisType.Auto,) * 3))
    constant = optax.constant_schedule(1.0)
    print(ox.describe(muon(constant, constant), jax.eval_shape(init, jax.random.key(0))), end="\n\n")
    for make in (adamw, muon):
        for rates in GRID if options.tune else [RATES[make.__name__]]:
            final = train(make, rates, options.steps, options.seed)
            print(f"{make.__name__} at learning rates {rates}: validation loss {final:.3f}", flush=True)


if __name__ == "__main__":
    main()
