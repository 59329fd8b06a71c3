"""What other people's trainers do to a state: they map over its boxes, and place it by their names."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen, nnx, serialization
from jax import P

import optax_extras as ox
from examples import rules
from optax_extras._sharding.boxes import unboxed_leaves
from optax_extras._tree.paths import is_box
from support import (
    DATA,
    assert_close,
    assert_identical,
    cpu_mesh,
    pairwise,
    random_tree,
    run_python,
    seven_bytes,
    stepper,
    train,
)
from support.catalogue import CATALOGUE, build, matrix_rule
from support.trainers import SAVED, linen_params, nnx_model, nnx_run

SHAPES = {"bias": (8,), "embedding": (8, 4), "kernel": (4, 256), "proj": {"kernel": (8, 4, 6)}}
NAMES = {"bias": ("y",), "embedding": (None, "x"), "kernel": ("x", "y"), "proj": {"kernel": ("x", "y", None)}}
STACKED = {"stacked": ox.by_path({"proj/*": 1}), "layout": "names"}
FROZEN = ox.by_path({"embedding": True})
SOAP = functools.partial(ox.soap, 0.1, eps=0.5, refresh_every=1, max_dim=4, layout="names")
READ_BY_NAMES = {"muon", "muon-neurons", "muon-parts", "scale_by_muon", "matrix_rule"}
OPTIMIZERS = {name: build(name) for name in CATALOGUE if name not in READ_BY_NAMES} | {
    "muon": ox.muon(0.1, **STACKED),
    "normuon": ox.muon(0.1, neuron_b2=0.9, **STACKED),
    "soap, stacked": SOAP(**STACKED),
    "soap, on every axis": SOAP(max_dim=8),
    "lamb, stacked": ox.lamb(0.1, **STACKED),
    "ralars, stacked": ox.ralars(0.1, **STACKED),
    "matrix_rule": matrix_rule(0.1, **STACKED),
    "adafactor": rules.adafactor(0.1, **STACKED),
    "frozen": ox.freeze(seven_bytes(ox.muon(0.1, **STACKED)), FROZEN),
    "frozen optax": ox.freeze(optax.adamw(0.1), FROZEN),
    "parts": ox.accumulate(ox.partition({True: SOAP(), False: ox.adamw(0.1)}, ox.weights_only), 2),
    "in optax.chain": optax.chain(optax.clip(1.0), ox.with_weight_average(ox.muon(0.1, **STACKED), 0.9)),
}
OPTIMIZERS["soap"], OPTIMIZERS["scale_by_soap"] = SOAP(), ox.scale_by_soap(eps=0.5, max_dim=4, layout="names")


def boxed(library, mesh, tree):
    def box(array, names):
        array = jax.device_put(array, jax.NamedSharding(mesh, P(*names)))
        if library == "linen":
            return linen.Partitioned(array, names)
        return nnx.Param(array, out_sharding=names, eager_sharding=False)  # Or NNX would mend `init`'s work.

    return jax.tree.map(box, tree, NAMES)


def assert_placed_by_its_names(state, library, mesh):
    assert not any(is_box(n) and not jax.tree.leaves(n) for n in jax.tree.leaves(state, is_box))
    specs = (linen if library == "linen" else nnx).get_partition_spec(state)

    def check(path, array, spec):
        named = jax.NamedSharding(mesh, spec)
        assert array.ndim == 0 or array.sharding.is_equivalent_to(named, array.ndim), (path, array.sharding)

    # `linen.unbox` would move each array to where its box says.
    jax.tree.map_with_path(check, unboxed_leaves(state) if library == "linen" else state, specs)


@pytest.mark.by_version
@pairwise(name=OPTIMIZERS, library=["nnx", "linen"], kind=["Auto", "Explicit"], compiled=[False, True])
def test_a_state_lies_where_its_boxes_say_and_stays_there(name, library, kind, compiled):
    tx, mesh = OPTIMIZERS[name], cpu_mesh((2, 2), ("x", "y"), kind)
    compiled &= name != "frozen optax"  # Under `jit`, optax's own moments lose their sharding.
    params, *gradients = (random_tree(seed, SHAPES) for seed in range(3))
    with jax.set_mesh(mesh):
        run = boxed(library, mesh, params)
        run = run, (jax.jit(tx.init) if compiled else tx.init)(run)
        assert_placed_by_its_names(run[1], library, mesh)
        structure, step = jax.tree.structure(run), jax.jit(stepper(tx))
        for grads in gradients:
            run = step(*run, boxed(library, mesh, grads))
        assert jax.tree.structure(run) == structure
        assert_placed_by_its_names(run[1], library, mesh)
    if name != "soap, on every axis":  # Some of those bases are arbitrary.
        assert_close(jax.tree.leaves(run[0]), jax.tree.leaves(train(tx, params, gradients)[0]), atol=1e-3)


@pytest.mark.by_version
@pytest.mark.parametrize("name", ["muon", "frozen", "frozen optax", "parts", "soap", "in optax.chain"])
def test_a_trainer_can_map_over_an_nnx_optimizer(name):
    def create():
        params = jax.tree.map(lambda w, n: nnx.Param(w, out_sharding=n), random_tree(0, SHAPES), NAMES)
        model = nnx.Dict(params | {"proj": nnx.Dict(params["proj"])})
        return model, nnx.Optimizer(model, OPTIMIZERS[name], wrt=nnx.Param)

    with jax.set_mesh(mesh := cpu_mesh((2, 2), ("x", "y"))):
        (model, optimizer), (_, abstract) = create(), nnx.eval_shape(create)
        state = nnx.state(optimizer, nnx.optimizer.OptState)
        assert jax.tree.structure(nnx.state(abstract)) == jax.tree.structure(state)
        assert_placed_by_its_names(state, "nnx", mesh)
        dtypes = jax.tree.map(lambda variable: variable.get_value().dtype, state, is_leaf=is_box)
        nnx.jit(lambda model, optimizer: optimizer.update(model, nnx.state(model)))(model, optimizer)
        after = jax.tree.leaves(nnx.state(optimizer))
    assert [array.dtype for array in after] == jax.tree.leaves(dtypes)


@pytest.mark.parametrize("library", ["nnx", "linen"])
def test_logical_names_split_soaps_matrices_with_no_mesh_at_hand(library):
    names, logical = ("embed", "layers", "heads", "kv"), (("embed", "x"), ("layers", None))
    logical += (("heads", None), ("kv", None))
    kernel = jax.ShapeDtypeStruct((64, 3, 2, 16), jnp.float32)
    if library == "nnx":
        box = nnx.Param(kernel, out_sharding=names, sharding_rules=logical, eager_sharding=False, scanned=1)
    else:
        box = linen.LogicallyPartitioned(kernel, names)
    state = jax.eval_shape(ox.scale_by_soap(stacked=(1,)).init, {"kernel": box})
    for squares in (state.grams["kernel"], state.bases["kernel"]):
        if library == "nnx":
            specs = jax.tree.leaves(nnx.get_partition_spec(squares))
            assert not squares["0"].has_metadata("scanned")
        else:
            specs = jax.tree.leaves(linen.logical_to_mesh(linen.get_partition_spec(squares), logical))
        # Four devices could not split the square of the two heads.
        assert specs == [P(None, "x", None), P(None, None, None), P(None, None, "x")]


def test_logical_names_are_the_same_inside_and_outside_the_mesh():
    names = {"out_sharding": (None, "mlp"), "sharding_rules": (("mlp", "y"),), "eager_sharding": False}
    tx, params = ox.with_8bit_state(SOAP(max_dim=16)), [nnx.Param(jnp.ones((10, 128)), **names)]
    outside = jax.eval_shape(lambda: tx.init(params))
    with jax.set_mesh(cpu_mesh((2, 2), ("x", "y"))):
        assert jax.tree.structure(jax.eval_shape(lambda: tx.init(params))) == jax.tree.structure(outside)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_mesh_of_some_of_the_devices(kind):
    with jax.set_mesh(cpu_mesh((3,), kind=kind)):
        kernel = jax.device_put(jnp.ones((8, 192)), P(None, "x"))
        model = nnx.Dict(kernel=nnx.Param(kernel, out_sharding=(None, "x"), ref=True))
        optimizer = nnx.Optimizer(model, ox.with_8bit_state(SOAP(max_dim=192)), wrt=nnx.Param)
        squares = optimizer.opt_state.inner_state[1].grams["kernel"].values()
        assert [square[...].sharding.shard_shape(square.shape) for square in squares] == [(8, 8), (64, 192)]


def by_rank(params):
    """Its values are inside the boxes."""
    return jax.tree.map(lambda w: w.ndim > 1, params)


MUON, ADAM = ox.muon(0.1, **STACKED), optax.adam(0.1)
# These are outside the boxes, and one stands for a whole layer.
LABELS = {"bias": True, "embedding": False, "kernel": True, "proj": False}
HIDING = {
    "labels": ox.partition({True: ox.muon(0.1, layout="names"), False: ADAM}, LABELS),
    "a function": ox.partition({True: MUON, False: ADAM}, by_rank),
    "optax's labels": optax.partition({True: ox.muon(0.1, layout="names"), False: ADAM}, LABELS),
    "optax's function": optax.partition({True: MUON, False: ADAM}, by_rank),
    "a mask in freeze": ox.freeze(optax.adamw(0.1, mask=by_rank), FROZEN),
    "a cycle in freeze": ox.freeze(ox.accumulate(ox.with_master_weights(ADAM), 2), FROZEN),
}
WRAPPERS = {
    "bare": lambda tx: tx,
    "guard": ox.skip_nonfinite,
    "cycle": lambda tx: ox.accumulate(seven_bytes(tx), 2),
}


@pairwise(hiding=HIDING, wrapper=WRAPPERS, library=["nnx", "linen"])
def test_gradients_in_boxes_step_as_bare_ones_however_leaves_are_hidden(hiding, wrapper, library):
    tx, mesh = WRAPPERS[wrapper](HIDING[hiding]), cpu_mesh((1, 1), ("x", "y"))
    params, *gradients = (random_tree(seed, SHAPES) for seed in range(3))
    in_boxes = [boxed(library, mesh, tree) for tree in (params, *gradients)]
    found = train(tx, in_boxes[0], in_boxes[1:])
    assert jax.tree.structure(found[1]) == jax.tree.structure(tx.init(in_boxes[0]))
    assert_close(jax.tree.leaves(found[0]), jax.tree.leaves(train(tx, params, gradients)[0]))


@pytest.mark.parametrize("name", ["a function", "a cycle in freeze"])
def test_a_state_with_its_holes_in_boxes_goes_on_as_it_is(name, monkeypatch):
    """Earlier releases made those, and pickles keep them."""
    tx, params = HIDING[name], boxed("linen", cpu_mesh((1, 1), ("x", "y")), random_tree(0, SHAPES))
    with monkeypatch.context() as patch:
        patch.setattr("optax_extras._tree.holes.bare", lambda state: state)
        earlier = tx.init(params)
    found = train(tx, params, [params] * 2, earlier)
    assert jax.tree.structure(found[1]) == jax.tree.structure(earlier) != jax.tree.structure(tx.init(params))
    assert_identical(found[0], train(tx, params, [params] * 2)[0])


@pytest.mark.parametrize("name", SAVED)
def test_an_nnx_checkpoint_of_an_earlier_release_resumes(name):
    model, tx = nnx_model(), SAVED[name]
    with ocp.StandardCheckpointer() as checkpointer:
        saved = checkpointer.restore(DATA / "boxed_states_v1" / "nnx")[name]
    nnx.update(model, jax.tree.map(jnp.asarray, saved["params"]))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    nnx.update(
        optimizer.opt_state, nnx.state(ox.migrate(saved["optimizer"], tx, nnx.state(model, nnx.Param)))
    )
    assert_identical(jax.tree.leaves(optimizer.opt_state), saved["arrays"])
    assert_close(nnx_run(model, optimizer), saved["later"])


@pytest.mark.parametrize("name", SAVED)
def test_a_linen_checkpoint_of_an_earlier_release_resumes(name):
    saved = serialization.msgpack_restore((DATA / "boxed_states_v1" / "linen.msgpack").read_bytes())[name]
    params = serialization.from_state_dict(linen_params(), saved["params"])
    state = ox.migrate(saved["opt_state"], SAVED[name], params)
    assert_identical(jax.tree.leaves(state), saved["arrays"])
    later = train(SAVED[name], params, [linen_params(3), linen_params(4)], state)[0]
    assert_close(jax.tree.leaves(later), saved["later"])


class RowMuon(ox.Rule):
    moments = ("mu",)
    takes_matrices = True

    def init_statistics(self, shape):
        return {"rows": jnp.zeros((shape[0], 1))}

    def step(self, t, g, mu, rows):
        x = ox.orthogonalize(mu + g)
        rows += jnp.mean(x**2, axis=1, keepdims=True)
        return x / jnp.sqrt(rows), mu + g, rows


@pytest.mark.by_version
@pytest.mark.parametrize("rule", [ox.register("row_muon_on_a_mesh", RowMuon), rules.adafactor])
def test_a_compiled_step_can_be_called_twice_on_a_rules_statistics(rule):
    tx, w = rule(0.1), jax.device_put(random_tree(0, (8, 16)), jax.NamedSharding(cpu_mesh(), P(None, "x")))
    run = w, tx.init(w)
    step = jax.jit(stepper(tx)).lower(*run, w).compile()
    assert_close(step(*step(*run, w), w)[0], train(tx, np.asarray(w), [np.asarray(w)] * 2)[0], atol=1e-4)


def test_a_rules_moments_stay_split_beside_replicated_weights():
    tx, w, mesh = rules.shampoo(0.1), random_tree(0, (8, 8)), cpu_mesh()
    whole, split = (jax.device_put(w, jax.NamedSharding(mesh, spec)) for spec in (P(), P("x")))
    state = jax.jit(stepper(tx))(whole, tx.init(split), whole)[1]
    assert state[1][0].moments["mu"].sharding.is_equivalent_to(split.sharding, 2)


@pytest.mark.slow
@pytest.mark.by_version
def test_a_sharded_complex_leaf_does_not_abort_the_compiler():
    run_python(
        "-c",
        "import jax, optax_extras as ox\n"
        "jax.config.update('jax_num_cpu_devices', 4)\n"
        "mesh = jax.make_mesh((4,), ('x',), (jax.sharding.AxisType.Auto,))\n"
        "w = jax.device_put(jax.numpy.eye(4, dtype=complex), jax.NamedSharding(mesh, jax.P('x')))\n"
        "tx = ox.soap(0.1)\n"
        "jax.block_until_ready(jax.jit(tx.update)(w, jax.jit(tx.init)(w), w))",
    )
