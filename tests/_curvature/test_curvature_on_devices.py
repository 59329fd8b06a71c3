"""Hutchinson's estimate, and the gradient that comes with it, on four devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import optax_extras as ox
from support import assert_close, cpu_mesh, place, random_tree
from support.devices import BATCH, KEY, MODEL, MODEL_SPECS, model_loss, over_x

pytestmark = [pytest.mark.slow, pytest.mark.by_version]


@pytest.mark.parametrize("check_vma", [True, False])
def test_replicas_share_a_probe_even_with_different_keys(check_vma):
    def derivatives(batch):
        key = jax.random.fold_in(KEY, jax.lax.axis_index("x"))
        return ox.value_grad_and_hessian_diag(model_loss, axis_name="x", num_samples=2)(MODEL, batch, key=key)

    expected = ox.value_grad_and_hessian_diag(model_loss, num_samples=2)(
        MODEL, BATCH, key=jax.random.fold_in(KEY, 0)
    )
    assert_close(over_x(derivatives, BATCH, check_vma, (P(), P(), P())), expected, atol=1e-5)


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("axis_name", [None, "x"])
@pytest.mark.parametrize("gather", [False, True])
def test_each_shard_draws_its_own_probe(check_vma, axis_name, gather):
    def loss(w):
        return (jax.lax.all_gather(w, "x").sum() if gather else jax.lax.psum(w.sum(), "x")) ** 2 / 2

    derivatives = ox.value_grad_and_hessian_diag(
        loss, num_samples=2000, axis_name=axis_name, shard_axes=P("x")
    )
    grads, diag = over_x(lambda w: derivatives(w, key=KEY)[1:], jnp.ones(8), check_vma)
    assert_close(grads, np.full(8, 8))
    assert_close(diag, np.ones(8), 0, 4 * np.sqrt(7 / 2000))


@pytest.mark.parametrize("check_vma", [True, False])
def test_a_loss_of_one_shard_is_its_term_of_a_sum(check_vma):
    derivatives = ox.value_grad_and_hessian_diag(lambda w: jnp.sum(w**2), shard_axes=P("x"))
    assert_close(over_x(lambda w: derivatives(w, key=KEY)[1:], jnp.ones(8), check_vma), (np.full(8, 2),) * 2)


@pytest.mark.parametrize("check_vma", [True, False])
def test_tensor_and_data_parallel_derivatives(check_vma):
    mesh, specs = cpu_mesh((2, 2), ("x", "y")), MODEL_SPECS["tensor"] | {"gain": P()}
    params = MODEL | {"gain": jnp.array(0.5)}

    def loss(params, batch, total=lambda partial: partial):
        return jnp.mean(
            total(jnp.tanh(params["gain"] * batch @ params["first"] + params["bias"]) @ params["second"]) ** 2
        )

    derivatives = ox.value_grad_and_hessian_diag(loss, axis_name="x", shard_axes=specs)
    mapped = jax.shard_map(
        lambda params, batch: derivatives(params, batch, lambda partial: jax.lax.psum(partial, "y"), key=KEY)[
            :2
        ],
        mesh=mesh,
        in_specs=(specs, P("x")),
        out_specs=(P(), specs),
        check_vma=check_vma,
    )
    result = jax.jit(mapped)(place(params, mesh, specs), place(BATCH, mesh, P("x")))
    assert_close(result, jax.value_and_grad(loss)(params, BATCH), atol=1e-5)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_probes_are_born_sharded(kind):
    mesh = cpu_mesh(kind=kind)
    params = place(random_tree(0, (256, 128)), mesh, P(None, "x"))
    function = jax.jit(lambda w: ox.value_grad_and_hessian_diag(lambda w: jnp.sum(w) ** 2)(w, key=KEY)[2])
    with jax.set_mesh(mesh):
        text = function.lower(params).compile().as_text()
    assert "[256,32]" in text and "[256,128]" not in text


@pytest.mark.parametrize("check_vma", [True, False])
def test_a_collective_for_logging_changes_no_derivative(check_vma):
    def loss(w):
        return jnp.sum(w**2), jax.lax.psum(jnp.sum(w**2), "x")

    derivatives = ox.value_grad_and_hessian_diag(jax.jit(loss), has_aux=True, shard_axes=P("x"))
    result = over_x(lambda w: derivatives(w, key=KEY)[1:], jnp.ones(4), check_vma)
    assert_close(result, (np.full(4, 2), np.full(4, 2)))
