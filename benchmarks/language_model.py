"""A transformer with stacked layers in plain JAX, for the cost of a whole training step."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

HEAD_WIDTH = 128


def shapes(layers: int, width: int, vocabulary: int, dtype: str) -> dict[str, Any]:
    each = dict.fromkeys(("query", "key", "value", "out"), (width, width))
    each |= {"up": (width, 4 * width), "down": (4 * width, width), "scales": (2, width)}
    stacked = {name: jax.ShapeDtypeStruct((layers, *shape), dtype) for name, shape in each.items()}
    return {"embedding": jax.ShapeDtypeStruct((vocabulary, width), dtype), "layers": stacked}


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
    x, _ = jax.lax.scan(layer, embedding[tokens[:-1]], params["layers"])
    logits = (jax.nn.standardize(x) @ embedding.T).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[1:]).mean()
