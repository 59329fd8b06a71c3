"""The demo's command line."""

import argparse
import contextlib
import importlib.util
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

import jax

from optax_extras._demo.settings import BATCH_SIZE, CURVATURE, OPTIMIZERS, PRECISIONS, TASKS

_EXTRAS = ("flax", "matplotlib", "tqdm")
_DATA_PACKAGES = {"mnist1d": "mnist1d", "digits": "sklearn"}
_PICTURES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")


def _integer(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        with contextlib.suppress(ValueError):
            if low <= int(text) <= high:
                return int(text)
        raise argparse.ArgumentTypeError(f"must be a whole number from {low} to {high}, got {text!r}")

    return parse


def _one_word(text: str) -> str:
    return re.sub(r"[-_\s]", "", text.lower()).replace("bytes", "byte")


def _optimizer_names(text: str) -> list[str]:
    names = text.lower().replace(",", " ").split()
    for name in names or [text]:
        if name not in OPTIMIZERS:
            raise argparse.ArgumentTypeError(
                f"unknown optimizer {name!r}; choose from {', '.join(OPTIMIZERS)}"
            )
    return names


def _picture(text: str) -> Path:
    try:
        return _writable_picture(text)
    except (OSError, RuntimeError) as error:  # Such as too long a name, or an unknown "~user".
        raise argparse.ArgumentTypeError(f"cannot write {text!r}: {error}") from None


def _writable_picture(text: str) -> Path:
    path = Path(text).expanduser()
    if path.is_dir() or path.suffix.lower() not in _PICTURES:
        raise argparse.ArgumentTypeError(f"{text!r} must be a file that ends in {', '.join(_PICTURES)}")
    nearest = next(place for place in (path, *path.absolute().parents) if place.exists())
    if not os.access(nearest, os.W_OK) or (nearest != path and not nearest.is_dir()):
        raise argparse.ArgumentTypeError(f"cannot write {text!r}: '{nearest}' is read-only or not a folder")
    return path


def _parser() -> _Parser:
    parser = _Parser(prog="optax-extras", description="Train a small Flax model with each optimizer.")
    add = parser.add_argument
    add("--task", type=_one_word, choices=TASKS, default="mnist1d")
    add(
        "--optimizers",
        type=_optimizer_names,
        nargs="+",
        action="extend",
        metavar="NAME",
        help=f"any of {', '.join(OPTIMIZERS)} (default: all)",
    )
    defaults = ", ".join(f"{settings.steps} for {name}" for name, settings in TASKS.items())
    add("--steps", type=_integer(1, 2**31 - 1), help=f"default: {defaults}")
    add("--seed", type=_integer(0, 2**31 - 1), default=0, help="default: 0")
    add("--output", type=_picture, help="the picture of the learning curves (default: TASK.png)")
    add(
        "--precision",
        type=_one_word,
        choices=PRECISIONS,
        default="float32",
        help="the parameters' dtype, or a low-memory setup: bf16 with 8-bit optimizer state",
    )
    add("--devices", type=_integer(1, BATCH_SIZE), default=1, help="split each batch over this many devices")
    return parser


def _run(options: argparse.Namespace, output: Path) -> None:
    from tqdm import tqdm

    from optax_extras._demo import report, tasks, training

    task, settings = tasks.load_task(options.task), TASKS[options.task]
    steps = options.steps or settings.steps
    hardware = f"{options.devices} x {jax.devices()[0].device_kind}"
    title = f"{options.task}, {steps} steps, {options.precision}, {hardware}"
    results, layout = {}, training.layout_of(task)
    for name in dict.fromkeys(name for names in options.optimizers or [OPTIMIZERS] for name in names):
        with tqdm(total=steps, desc=f"{name:<10}", unit="step", disable=None) as bar:
            results[name] = training.train(
                task,
                training.make_optimizer(name, settings.optimizers[name], steps, layout),
                curvature=CURVATURE.get(name),
                steps=steps,
                seed=options.seed,
                recipe=training.RECIPES[options.precision],
                devices=options.devices,
                progress=lambda point: bar.update(point.step - bar.n),
            )
    print(f"\n{title}\n{report.table(results)}")
    output.parent.mkdir(parents=True, exist_ok=True)
    report.save_curves(results, title, output)
    print(f"Learning curves: {output}")


def main(arguments: Sequence[str] | None = None) -> None:
    # On a busy host, OpenBLAS's threads make SOAP's small decompositions many times slower.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    parser = _parser()
    options = parser.parse_args(arguments)
    missing = [
        name for name in (*_EXTRAS, _DATA_PACKAGES[options.task]) if not importlib.util.find_spec(name)
    ]
    if missing:
        parser.error(f'the demo needs {", ".join(missing)}: run `pip install ".[demo]"` in the clone')
    if options.devices > 1:
        # Without an accelerator, split the CPU. That is too late if a caller has started JAX.
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", options.devices)
    if options.devices > jax.local_device_count():
        parser.error(
            f"argument --devices: {options.devices} asked for, but JAX finds {jax.local_device_count()}"
        )
    try:
        _run(options, options.output or Path(f"{options.task}.png"))
    except OSError as error:
        parser.error(str(error))
    except KeyboardInterrupt:
        parser.exit(130, "\nInterrupted.\n")
