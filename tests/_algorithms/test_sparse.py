import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_extras as ox
from support import assert_close, assert_identical, cpu_mesh, first_update, place, random_tree, train
from support.catalogue import CATALOGUE, build
from support.devices import over_x

pytestmark = pytest.mark.by_version

TABLE = random_tree(0, (8, 4))
TAKES_ROWS = ("freeze", "skip_spikes", "with_weight_average", "sparse_adan", "clip_by_global_norm")


def rows(indices, seed=1, dtype=None):
    indices = jnp.array(indices, dtype)
    return ox.SparseRows(indices, random_tree(seed, (*indices.shape, 4)))


def run(tx, gradients, table=TABLE):
    @jax.jit
    def step(table, state, grads):
        updates, state = tx.update(grads, state, table)
        return ox.apply_updates(table, updates), state

    state = tx.init(table)
    for grads in gradients:
        table, state = step(table, state, grads)
    return table, state


@pytest.mark.parametrize("lazy", [True, False])
def test_listing_every_row_is_adan(lazy):
    options = {"learning_rate": optax.linear_schedule(0.1, 0.01, 4), "weight_decay": 0.2}
    dense, order = (
        [random_tree(seed, (8, 4)) for seed in range(1, 5)],
        np.random.default_rng(0).permutation(8),
    )
    expected, tx = train(ox.adan(**options), TABLE, dense)[0], ox.sparse_adan(**options, lazy=lazy)
    assert_close(run(tx, [ox.SparseRows(order, grads[order]) for grads in dense])[0], expected)
    assert_close(run(tx, dense)[0], expected)


def test_duplicates_are_summed_and_indices_have_any_shape():
    tx, repeated = ox.sparse_adan(0.1, eps=1.0, weight_decay=0.2), rows([[3, 1], [3, 3]], dtype=jnp.uint8)
    summed = ox.SparseRows(
        jnp.array([1, 3]),
        jnp.stack([repeated.values[0, 1], repeated.values[0, 0] + repeated.values[1].sum(0)]),
    )
    assert_close(run(tx, [repeated] * 2), run(tx, [summed] * 2))


def test_lazy_steps_touch_only_listed_rows_even_with_zero_gradient():
    tx, zero = ox.sparse_adan(0.1, weight_decay=0.5), ox.SparseRows(jnp.array([2]), jnp.zeros((1, 4)))
    table, state = run(tx, [zero, rows([2, 5])])
    untouched = np.array([0, 1, 3, 4, 6, 7])
    assert_identical(table[untouched], TABLE[untouched])
    assert_close(state.delta[2], 0.08 * rows([2, 5]).values[0])  # Row 2 has a previous gradient,
    assert not state.delta[5].any()  # and row 5 has none.


@pytest.mark.slow
@pytest.mark.parametrize("lazy", [True, False])
@pytest.mark.parametrize("padding", [-1, -100, 8, 2**31 - 1])
def test_padding_changes_nothing(lazy, padding):
    tx = ox.skip_nonfinite(
        optax.chain(ox.clip_by_global_norm(1.0), ox.sparse_adan(0.1, weight_decay=0.5, lazy=lazy))
    )
    real = rows([0, 7])
    padded = ox.SparseRows(
        jnp.array([0, padding, 7, padding]), jnp.insert(real.values, np.array([1, 2]), np.nan, axis=0)
    )
    assert_close(run(tx, [padded] * 2), run(tx, [real] * 2))
    assert_close(ox.apply_updates(TABLE, padded), TABLE.at[real.indices].add(real.values))


def test_wide_indices_do_not_wrap_into_the_table():
    with jax.enable_x64():
        assert_identical(ox.apply_updates(TABLE, rows([2**32 + 1])), TABLE)


def test_no_rows_at_all():
    assert_identical(run(ox.sparse_adan(0.1), [rows([], dtype=int)])[0], TABLE)


