"""What every public transformation promises."""

import functools
import inspect
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_extras as ox
from support import (
    assert_close,
    cpu_mesh,
    curvature_like,
    first_update,
    place,
    random_tree,
    stepper,
    train,
    types,
)
from support.catalogue import CATALOGUE, INNER, OPTIMIZERS, SPIKE_WINDOW, STEP, build, wraps
from support.following import assert_follows_its_model

SPECS = {"dense": {"kernel": jax.P(None, "x"), "bias": jax.P("x")}}


@pytest.fixture(params=CATALOGUE, scope="module")
def name(request):
    return request.param


@pytest.fixture(scope="module")
def tx(name):
    return build(name)


@pytest.fixture(scope="module")
def params(name):
    return trees(name)[0]


@pytest.fixture(scope="module")
def gradients(name):
    return trees(name)[1:]


@pytest.fixture(scope="module")
def expected(tx, params, gradients):
    return train(tx, params, gradients)[0]


def trees(name):
    """The bias is small and in float32, so that a format also meets a leaf that it must leave alone."""
    shape, dtype = CATALOGUE[name].shape, CATALOGUE[name].dtype
    drawn = [random_tree(seed, {"dense": {"kernel": shape, "bias": (8,)}}) for seed in range(3)]
    for layer in (tree["dense"] for tree in drawn if dtype != "float32"):
        # In 16ths, so that the stand-in for curvature is exact, whether or not a compiler rounds it.
        layer["kernel"] = (jnp.round(16 * layer["kernel"]) / 16).astype(dtype)
    return drawn


def scanned(tx, params, gradients):
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *gradients)
    return jax.lax.scan(
        lambda carry, grads: (stepper(tx)(*carry, grads), None), (params, tx.init(params)), stacked
    )[0][0]


def assert_same_steps(name, found, expected):
    """Different programs may round a bfloat16 moment, or a rare code or weight, to different neighbours."""
    if np.prod(CATALOGUE[name].shape) >= 1024:
        kernels = [np.asarray(tree["dense"]["kernel"], float) for tree in (found, expected)]
        assert np.mean(~np.isclose(*kernels, rtol=1e-5, atol=1e-6)) < 0.005
        found, expected = (tree["dense"]["bias"] for tree in (found, expected))
    assert_close(found, expected, atol=1e-4 if name == "with_bfloat16_state" else 1e-6)


def test_the_catalogue_is_complete():
    functions = [function for function in map(vars(ox).get, ox.__all__) if inspect.isfunction(function)]
    returns = {f.__name__: inspect.signature(f).return_annotation for f in functions}
    factories = {name for name, kind in returns.items() if kind is optax.GradientTransformationExtraArgs}
    assert factories - {"from_config"} == {name.split("-")[0] for name in CATALOGUE} - {
        "own_rule",
        "matrix_rule",
    }
    assert all(CATALOGUE[name].formula for name in OPTIMIZERS)


def test_eager_steps_ignore_unknown_extras_and_share_no_buffer(name, tx, expected, params, gradients):
    assert isinstance(tx, optax.GradientTransformationExtraArgs)
    params, grads = jax.tree.map(jnp.copy, (params, gradients[0]))
    updates, state = tx.update(
        grads, tx.init(params), params, hessian_diag=curvature_like(grads), surprise="ignored"
    )
    params = optax.apply_updates(params, updates)
    buffers = [leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves((params, state, grads))]
    assert len(set(buffers)) == len(buffers)
    params, _ = jax.jit(stepper(tx), donate_argnums=(0, 1))(params, state, gradients[1])
    assert_same_steps(name, params, expected)
    assert_close(grads, gradients[0])


def test_donation_and_no_retrace(tx, params, gradients):
    chex.clear_trace_counter()
    step = jax.jit(chex.assert_max_traces(stepper(tx), 1), donate_argnums=(0, 1))
    params = jax.tree.map(jnp.copy, params)
    step(*step(params, tx.init(params), gradients[0]), gradients[1])


def test_no_tracer_leaks(tx, params):
    guarded = ox.skip_nonfinite(tx)
    with jax.checking_leaks():
        state = jax.eval_shape(stepper(guarded), params, guarded.init(params), params)[1]
    assert jax.tree.structure(state) == jax.tree.structure(guarded.init(params))


