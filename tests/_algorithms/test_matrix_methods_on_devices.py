"""Muon, SOAP and a user's rule that needs whole layers, on four devices against one."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import optax_extras as ox
from optax_extras._xla.jaxprs import equations
from support import (
    assert_close,
    cpu_mesh,
    pairwise,
    place,
    random_tree,
    seven_bytes,
    state_specs,
    stepper,
    train,
    types,
)

pytestmark = [pytest.mark.slow, pytest.mark.by_version]


class Whitened(ox.Rule):
    moments = ("mu",)

    def step(self, t, g, mu):
        return (mu + g - g.mean()) * g.shape[0] / jnp.linalg.norm(g), mu / 2 + g


STACKED = {"stacked": ox.by_path({"layers": 1})}
METHODS = {
    "muon": functools.partial(ox.muon, 0.1, neuron_b2=0.9),
    "soap": functools.partial(ox.soap, 0.1, eps=0.01, refresh_every=2),
    "own": functools.partial(ox.register("whitened", Whitened), 0.1),
}
SLICED = {
    "muon": functools.partial(ox.muon, 0.1),
    "soap": functools.partial(ox.soap, 0.1, eps=0.01, refresh_every=2),
    "table": functools.partial(ox.soap, 0.1, eps=0.01, refresh_every=2, max_dim=8),
}
# No Gram matrix is singular, and three leaves leave one device without any.
SHAPES = {"layers": (4, 8, 8), "same": [(8, 8)] * 3, "cube": (4, 4, 8), "bias": (8,)}
PARAMS, *GRADIENTS = (random_tree(seed, SHAPES) for seed in range(5))
BOTH = ("x", "y")
LAYOUTS = {
    "copies": {"layers": P(), "same": [P()] * 3, "cube": P(), "bias": P()},
    "first": {"layers": P(BOTH), "same": [P(BOTH)] * 3, "cube": P(("y", "x")), "bias": P("x")},
    "mixed": {
        "layers": P("y", None, "x"),
        "same": [P("x", "y"), P("y"), P("y")],
        "cube": P(None, "y"),
        "bias": P(),
    },
}


@functools.cache
def on_one_device(name):
    return train(METHODS[name](**STACKED), PARAMS, GRADIENTS)[0]


def shard_shapes(tree):
    return jax.tree.map(lambda leaf: leaf.sharding.shard_shape(leaf.shape), tree)


@pairwise(name=["muon", "soap"], layout=LAYOUTS, kind=["Auto", "Explicit"])
def test_under_jit_everything_stays_where_it_was(name, layout, kind):
    mesh, tx = cpu_mesh((2, 2), BOTH, kind), ox.accumulate(METHODS[name](**STACKED), 1)
    params, *gradients = (place(tree, mesh, LAYOUTS[layout]) for tree in (PARAMS, *GRADIENTS))
    with jax.set_mesh(mesh):
        first = last = params, jax.jit(tx.init)(params)
        assert shard_shapes(tx.init(params)) == shard_shapes(first[1])
        step = jax.jit(stepper(tx)).lower(*first, params).compile()
        for grads in gradients:
            last = step(*last, grads)
    assert shard_shapes(last) == shard_shapes(first) and types(last) == types(first)
    assert_close(last[0], on_one_device(name), atol=2e-4)
    if layout == "copies":
        for leaf in jax.tree.leaves(last):
            assert all((shard.data == np.asarray(leaf)).all() for shard in leaf.addressable_shards)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("spec", [P("x"), P(None, "x")])
def test_soaps_bases_are_born_split(kind, spec):
    params = place(jnp.ones((8, 32)), cpu_mesh(kind=kind), spec)
    for state in (ox.soap(0.1).init(params), jax.jit(ox.soap(0.1).init)(params)):
        squares = jax.tree.leaves((state[1].grams, state[1].bases))
        assert [leaf.addressable_shards[0].data.size for leaf in squares] == [16, 256] * 2


@pairwise(name=METHODS, layout=LAYOUTS, check_vma=[True, False])
def test_inside_shard_map(name, layout, check_vma):
    mesh, specs = cpu_mesh((2, 2), BOTH), LAYOUTS[layout]
    tx = ox.accumulate(METHODS[name](**STACKED, shard_axes=specs), 1)
    states, mapped = (
        state_specs(tx, PARAMS, specs),
        functools.partial(jax.shard_map, mesh=mesh, check_vma=check_vma),
    )
    params, *gradients = (place(tree, mesh, specs) for tree in (PARAMS, *GRADIENTS))
    state = jax.jit(mapped(tx.init, in_specs=(specs,), out_specs=states))(params)
    step = jax.jit(mapped(stepper(tx), in_specs=(specs, states, specs), out_specs=(specs, states)))
    for grads in gradients:
        params, state = step(params, state, grads)
    assert_close(params, on_one_device(name), atol=2e-4)


@pytest.mark.parametrize("name", METHODS)
def test_a_split_matrix_without_its_spec_is_refused(name):
    def mapped(tx):
        return jax.shard_map(
            lambda w: train(tx, w, [w])[0], mesh=cpu_mesh(), in_specs=P("x"), out_specs=P("x")
        )

    for shard_axes in (None, "x"):
        with pytest.raises(ValueError, match="PartitionSpecs"):
            jax.eval_shape(mapped(METHODS[name](shard_axes=shard_axes)), jnp.ones((8, 8)))


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("check_vma", [True, False])
def test_an_ensemble_keeps_its_members_apart(name, check_vma):
    def member(params, *gradients):
        return train(METHODS[name](shard_axes=()), params, gradients)[0]

    trees = [random_tree(seed, [(16, 4)] * 4) for seed in range(5)]
    mapped = jax.shard_map(member, mesh=cpu_mesh(), in_specs=P("x"), out_specs=P("x"), check_vma=check_vma)
    found = jax.jit(mapped)(*place(trees, cpu_mesh(), P("x")))
    expected = jax.vmap(member)(*jax.tree.map(lambda leaf: leaf.reshape(4, 4, 4), trees))
    assert_close(found, [leaf.reshape(16, 4) for leaf in expected], atol=2e-4)


@pairwise(
    name=["muon", "soap"], kind=["Auto", "Explicit"], spec=[P(), P("x"), P(None, "x"), P(None, None, "x")]
)
def test_no_two_devices_repeat_a_layers_work(name, kind, spec):
    tx, params = METHODS[name](stacked=1), jnp.ones((8, 128, 128))

    def compiled(params):
        return jax.jit(stepper(tx)).lower(params, tx.init(params), params).compile()

    four, one = compiled(place(params, cpu_mesh(kind=kind), spec)), compiled(params)
    assert four.cost_analysis()["flops"] < 0.28 * one.cost_analysis()["flops"]
    if name == "soap":  # NorMuon keeps its small averages whole.
        assert spec == P() or "all-gather" not in four.as_text()
        assert spec != P("x") or not re.search("all-to-all|all-reduce|collective", four.as_text())


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_the_small_formats_on_a_mesh(name, kind):
    tx, mesh = ox.skip_nonfinite(seven_bytes(METHODS[name]())), cpu_mesh(kind=kind)
    params, *gradients = (random_tree(seed, [(64, 64)] * 2, jnp.bfloat16) for seed in range(3))
    expected = ox.get_master_weights(*train(tx, params, gradients)[::-1])
    with jax.set_mesh(mesh):
        params, state = train(tx, place(params, mesh, P("x")), place(gradients, mesh, P("x")))
        assert_close(ox.get_master_weights(state, params), expected, atol=5e-3)
    assert shard_shapes(params) == [(16, 64)] * 2


@pytest.mark.parametrize("name", ["muon", "soap"])
def test_where_only_some_axes_are_manual(name):
    mesh, tx = cpu_mesh((2, 2), BOTH, "Explicit"), METHODS[name](shard_axes=P("x"))
    trees = [tree["same"] for tree in (PARAMS, *GRADIENTS)]

    def run(params, *gradients):
        return train(tx, params, gradients)[0]

    with jax.set_mesh(mesh):
        mapped = jax.shard_map(run, axis_names={"x"}, in_specs=P("x"), out_specs=P("x"))
        found = jax.jit(mapped)(*place(trees, mesh, P("x", "y")))
    assert_close(found, run(*trees), atol=2e-4)


@pytest.mark.parametrize("name", ["muon", "soap"])
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_grad_and_vmap_on_a_mesh(name, kind):
    def outcome(size, params, *gradients):
        gradients = [jax.tree.map(lambda g, w: g + size * w, grads, params) for grads in gradients]
        return jnp.sum(train(METHODS[name](), params, gradients)[0][0] * params[0])

    slopes = jax.jit(jax.vmap(jax.grad(outcome), (0, None, None, None)))
    trees, sizes, mesh = (
        [tree["same"] for tree in (PARAMS, *GRADIENTS[:2])],
        np.array([0.0, 0.5]),
        cpu_mesh(kind=kind),
    )
    with jax.set_mesh(mesh):
        found = slopes(sizes, *place(trees, mesh, P("x")))
    assert_close(found, slopes(sizes, *trees), 1e-2)


@pairwise(name=["muon", "soap"], kind=["Auto", "Explicit"], spec=[P(BOTH), P("x", "y")])
def test_an_ensemble_whose_vmap_owns_mesh_axes(name, kind, spec):
    if name == "soap" and jax.__version_info__ < (0, 11):
        pytest.skip("JAX 0.10 cannot map a branch over a split axis.")

    def member(params, *gradients):
        return train(METHODS[name](), params, gradients)[0]

    mesh, trees = cpu_mesh((2, 2), BOTH, kind), [tree["layers"] for tree in (PARAMS, *GRADIENTS)]
    mapped = jax.vmap(member, spmd_axis_name=spec[0] if kind == "Auto" else None)
    with jax.set_mesh(mesh):
        found = jax.jit(mapped)(*place(trees, mesh, spec))
    assert_close(found, on_one_device(name)["layers"], atol=2e-4)


def test_a_traced_hyperparameter_of_a_users_rule_does_not_leak():
    class Scaled(ox.Rule):
        size: float

        def step(self, t, g):
            return self.size * g / jnp.linalg.norm(g)

    def run(size, grads):
        tx = ox.register("scaled", Scaled)(1.0, size, shard_axes=P("x"))
        return tx.update(grads, tx.init(grads))[0]

    mapped = jax.shard_map(run, mesh=cpu_mesh(), in_specs=(P(), P("x")), out_specs=P("x"))
    with jax.checking_leaks():
        assert_close(jax.jit(mapped)(6.0, jnp.ones(4)), np.full(4, -3))


@pytest.mark.parametrize("make", [SLICED["muon"], METHODS["soap"]], ids=["muon", "soap"])
def test_shard_axes_tell_an_auto_mesh_how_a_leaf_is_split(make):
    mesh, spec = cpu_mesh((2, 2), BOTH), P(None, "y", "x")
    told, guessing, misled = (make(stacked=1, shard_axes=given) for given in (spec, None, P("x", "z", "y")))
    params, *gradients = place([random_tree(seed, (4, 8, 8)) for seed in range(4)], mesh, spec)

    def gathers(tx):
        return "all-gather" in jax.jit(stepper(tx)).lower(params, tx.init(params), params).compile().as_text()

    assert gathers(guessing) and not gathers(told)
    expected = train(told, *jax.device_get((params, gradients)))[0]
    for tx in (told, misled):
        assert_close(train(tx, params, gradients)[0], expected, atol=2e-4)


def test_muon_exchanges_layers_in_the_dtype_of_its_iteration():
    tx = ox.muon(0.1, ns_dtype=jnp.float16, stacked=1, shard_axes=P(None, "x"))
    params = place(jnp.ones((4, 8, 8)), cpu_mesh(), P(None, "x"))
    program = jax.make_jaxpr(stepper(tx))(params, tx.init(params), params)
    sent = [e.outvars[0].aval.dtype for e in equations(program) if e.primitive.name == "all_to_all"]
    assert sent == [jnp.float16] * 2


@pairwise(name=SLICED, kind=["Auto", "Explicit"], spec=[P(BOTH), P(None, BOTH), P("x", "y"), P("y", "x")])
def test_a_few_oblong_layers_stay_split(name, kind, spec):
    mesh, tx = cpu_mesh((2, 2), BOTH, kind), SLICED[name](shard_axes=spec)
    params, *gradients = (random_tree(seed, [(16, 8), (16, 8)]) for seed in range(9))
    # A basis of the longer axis is arbitrary until several gradients have filled its Gram matrix.
    params, state = train(tx, params, gradients[:5])
    expected = train(tx, params, gradients[5:], state)
    params, state, gradients = jax.tree.map(
        lambda x: place(x, mesh, spec if x.ndim else P()), (params, state, gradients[5:])
    )
    with jax.set_mesh(mesh):
        program = jax.make_jaxpr(stepper(tx))(params, state, params)
        found = train(tx, params, gradients, state)
    assert {"psum", "psum_invariant", "reduce_scatter"} & {e.primitive.name for e in equations(program)}
    assert_close(found[0], expected[0], atol=2e-4)
    assert_close(*(jax.tree.map(jnp.abs, outcome[1]) for outcome in (found, expected)), atol=2e-3)
    assert shard_shapes(found) == shard_shapes((params, state))
