"""Muon, SOAP and Sophia against AdamW on the character transformer, all closely tuned."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax

import optax_extras as ox
from benchmarks import reporting, study, transformer
from benchmarks.transformer import SMALL, Size

# A cosine schedule does its best work at its end, so "fewer steps" needs schedules of their own.
SHORTER = (0.7, 0.5)
SHORTENED = ("muon", "normuon", "soap", "optax.contrib.muon")
FINE = study.GRID_FACTOR**0.5
DEFAULT_B1 = (
    {"adamw": 0.9} | dict.fromkeys(SHORTENED, 0.95) | {"sophia": 0.965, "optax.contrib.sophia": 0.965}
)


def _muon(rate: Any, b1: Any = 0.95, **options: Any) -> optax.GradientTransformation:
    return ox.muon(rate, b1, adam_b1=jnp.minimum(b1, 0.9), **options)


def _optax_muon(rate: Any, b1: Any, weight_decay: Any, mask: Any) -> optax.GradientTransformation:
    # With steps of AdamW's size, as ours has, so that one rate suits both its parts.
    options = {"adam_b1": jnp.minimum(b1, 0.9), "adam_b2": 0.95, "consistent_rms": 0.2}
    return optax.contrib.muon(rate, beta=b1, weight_decay=weight_decay, weight_decay_mask=mask, **options)


def _optax_sophia(rate: Any, b1: Any, weight_decay: Any, mask: Any) -> optax.GradientTransformation:
    return optax.contrib.sophia(rate, b1, weight_decay=weight_decay, weight_decay_mask=mask)


def contestants(size: Size = SMALL) -> dict[str, study.Contestant]:
    head = ox.by_path({f"params/Dense_{2 * size.layers}/*": None})  # Its name does not say what it is.
    return {
        "adamw": study.CONTESTANTS["adamw"],
        **study.FEWER_STEPS,
        "muon": study.Contestant(functools.partial(_muon, input_axes=head), 0.03),
        "normuon": study.Contestant(functools.partial(_muon, input_axes=head, neuron_b2=0.95), 0.03),
        "optax.contrib.muon": study.Contestant(_optax_muon, 0.03),
        "optax.contrib.sophia": study.Contestant(_optax_sophia, 0.003),
    }


class Tuned(NamedTuple):
    """The best setting with the default `b1` and its seeds' losses, and the best with any `b1`."""

    trainer: study.Trainer
    by_rate: study.Setting
    losses: list[float]
    best: study.Setting
    trials: int


def tune(name: str, size: Size, steps: int) -> Tuned:
    entry = contestants(size)[name]
    trainer = study.Trainer(transformer.language_modelling(steps, size), entry, with_b1=True)
    remembered = trainer.scorer()

    def rounded(setting: study.Setting) -> study.Setting:  # As printed, and so that no point runs twice.
        return setting._replace(rate=float(f"{setting.rate:.2g}"), b1=round(max(setting.b1, 0.0), 3))

    def with_best_rate(setting: study.Setting) -> study.Setting:
        rate = study.best_on_grid(
            lambda rate: remembered(rounded(setting._replace(rate=rate))), setting.rate, FINE
        )
        return setting._replace(rate=rate)

    by_rate = with_best_rate(
        study.Setting(entry.first_rate * size.rate_factor, transformer.SHRINK, DEFAULT_B1[name])
    )
    gap = study.best_on_grid(lambda gap: remembered(rounded(by_rate._replace(b1=1 - gap))), 1 - by_rate.b1, 2)
    by_rate, best = rounded(by_rate), rounded(with_best_rate(by_rate._replace(b1=1 - gap)))
    losses = [trainer.run(by_rate, seed).validation[-1] for seed in study.SEEDS]
    print(
        f"  {name}, {steps} steps: rate {best.rate}, b1 {best.b1}, score {remembered(best):.3f}", flush=True
    )
    return Tuned(trainer, by_rate, losses, best, remembered.cache_info().currsize)


def main() -> None:
    size = transformer.SIZES[transformer.size_parser("fewer_steps", __doc__).parse_args().size]
    races = [(name, size.steps) for name in DEFAULT_B1]
    races += [(name, round(share * size.steps)) for share in SHORTER for name in SHORTENED]
    tuned = {(name, steps): tune(name, size, steps) for name, steps in races}
    print("  Timing the best settings.", flush=True)
    # Seed by seed, so that all see the same machine.
    rounds = [
        {race: t.trainer.run(t.best, seed, points=40) for race, t in tuned.items()} for seed in study.SEEDS
    ]
    outcomes = {
        race: study.Outcome(t.best, t.trials, [runs[race] for runs in rounds]) for race, t in tuned.items()
    }
    reporting.print_table(
        "Character transformer: validation loss with the rate tuned, and with `b1` tuned too",
        ["Optimizer", "Steps", "Rate", "Loss", "Rate, `b1`", "Trials", "Loss", "Test loss", "Seconds"],
        [
            [
                *race,
                tuned[race].by_rate.rate,
                reporting.spread(tuned[race].losses, ".3f"),
                f"{setting.rate}, {setting.b1}",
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
