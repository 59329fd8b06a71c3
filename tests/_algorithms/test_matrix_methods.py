"""Muon and SOAP: which leaves they take for matrices, and what they must survive."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

import optax_extras as ox
from optax_extras._engine import spreading
from optax_extras._tree import paths
from optax_extras._xla.jaxprs import equations
from support import (
    assert_close,
    assert_identical,
    bytes_each,
    first_update,
    formulas,
    random_tree,
    seven_bytes,
    stepper,
    train,
)

METHODS = {
    "muon": lambda **options: ox.muon(0.1, **options),
    "normuon": lambda **options: ox.muon(0.1, neuron_b2=0.9, **options),
    "soap": lambda **options: ox.soap(0.1, refresh_every=2, **options),
}
EACH = pytest.mark.parametrize("make", METHODS.values(), ids=METHODS)


def random_like(tree):
    leaves, structure = jax.tree.flatten(tree)
    return structure.unflatten(random_tree(0, [leaf.shape for leaf in leaves]))


def assert_matrices(params, expected, **options):
    """The leaves in `expected` are orthogonalised with these input axes, and all others take Adam's step."""
    grads = random_like(params)
    updates = jax.jit(lambda g: first_update(ox.scale_by_muon(scale="spectral", **options), g, g))(grads)
    assert set(expected) <= {entry.name for entry in paths.leaves(params)}
    for entry, update in zip(paths.leaves(grads), jax.tree.leaves(updates), strict=True):
        if (axes := expected.get(entry.name)) is None:
            assert_close(update, np.sign(entry.value), 1e-3)
            continue
        g, update = (np.moveaxis(np.asarray(x, float), axes, range(len(axes))) for x in (entry.value, update))
        g = g.reshape(np.prod(g.shape[: len(axes)]), -1)
        wanted = formulas.orthogonalized(g, 5) * max(1, g.shape[1] / g.shape[0]) ** 0.5
        assert_close(update.reshape(g.shape), wanted, atol=1e-4)


ATTENTION = {f"attention/{name}/kernel": (0,) for name in ("query", "key", "value")}
FLAX = ATTENTION | {"attention/out/kernel": (0, 1), "conv/kernel": (0, 1), "dense/kernel": (0,)}


def test_a_linen_model():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            x = nn.MultiHeadAttention(2, name="attention")(nn.LayerNorm()(nn.Embed(7, 6)(tokens)))
            x = nn.Dense(4, name="dense", kernel_init=nn.with_partitioning(nn.zeros_init(), (None, None)))(x)
            return nn.Dense(7, name="lm_head")(nn.Conv(5, (3,), name="conv")(x))

    assert_matrices(jax.eval_shape(Model().init, jax.random.key(0), jnp.zeros((1, 3), int))["params"], FLAX)


class NnxModel(nnx.Module):
    def __init__(self, rngs):
        self.table, self.norm = nnx.Embed(7, 6, rngs=rngs), nnx.LayerNorm(6, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 6, decode=False, rngs=rngs)
        self.dense, self.conv = nnx.Linear(6, 4, rngs=rngs), nnx.Conv(4, 5, (3,), rngs=rngs)
        self.head = nnx.Linear(5, 7, rngs=rngs)

    def __call__(self, tokens):
        return self.head(self.conv(self.dense(self.attention(self.norm(self.table(tokens))))))


def test_an_nnx_model():
    assert_matrices(nnx.state(nnx.eval_shape(lambda: NnxModel(nnx.Rngs(0))), nnx.Param), FLAX)


