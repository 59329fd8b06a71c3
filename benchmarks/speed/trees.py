"""The parameter trees that are timed."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Shapes = dict[str, tuple[int, ...]]


def transformer(blocks: int, rows: int, width: int = 512) -> Shapes:
    shapes: Shapes = {"embedding": (rows, width)}
    layers = dict.fromkeys(("query", "key", "value", "out"), (width, width))
    layers |= {"up": (width, 4 * width), "down": (4 * width, width)}
    for block in range(blocks):
        for layer, shape in layers.items():
            shapes |= {f"{block}/{layer}/kernel": shape, f"{block}/{layer}/bias": shape[1:]}
        shapes |= {f"{block}/norm{i}/{name}": (width,) for i in range(2) for name in ("scale", "bias")}
    return shapes


def llama(width: int) -> Shapes:
    """The hidden weights of 16 stacked layers, with grouped queries and a gated MLP."""
    layer = dict.fromkeys(("query", "out"), (width, width)) | dict.fromkeys(
        ("key", "value"), (width, width // 4)
    )
    layer |= dict.fromkeys(("gate", "up"), (width, 4 * width)) | {"down": (4 * width, width)}
    return {name: (16, *shape) for name, shape in layer.items()}


def small_leaves(count: int) -> Shapes:
    shapes = [(32, 32), (32,), (32, 64), (64,), (16, 32)]
    return {f"leaf{index}": shapes[index % len(shapes)] for index in range(count)}


TREES = {
    "21M": transformer(4, 16_384),
    "210M": transformer(40, 163_840),
    "168M-wide": transformer(2, 32_768, 2048),
    "150-leaves": small_leaves(150),
    "1500-leaves": small_leaves(1500),
}


@functools.cache
def _noise(seed: int) -> np.ndarray:
    return 0.02 * np.random.default_rng(seed).standard_normal(1_000_003, np.float32)


def filled(shapes: Shapes, dtype: Any, seed: int) -> dict[str, jax.Array]:
    return {name: jnp.array(np.resize(_noise(seed), shape), dtype) for name, shape in shapes.items()}
