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

KEY, DRAWS = jax.random.key(0), 4000
PARAMS = random_tree(0, {"first": (3, 4), "second": (4, 5)})
INPUTS = random_tree(1, (4, 3, 3))
# The last device of four has nothing but padding.
WEIGHTS = jnp.array([[1, 1, 1], [2, 0.5, 0], [1, 0, 0], [0, 0, 0]])
LIKELIHOODS = pytest.mark.parametrize("likelihood", ["softmax", "gaussian"])


def model(params, inputs, activation=jnp.tanh):
    return activation(inputs @ params["first"]) @ params["second"]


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


LABELS, MASK = jnp.arange(12).reshape(4, 3) % 5, np.float32(WEIGHTS > 0)


def entropies(logits):
    return optax.softmax_cross_entropy_with_integer_labels(logits, LABELS)


def on_host(function, *arrays):
    return jax.pure_callback(function, jax.ShapeDtypeStruct.like(arrays[0]), *arrays)


@jax.custom_vjp
def fused_entropies(logits):
    return entropies(logits)


fused_entropies.defvjp(
    lambda z: (entropies(z), on_host(np.subtract, jax.nn.softmax(z), jax.nn.one_hot(LABELS, 5))),
    lambda errors, g: (g[..., None] * errors,),
)


def masked_sum(z):
    return jnp.sum(entropies(z) * MASK), z


def from_log_probabilities(log_p):
    return -jnp.sum(log_p[..., 0] * MASK), log_p


def with_a_mutable_mask(z):
    mask = jax.new_ref(jnp.zeros_like(MASK, bool))
    mask[...] = MASK > 0
    return jnp.sum(entropies(z) * mask[...]), z


def sureness(z):
    return jax.lax.stop_gradient(jax.nn.softmax(z).max(-1))


# Each loss of the outputs, and the weight that it gives each example.
WEIGHED = {
    "masked": (lambda z: (jnp.mean(entropies(z), where=MASK > 0), z), MASK / MASK.sum()),
    "scaled": (lambda z: (1e-12 * entropies(z).mean(), z), np.full((4, 3), 1e-12 / 12)),
    "shifted": (lambda z: (-jax.nn.log_softmax(z[:, :-1])[..., 0].sum(), z), np.tile([1.0, 1, 0], (4, 1))),
    "sliced twice": (lambda z: (jnp.sum(-jax.nn.log_softmax(z[1:])[..., 0] * MASK[1:]), z[1:]), MASK[1:]),
    "log_softmax": (lambda z: from_log_probabilities(jax.nn.log_softmax(z)), MASK),
    "logsumexp": (lambda z: from_log_probabilities(z - jax.nn.logsumexp(z, -1, keepdims=True)), MASK),
    "log_softmax, only returned": (lambda z: (masked_sum(z)[0], jax.nn.log_softmax(z)), MASK),
    "log of softmax": (lambda z: from_log_probabilities(jnp.log(jax.nn.softmax(z))), MASK),
    "log_softmax, reversed": (lambda z: from_log_probabilities(jax.nn.log_softmax(z)[:, ::-1]), MASK),
    "linear": (lambda z: from_log_probabilities(z + 5), np.full((4, 3), 1 / 12)),
    "mutable": (with_a_mutable_mask, MASK),
    "inner calls": (jax.jit(jax.checkpoint(masked_sum)), MASK),
    "reshaped": (lambda z: (masked_sum(z)[0], z.reshape(12, 5)), MASK.ravel()),
    "fused": (lambda z: (jnp.sum(fused_entropies(z) * MASK), z), MASK),
    "by the outputs": (lambda z: (jnp.sum(entropies(z) * sureness(z)), z), sureness(model(PARAMS, INPUTS))),
    "squared": (lambda z: (jnp.sum((z - 1e6) ** 2 * WEIGHTS[..., None]), z), 2 * np.asarray(WEIGHTS)),
    "squared, of other outputs": (lambda z: (jnp.sum(z**2), 2 * z), np.full((4, 3), 1 / 12)),
}


@pytest.mark.by_version
@pytest.mark.parametrize("name", WEIGHED)
def test_the_examples_weigh_what_they_do_in_the_loss(name):
    (end, weights), likelihood = WEIGHED[name], "gaussian" if "squared" in name else "softmax"
    derivatives = ox.value_grad_and_gauss_newton_diag(lambda p: end(model(p, INPUTS)), likelihood=likelihood)
    found, mean = jax.jit(lambda p: [derivatives(p, key=KEY, example_weights=w) for w in (None, weights)])(
        PARAMS
    )
    assert_close(found[:2], mean[:2], atol=0)
    assert_close(found[2], optax.tree.scale(np.sum(weights), mean[2]), 1e-3, 0)