def test_inside_optax_combinators(name, tx, expected, params, gradients):
    """One nest of them all, under `scan`. The other leaf is hidden by `partition`."""
    inner = optax.partition(
        {"ours": optax.chain(optax.identity(), tx), "other": optax.set_to_zero()},
        {"dense": "ours", "frozen": "other"},
    )
    nest = optax.MultiSteps(inner, 1)
    result = scanned(
        nest, params | {"frozen": jnp.ones(2)}, [grads | {"frozen": jnp.ones(2)} for grads in gradients]
    )
    assert_close(result.pop("frozen"), np.ones(2))
    assert_same_steps(name, result, expected)


@pytest.mark.slow
def test_injected_and_vmapped_hyperparameters(name, expected, params, gradients):
    factory, arguments, *_ = CATALOGUE[name]
    static = {"steps", "growth_interval", "max_dim", "refresh_every", "window"} & set(
        inspect.signature(factory).parameters
    )
    static |= {"bits"} if name == "with_master_weights-24" else set()
    tx = optax.inject_hyperparams(factory, static_args=static)(**arguments)
    pair = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), (params, tx.init(params)))
    step = jax.jit(jax.vmap(stepper(tx), (0, 0, None)))
    for grads in gradients:
        pair = step(*pair, grads)
    assert_same_steps(name, jax.tree.map(lambda leaf: leaf[1], pair[0]), expected)


def test_map_params_finds_exactly_the_moments(name, tx, params):
    def is_hidden(node):
        return isinstance(node, optax.MaskedNode)

    def check(leaf, param):
        scales = (4, 4) if name == "with_8bit_state" and param.ndim == 2 else None
        assert is_hidden(leaf) or leaf.shape in (param.shape, scales)
        return leaf

    def check_other(field):
        by_path = isinstance(field, dict) and all("/" in key for key in field)
        assert by_path or all(leaf.shape in ((), (SPIKE_WINDOW,)) for leaf in jax.tree.leaves(field))
        return field

    state = tx.init(params)
    mapped = optax.tree.map_params(
        tx, check, state, params, transform_non_params=check_other, is_leaf=is_hidden
    )
    assert types(mapped) == types(state)


@pytest.mark.slow
def test_gradient_through_the_steps(name, tx, params, gradients):
    gradients = optax.tree.cast(gradients, "float32")

    def outcome(tx, start, size):
        mixed = [gradients[0], jax.tree.map(lambda a, b: a + size * b, *gradients)]
        first, last = (
            tree["dense"]["kernel"].astype("float32") for tree in (start, scanned(tx, start, mixed))
        )
        return jnp.sum((last - first) * first)

    derivative = jax.jit(jax.grad(functools.partial(outcome, tx, params)))
    if name == "with_8bit_state":
        with pytest.raises(TypeError, match="carry no derivative"):
            derivative(0.5)
        return
    # Rounding makes stairs, whose derivative is taken to be that of the smooth steps.
    is_rounded = name == "with_bfloat16_state" or CATALOGUE[name].dtype != "float32"
    smooth = jax.jit(
        functools.partial(outcome, INNER if is_rounded else tx, optax.tree.cast(params, "float32"))
    )
    slope = (smooth(0.52) - smooth(0.50)) / 0.02
    assert float(derivative(0.51)) == pytest.approx(float(slope), rel=0.03, abs=1e-3)


@pytest.mark.slow
def test_pmap(name, tx, expected, params, gradients):
    copies = jax.tree.map(lambda leaf: np.stack([leaf] * 2), params)
    result = jax.pmap(lambda params: scanned(tx, params, gradients), devices=jax.devices("cpu")[:2])(copies)
    assert_same_steps(name, jax.tree.map(lambda leaf: np.asarray(leaf)[1], result), expected)


def test_shard_map(name, tx, expected, params, gradients):
    mesh = cpu_mesh()
    function = jax.shard_map(
        lambda params: scanned(tx, params, gradients), mesh=mesh, in_specs=jax.P(), out_specs=jax.P()
    )
    assert_same_steps(name, jax.jit(function)(place(params, mesh, jax.P())), expected)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_moments_are_born_and_stay_sharded(name, tx, expected, kind, params, gradients):
    mesh = cpu_mesh(kind=kind)
    params, *gradients = (place(tree, mesh, SPECS) for tree in (params, *gradients))
    with jax.set_mesh(mesh):
        eager, jitted = tx.init(params), jax.jit(tx.init)(params)
        params, last = train(tx, params, gradients, jitted)
    assert types(eager) == types(jitted) == types(last)
    # One layer's statistics start whole.
    states = jax.tree.map(
        lambda node: node.moments if isinstance(node, ox.RuleStatisticsState) else node,
        (eager, jitted, last),
        is_leaf=lambda node: isinstance(node, ox.RuleStatisticsState),
    )
    for leaf in jax.tree.leaves(states, lambda node: isinstance(node, ox.NeuronState)):
        assert (
            getattr(leaf, "shape", ()) in ((), (SPIKE_WINDOW,))
            or leaf.addressable_shards[0].data.size == leaf.size // 4
        )
    assert_same_steps(name, params, expected)


