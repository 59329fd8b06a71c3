import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import optax_extras as ox
from optax_extras._demo import settings, tasks, training
from optax_extras.flax import TrainState, nnx_value_grad_and_hessian_diag, value_and_sparse_grad
from support import assert_close, cpu_mesh, place, random_tree, types

pytestmark = pytest.mark.by_version

KEY = jax.random.key(0)
IDS = jnp.array([[1, 4], [1, -1]])


def test_train_state_separates_fields_from_extra_arguments():
    class State(TrainState):
        batch_stats: float

    first = State.create(
        apply_fn=None, params=jnp.ones(2), tx=ox.adahessian(1.0, eps=0.0), batch_stats=jnp.zeros(2)
    )
    second = first.apply_gradients(grads=jnp.ones(2), hessian_diag=jnp.full(2, 4.0), batch_stats=jnp.ones(2))
    assert_close((second.params, second.batch_stats, second.step), (np.full(2, 0.75), np.ones(2), 1))
    assert types(first) == types(second)
    with pytest.raises(TypeError, match="Did you mean `batch_stats`"):
        first.apply_gradients(grads=jnp.ones(2), hessian_diag=None, batch_stat=jnp.ones(2))


def test_train_state_overwrites_float8_scales_as_flax_does():
    params = {"params": {"w": 1.0}, "_overwrite_with_gradient": {"scale": 1.0}}
    grads = {"params": {"w": 1.0}, "_overwrite_with_gradient": {"scale": 7.0}}
    state = TrainState.create(apply_fn=None, params=params, tx=optax.sgd(0.5)).apply_gradients(grads=grads)
    assert state.params == {"params": {"w": 0.5}, "_overwrite_with_gradient": {"scale": 7.0}}


@pytest.mark.slow
@pytest.mark.parametrize(
    "guard",
    [
        ox.skip_nonfinite,
        lambda tx: optax.apply_if_finite(tx, 9),
        lambda tx: ox.skip_nonfinite(ox.accumulate(tx, 2)),
    ],
)
def test_a_skipped_batch_leaves_float8_scales_alone(guard):
    model, x = linen.Dense(4, dot_general_cls=linen.Fp8DirectDotGeneralOp), random_tree(0, (8, 4))

    @jax.jit
    def step(state, x):
        return state.apply_gradients(grads=jax.grad(lambda v: jnp.mean(model.apply(v, x) ** 2))(state.params))

    def after(*batches):
        first = TrainState.create(apply_fn=None, params=model.init(KEY, x), tx=guard(ox.adamw(0.01)))
        return functools.reduce(step, batches, first).params

    clean = after(x, x, 10 * x, 10 * x)
    assert_close(after(x, x, x * jnp.nan, 10 * x, 10 * x), clean)
    assert optax.tree.get(clean, "input_amax_history").max() == pytest.approx(10 * abs(x).max())


class Noisy(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        # A bias before BatchNorm has no gradient, so comparing it would compare rounding errors.
        self.linear, self.norm = nnx.Linear(4, 8, use_bias=False, rngs=rngs), nnx.BatchNorm(8, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x, rngs=None):
        return self.dropout(self.norm(self.linear(x)), rngs=rngs)


@pytest.mark.slow
@pytest.mark.parametrize("outer", [pytest.param(lambda f: f, marks=pytest.mark.slow), nnx.jit])
@pytest.mark.parametrize("own_rngs", [True, False])
def test_nnx_has_one_mask_and_one_statistics_update(outer, own_rngs):
    def loss(model, x, rngs):
        outputs = model(x, rngs)
        return jnp.mean(outputs**4), outputs

    ours, theirs = ((Noisy(), random_tree(0, (6, 4)), None if own_rngs else nnx.Rngs(1)) for _ in range(2))
    derivatives = nnx_value_grad_and_hessian_diag(loss, has_aux=True, num_samples=3)
    step = outer(lambda *arguments: derivatives(*arguments, key=KEY))
    for _ in range(2):
        results, grads, diag = step(*ours)
        assert_close((results, grads), nnx.value_and_grad(loss, has_aux=True)(*theirs), atol=1e-5)
    assert_close(nnx.state(ours[0], nnx.BatchStat), nnx.state(theirs[0], nnx.BatchStat))
    assert jax.tree.structure(diag) == jax.tree.structure(grads)


class Lookup(linen.Module):
    tied: bool = False

    @linen.compact
    def __call__(self, ids):
        table = linen.Embed(6, 3, name="table")
        hidden = linen.Dense(3)(table(ids) * table(ids[0]))
        return jnp.sum((table.attend(hidden) if self.tied else hidden) ** 2)


def densified(params, grads):
    return ox.apply_updates(jax.tree.map(jnp.zeros_like, params), grads)


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit])
def test_linen_lookups_give_the_dense_gradient_as_rows(outer):
    params = Lookup().init(KEY, IDS)
    value, grads = outer(value_and_sparse_grad(Lookup().apply))(params, IDS)
    assert grads["params"]["table"]["embedding"].values.shape == (6, 3)
    assert_close((value, densified(params, grads)), jax.value_and_grad(Lookup().apply)(params, IDS))


