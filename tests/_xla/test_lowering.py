"""Steps for four accelerators, as far as a CPU can check them: by lowering, and by XLA's own routines."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import optax_extras as ox
from benchmarks.report import checks, records
from optax_extras._algorithms.soap import bases
from support import assert_close, cpu_mesh, random_tree, state_specs, stepper, train
from support.catalogue import CATALOGUE, accepted, build, takes

pytestmark = pytest.mark.by_version

PLATFORMS = ["tpu", "cuda", "rocm"]
# A TPU decomposes a matrix of more than 256 rows in another way.
SHAPES = {"kernel": (512, 512), "table": (4096, 260), "bias": (512,)}
WIDE = {"max_dim": 10_000, "layout": "names"}


def wide(name, **options):
    entry = CATALOGUE[name]
    return entry.factory(**entry.arguments | accepted(name, **WIDE, **options))


def abstract(tree, mesh, specs):
    def placed(leaf, spec):
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=jax.NamedSharding(mesh, spec))

    return jax.tree.map(placed, tree, jax.tree.broadcast(specs, tree))


def lowered(step, *arguments, platforms=PLATFORMS):
    with jax.default_matmul_precision("bfloat16"):  # As a user has it.
        return jax.export.export(jax.jit(step), platforms=platforms)(*arguments)


def inputs(tx, mesh, dtype="float32"):
    params = {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape in SHAPES.items()}
    specs = dict.fromkeys(params, P("x"))
    specs = specs, state_specs(tx, params, specs), specs
    return abstract((params, jax.eval_shape(tx.init, params), params), mesh, specs), specs


@pytest.mark.parametrize(
    ("name", "kind"), [*((name, "Auto") for name in CATALOGUE), ("muon", "Explicit"), ("soap", "Explicit")]
)
def test_every_transformation_lowers_for_four_accelerators(name, kind):
    tx = wide(name) if takes(name, "layout") else build(name)
    exported = lowered(stepper(tx), *inputs(tx, cpu_mesh(kind=kind), CATALOGUE[name].dtype)[0])
    assert exported.nr_devices == 4 and not re.search(r"[x<]f64>|callback", exported.mlir_module())


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("name", ["soap", "muon"])
def test_a_matrix_step_lowers_inside_a_users_shard_map(name, check_vma):
    tx, mesh = wide(name, shard_axes=P("x")), cpu_mesh()
    arguments, specs = inputs(tx, mesh)
    step = jax.shard_map(stepper(tx), mesh=mesh, in_specs=specs, out_specs=specs[:2], check_vma=check_vma)
    for platform in PLATFORMS:  # Given several, JAX 0.10 lowers each platform's branch for them all.
        assert lowered(step, *arguments, platforms=[platform]).nr_devices == 4


def as_on_a_tpu(function):
    """Lowers for a TPU, whose decompositions XLA expands into plain operations, and runs that here."""
    compiled, anywhere = [], [jax.export.DisabledSafetyCheck.platform()]

    def run(*arguments):
        if not compiled:
            export = jax.export.export(jax.jit(function), platforms=["tpu"], disabled_checks=anywhere)
            compiled.append(jax.jit(export(*arguments).call))
        return compiled[0](*arguments)

    return run


@pytest.mark.slow
def test_xlas_own_qr_keeps_a_sparse_tables_bases_orthonormal():
    assert checks.departure_from_orthonormal(as_on_a_tpu) < 1e-5


@pytest.mark.slow
def test_a_tpus_eigenvectors_inside_a_checked_shard_map():
    q = np.linalg.qr(random_tree(0, (260, 260)))[0]
    gram = (q * np.linspace(2, 1, 260, dtype=np.float32)) @ q.T
    mapped = jax.shard_map(bases.eigenvectors, mesh=cpu_mesh((1,)), in_specs=P("x"), out_specs=P("x"))
    assert_close(abs(np.sum(as_on_a_tpu(mapped)(gram) * q, 0)), np.ones(260), atol=1e-3)


def test_eigenvectors_that_an_accelerator_leaves_askew_are_made_orthonormal(monkeypatch):
    askew = jnp.array([[0.0, 0.6, 1.0], [0.0, 0.8, 0.0], [1.0, 0.0, 0.0]])
    monkeypatch.setattr(jnp.linalg, "eigh", lambda matrix: (None, askew[jnp.array([2, 0, 1])] + 0 * matrix))
    q = as_on_a_tpu(lambda gram: bases.eigenvectors(gram))(jnp.eye(3))
    assert_close(abs(q), np.eye(3)[[2, 0, 1]])


@pytest.mark.parametrize("solver", ["descending_eigenvectors", "q_factor"])
def test_a_run_goes_on_after_a_solver_fails(solver, monkeypatch):
    tx, (params, *gradients) = ox.soap(0.1, refresh_every=2), (random_tree(i, (5, 3)) for i in range(5))
    monkeypatch.setattr(bases, solver, lambda matrix: matrix * np.nan)
    jax.clear_caches()
    try:
        moved, state = train(tx, params, gradients)
    finally:
        jax.clear_caches()
    assert 0.05 < abs(moved - params).max() < 2
    for q in jax.tree.leaves(state[1].bases):
        assert_close(q.T @ q, np.eye(len(q)))


@pytest.mark.parametrize(("rows", "at_once"), [(256, "16x256x256"), (768, "768x768")])
@pytest.mark.parametrize("platform", ["cuda", "rocm"])
def test_a_gpu_takes_large_qr_decompositions_one_at_a_time(platform, rows, at_once):
    tx, w = ox.scale_by_soap(stacked=1), jax.ShapeDtypeStruct((16, rows, rows), jnp.float32)
    text = lowered(tx.update, w, jax.eval_shape(tx.init, w), platforms=[platform]).mlir_module()
    assert set(re.findall(r"solver_geqrf_ffi.* : \(tensor<([\dx]+)xf32>", text)) == {at_once}


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in records.NAMES if "muon" in name])
def test_the_reports_limits_hold_in_a_tpus_bfloat16(name):
    assert records.replay(name, jnp.float32, ns_dtype="bfloat16")[0] < checks.default_limit(name, "tpu")
