"""Curvature that `update` estimates itself, from the loss."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix
import pytest
from flax import linen, nnx
from jax import P

import optax_extras as ox
from optax_extras.flax import TrainState
from support import assert_close, assert_identical, cpu_mesh, mixed_precision, place, random_tree, seven_bytes
from support.catalogue import CATALOGUE, build, wraps

PARAMS = random_tree(0)
READERS = ["adahessian", "sophia", "hutchinson_precondition", "scale_by_sophia", "chain", "partition"]


def separable(params, scale=1.0):
    """Its Hessian is diagonal, so every probe gives the same estimate."""
    return scale * sum(jnp.sum(leaf.astype(np.float32) ** 4 + leaf**2) for leaf in jax.tree.leaves(params))


def coupled(params):
    return sum(map(jnp.sum, jax.tree.leaves(params))) ** 2 / 2


def trained(tx, params, from_value_fn, **extra):
    @jax.jit
    def step(params, state, scale):
        _, grads, diag = ox.value_grad_and_hessian_diag(separable)(params, scale, key=jax.random.key(0))
        curvature = {"value_fn": separable, "scale": scale} if from_value_fn else {"hessian_diag": diag}
        updates, state = tx.update(grads, state, params, **curvature, **extra)
        return optax.apply_updates(params, updates), state

    carry = params, tx.init(params)
    for scale in (1.0, 3.0, 2.0, 0.5):
        carry = step(*carry, scale)
    return carry


NEWTON = ox.adahessian(0.1, max_grad_norm=1.0)
LABELS = {"dense": {"kernel": "a", "bias": "b"}}
ARRANGEMENTS = {name: build(name) for name in CATALOGUE if wraps(name) or name in READERS} | {
    "mixed precision": mixed_precision(NEWTON),
    "7 bytes": ox.skip_nonfinite(seven_bytes(NEWTON)),
    "in optax.chain": optax.chain(ox.hutchinson_precondition(), optax.sgd(0.1)),
    "a cycle around optax.chain": mixed_precision(optax.chain(NEWTON)),
    "a cycle in optax.chain": optax.chain(mixed_precision(NEWTON)),
    "a cycle around a part": ox.accumulate(ox.partition({"a": NEWTON, "b": optax.sgd(0.1)}, LABELS), 2),
    "a guard around optax.partition": ox.skip_nonfinite(optax.partition({"a": NEWTON, "b": NEWTON}, LABELS)),
    "some frozen": ox.freeze(NEWTON, ox.by_path({"*bias": True})),
    "injected": optax.inject_hyperparams(ox.adahessian)(0.1),
}


@pytest.mark.parametrize("tx", ARRANGEMENTS.values(), ids=ARRANGEMENTS)
def test_it_gives_the_steps_of_an_estimate_that_is_passed(tx):
    assert_close(trained(tx, PARAMS, True), trained(tx, PARAMS, False))


def test_half_precision_weights_reach_the_loss_as_the_user_holds_them():
    tx, params = mixed_precision(optax.chain(NEWTON)), optax.tree.cast(PARAMS, jnp.bfloat16)
    assert_close(trained(tx, params, True), trained(tx, params, False))


def estimates(tx, calls, gradient=1.0):
    """What the reader in `tx` would get on each call."""
    seen, params = [], {"w": jnp.ones(64)}

    def spy(updates, state, params, value_fn):
        seen.append(np.asarray(value_fn.diag["w"]))
        return updates, state

    tx = ox.chain(optax.GradientTransformationExtraArgs(lambda _: (), spy), tx)
    state = tx.init(params)
    for _ in range(calls):
        state = tx.update({"w": gradient * params["w"]}, state, params, value_fn=coupled)[1]
    return seen


@pytest.mark.parametrize(
    ("tx", "gradient"),
    [
        (ox.sophia(0.1), 1.0),
        (ox.accumulate(ox.accumulate(ox.sophia(0.1), 2), 2), 1.0),
        (ox.skip_nonfinite(ox.sophia(0.1)), np.nan),
    ],
    ids=["steps", "micro-batches", "skips"],
)
def test_each_call_has_a_probe_of_its_own(tx, gradient):
    assert len({each.tobytes() for each in estimates(tx, 6, gradient)}) == 6


def test_the_estimate_is_unbiased():
    tx, params = ox.scale_by_sophia(b2=0.999), jnp.ones(4)

    def step(state, _):
        return tx.update(params, state, params, value_fn=coupled)[1], None

    state = jax.lax.scan(step, tx.init(params), length=5000)[0]
    assert_close(optax.tree.get(state, "hessian"), np.ones(4), atol=0.15)


def test_frozen_leaves_add_no_noise():
    tx, params = ox.freeze(ox.scale_by_sophia(b2=0.0), [True, False]), [jnp.ones(9), jnp.ones(())]
    state = tx.update(params, tx.init(params), params, value_fn=coupled)[1]
    assert optax.tree.get(state, "hessian")[1] == 1


@pytest.mark.parametrize("diag", [None, PARAMS])
def test_an_explicit_estimate_wins(diag):
    update = functools.partial(NEWTON.update, PARAMS, NEWTON.init(PARAMS), PARAMS, hessian_diag=diag)
    assert_identical(update(value_fn=lambda _: 1 / 0), update())


def test_other_optimizers_never_call_it():
    tx = ox.skip_nonfinite(ox.adamw(0.1))
    update = functools.partial(tx.update, PARAMS, tx.init(PARAMS), PARAMS)
    assert_identical(update(value_fn=lambda _: 1 / 0), update())


@pytest.mark.parametrize("chain", [optax.chain, ox.chain, lambda *txs: ox.skip_nonfinite(optax.chain(*txs))])
def test_beside_a_line_search(chain):
    tx = chain(ox.hutchinson_precondition(), optax.scale(-1), optax.scale_by_backtracking_linesearch(9))
    loss, w = lambda w, centre: jnp.sum(jnp.array([1.0, 100.0]) * (w - centre) ** 2), jnp.zeros(2)
    value, grad = jax.value_and_grad(loss)(w, 3.0)
    updates, _ = tx.update(grad, tx.init(w), w, value=value, grad=grad, value_fn=loss, centre=3.0)
    assert_close(updates, np.full(2, 3.0), rtol=1e-3)


def test_beside_a_table_with_sparse_rows():
    tx = ox.partition({0: ox.sparse_adan(0.1), 1: NEWTON}, [0, 1])
    tx, params = ox.skip_nonfinite(tx), [jnp.ones((5, 2)), jnp.ones(3)]
    grads = [ox.SparseRows(jnp.array([1]), jnp.ones((1, 2))), jnp.ones(3)]
    update = functools.partial(tx.update, grads, tx.init(params), params)
    assert_close(update(value_fn=separable), update(hessian_diag=[None, jnp.full(3, 14.0)]))


@pytest.mark.parametrize(
    ("tx", "params", "value_fn", "message"),
    [
        (
            optax.masked(NEWTON, {"dense": {"kernel": True, "bias": False}}),
            PARAMS,
            separable,
            "hides dense/bias",
        ),
        (ox.hutchinson_precondition(), None, separable, "`params` is needed"),
        (NEWTON, PARAMS, lambda params: (separable(params), {}), "the loss alone"),
        (NEWTON, PARAMS, 1.0, "as a function"),
        (NEWTON, PARAMS, None, "needs the argument"),
    ],
)
def test_refusals(tx, params, value_fn, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tx.update(PARAMS, tx.init(PARAMS), params, value_fn=value_fn)


def step_on(scales, mean):
    def loss(params):
        return mean(separable(params, scales.mean()))

    def step(params):
        return NEWTON.update(jax.grad(loss)(params), NEWTON.init(params), params, value_fn=loss)[0]

    return step


@pytest.mark.by_version
@pytest.mark.parametrize("mode", ["pmap", "unchecked", "own loss", "mean loss"])
def test_replicas_agree_or_are_refused(mode):
    scales = jnp.arange(1.0, 5.0)

    def step(params, scales):
        return step_on(scales, lambda x: x if mode == "own loss" else jax.lax.pmean(x, "x"))(params)

    specs = {"in_specs": (P(), P("x")), "out_specs": P(), "check_vma": mode != "unchecked"}
    run = jax.jit(jax.shard_map(step, mesh=cpu_mesh(), **specs))
    if mode == "mean loss":
        return assert_close(run(PARAMS, scales), step_on(scales, lambda x: x)(PARAMS))
    with pytest.raises(ValueError, match="drift apart"):
        (jax.pmap(step, "x", in_axes=(None, 0)) if mode == "pmap" else run)(PARAMS, scales)


@pytest.mark.by_version
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_sharded_parameters_take_one_devices_step(kind):
    tx = ox.accumulate(ox.freeze(NEWTON, ox.by_path({"*bias": True})), 1)
    step = jax.jit(lambda w: tx.update(w, tx.init(w), w, value_fn=coupled)[0])
    expected = step(PARAMS)
    with jax.set_mesh(mesh := cpu_mesh(kind=kind)):
        assert_close(step(place(PARAMS, mesh, P("x"))), expected)


@pytest.mark.by_version
def test_through_nnx_optimizer():
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    params, optimizer = nnx.as_pure(nnx.state(model)), nnx.Optimizer(model, NEWTON, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, scale):
        graph = nnx.graphdef(model)

        def loss(model, scale):
            return separable([model.kernel[...], model.bias[...]], scale)

        grads = nnx.grad(loss)(model, scale)
        optimizer.update(
            model, grads, value_fn=lambda w, scale: loss(nnx.merge(graph, w), scale), scale=scale
        )

    for scale in (1.0, 3.0, 2.0, 0.5):
        step(model, optimizer, scale)
    assert_close(nnx.as_pure(nnx.state(model)), trained(NEWTON, params, False)[0])


@pytest.mark.parametrize("float8", [False, True])
def test_through_our_train_state(float8):
    scales = linen.fp8_ops.OVERWRITE_WITH_GRADIENT

    def loss(params, scale):
        return separable(params["params"], scale * params[scales]) if float8 else separable(params, scale)

    params = {"params": PARAMS, scales: jnp.ones(())} if float8 else PARAMS
    state = TrainState.create(apply_fn=None, params=params, tx=NEWTON)
    for scale in (1.0, 3.0, 2.0, 0.5):
        grads = jax.grad(loss)(state.params, scale) | ({scales: jnp.ones(())} if float8 else {})
        state = state.apply_gradients(grads=grads, value_fn=loss, scale=scale)
    assert_close(state.params["params"] if float8 else state.params, trained(NEWTON, PARAMS, False)[0])
    with pytest.raises(TypeError, match="`scael` is no field"):
        state.apply_gradients(grads=grads, value_fn=loss, scael=1.0)


def test_a_field_of_the_train_state_reaches_a_loss_that_names_it():
    class WithScale(TrainState):
        scale: float = 1.0

    state = WithScale.create(apply_fn=None, params=1.0, tx=ox.scale_by_sophia(b2=0.0))
    state = state.apply_gradients(grads=1.0, value_fn=lambda w, scale=1.0: scale * w**2, scale=5.0)
    assert (state.scale, optax.tree.get(state.opt_state, "hessian")) == (5, 10)


def test_an_argument_that_the_loss_may_want_is_not_dropped():
    update = functools.partial(NEWTON.update, PARAMS, NEWTON.init(PARAMS), PARAMS, value=1.0)
    assert_identical(update(value_fn=lambda w, **more: separable(w, **more)), update(value_fn=separable))
    with pytest.raises(TypeError, match=r"name or bind \['scale'\]"):
        update(value_fn=lambda w, **more: separable(w, **more), scale=5.0)


def test_optimistix_runs_adahessian():
    def loss(y, centre):
        return jnp.sum(jnp.array([1.0, 30.0, 900.0]) * (y - centre) ** 2) + (jnp.sum(y - centre)) ** 2 / 4

    solver, centre = optimistix.OptaxMinimiser(ox.adahessian(0.5), rtol=1e-6, atol=1e-6), jnp.arange(3.0)
    assert_close(
        optimistix.minimise(loss, solver, jnp.ones(3), centre, max_steps=999).value, centre, atol=1e-3
    )
