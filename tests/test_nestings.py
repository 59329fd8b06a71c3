"""Random nestings of wrappers and combinators, with random dtypes and bad steps, against float64."""

import inspect
import itertools

import numpy as np
import pytest

import optax_extras as ox
from support.catalogue import CATALOGUE, OPTIMIZERS, wraps
from support.following import assert_follows_its_model
from support.nestings import LAYERS


def test_every_wrapper_has_a_model():
    exported = {name for name in ox.__all__ if name in CATALOGUE}
    wrappers = {name for name in exported if "tx" in inspect.signature(getattr(ox, name)).parameters}
    assert wrappers and wrappers <= set(filter(wraps, CATALOGUE)) <= set(LAYERS)


def draw_layers(generator):
    """Outermost first. There is one loss scale at most, and one partition of the frozen leaf."""
    names = list(generator.choice(list(LAYERS), generator.integers(2, 6)))
    once = [("with_dynamic_loss_scale",), ("partition", "optax.partition"), ("optax.MultiSteps",)]
    return [
        str(name)
        for index, name in enumerate(names)
        if not any(name in kind and set(kind) & set(names[:index]) for kind in once)
    ]


# A new optimizer gets seeds of its own, so that the others keep their cases.
NAMES = [
    *itertools.islice(itertools.cycle(n for n in OPTIMIZERS if n != "matrix_rule"), 120),
    *["matrix_rule"] * 12,
]


def case(seed):
    generator = np.random.default_rng(seed)
    name, layers = NAMES[seed], draw_layers(generator)
    dtype = str(generator.choice(["float32", "bfloat16", "float16"]))
    marks = () if seed < 25 else pytest.mark.slow
    return pytest.param(name, layers, dtype, seed, id=",".join([*layers, name, dtype]), marks=marks)


@pytest.mark.parametrize(("name", "layers", "dtype", "seed"), list(map(case, range(len(NAMES)))))
def test_a_nesting_follows_its_model(name, layers, dtype, seed):
    assert_follows_its_model(name, layers, dtype, np.random.default_rng([seed, 1]))
