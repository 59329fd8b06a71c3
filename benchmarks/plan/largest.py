"""The largest transformer whose whole training step fits one 80 GB card, by the compiler's plan."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from benchmarks import language_model, reporting
from benchmarks.plan import h100
from benchmarks.speed.optimizers import MATCHES, SMALL

CARD = 80e9
WIDTH, VOCABULARY, CONTEXT = 4096, 32_768, 2048
RECIPES = {
    "optax.adamw, float32 weights": (MATCHES["adamw"].peer, "float32"),
    "adamw, 7 bytes": (SMALL["adamw, 7 bytes"].ours, "bfloat16"),
    "adamw, 7 bytes, clipped and guarded": (SMALL["adamw, 7 bytes, clipped and guarded"].ours, "bfloat16"),
    "adamw, 6 bytes": (SMALL["adamw, 6 bytes"].ours, "bfloat16"),
}


def shapes(layers: int, dtype: str) -> dict[str, Any]:
    return language_model.shapes(layers, WIDTH, VOCABULARY, dtype)


def memory(tx: optax.GradientTransformation, dtype: str, layers: int) -> int:
    def step(params: Any, state: Any, tokens: jax.Array) -> Any:
        updates, state = tx.update(jax.grad(language_model.loss)(params, tokens), state, params)
        return optax.apply_updates(params, updates), state

    params, tokens = shapes(layers, dtype), jax.ShapeDtypeStruct((CONTEXT + 1,), jnp.int32)
    inputs = h100.placed((params, jax.eval_shape(tx.init, params), tokens), h100.mesh(1))
    return h100.plan(step, *inputs, donate_argnums=(0, 1)).memory


def main() -> None:
    rows = []
    for name, (tx, dtype) in RECIPES.items():
        needed = functools.cache(functools.partial(memory, tx, dtype))
        # A plan takes half a minute, so start from what the layers alone would hold.
        one = shapes(1, dtype)["layers"]
        each = sum(
            leaf.size * leaf.dtype.itemsize
            for leaf in jax.tree.leaves((one, one, jax.eval_shape(tx.init, one)))
        )
        layers = int(CARD // each)
        layers += int((CARD - needed(layers)) // each)
        while needed(layers + 1) <= CARD:
            layers += 1
        while needed(layers) > CARD:
            layers -= 1
        size = optax.tree.size(shapes(layers, dtype))
        rows.append([name, layers, f"{size / 1e9:.1f}B", f"{needed(layers) / 1e9:.1f}"])
        print(*rows[-1], sep="  ", flush=True)
    title = f"The deepest transformer of width {WIDTH} that trains on {CONTEXT} tokens in 80 GB"
    reporting.print_table(title, ["Recipe", "Layers", "Parameters", "GB"], rows)
