"""Random nestings of wrappers and combinators, with random dtypes and bad steps, against float64."""

import inspect

import numpy as np
import pytest

import optax_extras as ox
from support.catalogue import CATALOGUE, OPTIMIZERS, wraps
from support.following import assert_follows_its_model
from support.nestings import LAYERS

pytestmark = pytest.mark.usefixtures("quick_compilation")

SEEDS = [seed if seed < 15 else pytest.param(seed, marks=pytest.mark.slow) for seed in range(120)]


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


@pytest.mark.parametrize("seed", SEEDS)
def test_a_nesting_follows_its_model(seed):
    generator = np.random.default_rng(seed)
    name, layers = OPTIMIZERS[seed % len(OPTIMIZERS)], draw_layers(generator)
    assert_follows_its_model(name, layers, generator.choice(["float32", "bfloat16", "float16"]), generator)
