"""A transformer with scanned or unrolled layers in plain JAX, for the cost of a whole training step."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

HEAD_WIDTH = 128


def shapes(layers: int, width: int, vocabulary: int, dtype: str, unrolled: bool = False) -> dict[str, Any]:
    each = dict.fromkeys(("query", "key", "value", "out"), (width, width))
    each |= {"up": (width, 4 * width), "down": (4 * width, width), "scales": (2, width)}
    leading = () if unrolled else (layers,)
    weights = {name: jax.ShapeDtypeStruct((*leading, *shape), dtype) for name, shape in each.items()}
    embedding = jax.ShapeDtypeStruct((vocabulary, width), dtype)
    return {"embedding": embedding, "layers": [weights] * layers if unrolled else weights}


@jax.checkpoint
def layer(x: jax.Array, weights: dict[str, jax.Array]) -> tuple[jax.Array, None]:
    weights = optax.tree.cast(weights, x.dtype)
    normed = jax.nn.standardize(x) * weights["scales"][0]
    heads = [(normed @ weights[name]).reshape(len(x), -1, HEAD_WIDTH) for name in ("query", "key", "value")]
    x += jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape) @ weights["out"]
    normed = jax.nn.standardize(x) * weights["scales"][1]
    return x + jax.nn.gelu(normed @ weights["up"]) @ weights["down"], None


def loss(params: dict[str, Any], tokens: jax.Array) -> jax.Array:
    """All recipes compute in bfloat16, and recompute each layer in the backward pass."""
    embedding = params["embedding"].astype(jnp.bfloat16)
    x, layers = embedding[tokens[:-1]], params["layers"]
    if isinstance(layers, list):
        x = functools.reduce(lambda x, weights: layer(x, weights)[0], layers, x)
    else:
        x, _ = jax.lax.scan(layer, x, layers)
    logits = (jax.nn.standardize(x) @ embedding.T).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[1:]).mean()