def _tripled(params, ids):
    def triple(call, args, kwargs, context):
        is_lookup = isinstance(context.module, linen.Embed) and context.method_name == "__call__"
        return 3 * call(*args, **kwargs) if is_lookup else call(*args, **kwargs)

    with linen.intercept_methods(triple):
        return Lookup().apply(params, ids)


def _table(params):
    return params["params"]["table"]["embedding"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "loss",
    [
        jax.jit(Lookup().apply),
        linen.jit(Lookup)().apply,
        lambda params, ids: jax.vmap(Lookup().apply, (None, 0))(params, ids).sum(),
        lambda params, ids: jnp.sum(_table(params).astype(jnp.bfloat16)[ids], dtype=jnp.float32),
        lambda params, ids: jnp.sum(jnp.take(_table(params), 2 * ids, 0, mode="clip") ** 2),
        lambda params, ids: jnp.sum(jnp.take(_table(params), 2 * ids, 0, fill_value=1) ** 2),
        _tripled,
        lambda params, ids: jnp.sum(_table(params)[ids[1, 1]] ** 2 * _table(params)[9 * ids[0, 0]]),
        lambda params, ids: jnp.sum(jax.vmap(jax.vmap(lambda i: _table(params)[2 * i] ** 2))(ids)),
        lambda params, ids: jnp.sum(_table(params)[1::2] ** 2 * _table(params)[-1]),
        lambda params, ids: jnp.sum(jax.lax.dynamic_slice_in_dim(_table(params), ids[0, 1], 3) ** 2),
    ],
    ids=[
        "jit",
        "lifted jit",
        "vmap",
        "cast",
        "clipped ids",
        "ids past the end",
        "interceptor",
        "one id",
        "one id under vmap",
        "slice",
        "moving slice",
    ],
)
def test_a_lookup_is_found_however_it_is_written(loss):
    params = Lookup().init(KEY, IDS)
    assert_close(densified(params, value_and_sparse_grad(loss)(params, IDS)[1]), jax.grad(loss)(params, IDS))


def test_a_slice_of_columns_is_no_lookup():
    with pytest.raises(TypeError, match="used other than"):
        value_and_sparse_grad(lambda params: _table(params)[1, :2].sum())(Lookup().init(KEY, IDS))


def test_a_table_of_one_row():
    model, ids = linen.Embed(1, 2), jnp.zeros(3, int)
    grads = value_and_sparse_grad(lambda params: model.apply(params, ids).sum())(model.init(KEY, ids))[1]
    assert_close(grads["params"]["embedding"], ox.SparseRows(np.zeros(1, int), np.full((1, 2), 3)))


@pytest.mark.parametrize("check_vma", [True, False])
def test_each_device_gets_the_rows_of_its_own_batch(check_vma):
    def loss(params, ids, weights):
        return jnp.sum(params["embedding"][ids] * weights)

    per_device = jax.shard_map(
        lambda *arguments: value_and_sparse_grad(loss)(*arguments)[1],
        mesh=cpu_mesh(),
        in_specs=(jax.P(), jax.P("x"), jax.P("x")),
        out_specs=jax.P("x"),
        check_vma=check_vma,
    )
    ids, weights = jnp.array([3, 0, 3, 1]), jnp.arange(1.0, 5)
    rows = jax.jit(per_device)({"embedding": jnp.zeros(5)}, ids, weights)["embedding"]
    assert_close(rows, ox.SparseRows(ids, weights))


@pytest.mark.slow
@pytest.mark.parametrize("check_vma", [True, False])
def test_gathered_rows_give_the_mean_gradient_even_where_devices_share_ids(check_vma):
    def loss(params, ids):
        shared = params["positions"][jnp.arange(2)] * params["positions"][1:] + params["single"]
        return jnp.mean(jnp.sin(params["tokens"][ids] * shared))

    def mean_gradient(params, ids):
        def gathered(rows):
            indices, values = jax.lax.all_gather(rows, "x", to="invarying")
            return ox.SparseRows(indices, values / jax.lax.axis_size("x"))

        grads = value_and_sparse_grad(loss, tables=True)(params, ids)[1]
        return densified(params, {name: gathered(rows) for name, rows in grads.items()})

    params, ids = (
        random_tree(0, {"tokens": (6, 3), "positions": (3, 3), "single": (1, 3)}),
        jnp.arange(8).reshape(4, 2) % 6,
    )
    layout = {"in_specs": (jax.P(), jax.P("x")), "out_specs": jax.P(), "check_vma": check_vma}
    mapped = jax.shard_map(mean_gradient, mesh=cpu_mesh(), **layout)
    assert_close(jax.jit(mapped)(params, ids), jax.grad(loss)(params, ids))


