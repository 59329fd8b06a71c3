"""8-bit moments and rounded weights on several devices, and in Linen, NNX and Equinox."""

import functools
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax import P

import optax_extras as ox
from optax_extras.flax import TrainState
from support import (
    assert_identical,
    bytes_each,
    cpu_mesh,
    distance,
    pairwise,
    place,
    random_tree,
    seven_bytes,
    six_bytes,
    state_specs,
    stepper,
    train,
)
from support.formats import assert_same_run

pytestmark = [pytest.mark.slow, pytest.mark.by_version]

SHAPES = {"wide": (8, 256), "layers": (4, 8, 32), "odd": (4, 263), "bias": (8,)}
PARAMS, *GRADIENTS = (random_tree(seed, SHAPES, jnp.bfloat16) for seed in range(4))
WHOLE_BLOCKS = {
    "rows": {"wide": P(("x", "y")), "layers": P(("y", "x")), "odd": P("x"), "bias": P("y")},
    "columns": {"wide": P(None, ("x", "y")), "layers": P("x", "y"), "odd": P(), "bias": P()},
}
CUT_BLOCKS = {"wide": (16, 128), "layers": (4, 8, 32), "odd": (4, 2 * 263)}
CUTS = {"wide": P(None, ("x", "y")), "layers": P("x", None, "y"), "odd": P("x", "y")}
RECIPES = pytest.mark.parametrize("recipe", [seven_bytes, six_bytes])


def on_mesh(tx, mode, specs, params=PARAMS, gradients=GRADIENTS):
    mesh = cpu_mesh((2, 2), ("x", "y"), "Explicit" if mode == "Explicit" else "Auto")
    init, step = tx.init, stepper(tx)
    if mode.startswith("shard_map"):
        mapped = functools.partial(jax.shard_map, mesh=mesh, check_vma=mode == "shard_map")
        states = state_specs(tx, params, specs)
        init = jax.jit(mapped(init, in_specs=(specs,), out_specs=states))
        step = mapped(step, in_specs=(specs, states, specs), out_specs=(specs, states))
    params, *gradients = (place(tree, mesh, specs) for tree in (params, *gradients))
    with jax.set_mesh(mesh):
        first = state = init(params)
        compiled = jax.jit(step).lower(params, state, gradients[0]).compile()
        for grads in gradients:
            params, state = compiled(params, state, grads)
    return (params, state), first, compiled.as_text()


@pairwise(
    recipe=[seven_bytes, six_bytes],
    layout=WHOLE_BLOCKS,
    mode=["Auto", "Explicit", "shard_map", "shard_map unchecked"],
)
def test_whole_blocks_give_one_devices_codes_with_no_collective(recipe, layout, mode):
    specs = WHOLE_BLOCKS[layout]
    tx = recipe(ox.adan(0.01, weight_decay=0.1, shard_axes=specs if "map" in mode else None))
    found, first, text = on_mesh(tx, mode, specs)
    assert_same_run(jax.device_get(found), train(tx, PARAMS, GRADIENTS))
    assert not re.search("all-(gather|reduce|to-all)|collective-permute", text)
    for leaf in optax.tree.get(first, "nu"):
        assert leaf["wide"].addressable_shards[0].data.size == leaf["wide"].size // 4


@pytest.mark.parametrize("mode", ["Auto", "shard_map"])
def test_optaxs_moments_are_born_split_too(mode):
    tx = seven_bytes(optax.adam(0.01), shard_axes=WHOLE_BLOCKS["columns"])
    found, first, _ = on_mesh(tx, mode, WHOLE_BLOCKS["columns"])
    assert_same_run(jax.device_get(found), train(tx, PARAMS, GRADIENTS))
    assert optax.tree.get(first, "mu").codes["wide"].addressable_shards[0].data.shape == (8, 64)


@pytest.mark.parametrize("mode", ["Auto", "Explicit"])
def test_jit_takes_a_split_that_cuts_blocks(mode):
    params, *gradients = (random_tree(seed, CUT_BLOCKS, jnp.bfloat16) for seed in range(3))
    tx = ox.skip_nonfinite(seven_bytes(ox.lamb(0.01, stacked=ox.by_path({"layers": 1}))))
    assert_same_run(
        jax.device_get(on_mesh(tx, mode, CUTS, params, gradients)[0]), train(tx, params, gradients)
    )


def inside_shard_map(function, spec, shape, check_vma=True):
    mapped = jax.shard_map(
        function, mesh=cpu_mesh((2, 2), ("x", "y")), in_specs=spec, out_specs=P(), check_vma=check_vma
    )
    jax.eval_shape(mapped, jnp.ones(shape, jnp.bfloat16))


@pytest.mark.parametrize("leaf", CUTS)
def test_shard_map_refuses_a_split_that_cuts_blocks(leaf):
    tx = ox.with_8bit_state(ox.adamw(0.1, shard_axes=CUTS[leaf]))
    with pytest.raises(ValueError, match=r"'w' into parts of \d+, which cuts its blocks"):
        inside_shard_map(lambda w: tx.init({"w": w}), CUTS[leaf], CUT_BLOCKS[leaf])


