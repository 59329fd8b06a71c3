"""nanoGPT on Shakespeare's characters: its published run, and the seconds to a tuned AdamW's loss."""

import argparse
import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import optax

import optax_extras as ox
from benchmarks import nanogpt, reporting, study, transformer, tuning
from benchmarks.tuning import Setting

SOURCE = "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
SIZES = {"cpu": nanogpt.Size(4, 4, 128, 64, 12, 2000), "gpu": nanogpt.Size(6, 6, 384, 256, 64, 5000, 0.2)}
SHORT = nanogpt.Size(1, 2, 32, 16, 8, 800)
SHORT_TEXT = transformer.text()[:50_000]  # On more, scoring would take longer than training.
PUBLISHED_LOSSES = {"cpu": 1.88, "gpu": 1.4697}
PACER = "optax.adamw"
# nanoGPT scores a run this often, and reports the best score.
_SCORED_EVERY = 250
# The lengths of runs are multiples of this share of AdamW's, and at most twice as long as that.
_LENGTHS = 40


class Entry(NamedTuple):
    setting: Setting
    steps: int


# What `--tune` finds for the CPU's size.
TUNED = {
    PACER: Entry(Setting(0.0057), 2000),
    "muon": Entry(Setting(0.008), 750),
    "muon, 3 iterations, NorMuon": Entry(Setting(0.008), 750),
    "optax.contrib.muon": Entry(Setting(0.008, decay_share=0.95), 800),
    "optax.contrib.muon, 3 iterations": Entry(Setting(0.008, decay_share=0.95), 800),
    "soap": Entry(Setting(0.002), 950),
    "adan": Entry(Setting(0.011, one_minus_b1=0.05), 1750),
}


