"""Replays steps recorded from the original optimizers."""

import jax
import jax.numpy as jnp
import pytest

from benchmarks.report.records import NAMES, float32_limit, replay

pytestmark = pytest.mark.optimized


def test_every_record_is_present():
    assert len(NAMES) == 24


@pytest.mark.parametrize("name", NAMES)
def test_float64_replay(name):
    with jax.enable_x64():
        error, tolerance = replay(name, jnp.float64)
    assert error <= tolerance


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_float32_replay(name):
    assert replay(name, jnp.float32)[0] <= float32_limit(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith("adahessian")])
def test_replay_with_computed_products(name):
    with jax.enable_x64():
        error, tolerance = replay(name, jnp.float64, compute_products=True)
    assert error <= tolerance


if __name__ == "__main__":  # Prints the errors behind docs/results/agreement.md.
    print("| Record | Error in float64 | Error in float32 |\n|---|---|---|")
    for name in NAMES:
        with jax.enable_x64():
            in_float64 = replay(name, jnp.float64)[0]
        print(f"| `{name}` | {in_float64:.0e} | {replay(name, jnp.float32)[0]:.0e} |")
