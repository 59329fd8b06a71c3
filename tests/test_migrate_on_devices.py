import jax
import jax.numpy as jnp
import optax
import pytest
from jax import P

import optax_extras as ox
from support import assert_identical, cpu_mesh, place, random_tree, seven_bytes, train

pytestmark = pytest.mark.by_version

SHAPES = {"rows": (16, 64), "columns": (16, 64), "bias": (8,)}
SPECS = {"rows": P("x"), "columns": P(None, "x"), "bias": P()}
PARAMS, *GRADIENTS = (random_tree(seed, SHAPES, jnp.bfloat16) for seed in range(4))
OPTIMIZERS = {
    "optax": optax.MultiSteps(optax.adam(optax.constant_schedule(0.01), mu_dtype=jnp.float32), 1),
    "32 bits": ox.accumulate(ox.with_master_weights(ox.adamw(0.01)), 2),
    "7 bytes": ox.skip_nonfinite(ox.accumulate(seven_bytes(ox.adamw(0.01)), 2)),
}
MOVES = [("optax", "7 bytes"), ("32 bits", "7 bytes"), ("7 bytes", "32 bits"), ("7 bytes", "7 bytes")]


def shard_shapes(tree):
    return [leaf.sharding.shard_shape(leaf.shape) for leaf in jax.tree.leaves(tree)]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize(("old", "new"), MOVES)
def test_the_state_lands_where_init_puts_it(old, new, kind):
    params, state = train(OPTIMIZERS[old], PARAMS, GRADIENTS)
    tx, four, two = OPTIMIZERS[new], cpu_mesh(kind=kind), cpu_mesh((2,), kind=kind)
    expected, split = ox.migrate(state, tx, params), place(params, four, SPECS)
    with jax.set_mesh(four):
        on_four = ox.migrate(jax.device_get(state), OPTIMIZERS[old], split)
    for mesh in (four, two):
        here = place(params, mesh, SPECS)
        with jax.set_mesh(mesh):
            migrated = ox.migrate(on_four, tx, here)
            assert_identical(migrated, expected)
            assert shard_shapes(migrated) == shard_shapes(tx.init(here))
            train(tx, here, [place(GRADIENTS[0], mesh, SPECS)], migrated)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("tx", [ox.adamw(0.1), ox.with_8bit_state(ox.adamw(0.1))], ids=["float32", "8 bits"])
def test_moments_that_are_split_further_than_the_parameters_are_not_gathered(tx, kind):
    mesh, whole = cpu_mesh(kind=kind), {"rows": jnp.ones((16, 64))}
    moments, params = place(whole, mesh, P("x")), place(whole, mesh, P())
    with jax.set_mesh(mesh):
        state = ox.migrate({"count": 7, "mu": moments, "nu": moments}, tx, params)
        assert {shape[0] for shape in shard_shapes(state) if shape} == {4}
        train(tx, params, [params], state)
