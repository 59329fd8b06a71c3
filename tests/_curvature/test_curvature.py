"""The estimator, and spatial averaging."""

import inspect

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl.testing import parameterized
from jax.flatten_util import ravel_pytree

import optax_extras as ox
from support import assert_close, assert_identical, first_update, random_tree

pytestmark = pytest.mark.by_version

KEY = jax.random.key(0)
PARAMS = random_tree(0, {"first": (3, 4), "bias": (4,), "second": (4, 2)})
INPUTS = random_tree(1, (16, 3))


def network_loss(params):
    return jnp.mean(
        jax.nn.logsumexp(jnp.tanh(INPUTS @ params["first"] + params["bias"]) @ params["second"], -1) ** 2
    )


def estimate(loss, params, key=KEY, **options):
    return ox.value_grad_and_hessian_diag(loss, **options)(params, key=key)[2]


@pytest.mark.parametrize("mode", ["auto", "forward", "reverse"])
def test_one_run_gives_value_aux_gradient_and_signed_curvature(mode):
    runs = []

    def loss(x, factor, *, shift):
        runs.append(None)
        return factor * x**2 + shift, {"x": x}

    derivatives = ox.value_grad_and_hessian_diag(loss, has_aux=True, mode=mode, num_samples=3)
    assert derivatives(5.0, -3.0, key=KEY, shift=1.0) == ((-74, {"x": 5}), -30, -6)
    assert len(runs) == 1


@pytest.mark.slow
@pytest.mark.parametrize("many_keys", [False, True])
def test_agrees_with_the_exact_diagonal_within_its_standard_error(many_keys):
    flat, unravel = ravel_pytree(PARAMS)
    hessian, samples = np.asarray(jax.jit(jax.hessian(lambda x: network_loss(unravel(x))))(flat)), 4000
    if many_keys:
        draws = jax.jit(jax.vmap(lambda key: estimate(network_loss, PARAMS, key)))(
            jax.random.split(KEY, samples)
        )
        found = jax.tree.map(lambda leaf: leaf.mean(0), draws)
    else:
        found = estimate(network_loss, PARAMS, num_samples=samples)
    standard_error = np.sqrt(((hessian**2).sum(1) - hessian.diagonal() ** 2) / samples)
    scores = (ravel_pytree(found)[0] - hessian.diagonal()) / standard_error
    assert np.abs(scores).max() < 4 and 0.5 < np.sqrt(np.mean(scores**2)) < 1.5


def test_signs_are_uncorrelated_within_and_between_leaves():
    """For the loss ½(Σw)², each element's estimate is its sign times the sum of all signs."""
    params = {"a": jnp.ones((128, 64)), "b": jnp.ones((128, 64))}
    draws = jax.jit(
        jax.vmap(lambda key: optax.tree.sum(estimate(lambda p: optax.tree.sum(p) ** 2 / 2, params, key)))
    )
    squared_sums = draws(jax.random.split(KEY, 2000)) / 2**14
    assert squared_sums.mean() == pytest.approx(1, abs=4 * np.sqrt(2 / 2000))


@pytest.mark.slow
def test_the_key_alone_decides_the_probe():
    forward = estimate(network_loss, PARAMS)
    assert_close(estimate(network_loss, PARAMS, mode="reverse"), forward)
    assert_identical(estimate(network_loss, PARAMS, jax.random.PRNGKey(0)), forward)
    assert not np.allclose(estimate(network_loss, PARAMS, jax.random.key(1))["first"], forward["first"])


def test_memory_does_not_grow_with_the_number_of_probes():
    def temporaries(samples):
        function = jax.jit(lambda w: estimate(lambda w: jnp.sum(jnp.tanh(w @ w)), w, num_samples=samples))
        return function.lower(jnp.ones((128, 128))).compile().memory_analysis().temp_size_in_bytes

    assert temporaries(64) <= 1.05 * temporaries(2)


@jax.custom_vjp
def cube(x):
    return x**3


cube.defvjp(lambda x: (cube(x), x), lambda x, g: (3 * x**2 * g,))