@pytest.mark.slow
@EACH
def test_nnx_optimizer_trains(make):
    model, tokens = NnxModel(nnx.Rngs(0)), jnp.arange(6).reshape(2, 3)
    optimizer = nnx.Optimizer(model, ox.skip_nonfinite(seven_bytes(make())), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        value, grads = nnx.value_and_grad(
            lambda model: optax.softmax_cross_entropy_with_integer_labels(model(tokens), tokens).mean()
        )(model)
        optimizer.update(model, grads)
        return value

    values = [step(model, optimizer) for _ in range(30)]
    assert min(values) < values[0] / 4


@pytest.mark.parametrize("order", ["flax", "torch"])
def test_an_equinox_model_has_its_outputs_first(order):
    key = jax.random.key(0)
    layers = {
        "table": eqx.nn.Embedding(7, 6, key=key),
        "embed": eqx.nn.Linear(6, 4, key=key),
        "conv": eqx.nn.Conv2d(4, 5, 2, key=key),
        "norm": eqx.nn.LayerNorm((2, 3)),
        "classifier": eqx.nn.Linear(5, 7, key=key),
    }
    params = eqx.filter(layers, eqx.is_array)
    assert_matrices(params, {"embed/weight": (1,), "conv/weight": (1, 2, 3)}, input_axes=order)


def test_the_names_of_a_flat_checkpoint():
    names = ["wte.weight", "model.embed_tokens.weight", "pos_embed", "lm_head.weight", "unembed"]
    matrices = ["h.0.mlp.weight", "head_proj.weight", "classifier.dense.weight", "patch_embed.proj.weight"]
    params = dict.fromkeys([*names, *matrices], np.ones((3, 4)))
    assert_matrices(params, dict.fromkeys(matrices, (1,)), input_axes="torch", layout="names")


def test_input_axes_by_path():
    params = {
        "a": np.ones((2, 3, 4)),
        "b": np.ones((3, 4)),
        "embedding": np.ones((3, 4)),
        "vector": np.ones(3),
    }
    rule = ox.by_path({"a": (-1, 0), "b": None}, default=(0,))
    assert_matrices(params, {"a": (0, 2), "embedding": (0,)}, input_axes=rule)


@pytest.mark.parametrize("axes", [(2,), (0, 1), (0, -2)])
def test_input_axes_that_do_not_fit(axes):
    with pytest.raises(ValueError, match=r"`input_axes`.*'w'"):
        ox.muon(0.1, input_axes=axes).init({"w": jnp.ones((2, 3))})


def test_muon_keeps_one_moment_for_a_matrix():
    params = {"kernel": jnp.ones((64, 64)), "embedding": jnp.ones((64, 64))}
    assert bytes_each(ox.muon(0.1).init(params), params) == pytest.approx(6, abs=0.01)


@pytest.mark.slow
@EACH
@pytest.mark.parametrize("layers", [(3,), (2, 2)])
def test_stacked_leaves_behave_as_their_layers_apart(make, layers):
    shapes = {"kernel": (*layers, 3, 4), "bias": (*layers, 2), "unnamed": (*layers, 5)}
    params, *gradients = (random_tree(seed, shapes) for seed in range(6))
    options = {"weight_decay": 0.3, "mask": ox.weights_only}

    def alone(params, gradients):
        return train(make(**options), params, gradients)[0]

    for _ in layers:
        alone = jax.vmap(alone)
    together = train(make(stacked=len(layers), **options), params, gradients)[0]
    assert_close(together, alone(params, gradients), atol=1e-4)


def primitives(tx, params):
    return list(equations(jax.make_jaxpr(stepper(tx))(params, tx.init(params), params)))


def products(tx, params):
    return [equation for equation in primitives(tx, params) if equation.primitive.name == "dot_general"]


@EACH
def test_leaves_of_one_shape_share_their_products(make):
    assert 0 < len(products(make(), [jnp.ones((3, 4))] * 6)) == len(products(make(), jnp.ones((3, 4))))


def test_a_matrix_and_its_transpose_share_their_products():
    tx, pair = ox.scale_by_muon(scale="spectral"), random_tree(0, [(3, 8), (8, 3)])
    assert len(products(tx, pair)) == len(products(tx, pair[0]))
    assert_close(first_update(tx, pair, pair), [first_update(tx, leaf, leaf) for leaf in pair], atol=1e-4)


@pytest.mark.parametrize("stacked", [0, 1])
def test_a_batch_is_bounded_by_its_gram_matrices(stacked):
    tx, shape = ox.soap(0.1, stacked=stacked), jax.ShapeDtypeStruct((32,) * stacked + (4096, 8), "float32")
    params = shape if stacked else [shape] * 32
    program = jax.make_jaxpr(stepper(tx))(params, jax.eval_shape(tx.init, params), params)
    sizes = [e.outvars[0].aval.size for e in equations(program) if e.primitive.name in ("dot_general", "qr")]
    assert max(sizes) == 2 * 4096**2


@pytest.mark.slow
@EACH
def test_large_batches_take_turns(make, monkeypatch):
    shapes = {"stack": (5, 3, 3), "apart": [(3, 3)] * 5}
    params, *gradients = (random_tree(seed, shapes) for seed in range(5))
    tx = make(stacked={"stack": 1, "apart": 0})
    expected = train(tx, params, gradients)[0]
    monkeypatch.setattr(spreading, "AT_ONCE", 18)
    jax.clear_caches()
    in_full = [equation for equation in products(tx, params) if equation.invars[0].aval.dtype == jnp.float32]
    assert max(equation.outvars[0].aval.size for equation in in_full) <= 18
    assert_close(train(tx, params, gradients)[0], expected, atol=1e-4)
    jax.clear_caches()


def outside_branches(jaxpr):
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        is_choice = equation.primitive.name == "cond" and not equation.params.get("branches_platforms")
        for inner in () if is_choice else jax.extend.core.jaxprs_in_params(equation.params):
            yield from outside_branches(inner)


@EACH
@pytest.mark.parametrize("between", [lambda tx: tx, seven_bytes, ox.skip_nonfinite, optax.chain])
def test_a_call_that_only_adds_multiplies_nothing(make, between):
    tx, params = ox.accumulate(between(make()), 2), jnp.ones((3, 4))
    assert products(tx, params)
    assert "dot_general" not in outside_branches(jax.make_jaxpr(stepper(tx))(params, tx.init(params), params))


def test_soap_decomposes_only_when_due():
    tx, params = ox.soap(0.1, refresh_every=3), random_tree(0, (4, 4))
    assert {"eigh", "qr"} <= {equation.primitive.name for equation in primitives(tx, params)}
    assert not {"eigh", "qr"} & set(
        outside_branches(jax.make_jaxpr(stepper(tx))(params, tx.init(params), params))
    )
    state, changed, step = tx.init(params), [], jax.jit(stepper(tx))
    for call in range(8):
        before, (_, state) = state[1].bases, step(params, state, random_tree(call, (4, 4)))
        changed += [call] * bool((before["<root>"]["0"] != state[1].bases["<root>"]["0"]).any())
    assert changed == [0, 3, 6]


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [ox.with_bfloat16_state, seven_bytes])
def test_soaps_bases_are_never_rounded(wrap):
    params, *gradients = (random_tree(seed, (32, 32), jnp.bfloat16) for seed in range(4))
    gradients = optax.tree.cast(gradients, jnp.float32)
    found, expected = (
        optax.tree.get(train(tx, params, gradients)[1], "ScaleBySoapState")
        for tx in (wrap(ox.soap(0.1)), ox.soap(0.1))
    )
    assert bytes_each((found.rotated_mu, found.rotated_nu), params) <= 4
    assert_identical(found.bases, expected.bases)
    assert_close(found.grams, expected.grams)


