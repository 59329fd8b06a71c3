"""`accumulate` with weights, `flush`, a schedule and `axis_name`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_extras as ox
from support import assert_close, assert_identical, cpu_mesh, distance, random_tree, types
from support.nestings import WRAPPERS

SGD = optax.sgd(1.0)
BOTH_WAYS = pytest.mark.parametrize("outer", [lambda f: f, jax.jit], ids=["eager", "jit"])


def run(tx, gradients, outer=jax.jit, params=0.0, **columns):
    """The updates of each call, and the last state. Each of `columns` has a value for every call."""
    update, state, found = outer(tx.update), tx.init(params), []
    for call, grads in enumerate(gradients):
        updates, state = update(grads, state, params, **{key: each[call] for key, each in columns.items()})
        found.append(updates)
    return found, state


@BOTH_WAYS
def test_one_token_and_nine(outer):
    assert_close(run(ox.accumulate(SGD, 2, weighted=True), [10.0, 0.0], outer, weight=[1, 9])[0], [0, -1])


def test_equals_the_whole_batchs_gradient():
    params, x = random_tree(0, {"kernel": (16, 8)}), random_tree(1, (4, 32, 16))
    real = np.arange(32) < np.array([[1], [32], [0], [7]])

    def gradient(x, real):
        return jax.grad(lambda p: jnp.sum(jnp.tanh(x @ p["kernel"]).sum(-1) * real) / real.sum())(params)

    tx = ox.accumulate(optax.identity(), 4, weighted=True)
    found = run(tx, list(map(gradient, x, real)), params=params, weight=real.sum(1))[0]
    assert distance(found[-1], gradient(x, real)) < 1e-6


@BOTH_WAYS
@pytest.mark.parametrize("wrap", [ox.chain, optax.chain])
def test_curvature_is_weighed_among_the_calls_that_have_some(outer, wrap):
    inner = wrap(ox.adahessian(1.0))
    diags, weights = [2.0, None, 6.0, np.nan, None, None, None, 5.0], [1, 4, 3, 0, 1, 1, 1, 0]
    found, state = run(
        ox.accumulate(inner, 4, weighted=True), [1.0] * 8, outer, weight=weights, hessian_diag=diags
    )
    expected, inner_state = run(inner, [1.0, 1.0], hessian_diag=[5.0, None])
    assert_close((found[3::4], state.inner_state), (expected, inner_state))


@BOTH_WAYS
@pytest.mark.parametrize("inner", [ox.adamw(1.0, weight_decay=1.0), optax.adamw(1.0, weight_decay=1.0)])
def test_a_window_without_weight_takes_no_step(outer, inner):
    tx = ox.accumulate(inner, 2, weighted=True)
    found, state = run(tx, [np.nan, 1.0], outer, params=1.0, weight=[0, 0])
    assert found == [0, 0]
    assert_identical(state, tx.init(1.0))


@pytest.mark.parametrize("bad", [-1.0, np.nan, np.inf, 1e30])
def test_a_bad_weight_never_reaches_the_state(bad):
    tx = ox.accumulate(SGD, 2, weighted=True)
    assert_identical(*(run(tx, [7.0, 1.0, 7.0], weight=[each, 2.0, each]) for each in (bad, 0.0)))
    found, state = run(ox.skip_nonfinite(tx), [7.0, 1.0, 3.0], weight=[bad, 1.0, 1.0])
    assert found == [0, 0, -2] and ox.diagnostics(state)["skipped_steps"] == 1
    with pytest.raises(ValueError, match="`weight` must be in"):
        tx.update(1.0, tx.init(0.0), weight=bad)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({}, "needs the argument `weight`"),
        ({"weight": jnp.ones(2)}, "`weight`"),
        ({"weight": 1, "flush": "no"}, "`flush`"),
    ],
)
def test_a_bad_call_names_its_argument(extra, message):
    tx = ox.accumulate(SGD, 2, weighted=True)
    with pytest.raises(TypeError, match=message):
        tx.update(1.0, tx.init(0.0), **extra)


def test_a_weight_that_nothing_reads_is_a_warning():
    with pytest.warns(UserWarning, match="weighted=True"):
        assert run(ox.accumulate(SGD, 2), [10.0, 0.0], weight=[1, 9])[0] == [0, -5]


def test_the_state_of_another_form_is_refused():
    forms = [ox.accumulate(SGD, 2), ox.accumulate(SGD, lambda _: 2), ox.accumulate(SGD, 2, weighted=True)]
    for tx in forms:
        for other in (other for other in forms if other is not tx):
            with pytest.raises(ValueError, match="`state`"):
                tx.update(1.0, other.init(0.0), weight=1)


def test_nested_windows_weigh_by_their_totals():
    tx = ox.accumulate(ox.accumulate(SGD, 2, weighted=True), 2, weighted=True)
    assert_close(run(tx, [1.0, 2.0, 3.0, 4.0], weight=[1, 2, 3, 4])[0], [0, 0, 0, -3])
    with pytest.raises(ValueError, match="last call's weight"):
        ox.accumulate(optax.chain(tx), 2).init(0.0)


@BOTH_WAYS
@pytest.mark.parametrize("weighted", [False, True])
def test_flush_makes_a_step_of_the_last_two(outer, weighted):
    columns = {"flush": [call == 9 for call in range(14)]} | ({"weight": [2] * 14} if weighted else {})
    found, _ = run(ox.accumulate(SGD, 4, weighted=weighted), np.arange(14.0), outer, **columns)
    assert {call: u for call, u in enumerate(found) if u} == {3: -1.5, 7: -5.5, 9: -8.5, 13: -11.5}


def test_a_flush_that_is_skipped_loses_nothing():
    tx = ox.skip_nonfinite(ox.accumulate(SGD, 4))
    assert run(tx, [1.0, np.nan, 3.0], flush=[False, True, True])[0] == [0, -1, -3]


@BOTH_WAYS
def test_a_schedule_counts_steps_and_not_calls(outer):
    tx = ox.accumulate(SGD, optax.linear_schedule(0, 3.0001, 3))
    found, state = run(tx, [1.0] * 10, outer)
    assert [call for call, u in enumerate(found) if u] == [0, 1, 3, 6, 9] and state.count == 5


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize(
    "layer", [name for name in WRAPPERS if name.split("-")[0] not in ("accumulate", "optax.MultiSteps")]
)
def test_with_every_wrapper(layer, inside):
    """A weighted window equals a plain one in which each micro-batch is repeated."""
    params, a, b = (random_tree(seed, {"kernel": (2, 3), "frozen": (1,)}) for seed in range(3))

    def make(steps, **options):
        window, wrap = functools.partial(ox.accumulate, steps=steps, **options), WRAPPERS[layer]
        inner = ox.adamw(1.0, eps=1.0, max_grad_norm=1.0)
        return wrap(window(inner)) if inside else window(wrap(inner))

    found = run(make(3, weighted=True), [a, params, b], params=params, weight=[1, 0, 3])[0][-1]
    expected = run(make(4), [a, b, b, b], params=params)[0][-1]
    assert_close(found, expected, 0.01 if layer == "with_bfloat16_state" else 1e-5)


@pytest.mark.parametrize("dtype", ["bfloat16", "float64", "complex64"])
@pytest.mark.parametrize("weight", ["int32", "bfloat16", "float64"])
def test_types_under_strict_promotion(dtype, weight):
    tx = ox.skip_spikes(ox.accumulate(ox.with_weight_average(ox.sophia(0.1), 0.9), 2, weighted=True))
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"):
        params, scalar = {"a": jnp.ones(2, dtype), "b": jnp.ones(2, "float32")}, jnp.ones((), weight)
        extra = {"weight": scalar, "value": scalar, "hessian_diag": params, "flush": True}
        state = tx.init(params)
        assert types(jax.eval_shape(tx.update, params, state, params, **extra)[1]) == types(state)


# Three calls on each of four devices. Where there are no tokens, the mean gradient is NaN.
WEIGHTS = np.array([[1, 0, 2], [3, 1, 0], [0, 0, 5], [4, 4, 4]], np.float32)
GRADS = np.where(WEIGHTS > 0, np.arange(12.0).reshape(4, 3), np.nan).astype(np.float32)


def on_devices(mode, function):
    if mode == "pmap":
        return jax.pmap(function, "x", devices=jax.devices("cpu"))
    options = {"in_specs": jax.P("x"), "out_specs": jax.P(), "check_vma": mode != "unchecked"}
    return jax.jit(
        jax.shard_map(lambda *rows: function(*(row[0] for row in rows)), mesh=cpu_mesh(), **options)
    )


@pytest.mark.parametrize(
    "guard", [lambda tx: tx, ox.skip_spikes, lambda tx: ox.with_dynamic_loss_scale(tx, 1.0)]
)
@pytest.mark.parametrize("mode", ["pmap", "checked", "unchecked", "replicated state"])
def test_devices_with_their_own_weights(mode, guard):
    inner = ox.adahessian(1.0, eps=1.0)
    tx = guard(ox.accumulate(inner, 3, weighted=True, axis_name="x"))
    outside = jax.device_get(tx.init(0.0))

    def call(state, inputs):
        grads, weight = inputs
        return tx.update(grads, state, 0.0, weight=weight, hessian_diag=grads**2, value=grads)[::-1]

    def window(*inputs):
        return jax.lax.scan(call, outside if mode == "replicated state" else tx.init(0.0), inputs)[1]

    mean, diag = (np.nansum(GRADS**power * WEIGHTS) / WEIGHTS.sum() for power in (1, 2))
    for found in np.reshape(on_devices(mode, window)(GRADS, WEIGHTS), (-1, 3)):
        assert_close(found.tolist(), [0, 0, -mean / (diag + 1)])


@pytest.mark.parametrize("check_vma", [True, False])
def test_devices_communicate_only_when_a_window_ends(check_vma):
    tx = ox.accumulate(ox.adamw(1.0), 3, weighted=True, axis_name="x")

    def call(grads):
        return tx.update(grads, tx.init(jnp.zeros(1)), weight=grads[0])[0]

    mapped = jax.shard_map(call, mesh=cpu_mesh(), in_specs=jax.P("x"), out_specs=jax.P(), check_vma=check_vma)
    (body,) = (e.params["jaxpr"] for e in jax.make_jaxpr(mapped)(jnp.ones(4)).eqns if "jaxpr" in e.params)
    assert {equation.primitive.name for equation in body.eqns if "psum" in str(equation)} == {"cond"}


def test_a_flush_on_one_device_ends_the_window_on_all():
    tx = ox.accumulate(SGD, 3, axis_name="x")
    call = on_devices("checked", lambda grads: tx.update(grads, tx.init(0.0), flush=grads == 2)[0])
    assert call(jnp.arange(4.0)) == -1.5


def test_an_axis_that_cannot_be_meant():
    with pytest.raises(ValueError, match="`axis_name` 'x' is not an axis"):
        run(ox.accumulate(SGD, 2, axis_name="x"), [1.0])
    tx = ox.accumulate(ox.adamw(1.0, shard_axes=jax.P("x")), 2, axis_name="x")
    with pytest.raises(ValueError, match="would average the shards"):
        on_devices("checked", lambda shard: tx.update(shard, tx.init(shard), shard)[0])(GRADS)


def _step_by_loss(updates, state, params=None, *, value, **_):
    return updates if value is None else value, state


BY_LOSS = optax.GradientTransformationExtraArgs(optax.init_empty_state, _step_by_loss)


@BOTH_WAYS
def test_the_loss_is_weighed_among_the_calls_that_have_one(outer):
    tx, losses = ox.accumulate(BY_LOSS, 4, weighted=True), [2.0, None, 6.0, np.nan, *[1.0] * 4]
    assert_close(run(tx, [1.0] * 8, outer, weight=[1, 5, 3, 0] * 2, value=losses)[0][3::4], [5, 1])


@pytest.mark.parametrize(("axis_name", "expected"), [("x", 3), (None, 2.5)])
def test_each_devices_loss_leaves_the_state_equal(axis_name, expected):
    tx = ox.accumulate(BY_LOSS, 1, weighted=True, axis_name=axis_name)

    @jax.jit
    @jax.shard_map(mesh=cpu_mesh(), in_specs=(jax.P(), jax.P("x")), out_specs=jax.P())
    def step(state, loss):
        return tx.update(1.0, state, weight=loss[0] if axis_name else 1, value=loss[0])

    assert_close(step(tx.init(0.0), jnp.arange(1.0, 5.0))[0], expected)


@pytest.mark.parametrize("weight", [0.0, -1.0, np.nan])
@pytest.mark.parametrize("wrap", [ox.chain, ox.skip_nonfinite, lambda tx: ox.skip_nonfinite(optax.chain(tx))])
def test_a_call_without_weight_moves_no_loss_scale(wrap, weight):
    tx = wrap(ox.with_dynamic_loss_scale(ox.accumulate(SGD, 9, weighted=True), 4.0, growth_interval=2))
    found = ox.diagnostics(run(tx, [8.0, np.inf, *[1.0] * 3], weight=[1.0, 1.0, *[weight] * 3])[1])
    skips = 1 if weight == 0 else 4
    assert_close(found, {"loss_scale": 2, "grad_norm": 2, "skipped_steps": skips, "consecutive_skips": skips})


def test_a_call_without_weight_flushes_the_cycle():
    tx = ox.skip_spikes(ox.accumulate(SGD, 4, weighted=True))
    found = run(tx, [3.0, np.nan, np.nan], weight=[2, 1, 0], flush=[False, False, True])[0]
    assert_close(found, [0, 0, -3])


@pytest.mark.slow
@pytest.mark.parametrize("guard", [ox.skip_nonfinite, ox.skip_spikes, ox.with_dynamic_loss_scale])
def test_the_members_of_a_vmap_that_share_a_window_skip_together(guard):
    tx = guard(ox.accumulate(SGD, 2, weighted=True, axis_name="i"))
    step = jax.vmap(lambda grads: tx.update(grads, tx.init(0.0), weight=1)[1], axis_name="i")
    assert ox.diagnostics(step(jnp.array([1.0, np.nan])))["skipped_steps"].tolist() == [1, 1]


@pytest.mark.parametrize("inner_guard", [ox.chain, ox.skip_nonfinite])
def test_a_guard_that_cannot_see_a_vmaps_axis_is_refused(inner_guard):
    tx = ox.skip_nonfinite(optax.chain(inner_guard(ox.accumulate(SGD, 1, axis_name="x"))))

    def call(grads):
        return tx.update(grads, tx.init(0.0))[0]

    with pytest.raises(ValueError, match="would not skip together"):
        jax.vmap(call, axis_name="x")(jnp.ones(4))
    assert_close(on_devices("pmap", call)(jnp.arange(4.0)), np.full(4, -1.5))


def test_a_bad_weight_on_one_device_moves_no_loss_scale():
    tx = ox.with_dynamic_loss_scale(ox.accumulate(SGD, 1, weighted=True, axis_name="x"), 8, growth_interval=1)
    call = on_devices("checked", lambda w: ox.get_loss_scale(tx.update(1.0, tx.init(0.0), weight=w)[1]))
    assert call(jnp.array([-1.0, 1, 1, 1])) == 8
