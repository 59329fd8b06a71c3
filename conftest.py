import jax
import jax.numpy as jnp
import optax
import pytest
from hypothesis import settings

import optax_extras as ox

jax.config.update("jax_num_cpu_devices", 4)

settings.register_profile("seeded", derandomize=True, max_examples=12, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _names_for_docstrings(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, optax=optax, ox=ox)


@pytest.fixture(autouse=True, scope="session")
def _compile_each_program_once(tmp_path_factory):
    # Many tests build the same program. Each worker has its own folder, new for every run.
    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("compiled")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(autouse=True, scope="module")
def _bounded_memory():
    # Compiled programs pile up otherwise, until the process runs out of memory maps.
    yield
    jax.clear_caches()


@pytest.fixture(scope="module")
def quick_compilation():
    """For modules that compile many tiny programs: XLA's passes still run, but LLVM's do not."""
    jax.config.update("jax_disable_most_optimizations", True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # For the processes that a test starts.
        yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture(autouse=True)
def _full_precision_products():
    # A GPU multiplies float32 matrices to three digits unless told otherwise.
    with jax.default_matmul_precision("highest"):
        yield
