"""Breaks the core of each wrapper and format on purpose, to see that the shared tests notice.

`make faults` tries them all. As a pytest plugin, this applies the one that `--fault` names.
"""

import re
import subprocess
import sys

import jax.numpy as jnp
import pytest

SUITES = ("tests/test_contract.py", "tests/test_nestings.py")
# The catalogue's entry, what to replace in the package, and a stand-in that runs but is wrong.
FAULTS = {
    "skip_nonfinite": ("_wrappers.skipping._norm", lambda *_: jnp.zeros(())),
    "with_dynamic_loss_scale": (
        "_wrappers.loss_scale.DynamicLossScale._adapt",
        lambda _, state, ok: state[:2],
    ),
    "skip_spikes": ("_wrappers.spikes.Recent.limit", lambda *_: jnp.inf),
    "accumulate": (
        "_wrappers.sums.Sums.plus",
        lambda old, step, terms, *_: type(old)(terms, old.total * 0 + 1),
    ),
    "with_weight_average": (
        "_wrappers.weight_average.WeightAverage._share",
        lambda _, t, dtype: jnp.ones((), dtype),
    ),
    "freeze": ("_wrappers.freeze.Freeze.frozen", lambda *_: set()),
    "with_master_weights": ("_formats.master_weights.current_master", lambda master, weight, dtype: weight),
    "with_master_weights-24": ("_numerics.rounding.joined", lambda weight, low_byte, dtype: weight),
    "with_stochastic_rounding": (
        "_engine.noise.Noise.bits",
        lambda _, model: jnp.full(model.shape, 2**31, "uint32"),
    ),
    "with_bfloat16_state": (
        "_formats.bfloat16_state.Bfloat16Slot.load",
        lambda slot: 2.0 * slot.array.astype("float32"),
    ),
    "with_8bit_state": ("_formats.eight_bits.codes.Code.decode", lambda _, codes, scale: codes / 255 * scale),
}


def pytest_addoption(parser):
    parser.addoption("--fault", choices=FAULTS)


@pytest.fixture(autouse=True, scope="session")
def _fault(request):
    """For the whole run, as a real fault is: the tests' own expectations must suffer from it too."""
    where, stand_in = FAULTS[request.config.getoption("fault")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(f"optax_extras.{where}", stand_in)
        yield


def _pytest(*arguments):
    command = sys.executable, "-m", "pytest", "-x", "-q", "--tb=no", *arguments
    return subprocess.run(command, capture_output=True, text=True)


def is_noticed(fault, suite):
    """Whether a test fails with the fault, and passes without it."""
    output = _pytest(suite, "-p", "support.faults", "--fault", fault, "-k", fault).stdout
    failed = re.search(r"^FAILED (\S+)", output, re.MULTILINE)
    noticed = failed is not None and _pytest(failed[1]).returncode == 0
    print(f"{fault}: {f'fails {failed[1]}' if noticed else f'UNNOTICED by {suite}'}", flush=True)
    return noticed


if __name__ == "__main__":
    noticed = [is_noticed(fault, suite) for fault in sys.argv[1:] or FAULTS for suite in SUITES]
    sys.exit(not all(noticed))