def squared_in_a_loop(x):
    return jax.lax.scan(lambda total, _: (total + jax.checkpoint(cube)(x) ** 2, None), 0.0, length=1)[0]


class CustomDerivatives(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    @parameterized.named_parameters(
        ("bare", cube, 12),
        ("jitted", jax.jit(lambda x: cube(x) ** 2), 480),
        ("looped", squared_in_a_loop, 480),
    )
    def test_custom_vjp(self, loss, expected):
        assert self.variant(lambda x: estimate(loss, x))(2.0) == expected
        assert self.variant(lambda x: estimate(loss, x, num_samples=2))(2.0) == expected

    @chex.variants(with_jit=True, without_jit=True)
    def test_the_newer_kinds_of_custom_vjp(self):
        if "generic_batching" not in inspect.signature(cube.defvjp).parameters:
            self.skipTest("This JAX cannot differentiate them twice.")
        batched = jax.custom_vjp(lambda x: x**3)
        batched.defvjp(lambda x: (batched(x), x), lambda x, g: (3 * x**2 * g,), generic_batching=True)
        assert self.variant(lambda x: estimate(lambda x: batched(x) ** 2, x))(2.0) == 480
        self.addCleanup(jax.config.update, "jax_custom_vjp3", jax.config.jax_custom_vjp3)
        jax.config.update("jax_custom_vjp3", True)
        assert self.variant(lambda x: estimate(lambda x: cube(x) ** 2, x))(2.0) == 480


def test_forward_mode_says_what_forbids_it():
    with pytest.raises(TypeError, match=r"custom_vjp.*'reverse'"):
        estimate(lambda x: cube(x) ** 2, 2.0, mode="forward")


@pytest.mark.parametrize("mode", ["auto", "reverse"])
def test_no_second_derivative(mode):
    opaque = jax.custom_vjp(jnp.sin)
    opaque.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (g * jax.pure_callback(np.cos, x, x),))
    with pytest.raises(TypeError, match=r"(?s)no second derivative.*first-order optimizer"):
        jax.jit(lambda x: estimate(opaque, x, mode=mode))(2.0)


def test_a_fault_in_the_loss_keeps_its_own_error():
    with pytest.raises(TypeError, match="scalar-output") as caught:
        estimate(lambda x: x, jnp.ones(2))
    assert "second derivative" not in str(caught.value)


@pytest.mark.parametrize(
    "options",
    [
        {"num_samples": 0},
        {"mode": "both"},
        {"axis_name": 3},
        {"axis_name": "unbound"},
        {"has_aux": True},
        {"key": 0},
    ],
)
def test_bad_options(options):
    with pytest.raises((TypeError, ValueError), match=f"`{next(iter(options))}"):
        estimate(jnp.sin, 1.0, **options)


@pytest.mark.parametrize("samples", [1, 2])
def test_mixed_leaves(samples):
    params = {
        "half": jnp.ones(2, jnp.bfloat16),
        "single": np.ones(2),
        "complex": jnp.array(1 + 1j),
        "count": 3,
        "none": None,
    }

    def loss(p):
        real = jnp.sum(p["half"] ** 2).astype(float) + p["count"] * jnp.sum(p["single"] ** 2)
        return real + p["complex"].real ** 2 + 3 * p["complex"].imag ** 2

    with jax.numpy_rank_promotion("raise"):
        _, grads, diag = ox.value_grad_and_hessian_diag(loss, num_samples=samples)(params, key=KEY)
    assert_close(
        diag, {"half": np.full(2, 2), "single": np.full(2, 6), "complex": 4, "count": 0, "none": None}
    )
    assert (grads["half"].dtype, diag["half"].dtype, grads["count"]) == (jnp.bfloat16, jnp.float32, 0)


def averaged(name, diag, **options):
    tx, ones = ox.hutchinson_precondition(eps=0.0, **options), {name: jnp.ones_like(diag)}
    return 1 / first_update(tx, ones, ones, hessian_diag={name: diag})[name]


