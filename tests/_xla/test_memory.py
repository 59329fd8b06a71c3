"""Temporary memory of compiled steps on CPU, as a share of the parameters' size."""

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_extras as ox
from support import seven_bytes, six_bytes

pytestmark = [
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="Steps are tuned for the default device."),
    pytest.mark.optimized,
    pytest.mark.by_version,
]

OLD_JAX = jax.__version_info__ < (0, 11)
DECAY = {"learning_rate": 1e-3, "weight_decay": 0.01}


def shaped(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(
        shape, dtype, sharding=jax.sharding.make_single_device_sharding(jax.devices("cpu")[0])
    )


def temporaries(tx, params, inputs, gradient=lambda params, inputs: inputs, curvature=False):
    def step(params, state, inputs):
        grads = gradient(params, inputs)
        updates, state = tx.update(grads, state, params, **({"hessian_diag": grads} if curvature else {}))
        return ox.apply_updates(params, updates), state

    compiled = (
        jax.jit(step, donate_argnums=(0, 1)).lower(params, jax.eval_shape(tx.init, params), inputs).compile()
    )
    return compiled.memory_analysis().temp_size_in_bytes / (4 * optax.tree.size(params))


@pytest.mark.parametrize(
    ("tx", "most"),
    [
        (ox.adamw(**DECAY), 0.01),
        (ox.adan(**DECAY), 0.01),
        (ox.lamb(**DECAY), 0.13),
        (ox.ralars(**DECAY), 0.13),
        (ox.adamw(**DECAY, max_grad_norm=5.0), 0.15),
        (ox.skip_nonfinite(ox.adamw(**DECAY, max_grad_norm=5.0)), 0.15),
        (ox.skip_nonfinite(ox.chain(ox.clip_by_global_norm(5.0), ox.adan(**DECAY))), 0.07),
        (ox.with_bfloat16_state(ox.adamw(**DECAY)), 0.01),
        # JAX 0.10 copies two of these moments, which adds 1 to the norm's partial sums.
        (ox.skip_nonfinite(ox.with_bfloat16_state(ox.adan(**DECAY))), 1.07 if OLD_JAX else 0.07),
        (ox.accumulate(ox.adamw(**DECAY), 4), 1.01),
    ],
    ids=[
        "adamw",
        "adan",
        "lamb",
        "ralars",
        "clipped",
        "guarded",
        "our chain",
        "bfloat16",
        "guarded bfloat16",
        "accumulated",
    ],
)
def test_dense_steps(tx, most):
    params = [shaped(4096, 512), shaped(512, 512), shaped(512, 2048), shaped(512)]
    assert temporaries(tx, params, params) <= most


@pytest.mark.parametrize(
    ("tx", "most"),
    [
        (six_bytes(ox.adamw(**DECAY)), 0.19),
        # One leaf at a time is held in float32, and the largest is 0.615 of these.
        (seven_bytes(ox.adamw(**DECAY)), 2.55),
        (ox.skip_nonfinite(seven_bytes(ox.chain(ox.adan(**DECAY, max_grad_norm=5.0)))), 2.55),
    ],
    ids=["6 bytes", "7 bytes", "guarded adan"],
)
def test_small_formats_in_bytes_for_each_parameter(tx, most):
    params = [shaped(*shape, dtype=jnp.bfloat16) for shape in [(4096, 512), (512, 512), (512, 2053), (512,)]]
    assert 4 * temporaries(tx, params, params) <= most


def test_half_precision_weights_are_never_widened_in_memory():
    params = [shaped(4096, 512, dtype=jnp.bfloat16)]
    assert temporaries(ox.skip_nonfinite(ox.lamb(**DECAY)), params, params) <= 0.15


@pytest.mark.parametrize("wrap", [lambda tx: tx, ox.skip_nonfinite], ids=["plain", "guarded"])
def test_adahessian_averages_its_curvature_in_place(wrap):
    params = [shaped(4096, 512), shaped(512, 512), shaped(512, 2048), shaped(512)]
    assert temporaries(wrap(ox.adahessian(**DECAY)), params, params, curvature=True) <= 0.15


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: tx,
        *(
            lambda tx, chain=chain: ox.skip_nonfinite(chain(ox.clip_by_global_norm(1.0), tx))
            # JAX 0.10 copies what passes through the branch around an opaque stage.
            for chain in ((ox.chain,) if OLD_JAX else (ox.chain, optax.chain))
        ),
    ],
)
def test_a_sparse_step_copies_no_table(wrap):
    linen = pytest.importorskip("flax.linen")  # The other tests run on the newest JAX too, without Flax.
    from optax_extras.flax import value_and_sparse_grad

    model, params = linen.Embed(500_000, 64), {"params": {"embedding": shaped(500_000, 64)}}
    derivatives = value_and_sparse_grad(lambda params, ids: jnp.sum(model.apply(params, ids) ** 2))
    tx, ids = wrap(ox.sparse_adan(**DECAY)), shaped(2048, dtype=jnp.int32)
    assert temporaries(tx, params, ids, lambda params, ids: derivatives(params, ids)[1]) < 0.1
