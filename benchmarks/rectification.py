"""The RAdam paper's simulation: the variance of the adaptive rate under Gaussian gradients."""

from typing import Any

import jax
import numpy as np
import optax
from matplotlib.figure import Figure

import optax_extras as ox
from benchmarks import reporting, study

STEPS, TRAJECTORIES = 6000, 5000
SHOWN = (5, 10, 100, 1000, 6000)


def rate_variance(tx: optax.GradientTransformation, seed: int) -> np.ndarray:
    """Without momentum, update / gradient is the adaptive rate. Each element is one trajectory."""

    def step(state: Any, key: jax.Array) -> tuple[Any, jax.Array]:
        gradient = jax.random.normal(key, (TRAJECTORIES,))
        update, state = tx.update(gradient, state)
        return state, (update / gradient).var()

    keys = jax.random.split(jax.random.key(seed), STEPS)
    return np.asarray(jax.lax.scan(step, tx.init(np.zeros(TRAJECTORIES, np.float32)), keys)[1])


def main() -> None:
    rules = {
        "scale_by_adam": ox.scale_by_adam(b1=0.0),
        "scale_by_rectified_adam": ox.scale_by_rectified_adam(b1=0.0),
    }
    curves = {name: np.array([rate_variance(tx, seed) for seed in study.SEEDS]) for name, tx in rules.items()}
    reporting.print_table(
        "Variance of the adaptive rate",
        ["Step", *curves],
        [
            [step, *(reporting.spread(curve[:, step - 1], ".1e") for curve in curves.values())]
            for step in SHOWN
        ],
    )
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, curve in curves.items():
        axes.loglog(np.arange(5, STEPS + 1), curve.mean(0)[4:], label=name)
    axes.set(xlabel="step", ylabel="variance of the adaptive rate")
    axes.legend()
    reporting.save_figure(figure, "rectification")


if __name__ == "__main__":
    main()