@pytest.mark.parametrize(
    ("layout", "name", "rank", "axes"),
    [
        *[(layout, "kernel", rank, ()) for layout in ("flax", "torch", (0,)) for rank in (0, 1)],
        *[
            ("flax", "kernel", rank, axes)
            for rank, axes in {2: (0,), 3: (0,), 4: (0, 1), 5: (0, 1, 2)}.items()
        ],
        *[
            ("torch", "weight", rank, axes)
            for rank, axes in {2: (1,), 3: (2,), 4: (2, 3), 5: (2, 3, 4)}.items()
        ],
        ("flax", "embedding", 2, (1,)),
        ("flax", "bias", 2, ()),
        ("flax", "scale", 2, ()),
        ("torch", "bias", 3, ()),
        ((0, -1), "bias", 3, (0, 2)),
        (None, "kernel", 2, ()),
    ],
)
def test_layouts(layout, name, rank, axes):
    diag = jnp.asarray(np.random.default_rng(0).standard_normal((2,) * rank), float)
    expected = jnp.broadcast_to(jnp.abs(diag).mean(axes, keepdims=True), diag.shape)
    assert_close(averaged(name, diag, average_axes=layout), expected)


def test_each_output_channel_of_a_flax_convolution_keeps_its_curvature():
    diag = jnp.broadcast_to(jnp.array([1.0, 100.0]), (3, 3, 4, 2))
    assert_close(averaged("kernel", diag), diag)


@pytest.mark.slow
def test_blocks():
    assert_close(averaged("w", jnp.array([[1.0, 3, 5, 7]]), block_size=2), np.array([[2, 2, 6, 6]]))
    across_rows = jnp.array([[1.0, 3, 5], [7, 9, 11]])
    assert_close(averaged("w", across_rows, block_size=2), np.array([[2, 2, 6], [6, 10, 10]]))
    assert_close(
        averaged("w", jnp.stack([across_rows] * 2), block_size=2, stacked=1)[1],
        np.array([[2, 2, 6], [6, 10, 10]]),
    )


@pytest.mark.parametrize("options", [{"block_size": 4}, {"average_axes": (2,)}, {"average_axes": (0, -2)}])
def test_averaging_that_does_not_fit_names_the_leaf(options):
    with pytest.raises(ValueError, match=f"`{next(iter(options))}`.*'w'"):
        ox.adahessian(1.0, **options).init({"w": jnp.ones((2, 3))})


def test_none_reuses_the_estimate_and_waits_for_the_first():
    tx = ox.adahessian(1.0, eps=0.0, weight_decay=0.5)
    state, found = tx.init(2.0), []
    for diag in (None, 4.0, None, None, 4.0):
        update, state = tx.update(1.0, state, 2.0, hessian_diag=diag)
        found.append(update)
    assert_close(found, [0, *[-1.25] * 4])


def test_curvature_must_be_passed_and_fit():
    with pytest.raises(TypeError, match="`hessian_diag`"):
        first_update(ox.adahessian(1.0), 1.0, 1.0)
    params = {"w": jnp.ones(3)}
    for diag in ({"w": jnp.ones((3, 1))}, {"v": jnp.ones(3)}):
        with pytest.raises(ValueError, match=r"'w'.*`hessian_diag`"):
            first_update(ox.adahessian(1.0), params, params, hessian_diag=diag)


def test_a_gradient_clip_keeps_adahessians_steps_and_a_step_clip_bounds_them():
    def steps(tx):
        return -first_update(
            tx, jnp.full(4, 10.0), jnp.full(4, 10.0), hessian_diag=jnp.array([1.0, 1, 1, 20])
        )

    plain = ox.adahessian(1.0, eps=0.0)
    assert_close(steps(ox.adahessian(1.0, eps=0.0, max_grad_norm=1.0)), steps(plain))
    assert_close(steps(optax.chain(ox.clip_by_global_norm(1.0), plain)), steps(plain) / 20)
    assert_close(steps(ox.chain(plain, optax.clip(1.0))), jnp.array([1, 1, 1, 0.5]))
