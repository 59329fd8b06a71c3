"""Matrix methods and Sophia against AdamW on the character transformer, all closely tuned."""

import functools
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import optax_extras as ox
from benchmarks import reporting, study, transformer
from benchmarks.transformer import SMALL, Size
from examples import rules

# A schedule does its best work at its end, so "fewer steps" needs schedules of their own.
SHORTER = (0.7, 0.5)
SHORTENED = ("muon", "normuon", "soap", "soap_muon", "optax.contrib.muon")
_MOST_ROUNDS = 3


class Setting(NamedTuple):
    """The peak learning rate of the hidden matrices, and that of the other leaves as a multiple of it."""

    rate: float
    others: float = 1.0
    one_minus_b1: float = 0.1
    # The share of the steps over which the learning rate falls to 0.
    decay_share: float = 0.4


# How far apart the values are that tuning tries, and the largest that makes sense.
_SPACING = Setting(study.GRID_FACTOR**0.5, 2, 2, 2)
_LARGEST = Setting(1.0, 100.0, 1.0, 0.95)


def _with_adam(factory: Callable[..., Any], rate: Any, b1: Any = 0.95, **options: Any) -> Any:
    return factory(rate, b1, adam_b1=jnp.minimum(b1, 0.9), **options)


def _by_path(tx: optax.GradientTransformation, rate: Any) -> optax.GradientTransformation:
    """For one of optax's optimizers at a learning rate of 1."""
    return ox.chain(tx, optax.scale(-1), ox.scale_by_learning_rate(rate))


def _optax_muon(rate: Any, b1: Any, weight_decay: Any, mask: Any, *, head: str) -> Any:
    """With our matrices, our step size and our weight decay."""
    numbers = optax.contrib.MuonDimensionNumbers
    matrices = {head: None, "*/out/kernel": numbers((0, 1), 2), "*Attention*/kernel": numbers(0, (1, 2))}
    matrices["*/kernel"] = numbers(0, 1)

    def of_leaf(path: Any, _: Any) -> Any:
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        return next((axes for pattern, axes in matrices.items() if fnmatchcase(name, pattern)), None)

    tx = optax.contrib.muon(
        1.0,
        beta=b1,
        adam_b1=jnp.minimum(b1, 0.9),
        adam_b2=0.95,
        consistent_rms=0.2,
        muon_weight_dimension_numbers=functools.partial(jax.tree.map_with_path, of_leaf),
    )
    # Its own mask does not reach its AdamW part, so the decay is a link of its own.
    return _by_path(optax.chain(tx, optax.add_decayed_weights(-weight_decay, mask)), rate)


def _optax_sophia(rate: Any, b1: Any, weight_decay: Any, mask: Any) -> optax.GradientTransformation:
    return _by_path(optax.contrib.sophia(1.0, b1, weight_decay=weight_decay, weight_decay_mask=mask), rate)


def _head(size: Size) -> str:
    return f"params/Dense_{2 * size.layers}/*"  # Its name does not say what it is.


def contestants(size: Size = SMALL) -> dict[str, study.Contestant]:
    def matrix_method(factory: Callable[..., Any] = ox.muon, **options: Any) -> study.Contestant:
        input_axes = ox.by_path({_head(size): None})
        return study.Contestant(
            functools.partial(_with_adam, factory, input_axes=input_axes, **options), 0.03
        )

    return {
        "adamw": study.CONTESTANTS["adamw"],
        **study.FEWER_STEPS,
        "muon": matrix_method(),
        "normuon": matrix_method(neuron_b2=0.95),
        "soap_muon": matrix_method(rules.soap_muon),
        "muon, Polar Express": matrix_method(coefficients="polar_express"),
        "muon, cautious decay": matrix_method(cautious_decay=True),
        "optax.contrib.muon": study.Contestant(functools.partial(_optax_muon, head=_head(size)), 0.03),
        "optax.contrib.sophia": study.Contestant(_optax_sophia, 0.003),
    }


