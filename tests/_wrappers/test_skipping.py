"""`skip_nonfinite` and `with_dynamic_loss_scale`."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_extras as ox
from support import (
    assert_close,
    assert_identical,
    cpu_mesh,
    curvature_like,
    first_update,
    place,
    random_tree,
    train,
)
from support.catalogue import CATALOGUE, OPTIMIZERS

pytestmark = pytest.mark.optimized

WRAPPERS = {
    "skip": ox.skip_nonfinite,
    "scale": functools.partial(ox.with_dynamic_loss_scale, initial_scale=64.0),
    "master": ox.with_master_weights,
    "narrow": ox.with_bfloat16_state,
    "accumulate": functools.partial(ox.accumulate, steps=2),
}


def stepper(tx):
    @jax.jit
    def step(params, state, grads, diag):
        scale = ox.diagnostics(state).get("loss_scale", 1.0)
        grads, diag = jax.tree.map(lambda leaf: leaf * scale, (grads, diag))
        updates, state = tx.update(grads, state, params, hessian_diag=diag)
        return optax.apply_updates(params, updates), state

    return step


def with_and_without_faults(tx, dtype=jnp.float32):
    generator, step, start = np.random.default_rng(0), stepper(tx), random_tree(0, dtype=dtype)
    clean = faulty = start, tx.init(start)
    faults = [(value, target) for value in (np.nan, np.inf, -np.inf, 1e25) for target in (0, 1)]
    for seed in range(1, 13):
        inputs = random_tree(seed), curvature_like(random_tree(seed))
        while faults and (seed in (1, 12) or generator.random() < 0.4):
            value, target = faults.pop()
            broken, leaf = jax.tree.map(np.array, inputs), generator.choice(["kernel", "bias"])
            broken[target]["dense"][leaf].flat[generator.integers(8)] = value
            faulty = step(*faulty, *broken)
            if seed == 1:
                break
        clean, faulty = step(*clean, *inputs), step(*faulty, *inputs)
    assert ox.diagnostics(faulty[1])["skipped_steps"] == 8
    assert (clean[0]["dense"]["kernel"] != start["dense"]["kernel"]).any()
    return clean, faulty


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("guard", ["skip", "scale"])
def test_faults_leave_no_trace(name, guard):
    tx = CATALOGUE[name].factory(optax.linear_schedule(0.1, 0.01, 12), weight_decay=0.1, max_grad_norm=2.0)
    clean, faulty = with_and_without_faults(WRAPPERS[guard](tx))
    assert_identical(faulty[0], clean[0])
    assert_identical(*(optax.tree.get(state, "GuardState").inner_state for _, state in (clean, faulty)))


@pytest.mark.parametrize(
    "inner",
    [
        optax.adam(0.1),
        optax.noisy_sgd(0.1, key=0),
        optax.chain(optax.clip(1.0), ox.scale_by_adan(), optax.ema(0.5), optax.scale(-0.1)),
        optax.partition(
            {"a": ox.adahessian(0.1), "b": optax.lion(0.1)}, {"dense": {"kernel": "a", "bias": "b"}}
        ),
        optax.MultiSteps(ox.adan(0.1), 2),
        optax.inject_hyperparams(ox.lamb)(optax.linear_schedule(0.1, 0.01, 12)),
        optax.GradientTransformationExtraArgs(ox.adan(0.1).init, jax.jit(ox.adan(0.1).update)),
    ],
    ids=["adam", "noisy", "chain", "partition", "multi_steps", "inject", "jitted"],
)
def test_any_of_optax_is_guarded_too(inner):
    clean, faulty = with_and_without_faults(ox.skip_nonfinite(inner))
    assert_identical(faulty[0], clean[0])


@pytest.mark.parametrize(
    "order",
    [
        "scale accumulate master narrow",
        "skip narrow master accumulate",
        "skip scale master",
        "scale skip narrow",
    ],
)
def test_faults_leave_no_trace_through_other_wrappers(order):
    tx = functools.reduce(lambda tx, name: WRAPPERS[name](tx), reversed(order.split()), ox.adahessian(0.1))
    clean, faulty = with_and_without_faults(tx, jnp.bfloat16)
    assert_identical(faulty[0], clean[0])


@pytest.mark.parametrize(("outer", "inner"), list(itertools.permutations(WRAPPERS, 2)))
def test_wrappers_nest_in_any_order(outer, inner):
    tx, params, grads = (
        optax.chain(WRAPPERS[outer](WRAPPERS[inner](ox.adahessian(0.25, eps=0.0)))),
        jnp.ones(2),
        jnp.ones(2),
    )
    step, state = stepper(tx), tx.init(params)
    for _ in range(2):
        params, state = step(params, state, grads, 2 * grads)
    assert_close(params, np.full(2, 0.875 if "accumulate" in (outer, inner) else 0.75), 2e-3)


@pytest.mark.parametrize("name", WRAPPERS)
def test_other_extra_arguments_are_forwarded(name):
    seen = []

    def update(updates, state, params=None, **extra):
        seen.append(extra)
        return updates, state

    tx = WRAPPERS[name](optax.GradientTransformationExtraArgs(lambda _: (), update))
    state = tx.init(1.0)
    for _ in range(2):
        _, state = tx.update(1.0, state, 1.0, note="kept")
    assert seen[-1] == {"note": "kept"}


def test_patience_never_ends_and_the_limit_is_on_the_norm():
    tx, params = ox.skip_nonfinite(ox.adamw(1.0)), jnp.ones(2)
    update, state = jax.jit(tx.update), tx.init(params)
    for grads in [[1e20, 1], [8e17, 8e17], *[[np.nan, 1]] * 200]:
        updates, state = update(jnp.array(grads, float), state, params)
        assert not updates.any()
    assert ox.diagnostics(state)["consecutive_skips"] == 202
    updates, state = update(jnp.array([9e17, 1]), state, params)
    assert_close(updates, -np.ones(2))
    assert (ox.diagnostics(state)["consecutive_skips"], ox.diagnostics(state)["skipped_steps"]) == (0, 202)


def test_infinite_curvature_with_a_finite_gradient_is_skipped():
    tx, params = ox.skip_nonfinite(ox.adahessian(1.0)), jnp.array([0.0, 1.0])
    _, grads, diag = ox.value_grad_and_hessian_diag(lambda w: jnp.sum(jnp.abs(w) ** 1.5))(
        params, key=jax.random.key(0)
    )
    assert np.isfinite(grads).all()
    assert not first_update(tx, params, grads, hessian_diag=diag).any()


@pytest.mark.parametrize("wrap", [lambda tx: tx, ox.skip_nonfinite])
def test_scale_rests_at_its_minimum_and_then_trains(wrap):
    tx = wrap(ox.with_dynamic_loss_scale(optax.sgd(1.0)))
    update, state = jax.jit(tx.update), tx.init(1.0)
    for _ in range(200):
        _, state = update(jnp.float16(np.inf), state)
    assert (ox.get_loss_scale(state), ox.diagnostics(state)["skipped_steps"]) == (2.0**-14, 200)
    assert update(jnp.float16(3 * ox.get_loss_scale(state)), state)[0] == -3


def test_scale_grows_after_enough_good_steps_in_a_row():
    tx = ox.with_dynamic_loss_scale(optax.sgd(1.0), 4.0, growth_interval=2, max_scale=8.0)
    state, scales = tx.init(1.0), []
    for gradient in (1.0, np.inf, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0):
        _, state = tx.update(gradient, state)
        scales.append(ox.get_loss_scale(state))
    assert scales == [4, 2, 2, 4, 4, 8, 8, 8]


def test_curvature_is_unscaled_too():
    tx = ox.with_dynamic_loss_scale(ox.adahessian(1.0), 1024.0)
    _, grads, diag = ox.value_grad_and_hessian_diag(lambda x: 1024 * 3 * x**2)(5.0, key=jax.random.key(0))
    assert first_update(tx, 5.0, grads, hessian_diag=diag) == pytest.approx(-5, rel=1e-4)


def test_optax_gets_float32_moments_for_unscaled_gradients():
    tx, params = ox.with_dynamic_loss_scale(optax.adam(1.0)), jnp.ones(2, jnp.float16)
    updates, state = tx.update(params, tx.init(params), params)
    assert updates.dtype == jnp.float16 and optax.tree.get(state, "nu").all()


def test_get_loss_scale_needs_the_wrapper():
    with pytest.raises(ValueError, match="with_dynamic_loss_scale"):
        ox.get_loss_scale(ox.adamw(1.0).init(1.0))


@pytest.mark.parametrize("guard", ["skip", "scale"])
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("target", [0, 1])
def test_devices_agree_on_a_skip(guard, check_vma, target):
    tx, mesh = WRAPPERS[guard](ox.adahessian(1.0, shard_axes=jax.P("x"))), cpu_mesh()

    def step(*inputs):
        updates, state = tx.update(inputs[0], tx.init(inputs[0]), inputs[0], hessian_diag=inputs[1])
        return updates, ox.diagnostics(state)["skipped_steps"][None]

    inputs = np.ones((2, 8), np.float32)
    inputs[target, 5] = np.nan
    function = jax.shard_map(step, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"), check_vma=check_vma)
    updates, skips = jax.jit(function)(*place(list(inputs), mesh, jax.P("x")))
    assert not np.asarray(updates).any() and skips.tolist() == [1] * 4


def test_a_guard_keeps_the_moments_of_an_optax_optimizer_in_float32():
    tx, gradient = ox.skip_nonfinite(optax.adamw(1.0, weight_decay=0.0)), jnp.array([1e-3, 1e4], jnp.float16)
    updates = first_update(tx, jnp.ones(2, jnp.float16), gradient)
    assert (updates.tolist(), updates.dtype) == ([-1, -1], jnp.float16)


def test_a_guard_widens_the_parameters_along_with_the_gradients():
    tx, ones = ox.skip_nonfinite(optax.add_decayed_weights(0.5)), jnp.ones((), jnp.bfloat16)
    with jax.numpy_dtype_promotion("strict"):
        assert first_update(tx, ones, ones).item() == 1.5


@pytest.mark.slow
def test_a_line_search_after_one_of_our_stages():
    tx, params = optax.chain(ox.clip_by_global_norm(1.0), optax.lbfgs()), jnp.ones(2)
    extra = {"value": 2.0, "grad": 2 * params, "value_fn": lambda w: jnp.sum(w**2)}
    guarded, bare = (first_update(each, params, 2 * params, **extra) for each in (ox.skip_nonfinite(tx), tx))
    assert_close(guarded, bare)


def test_curvature_for_one_part_of_a_partition():
    tx = optax.partition({"h": ox.adahessian(1.0, eps=0.0), "s": optax.sgd(1.0)}, {"a": "h", "b": "s"})
    params, tx = {"a": 1.0, "b": 1.0}, ox.skip_nonfinite(tx)
    assert_close(first_update(tx, params, params, hessian_diag={"a": 2.0}), {"a": -0.5, "b": -1})
    assert first_update(tx, params, params, hessian_diag={"a": jnp.inf}) == {"a": 0, "b": 0}


def test_a_scale_behind_a_guard_and_an_accumulator_backs_off():
    tx = ox.skip_nonfinite(ox.accumulate(ox.with_dynamic_loss_scale(optax.sgd(1.0), 8.0), 2))
    params, state = train(tx, jnp.zeros(()), jnp.array([800.0, jnp.inf, 4.0, 12.0]))
    assert (params, ox.get_loss_scale(state)) == (-2, 4)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_optax_stages_beside_ours_get_float32_parameters(wrapper):
    """In float16 the norm of the first leaf overflows, and that of the second underflows."""
    params = {"large": jnp.full(4, 512, jnp.float16), "small": jnp.full(4, 2.0**-13, jnp.float16)}
    tx = WRAPPERS[wrapper](optax.chain(ox.clip_by_global_norm(1.0), optax.lamb(0.25)))
    step, result = stepper(tx), (params, tx.init(params))
    for _ in range(2 if wrapper == "accumulate" else 1):
        result = step(*result, jax.tree.map(jnp.ones_like, params), None)
    assert_close(result[0], {"large": np.full(4, 384), "small": np.full(4, 0.75 * 2.0**-13)}, atol=0)


@pytest.mark.parametrize("nested", [False, True])
def test_master_weights_inside_a_partition_keep_the_true_dtype(nested):
    master = ox.with_master_weights(optax.sgd(2.0**-13))
    if nested:  # It then knows the leaf by another path.
        flat = master

        def update(grads, state, params):
            updates, state = flat.update(grads["slow"], state, params["slow"])
            return grads | {"slow": updates}, state

        master = optax.GradientTransformation(lambda params: flat.init(params["slow"]), update)
    params = {"slow": jnp.ones(4, jnp.float16), "large": jnp.full(4, 8 if nested else 512, jnp.float16)}
    tx = ox.skip_nonfinite(optax.partition({"a": master, "b": optax.lamb(0.01)}, {"slow": "a", "large": "b"}))
    result = train(tx, params, [jax.tree.map(jnp.ones_like, params)] * 8)[0]
    assert_close(result["slow"], np.full(4, 1 - 2.0**-10))
    assert_close(result["large"], params["large"] * 0.99**8, rtol=3e-3)


def test_float64_is_unscaled_in_float64():
    with jax.enable_x64():
        tx = ox.with_dynamic_loss_scale(optax.sgd(1.0), 1000.0)
        assert_close(first_update(tx, jnp.ones(2), jnp.full(2, 1000.0)), -np.ones(2), 1e-15, 0)