@pytest.mark.slow
def test_a_batch_split_over_an_explicit_mesh():
    def loss(model, ids):
        return jnp.sum(model(ids, out_sharding=jax.P("x", None)) ** 2)

    mesh = cpu_mesh(kind="Explicit")
    with jax.set_mesh(mesh):
        model, ids = nnx.Embed(6, 2, rngs=nnx.Rngs(0)), place(jnp.array([3, 0, 3, 1]), mesh, jax.P("x"))
        grads = nnx.jit(value_and_sparse_grad(loss))(model, ids)[1]
        assert_close(densified(nnx.state(model), grads), nnx.jit(nnx.grad(loss))(model, ids))


@pytest.mark.parametrize("model", [Lookup(tied=True), linen.remat(Lookup)()])
def test_a_gradient_that_is_not_caught_as_rows_is_an_error(model):
    with pytest.raises(TypeError, match="'params/table/embedding' is used other than"):
        jax.jit(value_and_sparse_grad(model.apply))(model.init(KEY, IDS), IDS)


@pytest.mark.slow
@pytest.mark.parametrize("outer", [pytest.param(lambda f: f, marks=pytest.mark.slow), nnx.jit])
def test_nnx_lookups_before_layers_with_state_and_custom_derivatives(outer):
    ours, theirs = (nnx.Sequential(nnx.Embed(6, 4, rngs=nnx.Rngs(0)), Noisy(), nnx.relu) for _ in range(2))
    halved_gradient = jax.custom_gradient(lambda x: (x, lambda cotangent: cotangent / 2))

    def loss(model, ids):
        return jnp.mean(jax.checkpoint(jnp.sin)(halved_gradient(model(ids)))), ids.sum()

    derivatives, params = outer(value_and_sparse_grad(loss, has_aux=True)), nnx.state(ours, nnx.Param)
    for _ in range(2):
        results, grads = derivatives(ours, IDS)
        expected = nnx.value_and_grad(loss, has_aux=True)(theirs, IDS)
        assert_close((results, densified(params, grads)), expected, atol=1e-5)
    assert_close(nnx.state(ours, nnx.BatchStat), nnx.state(theirs, nnx.BatchStat))


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrt", [nnx.PathContains(0), nnx.Not(nnx.PathContains(0)), lambda path, _: path[1] == 1]
)
def test_nnx_filters_see_the_paths_of_the_model(wrt):
    model, x = nnx.Sequential(*(nnx.Linear(2, 2, rngs=nnx.Rngs(seed)) for seed in range(2))), jnp.ones(2)
    loss = lambda model: jnp.sum(model(x) ** 2)  # noqa: E731
    grads = nnx_value_grad_and_hessian_diag(loss, wrt=wrt)(model, key=KEY)[1]
    assert_close(grads, nnx.grad(loss, argnums=nnx.DiffState(0, wrt))(model))


def test_a_parameter_that_the_nnx_loss_sets_keeps_that_value():
    def loss(model):
        model.bias[...] = jnp.full(2, 7.0)
        return jnp.sum(model(jnp.ones(2)) ** 2)

    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    nnx_value_grad_and_hessian_diag(loss)(model, key=KEY)
    assert model.bias[...].tolist() == [7, 7]


@pytest.mark.slow
def test_partition_of_adahessian_and_adamw_learns_digits():
    (steps, tuned), task = settings.TASKS["digits"], tasks.load_task("digits")
    layout = training.layout_of(task)
    parts = {n: training.make_optimizer(n, tuned[n], steps, layout) for n in ("adahessian", "adamw")}
    tx = optax.partition(parts, ox.by_path({"*/Dense_0/*": "adamw"}, default="adahessian").resolve)
    assert training.train(task, tx, curvature="hessian", steps=steps).curve[-1].accuracy >= 0.96


@pytest.mark.slow
def test_our_train_state_can_be_asked_for_diagnostics():
    tx, params = ox.with_dynamic_loss_scale(ox.lamb(0.1), 2.0), {"w": jnp.array([6.0, 8.0])}
    state = TrainState.create(apply_fn=None, params=params, tx=tx).apply_gradients(grads=params)
    assert_close(ox.diagnostics(state), ox.diagnostics(state.opt_state))
    assert (ox.diagnostics(state)["grad_norm"], ox.get_loss_scale(state)) == (5, 2)
