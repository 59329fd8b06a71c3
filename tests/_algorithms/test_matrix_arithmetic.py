"""The precision of Muon's and SOAP's products on each platform, and what keeps their steps bounded."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_extras as ox
from optax_extras._algorithms.soap import bases
from optax_extras._xla import products
from support import assert_close, distance, first_update, formulas, pairwise, random_tree, stepper, train

POLAR_EXPRESS = [
    (7.892582874424408, -20.38301394587957, 13.555306149406924),
    (3.911484868135431, -2.5464635929060884, 0.4268988319673074),
    (3.760657955697423, -2.512819018216563, 0.4323647349070073),
    (3.160399673686287, -2.149649518898498, 0.3996366907664389),
    (2.1910971618617303, -1.441662010214663, 0.328146487623155),
]
TABLES = {"jordan": [formulas.JORDAN] * 5, "polar_express": POLAR_EXPRESS}


def orthogonalizer(**options):
    """Takes a stack of wide matrices."""
    tx = ox.scale_by_muon(0.0, scale="spectral", input_axes=(1,), stacked=1, **options)
    return jax.jit(lambda gradients: first_update(tx, gradients, gradients))


def hard_matrices(height, width):
    """Ill-conditioned and low-rank ones. Along the axes, their rounding errors do not average out."""
    left, right = (np.linalg.qr(x)[0] for x in random_tree(0, [(height, height), (width, height)]))
    spectra = [np.logspace(0, -decades, height) for decades in (0, 2, 4, 6)]
    spectra += [np.arange(height) < rank for rank in (1, 2, 4)]
    turned = [left * s @ right.T for s in spectra]
    return np.float32(
        [*turned, *(s[:, None] * np.eye(height, width) for s in spectra), np.ones((height, width))]
    )


@pytest.mark.parametrize("table", [*TABLES, [(1.5, -0.5, 0)] * 7, [(1, 0, -0.25), (0, 1, 0), (2, -1.5, 0.5)]])
@pytest.mark.parametrize("shape", [(4, 5), (4, 16)])
def test_each_row_maps_the_singular_values(table, shape):
    with jax.enable_x64():
        g = random_tree(0, shape, jnp.complex128) + 1j * random_tree(1, shape, jnp.float64)
        found = orthogonalizer(coefficients=table, eps=0.5)(g[None])[0]
    rows = TABLES[table] if isinstance(table, str) else table
    assert_close(found, formulas.by_singular_values(np.asarray(g), rows, eps=0.5), 1e-10, 1e-12)


def test_a_table_and_its_number_of_steps_must_agree():
    assert ox.muon(0.1, coefficients=[(1.5, -0.5, 0)] * 3, ns_steps=3)
    for table in ("polar_express", [(1.5, -0.5, 0)] * 3):
        with pytest.raises(ValueError, match=r"`ns_steps` is 6, but `coefficients` has [35] rows"):
            ox.muon(0.1, coefficients=table, ns_steps=6)


@pairwise(table=TABLES, steps=[1, 3, 4], dtype=["float32", "float16"])
def test_fewer_steps_take_the_first_rows(table, steps, dtype):
    gradients = hard_matrices(16, 64)
    found = orthogonalizer(coefficients=table, ns_steps=steps, ns_dtype=dtype)(gradients)
    for x, g in zip(found, np.float64(gradients), strict=True):
        expected = formulas.by_singular_values(g, TABLES[table][:steps], eps=1e-7)
        assert np.linalg.norm(x - expected, 2) < {"float32": 1e-4, "float16": 0.05}[dtype]


@pytest.mark.parametrize("steps", [3, 5])
def test_a_single_row_is_repeated(steps):
    g, row = random_tree(0, (1, 2, 3)), (1.5, -0.5, 0)
    expected = formulas.by_singular_values(np.float64(g[0]), [row] * steps, eps=1e-7)
    assert_close(
        jax.jit(lambda g: ox.orthogonalize(g, coefficients=[row], steps=steps))(g[0]), expected, 1e-4
    )
    assert_close(orthogonalizer(coefficients=[row], ns_steps=steps)(g)[0], expected, 1e-4)


@pytest.mark.parametrize(("dtype", "powers"), [("float32", (15, 19, 30)), ("float64", (100, 154, 200, 300))])
def test_without_eps_neither_the_value_nor_the_gradient_depends_on_the_scale(dtype, powers):
    with jax.enable_x64(dtype == "float64"):
        x = np.array([[1, 2], [0.5, -1.5]], dtype)
        both = jax.jit(jax.value_and_grad(lambda x: ox.orthogonalize(x, eps=0, steps=2)[0, 0]))
        exact = jax.jit(
            jax.value_and_grad(lambda x: ox.orthogonalize(x / jnp.linalg.norm(x), steps=2)[0, 0])
        )(x)
        for size in (10.0 ** (sign * power) for power in powers for sign in (1, -1)):
            value, gradient = both(size * x)
            assert_close((value, size * gradient), exact, 1e-4)


def test_soap_goes_on_refreshing_after_the_largest_count():
    tx, (first, *gradients) = ox.scale_by_soap(refresh_every=3), random_tree(0, [(3, 3)] * 10)
    update, refreshed = jax.jit(tx.update), []
    state = update(first, tx.init(first))[1]._replace(count=jnp.int32(2**31 - 2))
    for g in gradients:
        old, state = state, update(g, state)[1]
        refreshed.append(distance(state.bases, old.bases) > 0)
    assert refreshed == [True, False, False] * 3 and state.count > 2**31 - 5


def test_the_new_arguments_add_nothing_to_an_injected_state():
    state = optax.inject_hyperparams(ox.muon)(0.1, coefficients=POLAR_EXPRESS).init(jnp.ones((2, 2)))
    assert not {"eps", "coefficients"} & set(state.hyperparams)


@pytest.mark.slow
@pairwise(table=TABLES, dtype=["float32", "float16", "bfloat16"], width=[64, 256])
def test_hard_gradients_stay_bounded_in_every_precision(table, dtype, width):
    matrices, step = hard_matrices(64, width), orthogonalizer(coefficients=table, ns_dtype=dtype, eps=0.0)
    exact = formulas.by_singular_values(np.float64(matrices[1]), TABLES[table], eps=0)
    least, most = {"float32": (0, 1e-4), "float16": (5e-4, 0.02), "bfloat16": (5e-3, 0.1)}[dtype]
    for size in (1e-25, 1e-12, 1, 1e18, 1e38):
        steps = step(np.float32(size) * matrices)
        largest = np.linalg.norm(steps, 2, (1, 2))
        assert steps.dtype == jnp.float32 and largest.min() > 0.6 and largest.max() < 1.26
        assert least < distance(steps[1], exact) < most
    assert not step(0 * matrices).any()


def test_a_huge_gradient_steps_as_others_do_with_the_default_eps():
    g = random_tree(0, (1, 4, 5))
    assert_close(orthogonalizer()(1e30 * g), orthogonalizer()(g), atol=1e-4)


@pytest.mark.parametrize("size", [1e-6, 1e6])
def test_a_derivative_does_not_pass_through_float16(size):
    g, weights = random_tree(0, [(1, 8, 32)] * 2)
    half, full = (jax.vjp(orthogonalizer(ns_dtype=dtype), g) for dtype in ("float16", "float32"))
    assert_close(half[0], orthogonalizer(ns_dtype="float16")(g))
    assert distance(half[1](size * weights), full[1](size * weights)) < 1e-5


def test_normuon_in_float16_lifts_a_quiet_neuron():
    g = random_tree(0, (1, 16, 4096)).at[:, :8].multiply(1e-6)
    sizes = np.linalg.norm(orthogonalizer(ns_dtype="float16", neuron_b2=0.9)(g), axis=-1)
    assert sizes.min() > 0.9 * sizes.max()


def products_for(platform, function, *arguments):
    """The operands' dtypes and the precision of each product, as a user gets them."""
    with jax.default_matmul_precision("bfloat16"):
        text = jax.export.export(jax.jit(function), platforms=[platform])(*arguments).mlir_module()
    found = re.findall(r"dot_general(.*) : \(tensor<[\dx]*(\w+)>", text)
    return [("HIGHEST" if "HIGHEST" in options else "DEFAULT", dtype) for options, dtype in found]


