"""What users of optax's own optimizers count on, beyond the contract suite."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_extras as ox
from support import assert_close, run_python
from support.catalogue import CATALOGUE, OPTIMIZERS

pytestmark = pytest.mark.optimized


def parabola(dtype):
    target = jnp.array([1.0, -1.0, 1.0], dtype) * (1 + 1j if dtype == "complex64" else 1)
    return jnp.array([-1.0, 10.0, 1.0], dtype), target, lambda x: jnp.vdot(x - target, x - target).real


def rosenbrock(dtype):
    def loss(x):
        return (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2

    return jnp.array([0.1, 0.2], dtype), jnp.ones(2, dtype), loss


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(
    ("problem", "dtype"), [(parabola, "float32"), (parabola, "complex64"), (rosenbrock, "float32")]
)
def test_reaches_the_minimum(name, problem, dtype):
    start, target, loss = problem(dtype)
    tx = CATALOGUE[name].factory(optax.cosine_decay_schedule(CATALOGUE[name].rate, 10_000))

    def step(carry, key):
        params, state = carry
        _, grads, diag = ox.value_grad_and_hessian_diag(loss)(params, key=key)
        updates, state = tx.update(grads.conj(), state, params, hessian_diag=diag)
        return (optax.apply_updates(params, updates), state), None

    (end, _), _ = jax.lax.scan(step, (start, tx.init(start)), jax.random.split(jax.random.key(0), 10_000))
    assert_close(end, target, 0, 0.03)


@pytest.mark.filterwarnings("ignore:`mu_dtype=float16`")
@pytest.mark.parametrize("param_dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("mu_dtype", [None, "bfloat16", "float16", "float32", "complex64"])
def test_mu_dtype(param_dtype, mu_dtype):
    tx, params = ox.adamw(1.0, mu_dtype=mu_dtype), jnp.ones(2, param_dtype)
    updates, state = tx.update(params, tx.init(params), params)
    assert optax.tree.get(state, "mu").dtype == (mu_dtype or "float32")
    assert optax.tree.get(state, "nu").dtype == "float32"
    assert_close(updates, -np.ones(2))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_multi_steps_waits_in_half_precision(name):
    tx, params = optax.MultiSteps(CATALOGUE[name].factory(0.1), 4), jnp.ones(2, jnp.bfloat16)
    updates, _ = jax.jit(tx.update)(params, tx.init(params), params, hessian_diag=params)
    assert updates.dtype == jnp.bfloat16 and not updates.any()


@pytest.mark.slow
def test_import_loads_no_extra_and_starts_no_device():
    run_python(
        "-c",
        "import sys, jax, optax_extras as ox\n"
        "ox.skip_nonfinite(ox.lamb(0.1, mask=ox.weights_only))\n"
        "assert not {'flax', 'matplotlib', 'sklearn', 'mnist1d', 'tqdm'} & set(sys.modules)\n"
        "jax.config.update('jax_num_cpu_devices', 2)  # Raises once a device exists.",
    )
