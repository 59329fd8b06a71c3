import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen, nnx
from flax.core import freeze

import optax_extras as ox
from support import random_tree

pytestmark = pytest.mark.cheap

PARAMS = {"body": {"kernel": jnp.ones((2, 2)), "bias": jnp.ones(2)}, "head": {"kernel": jnp.ones((2, 2))}}
KEY = jax.random.key(0)


def decayed(params, mask, wrap=lambda tx: tx):
    """The paths of the leaves that `mask` selects."""
    params = jax.tree.map(jnp.ones_like, params)
    tx = wrap(ox.add_decayed_weights(1.0, mask))
    updates, _ = tx.update(jax.tree.map(jnp.zeros_like, params), tx.init(params), params)
    paths = (path for path, leaf in jax.tree.leaves_with_path(updates) if leaf.any())
    return {jax.tree_util.keystr(path, simple=True, separator="/").removesuffix("/value") for path in paths}


@pytest.mark.parametrize(
    "mask",
    [
        ox.weights_only,
        ox.by_path({"*/bias": False}),
        ox.by_path({"body/b*": False, "*": True}, default=False),
        {"body": {"kernel": True, "bias": False}, "head": True},
        freeze({"body": {"kernel": jnp.array(True), "bias": 0}, "head": {"kernel": True}}),
        lambda params: jax.tree.map(lambda leaf: leaf.ndim > 1, params),
    ],
)
def test_every_form_selects_the_same_leaves_alone_and_under_masked(mask):
    assert decayed(PARAMS, mask) == {"body/kernel", "head/kernel"}
    assert decayed(PARAMS, mask, lambda tx: optax.masked(tx, {"body": False, "head": True})) == {
        "head/kernel"
    }
    assert decayed(PARAMS, mask, lambda tx: optax.masked(tx, ox.weights_only.resolve)) == {
        "body/kernel",
        "head/kernel",
    }
    assert decayed(PARAMS, mask, lambda tx: optax.masked(tx, False)) == set()


def test_a_tuple_of_flags_is_a_tree():
    assert decayed((1.0, 1.0), (False, True)) == {"1"}


@pytest.mark.parametrize("wrap", [lambda tx: tx, lambda tx: optax.masked(tx, ox.weights_only.resolve)])
def test_a_pattern_that_matches_nothing_lists_the_paths(wrap):
    with pytest.raises(
        ValueError, match=r"`trust_ratio_mask`.*'\*/bais'.*body/bias, body/kernel, head/kernel"
    ):
        wrap(ox.lamb(1.0, trust_ratio_mask=ox.by_path({"*/bais": False}))).init(PARAMS)


@pytest.mark.parametrize(
    ("mask", "message"),
    [({"body": True}, "head/kernel"), ({"body": True, "head": True, "tail": False}, "tail")],
)
def test_a_tree_that_does_not_fit(mask, message):
    with pytest.raises(ValueError, match=f"`mask`.*{message}"):
        ox.adamw(1.0, mask=mask).init(PARAMS)


def test_stacking_more_axes_than_a_leaf_has():
    with pytest.raises(ValueError, match=r"`stacked` is 2 for 'body/bias'"):
        ox.lamb(1.0, stacked=2).init(PARAMS)


@pytest.mark.parametrize("mask", [ox.weights_only, ox.by_path({"*/bias": False}, default=True)])
def test_rules_pass_through_inject_hyperparams_but_not_silently_into_optax(mask):
    tx = optax.inject_hyperparams(ox.add_decayed_weights)(1.0, mask)
    assert decayed(PARAMS, None, lambda _: tx) == {"body/kernel", "head/kernel"}
    with pytest.raises(TypeError, match=r"\.resolve"):
        optax.adamw(1.0, mask=mask).init(PARAMS)


