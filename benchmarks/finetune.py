"""Runs examples/finetune_gpt2.py with each optimizer, and AdaHessian on its model with each kind of clip."""

import argparse
import contextlib
import functools
import io
import multiprocessing
import resource
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import numpy as np
import optax

import optax_extras as ox
from benchmarks.reporting import hardware, print_table
from examples import finetune_gpt2 as example

ADAHESSIAN_RATE = 3e-3


def in_a_new_process(function: Callable[..., Any], *args: Any) -> Any:
    """So that the peak memory is this run's alone."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def recipe(name: str, precision: str, rate: float, flags: list[str]) -> list[str]:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        saving = ["--checkpoints", folder, "--save-every", str(2**31)]  # Only at the end.
        results = example.main(
            [f"--optimizer={name}", f"--precision={precision}", f"--rate={rate}", *saving, *flags]
        )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return [
        name,
        precision,
        f"{rate:.2g}",
        *(f"{result:.3f}" for result in results.values()),
        f"{peak / 1e9:.2f}",
    ]


def clipped_adahessian(clip: str, rate: float, flags: list[str]) -> list[str]:
    options = example.command_line().parse_args(flags)
    graph, params, tokenizer = example.load(options.model, np.float32)
    training, validation = example.examples_of(example.text_of(options.text), tokenizer, options.length)
    tx = ox.adahessian(rate, max_grad_norm=1.0 if clip == "gradient" else None)
    tx = ox.chain(tx, optax.clip(rate)) if clip == "step" else tx
    tx = ox.freeze(tx, ox.by_path({"wte/*": True, "wpe/*": True}))
    derivatives = ox.value_grad_and_hessian_diag(functools.partial(example.mean_loss, graph), has_aux=True)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def train(params: Any, state: Any, rows: jax.Array, key: jax.Array) -> tuple[Any, Any]:
        _, grads, diag = derivatives(params, rows, key=key)
        updates, state = tx.update(grads, state, params, hessian_diag=diag)
        return optax.apply_updates(params, updates), state

    state, draw = tx.init(params), np.random.default_rng(options.seed)
    for step in range(options.steps):
        params, state = train(params, state, draw.choice(training, options.batch), jax.random.key(step))
    return [clip, f"{rate:.2g}", f"{example.validation_loss(graph, params, validation, options.batch):.3f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the example.")
    parser.add_argument(
        "--tune", action="store_true", help="also try a third of each rate, and three times it"
    )
    options, flags = parser.parse_known_args()
    runs = [("adamw", "float32", example.RATES["adamw"])]
    factors = (1 / 3, 1, 3) if options.tune else (1,)
    runs += [(name, "6byte", rate * factor) for name, rate in example.RATES.items() for factor in factors]
    header = ["Optimizer", "Recipe", "Rate", "Loss before", "After", "Averaged", "Step, GB", "Process, GB"]
    print_table("The example", header, [in_a_new_process(recipe, *run, flags) for run in runs])
    clips = [
        in_a_new_process(clipped_adahessian, c, ADAHESSIAN_RATE, flags) for c in ("none", "gradient", "step")
    ]
    print_table("AdaHessian", ["Clip", "Rate", "Loss"], clips)
    print(f"Measured on: {hardware()}")


if __name__ == "__main__":
    main()
