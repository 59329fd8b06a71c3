import socket

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import P

import optax_extras as ox
from support import assert_identical, cpu_mesh, finish, place, random_tree, seven_bytes, start_python, train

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


ON_EACH_HOST = """
import sys, jax, numpy as np
from jax.experimental import multihost_utils
jax.config.update("jax_cpu_collectives_implementation", "gloo")
address, host = sys.argv[1], int(sys.argv[2])
options = {"cluster_detection_method": "deactivate", "coordinator_bind_address": address}
jax.distributed.initialize(address, 2, host, **options)
import optax_extras as ox
multihost_utils.process_allgather = None  # JAX gathers every host's copy of an array with this.
by_rows = jax.NamedSharding(jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,)), jax.P("x"))
values = np.repeat([1.0, 3.0], 1024).reshape(2, 1024)
params = {"w": jax.make_array_from_callback(values.shape, by_rows, lambda part: np.float32(values[part]))}
source = {"count": 7, "mu": {"w": values}, "nu": {"w": np.float32(values**2)}}
adam = ox.migrate(source, ox.adamw(0.1), params)[2]
print(*(leaf.addressable_data(0).mean() for leaf in jax.tree.leaves(adam)))
tx = ox.skip_spikes(ox.with_8bit_state(ox.adamw(0.1)))
saved = jax.device_get(ox.migrate(source, tx, {"w": np.float32(values)}))
adam = ox.migrate(saved, ox.adamw(0.1), params)[2]
print(*(round(float(leaf.addressable_data(0).mean()), 3) for leaf in jax.tree.leaves(adam)))
ox.migrate(saved, tx, params)
jax.distributed.shutdown()
"""


@pytest.mark.slow
def test_each_host_places_its_own_shards_of_numpy_arrays():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    with start_python("-c", ON_EACH_HOST, address, 1) as second:
        try:
            first = finish(start_python("-c", ON_EACH_HOST, address, 0))
            assert first[0] == 0, first[2]
            results = first, finish(second)
        finally:
            second.kill()
    assert [output.splitlines()[-2:] for _, output, _ in results] == [
        ["7.0 1.0 1.0"] * 2,
        ["7.0 3.0 9.0"] * 2,
    ]
