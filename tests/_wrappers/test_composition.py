"""`chain` and `partition`, and wrappers around stages that are not ours."""

import json
import sys

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import optax_extras as ox
from support import (
    assert_close,
    assert_identical,
    first_update,
    nestings,
    random_tree,
    repeat,
    stepper,
    train,
    types,
)
from support.catalogue import CATALOGUE

pytestmark = pytest.mark.by_version

WRAPPERS = {name: wrap for name, wrap in nestings.WRAPPERS.items() if name in CATALOGUE}
del WRAPPERS["chain"], WRAPPERS["partition"], WRAPPERS["freeze"], WRAPPERS["accumulate-scheduled"]
SHAPES = {"body": {"kernel": (4, 2), "bias": (2,)}, "head": {"kernel": (2, 2)}}
PARTS = {"a": ox.lamb(0.1, max_grad_norm=1.0), "b": optax.adam(0.1)}
BY_NAME = ox.by_path({"*/bias": "b"}, default="a")


def run(tx, params, gradients):
    """Steps on `gradients`, which a dynamic loss scale gets multiplied by its factor."""
    state, step = tx.init(params), jax.jit(stepper(tx))
    for grads in gradients:
        params, state = step(
            params, state, optax.tree.scale(ox.diagnostics(state).get("loss_scale", 1), grads)
        )
    return params, state


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("wrap", [lambda tx: tx, ox.skip_nonfinite, ox.with_master_weights])
def test_chain_is_optaxs(dtype, wrap):
    links = ox.clip_by_global_norm(1.0), ox.scale_by_adan(), optax.trace(0.5), optax.scale(-0.1)
    params, *gradients = (random_tree(seed, SHAPES, dtype) for seed in range(3))
    ours, theirs = (train(wrap(chain(*links)), params, gradients) for chain in (ox.chain, optax.chain))
    assert types(ours) == types(theirs)
    assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("labels", "optaxs"),
    [
        ("a", "a"),
        ({"body": "a", "head": "b"},) * 2,
        ({"body": {"kernel": "a", "bias": "b"}, "head": "a"},) * 2,
        (lambda params: jax.tree.map(lambda leaf: "ab"[leaf.ndim - 1], params),) * 2,
        (BY_NAME, BY_NAME.resolve),
    ],
)
def test_partition_is_optaxs_for_every_form_of_labels(labels, optaxs):
    params, *gradients = (random_tree(seed, SHAPES) for seed in range(3))
    ours, theirs = (
        train(tx, params, gradients) for tx in (ox.partition(PARTS, labels), optax.partition(PARTS, optaxs))
    )
    assert types(ours) == types(theirs)
    assert_close(ours, theirs)


def test_a_tuple_of_labels_is_a_tree():
    tx = ox.partition({"g": optax.sgd(1.0), "d": optax.sgd(2.0)}, ("g", "d"))
    assert first_update(tx, (0.0, {"w": 0.0}), (1.0, {"w": 1.0})) == (-1, {"w": -2})


@pytest.mark.parametrize("inside", [True, False])
def test_partition_takes_optaxs_state_around_boxes_but_leaves_no_box_empty(inside):
    params = {"w": linen.Partitioned(jnp.ones(2), (None,)), "v": jnp.ones(2)}
    labels = {"w": params["w"].replace_boxed("a") if inside else "a", "v": "b"}
    ours, theirs = ox.partition(PARTS, labels), optax.partition(PARTS, labels)
    assert types(ours.init(params)) == types(optax.partition(PARTS, {"w": "a", "v": "b"}).init(params))
    assert_identical(train(ours, params, [params], theirs.init(params)), train(theirs, params, [params]))


