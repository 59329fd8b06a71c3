"""A physics-informed network for u'' = f on [-1, 1], whose solution is sin(πx) + sin(4πx)/4."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from benchmarks import reporting, study

STEPS, POINTS, GOAL = 3000, 128, 0.01
MODEL = nn.Sequential([nn.Dense(32), nn.tanh, nn.Dense(32), nn.tanh, nn.Dense(1)])


def solution(x: jax.Array) -> jax.Array:
    return jnp.sin(jnp.pi * x) + jnp.sin(4 * jnp.pi * x) / 4


def network(params: Any, x: jax.Array) -> jax.Array:
    # The first factor meets the boundary condition u(±1) = 0 exactly.
    return (1 - x**2) * MODEL.apply(params, 3 * x[:, None])[:, 0]


def second_derivative(function: Any, x: jax.Array) -> jax.Array:
    ones = jnp.ones_like(x)
    return jax.jvp(lambda x: jax.jvp(function, (x,), (ones,))[1], (x,), (ones,))[1]


def residual(params: Any, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The mean squared residual, and for each point the error of which that is half the square."""
    errors = second_derivative(lambda x: network(params, x) - solution(x), x)
    return jnp.mean(errors**2), 2**0.5 * errors[:, None]


def relative_error(params: Any) -> jax.Array:
    x = jnp.linspace(-1, 1, 1001)
    return jnp.linalg.norm(network(params, x) - solution(x)) / jnp.linalg.norm(solution(x))


def main() -> None:
    problem = study.Problem(
        lambda key: MODEL.init(key, jnp.zeros((1, 1))),
        lambda key: jax.random.uniform(key, (POINTS,), minval=-1),
        residual,
        # Tuning sees only the equation, as it would without a known solution.
        lambda params: residual(params, jnp.linspace(-1, 1, 512))[0],
        relative_error,
        STEPS,
        "gaussian",
    )
    contestants = dict(study.CONTESTANTS)
    second_order = contestants.pop("adahessian")
    contestants |= {f"adahessian, every {n}": second_order._replace(curvature_every=n) for n in (1, 5, 10)}
    outcomes = study.compete(problem, contestants | study.FEWER_STEPS, shrink=0.0)
    reporting.print_table(
        f"Physics-informed network, {STEPS} steps",
        ["Optimizer", "Peak rate", "Relative L2 error", "Seconds", f"Steps to {GOAL:.0%}", "Seconds to it"],
        [
            [
                name,
                f"{outcome.setting.rate:.2g}",
                reporting.spread((run.test[-1] for run in outcome.runs), ".1e"),
                reporting.spread((run.seconds[-1] for run in outcome.runs), ".1f"),
                *reporting.time_to_reach(outcome.runs, lambda run: run.test <= GOAL),
            ]
            for name, outcome in outcomes.items()
        ],
    )
    reporting.plot("pinn", outcomes, lambda run: run.test, ylabel="relative L2 error", yscale="log")


if __name__ == "__main__":
    main()
