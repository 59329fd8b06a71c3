"""What each of Muon's options does to the loss, seed by seed, beside `optax.contrib.muon`."""

import argparse
import functools
from pathlib import Path

import numpy as np

from benchmarks import nanogpt, reporting, shakespeare, study, transformer, tuning

_OPTIONS = (
    {},
    {"adam_nesterov": True},
    {"coefficients": "polar_express"},
    {"neuron_b2": 0.95},
    {"cautious_decay": True},
    {"ns_dtype": "float16"},
    {"ns_dtype": "bfloat16"},
)
VARIANTS = {
    "".join(f"{key}={value}" for key, value in options.items()) or "defaults": functools.partial(
        tuning.muon, **options
    )
    for options in _OPTIONS
} | {"optax.contrib.muon": tuning.OPTIMIZERS["optax.contrib.muon"]}
SMALL = shakespeare.Entry(tuning.Setting(0.017, 1.0, 0.2, 0.4), 700)


def losses(name: str, problem: study.Problem, setting: tuning.Setting, seeds: int) -> np.ndarray:
    trainer = tuning.trainer_for(VARIANTS[name], problem)
    return np.array([trainer.run(setting, seed).validation[-1] for seed in range(1, seeds + 1)])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.muon_options", description=__doc__)
    parser.add_argument("--text", type=Path, help="train nanoGPT on this, in place of the small transformer")
    parser.add_argument("--seeds", type=int, choices=range(2, 1001), default=24, metavar="2..1000")
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    options = parser.parse_args()
    setting, steps = shakespeare.TUNED["muon"] if options.text else SMALL
    if options.text:
        size = shakespeare.SIZES["cpu"]._replace(steps=steps)
        problem = nanogpt.problem(shakespeare.read_text(parser, options.text, size), size)
    else:
        problem = transformer.language_modelling(steps)
    plain, rows = losses("defaults", problem, setting, options.seeds), []
    for name in options.only:
        found = plain if name == "defaults" else losses(name, problem, setting, options.seeds)
        error = np.std(found - plain, ddof=1) / np.sqrt(options.seeds)
        rows.append([name, reporting.spread(found, ".3f"), f"{np.mean(found - plain):+.4f} ± {error:.4f}"])
        print(*rows[-1], sep="  ", flush=True)
    header = "Option", "Validation loss", "Mean change ± its standard error"
    reporting.print_table(f"{options.seeds} seeds of {steps} steps, with {setting}", header, rows)


if __name__ == "__main__":
    main()
