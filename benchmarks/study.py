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
    """`loss` gives a value and the model's outputs. Lower is better for `validate` and `test`."""

    init: Callable[[jax.Array], Any]
    batch: Callable[[jax.Array], Any]
    loss: Callable[[Any, Any], tuple[jax.Array, jax.Array]]
    validate: Callable[[Any], jax.Array]
    test: Callable[[Any], jax.Array]
    steps: int
    likelihood: str = "softmax"

    def layout(self) -> ox.Layout:
        key = jax.random.key(0)
        return ox.trace_layout(self.loss, jax.eval_shape(self.init, key), jax.eval_shape(self.batch, key))


class Contestant(NamedTuple):
    """An optimizer, the centre of its first grid, and how often it needs curvature (0: never)."""

    factory: Callable[..., optax.GradientTransformation]
    first_rate: float
    curvature_every: int = 0
    gauss_newton: bool = False
    takes_layout: bool = False


CONTESTANTS = {
    "optax.adamw": Contestant(optax.adamw, 0.03),
    "optax.adan": Contestant(optax.adan, 0.1),
    "adamw": Contestant(ox.adamw, 0.03),
    "adan": Contestant(ox.adan, 0.1),
    "lamb": Contestant(ox.lamb, 0.03),
    "ralars": Contestant(ox.ralars, 0.03),
    "adahessian": Contestant(ox.adahessian, 0.3, curvature_every=1),
}


FEWER_STEPS = {
    "muon": Contestant(ox.muon, 0.03, takes_layout=True),
    "normuon": Contestant(functools.partial(ox.muon, neuron_b2=0.95), 0.03, takes_layout=True),
    "soap": Contestant(ox.soap, 0.03),
    "sophia": Contestant(ox.sophia, 0.003, curvature_every=10, gauss_newton=True),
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
    setting: Any
    trials: int
    runs: list[Run]


class Trainer:
    """Compiles a contestant's step once, for every setting and seed."""

    def __init__(
        self,
        problem: Problem,
        contestant: Contestant = CONTESTANTS["adamw"],
        recipe: Recipe = RECIPES["float32"],
        *,
        own_optimizer: tuple[Callable[[Any], optax.GradientTransformation], Any] | None = None,
        micro_batches: int = 1,
    ) -> None:
        """For another kind of setting, pass a function from that to an optimizer, and one example."""
        self.problem, self.every = problem, contestant.curvature_every
        extra = {"layout": problem.layout()} if contestant.takes_layout else {}

        def usual(setting: Setting) -> optax.GradientTransformation:
            rate = warmup_cosine(setting.rate, problem.steps)
            options = {"weight_decay": setting.shrink / setting.rate, "mask": ox.weights_only.resolve}
            return recipe.around(contestant.factory(rate, **options, **extra))

        optimizer, first = own_optimizer or (usual, Setting(1.0, 0.0))

        def call(
            params: Any, state: Any, batch: Any, probe_key: jax.Array, setting: Setting, refresh: bool
        ) -> Any:
            def value(params: Any) -> jax.Array:
                return problem.loss(params, batch)[0]

            if not refresh:
                grads, diag = jax.grad(value)(params), None
            elif contestant.gauss_newton:
                derivatives = ox.value_grad_and_gauss_newton_diag(problem.loss, likelihood=problem.likelihood)
                _, grads, diag = derivatives(params, batch, key=probe_key)
            else:
                _, grads, diag = ox.value_grad_and_hessian_diag(value)(params, key=probe_key)
            # optax's Sophia makes its own estimates, from `obj_fn`.
            updates, state = optimizer(setting).update(grads, state, params, hessian_diag=diag, obj_fn=value)
            return optax.apply_updates(params, updates), state

        def step(carry: Any, setting: Setting, refresh: bool) -> Any:
            key, batch_key, probe_key = jax.random.split(carry[2], 3)
            batch = problem.batch(batch_key)
            if micro_batches == 1:
                return *call(*carry[:2], batch, probe_key, setting, refresh), key
            parts = (
                batch.reshape(micro_batches, -1, *batch.shape[1:]),
                jax.random.split(probe_key, micro_batches),
            )
            return *jax.lax.scan(
                lambda run, part: (call(*run, *part, setting, refresh), None), carry[:2], parts
            )[0], key

        @jax.jit
        def start(key: jax.Array) -> Any:
            init_key, key = jax.random.split(key)
            params = optax.tree.cast(problem.init(init_key), recipe.dtype)
            return params, optimizer(first).init(params), key

        self.start = start
        self.score = jax.jit(lambda params: (problem.validate(params), problem.test(params)))
        example = jax.eval_shape(start, jax.random.key(0)), jax.tree.map(np.float32, first)
        self.steps = {
            refresh: jax.jit(functools.partial(step, refresh=refresh), donate_argnums=0)
            .lower(*example)
            .compile()
            for refresh in {self.every > 0, self.every == 1}
        }

    def run(self, setting: Any, seed: int, points: int = 1) -> Run:
        carry, on_device = self.start(jax.random.key(seed)), jax.device_put(jax.tree.map(np.float32, setting))
        rows, seconds, done = [], 0.0, 0
        for target in np.linspace(0, self.problem.steps, points + 1).astype(int)[1:]:
            began = time.perf_counter()
            for index in range(done, target):
                carry = self.steps[self.every > 0 and index % self.every == 0](carry, on_device)
            jax.block_until_ready(carry)
            seconds, done = seconds + time.perf_counter() - began, target
            rows.append((done, seconds, *map(float, self.score(carry[0]))))
        return Run(*np.array(rows).T)

    def scorer(self) -> Any:
        """The final validation score of a setting on the tuning seed. It remembers those that it has run."""
        return functools.cache(
            lambda setting: float(np.nan_to_num(self.run(setting, TUNING_SEED).validation[-1], nan=np.inf))
        )


def best_on_grid(score: Callable[[float], float], centre: float, factor: float = GRID_FACTOR) -> float:
    """Tries three values `factor` apart, and widens the grid while its best is on an edge."""
    powers = [-1, 0, 1]
    for _ in range(_MOST_WIDENINGS + 1):
        # Among equals, such as runs that all diverged, prefer the smallest value.
        best = min(powers, key=lambda power: (score(centre * factor**power), power))
        if min(powers) < best < max(powers):
            break
        powers.append(best - 1 if best == min(powers) else best + 1)
    else:
        print(f"  the best value, {centre * factor**best:.2g}, is still on the grid's edge")
    return centre * factor**best


def tune_and_run(name: str, trainer: Trainer, first: Setting, *, tune_decay: bool = False) -> Outcome:
    """Tunes the rate, then perhaps the decay, on the validation score; then runs fresh seeds."""
    score = trainer.scorer()
    best = first._replace(rate=best_on_grid(lambda rate: score(first._replace(rate=rate)), first.rate))
    if tune_decay:
        best = best._replace(
            shrink=best_on_grid(lambda shrink: score(best._replace(shrink=shrink)), first.shrink)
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
