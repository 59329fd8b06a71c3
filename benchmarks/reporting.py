"""Markdown tables and pictures of a study's outcomes."""

import os
import platform
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

OUTPUT = Path("build")


def hardware() -> str:
    device = jax.devices()[0]
    name = device.device_kind
    if device.platform == "cpu":
        info = Path("/proc/cpuinfo")
        lines = info.read_text().splitlines() if info.exists() else []
        models = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
        name = f"{models[0] if models else platform.processor()} CPU, {os.cpu_count()} cores"
    return f"{name}; Python {platform.python_version()}, JAX {jax.__version__}, optax {optax.__version__}"


def spread(values: Iterable[float], style: str) -> str:
    """The mean and the sample standard deviation."""
    values = list(values)
    return f"{np.mean(values):{style}} ± {np.std(values, ddof=1):{style}}"


def table_row(cells: Sequence[Any]) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print(table_row(row))
    print(flush=True)


def time_to_reach(runs: Sequence[Any], reached: Callable[[Any], np.ndarray]) -> tuple[str, str]:
    """The steps and seconds until `reached(run)` first holds, if it does for every seed."""
    hits = [(run, np.argmax(reached(run))) for run in runs if reached(run).any()]
    if len(hits) < len(runs):
        return f"{len(hits)} of {len(runs)} seeds", "-"
    return spread((run.steps[i] for run, i in hits), ".0f"), spread(
        (run.seconds[i] for run, i in hits), ".1f"
    )


def save_figure(figure: Any, name: str) -> None:
    OUTPUT.mkdir(exist_ok=True)
    figure.savefig(OUTPUT / f"{name}.png", dpi=100)
    print(f"Saved {OUTPUT / name}.png. Measured on: {hardware()}")


def plot(name: str, outcomes: dict[str, Any], curve: Callable[[Any], np.ndarray], **style: Any) -> None:
    """The mean curve of each outcome, and the range of its seeds, by steps and by seconds."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    for axes, unit in zip(figure.subplots(1, 2, sharey=True), ("steps", "seconds"), strict=True):
        for label, outcome in outcomes.items():
            x = np.mean([getattr(run, unit) for run in outcome.runs], axis=0)
            y = np.array([curve(run) for run in outcome.runs])
            axes.plot(x, y.mean(0), "--" if label.startswith("optax") else "-", label=label)
            axes.fill_between(x, y.min(0), y.max(0), alpha=0.12)
        axes.set(xlabel=unit, **style)
    axes.legend(fontsize="small")
    save_figure(figure, name)