def test_clipping_measures_the_summed_rows():
    grads = {"table": ox.SparseRows(jnp.array([1, 1]), jnp.array([[1.0], [2.0]])), "bias": 4.0}
    params = {"table": jnp.zeros((2, 1)), "bias": 0.0}
    clipped = ox.apply_updates(params, first_update(ox.clip_by_global_norm(1.0), params, grads))
    assert_close(clipped, {"table": np.array([[0], [0.6]]), "bias": 0.8})


@pytest.mark.slow
@pytest.mark.parametrize(
    "guard",
    [
        ox.skip_nonfinite,
        lambda tx: ox.skip_nonfinite(optax.chain(tx)),
        lambda tx: ox.with_dynamic_loss_scale(tx, 1.0, backoff_factor=1.0),
    ],
)
@pytest.mark.parametrize("lazy", [True, False])
def test_guards_skip_bad_rows(guard, lazy):
    tx, bad = (
        guard(ox.sparse_adan(0.1, weight_decay=0.5, lazy=lazy)),
        ox.SparseRows(jnp.array([1, 4]), jnp.full((2, 4), np.nan)),
    )
    assert_identical(
        run(tx, [bad, rows([1, 2]), bad, rows([4, 1])])[0], run(tx, [rows([1, 2]), rows([4, 1])])[0]
    )


@pytest.mark.parametrize("name", [name for name in CATALOGUE if name not in TAKES_ROWS])
def test_what_cannot_take_rows_says_so(name):
    with pytest.raises(TypeError, match=rf"^{name.split('-')[0]}: .*SparseRows at 'embedding'"):
        first_update(build(name), {"embedding": TABLE}, {"embedding": rows([1])})


@pytest.mark.parametrize(
    "bad",
    [
        rows([1.0]),
        ox.SparseRows(jnp.array([1, 2]), jnp.ones((1, 4))),
        ox.SparseRows(jnp.array([1]), jnp.ones((1, 1))),
    ],
)
def test_malformed_rows_name_their_leaf(bad):
    with pytest.raises((TypeError, ValueError), match="SparseRows at 'table'"):
        first_update(ox.sparse_adan(0.1), {"table": TABLE}, {"table": bad})


@pytest.mark.parametrize(
    "labels",
    [
        {"table": "rows", "bias": "rest"},
        ox.by_path({"table": "rows"}, default="rest").resolve,
    ],
)
def test_partition(labels):
    tx = optax.partition({"rows": ox.sparse_adan(0.1), "rest": ox.adamw(0.1)}, labels)
    params, _ = run(tx, [{"table": rows([3]), "bias": 1.0}], {"table": TABLE, "bias": 1.0})
    assert_close(params, {"table": run(ox.sparse_adan(0.1), [rows([3])])[0], "bias": 0.9})


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_table_split_by_rows(kind):
    tx, mesh, gradients = (
        ox.sparse_adan(0.1, weight_decay=0.5),
        cpu_mesh(kind=kind),
        [rows([1, 6, 1]), rows([6, 0, -1])],
    )
    expected, table, gradients = (
        run(tx, gradients)[0],
        place(TABLE, mesh, jax.P("x")),
        place(gradients, mesh, jax.P()),
    )
    with jax.set_mesh(mesh):
        assert_close(run(tx, gradients, table)[0], expected)


def test_wide_numpy_indices_do_not_wrap_either():
    wide = ox.SparseRows(np.array([2**32 + 1, -(2**32), 2]), np.ones(3))
    for apply in (ox.apply_updates, jax.jit(ox.apply_updates)):
        assert apply(jnp.zeros(3), wide).tolist() == [0, 0, 1]


@pytest.mark.parametrize("wrap", [ox.skip_nonfinite, lambda tx: optax.chain(ox.clip_by_global_norm(1e6), tx)])
def test_duplicates_may_sum_beyond_float16(wrap):
    grads = ox.SparseRows(jnp.array([1, 1]), jnp.full(2, 40_000, jnp.float16))
    assert run(wrap(ox.sparse_adan(0.5)), [grads], jnp.ones(3, jnp.float16))[0].tolist() == [1, 0.5, 1]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_rows_split_by_batch(kind):
    tx, grads, mesh = ox.sparse_adan(0.1), rows([5, 2, 5, -1]), cpu_mesh(kind=kind)
    expected = run(tx, [grads])[0]
    with jax.set_mesh(mesh):
        assert_close(run(tx, [place(grads, mesh, jax.P("x"))], place(TABLE, mesh, jax.P()))[0], expected)


