"""Every optimizer on four devices, against one."""

import functools
import re
import socket

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P

import optax_extras as ox
from support import (
    assert_close,
    cpu_mesh,
    finish,
    first_update,
    mixed_precision,
    pairwise,
    place,
    random_tree,
    run_python,
    start_python,
    state_specs,
    stepper,
    train,
)
from support.catalogue import CATALOGUE, MATRIX_METHODS, OPTIMIZERS, accepted, takes
from support.devices import BATCH, KEY, MODEL, MODEL_SPECS, model_loss, over_x

pytestmark = [pytest.mark.slow, pytest.mark.by_version]

# "wide" is large enough for its norms to be summed in blocks.
SHAPES = {"wide": (256, 128), "layers": (4, 4, 8), "bias": (8,), "gain": ()}
PARAMS, *GRADIENTS = (random_tree(seed, SHAPES) for seed in range(3))
LAYOUTS = {
    "fsdp": {"wide": P(("x", "y")), "layers": P(("x", "y")), "bias": P("x"), "gain": P()},
    "tensor": {"wide": P("x", "y"), "layers": P(None, "y", "x"), "bias": P(), "gain": P()},
}


def optimizer(name, **options):
    if takes(name, "stacked"):
        options["stacked"] = ox.by_path({"layers": 1})
    return CATALOGUE[name].factory(
        0.1, weight_decay=0.1, max_grad_norm=1.0, **options, **accepted(name, max_dim=4)
    )


def plain(name):
    # SOAP's bases of longer axes would be arbitrary, since these gradients do not fill them.
    return CATALOGUE[name].factory(0.01, max_grad_norm=1.0, **accepted(name, max_dim=4))


@functools.cache
def on_one_device(name):
    return train(optimizer(name), PARAMS, GRADIENTS)


@pairwise(name=OPTIMIZERS, layout=LAYOUTS, mode=["Auto", "Explicit", "shard_map", "shard_map unchecked"])
def test_split_parameters(name, layout, mode):
    specs, mesh = LAYOUTS[layout], cpu_mesh((2, 2), ("x", "y"), "Explicit" if mode == "Explicit" else "Auto")
    params, *gradients = (place(tree, mesh, specs) for tree in (PARAMS, *GRADIENTS))
    tx = ox.skip_nonfinite(optimizer(name, shard_axes=specs if mode.startswith("shard_map") else None))
    init, step = tx.init, stepper(tx)
    if mode.startswith("shard_map"):
        mapped = functools.partial(jax.shard_map, mesh=mesh, check_vma=mode == "shard_map")
        states = state_specs(tx, PARAMS, specs)
        init = mapped(init, in_specs=(specs,), out_specs=states)
        step = mapped(step, in_specs=(specs, states, specs), out_specs=(specs, states))
    with jax.set_mesh(mesh):
        state = jax.jit(init)(params)
        compiled = jax.jit(step).lower(params, state, gradients[0]).compile()
        for grads in gradients:
            params, state = compiled(params, state, grads)
    expected, expected_state = on_one_device(name)
    assert_close((params, state.inner_state), (expected, expected_state), 1e-5, 1e-5)
    assert state.grad_norm == pytest.approx(float(ox.diagnostics(expected_state)["grad_norm"]), rel=1e-5)
    assert name in MATRIX_METHODS or not re.search("all-gather|all-to-all", compiled.as_text())
    moments = optax.tree.map_params(tx, lambda leaf: leaf, state, transform_non_params=lambda _: None)
    assert all(
        leaf.addressable_shards[0].data.size == leaf.size // 4
        for leaf in jax.tree.leaves(moments)
        if leaf.ndim > 1
    )


def training(tx, loss=model_loss, **options):
    def run(params, batch):
        def step(carry, key):
            params, state = carry
            _, grads, diag = ox.value_grad_and_hessian_diag(loss, **options)(params, batch, key=key)
            updates, state = tx.update(grads, state, params, hessian_diag=diag)
            return (optax.apply_updates(params, updates), state), None

        return jax.lax.scan(step, (params, tx.init(params)), jax.random.split(KEY, 3))[0][0]

    return run


