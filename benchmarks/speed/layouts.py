"""`trace_layout` beside the tracing alone, on unrolled transformers."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import optax_extras as ox
from benchmarks.speed import trees
from benchmarks.speed.timing import Row, Timed, against, interleave


def _loss(blocks: int, params: dict[str, jax.Array], tokens: jax.Array) -> jax.Array:
    def dense(name: str, x: jax.Array) -> jax.Array:
        return x @ params[f"{name}/kernel"] + params[f"{name}/bias"]

    def norm(name: str, x: jax.Array) -> jax.Array:
        return jax.nn.standardize(x) * params[f"{name}/scale"] + params[f"{name}/bias"]

    x = params["embedding"][tokens]
    for block in range(blocks):
        h = norm(f"{block}/norm0", x)
        heads = (
            dense(f"{block}/{name}", h).reshape(*tokens.shape, 8, -1) for name in ("query", "key", "value")
        )
        x += dense(f"{block}/out", jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape))
        x += dense(f"{block}/down", jax.nn.gelu(dense(f"{block}/up", norm(f"{block}/norm1", x))))
    return jax.nn.logsumexp(x @ params["embedding"].T, -1).mean()


def _timed(trace: Callable[..., Any], blocks: int) -> Timed:
    shapes = trees.transformer(blocks, 16_384).items()
    params = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes}
    tokens = jax.ShapeDtypeStruct((8, 128), jnp.int32)
    # Each call gets a new function, since JAX remembers those that it has traced.
    return Timed(lambda n: [trace(functools.partial(_loss, blocks), params, tokens) for _ in range(n)])


def measure(repeats: int) -> Iterator[Row]:
    for blocks in (6, 63, 630):
        name = f"trace_layout, {len(trees.transformer(blocks, 1)):,} leaves"
        peer = _timed(lambda loss, *arguments: jax.make_jaxpr(loss)(*arguments), blocks)
        times = interleave({name: _timed(ox.trace_layout, blocks), "jax.make_jaxpr": peer}, repeats)
        yield against(name, "jax.make_jaxpr", times)
