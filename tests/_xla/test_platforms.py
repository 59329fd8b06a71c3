"""Compiler tricks follow the target, and JAX's less usual arrays and settings work."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import optax_extras as ox
from optax_extras._base.types import is_traced
from optax_extras._xla.fusion import cast_after_select
from optax_extras.flax import nnx_value_grad_and_hessian_diag
from support import (
    assert_close,
    assert_identical,
    cpu_mesh,
    mixed_precision,
    place,
    random_tree,
    run_python,
    seven_bytes,
    stepper,
    train,
    types,
)
from support.catalogue import CATALOGUE, MATRIX_METHODS, OPTIMIZERS, build
from support.formats import assert_same_run

pytestmark = [pytest.mark.optimized, pytest.mark.by_version]

LEAVES = [jnp.ones((48, 1024)), jnp.ones((48, 1024)), jnp.ones(8), jnp.ones(8)]


def exported(tx, platform):
    return jax.export.export(jax.jit(stepper(tx)), platforms=[platform])(LEAVES, tx.init(LEAVES), LEAVES)


@pytest.mark.parametrize(
    ("name", "trick"),
    [("lamb", "optimization_barrier"), ("lamb", "reshape.*48x128x8")],
)
def test_a_cpus_tricks_stay_out_of_other_targets(name, trick):
    found = {
        p: bool(re.search(trick, exported(build(name), p).mlir_module())) for p in ("cpu", "cuda", "tpu")
    }
    assert found == {"cpu": True, "cuda": False, "tpu": False}


@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if name not in MATRIX_METHODS])
@pytest.mark.parametrize("spec", [jax.P("x"), jax.P(None, "x")])
def test_a_step_exported_without_a_mesh_gathers_nothing_on_one(name, spec):
    tx, mesh = build(name), cpu_mesh()
    specs = jax.tree.map(lambda leaf: spec if leaf.ndim == 2 else jax.P(), (LEAVES, tx.init(LEAVES), LEAVES))
    inputs = place((LEAVES, tx.init(LEAVES), LEAVES), mesh, specs)
    text = jax.jit(exported(tx, "cpu").call).lower(*inputs).compile().as_text()
    assert not re.search("all-gather|all-to-all", text)


@pytest.mark.slow
def test_an_accelerators_branches_give_the_same_codes(monkeypatch):
    tx = ox.skip_nonfinite(seven_bytes(ox.lamb(0.1, weight_decay=0.1)))
    params, *gradients = (random_tree(seed, [(256, 128), (4, 263)], jnp.bfloat16) for seed in range(3))
    on_cpu = train(tx, params, gradients)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *args, cpu, default: default(*args))
    jax.clear_caches()
    try:
        assert_same_run(train(tx, params, gradients), on_cpu)
    finally:
        jax.clear_caches()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lamb", "ralars", "adan"])
def test_an_accelerators_branches_give_the_same_steps(name, monkeypatch):
    shapes = [(256, 128), (256, 128), (256, 128), (8,), (8,), (3,)]
    params, *gradients = (random_tree(seed, shapes) for seed in range(3))
    for grads in gradients:  # A layer without momentum gets no trust ratio.
        grads[1] *= 0
    on_cpu = train(build(name), params, gradients)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *args, cpu, default: default(*args))
    jax.clear_caches()
    try:
        assert_close(train(build(name), params, gradients), on_cpu)
    finally:
        jax.clear_caches()


@pytest.mark.slow
def test_skips_and_waits_in_bfloat16_compile_for_avx2(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_max_isa=AVX2")
    run_python(
        "-c",
        "import jax, jax.numpy as jnp, optax, optax_extras as ox\n"
        "w, guarded = jnp.ones((8, 5), jnp.bfloat16), ox.skip_nonfinite(ox.adamw(0.1))\n"
        "for tx in guarded, ox.with_bfloat16_state(guarded), ox.accumulate(guarded, 2), ox.adahessian(0.1):\n"
        "    update = lambda w, state: tx.update(w, state, w, hessian_diag=None)[0]\n"
        "    both = lambda w, state: (update(w, state), optax.apply_updates(w, update(w, state)))\n"
        "    assert jax.jit(update)(w, tx.init(w)).dtype == w.dtype\n"
        "    assert jax.jit(both)(w, tx.init(w))[1].dtype == w.dtype\n"
        "w, tx = jnp.ones((205, 5), jnp.bfloat16), ox.with_8bit_state(ox.adamw(0.1))\n"
        "for tx in tx, ox.with_stochastic_rounding(tx), ox.with_master_weights(tx, bits=24):\n"
        "    tx = ox.skip_nonfinite(tx)\n"
        "    jax.jit(lambda w, state: optax.apply_updates(w, tx.update(w, state, w)[0]))(w, tx.init(w))",
    )


@pytest.mark.slow
def test_a_wrappers_way_to_bfloat16_rounds_as_a_cast_does():
    ties = 1 + np.arange(8) * 2.0**-8
    values = np.float32([*ties, *random_tree(0, (999,)), 3.4e38, -np.inf, -0.0, 1e-37])
    assert_identical(cast_after_select(jnp.asarray(values), jnp.bfloat16), values.astype(jnp.bfloat16))
    assert np.isnan(cast_after_select(jnp.array(np.nan), jnp.bfloat16))


def test_tracers_are_told_from_arrays():
    assert not any(map(is_traced, [1.0, np.ones(1), jnp.ones(1), jax.random.key(0)]))
    for transform in (jax.jit, jax.grad, lambda f: lambda x: jax.vmap(f)(x[None])):
        seen = []
        transform(lambda x, seen=seen: seen.append(is_traced(x)) or x)(jnp.ones(()))
        assert seen == [True]


@pytest.mark.slow
@pytest.mark.parametrize(
    "tx",
    [
        ox.lamb(0.1),
        mixed_precision(ox.adan(0.1)),
        ox.skip_nonfinite(optax.adam(0.1)),
        seven_bytes(ox.adamw(0.1)),
        ox.muon(0.1),
        ox.freeze(ox.adamw(0.1), ox.by_path({"bias": True})),
    ],
)
@pytest.mark.parametrize("kind", ["ref", "hijax"])
def test_nnx_variables_that_hold_refs_or_are_leaves(tx, kind):
    grads = jax.tree.map(jnp.ones_like, nnx.state(nnx.Linear(2, 2, rngs=nnx.Rngs(0))))

    def trained():
        model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        for _ in range(2):
            optimizer.update(model, grads)
        return model.kernel[...], ox.diagnostics(optimizer), len(repr(ox.describe(tx, nnx.state(model))))

    expected = trained()
    with nnx.var_defaults(**{kind: True}):
        assert_close(trained(), expected)


@pytest.mark.slow
def test_curvature_of_an_nnx_model_that_holds_refs():
    def derivatives():
        model, function = (
            nnx.Linear(2, 2, rngs=nnx.Rngs(0)),
            nnx_value_grad_and_hessian_diag(lambda m: jnp.sum(m(jnp.ones(2)) ** 2)),
        )
        return jax.tree.leaves(function(model, key=jax.random.key(0)))

    expected = derivatives()
    with nnx.var_defaults(ref=True):
        assert_close(derivatives(), expected)


@pytest.mark.parametrize("tx", [ox.adan(0.25), ox.skip_nonfinite(ox.with_master_weights(ox.adamw(0.25)))])
def test_nnx_optimizer_sharding(tx):
    with jax.set_mesh(cpu_mesh(kind="Explicit")):
        model = nnx.Dict(w=nnx.Param(jnp.ones((8, 4), jnp.bfloat16), optimizer_sharding=("x", None)))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        nnx.jit(lambda optimizer, model: optimizer.update(model, nnx.state(model)))(optimizer, model)
        trees = [leaf for leaf in jax.tree.leaves(optimizer.opt_state) if leaf.ndim]
        assert {leaf.sharding.shard_shape(leaf.shape) for leaf in trees} == {(2, 4)}
        assert model.w[...].sharding.is_fully_replicated and (model.w[...] == 0.75).all()


@pytest.mark.parametrize("name", CATALOGUE)
def test_init_from_parameters_in_the_hosts_memory(name):
    tx, params = build(name), place(jnp.ones((4, 2), jnp.bfloat16), cpu_mesh(), jax.P("x"))
    offloaded = jax.device_put(params, params.sharding.with_memory_kind("pinned_host"))
    assert types(jax.jit(tx.init)(offloaded)) == types(jax.jit(tx.init)(params))


@pytest.mark.parametrize(
    "tx",
    [
        *map(build, OPTIMIZERS),
        ox.with_master_weights(ox.adamw(0.1)),
        ox.skip_nonfinite(optax.adam(0.1)),
        mixed_precision(ox.adan(0.1)),
        ox.accumulate(optax.chain(ox.adan(0.1)), 2),
    ],
)
@pytest.mark.parametrize("dtype", [pytest.param(jnp.float32, marks=pytest.mark.slow), jnp.bfloat16])
def test_a_split_state_beside_replicated_parameters(tx, dtype):
    params, *gradients = (random_tree(seed, (8, 4), dtype) for seed in range(3))
    # So that the stand-in for the curvature is exact, however XLA rounds its bfloat16 sum.
    gradients = [jnp.round(16 * grads) / 16 for grads in gradients]
    mesh, expected = cpu_mesh(kind="Explicit"), train(tx, params, gradients)[0]
    with jax.set_mesh(mesh):
        first = place(params, mesh, jax.P()), tx.init(place(params, mesh, jax.P("x")))
        last = train(tx, first[0], place(gradients, mesh, jax.P()), first[1])
    assert types(last) == types(first)
    assert_close(last[0], expected)