@functools.cache
def trained_on_one_device(name):
    return jax.jit(training(plain(name)))(MODEL, BATCH)


@pairwise(name=OPTIMIZERS, layout=MODEL_SPECS, kind=["Auto", "Explicit"])
def test_training_under_jit(name, layout, kind):
    mesh, tx = cpu_mesh((2, 2), ("x", "y"), kind), plain(name)
    params, batch = place(MODEL, mesh, MODEL_SPECS[layout]), place(BATCH, mesh, P("x"))

    def explicit_loss(params, batch):
        return model_loss(params | {"bias": jax.reshard(params["bias"], P())}, batch, P("x"))

    with jax.set_mesh(mesh):
        result = jax.jit(training(tx, explicit_loss if kind == "Explicit" else model_loss))(params, batch)
    assert_close(result, trained_on_one_device(name), 1e-5, 1e-5)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("mode", ["pmap", "shard_map", "shard_map unchecked"])
def test_data_parallel_training(name, mode):
    run, mesh = training(plain(name), axis_name="x"), cpu_mesh()
    if mode == "pmap":
        mapped = jax.pmap(run, "x", in_axes=(None, 0), devices=jax.devices("cpu"))
        result = jax.tree.map(
            lambda leaf: np.asarray(leaf)[3], mapped(jax.device_get(MODEL), np.reshape(BATCH, (4, 4, 8)))
        )
    else:
        mapped = jax.shard_map(
            run, mesh=mesh, in_specs=(P(), P("x")), out_specs=P(), check_vma=mode == "shard_map"
        )
        result = jax.jit(mapped)(place(MODEL, mesh, P()), place(BATCH, mesh, P("x")))
    assert_close(result, trained_on_one_device(name), 1e-5, 1e-5)


@pytest.mark.parametrize(
    ("shard_axes", "check_vma"), [("x", True), (("x",), True), (P("x"), True), (P("x"), False)]
)
def test_lamb_norm_spans_the_shards(shard_axes, check_vma):
    tx = ox.lamb(1.0, shard_axes=shard_axes)
    update = over_x(
        lambda w: first_update(tx, w, jnp.ones_like(w)), jnp.array([3.0, 4, 0, 12]), check_vma, devices=2
    )
    assert_close(update, np.full(4, -6.5))


def test_axis_names_count_a_replicated_leaf_once():
    tx = ox.clip_by_global_norm(1.0, shard_axes="x")
    clipped = over_x(lambda g: first_update(tx, [g, 3.0], [g, 3.0])[0], jnp.full(4, 2.0))
    assert_close(clipped, np.full(4, 0.4))


@pytest.mark.parametrize(
    ("tx", "check_vma", "message"),
    [
        (ox.lamb(1.0), True, "Give `shard_axes`"),
        (ox.adamw(1.0, max_grad_norm=1.0), True, "Give `shard_axes`"),
        (ox.lamb(1.0, shard_axes="x"), False, "PartitionSpecs"),
        (ox.lamb(1.0, shard_axes="x", stacked=True), True, "PartitionSpecs"),
        (ox.adahessian(1.0, shard_axes="x"), True, "PartitionSpecs"),
        (ox.lamb(1.0, shard_axes=P("z")), True, "names the axis 'z'"),
        (ox.adahessian(1.0, shard_axes=P("x"), block_size=4), True, "`block_size`"),
    ],
)
def test_what_cannot_be_known_is_asked_for(tx, check_vma, message):
    with pytest.raises(ValueError, match=message):
        over_x(lambda w: first_update(tx, w, w, hessian_diag=w), jnp.ones((4, 2)), check_vma)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("spec", [P("x"), P(None, "x")])