def published(text: str, size: nanogpt.Size) -> list[float]:
    """The best validation loss of each seed, with nanoGPT's own schedule and our AdamW."""

    def optimizer(setting: Setting) -> optax.GradientTransformation:
        warmup = min(100, size.steps // 2)
        rate = optax.warmup_cosine_decay_schedule(1e-3 / (warmup + 1), 1e-3, warmup, size.steps, 1e-4)
        return ox.adamw(rate, 0.9, tuning.B2, **tuning.SHARED)

    trainer = study.Trainer(nanogpt.problem(text, size), own_optimizer=(optimizer, tuning.FIRST))
    points = max(1, size.steps // _SCORED_EVERY)
    return [trainer.run(tuning.FIRST, seed, points).validation.min() for seed in study.SEEDS]


def trainer_for(name: str, text: str, size: nanogpt.Size, steps: int) -> study.Trainer:
    return tuning.trainer_for(tuning.OPTIMIZERS[name], nanogpt.problem(text, size._replace(steps=steps)))


def shortest(is_enough: Callable[[int], bool], first: int, most: int) -> int:
    """The least length that is enough, or `most`. It moves from `first` in strides of 2, 4, 8 and so on."""
    low, high = 0, most + 1  # The one is too short, and the other long enough.
    length, strides = first, (2**power for power in itertools.count(1))
    while high - low > 1:
        low, high = (low, length) if is_enough(length) else (length, high)
        stride = min(next(strides), max(1, (high - low) // 2))
        length = high - stride if length == high else low + stride
    return min(high, most)


def tune(text: str, size: nanogpt.Size) -> dict[str, Entry]:
    """A schedule does its best work at its end, so each length of run has a schedule of its own."""
    unit = size.steps // _LENGTHS

    def mean_loss(name: str, setting: Setting, steps: int) -> float:
        trainer = trainer_for(name, text, size, steps)
        loss = float(np.mean([trainer.run(setting, seed).validation[-1] for seed in study.SEEDS]))
        print(f"  {name}, {steps} steps: {loss:.4f}", flush=True)
        return loss

    @functools.cache
    def tuned(name: str) -> Entry:
        # Matrix methods are tuned on half the steps, which is about what they need.
        steps = size.steps if name in (PACER, "adan") else size.steps // 2
        return Entry(tuning.tune(trainer_for(name, text, size, steps)), steps)

    def entry(name: str) -> Entry:
        setting, steps = tuned(name.partition(",")[0])
        length = shortest(lambda n: mean_loss(name, setting, n * unit) <= goal, steps // unit, 2 * _LENGTHS)
        return Entry(setting, length * unit)

    goal = mean_loss(PACER, *tuned(PACER))
    return {name: tuned(name) if name == PACER else entry(name) for name in tuning.OPTIMIZERS}


def race(text: str, size: nanogpt.Size, entries: dict[str, Entry]) -> dict[str, study.Outcome]:
    trainers = {name: trainer_for(name, text, size, entry.steps) for name, entry in entries.items()}
    # Seed by seed, so that all see the same machine.
    rounds = [
        {
            name: trainers[name].run(entry.setting, seed, min(10, entry.steps))
            for name, entry in entries.items()
        }
        for seed in study.SEEDS
    ]
    return {name: study.Outcome(entry, 0, [runs[name] for runs in rounds]) for name, entry in entries.items()}


def report(outcomes: dict[str, study.Outcome]) -> None:
    seconds = {name: np.array([run.seconds[-1] for run in each.runs]) for name, each in outcomes.items()}
    rows = [
        [
            name,
            *(f"{value:g}" for value in setting._replace(one_minus_b1=1 - setting.one_minus_b1)),
            steps,
            reporting.spread((run.validation[-1] for run in runs), ".3f"),
            reporting.spread(seconds[name], ".1f"),
            reporting.spread(seconds[name] / seconds[PACER], ".2f"),
        ]
        for name, ((setting, steps), _, runs) in outcomes.items()
    ]
    header = "Optimizer", "Learning rate", "Others", "`b1`", "Decay share", "Steps", "Loss", "Seconds"
    reporting.print_table("To the validation loss of a tuned AdamW", [*header, "Share of AdamW's"], rows)
    goal = np.mean([run.validation[-1] for run in outcomes[PACER].runs])
    style = {"ylabel": "validation loss", "ylim": (goal - 0.05, goal + 0.7)}
    reporting.plot("shakespeare", outcomes, lambda run: run.validation, **style)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.shakespeare", description=__doc__)
    parser.add_argument("--text", type=Path, help=f"a UTF-8 file; nanoGPT's is at {SOURCE}")
    parser.add_argument("--size", choices=SIZES, default="cpu", help="gpu has only the published run")
    parser.add_argument("--only", choices=("published", "race"), help="by default both")
    parser.add_argument("--tune", action="store_true", help="search for the race's settings again")
    parser.add_argument(
        "--short", action="store_true", help="a tiny model on Python's help pages, as a check"
    )
    options = parser.parse_args(arguments)
    if options.size == "gpu" and (options.tune or options.only == "race"):
        parser.error(
            "the race needs --size cpu: the larger model overfits, so its last loss is not its best."
        )
    size = SHORT._replace(dropout=SIZES[options.size].dropout) if options.short else SIZES[options.size]
    text = SHORT_TEXT if options.short and not options.text else read_text(parser, options.text, size)
    if options.only != "race":
        losses = reporting.spread(published(text, size), ".3f")
        print(
            f"nanoGPT's setting reaches {losses}. On its text, it reports {PUBLISHED_LOSSES[options.size]}."
        )
    if options.only != "published" and options.size == "cpu":
        share = size.steps / SIZES["cpu"].steps
        recorded = {name: Entry(setting, round(share * steps)) for name, (setting, steps) in TUNED.items()}
        report(race(text, size, tune(text, size) if options.tune else recorded))


def read_text(parser: argparse.ArgumentParser, path: Path | None, size: nanogpt.Size) -> str:
    if path is None:
        parser.error(f"download the text from {SOURCE}, and pass its path as --text.")
    try:
        text = path.expanduser().read_text("utf-8-sig")
    except (OSError, RuntimeError, UnicodeDecodeError) as error:
        parser.error(f"cannot read --text: {error}. nanoGPT's text is at {SOURCE}.")
    if "\0" in text:
        parser.error("--text holds NUL characters, as UTF-16 does. Save it as UTF-8.")
    if len(text) < (least := 10 * (size.batch * size.context + 1)):
        parser.error(f"--text has {len(text):,} characters, and one batch for validation takes {least:,}.")
    return text


if __name__ == "__main__":
    main()