def trainer_for(entry: study.Contestant, size: Size, steps: int) -> study.Trainer:
    def optimizer(setting: Setting) -> optax.GradientTransformation:
        def rate(count: Any) -> Any:
            """Warmup-stable-decay, with traced arguments so that tuning compiles once."""
            rising, falling = 20 * count / steps, (1 - count / steps) / setting.decay_share
            return setting.rate * jnp.clip(jnp.minimum(rising, falling), 0, 1)

        def others(count: Any) -> Any:
            return setting.others * rate(count)

        return entry.factory(
            ox.by_path({_head(size): others, "*/kernel": rate}, default=others),
            b1=1 - setting.one_minus_b1,
            weight_decay=transformer.SHRINK / setting.rate,
            mask=ox.weights_only.resolve,
        )

    problem = transformer.language_modelling(steps, size)
    return study.Trainer(problem, entry, own_optimizer=(optimizer, Setting(1.0)))


class Tuned(NamedTuple):
    trainer: study.Trainer
    best: Setting
    trials: int


def tune(name: str, size: Size, steps: int, start: Setting | None = None) -> Tuned:
    """Moves one value after another to its best, until none moves."""
    entry = contestants(size)[name]
    trainer, best = trainer_for(entry, size, steps), start or Setting(entry.first_rate * size.rate_factor)
    remembered = trainer.scorer()

    def rounded(setting: Setting) -> Setting:  # As printed, and so that no point runs twice.
        return Setting(
            *(float(f"{min(value, most):.2g}") for value, most in zip(setting, _LARGEST, strict=True))
        )

    def improved(setting: Setting, field: str) -> Setting:
        def score(value: float) -> float:
            return remembered(rounded(setting._replace(**{field: value})))

        value = study.best_on_grid(score, getattr(setting, field), getattr(_SPACING, field))
        return setting._replace(**{field: value})

    for _ in range(_MOST_ROUNDS):
        before, best = best, functools.reduce(improved, Setting._fields, best)
        if rounded(best) == rounded(before):
            break
    best = rounded(best)
    print(f"  {name}, {steps} steps: {best}, score {remembered(best):.3f}", flush=True)
    return Tuned(trainer, best, remembered.cache_info().currsize)


def main() -> None:
    parser, names = transformer.size_parser("fewer_steps", __doc__), list(contestants())
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="OPTIMIZER")
    options = parser.parse_args()
    size, shortened = transformer.SIZES[options.size], [name for name in SHORTENED if name in options.only]
    tuned = {(name, size.steps): tune(name, size, size.steps) for name in options.only}
    for steps in (round(share * size.steps) for share in SHORTER):
        tuned |= {(name, steps): tune(name, size, steps, tuned[name, size.steps].best) for name in shortened}
    # Tuning on one seed can stop short, so optax's Muon also runs with the setting that was found for ours.
    for (name, steps), peer in list(tuned.items()):
        if name == "optax.contrib.muon" and ("muon", steps) in tuned:
            tuned[f"{name}, our setting", steps] = Tuned(peer.trainer, tuned["muon", steps].best, 0)
    print("  Timing the best settings.", flush=True)
    # Seed by seed, so that all see the same machine.
    rounds = [
        {race: t.trainer.run(t.best, seed, points=40) for race, t in tuned.items()} for seed in study.SEEDS
    ]
    outcomes = {
        race: study.Outcome(t.best, t.trials, [runs[race] for runs in rounds]) for race, t in tuned.items()
    }
    reporting.print_table(
        "Character transformer, with warmup-stable-decay and two learning rates",
        [
            "Optimizer",
            "Steps",
            "Learning rate",
            "Others",
            "`b1`",
            "Decay share",
            "Trials",
            "Loss",
            "Test loss",
            "Seconds",
        ],
        [
            [
                *race,
                *(f"{value:g}" for value in setting._replace(one_minus_b1=1 - setting.one_minus_b1)),
                trials,
                reporting.spread((run.validation[-1] for run in runs), ".3f"),
                reporting.spread((run.test[-1] for run in runs), ".3f"),
                reporting.spread((run.seconds[-1] for run in runs), ".1f"),
            ]
            for race, (setting, trials, runs) in outcomes.items()
        ],
    )
    full = {name: outcome for (name, steps), outcome in outcomes.items() if steps == size.steps}
    reporting.plot("fewer_steps", full, lambda run: run.validation, ylabel="validation loss")


if __name__ == "__main__":
    main()
