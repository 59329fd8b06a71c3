"""Pickles name only what is public, and those of every earlier release still open."""

import copy
import inspect
import pickle
import pickletools
import pkgutil

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_extras as ox
from examples import rules
from optax_extras import _old_pickles
from optax_extras.flax import TrainState, nnx_value_grad_and_hessian_diag, value_and_sparse_grad
from support import DATA, against_the_clip, assert_close, assert_identical, first_update, run_python
from support.catalogue import CATALOGUE, build
from support.fixtures import RELEASED, wave
from support.pickles import FOLDER, GRADS, PARAMS, optimizers

EITHER = pytest.mark.parametrize("dumps", [pickle.dumps, cloudpickle.dumps], ids=["pickle", "cloudpickle"])


def through(value, dumps=cloudpickle.dumps):
    """A copy of `value` from a pickle that holds no private name."""
    data = dumps(value)
    texts = [text for _, text, _ in pickletools.genops(data) if isinstance(text, str)]
    assert not [text for text in texts if text.startswith(("optax_extras._", "optax_extras:_"))]
    return pickle.loads(data)


@pytest.mark.parametrize("name", CATALOGUE)
@EITHER
def test_a_transformation_and_its_state(name, dumps):
    tx, params = build(name), wave(0)
    copied, state = through((tx, tx.init(params)), dumps)
    assert ox.get_config(copied) == ox.get_config(tx)
    assert_identical(state, tx.init(params))
    assert_identical(*(first_update(each, params, params, hessian_diag=params) for each in (copied, tx)))


@pytest.mark.parametrize("name", optimizers())
@EITHER
def test_a_train_state(name, dumps):
    state = TrainState.create(apply_fn=None, params=PARAMS, tx=optimizers()[name])
    for copied in (through(state, dumps), copy.deepcopy(state), copy.copy(state)):
        assert type(copied) is TrainState and ox.get_config(copied.tx) == ox.get_config(state.tx)
        assert_identical(*(each.apply_gradients(grads=GRADS).params for each in (copied, state)))


def test_a_deep_copy_of_a_train_state_outlives_a_donated_step():
    state = TrainState.create(apply_fn=None, params=jax.tree.map(jnp.copy, PARAMS), tx=ox.adamw(0.1))
    best = copy.deepcopy(state)
    jax.jit(lambda state: state.apply_gradients(grads=GRADS), donate_argnums=0)(state)
    assert_identical((best.params, best.opt_state), (PARAMS, best.tx.init(PARAMS)))


@pytest.mark.parametrize("factory", [ox.adamw, rules.ademamix], ids=["ours", "a rule's"])
def test_a_factory_inside_inject_hyperparams(factory):
    tx = optax.inject_hyperparams(factory)(learning_rate=0.1)
    assert_identical(*(first_update(each, PARAMS, GRADS) for each in (through(tx), tx)))
    assert "def adamw(" in inspect.getsource(ox.adamw)


def test_the_calls_that_an_old_pickle_of_a_rules_factory_makes():
    """Such a pickle holds code, which suits one version of Python. So this stands in for a stored one."""

    def old(name):
        return pkgutil.resolve_name(f"optax_extras.{name}")

    node = old("_engine.factories:_node")(old("_algorithms.registration:_optimizer")(rules.AdEMAMix, 0.1))
    tx = old("_engine.node:Described")("ademamix", (("learning_rate", 0.1),), node).transformation()
    assert_identical(*(first_update(each, PARAMS, GRADS) for each in (tx, rules.ademamix(0.1))))


def test_ours_inside_one_of_optaxs():
    tx = ox.skip_nonfinite(optax.chain(optax.clip(1.0), ox.adamw(0.1)))
    assert_identical(*(first_update(each, PARAMS, GRADS) for each in (through(tx), tx)))


def test_rows_and_the_one_weights_only():
    rows = through(ox.SparseRows(jnp.array([2]), jnp.ones(1)))
    assert rows.indices.tolist() == [2] and through(ox.weights_only) is ox.weights_only


def test_a_copy_has_the_arguments_that_the_original_was_given_and_repeats_no_warning():
    rates = {"embed": np.array(0.1), "h": [{"kernel": 0.1, "bias": 0.1}]}
    with pytest.warns(UserWarning, match="mu_dtype"):
        tx = ox.adamw(rates, mu_dtype="float16")
    rates["embed"] *= 5
    rates["h"][0]["bias"] = 3.0
    assert_identical(*(first_update(each, PARAMS, PARAMS) for each in (through(tx), tx)))


def test_opening_a_rule_leaves_its_name_to_a_later_one():
    class Scaled(ox.Rule):
        def step(self, t, g):
            return 2 * g

    class Later(ox.Rule):
        def step(self, t, g):
            return 3 * g

    data = cloudpickle.dumps(ox.register("redefined", Scaled)(1.0))
    ox.register("redefined", Later)
    assert first_update(pickle.loads(data), 0.0, 1.0) == -2
    assert first_update(ox.from_config({"name": "redefined", "lr": 1}), 0.0, 1.0) == -3


def test_a_rules_base_class_will_be_found_after_a_move():
    """A rule that is pickled by value, as from a notebook, names the module that defines `Rule`."""
    _, package, module = ox.Rule.__module__.split(".")
    assert module in _old_pickles._MODULES[package].split()


def test_functions_for_derivatives_can_be_sent_to_another_process():
    def sent(function):
        return pickle.loads(cloudpickle.dumps(function))

    assert sent(ox.value_grad_and_hessian_diag(lambda x: x**2))(3.0, key=jax.random.key(0)) == (9, 6, 2)
    assert all(
        callable(sent(make(jnp.sum))) for make in (nnx_value_grad_and_hessian_diag, value_and_sparse_grad)
    )


def test_states_that_the_first_release_pickled_still_open():
    states = pickle.loads((DATA / "states_v1.pickle").read_bytes())
    assert_identical(states, {name: tx.init(wave(0)) for name, tx in RELEASED.items()})


@pytest.mark.slow
def test_a_pickle_opens_before_the_package_is_imported():
    run_python("-c", f"import pickle; pickle.load(open({str(DATA / 'states_v1.pickle')!r}, 'rb'))")


@pytest.mark.slow
def test_a_train_state_that_an_earlier_release_pickled_goes_on():
    """It holds its optimizer, whose private classes have moved or changed."""
    stored = pickle.loads((DATA / "train_states_v1.pickle").read_bytes())
    assert len(stored) > 40
    for name, (state, expected) in stored.items():
        diag = against_the_clip(wave(2), wave(2), 2.0) if name in ("adahessian", "chain") else wave(2)
        found = jax.jit(lambda state, diag: state.apply_gradients(grads=wave(2), hessian_diag=diag))(
            state, diag
        )
        assert_close(found.params, expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.pickle")), ids=lambda path: path.stem)
def test_rules_schedules_and_layouts_that_a_release_pickled_go_on(path):
    for data in pickle.loads(path.read_bytes()).values():
        state, expected = pickle.loads(data)
        for tx in (state.tx, ox.from_config(ox.get_config(state.tx)), through(state.tx, pickle.dumps)):
            assert_close(state.replace(tx=tx).apply_gradients(grads=PARAMS).params, expected)
