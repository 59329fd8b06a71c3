"""The Gauss-Newton estimate, against the dense matrix."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import P
from jax.flatten_util import ravel_pytree

import optax_extras as ox
from optax_extras.flax import nnx_value_grad_and_gauss_newton_diag
from support import assert_close, assert_identical, cpu_mesh, pairwise, place, random_tree
from support.small_model import INPUTS, PARAMS, WEIGHTS, model, on_host

KEY, DRAWS = jax.random.key(0), 4000
LIKELIHOODS = pytest.mark.parametrize("likelihood", ["softmax", "gaussian"])


def loss(params, inputs, activation=jnp.tanh):
    outputs = model(params, inputs, activation)
    return -jax.nn.log_softmax(outputs)[..., 0].mean(), outputs


def dense_diagonal(likelihood, weights):
    flat, unravel = ravel_pytree(PARAMS)
    jacobians = np.asarray(jax.jacobian(lambda w: model(unravel(w), INPUTS))(flat), float).reshape(12, 5, -1)
    odds = np.asarray(jax.nn.softmax(model(PARAMS, INPUTS)), float).reshape(12, 5)
    hessians = [np.diag(p) - np.outer(p, p) if likelihood == "softmax" else np.eye(5) for p in odds]
    matrices = [j.T @ h @ j for j, h in zip(jacobians, hessians, strict=True)]
    return np.diag(np.average(matrices, 0, None if weights is None else np.ravel(weights)))


def assert_unbiased(estimate, expected):
    draws = jax.jit(jax.vmap(lambda key: ravel_pytree(estimate(key))[0]))(jax.random.split(KEY, DRAWS))
    errors = np.std(draws, 0) / DRAWS**0.5
    scores = (np.mean(draws, 0) - expected) / errors
    assert (errors < 0.05 * expected).all() and np.abs(scores).max() < 4 and np.mean(scores**2) < 2.5


@pytest.mark.slow
@LIKELIHOODS
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "padded"])
def test_the_estimate_is_unbiased(likelihood, weights):
    derivatives = ox.value_grad_and_gauss_newton_diag(loss, likelihood=likelihood)
    assert_unbiased(
        lambda key: derivatives(PARAMS, INPUTS, key=key, example_weights=weights)[2],
        dense_diagonal(likelihood, weights),
    )
    expected = jax.value_and_grad(lambda params: loss(params, INPUTS)[0])(PARAMS)
    assert_close(derivatives(PARAMS, INPUTS, key=KEY, example_weights=weights)[:2], expected)


@pytest.mark.slow
@pytest.mark.by_version
@pairwise(
    likelihood=["softmax", "gaussian"],
    weights=[None, WEIGHTS],
    mode=["Auto", "Explicit", "shard_map", "unchecked", "pmap"],
)
def test_four_devices_make_the_draw_of_one(likelihood, weights, mode):
    def run(params, inputs, weights, axis_name=None):
        derivatives = ox.value_grad_and_gauss_newton_diag(loss, likelihood=likelihood, axis_name=axis_name)
        key = KEY if axis_name is None else jax.random.split(KEY, 4).at[0].set(KEY)[jax.lax.axis_index("x")]
        return derivatives(params, inputs, key=key, example_weights=weights)

    mesh, named = (
        cpu_mesh(kind="Explicit" if mode == "Explicit" else "Auto"),
        functools.partial(run, axis_name="x"),
    )
    if mode == "pmap":
        batch = jax.tree.map(lambda array: np.asarray(array)[:, None], (INPUTS, weights))
        found = jax.pmap(lambda batch: named(jax.device_get(PARAMS), *batch), "x")(batch)
        found = jax.tree.map(lambda leaf: np.asarray(leaf)[3], found)
    else:
        specs = {"in_specs": (P(), P("x"), P("x")), "out_specs": P(), "check_vma": mode == "shard_map"}
        function = run if mode in ("Auto", "Explicit") else jax.shard_map(named, mesh=mesh, **specs)
        with jax.set_mesh(mesh):
            found = jax.jit(function)(place(PARAMS, mesh, P()), place(INPUTS, mesh, P("x")), weights)
    assert_close(found, run(PARAMS, INPUTS, weights), 1e-4)


@pytest.mark.parametrize(
    ("axis_name", "spec", "message"), [(None, P(), "pass it as `axis_name`"), ("x", P("x"), "hold copies")]
)
def test_a_split_that_would_bias_it_is_refused(axis_name, spec, message):
    derivatives = ox.value_grad_and_gauss_newton_diag(
        lambda w, x: ((w * x).sum(), w * x), axis_name=axis_name
    )
    mapped = jax.shard_map(
        lambda w, x: derivatives(w, x, key=KEY)[2], mesh=cpu_mesh(), in_specs=(spec, P("x")), out_specs=spec
    )
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(mapped, jnp.ones((4, 2)), jnp.ones((4, 2)))


def test_a_function_with_one_derivative_works_and_the_hessians_error_says_so():
    fused = jax.custom_vjp(lambda x: on_host(np.tanh, x))
    fused.defvjp(lambda x: (fused(x),) * 2, lambda y, g: (on_host(lambda y, g: g * (1 - y * y), y, g),))
    derivatives = ox.value_grad_and_gauss_newton_diag(loss)
    assert_close(
        derivatives(PARAMS, INPUTS, activation=fused, key=KEY), derivatives(PARAMS, INPUTS, key=KEY), 1e-4
    )
    with pytest.raises(TypeError, match="value_grad_and_gauss_newton_diag"):
        ox.value_grad_and_hessian_diag(lambda params: loss(params, INPUTS, fused)[0])(PARAMS, key=KEY)


def test_it_costs_less_than_two_gradients():
    def flops(function):
        params = random_tree(0, {"first": (128, 256), "second": (256, 64)})
        return jax.jit(function).lower(params, jnp.ones((64, 128))).compile().cost_analysis()["flops"]

    gradient = flops(jax.value_and_grad(loss, has_aux=True))
    assert (
        gradient < flops(functools.partial(ox.value_grad_and_gauss_newton_diag(loss), key=KEY)) < 2 * gradient
    )


@pytest.mark.slow
def test_a_loss_scale_multiplies_both_once_and_a_dynamic_one_removes_it():
    derivatives = jax.jit(ox.value_grad_and_gauss_newton_diag(loss))
    plain, scaled = (derivatives(PARAMS, INPUTS, key=KEY, loss_scale=scale) for scale in (1.0, 1024.0))
    assert_close(scaled, (plain[0], *optax.tree.scale(1024.0, plain[1:])))
    for inner in (ox.sophia(0.1, rho=1e3), ox.adahessian(0.1)):
        tx = ox.with_dynamic_loss_scale(inner, 1024.0)
        found = tx.update(scaled[1], tx.init(PARAMS), PARAMS, hessian_diag=scaled[2])[0]
        assert_close(found, inner.update(plain[1], inner.init(PARAMS), PARAMS, hessian_diag=plain[2])[0])


def test_a_loss_scale_saves_a_half_precision_estimate():
    derivatives = ox.value_grad_and_gauss_newton_diag(
        lambda w: (w.sum(), w * 1e-4 * 1e-4), likelihood="gaussian"
    )
    half, full = (jnp.ones((8, 2), dtype) for dtype in (jnp.float16, jnp.float32))
    assert not derivatives(half, key=KEY)[2].any()
    _, grads, diag = derivatives(half, key=KEY, loss_scale=2.0**15)
    assert (grads.dtype, diag.dtype) == (jnp.float16, jnp.float32)
    assert_close(diag / 2**15, derivatives(full, key=KEY)[2], 0.03, 0)


@pytest.mark.slow
def test_masked_classes_and_a_batch_of_padding():
    def masked(w):
        logits = jnp.where(jnp.array([True, True, False]), w, -jnp.inf)
        return -jax.nn.log_softmax(logits)[0, 0], logits

    derivatives, w = ox.value_grad_and_gauss_newton_diag(masked), jnp.zeros((1, 3))
    assert_close(derivatives(w, key=KEY)[2], np.array([[0.25, 0.25, 0]]))
    assert_close(derivatives(w, key=KEY, example_weights=[False])[2], np.zeros((1, 3)))


@pytest.mark.slow
def test_aux_with_integer_and_complex_leaves():
    def loss(params):
        parts = jnp.stack([2 * params["z"].real, 4 * params["z"].imag])
        return parts.sum(), parts, {"seen": params["count"]}

    params = {"count": jnp.array(3), "z": jnp.array(1 + 1j)}
    derivatives = ox.value_grad_and_gauss_newton_diag(loss, likelihood="gaussian", has_aux=True)
    (value, aux), grads, diag = derivatives(params, key=KEY)
    assert (value, aux, grads["count"], diag["count"], diag["z"].dtype) == (6, {"seen": 3}, 0, 0, jnp.float32)
    assert_unbiased(lambda key: derivatives(params, key=key)[2]["z"], np.array([(4 + 16) / 2]))


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (jnp.sum, {}, r"must give \(value, outputs\)"),
        (lambda w: (w, w), {}, "`value`"),
        (lambda w: (w.sum(), {"logits": w}), {}, "`outputs`"),
        (lambda w: (w.sum(), w[..., :1]), {}, "one class"),
        (lambda w: (w.sum(), w), {"example_weights": np.ones(2)}, "`example_weights` must have the shape"),
        (lambda w: (w.sum(), w), {"example_weights": -np.ones((2, 2))}, "not negative"),
        (lambda w: (w.sum(), w), {"loss_scale": 0}, "`loss_scale`"),
    ],
)
def test_bad_input(function, arguments, message):
    derivatives = ox.value_grad_and_gauss_newton_diag(function)
    with pytest.raises((TypeError, ValueError), match=message):
        jax.jit(lambda w: derivatives(w, key=KEY, **arguments))(jnp.ones((2, 2, 3)))


@pytest.mark.slow
@pytest.mark.parametrize("has_aux", [False, True])
def test_the_nnx_form_runs_the_model_once(has_aux):
    def build():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(
            nnx.Linear(3, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.3, rngs=rngs)
        )

    def loss(model, inputs):
        outputs = model(inputs)
        return jnp.mean(outputs**3), outputs, *[7] * has_aux

    ours, theirs, options = build(), build(), {"key": KEY, "example_weights": WEIGHTS, "loss_scale": 2.0}
    derivatives = nnx_value_grad_and_gauss_newton_diag(loss, has_aux=has_aux)
    found = nnx.jit(lambda model: derivatives(model, INPUTS, **options))(ours)
    graph, params, rest = nnx.split(build(), nnx.Param, ...)
    pure = ox.value_grad_and_gauss_newton_diag(
        lambda params: loss(nnx.merge(graph, params, rest, copy=True), INPUTS), has_aux=has_aux
    )
    assert_close(found, pure(params, **options), 1e-4, 1e-5)
    theirs(INPUTS)
    assert_close(*(nnx.state(model, nnx.BatchStat) for model in (ours, theirs)))
    assert_identical(*(nnx.state(model, nnx.RngCount) for model in (ours, theirs)))
