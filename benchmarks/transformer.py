"""A character-level transformer on text that ships with CPython."""

from pydoc_data.topics import topics
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

from benchmarks import study


class Size(NamedTuple):
    context: int
    width: int
    layers: int
    heads: int
    batch: int


SMALL = Size(32, 48, 2, 2, 16)


class Transformer(nn.Module):
    vocabulary: int
    size: Size = SMALL

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        context, width, layers, heads, *_ = self.size
        x = nn.Embed(self.vocabulary, width)(tokens) + nn.Embed(context, width)(jnp.arange(context))
        for _ in range(layers):
            x += nn.MultiHeadAttention(heads)(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
            x += nn.Dense(width)(nn.gelu(nn.Dense(4 * width)(nn.LayerNorm()(x))))
        return nn.Dense(self.vocabulary)(nn.LayerNorm()(x))


def text() -> str:
    """The language's help topics. They repeat one another's paragraphs, which would leak between splits."""
    paragraphs = sorted({paragraph for topic in topics.values() for paragraph in topic.split("\n\n")})
    np.random.default_rng(0).shuffle(paragraphs)
    return "\n\n".join(paragraphs)


def language_modelling(steps: int, size: Size = SMALL) -> study.Problem:
    alphabet, ids = np.unique(list(text()), return_inverse=True)
    train, validation, test = map(jnp.asarray, np.split(ids, [len(ids) * 8 // 10, len(ids) * 9 // 10]))
    model = Transformer(len(alphabet), size)

    def windows(split: jax.Array, starts: jax.Array) -> jax.Array:
        return split[starts[:, None] + jnp.arange(size.context + 1)]

    def loss(params: Any, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits = model.apply(params, tokens[:, :-1]).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean(), logits

    def held_out(split: jax.Array) -> Any:
        tokens = windows(split, jnp.linspace(0, len(split) - size.context - 1, 128, dtype=int))
        return lambda params: loss(params, tokens)[0]

    return study.Problem(
        lambda key: model.init(key, jnp.zeros((1, size.context), int)),
        lambda key: windows(train, jax.random.randint(key, (size.batch,), 0, len(train) - size.context)),
        loss,
        held_out(validation),
        held_out(test),
        steps,
    )
