"""Test accuracy on MNIST-1D's CNN in each half-precision set-up, against float32.

Arguments name the optimizers to run; by default all.
"""

import sys

import numpy as np

import optax_extras as ox
from benchmarks import reporting, study
from optax_extras._demo import settings, tasks, training

# The parameters' dtype, and whether the moments are stored in bfloat16.
SETUPS = {
    "float32": ("float32", False),
    "bfloat16, master weights": ("bfloat16", False),
    "float16, dynamic scale": ("float16", False),
    "bfloat16 state": ("float32", True),
}


def accuracies(name: str, precision: str, narrow_state: bool) -> list[float]:
    task, (steps, tuned) = tasks.load_task("mnist1d"), settings.TASKS["mnist1d"]
    tx = training.make_optimizer(name, tuned[name], steps)
    tx = ox.with_bfloat16_state(tx) if narrow_state else tx
    runs = (
        training.train(
            task, tx, needs_curvature=name == "adahessian", steps=steps, seed=seed, precision=precision
        )
        for seed in study.SEEDS
    )
    return [100 * run.curve[-1].accuracy for run in runs]


def main() -> None:
    rows = []
    for name in sys.argv[1:] or settings.OPTIMIZERS:
        results = [accuracies(name, *setup) for setup in SETUPS.values()]
        gaps = [np.mean(result) - np.mean(results[0]) for result in results[1:]]
        cells = [
            f"{reporting.spread(result, '.1f')} ({gap:+.1f})"
            for result, gap in zip(results[1:], gaps, strict=True)
        ]
        rows.append([name, reporting.spread(results[0], ".1f"), *cells])
        print(*rows[-1], sep="  ", flush=True)
    reporting.print_table("Test accuracy in %, and its distance from float32's", ["Optimizer", *SETUPS], rows)
    print(f"Measured on: {reporting.hardware()}")


if __name__ == "__main__":
    main()
