"""What each half-precision recipe costs in quality, on MNIST-1D's CNN and the character transformer."""

import argparse
import functools
from collections.abc import Callable

import numpy as np

import optax_extras as ox
from benchmarks import fewer_steps, reporting, study, transformer
from optax_extras._demo import settings, tasks, training
from optax_extras._demo.training import RECIPES, Recipe

SETUPS = {
    "float32": RECIPES["float32"],
    "Master weights": RECIPES["bfloat16"],
    "float16": RECIPES["float16"],
    "bfloat16 state": Recipe("float32", (ox.with_bfloat16_state,)),
    "7 bytes": RECIPES["7byte"],
    "6 bytes": RECIPES["6byte"],
}
# The peak rates that the studies of the transformer find in float32.
RATES = {"adamw": 0.0095, "adan": 0.01, "lamb": 0.0095, "ralars": 0.0095, "adahessian": 0.095}
RATES |= {"muon": 0.0095, "soap": 0.0095, "sophia": 0.00095}
CONTESTANTS = transformer.CONTESTANTS | fewer_steps.contestants()
CONTESTANTS["adan"] = CONTESTANTS["adan, b1=0.9"]


def accuracies(name: str, recipe: Recipe) -> list[float]:
    task, (steps, tuned) = tasks.load_task("mnist1d"), settings.TASKS["mnist1d"]
    tx = training.make_optimizer(name, tuned[name], steps)
    train = functools.partial(training.train, task, tx, curvature=settings.CURVATURE.get(name), steps=steps)
    return [100 * train(seed=seed, recipe=recipe).curve[-1].accuracy for seed in study.SEEDS]


def losses(name: str, recipe: Recipe) -> list[float]:
    trainer = study.Trainer(
        transformer.language_modelling(transformer.SMALL.steps), CONTESTANTS[name], recipe
    )
    setting = study.Setting(RATES[name], transformer.SHRINK)
    return [trainer.run(setting, seed).validation[-1] for seed in study.SEEDS]


def row(score: Callable[[Recipe], list[float]], setups: list[str], style: str, better: int) -> list[str]:
    results = [np.array(score(SETUPS[setup])) for setup in setups]
    worst = min(better * results[0])
    return [
        reporting.spread(result, style) + " †" * bool(better * result.mean() < worst) for result in results
    ]


def main() -> None:
    # The transformer's loop has no loss scale, so it cannot train in float16.
    studies = {
        "mnist1d": ("MNIST-1D, test accuracy in %", accuracies, list(SETUPS), ".1f", 1),
        "transformer": (
            "Transformer, validation loss",
            losses,
            [s for s in SETUPS if s != "float16"],
            ".3f",
            -1,
        ),
    }
    parser = argparse.ArgumentParser(prog="python -m benchmarks.precision", description=__doc__)
    parser.add_argument("optimizers", nargs="*", default=settings.OPTIMIZERS, help="by default all")
    parser.add_argument("--only", nargs="+", choices=studies, default=list(studies))
    options = parser.parse_args()
    for title, score, setups, *form in map(studies.get, options.only):
        rows = []
        for name in options.optimizers:
            rows.append([name, *row(functools.partial(score, name), setups, *form)])
            print(*rows[-1], sep="  ", flush=True)
        reporting.print_table(f"{title}; † is worse than float32's worst seed", ["Optimizer", *setups], rows)
    print(f"Measured on: {reporting.hardware()}")


if __name__ == "__main__":
    main()
