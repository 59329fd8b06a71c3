"""Temporary memory of compiled steps on CPU, as a share of the parameters' size."""

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_extras as ox
from support import assert_close, random_tree, seven_bytes, six_bytes, train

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
        (ox.skip_nonfinite(optax.chain(ox.clip_by_global_norm(5.0), ox.adan(**DECAY))), 0.15),
        (ox.skip_nonfinite(ox.chain(ox.clip_by_global_norm(5.0), ox.adan(**DECAY))), 0.07),
        (ox.with_bfloat16_state(ox.adamw(**DECAY)), 0.01),
        # JAX 0.10 copies two of these moments, which are half a parameter each.
        (ox.skip_nonfinite(ox.with_bfloat16_state(ox.adan(**DECAY))), 1.0 if OLD_JAX else 0.07),
        (ox.accumulate(ox.adamw(**DECAY), 4), 1.01),
    ],
    ids=[
        "adamw",
        "adan",
        "lamb",
        "ralars",
        "clipped",
        "guarded",
        "optax's chain",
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
        # The largest leaf's low bytes are copied. JAX 0.10 copies those of all leaves at once.
        (seven_bytes(ox.adamw(**DECAY)), 1.1 if OLD_JAX else 0.62),
        (
            ox.skip_nonfinite(seven_bytes(ox.chain(ox.adan(**DECAY, max_grad_norm=5.0)))),
            1.25 if OLD_JAX else 0.62,
        ),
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
            for chain in (ox.chain, optax.chain)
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


@pytest.mark.slow
def test_adans_large_leaves_take_turns():
    """The last leaf's moments wait for the first's, and so the compiled program reads that gradient."""

    def bytes_read(tx):
        params = [shaped(512, 512), shaped(3), shaped(256, 128)]
        last = jax.jit(lambda grads, state: tx.update(grads, state)[1].mu[-1])
        return (
            last.lower(params, jax.eval_shape(tx.init, params))
            .compile()
            .memory_analysis()
            .argument_size_in_bytes
        )

    assert bytes_read(ox.scale_by_adam()) < 4 * 512 * 512 < bytes_read(ox.scale_by_adan())
    shapes = [(256, 128), (3,), (2**15,), (2, 128, 128)]
    params, *gradients = (random_tree(seed, shapes) for seed in range(4))
    apart = [train(ox.adan(**DECAY), w, grads)[0] for w, *grads in zip(params, *gradients, strict=True)]
    assert_close(train(ox.adan(**DECAY), params, gradients)[0], apart)
