import gc
import itertools
import math
import os
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import pytest
from hypothesis import settings

import optax_extras as ox

jax.config.update("jax_num_cpu_devices", 4)

# Compiling is most of the tests' time, so all workers and runs share one cache. So do the processes that
# a test starts, through the environment.
for name, value in {
    "jax_compilation_cache_dir": os.environ.get(
        "JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parent / ".jax_cache")
    ),
    "jax_persistent_cache_min_compile_time_secs": 0,
    "jax_traceback_in_locations_limit": 0,  # Only a profiler reads the source lines in a compiled program.
}.items():
    jax.config.update(name, value)
    os.environ[name.upper()] = str(value)

settings.register_profile("seeded", derandomize=True, max_examples=12, deadline=None, database=None)
settings.load_profile("seeded")

# Importing it would register its wrapper, so its test runs it in a process of its own.
collect_ignore = ["tests/support/wrapper_template.py"]


def pytest_addoption(parser):
    parser.addoption("--one-in", type=int, default=1, metavar="N", help="run one in N of each test's cases")


def _sample(cases, one_in):
    """Each next case brings the most values that have not been tried. A hash decides among equals."""
    left = sorted(cases, key=lambda case: zlib.crc32(case.nodeid.encode()))
    values = {case: set(enumerate(case.name.strip("]").split("-"))) for case in cases}
    tried = set()
    for _ in range(math.ceil(len(cases) / one_in)):
        left.remove(case := max(left, key=lambda case: len(values[case] - tried)))
        tried |= values[case]
        yield case


def _samples(items, one_in):
    tests = itertools.groupby(items, lambda item: item.nodeid.split("[")[0])
    return {case for _, cases in tests for case in _sample(list(cases), one_in)}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Of a test's cases, `make test` runs one in five."""
    sampled = [item for item in items if not any(map(item.get_closest_marker, ("slow", "cheap")))]
    for case in set(sampled) - _samples(sampled, 5):
        case.add_marker(pytest.mark.slow)
    if (one_in := config.getoption("one_in")) > 1:
        items[:] = filter(_samples(items, one_in).__contains__, items)
    gc.freeze()  # Every full collection would go through all that has been imported.
    gc.set_threshold(50_000)  # Tracing makes so many objects that the default collects too often.


@pytest.fixture(autouse=True)
def _names_for_docstrings(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, optax=optax, ox=ox)


@pytest.fixture(autouse=True, scope="module")
def _bounded_memory():
    # Compiled programs pile up otherwise, until the process runs out of memory maps.
    yield
    jax.clear_caches()


@pytest.fixture(autouse=True, scope="module")
def _quick_compilation(request):
    """Most programs here are tiny, and take longer to compile than to run. XLA's passes still run."""
    is_quick = request.node.get_closest_marker("optimized") is None
    jax.config.update("jax_disable_most_optimizations", is_quick)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", str(is_quick))  # For the processes that a test starts.
        yield


@pytest.fixture(autouse=True)
def _full_precision_products():
    # A GPU multiplies float32 matrices to three digits unless told otherwise.
    with jax.default_matmul_precision("highest"):
        yield