def test_linen_attention_with_partitioned_boxes():
    boxed = linen.with_partitioning(linen.initializers.ones, (None, None))
    params = {
        "attention": linen.MultiHeadAttention(2).init(KEY, jnp.ones((1, 3, 4)))["params"],
        "dense": linen.Dense(2, kernel_init=boxed).init(KEY, jnp.ones(2))["params"],
        "norm": {"scale": jnp.ones((3, 4))},
        "tokens": {"embedding": jnp.ones((3, 4))},
        "unknown": {"matrix": jnp.ones((2, 2)), "vector": jnp.ones(2)},
    }
    kernels = {f"attention/{part}/kernel" for part in ("query", "key", "value", "out")} | {"dense/kernel"}
    assert decayed(params, ox.weights_only) == kernels | {"tokens/embedding", "unknown/matrix"}
    assert decayed(params, ox.by_path({"*/kernel": True}, default=False)) == kernels


@pytest.mark.parametrize("form", ["weights_only", "by_path", "tree"])
def test_nnx_paths_are_the_same_at_init_and_update(form):
    model = nnx.MultiHeadAttention(2, 4, decode=False, bias_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    params = nnx.state(model, nnx.Param)
    mask = {
        "weights_only": ox.weights_only,
        "by_path": ox.by_path({"*/bias": False}),
        "tree": ox.weights_only.resolve(params),
    }[form]
    before = model.value.kernel[...]
    optimizer = nnx.Optimizer(model, ox.lamb(0.5, weight_decay=1.0, mask=mask), wrt=nnx.Param)
    nnx.jit(lambda optimizer, model, grads: optimizer.update(model, grads))(
        optimizer, model, jax.tree.map(jnp.zeros_like, params)
    )
    assert (model.value.bias[...] == 1).all() and jnp.allclose(model.value.kernel[...], before / 2)
    assert ox.diagnostics(optimizer.opt_state)["trust_ratio/value/kernel"] == pytest.approx(1)


class Net(eqx.Module):
    conv: eqx.nn.Conv2d
    layers: list
    value: jax.Array

    def __call__(self, x):
        return x


@pytest.mark.slow
def test_equinox():
    layers = [eqx.nn.LayerNorm((2, 2)), jax.nn.relu, eqx.nn.Embedding(3, 2, key=KEY)]
    model = Net(eqx.nn.Conv2d(1, 2, 3, key=KEY), layers, jnp.ones(2))
    params = eqx.filter(model, eqx.is_array)
    weights = {"conv/weight", "layers/2/weight"}
    assert decayed(params, ox.weights_only) == weights
    assert decayed(params, ox.weights_only.resolve(params)) == weights  # A callable tree of flags.
    assert decayed(params, ox.by_path({"value": True}, default=False)) == {"value"}
    tx = ox.lamb(0.1)
    updates, _ = tx.update(params, tx.init(params), model)  # The model unfiltered, as users pass it.
    assert updates.layers[1] is None


def test_a_short_name_is_a_bias_only_beside_its_partner():
    shapes = {"lora": {"A": (2, 2), "B": (2, 2)}, "dense": {"w": (3, 2, 2), "b": (3, 2)}, "beta": (2, 2)}
    expected = {"lora": {"A": True, "B": True}, "dense": {"w": True, "b": False}, "beta": True}
    assert ox.weights_only.resolve(random_tree(0, shapes)) == expected


def test_a_linear_layer_named_after_a_norm_is_still_linear():
    model = {"ln_proj": eqx.nn.Linear(2, 2, key=jax.random.key(0))}
    assert ox.weights_only.resolve(model)["ln_proj"].weight is True


def test_a_hidden_table_does_not_excuse_a_misspelt_pattern():
    tx = ox.add_decayed_weights(0.1, ox.by_path({"*/bais": False}))
    with pytest.raises(ValueError, match="matches no leaf"):
        optax.masked(tx, {"a": {"bias": True}, "b": {"embedding": False}}).init(
            {"a": {"bias": 1.0}, "b": {"embedding": 1.0}}
        )


def test_resolving_a_rule_for_optax_needs_a_value_for_every_leaf():
    assert ox.by_path({"body": True}).resolve({"body": 1.0, "head": None}) == {"body": True, "head": None}
    with pytest.raises(ValueError, match=r"`default`.*head"):
        ox.by_path({"body": True}).resolve({"body": 1.0, "head": 1.0})