@pytest.mark.parametrize("chain", [ox.chain, optax.chain])
@pytest.mark.parametrize(
    "stage", [optax.scale(2), optax.scale(-1), optax.scale(0.5), optax.clip(1), optax.ema(0.5)]
)
def test_a_stage_that_changes_the_indices_is_an_error(chain, stage):
    with pytest.raises((TypeError, ValueError)):
        run(chain(ox.sparse_adan(0.1), stage), [rows([2, 3])])


@pytest.mark.parametrize("factor", [0.0, 0.5, 2.0, -1.0])
def test_a_schedule_moves_the_listed_rows(factor):
    schedule, grads = optax.scale_by_schedule(lambda _: factor), rows([2, 3, -1])
    expected = TABLE + factor * (run(ox.sparse_adan(0.1), [grads])[0] - TABLE)
    assert_close(run(optax.chain(ox.sparse_adan(0.1), schedule), [grads])[0], expected)


def test_our_chain_protects_the_rows_of_a_gradient_too():
    with pytest.raises(ValueError, match="changed the indices"):
        run(ox.chain(optax.scale(2), ox.sparse_adan(0.1)), [rows([2, 3])])


def test_updates_read_as_indices_and_values():
    tx = ox.sparse_adan(0.1)
    updates = jax.device_get(jax.jit(tx.update)(rows([5, 2]), tx.init(TABLE), TABLE)[0])
    indices, values = updates
    assert indices.tolist() == updates.indices.tolist() == updates[0].tolist() == [2, 5]
    doubled = ox.apply_updates(jnp.zeros_like(TABLE), updates._replace(values=2 * values))
    assert_close(doubled[indices], 2 * values)


@pytest.mark.parametrize(
    "wrap", [lambda tx: ox.accumulate(tx, 2), ox.with_master_weights, ox.with_bfloat16_state]
)
def test_the_mend_that_a_wrapper_names_for_rows_works(wrap):
    params, grads = {"table": TABLE, "bias": 1.0}, {"table": rows([1]), "bias": 1.0}
    with pytest.raises(TypeError, match="a `partition` around this transformation"):
        first_update(wrap(ox.sparse_adan(0.1)), params, grads)
    tx = ox.partition({0: ox.sparse_adan(0.1), 1: wrap(ox.adan(0.1))}, {"table": 0, "bias": 1})
    assert_close(run(tx, [grads], params)[0]["table"], run(ox.sparse_adan(0.1), [rows([1])])[0])


INDICES = {
    "jax": jnp.array([5, 2, 5, -1]),
    "numpy": np.array([5, 2, 5, -1]),
    "numpy int32": np.array([5, 2, 5, -1], np.int32),
}


def by_cond(tx):
    def update(grads, state, params):
        ok = jnp.isfinite(grads.values).all()
        return jax.lax.cond(
            ok, lambda: tx.update(grads, state, params), lambda: (optax.tree.zeros_like(grads), state)
        )

    return optax.GradientTransformation(tx.init, update)


@pytest.mark.parametrize("indices", INDICES.values(), ids=INDICES)
@pytest.mark.parametrize("guard", [by_cond, lambda tx: optax.apply_if_finite(tx, 9)])
def test_a_branch_can_choose_between_our_rows_and_the_users(guard, indices):
    tx, good = ox.sparse_adan(0.1), ox.SparseRows(indices, random_tree(1, (4, 4)))
    bad = good._replace(values=good.values * np.nan)
    assert_close(run(guard(tx), [good, bad, good])[0], run(tx, [good, good])[0])
    for stages in ([guard(tx), optax.scale(2)], [optax.scale(2), tx]):
        with pytest.raises(ValueError, match="changed the indices"):
            run(optax.chain(*stages), [good])


