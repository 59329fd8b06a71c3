"""Random trees and hyperparameters, against the formulas in float64 NumPy."""

import inspect

import jax
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import optax_extras as ox
from support import assert_close, formulas, train
from support.catalogue import CATALOGUE, OPTIMIZERS, takes

DECAYS = st.sampled_from([0.0, 0.5, 0.9, 0.999]) | st.floats(0.05, 0.99)
ARGUMENTS = {
    "learning_rate": st.floats(1e-3, 0.3),
    "weight_decay": st.sampled_from([0.0, 0.01, 0.5]),
    "max_grad_norm": st.none() | st.floats(0.1, 10),
    "b1": DECAYS,
    "b2": DECAYS,
    "eps": st.sampled_from([1e-8, 1e-3]),
    "eps_root": st.sampled_from([0.0, 1e-4]),
    "b3": DECAYS,
    "proximal": st.booleans(),
    "min_ratio": st.sampled_from([0.0, 0.5, 1.5]),
    "max_ratio": st.sampled_from([None, 2.0, 10.0]),
    "force_adaptive_momentum": st.booleans(),
    "scale_clip": st.sampled_from([(0.0, 10.0), (0.5, 1.0)]),
    "nesterov": st.booleans(),
    "ns_steps": st.sampled_from([1, 5]),
    "scale": st.sampled_from(["adamw", "spectral"]),
    "neuron_b2": st.none() | DECAYS,
    "adam_nesterov": st.booleans(),
    "adam_b1": DECAYS,
    "adam_b2": DECAYS,
    "adam_eps": st.sampled_from([1e-8, 1e-3]),
    "refresh_every": st.sampled_from([1, 3]),
    "max_dim": st.sampled_from([1, 2, 3]),
    "rho": st.sampled_from([0.0, 0.04, 30.0]),
    "hessian_power": st.sampled_from([0.0, 0.5, 1.0]),
    "convention": st.sampled_from(["paper", "mindspore"]),
}
# Shape, and the sizes of the parameter and of its gradients.
LEAF = st.tuples(st.lists(st.integers(0, 3), max_size=4), *[st.sampled_from([1.0, 0.0, 1e-3, 50.0])] * 2)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
@given(
    data=st.data(),
    leaves=st.lists(LEAF, min_size=1, max_size=3),
    seed=st.integers(0, 999),
    imaginary=st.booleans(),
)
def test_optimizer_follows_its_formula(name, data, leaves, seed, imaginary):
    formula = CATALOGUE[name].formula
    drawn = {key: values for key, values in ARGUMENTS.items() if takes(name, key)}
    if "convention" not in inspect.signature(formula).parameters:
        drawn.pop("convention", None)
    options = data.draw(st.fixed_dictionaries(drawn))
    assume("b3" not in options or not all(0 < options[beta] <= 0.2 for beta in ("b1", "b2", "b3")))
    if "max_dim" in options:  # The basis of a singular Gram matrix is arbitrary, so such an axis is left out.
        singular = [n for shape, *_ in leaves for n in shape if shape[1:] and n * n > np.prod(shape) > 0]
        options["max_dim"] = min([options["max_dim"], *(n - 1 for n in singular)])
    generator = np.random.default_rng(seed)

    def draw(shape, size):
        parts = size * generator.standard_normal((2, *shape))
        return np.asarray(parts[0] + 1j * parts[1] if imaginary else parts[0])

    params = [draw(shape, size) for shape, size, _ in leaves]
    gradients = [[draw(shape, size) for shape, _, size in leaves] for _ in range(7)]
    with jax.enable_x64():
        actual, _ = train(CATALOGUE[name].factory(**options, layout="names"), params, gradients)
    assert_close(actual, formulas.run(formula, params, gradients, **options), 1e-8, 1e-10)


@pytest.mark.parametrize("shape", [(256, 128), (257, 128), (3, 64, 256), (2**15,), (255, 129)])
def test_large_leaves_are_summed_right_whichever_axis_takes_the_blocks(shape):
    w, *grads = np.random.default_rng(0).standard_normal((3, *shape))
    options = {"b1": 0.9, "b2": 0.99, "eps": 1e-6, "eps_root": 0.0, "min_ratio": 0.0, "max_ratio": None}
    options |= {"convention": "paper", "learning_rate": 0.1, "weight_decay": 0.1, "max_grad_norm": 1.0}
    gradients = [[g] for g in grads]
    with jax.enable_x64():
        actual, _ = train(ox.lamb(**options), [w], gradients)
    assert_close(actual, formulas.run(formulas.lamb, [w], gradients, **options), 1e-9, 1e-11)
