"""The largest transformer whose whole training step fits one 80 GB card, by the compiler's plan."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import optax_extras as ox
from benchmarks import language_model, reporting, whole_step
from benchmarks.plan import whole_steps
from benchmarks.speed.optimizers import MATCHES, OPTIONS, SMALL, six_bytes

CARD = 80e9
WIDTH, VOCABULARY, CONTEXT = 4096, 32_768, 2048


class Recipe(NamedTuple):
    tx: optax.GradientTransformation
    dtype: str = "bfloat16"
    unrolled: bool = False

    def shapes(self, layers: int) -> dict[str, Any]:
        return language_model.shapes(layers, WIDTH, VOCABULARY, self.dtype, self.unrolled)

    def memory(self, layers: int) -> int:
        step = whole_step.training_step(self.tx, language_model.loss)
        tokens = jax.ShapeDtypeStruct((CONTEXT + 1,), jnp.int32)
        return whole_steps.memory(step, self.tx, self.shapes(layers), tokens)


_GUARDED = SMALL["adamw, 7 bytes, clipped and guarded"].ours
RECIPES = {
    "optax.adamw, float32 weights": Recipe(MATCHES["adamw"].peer, "float32"),
    "optax.adamw, float32 weights, bfloat16 `mu`": Recipe(
        optax.adamw(**OPTIONS, mu_dtype=jnp.bfloat16), "float32"
    ),
    "optax.adamw, all in bfloat16": Recipe(MATCHES["adamw"].peer),
    "7 bytes, clipped and guarded": Recipe(_GUARDED),
    "7 bytes, clipped and guarded, bfloat16 sums": Recipe(ox.accumulate(_GUARDED, 4, dtype=jnp.bfloat16)),
    "6 bytes": Recipe(SMALL["adamw, 6 bytes"].ours),
    "6 bytes, a clip for each leaf, unrolled": Recipe(six_bytes(whole_step.BY_LEAF), unrolled=True),
}


def deepest(recipe: Recipe) -> tuple[int, int]:
    """The layers that fit, and their bytes. A deep unrolled model compiles for minutes, so guess first."""
    needed = functools.cache(recipe.memory)
    each = (needed(8) - needed(4)) / 4
    layers = 8 + int((CARD - needed(8)) // each)
    layers += int((CARD - needed(layers)) // each)
    while needed(layers) > CARD:
        layers -= 1
    return layers, needed(layers)


def main() -> None:
    rows = []
    for name, recipe in RECIPES.items():
        layers, needed = deepest(recipe)
        rows.append(
            [name, layers, f"{optax.tree.size(recipe.shapes(layers)) / 1e9:.1f}B", f"{needed / 1e9:.1f}"]
        )
        print(*rows[-1], sep="  ", flush=True)
    title = f"The deepest transformer of width {WIDTH} that trains on {CONTEXT} tokens in 80 GB"
    reporting.print_table(title, ["Recipe", "Layers", "Parameters", "GB"], rows)