@pytest.mark.parametrize("indices", INDICES.values(), ids=INDICES)
def test_rows_read_as_they_were_made(indices):
    made = ox.SparseRows(indices, np.ones(4))
    assert type(made.indices) is type(indices) and "[ 5,  2,  5, -1]" in repr(made)
    for copy in (
        pickle.loads(pickle.dumps(made)),
        jax.jit(lambda x: x)(made),
        ox.SparseRows(**made._asdict()),
    ):
        assert copy.indices.tolist() == [5, 2, 5, -1]


def test_a_numpy_buffer_may_be_filled_after_the_rows_are_made():
    made = ox.SparseRows(np.zeros(1, int), np.ones(1))
    made.indices[0] = 2
    assert jax.jit(ox.apply_updates)(jnp.zeros(3), made).tolist() == [0, 0, 1]


@pytest.mark.slow
def test_rows_of_shapes_and_of_axes_describe_real_ones():
    shapes = ox.SparseRows(jax.ShapeDtypeStruct((2,), "int32"), jax.ShapeDtypeStruct((2, 4), "float32"))
    assert (shapes.indices.shape, shapes.indices.dtype) == ((2,), np.int32)
    compiled, batch = jax.jit(ox.apply_updates).lower(TABLE, shapes).compile(), rows([[1, 2], [3, 3]])
    moved = jax.vmap(ox.apply_updates, (None, ox.SparseRows(0, 0)))(TABLE, batch)
    assert_close(compiled(TABLE, jax.tree.map(lambda leaf: leaf[1], batch)), moved[1])


def test_batching_on_the_host_loses_no_index_and_no_write():
    hashed, small = (ox.SparseRows(np.array([n, 1]), np.ones(2)) for n in (2**40 + 1, 3))
    hashed, small = jax.tree.map(lambda leaf: np.concatenate([leaf, leaf]), (hashed, small))
    assert hashed.indices.tolist() == [2**40 + 1, 1] * 2 and small.indices.tolist() == [3, 1] * 2
    with pytest.raises(ValueError, match="read-only"):
        small.indices[0] = -1


def test_known_indices_stay_known_and_on_their_device():
    indices, values = jnp.array([2, 2, 0]), jnp.ones(3)
    with jax.transfer_guard("disallow"):
        made = ox.SparseRows(indices, values)
    assert jax.jit(lambda w: w[np.unique(made.indices)])(jnp.arange(3)).tolist() == [0, 2]
    moved = over_x(lambda w: ox.apply_updates(w, ox.SparseRows(*made)), jnp.zeros(12))
    assert moved.tolist() == [1, 0, 2] * 4


@pytest.mark.parametrize(
    ("make", "dtype"), [(jnp.array, "int64"), (np.array, "int64"), (jnp.array, "uint32"), (np.array, "int8")]
)
def test_indices_of_any_dtype_are_safe_from_optax(make, dtype):
    with jax.enable_x64():
        grads, tx = ox.SparseRows(make([3, 5], dtype), jnp.ones((2, 4), jnp.float32)), ox.sparse_adan(1.0)
        passed = jax.jit(lambda rows: rows)(grads).indices
        assert passed.dtype == dtype and passed.tolist() == [3, 5]
        moved = run(optax.chain(optax.scale_by_schedule(lambda _: 0.5), tx), [grads])[0] - TABLE
        assert np.flatnonzero(moved[:, 0]).tolist() == [3, 5]
        with pytest.raises((TypeError, ValueError), match="changed the indices"):
            run(optax.chain(optax.scale(2), tx), [grads])


def test_a_schedule_at_zero_does_not_list_the_first_row():
    tx = optax.chain(optax.scale_by_schedule(lambda _: 0.0), ox.sparse_adan(1.0, weight_decay=1.0))
    assert_identical(run(tx, [rows([3, 5])])[0][0], TABLE[0])
