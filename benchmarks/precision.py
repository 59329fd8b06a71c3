"""What each half-precision recipe costs in quality, on MNIST-1D's CNN and the character transformer."""

import argparse
import functools
from collections.abc import Callable

import numpy as np
import optax

import optax_extras as ox
from benchmarks import reporting, study, transformer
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
ROUNDINGS = {
    "with_stochastic_rounding": Recipe("bfloat16", (ox.with_stochastic_rounding,)),
    "Plain bfloat16": Recipe("bfloat16"),
}
MICRO_BATCHES = 8
_SUMS = functools.partial(ox.accumulate, steps=MICRO_BATCHES)
_SMALL_SUMS, _SEVEN = functools.partial(_SUMS, dtype="bfloat16"), RECIPES["7byte"].wrappers
SUMS = {
    "float32 sums": Recipe("float32", (_SUMS,)),
    "bfloat16 sums": Recipe("float32", (_SMALL_SUMS,)),
    "7 bytes, bfloat16 sums": Recipe("bfloat16", (*_SEVEN, _SMALL_SUMS)),
}
# Either clip keeps the gradient's norm at 1 or less: the model has about 70,000 parameters.
_CLIPS = {
    "A global clip": ox.clip_by_global_norm(1.0),
    "A clip for each leaf": optax.clip_by_block_rms(70e3**-0.5),
}
CLIPS = {
    name: Recipe("bfloat16", (functools.partial(ox.chain, clip), *RECIPES["6byte"].wrappers[:2]))
    for name, clip in _CLIPS.items()
}
# The transformer's steps, its weight decay times its learning rate, and its best peak rates in float32.
STEPS, SHRINK = 1000, 3e-4
RATES = {"adamw": 0.0095, "adan": 0.01, "lamb": 0.0095, "ralars": 0.0095, "adahessian": 0.095}
RATES |= {"muon": 0.0095, "soap": 0.0095, "sophia": 0.0017}
CONTESTANTS = study.CONTESTANTS | study.FEWER_STEPS
# Their default momentum is too slow for so short a run.
CONTESTANTS["adan"] = CONTESTANTS["adan"]._replace(factory=functools.partial(ox.adan, b1=0.9))
CONTESTANTS["sophia"] = CONTESTANTS["sophia"]._replace(factory=functools.partial(ox.sophia, b1=0.8))


def accuracies(name: str, recipe: Recipe) -> list[float]:
    task, (steps, tuned) = tasks.load_task("mnist1d"), settings.TASKS["mnist1d"]
    tx = training.make_optimizer(name, tuned[name], steps, "names")
    train = functools.partial(training.train, task, tx, curvature=settings.CURVATURE.get(name), steps=steps)
    return [100 * train(seed=seed, recipe=recipe).curve[-1].accuracy for seed in study.SEEDS]


def losses(name: str, recipe: Recipe) -> list[float]:
    problem, calls = (
        transformer.language_modelling(STEPS),
        MICRO_BATCHES if recipe in SUMS.values() else 1,
    )
    trainer = study.Trainer(problem, CONTESTANTS[name], recipe, micro_batches=calls)
    setting = study.Setting(RATES[name], SHRINK)
    return [trainer.run(setting, seed).validation[-1] for seed in study.SEEDS]


def row(
    score: Callable[[Recipe], list[float]], setups: dict[str, Recipe], style: str, better: int
) -> list[str]:
    results = [np.array(score(recipe)) for recipe in setups.values()]
    worst = min(better * results[0])
    return [
        reporting.spread(result, style) + " †" * bool(better * result.mean() < worst) for result in results
    ]


def main() -> None:
    # The transformer's loop has no loss scale, so it cannot train in float16.
    studies = {
        "mnist1d": ("MNIST-1D, test accuracy in %", accuracies, SETUPS, ".1f", 1),
        "transformer": (
            "Transformer, validation loss",
            losses,
            {name: recipe for name, recipe in SETUPS.items() if name != "float16"},
            ".3f",
            -1,
        ),
        "mnist1d-plain": ("MNIST-1D, test accuracy in %", accuracies, ROUNDINGS, ".1f", 1),
        "transformer-plain": ("Transformer, validation loss", losses, ROUNDINGS, ".3f", -1),
        "sums": (f"Transformer, in {MICRO_BATCHES} micro-batches", losses, SUMS, ".3f", -1),
        "clips": ("Transformer, with stochastic rounding and 8 bits", losses, CLIPS, ".3f", -1),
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
        reporting.print_table(
            f"{title}; † is worse than the first column's worst seed", ["Optimizer", *setups], rows
        )
    print(f"Measured on: {reporting.hardware()}")


if __name__ == "__main__":
    main()
