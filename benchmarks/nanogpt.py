"""nanoGPT's model and its character-level task, in Flax. The settings are Andrej Karpathy's."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

from benchmarks import study


class Size(NamedTuple):
    layers: int
    heads: int
    width: int
    context: int
    batch: int
    steps: int
    dropout: float = 0.0


class GPT(nn.Module):
    """It has no biases, and its head is its embedding table."""

    vocabulary: int
    size: Size

    @nn.compact
    def __call__(self, tokens: jax.Array, train: bool = False) -> jax.Array:
        layers, heads, width, context, *_ = self.size
        normal, residual = (nn.initializers.normal(0.02 / math.sqrt(n)) for n in (1, 2 * layers))
        dense = functools.partial(nn.DenseGeneral, use_bias=False, kernel_init=normal)
        norm = functools.partial(nn.LayerNorm, 1e-5, use_bias=False)
        drop = nn.Dropout(self.size.dropout, deterministic=not train)
        table = nn.Embed(self.vocabulary, width, embedding_init=normal, name="tokens")
        positions = nn.Embed(context, width, embedding_init=normal, name="positions")

        # One row for each token: XLA's CPU products are fastest on plain matrices.
        x = drop(table(tokens) + positions(jnp.arange(context))).reshape(-1, width)
        for layer in range(layers):
            qkv = dense((3, width), name=f"qkv_{layer}")(norm()(x))
            q, k, v = qkv.reshape(-1, context, 3, heads, width // heads).transpose(2, 0, 3, 1, 4)
            scores = q @ k.mT / math.sqrt(width // heads)
            attention = drop(nn.softmax(jnp.where(np.tri(context, dtype=bool), scores, -jnp.inf)))
            mixed = (attention @ v).swapaxes(1, 2).reshape(x.shape)
            x += drop(dense(width, kernel_init=residual, name=f"out_{layer}")(mixed))
            hidden = nn.gelu(dense(4 * width, name=f"up_{layer}")(norm()(x)), approximate=False)
            x += drop(dense(width, kernel_init=residual, name=f"down_{layer}")(hidden))
        return table.attend(norm()(x)).reshape(*tokens.shape, -1)


def problem(text: str, size: Size) -> study.Problem:
    """The last tenth of `text` is for validation. There is no test set."""
    alphabet, ids = np.unique(list(text), return_inverse=True)
    train, validation = map(jnp.asarray, np.split(ids, [len(ids) * 9 // 10]))
    model = GPT(len(alphabet), size)

    def windows(split: jax.Array, starts: jax.Array) -> jax.Array:
        return split[starts[:, None] + jnp.arange(size.context + 1)]

    def batch(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        starts_key, dropout_key = jax.random.split(key)
        starts = jax.random.randint(starts_key, (size.batch,), 0, len(train) - size.context)
        return windows(train, starts), dropout_key

    def loss(params: Any, batch: tuple[jax.Array, Any]) -> tuple[jax.Array, jax.Array]:
        tokens, key = batch
        logits: Any = model.apply(params, tokens[:, :-1], key is not None, rngs=key)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean(), logits

    def validate(params: Any) -> jax.Array:
        count = (len(validation) - 1) // size.context // size.batch * size.batch
        batches = windows(validation, size.context * jnp.arange(count)).reshape(
            count // size.batch, size.batch, -1
        )
        return jax.lax.map(lambda tokens: loss(params, (tokens, None))[0], batches).mean()

    def init(key: jax.Array) -> Any:
        return model.init(key, jnp.zeros((1, size.context), int))

    return study.Problem(init, batch, loss, validate, lambda _: jnp.float32(np.nan), size.steps)
