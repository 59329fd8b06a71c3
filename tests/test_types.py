"""The public types, pickles, and what a type checker makes of our signatures."""

import inspect
import pickle
import re

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_extras as ox
from optax_extras.flax import TrainState, nnx_value_grad_and_hessian_diag, value_and_sparse_grad
from support import (
    DATA,
    against_the_clip,
    assert_close,
    assert_identical,
    first_update,
    random_tree,
    run_python,
)
from support.catalogue import CATALOGUE, build
from support.fixtures import PUBLIC, RELEASED, reference_to, wave

PARAMS = random_tree(0)


@pytest.mark.parametrize("name", CATALOGUE)
def test_a_transformation_and_its_state_can_be_pickled(name):
    tx = build(name)
    copy, state = pickle.loads(cloudpickle.dumps((tx, tx.init(PARAMS))))
    assert ox.get_config(copy) == ox.get_config(tx)
    assert_identical(state, tx.init(PARAMS))
    assert_identical(*(first_update(each, PARAMS, PARAMS, hessian_diag=PARAMS) for each in (copy, tx)))


def test_a_copy_has_the_arguments_that_the_original_was_given_and_repeats_no_warning():
    rate = np.array(0.1)
    with pytest.warns(UserWarning, match="mu_dtype"):
        tx = ox.adamw(rate, mu_dtype="float16")
    rate *= 5
    assert_identical(*(first_update(each, PARAMS, PARAMS) for each in (pickle.loads(pickle.dumps(tx)), tx)))


def test_derivatives_and_train_states_can_be_pickled():
    def through(value):
        return pickle.loads(cloudpickle.dumps(value))

    assert through(ox.value_grad_and_hessian_diag(lambda x: x**2))(3.0, key=jax.random.key(0)) == (9, 6, 2)
    assert all(
        callable(through(make(jnp.sum))) for make in (nnx_value_grad_and_hessian_diag, value_and_sparse_grad)
    )
    state = through(TrainState.create(apply_fn=None, params={"w": 1.0}, tx=ox.adamw(0.5)))
    assert state.apply_gradients(grads={"w": 1.0}).params["w"] == pytest.approx(0.5)


def test_states_that_the_first_release_pickled_still_open():
    states = pickle.loads((DATA / "states_v1.pickle").read_bytes())
    assert_identical(states, {name: tx.init(wave(0)) for name, tx in RELEASED.items()})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["states_v1.pickle", "names_923181a.pickle"])
def test_a_pickle_opens_before_the_package_is_imported(name):
    run_python("-c", f"import pickle; pickle.load(open({str(DATA / name)!r}, 'rb'))")


@pytest.mark.cheap
@pytest.mark.parametrize("path", sorted(DATA.glob("names_*.pickle")), ids=lambda path: path.stem)
def test_what_a_release_pickled_by_name_is_the_same_today(path):
    """Each file has public functions and classes under the modules that they had when it was written."""
    found = pickle.loads(path.read_bytes())
    assert found and found == {name: PUBLIC[name] for name in found}


def test_every_name_is_on_record_under_its_present_module():
    """If this fails, run `python -m support.fixtures`, so that a later move of its file is noticed."""
    recorded = b"".join(path.read_bytes() for path in DATA.glob("names_*.pickle"))
    assert not [name for name, value in PUBLIC.items() if reference_to(value) not in recorded]


@pytest.mark.slow
def test_a_train_state_that_an_earlier_release_pickled_goes_on():
    """It holds its optimizer, whose private classes may have moved or changed."""
    stored = pickle.loads((DATA / "train_states_v1.pickle").read_bytes())
    assert len(stored) > 40
    for name, (state, expected) in stored.items():
        diag = against_the_clip(wave(2), wave(2), 2.0) if name in ("adahessian", "chain") else wave(2)
        found = jax.jit(lambda state, diag: state.apply_gradients(grads=wave(2), hessian_diag=diag))(
            state, diag
        )
        assert_close(found.params, expected, atol=1e-4)


@pytest.mark.parametrize("name", PUBLIC)
def test_the_source_of_a_public_name_can_be_shown(name):
    assert re.search(rf"^(def|class) {name}\b", inspect.getsource(PUBLIC[name]), re.MULTILINE)


@pytest.mark.parametrize("name", CATALOGUE)
def test_every_state_type_is_exported(name):
    def kinds(node):
        return {type(node)}.union(*map(kinds, node)) if isinstance(node, tuple) else set()

    ours = {kind for kind in kinds(build(name).init(PARAMS)) if kind.__module__.startswith("optax_extras")}
    assert ours <= {getattr(ox, exported) for exported in ox.__all__}


def test_the_types_of_rules_and_schedules():
    assert isinstance(ox.weights_only, ox.WeightsOnly) and isinstance(ox.by_path({}), ox.ByPath)
    assert issubclass(ox.WeightsOnly, ox.LeafRule) and issubclass(ox.ByPath, ox.LeafRule)
    assert isinstance(ox.schedule("constant", value=1), ox.NamedSchedule)


@pytest.mark.slow
def test_a_type_checker_takes_numpy_scalars(tmp_path):
    program = (
        "import numpy as np, optax_extras as ox\n"
        "ox.accumulate(ox.adamw(np.float32(0.1), b1=np.float64(0.9), eps=np.int32(1)), np.int64(2))\n"
        "ox.adamw('fast')  # type: ignore[arg-type]\n"
    )
    (tmp_path / "program.py").write_text(program)
    run_python("-m", "mypy", tmp_path / "program.py")
