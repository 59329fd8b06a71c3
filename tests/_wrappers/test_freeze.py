import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import optax_extras as ox
from support import (
    assert_close,
    assert_identical,
    cpu_mesh,
    first_update,
    place,
    random_tree,
    seven_bytes,
    train,
)
from support.catalogue import CATALOGUE, OPTIMIZERS, build

SHAPES = {"base": {"kernel": (8, 128)}, "top": {"kernel": (4, 8), "bias": (8,)}}
PARAMS, *GRADIENTS = (random_tree(seed, SHAPES) for seed in range(4))
BASE = ox.by_path({"base/*": True})


def recipe(tx):
    return ox.skip_spikes(ox.accumulate(ox.with_weight_average(seven_bytes(tx), 0.9), 2))


def size(state):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(state))


@pytest.mark.parametrize(
    "tx",
    [*map(build, OPTIMIZERS), recipe(build("lamb")), optax.adamw(0.1)],
    ids=[*OPTIMIZERS, "all", "optax"],
)
def test_a_frozen_leaf_is_as_though_it_were_not_there(tx):
    broken = [grads | {"base": optax.tree.scale(np.nan, grads["base"])} for grads in GRADIENTS]
    params, state = train(ox.freeze(tx, BASE), PARAMS, broken)
    expected, alone = train(tx, {"top": PARAMS["top"]}, [{"top": grads["top"]} for grads in GRADIENTS])
    assert_identical(params["base"], PARAMS["base"])
    assert_close(params["top"], expected["top"])
    assert size(state) == size(alone)
    assert_close(ox.diagnostics(state), ox.diagnostics(alone))


@pytest.mark.parametrize(
    "mask",
    [{"base": True, "top": False}, lambda params: jax.tree.map(lambda leaf: leaf.size > 99, params)],
)
def test_every_form_of_mask(mask):
    found, expected = (first_update(ox.freeze(optax.sgd(1.0), each), PARAMS, PARAMS) for each in (mask, BASE))
    assert_identical(found, expected)


@pytest.mark.parametrize(
    "mask", [None, ox.by_path({"base/*": True}, None), {"base": True, "top": None}, lambda _: None]
)
def test_none_is_refused(mask):
    with pytest.raises(TypeError, match=r"`mask` must be True.*None"):
        ox.freeze(ox.adamw(0.1), mask).init(PARAMS)


def test_everything_frozen_and_gradients_that_are_left_out():
    tx = recipe(ox.lamb(0.1, max_grad_norm=1.0))
    assert_identical(train(ox.freeze(tx, True), PARAMS, GRADIENTS)[0], PARAMS)
    assert first_update(ox.freeze(tx, BASE), PARAMS, PARAMS | {"base": None})["base"] is None
    bare = ox.freeze(optax.sgd(1.0), BASE)
    for tx in (bare, ox.skip_nonfinite(bare)):
        assert tx.update(PARAMS | {"base": None}, tx.init(PARAMS))[0]["base"] is None


@pytest.mark.slow
def test_frozen_rows():
    tables, rows = [jnp.ones((3, 1))] * 2, [ox.SparseRows(jnp.array([1]), jnp.ones((1, 1)))] * 2
    updates = first_update(ox.freeze(ox.sparse_adan(1.0), [True, False]), tables, rows)
    assert_close(ox.apply_updates(tables, updates), [np.ones((3, 1)), np.array([[1], [0], [1]])])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_on_a_mesh(kind):
    tx, mesh = ox.freeze(recipe(CATALOGUE["lamb"].factory(0.1)), BASE), cpu_mesh(kind=kind)
    params, *gradients = place([PARAMS, *GRADIENTS], mesh, jax.P("x"))
    with jax.set_mesh(mesh):
        found, state = train(tx, params, gradients)
        average = ox.get_weight_average(state, found)
    assert_close((found, average), (train(tx, PARAMS, GRADIENTS)[0],) * 2)
    assert all(
        leaf.addressable_shards[0].data.size == leaf.size // 4 for leaf in jax.tree.leaves((found, average))
    )


def test_an_equinox_filter_as_the_mask():
    params = eqx.filter(eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(0)), eqx.is_array)
    mask = jax.tree.map(lambda leaf: leaf.ndim == 2, params)
    updates = first_update(ox.freeze(ox.adamw(0.1), mask), params, params)
    assert not updates.layers[0].weight.any() and updates.layers[0].bias.all()


@pytest.mark.slow
def test_lora_adapters_train_on_a_frozen_base():
    model = nnx.LoRALinear(64, 32, lora_rank=2, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    x, base = random_tree(1, (32, 64)), jax.device_get(model.kernel[...])
    target = model(x) + x[:, :1] * random_tree(2, (1, 32))
    tx = ox.freeze(recipe(ox.adamw(0.03)), ox.by_path({"*lora_*": False}, default=True))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        loss, grads = nnx.value_and_grad(lambda model: jnp.mean((model(x) - target) ** 2))(model)
        optimizer.update(model, grads, value=loss)
        return loss

    losses = [step(model, optimizer) for _ in range(120)]
    assert losses[-1] < losses[0] / 20
    assert_identical(model.kernel[...], base)
    assert max(leaf.size for leaf in jax.tree.leaves(optimizer.opt_state)) == 128
    assert ox.diagnostics(optimizer, tx)["step"] == 60
    nnx.update(model, ox.get_weight_average(optimizer.opt_state, nnx.state(model, nnx.Param)))
    assert jnp.mean((model(x) - target) ** 2) < losses[0] / 20


@pytest.mark.parametrize("base", [None, {"kernel": None}])
@pytest.mark.parametrize("tx", [optax.adamw(0.1), recipe(optax.lamb(0.1))])
def test_optax_needs_no_gradient_for_a_frozen_leaf(tx, base):
    frozen = ox.freeze(tx, BASE)
    found, expected = (first_update(frozen, PARAMS, grads) for grads in (PARAMS | {"base": base}, PARAMS))
    assert_identical(found, expected | {"base": base})