@pytest.mark.parametrize("wrap", [ox.with_8bit_state, ox.with_stochastic_rounding])
@pytest.mark.parametrize("shard_axes", [None, "x"])
def test_shard_map_needs_the_specs(wrap, shard_axes):
    tx = wrap(ox.adamw(0.1), shard_axes=shard_axes)
    with pytest.raises(ValueError, match="PartitionSpecs"):
        inside_shard_map(lambda w: tx.update(w, tx.init(w), w), P("x"), (64, 64))


@RECIPES
def test_replicas_under_pmap_round_alike(recipe):
    tx = ox.with_dynamic_loss_scale(ox.accumulate(recipe(ox.adamw(0.01)), 3), 1.0)
    copies = jax.tree.map(lambda leaf: np.stack([leaf] * 2), PARAMS)
    found = jax.pmap(lambda params: train(tx, params, GRADIENTS), devices=jax.devices("cpu")[:2])(copies)
    first, second = (jax.tree.map(lambda leaf, i=i: np.asarray(leaf)[i], found) for i in range(2))
    assert_identical(first, second)
    assert_same_run(first, train(tx, PARAMS, GRADIENTS))


@RECIPES
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_a_step_lowers_for_an_accelerator(recipe, platform):
    tx = ox.skip_nonfinite(recipe(ox.lamb(0.01)))
    exported = jax.export.export(jax.jit(stepper(tx)), platforms=[platform])(PARAMS, tx.init(PARAMS), PARAMS)
    assert not re.search("xf64|callback", exported.mlir_module())


def regression(predictions):
    return jnp.mean((predictions.astype(jnp.float32) - 1) ** 2)


INPUTS = random_tree(0, (8, 16), jnp.bfloat16)
# On four devices, a width of 128 cuts its two blocks and one of 256 does not.
WIDTHS = pytest.mark.parametrize(("width", "scales"), [(128, (16, 2)), (256, (16, 1))])


@WIDTHS
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("key", ["out_sharding", "optimizer_sharding"])
def test_nnx_with_its_sharding_metadata(width, scales, kind, key):
    with jax.set_mesh(cpu_mesh(kind=kind)):
        metadata = {key: (None, "model"), "sharding_rules": (("model", "x"),)}
        model = nnx.Linear(
            16, width, use_bias=False, param_dtype=jnp.bfloat16, kernel_metadata=metadata, rngs=nnx.Rngs(0)
        )
        optimizer = nnx.Optimizer(model, ox.skip_nonfinite(seven_bytes(ox.adamw(0.01))), wrt=nnx.Param)

        @nnx.jit
        def step(model, optimizer):
            loss, grads = nnx.value_and_grad(lambda model: regression(model(INPUTS)))(model)
            optimizer.update(model, grads)
            return loss

        losses = [step(model, optimizer) for _ in range(20)]
        exported = ox.get_master_weights(optimizer.opt_state, nnx.state(model, nnx.Param))["kernel"][...]
    assert losses[-1] < 0.6 * losses[0] and model.kernel.dtype == jnp.bfloat16
    assert exported.dtype == jnp.float32 and 0 < distance(exported, model.kernel[...]) < 2**-8
    moment = optimizer.opt_state.inner_state.inner_state.inner_state[2].nu
    shards = [tree["kernel"][...].addressable_shards[0].data.shape for tree in moment]
    assert shards == [(16, width // 4), scales]


@WIDTHS
def test_linen_with_partitioned_boxes(width, scales):
    kernel_init = linen.with_partitioning(linen.initializers.lecun_normal(), (None, "x"))
    model, mesh = linen.Dense(width, param_dtype=jnp.bfloat16, kernel_init=kernel_init), cpu_mesh()
    tx = seven_bytes(ox.adamw(0.01))

    def create():
        return TrainState.create(apply_fn=model.apply, params=model.init(jax.random.key(0), INPUTS), tx=tx)

    def loss(params):
        return regression(model.apply(params, INPUTS))

    shardings = linen.get_sharding(jax.eval_shape(create), mesh)
    first = state = jax.jit(create, out_shardings=shardings)()
    step = jax.jit(
        lambda state: state.apply_gradients(grads=jax.grad(loss)(state.params)), out_shardings=shardings
    )
    for _ in range(20):
        state = jax.block_until_ready(step(state))
    assert loss(state.params) < 0.6 * loss(first.params)
    assert (
        optax.tree.get(state.opt_state, "nu")
        .scales["params"]["kernel"]
        .value.addressable_shards[0]
        .data.shape
        == scales
    )


@RECIPES
def test_equinox(recipe):
    model = eqx.nn.MLP(16, 64, 64, 1, dtype=jnp.bfloat16, key=jax.random.key(0))
    (params, rest), tx = eqx.partition(model, eqx.is_array), recipe(ox.adamw(0.01, mask=ox.weights_only))
    loss = jax.jit(jax.value_and_grad(lambda params: regression(jax.vmap(eqx.combine(params, rest))(INPUTS))))
    state, first, step = tx.init(params), loss(params)[0], jax.jit(stepper(tx))
    for _ in range(20):
        params, state = step(params, state, loss(params)[1])
    assert loss(params)[0] < 0.1 * first and bytes_each(state, params) < 3.4
    assert ox.get_master_weights(state, eqx.combine(params, rest)).layers[0].weight.dtype == jnp.float32