def test_blocks_and_wrappers_on_a_mesh_without_a_retrace(kind, spec):
    tx, mesh = mixed_precision(ox.adahessian(0.1, block_size=2)), cpu_mesh(kind=kind)
    params, *gradients = (random_tree(seed, (8, 8)) for seed in range(3))
    expected = train(tx, params, gradients)[0]
    chex.clear_trace_counter()
    step = jax.jit(chex.assert_max_traces(stepper(tx), 1))
    params = place(params, mesh, spec)
    state = tx.init(params)
    with jax.set_mesh(mesh):
        compiled = step.lower(params, state, place(gradients[0], mesh, spec)).compile()
        for grads in gradients:
            params, state = step(params, state, place(grads, mesh, spec))
    assert_close(params, expected)
    assert "all-gather" not in compiled.as_text()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_step_lowers(name):
    run = training(mixed_precision(plain(name)))
    text = jax.export.export(jax.jit(run), platforms=["tpu", "cuda", "rocm"])(MODEL, BATCH).mlir_module()
    assert "f64" not in text and "callback" not in text


@pytest.mark.parametrize("name", ["lamb", "adahessian"])
def test_two_processes_match_one(name, tmp_path, monkeypatch):
    # In float32, a gradient near eps magnifies the rounding of a sum taken in another order.
    monkeypatch.setenv("JAX_ENABLE_X64", "1")
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    script = ("examples/fsdp_transformer.py", "--optimizer", name, "--steps", 3)
    cluster = ("--cpu-devices", 2, "--coordinator", f"127.0.0.1:{port}", "--processes", 2)
    processes = [
        start_python(*script, *cluster, "--process-id", i, "--save", tmp_path / "two.npz") for i in range(2)
    ]
    try:
        results = [finish(process) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [status for status, _, _ in results] == [0, 0], results
    assert "4 devices in 2 processes" in results[0][1]
    run_python(*script, "--save", tmp_path / "one.npz")
    with np.load(tmp_path / "two.npz") as two, np.load(tmp_path / "one.npz") as one:
        assert_close(dict(two), dict(one), 1e-6, 1e-6)


def test_a_split_leaf_that_a_rule_leaves_out_is_an_error():
    tx = ox.lamb(1.0, shard_axes=ox.by_path({"a": P("x")}))
    mapped = jax.shard_map(
        lambda w: first_update(tx, w, w), mesh=cpu_mesh(), in_specs=P("x"), out_specs=P("x")
    )
    with pytest.raises(ValueError, match="'b' differs between devices"):
        jax.jit(mapped)({"a": jnp.ones(4), "b": jnp.ones(4)})


@pytest.mark.parametrize(
    ("name", "options"),
    # An `init` of statistics needs the whole shape, and `update` refuses the state that it then gets.
    [
        *((name, {}) for name in OPTIMIZERS if name not in ("soap", "matrix_rule")),
        ("lamb", {"stacked": 1}),
        ("adamw", {"max_grad_norm": 1.0}),
    ],
)
@pytest.mark.parametrize("spec", [P("x"), P(None, "x")])
def test_shards_that_start_equal_are_still_shards(name, options, spec):
    tx = ox.skip_nonfinite(
        CATALOGUE[name].factory(1.0, shard_axes=spec, **accepted(name, eps=1.0), **options)
    )

    def step(grads):
        params = jnp.ones(grads.shape)
        updates, state = tx.update(grads, tx.init(params), params, hessian_diag=grads)
        return updates, state.grad_norm

    mapped = jax.shard_map(step, mesh=cpu_mesh(), in_specs=spec, out_specs=(spec, P()))
    assert_close(jax.jit(mapped)(MODEL["first"]), jax.jit(step)(MODEL["first"]))


def test_blocks_where_only_some_axes_are_manual():
    mesh, tx = cpu_mesh((2, 2), ("x", "y"), "Explicit"), ox.adahessian(1.0, block_size=2, shard_axes=P("x"))
    step = lambda w: first_update(tx, w, w, hessian_diag=w)  # noqa: E731
    with jax.set_mesh(mesh):
        mapped = jax.shard_map(step, axis_names={"x"}, in_specs=P("x"), out_specs=P("x"))
        result = jax.jit(mapped)(place(MODEL["first"], mesh, P("x", "y")))
    assert_close(result, jax.jit(step)(MODEL["first"]))
