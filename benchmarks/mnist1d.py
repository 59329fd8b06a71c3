"""MNIST-1D's CNN and MLP, beside the published 94% and 68%."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from mnist1d.data import get_dataset_args, make_dataset

from benchmarks import reporting, study
from optax_extras._demo.tasks import ConvNet, Examples, Perceptron, load_task


@functools.cache
def validation_set() -> Examples:
    """4,000 more examples from the generator under another seed, so the training set stays whole."""
    arguments = get_dataset_args()
    arguments.seed += 1
    data = make_dataset(arguments)
    return Examples(jnp.asarray(data["x"], jnp.float32), jnp.asarray(data["y"]))


def classification(model: nn.Module, batch_size: int, steps: int) -> study.Problem:
    task = load_task("mnist1d")
    train = Examples(*map(jnp.asarray, task.train))

    def batch(key: jax.Array) -> Examples:
        chosen = jax.random.randint(key, (batch_size,), 0, len(train.labels))
        return Examples(train.inputs[chosen], train.labels[chosen])

    def loss(params: Any, examples: Examples) -> tuple[jax.Array, jax.Array]:
        logits = model.apply(params, examples.inputs)
        return optax.softmax_cross_entropy_with_integer_labels(logits, examples.labels).mean(), logits

    def error(examples: Examples, params: Any) -> jax.Array:
        return jnp.mean(model.apply(params, examples.inputs).argmax(-1) != examples.labels)

    scores = functools.partial(error, validation_set()), functools.partial(error, task.test)
    return study.Problem(lambda key: model.init(key, train.inputs[:1]), batch, loss, *scores, steps)


def accuracy(outcome: study.Outcome) -> str:
    return reporting.spread((100 * (1 - run.test[-1]) for run in outcome.runs), ".1f")


def main() -> None:
    for name, model, published in (("cnn", ConvNet(), 94), ("mlp", Perceptron(), 68)):
        outcomes = study.compete(
            classification(model, 100, 6000),
            study.CONTESTANTS | study.FEWER_STEPS,
            shrink=0.003,
            tune_decay=True,
        )
        reporting.print_table(
            f"MNIST-1D, {name.upper()} (published: {published}%)",
            [
                "Optimizer",
                "Peak rate",
                "Decay",
                "Trials",
                "Test accuracy, %",
                "Seconds",
                f"Steps to {published}%",
                "Seconds to it",
            ],
            [
                [
                    label,
                    f"{outcome.setting.rate:.2g}",
                    f"{outcome.setting.shrink / outcome.setting.rate:.2g}",
                    outcome.trials,
                    accuracy(outcome),
                    reporting.spread((run.seconds[-1] for run in outcome.runs), ".1f"),
                    *reporting.time_to_reach(
                        outcome.runs, lambda run, goal=published: 100 * (1 - run.test) >= goal - 1e-3
                    ),
                ]
                for label, outcome in outcomes.items()
            ],
        )
        limits = (published - 25, published + 8)
        reporting.plot(
            f"mnist1d_{name}",
            outcomes,
            lambda run: 100 * (1 - run.test),
            ylabel="test accuracy (%)",
            ylim=limits,
        )


if __name__ == "__main__":
    main()
