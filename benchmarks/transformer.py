"""A character-level transformer on the documentation that ships with CPython."""

import functools
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

import optax_extras as ox
from benchmarks import reporting, study

CONTEXT, WIDTH, LAYERS, BATCH, STEPS = 32, 48, 2, 16, 1000
SHRINK = 3e-4
# Adan and AdamW again, each with the other's momentum, to tell the algorithm from its default.
CONTESTANTS = study.CONTESTANTS | {
    "adan, b1=0.9": study.Contestant(functools.partial(ox.adan, b1=0.9), 0.1),
    "adamw, b1=0.98": study.Contestant(functools.partial(ox.adamw, b1=0.98), 0.03),
}


class Transformer(nn.Module):
    vocabulary: int

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(self.vocabulary, WIDTH)(tokens) + nn.Embed(CONTEXT, WIDTH)(jnp.arange(CONTEXT))
        for _ in range(LAYERS):
            x += nn.MultiHeadAttention(2)(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
            x += nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x))))
        return nn.Dense(self.vocabulary)(nn.LayerNorm()(x))


def language_modelling(steps: int) -> study.Problem:
    # Topics repeat one another's paragraphs, which would leak from one split into the next.
    paragraphs = sorted({paragraph for topic in topics.values() for paragraph in topic.split("\n\n")})
    np.random.default_rng(0).shuffle(paragraphs)
    alphabet, text = np.unique(list("\n\n".join(paragraphs)), return_inverse=True)
    train, validation, test = map(jnp.asarray, np.split(text, [len(text) * 8 // 10, len(text) * 9 // 10]))
    model = Transformer(len(alphabet))

    def windows(split: jax.Array, starts: jax.Array) -> jax.Array:
        return split[starts[:, None] + jnp.arange(CONTEXT + 1)]

    def loss(params: Any, tokens: jax.Array) -> jax.Array:
        logits = model.apply(params, tokens[:, :-1]).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    def held_out(split: jax.Array) -> Any:
        tokens = windows(split, jnp.linspace(0, len(split) - CONTEXT - 1, 128, dtype=int))
        return lambda params: loss(params, tokens)

    return study.Problem(
        lambda key: model.init(key, jnp.zeros((1, CONTEXT), int)),
        lambda key: windows(train, jax.random.randint(key, (BATCH,), 0, len(train) - CONTEXT)),
        loss,
        held_out(validation),
        held_out(test),
        steps,
    )


def main() -> None:
    outcomes = study.compete(
        language_modelling(STEPS), CONTESTANTS, shrink=SHRINK, rate_factor=1 / study.GRID_FACTOR
    )
    # The goal is the worst of AdamW's seeds: half of them would miss their own mean.
    worst = max(run.validation[-1] for run in outcomes["optax.adamw"].runs)
    goal = np.ceil(1000 * worst) / 1000  # As printed, so that rounding error decides nothing.
    # A cosine schedule does its best work at its end, so "half the steps" needs a schedule of its own.
    short = language_modelling(STEPS // 2)
    rows = []
    for name, outcome in outcomes.items():
        trainer = study.Trainer(short, CONTESTANTS[name])
        halved = [trainer.run(outcome.setting, seed).validation[-1] for seed in study.SEEDS]
        rows.append(
            [
                name,
                f"{outcome.setting.rate:.2g}",
                reporting.spread((run.validation[-1] for run in outcome.runs), ".3f"),
                reporting.spread((run.test[-1] for run in outcome.runs), ".3f"),
                *reporting.time_to_reach(outcome.runs, lambda run: run.validation <= goal),
                reporting.spread(halved, ".3f"),
            ]
        )
    reporting.print_table(
        f"Character transformer, {STEPS} steps; the goal is AdamW's final validation loss, {goal:.3f}",
        [
            "Optimizer",
            "Peak rate",
            "Validation loss",
            "Test loss",
            "Steps to goal",
            "Seconds to goal",
            "Validation, half-length run",
        ],
        rows,
    )
    reporting.plot(
        "transformer",
        outcomes,
        lambda run: run.validation,
        ylabel="validation loss",
        ylim=(goal - 0.25, goal + 0.9),
    )


if __name__ == "__main__":
    main()