@EACH
@pytest.mark.parametrize("size", [0.0, 1e-25, 1.0, 1e16])
def test_zero_and_singular_gradients(make, size):
    params, rank_one = jnp.ones((4, 6)), size * jnp.outer(jnp.arange(4.0), jnp.arange(6.0))
    gradients = [0 * rank_one, *[rank_one] * 5]
    moved, state = train(make(), params, gradients)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((moved, state)))
    assert np.abs(moved - 1).max() < 2 and (size or (moved == 1).all())
    for basis in jax.tree.leaves(optax.tree.get(state, "bases")):
        assert_close(basis.T @ basis, np.eye(len(basis)), atol=1e-5)


@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_soaps_steps_do_not_depend_on_the_gradients_size(size):
    params, *gradients = (random_tree(seed, (4, 4)) for seed in range(7))
    found, expected = (
        train(METHODS["soap"](eps=0.0), params, [g * n for g in gradients])[0] for n in (size, 1)
    )
    assert_close(found, expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(3, 3), (2, 5)])
def test_the_derivative_through_soaps_bases(shape):
    with jax.enable_x64():
        params, change, *gradients = (random_tree(seed, shape, jnp.float64) for seed in range(7))

        def outcome(size):
            return jnp.sum(
                params * train(METHODS["soap"](), params, [g + size * change for g in gradients])[0]
            )

        slope = float(jax.grad(outcome)(0.0))
        assert np.isfinite(slope)
        if shape == (3, 3):  # The other's bases are partly arbitrary.
            assert slope == pytest.approx(float(outcome(1e-6) - outcome(-1e-6)) / 2e-6, rel=1e-5)


def test_a_state_with_other_bases_is_refused():
    params = {"w": jnp.ones((2, 5))}
    with pytest.raises(ValueError, match=r"bases of shape .* for 'w'"):
        ox.soap(0.1).update(params, ox.soap(0.1, max_dim=2).init(params), params)


def test_soap_trains_a_leaf_that_misses_its_first_calls():
    tx, params = ox.soap(0.1, refresh_every=4), {"a": jnp.ones((4, 4)), "late": jnp.ones((4, 4))}
    state, update = tx.init(params), jax.jit(tx.update)
    for call in range(8):
        grads = random_tree(call, (4, 4))
        updates, state = update({"a": grads, "late": grads if call > 1 else None}, state, params)
        assert call <= 1 or 0.02 < np.abs(updates["late"]).max() < 0.3


def test_soap_steps_alike_without_jit():
    tx, (params, *gradients) = METHODS["soap"](), (random_tree(seed, (3, 3)) for seed in range(4))
    with jax.disable_jit():
        found = train(tx, params, gradients)[0]
    assert_close(found, train(tx, params, gradients)[0], atol=1e-4)
