"""A character-level transformer on text that ships with CPython."""

import argparse
import functools
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

import optax_extras as ox
from benchmarks import reporting, study


class Size(NamedTuple):
    context: int
    width: int
    layers: int
    heads: int
    batch: int
    steps: int

    @property
    def rate_factor(self) -> float:
        """Where tuning starts, as a share of a contestant's first rate."""
        return 48 / self.width / study.GRID_FACTOR


SMALL = Size(32, 48, 2, 2, 16, 1000)
SIZES = {"small": SMALL, "10M": Size(128, 384, 6, 6, 32, 2000), "85M": Size(256, 768, 12, 12, 32, 2000)}
SHRINK = 3e-4
# Adan and AdamW again, each with the other's momentum, to tell the algorithm from its default.
CONTESTANTS = study.CONTESTANTS | {
    "adan, b1=0.9": study.Contestant(functools.partial(ox.adan, b1=0.9), 0.1),
    # With our `eps_root` too: its own default of 1e-8 damps the steps of small gradients.
    "optax.adan, b1=0.9": study.Contestant(functools.partial(optax.adan, b1=0.9, eps_root=0.0), 0.1),
    "adamw, b1=0.98": study.Contestant(functools.partial(ox.adamw, b1=0.98), 0.03),
}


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


def documents(size: Size) -> list[str]:
    """The language's help topics. A larger model would learn those by heart, and gets the library too."""
    modules = [] if size == SMALL else sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return [*topics.values(), *(module.read_text("utf-8") for module in modules)]


def language_modelling(steps: int, size: Size = SMALL) -> study.Problem:
    # Topics repeat one another's paragraphs, which would leak from one split into the next.
    paragraphs = sorted({paragraph for document in documents(size) for paragraph in document.split("\n\n")})
    np.random.default_rng(0).shuffle(paragraphs)
    alphabet, text = np.unique(list("\n\n".join(paragraphs)), return_inverse=True)
    train, validation, test = map(jnp.asarray, np.split(text, [len(text) * 8 // 10, len(text) * 9 // 10]))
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


def size_parser(module: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{module}", description=description)
    parser.add_argument("--size", choices=SIZES, default="small", help="the larger ones need a GPU")
    return parser


def main() -> None:
    size = SIZES[size_parser("transformer", __doc__).parse_args().size]
    outcomes = study.compete(
        language_modelling(size.steps, size), CONTESTANTS, shrink=SHRINK, rate_factor=size.rate_factor
    )
    # The goal is the worst of AdamW's seeds: half of them would miss their own mean.
    worst = max(run.validation[-1] for run in outcomes["optax.adamw"].runs)
    goal = np.ceil(1000 * worst) / 1000  # As printed, so that rounding error decides nothing.
    # A cosine schedule does its best work at its end, so "half the steps" needs a schedule of its own.
    short = language_modelling(size.steps // 2, size)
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
        f"Character transformer, {size.steps} steps; the goal is AdamW's final validation loss, {goal:.3f}",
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
