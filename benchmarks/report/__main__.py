"""Checks and times the library on the devices that JAX finds, and writes a Markdown page."""

import argparse
import faulthandler
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import jax

from benchmarks import reporting
from benchmarks.report import checks, memory, timings


class Page:
    """Saved after every line, so that a run which is cut off loses nothing."""

    def __init__(self, path: Path) -> None:
        self.path, self.lines, self.failures = path, [], 0
        path.parent.mkdir(parents=True, exist_ok=True)

    def add(self, *lines: str, ending: str = "**This report is unfinished.**") -> None:
        self.lines += lines
        self.path.write_text("\n".join([*self.lines, "", ending, ""]), "utf-8")
        print(*lines, sep="\n", flush=True)

    def start_table(self, title: str, text: str, header: Sequence[str]) -> None:
        self.add("", f"## {title}", "", text, "", *map(reporting.table_row, (header, ["---"] * len(header))))

    def add_row(self, name: str, measure: Callable[[], Sequence[str]]) -> None:
        try:
            cells = measure()
        except Exception as error:  # One step that this device cannot run must not hide the others.
            traceback.print_exc()
            cells, self.failures = [f"**Failed** with `{type(error).__name__}`"], self.failures + 1
        self.add(reporting.table_row([name, *cells]))

    def add_checks(self, title: str, text: str, found: Iterable[checks.Check]) -> None:
        def judged(check: checks.Check) -> list[str]:
            value = check.measure()
            self.failures += not value <= check.limit
            return [f"{value:.3g}", f"{check.limit:g}", "Passed" if value <= check.limit else "**Failed**"]

        self.start_table(title, text, ["Check", "Found", "Limit", "Result"])
        for check in found:
            self.add_row(check.name, lambda check=check: judged(check))


def _positive(text: str) -> float:
    if not 0 < float(text) < 1e4:
        raise argparse.ArgumentTypeError(f"must be above 0 and below 10,000, got {text}")
    return float(text)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("--short", action="store_true", help="a few records and tiny models, for a CPU")
    parser.add_argument("--output", type=Path, default=reporting.OUTPUT / "report.md")
    parser.add_argument("--minutes", type=_positive, default=8, help="stop then, and keep what is done")
    options, start = parser.parse_args(), time.monotonic()
    faulthandler.dump_traceback_later(
        60 * options.minutes, exit=True
    )  # A signal would wait for the compiler.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch shares the GPU.
    try:
        page = Page(options.output)
        page.add("# Report of optax_extras", "", f"Measured on one device: {reporting.hardware()}.")
    except OSError as error:
        parser.error(f"cannot write --output: {error}")
    size = timings.SHORT if options.short else timings.FULL
    page.add_checks(
        "Arithmetic", "These run in the device's default precision.", checks.arithmetic(options.short)
    )
    page.add_checks(
        "Records of the original optimizers",
        "Each figure is the largest error in float32, as a share of the whole distance moved.",
        checks.replays(options.short),
    )
    page.add_checks(
        "Sharded steps",
        f"Each figure is the relative distance of a step on all {jax.device_count()} of this machine's"
        " devices from the same step on one.",
        checks.on_all_devices(options.short),
    )
    model = memory.SHORT if options.short else memory.FULL
    page.start_table(
        "Memory",
        f"Bytes for each parameter in a whole step of {model.layers} unrolled MLP layers of width"
        f" {model.width:,}. The device's peak includes what the compiler needs to tune its kernels.",
        memory.HEADER,
    )
    for name, measure in memory.rows(model):
        page.add_row(name, measure)
    page.start_table(
        "Time",
        f"The model is a transformer of depth {size.layers} and width {size.width:,}, with a vocabulary of"
        f" {size.vocabulary:,}. A time is a median, with its interquartile range. A roofline is an"
        " estimate of the time that this compiled program would take at an H100's peak rates.",
        timings.HEADER,
    )
    for name, measure in timings.rows(size):
        page.add_row(name, measure)
    ending = f"Finished in {time.monotonic() - start:.0f} seconds, with {page.failures} failures."
    page.add(ending=ending)
    print(f"{ending} Saved {options.output}.")
    sys.exit(page.failures > 0)


if __name__ == "__main__":
    main()