def step_products(platform, tx, shape=(4, 16)):
    return products_for(platform, stepper(tx), jnp.ones(shape), tx.init(jnp.ones(shape)), jnp.ones(shape))


ORDINARY, GRAM = 15, 18


@pytest.mark.cheap
@pytest.mark.by_version
@pytest.mark.parametrize(
    ("platform", "options", "shape", "dtype", "count"),
    [
        ("cpu", {}, (4, 16), "f32", GRAM),
        ("cuda", {}, (16, 4), "f16", GRAM),
        ("cuda", {}, (4, 6), "f16", ORDINARY),
        ("rocm", {"coefficients": "polar_express"}, (4, 7), "f16", GRAM),
        ("tpu", {}, (4, 16), "bf16", ORDINARY),
        ("cuda", {"ns_dtype": jnp.float32}, (4, 16), "f32", GRAM),
        ("cpu", {"ns_dtype": jnp.bfloat16}, (4, 16), "bf16", ORDINARY),
        ("cuda", {"ns_steps": 4}, (4, 16), "f16", 14),
        ("cuda", {"ns_steps": 6}, (4, 16), "f16", 18),
        ("cuda", {"coefficients": [(1.5, -0.5, 0.1)] * 5}, (4, 16), "f16", ORDINARY),
    ],
)
def test_muons_dtype_and_form_follow_the_platform(platform, options, shape, dtype, count):
    assert step_products(platform, ox.muon(0.1, **options), shape) == [("HIGHEST", dtype)] * count


