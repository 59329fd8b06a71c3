import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl.testing import parameterized

import optax_extras as ox
from support import assert_close, cpu_mesh, first_update, place, random_tree, train


class Windows(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    @parameterized.named_parameters(("seen", ox.chain), ("hidden", optax.chain))
    def test_equals_steps_on_the_means(self, wrap):
        """Three windows: every call has an estimate, only some do, and none does."""
        inner, params = wrap(ox.adahessian(0.1, weight_decay=0.1)), random_tree(0)
        tx = ox.accumulate(inner, 4)
        update, state, inner_state = self.variant(tx.update), tx.init(params), inner.init(params)

        def mean(trees):
            return jax.tree.map(lambda *leaves: sum(leaves) / len(leaves), *trees) if trees else None

        for window, supplied in enumerate([(0, 1, 2, 3), (0, 2), ()]):
            grads = [random_tree([window, call]) for call in range(4)]
            diags = {call: random_tree([window, call, 1]) for call in supplied}
            for call in range(4):
                updates, state = update(grads[call], state, params, hessian_diag=diags.get(call))
                assert call == 3 or not optax.tree.norm(updates)
            expected, inner_state = inner.update(
                mean(grads), inner_state, params, hessian_diag=mean(list(diags.values()))
            )
            assert_close(updates, expected)
        assert_close(state.inner_state, inner_state)

    @chex.variants(with_jit=True, without_jit=True)
    def test_a_window_saved_with_another_length_is_a_mean_of_its_calls(self):
        long, short = (ox.accumulate(optax.sgd(1.0), steps) for steps in (8, 2))
        _, state = train(long, 0.0, [1.0] * 7)
        assert self.variant(short.update)(1.0, state)[0] == -1

    @chex.variants(with_jit=True, without_jit=True)
    @parameterized.named_parameters(("seen", ox.chain), ("hidden", optax.chain))
    def test_none_counts_as_zero_unless_the_whole_window_is_none(self, wrap):
        inner = wrap(ox.adamw(1.0, eps=1.0, weight_decay=0.1))
        tx, params = ox.accumulate(inner, 2), {"a": {"w": jnp.ones(2)}, "b": jnp.ones(2)}
        update, state, inner_state = self.variant(tx.update), tx.init(params), inner.init(params)
        some, none = params, params | {"a": None}
        for first, last, mean in [(some, none, 0.5), (none, none, None), (none, some, 0.5)]:
            updates, state = update(last, update(first, state, params)[1], params)
            expected, inner_state = inner.update(
                params | {"a": mean and {"w": jnp.full(2, mean)}}, inner_state, params
            )
            assert_close(*(ox.apply_updates(params, tree) for tree in (updates, expected)))
            assert_close(state.inner_state, inner_state)


def test_a_leaf_that_is_always_none_counts_in_no_norm():
    inner = ox.chain(ox.add_decayed_weights(0.1), ox.clip_by_global_norm(1.0))
    tx, params, grads = ox.accumulate(inner, 1), {"w": 1.0, "frozen": 100.0}, {"w": 0.5, "frozen": None}
    assert_close(jax.jit(tx.update)(grads, tx.init(params), params)[0], {"w": 0.6, "frozen": 0})


def test_an_idle_leaf_stays_put_while_another_has_a_sum():
    tx, params = ox.accumulate(ox.adamw(1.0, weight_decay=0.5), 2), {"some": 0.0, "frozen": 1.0, "w": 0.0}
    _, state = tx.update({"some": 1.0, "frozen": None, "w": 1.0}, tx.init(params), params)
    updates, _ = jax.jit(tx.update)({"some": None, "frozen": None, "w": 1.0}, state, params)
    assert_close(updates, {"some": -1, "frozen": 0, "w": -1})


def test_without_params_a_none_stays_none_and_its_sum_waits():
    tx = ox.accumulate(optax.sgd(1.0), 2)
    update, state, found = jax.jit(tx.update), tx.init([0.0, 0.0]), []
    for gradient in (1.0, None, 1.0, 1.0):
        updates, state = update([gradient, 1.0], state)
        found.append(updates[0])
    assert found == [0, None, 0, -1.5]


def test_an_eager_wait_needs_no_params():
    tx = ox.accumulate(ox.adamw(1.0, weight_decay=0.5), 2)
    assert tx.update(1.0, tx.update(1.0, tx.init(1.0))[1], 1.0)[0] == pytest.approx(-1.5)


def test_sums_in_float32():
    tx, grads = ox.accumulate(optax.sgd(1.0), 1000), jnp.array([1.0, 60000.0], jnp.float16)
    _, updates = jax.lax.scan(lambda state, _: tx.update(grads, state)[::-1], tx.init(grads), length=1000)
    np.testing.assert_array_equal(updates[-1], -grads)


def test_keeps_curvature_only_for_what_needs_it():
    def update(updates, state, params=None, *, hessian_diag, **extra):
        return hessian_diag, state

    assert ox.accumulate(ox.adamw(1.0), 2).init(1.0).hessian_diag_sum is None
    tx = ox.accumulate(optax.GradientTransformationExtraArgs(lambda _: (), update), 2)
    _, state = tx.update(0.0, tx.init(1.0), hessian_diag=1.0)
    assert tx.update(0.0, state, hessian_diag=-5.0)[0] == -2


def test_asks_for_curvature_on_the_first_call():
    tx = ox.accumulate(ox.adahessian(1.0), 2)
    with pytest.raises(TypeError, match="hessian_diag"):
        tx.update(1.0, tx.init(1.0), 1.0)


def test_a_stage_that_reads_curvature_unseen_is_an_error():
    def divide(updates, state, params=None, *, hessian_diag=None, **_):
        return updates if hessian_diag is None else jax.tree.map(jnp.divide, updates, hessian_diag), state

    hidden = optax.chain(optax.GradientTransformationExtraArgs(lambda _: (), divide))
    for tree in (1.0, {"w": 1.0}):
        with pytest.raises(TypeError, match="names the argument `hessian_diag`"):
            first_update(ox.accumulate(hidden, 1), tree, tree, hessian_diag=tree)


def test_one_all_reduce_for_each_window():
    reductions = []

    def average(updates, _):
        jax.debug.callback(reductions.append, jax.lax.axis_index("x"))
        return jax.lax.pmean(updates, "x")

    tx = ox.accumulate(ox.chain(optax.stateless(average), optax.sgd(1.0)), 3)

    def two_windows(grads):
        return jax.lax.scan(lambda state, _: tx.update(grads, state)[::-1], tx.init(grads), length=6)[1]

    mapped = jax.shard_map(two_windows, mesh=cpu_mesh(), in_specs=jax.P("x"), out_specs=jax.P())
    assert jax.jit(mapped)(jnp.arange(4.0)).ravel().tolist() == [0, 0, -1.5] * 2
    jax.effects_barrier()
    assert sorted(map(int, reductions)) == [0, 0, 1, 1, 2, 2, 3, 3]


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit])
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_the_zero_updates_of_a_wait_stay_sharded(kind, outer):
    params, tx = place(jnp.ones(8), cpu_mesh(kind=kind), jax.P("x")), ox.accumulate(ox.adamw(0.1), 2)
    updates = outer(tx.update)(params, tx.init(params), params)[0]
    assert updates.sharding.is_equivalent_to(params.sharding, 1) and not np.any(np.asarray(updates))


@pytest.mark.parametrize("rate", [0.5, np.float32(0.5)])
def test_a_rate_set_by_hand_under_a_guard(rate):
    tx = ox.skip_nonfinite(ox.accumulate(optax.inject_hyperparams(optax.sgd)(1.0), 2))
    _, state = tx.update(4.0, optax.tree.set(tx.init(0.0), learning_rate=rate))
    assert tx.update(4.0, state)[0] == -2


def test_a_wait_puts_no_nan_into_the_derivative_of_a_hyperparameter():
    def moved(b2):
        return train(ox.accumulate(ox.adamw(1.0, b2=b2), 2), 0.0, [1.0, 1.0, 2.0, 2.0])[0]

    expected = jax.grad(lambda b2: train(ox.adamw(1.0, b2=b2), 0.0, [1.0, 2.0])[0])(0.5)
    assert_close(jax.grad(moved)(0.5), expected)