def test_partition_in_nnx_and_equinox():
    tx = ox.skip_nonfinite(
        ox.partition({"a": ox.adamw(0.5), "b": optax.set_to_zero()}, ox.by_path({"bias": "b"}, "a"))
    )
    model = nnx.Linear(2, 2, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    nnx.Optimizer(model, tx, wrt=nnx.Param).update(model, jax.tree.map(jnp.ones_like, nnx.state(model)))
    assert_close((model.kernel[...], model.bias[...]), (np.full((2, 2), 0.5), np.zeros(2)))

    model = eqx.nn.MLP(1, 1, 1, 0, key=jax.random.key(0))
    params = eqx.filter(model, eqx.is_array)
    tx = ox.partition({"a": ox.adamw(0.5), "b": optax.set_to_zero()}, BY_NAME)
    (layer,) = tx.update(jax.tree.map(jnp.ones_like, params), tx.init(params), model)[0].layers
    assert_close((layer.weight, layer.bias), (np.full((1, 1), -0.5), np.zeros(1)))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ox.chain(optax.sgd(1.0), ox.adamw), r"`transformations\[1\]` must be"),
        (lambda: ox.partition([optax.sgd(1.0)], "a"), "`transforms` must map"),
        (lambda: ox.partition(PARTS, {"body": "c"}), "`labels` at 'body' must be one of 'a', 'b', got 'c'"),
        (lambda: ox.partition(PARTS, ox.by_path({"body/*": "a"})), "no `default`, for: head/kernel"),
        (lambda: ox.partition(PARTS, {"body": "a"}), "no value for the leaf 'head/kernel'"),
        (lambda: ox.partition(PARTS, ox.by_path({"tail/*": "a"}, "b")), "matches no leaf"),
    ],
)
def test_bad_compositions(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make().init(random_tree(0, SHAPES))


@pytest.mark.parametrize("groups", [("1", "None"), (0, 1), ("true", "Flax")])
@pytest.mark.parametrize("rule", [True, False])
def test_labels_come_through_a_config_as_they_were(groups, rule):
    first, second = groups
    labels = ox.by_path({"body/*": first}, second) if rule else {"body": first, "head": second}
    tx = ox.chain(
        ox.clip_by_global_norm(1.0), ox.partition({first: ox.adan(0.1), second: ox.lamb(0.2)}, labels)
    )
    rebuilt, params = ox.from_config(json.loads(json.dumps(ox.get_config(tx)))), random_tree(0, SHAPES)
    assert_identical(train(rebuilt, params, [params]), train(tx, params, [params]))


def by_dtype(params):
    return jax.tree.map(lambda leaf: "half" if leaf.dtype == jnp.bfloat16 else "full", params)


BY_DTYPE = {"half": ox.with_master_weights(ox.adamw(1e-4)), "full": ox.adamw(1e-4)}


@pytest.mark.parametrize("between", [ox.chain, optax.chain])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_labels_see_the_dtypes_that_the_user_holds(wrapper, between):
    tx = WRAPPERS[wrapper](between(ox.partition(BY_DTYPE, by_dtype)))
    params = {"half": jnp.ones((), jnp.bfloat16), "full": jnp.ones(())}
    if wrapper.startswith(("with_master", "with_stochastic")):  # These would hide the fault in a step.
        assert optax.tree.get(tx.init(params).inner_state, "master")["half"] == 1
        return
    result = repeat(tx, params, params, 2000 if wrapper == "accumulate" else 1000)[0]
    assert_close(result, {"half": 0.8984375, "full": 0.9}, 1e-4)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_optaxs_labels_by_dtype_are_refused(wrapper):
    with pytest.raises(ValueError, match=r"optax_extras\.partition"):
        WRAPPERS[wrapper](optax.partition(BY_DTYPE, by_dtype)).init({"w": jnp.ones(2, jnp.bfloat16)})


class AroundAStageOfTheUsers(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_a_state_that_starts_as_the_python_zero(self):
        def average(updates, state, params=None):
            return updates, 0.9 * state + 0.1

        for name, wrap in WRAPPERS.items():
            tx = wrap(optax.GradientTransformation(lambda _: 0, average))
            state, update = tx.init(1.0), self.variant(tx.update)
            for _ in range(20 if name == "accumulate" else 10):
                _, state = update(1.0, state, 1.0)
            assert jax.tree.leaves(state)[-1] == pytest.approx(1 - 0.9**10), name

    @chex.variants(with_jit=True, without_jit=True)
    def test_it_runs_once_and_sees_only_the_users_arguments(self):
        seen, params = [], jnp.ones(2)

        def note(updates, state, params=None, **extra):
            seen.append(set(extra))
            return updates, state

        noting = optax.GradientTransformationExtraArgs(lambda _: (), note)
        tx = ox.skip_nonfinite(optax.chain(noting, ox.clip_by_global_norm(1.0), optax.lbfgs()))
        extra = {"value": 2.0, "grad": 2 * params, "value_fn": lambda w: jnp.sum(w**2)}
        self.variant(lambda: first_update(tx, params, 2 * params, **extra))()
        assert seen == [set(extra)]

    @chex.variants(with_jit=True, without_jit=True)
    @pytest.mark.slow
    def test_a_state_restored_with_lists(self):
        def with_lists(node):
            if type(node) is tuple:
                return list(map(with_lists, node))
            return (
                node._replace(inner_state=with_lists(node.inner_state))
                if "inner_state" in node._fields
                else node
            )

        params = jnp.ones(2)
        for wrap in WRAPPERS.values():
            for tx in map(wrap, (ox.adamw(0.1), optax.adam(0.1), optax.chain(ox.adan(0.1)))):
                update, state = self.variant(tx.update), tx.init(params)
                assert_close(update(params, with_lists(state), params)[0], update(params, state, params)[0])


@pytest.mark.parametrize("chain", [ox.chain, optax.chain])
@pytest.mark.parametrize("wrapper", ["skip_nonfinite", "with_dynamic_loss_scale"])
def test_a_clip_survives_squares_that_overflow_after_the_guard(chain, wrapper):
    tx = WRAPPERS[wrapper](chain(optax.scale(1e4), ox.clip_by_global_norm(1)))
    assert_close(run(tx, jnp.zeros(2), [jnp.array([3e16, 4e16])])[0], np.array([0.6, 0.8]))


@pytest.mark.parametrize("chain", [ox.chain, optax.chain])
def test_a_guard_judges_the_gradient_without_its_fixed_scale(chain):
    tx = ox.skip_nonfinite(chain(ox.adamw(1.0, loss_scale=1e-4, max_grad_norm=1.0)))
    assert_close(first_update(tx, jnp.zeros(2), jnp.array([3e13, 4e13])), -np.ones(2))
    assert_close(first_update(tx, jnp.zeros(2), jnp.array([3e16, 4e16])), np.zeros(2))


@pytest.mark.parametrize("between", ["jit", "optax.apply_if_finite", "optax.chain", "chain"])
@pytest.mark.parametrize("window", [1, 2])
@pytest.mark.parametrize("fault", [np.nan, 1e19])
def test_a_hidden_scale_backs_off(between, window, fault):
    scaled = ox.with_dynamic_loss_scale(optax.sgd(1.0), 1024.0)
    tx = ox.skip_nonfinite(
        nestings.WRAPPERS[between](ox.accumulate(scaled, window) if window > 1 else scaled)
    )
    params, state = train(tx, jnp.zeros(()), jnp.array([fault] * 3 + [256.0] * window))
    assert (params, ox.get_loss_scale(state), ox.diagnostics(state)["skipped_steps"]) == (-2, 128, 3)


def test_a_scale_that_could_never_back_off_is_refused():
    with pytest.raises(ValueError, match="outermost"):
        ox.skip_nonfinite(optax.MultiSteps(ox.with_dynamic_loss_scale(optax.sgd(1.0)), 2)).init(1.0)


@pytest.mark.parametrize("wrap", [lambda tx: tx, ox.skip_nonfinite, lambda tx: ox.accumulate(tx, 1)])
def test_lookahead_inside_master_weights(wrap):
    tx = wrap(ox.with_master_weights(optax.lookahead(ox.adamw(1e-4), 5, 0.5)))
    ones = jnp.ones(2, jnp.bfloat16)
    params, _ = repeat(tx, optax.LookaheadParams.init_synced(ones), ones, 2000)
    assert_close(params, optax.LookaheadParams.init_synced(np.full(2, 0.8984375)))


def test_labels_see_the_true_dtypes_inside_lookahead():
    parts = ox.partition({"half": optax.sgd(1.0), "full": optax.sgd(0.25)}, by_dtype)
    tx, ones = ox.with_master_weights(optax.lookahead(parts, 5, 0.5)), {"w": jnp.ones((), jnp.bfloat16)}
    assert first_update(tx, optax.LookaheadParams.init_synced(ones), ones).fast == {"w": -1}


@pytest.mark.parametrize("chain", [ox.chain, optax.chain])
def test_optaxs_stages_beside_master_weights_get_float32_parameters(chain):
    """In float16 this norm overflows. The steps are too small for the weights without their copy."""
    tx = ox.skip_nonfinite(chain(optax.adaptive_grad_clip(1e-4), ox.with_master_weights(optax.sgd(1.0))))
    params = jnp.full(2, 300, jnp.float16)
    assert repeat(tx, params, params, 100)[0].tolist() == [297, 297]


def test_a_label_may_stand_for_an_empty_layer():
    tx = ox.partition({"a": optax.sgd(1.0)}, {"w": "a", "empty": "a"})
    assert first_update(tx, {"w": 1.0, "empty": {}}, {"w": 1.0, "empty": {}}) == {"w": -1, "empty": {}}


def test_a_stage_may_branch_in_python_under_an_eager_vmap():
    warm_up = optax.GradientTransformation(lambda _: 0, lambda u, n, _=None: (u if n else 0 * u, n + 1))
    tx = ox.skip_nonfinite(optax.chain(ox.adamw(1.0), warm_up))
    state = jax.tree.map(jnp.asarray, tx.init(1.0))
    assert jax.vmap(lambda grads: tx.update(grads, state)[0])(jnp.ones(2)).tolist() == [0, 0]


@pytest.mark.parametrize("x64", [True, False])
@pytest.mark.parametrize("limit", [2**31, sys.maxsize])
def test_a_count_too_large_to_reach_never_comes(x64, limit):
    with jax.enable_x64(x64):
        tx = ox.with_dynamic_loss_scale(ox.accumulate(optax.sgd(1.0), limit), 4.0, growth_interval=limit)
        params, state = train(tx, jnp.zeros(()), jnp.ones(3))
        assert (params, ox.get_loss_scale(state)) == (0, 4)


def test_a_guard_reads_a_fixed_scale_through_our_combinators():
    tx = ox.skip_nonfinite(ox.chain(ox.partition({"a": ox.adamw(0.1, loss_scale=2.0)}, "a")))
    assert ox.diagnostics(train(tx, jnp.zeros(2), [jnp.array([6.0, 8.0])])[1])["grad_norm"] == 5
