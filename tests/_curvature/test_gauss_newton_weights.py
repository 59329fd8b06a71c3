"""The Gauss-Newton estimate weighs each example as the loss does."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import P

import optax_extras as ox
from optax_extras.flax import nnx_value_grad_and_gauss_newton_diag
from support import assert_close, cpu_mesh, place
from support.small_model import INPUTS, PARAMS, WEIGHTS, model, on_host

KEY = jax.random.key(0)
LABELS, MASK = jnp.arange(12).reshape(4, 3) % 5, np.float32(WEIGHTS > 0)


def entropies(logits):
    return optax.softmax_cross_entropy_with_integer_labels(logits, LABELS)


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