@pytest.mark.by_version
@pytest.mark.parametrize(
    ("platform", "expected"),
    [("cpu", ("HIGHEST", "f32")), ("cuda", ("DEFAULT", "bf16")), ("tpu", ("DEFAULT", "bf16"))],
)
def test_soap_multiplies_in_halves_on_an_accelerator(platform, expected):
    found = step_products(platform, ox.soap(0.1))
    assert expected in found and ("DEFAULT", "f32") not in found
    assert platform != "cpu" or set(found) == {expected}


def test_soap_multiplies_in_full_where_that_is_asked_for():
    tx, w = ox.soap(0.1), jnp.ones((4, 16))
    with jax.default_matmul_precision("highest"):
        assert (
            "bf16"
            not in jax.export.export(jax.jit(tx.update), platforms=["cuda"])(w, tx.init(w), w).mlir_module()
        )


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_the_derivative_of_soap_is_as_precise_as_its_step(platform):
    def outcome(g):
        return train(ox.soap(0.1, refresh_every=1), g, [g, g * g])[0].sum()

    assert ("DEFAULT", "f32") not in (found := products_for(platform, jax.grad(outcome), jnp.ones((3, 4))))
    assert ("HIGHEST", "f32") in found


def test_three_passes_keep_five_digits_and_the_derivative():
    x, y, weights = random_tree(0, [(64, 256), (32, 256), (64, 32)])
    found, pull = jax.vjp(jax.jit(lambda x: products.in_three_passes(x, y, (1, 1))), x)
    assert 1e-6 < distance(found, np.float64(x) @ np.float64(y).T) < 1e-5
    assert distance(pull(weights), np.float64(weights) @ np.float64(y)) < 1e-6


def largest_step(tx, gradients):
    return jnp.abs(
        jax.lax.scan(lambda s, g: tx.update(g, s)[::-1], tx.init(gradients[0]), gradients)[1]
    ).max()


def sparse_rows(shape, rows, size):
    generator = np.random.default_rng(0)
    listed = generator.random((40, shape[0], 1)) < rows / shape[0]
    return np.float32(size * listed * generator.standard_normal((40, *shape)))


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [ox.with_bfloat16_state, ox.with_8bit_state])
def test_soap_does_not_magnify_the_rounding_of_its_moments(wrap):
    """Real gradients all but miss some directions, so an error there would be divided by almost 0."""
    left, right = random_tree(0, [(64, 8), (8, 64)])
    low_rank = jnp.stack([left @ random_tree(seed, (8, 8)) @ right for seed in range(40)])
    for gradients in (low_rank, sparse_rows((64, 16), 4, 0.01), sparse_rows((64, 16), 4, 1.0)):
        exact = largest_step(ox.scale_by_soap(), gradients)
        assert largest_step(wrap(ox.scale_by_soap()), gradients) < 1.5 * exact < 20


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [ox.with_bfloat16_state, ox.with_8bit_state])
def test_a_strong_direction_does_not_stall_the_others_in_a_small_format(wrap):
    noise, left, right = random_tree(0, [(30, 64, 64), (64, 1), (1, 64)])

    def last_step(tx):
        steps = jax.lax.scan(
            lambda s, g: tx.update(g + 1e3 * left @ right, s)[::-1], tx.init(noise[0]), noise
        )
        return np.linalg.norm(steps[1][-1])

    assert last_step(wrap(ox.scale_by_soap())) == pytest.approx(last_step(ox.scale_by_soap()), 0.1)


@pytest.mark.slow
@pytest.mark.parametrize("max_dim", [128, 256])
def test_soap_does_not_jump_on_a_sparse_table(max_dim):
    assert largest_step(ox.scale_by_soap(max_dim=max_dim), sparse_rows((256, 128), 8, 1.0)) < 30


def test_soaps_clip_leaves_adams_own_large_steps_alone():
    """After a long quiet time, one gradient gives Adam a ratio of (1 - b1)/√(1 - b2), here 15.8."""
    tx, g = ox.scale_by_soap(0.5, 0.999, refresh_every=7), jnp.eye(2)
    state = tx.init(g)._replace(count=jnp.int32(100_000))
    assert_close(tx.update(g, state)[0], 0.5 / 0.001**0.5 * g, 1e-4)


@pytest.mark.parametrize("guarded", [True, False])
def test_no_decomposition_gets_a_nan(guarded, monkeypatch):
    seen = []

    def watched(decompose):
        def call(matrix):
            jax.debug.callback(lambda matrix: seen.append(np.isfinite(matrix).all()), matrix)
            return decompose(matrix)

        return call

    for name in ("eigh", "qr"):
        monkeypatch.setattr(bases.jnp.linalg, name, watched(getattr(jnp.linalg, name)))
    jax.clear_caches()
    tx, g = ox.soap(0.1, refresh_every=1), random_tree(0, (3, 3))
    bad = g.at[0, 0].set(np.inf)
    params, _ = train(ox.skip_nonfinite(tx) if guarded else tx, g, [bad, g, g, bad])
    jax.effects_barrier()
    jax.clear_caches()
    assert len(seen) == 8 and all(seen) and np.isfinite(params).all() == guarded
