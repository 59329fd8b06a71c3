"""Half-precision weights learn without being asked to."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import optax_extras as ox
from support import (
    assert_close,
    assert_identical,
    cpu_mesh,
    first_update,
    pairwise,
    place,
    random_tree,
    repeat,
    state_specs,
    stepper,
    train,
)
from support.catalogue import CATALOGUE, OPTIMIZERS, accepted
from support.nestings import WRAPPERS

HALVES = ["bfloat16", "float16"]
# Near the second, a hundredth of float16's gap is itself too small for float16.
START, SMALL = 1.5, 1.5 * 2**-10


def hundredth(dtype, weight=START):
    return float(jnp.finfo(dtype).eps) * weight / START / 100


def mean_move(params, start=START):
    return start - np.asarray(jax.tree.leaves(params)[-1], float).mean()


def assert_adds_up(tx, dtype, weight=SMALL, steps=64, calls=1):
    params = {"frozen": jnp.ones(1, dtype), "w": jnp.full((128, 128), weight, dtype)}
    moved, _ = repeat(tx, params, optax.tree.ones_like(params), steps * calls)
    assert mean_move(moved, weight) == pytest.approx(steps * hundredth(dtype, weight), rel=0.03)


@pairwise(name=[*OPTIMIZERS, "sparse_adan"], dtype=HALVES)
def test_small_steps_add_up_as_in_float32(name, dtype):
    def move(rate, dtype, steps):
        tx = CATALOGUE[name].factory(rate, **accepted(name, max_dim=1, input_axes=None))
        params = jnp.full((128, 128), START, dtype)
        return mean_move(repeat(tx, params, jnp.ones_like(params), steps)[0])

    steps = 192  # Chance alone then moves the mean by 0.6%, a fifth of the tolerance.
    rate = 1e-3 * steps * hundredth(dtype) / move(1e-3, "float32", steps)
    assert move(rate, dtype, steps) == pytest.approx(move(rate, "float32", steps), rel=0.03)


@pairwise(
    layer=[name for name in WRAPPERS if not name.startswith("with_m")], hidden=[False, True], dtype=HALVES
)
def test_in_every_wrapper(layer, hidden, dtype):
    tx = ox.adamw(hundredth(dtype, SMALL))
    tx = WRAPPERS[layer](optax.chain(tx) if hidden else tx)
    assert_adds_up(tx, dtype, calls=2 if "accumulate" in layer or "MultiSteps" in layer else 1)


HALVED = optax.scale(0.5)
PRUNING = optax.GradientTransformation(
    lambda params: jax.tree.map(lambda weight: np.asarray(weight) != 0, params),
    lambda updates, kept, params: (jax.tree.map(jnp.multiply, updates, kept), kept),
)
ARRANGEMENTS = {
    "alone at the end": lambda rate: optax.chain(ox.scale_by_adam(), ox.scale_by_learning_rate(rate)),
    "a later link": lambda rate: ox.chain(ox.adamw(2 * rate), HALVED),
    "hidden before a link": lambda rate: ox.chain(optax.chain(ox.adamw(2 * rate)), HALVED),
    "widened": lambda rate: ox.skip_nonfinite(optax.chain(ox.adamw(2 * rate), HALVED)),
    "wrapped before a link": lambda rate: ox.chain(ox.skip_nonfinite(ox.adamw(2 * rate)), HALVED),
    "a link with a state": lambda rate: ox.chain(ox.adamw(rate), optax.trace(0.0)),
    "hidden, as the last link": lambda rate: ox.chain(optax.chain(ox.adamw(4 * rate), optax.scale(0.25))),
    "hidden, in a part": lambda rate: ox.partition(
        {0: optax.flatten(ox.adamw(rate))}, ox.by_path({}, default=0)
    ),
    "an untraceable init": lambda rate: ox.skip_nonfinite(optax.chain(ox.adamw(rate), PRUNING)),
    "flattened": lambda rate: ox.skip_nonfinite(optax.flatten(ox.adamw(rate))),
}


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", ARRANGEMENTS)
def test_it_rounds_last(name, dtype):
    assert_adds_up(ARRANGEMENTS[name](hundredth(dtype, SMALL)), dtype)


@pytest.mark.parametrize("layer", ["skip_nonfinite", "chain", "partition", "freeze", "with_weight_average"])
def test_it_rounds_once_and_alike_wherever_it_is(layer):
    params, *gradients = (random_tree(s, {"frozen": (0,), "w": (64, 64)}, jnp.bfloat16) for s in range(3))
    expected, _ = train(tx := ox.scale_by_learning_rate(2.0**-10), params, gradients)
    for inner in (tx, optax.chain(tx)):
        assert_identical(train(WRAPPERS[layer](inner), params, gradients)[0], expected)


@pytest.mark.parametrize("dtype", HALVES)
def test_each_weight_goes_to_a_neighbour_with_fair_and_independent_odds(dtype):
    values = jnp.array([1.0, -1.0, 1.5, -300.0, 2.0**-14, -(2.0**-20), 65504.0], dtype)
    params, tx = jnp.repeat(values[:, None], 2000, 1), ox.scale_by_learning_rate(1.0)
    gaps = np.asarray(values - jnp.nextafter(values, 0), float)[:, None]
    grads = jnp.broadcast_to(0.25 * gaps, params.shape).astype(np.float32)

    def step(count):
        return optax.apply_updates(params, tx.update(grads, ox.ScheduleState(count), params)[0])

    moves = (np.asarray(params, float) - np.asarray(jax.vmap(step)(jnp.arange(200)), float)) / gaps
    assert set(np.unique(moves)) == {0, 1}
    assert_close(moves.mean((0, 2)), np.full(len(values), 0.25), 0.02)
    # Over time and over a row, the sums vary as those of independent draws do.
    assert moves.sum(0).var() == pytest.approx(200 * 0.1875, rel=0.25)
    assert moves.sum(2).var() < 2 * 2000 * 0.1875
    assert abs(np.corrcoef(moves[..., 1:].ravel(), moves[..., :-1].ravel())[0, 1]) < 0.05


@pytest.mark.parametrize("dtype", HALVES)
def test_what_is_not_finite_and_what_does_not_move(dtype):
    largest = float(jnp.finfo(dtype).max)
    params = jnp.tile(jnp.array([np.inf, 1, 1, 0.3, largest], dtype), (100, 1))
    grads = jnp.tile(jnp.array([1, np.nan, np.inf, 0, -largest * 1e-4], dtype), (100, 1))
    moved = optax.apply_updates(params, first_update(ox.scale_by_learning_rate(1.0), params, grads))
    np.testing.assert_array_equal(*(np.asarray(x, float) for x in (moved, params - grads)))


def test_dtypes_other_leaves_and_derivatives_stay():
    params = {"full": jnp.ones(64), "half": jnp.ones(64, jnp.bfloat16), "mixed": jnp.ones(64, jnp.float16)}
    grads = params | {"mixed": jnp.ones(64)}
    for tx in (ox.adamw(1e-4), ox.chain(ox.adamw(1e-4), optax.scale(1.0)), ox.skip_nonfinite(ox.adamw(1e-4))):
        found, plain = first_update(tx, params, grads), tx.update(grads, tx.init(params))[0]
        assert jax.tree.map(jnp.result_type, found) == jax.tree.map(jnp.result_type, grads)
        assert_identical(found["full"], plain["full"])
        assert_close(plain["half"], jnp.full(64, -1e-4), 0.01)

    def total(rate):
        return first_update(ox.adamw(rate), params, grads)["half"].astype(np.float32).sum()

    assert_close(jax.grad(total)(1e-4), -64)


@pytest.mark.parametrize(
    "wrap", [lambda tx: tx, ox.skip_nonfinite, lambda tx: ox.chain(tx, optax.identity())]
)
def test_without_our_learning_rate_nothing_is_rounded(wrap):
    params = jnp.ones(64, jnp.bfloat16)
    for tx, grads in ((ox.add_decayed_weights(2.0**-12), 0 * params), (optax.sgd(-(2.0**-12)), params)):
        assert_identical(first_update(wrap(optax.chain(tx)), params, grads), params * 2.0**-12)


def test_a_skipped_or_accumulating_call_moves_nothing():
    params = random_tree(0, dtype=jnp.bfloat16)
    tx = ox.adamw(1e-3, weight_decay=0.1)
    for wrapped, size in ((ox.skip_nonfinite(tx), np.nan), (ox.accumulate(tx, 2), 1.0)):
        assert_identical(train(wrapped, params, [optax.tree.scale(size, params)])[0], params)


def test_weights_go_on_moving_after_the_largest_count():
    tx, params = ox.scale_by_learning_rate(1e-3), jnp.full(512, 0.75, jnp.bfloat16)
    params, _ = train(tx, params, [jnp.ones_like(params)] * 100, ox.ScheduleState(jnp.int32(2**31 - 1)))
    assert np.abs(np.asarray(params, float) - 0.65).max() < 0.08


@pytest.mark.parametrize("wrap", [lambda tx: tx, lambda tx: ox.skip_nonfinite(optax.chain(tx))])
def test_rows_round_as_the_whole_table_would(wrap):
    table, tx = jnp.full((6, 256), START, jnp.bfloat16), wrap(ox.sparse_adan(3e-3))
    rows = ox.SparseRows(jnp.array([4, 1, 4, -1]), jnp.ones((4, 256), jnp.bfloat16))
    moved = ox.apply_updates(table, first_update(tx, table, rows))
    dense = jnp.zeros_like(table).at[jnp.array([1, 4])].set(1)
    assert_identical(moved, ox.apply_updates(table, first_update(tx, table, dense)))
    assert mean_move(moved) == pytest.approx(1e-3, rel=0.2)


@pytest.mark.by_version
@pairwise(way=["Auto", "Explicit", "shard_map", "unchecked", "pmap"], hidden=[False, True])
def test_the_mesh_does_not_matter(way, hidden):
    specs, mesh = (
        {"b": jax.P(), "w": jax.P(None, "x")},
        cpu_mesh(kind="Explicit" if way == "Explicit" else "Auto"),
    )
    params, grads = (random_tree(seed, {"b": (64,), "w": (8, 64)}, jnp.bfloat16) for seed in range(2))
    tx = ox.sophia(2.0**-10, shard_axes=None if way == "pmap" else specs)
    tx = ox.skip_nonfinite(optax.chain(tx)) if hidden else tx
    (expected, _), step = train(tx, params, [grads]), stepper(tx)
    if way == "pmap":
        found, _ = jax.pmap(lambda _: step(params, tx.init(params), grads), devices=list(mesh.devices))(
            jnp.arange(4)
        )
        expected = jax.tree.map(lambda leaf: jnp.stack([leaf] * 4), expected)
    else:
        if way in ("shard_map", "unchecked"):
            both = specs, state_specs(tx, params, specs)
            options = {"mesh": mesh, "out_specs": both, "check_vma": way == "shard_map"}
            step = jax.shard_map(step, in_specs=(*both, specs), **options)
        params, grads = place(params, mesh, specs), place(grads, mesh, specs)
        found, _ = jax.jit(step)(params, tx.init(params), grads)
    assert_identical(found, expected)


@pytest.mark.by_version
def test_shard_map_needs_no_shard_axes():
    tx = ox.adamw(hundredth("bfloat16"))
    run = jax.shard_map(
        lambda w: repeat(tx, w, w, 64)[0], mesh=cpu_mesh(), in_specs=jax.P("x"), out_specs=jax.P("x")
    )
    moved = jax.jit(run)(jnp.full((256, 256), START, jnp.bfloat16))
    assert mean_move(moved) == pytest.approx(64 * hundredth("bfloat16"), rel=0.03)


@pytest.mark.by_version
@pytest.mark.parametrize("library", ["linen", "nnx", "equinox"])
def test_in_each_library(library):
    tx, params = ox.adamw(16 * hundredth("bfloat16")), {"w": jnp.full((256, 256), START, jnp.bfloat16)}
    if library == "linen":
        moved = TrainState.create(apply_fn=None, params=params, tx=tx).apply_gradients(grads=params).params
    elif library == "nnx":
        moved = nnx.Dict(w=nnx.Param(params["w"]))
        nnx.Optimizer(moved, tx, wrt=nnx.Param).update(moved, nnx.state(moved))
    else:
        moved = eqx.apply_updates(params, first_update(tx, params, params))
    assert jax.tree.leaves(moved)[0].dtype == jnp.bfloat16
    assert mean_move(moved) == pytest.approx(16 * hundredth("bfloat16"), rel=0.03)