@pytest.mark.parametrize(
    ("param_dtype", "grad_dtype", "result"),
    [
        ("bfloat16", "bfloat16", "bfloat16"),
        ("bfloat16", "float32", "float32"),
        ("float32", "float16", "float32"),
        ("float16", "bfloat16", "float32"),
        ("complex64", "complex64", "complex64"),
        ("float32", "float32", "float32"),
        ("float64", "float64", "float64"),
    ],
)
def test_dtypes_under_strict_promotion(name, tx, param_dtype, grad_dtype, result):
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        params, grads = (jax.ShapeDtypeStruct(CATALOGUE[name].shape, d) for d in (param_dtype, grad_dtype))
        state = jax.eval_shape(tx.init, params)
        traced = jax.jit(tx.update).trace(grads, state, params, hessian_diag=grads)
        updates, new_state = traced.out_info
        text = traced.lower().as_text()
    if name.startswith(("with_master_weights", "with_stochastic_rounding")) and result == "bfloat16":
        result = "float32"
    assert updates.dtype == (grad_dtype if name == "clip_by_global_norm" else result)
    described = jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype, leaf.weak_type), (state, new_state))
    assert described[0] == described[1]
    if name not in ("with_bfloat16_state", "with_8bit_state", "with_master_weights-24"):
        assert all(leaf.dtype.itemsize >= 4 or leaf.dtype == bool for leaf in jax.tree.leaves(state))
    assert "callback" not in text
    assert result == "float64" or not re.search(r"x(complex<)?f64", text)


def test_init_from_shapes_alone(tx, params):
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), params)
    assert types(tx.init(shapes)) == types(tx.init(params))


def test_unusual_leaves(tx, params):
    params = {
        "usual": params["dense"]["kernel"],
        "scalar": 2.0,
        "empty": jnp.zeros((0, 3)),
        "none": None,
        "complex": jnp.array([1 + 2j]),
        "numpy": np.ones(2),
        "integer": jnp.array(2**24 + 1),
        "float0": jnp.array([5]),
        "flag": jnp.array(True),
    }
    grads = params | {
        "integer": jnp.array(0),
        "float0": np.zeros(1, jax.dtypes.float0),
        "flag": jnp.array(False),
    }

    @jax.jit
    def two_steps(params):
        state = tx.init(params)
        for _ in range(2):
            updates, state = tx.update(grads, state, params, hessian_diag=params)
            params = optax.apply_updates(params, updates)
        return params

    result = two_steps(params)
    assert (result["integer"], result["float0"], result["flag"], result["none"]) == (2**24 + 1, 5, True, None)
    for moved in ("scalar", "complex", "numpy"):
        assert np.isfinite(result[moved]).all() and (result[moved] != params[moved]).all()
    assert result["complex"].imag != 2


def test_trees_without_leaves_and_none_gradients(tx):
    assert first_update(tx, {}, {}, hessian_diag={}) == {}
    assert first_update(tx, {"a": 1.0}, {"a": None}, hessian_diag={"a": None}) == {"a": None}


@pytest.mark.parametrize(
    "name", [name for name in CATALOGUE if wraps(name) or set(STEP) & set(CATALOGUE[name].arguments)]
)
def test_state_is_the_same_for_numbers_and_schedules(name):
    (factory, arguments, *_), params, counts = CATALOGUE[name], trees(name)[0], []

    def with_rates(rate):
        rates = dict.fromkeys(STEP, rate)
        if wraps(name):
            return factory.func(ox.adahessian(**rates), **factory.keywords, **arguments)
        return factory(**{key: rates.get(key, value) for key, value in arguments.items()})

    scheduled, state = with_rates(lambda count: counts.append(count) or 0.1), with_rates(0.1).init(params)
    assert types(scheduled.init(params)) == types(state)
    jax.eval_shape(stepper(scheduled), params, state, params)
    assert counts


@pytest.mark.parametrize("name", list(filter(wraps, CATALOGUE)))
def test_a_wrapper_does_what_its_model_does(name):
    """The other tests compare a transformation with itself, and would pass if it did nothing."""
    models = assert_follows_its_model("adamw", [name], CATALOGUE[name].dtype, np.random.default_rng(0))
    assert getattr(models[-1], "spikes", 1)