def test_a_sigmoid_gets_the_curvature_of_each_output():
    def diag(loss):
        derivatives = ox.value_grad_and_gauss_newton_diag(lambda z: (loss(z).sum(), z), likelihood="gaussian")
        return jax.jit(derivatives)(INPUTS, key=KEY)[2]

    odds = jax.nn.sigmoid(INPUTS)
    assert_close(diag(jax.nn.softplus), odds * (1 - odds) * diag(lambda z: z**2 / 2), 1e-4)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_the_weights_of_a_half_precision_loss(dtype):
    derivatives = ox.value_grad_and_gauss_newton_diag(lambda z: (masked_sum(z)[0] / 1e7, z))
    run = jax.jit(lambda z, w: derivatives(z, key=KEY, example_weights=w, loss_scale=2.0**15)[2])
    logits = model(PARAMS, INPUTS).astype(dtype)
    assert_close(run(logits, None), run(logits.astype(float), MASK) * MASK.sum() / 1e7, 0.05, 1e-6)


@pytest.mark.by_version
@pytest.mark.parametrize("mode", ["Explicit", "shard_map", "unchecked"])
def test_the_weights_on_four_devices(mode):
    def run(z, weights, axis_name=None):
        def loss(params):
            logits, total = z * params, (lambda x: jax.lax.psum(x, "x")) if axis_name else lambda x: x
            return total(-jnp.sum(jax.nn.log_softmax(logits)[..., 0] * weights)), logits

        return ox.value_grad_and_gauss_newton_diag(loss, axis_name=axis_name)(jnp.ones(3), key=KEY)

    mesh = cpu_mesh(kind="Explicit" if mode == "Explicit" else "Auto")
    specs = {"in_specs": P("x"), "out_specs": P(), "check_vma": mode == "shard_map"}
    mapped = (
        run
        if mode == "Explicit"
        else jax.shard_map(functools.partial(run, axis_name="x"), mesh=mesh, **specs)
    )
    with jax.set_mesh(mesh):
        found = jax.jit(mapped)(*place((INPUTS, WEIGHTS), mesh, P("x")))
    assert_close(found, jax.jit(run)(INPUTS, WEIGHTS), 1e-4)


def test_the_loss_runs_once_and_may_branch_on_its_batch():
    calls = []

    def loss(z, mask):
        z = z[mask > 0]
        jax.debug.callback(lambda _: calls.append("run"), z)
        return -jax.nn.log_softmax(z)[:, 0].sum(), z, "text"

    derivatives = ox.value_grad_and_gauss_newton_diag(loss, has_aux=True)
    (_, aux), _, diag = derivatives(jnp.zeros((3, 2)), jnp.array([1, 0, 1]), key=KEY)
    jax.effects_barrier()
    assert (aux, calls) == ("text", ["run"])
    assert_close(diag, np.outer([1, 0, 1], [0.25, 0.25]))


@pytest.mark.cheap
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda z: jax.lax.scan(lambda total, x: (total + jnp.sum(x**2), x * x), 0.0, z), "one `scan`"),
        (lambda z: (z.sum() if z.sum() > 0 else -z.sum(), z), "cannot be traced"),
    ],
)
def test_weights_that_cannot_be_found_must_be_given(function, message):
    derivatives = ox.value_grad_and_gauss_newton_diag(function)
    with pytest.raises((TypeError, ValueError), match=f"(?s){message}.*`example_weights`"):
        derivatives(jnp.ones((2, 2)), key=KEY)


@pytest.mark.cheap
@pytest.mark.parametrize("then", [lambda z: z, jax.nn.log_softmax, lambda z: z[:-1]])
def test_outputs_without_a_derivative_are_refused(then):
    derivatives = ox.value_grad_and_gauss_newton_diag(lambda z: (z.sum(), then(jax.lax.stop_gradient(z))))
    with pytest.raises(ValueError, match="without `stop_gradient`"):
        derivatives(jnp.ones((2, 2)), key=KEY)


def test_the_nnx_form_finds_the_weights():
    derivatives = nnx_value_grad_and_gauss_newton_diag(lambda model: masked_sum(model(INPUTS)))
    run = nnx.jit(lambda model: [derivatives(model, key=KEY, example_weights=w)[2] for w in (None, MASK)])
    found, mean = run(nnx.Linear(3, 5, rngs=nnx.Rngs(0)))
    assert_close(found, optax.tree.scale(MASK.sum(), mean), 1e-3)
