"""Programs rely on the released defaults, and most other tests read them from the signatures."""

import inspect

import pytest

import optax_extras as ox

pytestmark = pytest.mark.cheap

DEFAULTS = {
    "adamw": {
        "b1": 0.9,
        "b2": 0.999,
        "eps": 1e-8,
        "weight_decay": 0.0,
        "max_grad_norm": None,
        "loss_scale": 1.0,
    },
    "adan": {
        "b1": 0.98,
        "b2": 0.92,
        "b3": 0.99,
        "eps": 1e-8,
        "weight_decay": 0.0,
        "max_grad_norm": None,
        "proximal": True,
    },
    "lamb": {
        "b1": 0.9,
        "b2": 0.999,
        "eps": 1e-6,
        "weight_decay": 0.0,
        "max_grad_norm": None,
        "max_ratio": 10.0,
    },
    "ralars": {
        "b1": 0.9,
        "b2": 0.999,
        "eps": 1e-8,
        "weight_decay": 0.0,
        "max_grad_norm": None,
        "scale_clip": (0.0, 10.0),
    },
    "adahessian": {
        "b1": 0.9,
        "b2": 0.999,
        "eps": 1e-4,
        "weight_decay": 0.0,
        "max_grad_norm": None,
        "hessian_power": 1.0,
    },
    "muon": {
        "b1": 0.95,
        "nesterov": True,
        "ns_steps": 5,
        "scale": "adamw",
        "adam_b1": 0.9,
        "adam_b2": 0.95,
        "adam_nesterov": False,
        "adam_eps": 1e-8,
        "weight_decay": 0.0,
    },
    "soap": {
        "b1": 0.95,
        "b2": 0.95,
        "eps": 1e-8,
        "refresh_every": 10,
        "max_dim": 10_000,
        "weight_decay": 0.0,
    },
    "sophia": {"b1": 0.965, "b2": 0.99, "eps": 1e-15, "rho": 0.04, "weight_decay": 0.0},
}


@pytest.mark.parametrize("name", DEFAULTS)
def test_the_defaults_are_those_that_were_released(name):
    parameters = inspect.signature(getattr(ox, name)).parameters
    assert DEFAULTS[name] == {argument: parameters[argument].default for argument in DEFAULTS[name]}
