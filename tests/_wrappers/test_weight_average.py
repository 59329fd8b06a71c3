import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_extras as ox
from support import assert_close, assert_identical, random_tree, stepper, train
from support.nestings import WRAPPERS

DECAY = 0.75
averaged = functools.partial(ox.with_weight_average, decay=DECAY)


def average_of(history):
    weights = DECAY ** np.arange(len(history))[::-1]
    return jax.tree.map(lambda *past: np.average(np.array(past, float), 0, weights), *history)


@pytest.mark.parametrize("inside", [False, True], ids=["around", "inside"])
@pytest.mark.parametrize("layer", [name for name in WRAPPERS if name != "with_weight_average"])
def test_with_every_wrapper(layer, inside):
    """The first step has a rate of 0 and still counts. A guard gets a bad gradient, which does not."""
    kind, wrap = layer.removeprefix("optax.").split("-")[0], WRAPPERS[layer]
    shapes, inner = {"kernel": (2, 3), "frozen": (1,)}, ox.adamw(optax.linear_schedule(0.0, 0.1, 1))
    params = random_tree(0, shapes, jnp.bfloat16 if kind == "with_master_weights" else jnp.float32)
    tx, guards = wrap(averaged(inner)) if inside else averaged(wrap(inner)), ("skip", "with_dyn", "apply_if")
    (state, step), history = (tx.init(params), jax.jit(stepper(tx))), []
    for call in range(6):
        is_bad = call == 2 and kind.startswith(guards)
        params, state = step(
            params, state, optax.tree.scale(np.nan if is_bad else 1.0, random_tree(call, shapes))
        )
        if ox.diagnostics(state, tx)["step"] > len(history):
            history.append(ox.get_master_weights(state, params))
    assert len(history) == (
        3 if kind in ("accumulate", "MultiSteps") else 5 if kind.startswith(guards) else 6
    )
    # Inside 24 bits, the average sees each step before its last byte is rounded.
    assert_close(ox.get_weight_average(state, params), average_of(history), 1e-4 if inside else 1e-6)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("wrap", [lambda tx: tx, ox.with_stochastic_rounding])
def test_without_master_weights_it_follows_the_rounded_ones(wrap, dtype):
    tx, params, history = averaged(wrap(ox.adamw(0.003))), random_tree(0, dtype=dtype), []
    state, step = tx.init(params), jax.jit(stepper(tx))
    gradients = [random_tree(seed, dtype=dtype) for seed in range(4)]
    for grads in gradients:
        params, state = step(params, state, grads)
        history.append(params)
    assert_close(ox.get_weight_average(state, params), average_of(history), 1e-6)
    assert_identical(params, train(wrap(ox.adamw(0.003)), gradients[0], gradients)[0])


def test_a_leaf_without_a_gradient_or_an_average():
    tx = ox.freeze(averaged(optax.sgd(1.0)), ox.by_path({"frozen": True}))
    params = {"frozen": jnp.ones((), jnp.bfloat16), "idle": 2.0, "steps": jnp.array(2**24 + 1), "w": 3.0}
    state = tx.init(params)
    assert_close(ox.get_weight_average(state, params), params)
    _, state = tx.update(params | {"idle": None}, state, params)
    found = ox.get_weight_average(state, params)
    assert_close(found, params | {"w": 0.0}, 0, 0)
    assert (found["frozen"].dtype, found["steps"].dtype) == ("float32", "int32")


def test_a_part_that_steps_while_another_waits():
    tx = averaged(ox.partition({0: optax.sgd(1.0), 1: ox.accumulate(optax.sgd(1.0), 2)}, [0, 1]))
    params, state = train(tx, [0.0, 0.0], [[1.0, 1.0]] * 2)
    assert_close(ox.get_weight_average(state, params), average_of([[-1, 0], [-2, -1]]))


@pytest.mark.slow
def test_sparse_rows():
    tx, table = averaged(ox.sparse_adan(1.0)), jnp.ones((3, 1))
    _, state = tx.update(ox.SparseRows(jnp.array([1, -1]), jnp.ones((2, 1))), tx.init(table), table)
    assert_close(ox.get_weight_average(state, table), np.array([[1], [0], [1]]))


@pytest.mark.parametrize(
    ("tx", "params", "message"),
    [
        (ox.adamw(1.0), {"w": 1.0}, "holds no `with_weight_average`"),
        (averaged(averaged(ox.adamw(1.0))), {"w": 1.0}, "two averages of 'w'"),
        (averaged(ox.adamw(1.0)), {"v": 1.0}, "lacks the leaf 'w'"),
    ],
)
def test_what_cannot_be_read(tx, params, message):
    with pytest.raises(ValueError, match=message):
        ox.get_weight_average(tx.init({"w": 1.0}), params)
