"""Loss against learning rate at three widths of a transformer, with and without `relative_to`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import optax
from matplotlib.figure import Figure

import optax_extras as ox
from benchmarks import reporting, study, transformer, tuning

WIDTHS = (32, 96, 256)
HEAD_WIDTH, STEPS, FIRST_RATE = 16, 500, 0.016
OPTIMIZERS: dict[str, Callable[..., Any]] = {
    "adamw": functools.partial(ox.adamw, b2=tuning.B2),
    "muon": functools.partial(ox.muon, b1=0.9, adam_b2=tuning.B2),
}
Curve = dict[float, float]


def problem_at(width: int) -> study.Problem:
    size = transformer.SMALL._replace(width=width, heads=width // HEAD_WIDTH)
    return transformer.language_modelling(STEPS, size)


def trainer_for(name: str, width: int, is_relative: bool) -> study.Trainer:
    problem = problem_at(width)
    layout = problem.layout().relative_to(problem_at(WIDTHS[0]).layout()) if is_relative else problem.layout()

    def build(setting: tuning.Setting) -> optax.GradientTransformation:
        rate, _ = tuning.schedules(setting, STEPS)
        return OPTIMIZERS[name](rate, layout=layout, **tuning.SHARED)

    return study.Trainer(problem, own_optimizer=(build, tuning.FIRST))


def curve(trainer: study.Trainer, tuned: float | None = None) -> Curve:
    """The loss at rates a factor of 2 apart around the best, √2 apart beside it, and at the `tuned` one."""
    losses: Curve = {}

    def score(rate: float) -> float:
        if (rate := _on_grid(rate)) not in losses:
            losses[rate] = trainer.scorer()(tuning.Setting(rate))
            print(f"  {rate:g}: {losses[rate]:.4f}", flush=True)
        return losses[rate]

    best = study.best_on_grid(score, FIRST_RATE, 2)
    for rate in (best / 4, best * 4, best / math.sqrt(2), best * math.sqrt(2), tuned or best):
        score(rate)
    return dict(sorted(losses.items()))


def _on_grid(rate: float) -> float:
    """Rounded as it is printed, so that no rate runs twice."""
    return float(f"{FIRST_RATE * 2 ** (round(2 * math.log2(rate / FIRST_RATE)) / 2):.3g}")


def best_of(losses: Curve) -> float:
    return min(losses, key=losses.__getitem__)


def curves_of(name: str) -> dict[tuple[int, bool], Curve]:
    """By the width, and by whether the layout is relative to the narrowest model's."""
    narrow = curve(trainer_for(name, WIDTHS[0], False))
    wider = {
        (width, is_relative): curve(trainer_for(name, width, is_relative), best_of(narrow))
        for width in WIDTHS[1:]
        for is_relative in (False, True)
    }
    return {(WIDTHS[0], False): narrow, (WIDTHS[0], True): narrow, **wider}


def report(results: dict[str, dict[tuple[int, bool], Curve]]) -> None:
    figure = Figure(figsize=(10, 3.4 * len(results)), layout="constrained")
    panels, rows = figure.subplots(len(results), 2, sharex=True, sharey="row", squeeze=False), []
    for pair, (name, curves) in zip(panels, results.items(), strict=True):
        tuned = best_of(curves[WIDTHS[0], False])
        for (width, is_relative), losses in curves.items():
            best, axes = best_of(losses), pair[int(is_relative)]
            (line,) = axes.semilogx(list(losses), list(losses.values()), ".-", label=f"width {width}")
            axes.plot(best, losses[best], "o", color=line.get_color())
            axes.set(title=f"{name}, with{'out' * (not is_relative)} relative_to", xlabel="learning rate")
            if width > WIDTHS[0] or not is_relative:
                cells = f"{best:g}", f"{losses[best]:.3f}", f"{losses[tuned]:.3f}"
                rows.append([name, width, "yes" if is_relative else "no", *cells])
        for axes in pair:
            axes.axvline(tuned, color="grey", linestyle=":")
        pair[0].set(ylabel="validation loss")
        pair[1].legend(fontsize="small")
    header = (
        "Optimizer",
        "Width",
        "`relative_to`",
        "Best rate",
        "Its loss",
        "Loss at the narrowest model's rate",
    )
    reporting.print_table(f"Character transformer, {STEPS} steps", header, rows)
    reporting.save_figure(figure, "widths")


def main() -> None:
    report({name: curves_of(name) for name in OPTIMIZERS})


if __name__ == "__main__":
    main()
