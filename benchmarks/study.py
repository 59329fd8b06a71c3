"""What the convergence studies share: one training loop, and one tuning procedure for everyone."""

import functools
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

import optax_extras as ox
from optax_extras._demo.training import RECIPES, Recipe, warmup_cosine

SEEDS = (1, 2, 3)
TUNING_SEED = 0
GRID_FACTOR = math.sqrt(10)
_MOST_WIDENINGS = 6


class Problem(NamedTuple):
    """`batch(key)` draws a batch. `validate` and `test` score parameters, and lower is better."""

    init: Callable[[jax.Array], Any]
    batch: Callable[[jax.Array], Any]
    loss: Callable[[Any, Any], jax.Array]
    validate: Callable[[Any], jax.Array]
    test: Callable[[Any], jax.Array]
    steps: int


class Contestant(NamedTuple):
    """An optimizer, the centre of its first grid, and how often it needs curvature (0: never)."""

    factory: Callable[..., optax.GradientTransformation]
    first_rate: float
    curvature_every: int = 0


CONTESTANTS = {
    "optax.adamw": Contestant(optax.adamw, 0.03),
    "optax.adan": Contestant(optax.adan, 0.1),
    "adamw": Contestant(ox.adamw, 0.03),
    "adan": Contestant(ox.adan, 0.1),
    "lamb": Contestant(ox.lamb, 0.03),
    "ralars": Contestant(ox.ralars, 0.03),
    "adahessian": Contestant(ox.adahessian, 0.3, curvature_every=1),
}


class Setting(NamedTuple):
    """The peak rate, and the decay as rate x weight_decay, which means the same at any rate."""

    rate: float
    shrink: float


class Run(NamedTuple):
    """Scores along one run. Seconds leave out compilation and scoring."""

    steps: np.ndarray
    seconds: np.ndarray
    validation: np.ndarray
    test: np.ndarray


class Outcome(NamedTuple):
    setting: Setting
    trials: int
    runs: list[Run]


class Trainer:
    """Compiles a contestant's step once, for every setting and seed."""

    def __init__(self, problem: Problem, contestant: Contestant, recipe: Recipe = RECIPES["float32"]) -> None:
        self.problem, self.every = problem, contestant.curvature_every

        def optimizer(setting: Setting) -> optax.GradientTransformation:
            rate = warmup_cosine(setting.rate, problem.steps)
            decay = setting.shrink / setting.rate
            return recipe.around(contestant.factory(rate, weight_decay=decay, mask=ox.weights_only.resolve))

        def step(carry: Any, setting: Setting, refresh: bool) -> Any:
            params, state, key = carry
            key, batch_key, probe_key = jax.random.split(key, 3)
            batch, diag = problem.batch(batch_key), None
            if refresh:
                _, grads, diag = ox.value_grad_and_hessian_diag(problem.loss)(params, batch, key=probe_key)
            else:
                grads = jax.grad(problem.loss)(params, batch)
            updates, state = optimizer(setting).update(grads, state, params, hessian_diag=diag)
            return optax.apply_updates(params, updates), state, key

        @jax.jit
        def start(key: jax.Array) -> Any:
            init_key, key = jax.random.split(key)
            params = optax.tree.cast(problem.init(init_key), recipe.dtype)
            return params, optimizer(Setting(1.0, 0.0)).init(params), key

        self.start = start
        self.score = jax.jit(lambda params: (problem.validate(params), problem.test(params)))
        example = jax.eval_shape(start, jax.random.key(0)), Setting(np.float32(1), np.float32(0))
        self.steps = {
            refresh: jax.jit(functools.partial(step, refresh=refresh), donate_argnums=0)
            .lower(*example)
            .compile()
            for refresh in {self.every > 0, self.every == 1}
        }

    def run(self, setting: Setting, seed: int, points: int = 1) -> Run:
        carry, on_device = self.start(jax.random.key(seed)), jax.device_put(Setting(*np.float32(setting)))
        rows, seconds, done = [], 0.0, 0
        for target in np.linspace(0, self.problem.steps, points + 1).astype(int)[1:]:
            began = time.perf_counter()
            for index in range(done, target):
                carry = self.steps[self.every > 0 and index % self.every == 0](carry, on_device)
            jax.block_until_ready(carry)
            seconds, done = seconds + time.perf_counter() - began, target
            rows.append((done, seconds, *map(float, self.score(carry[0]))))
        return Run(*np.array(rows).T)


def _best_on_grid(score: Callable[[float], float], centre: float) -> float:
    """Tries three values half a decade apart, and widens the grid while its best is on an edge."""
    powers = [-1, 0, 1]
    for _ in range(_MOST_WIDENINGS + 1):
        # Among equals, such as runs that all diverged, prefer the smallest value.
        best = min(powers, key=lambda power: (score(centre * GRID_FACTOR**power), power))
        if min(powers) < best < max(powers):
            break
        powers.append(best - 1 if best == min(powers) else best + 1)
    else:
        print(f"  the best value, {centre * GRID_FACTOR**best:.2g}, is still on the grid's edge")
    return centre * GRID_FACTOR**best


def tune_and_run(name: str, trainer: Trainer, first: Setting, *, tune_decay: bool = False) -> Outcome:
    """Tunes the rate, then perhaps the decay, on the validation score; then runs fresh seeds."""

    @functools.cache
    def score(setting: Setting) -> float:
        return float(np.nan_to_num(trainer.run(setting, TUNING_SEED).validation[-1], nan=np.inf))

    best = first._replace(rate=_best_on_grid(lambda rate: score(first._replace(rate=rate)), first.rate))
    if tune_decay:
        best = best._replace(
            shrink=_best_on_grid(lambda shrink: score(best._replace(shrink=shrink)), first.shrink)
        )
    outcome = Outcome(
        best, score.cache_info().currsize, [trainer.run(best, seed, points=40) for seed in SEEDS]
    )
    print(
        f"  {name}: rate {best.rate:.2g}, test score {np.mean([run.test[-1] for run in outcome.runs]):.4g}",
        flush=True,
    )
    return outcome


def compete(
    problem: Problem,
    contestants: dict[str, Contestant],
    *,
    shrink: float,
    rate_factor: float = 1,
    tune_decay: bool = False,
) -> dict[str, Outcome]:
    return {
        name: tune_and_run(
            name,
            Trainer(problem, entry),
            Setting(entry.first_rate * rate_factor, shrink),
            tune_decay=tune_decay,
        )
        for name, entry in contestants.items()
    }
