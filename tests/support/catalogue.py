"""Every public transformation. A line here puts a new one under all the tests that apply to it."""

import functools
import inspect
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp

import optax_extras as ox
from support import formulas


class Entry(NamedTuple):
    factory: Callable
    arguments: dict
    # For an optimizer: its step in float64, and a rate at which it solves small problems.
    formula: Callable | None = None
    rate: float = 0.1
    # The contract's kernel. A format must get one that it does something to.
    shape: tuple = (4, 8)
    dtype: str = "float32"


class Damped(ox.Rule):
    """A user's rule. Its direction reads an old moment, and its moments are of both kinds."""

    b1: float = 0.9
    moments = ("mu", "nu")
    elementwise = True

    def step(self, t, g, mu, nu):
        nu = nu + (abs(g) ** 2 - nu) / t
        return (mu + g) / (nu + 0.5), self.b1 * mu + (1 - self.b1) * g, nu


class Leaning(ox.Rule):
    """A user's rule for matrices, which reads the weights and keeps a statistic."""

    b1: float = 0.9
    moments = ("mu",)
    takes_matrices = takes_weights = True

    def init_statistics(self, shape):
        return {"rows": jnp.ones(shape[0])}

    def step(self, t, g, mu, rows, w):
        mu, rows = self.b1 * mu + (1 - self.b1) * g, rows + jnp.mean(abs(g) ** 2, 1)
        return (mu + 0.1 * w) / rows[:, None], mu, rows


own_rule = ox.register("own_rule", Damped)
matrix_rule = ox.register("matrix_rule", Leaning)


def _chain(learning_rate):
    return ox.chain(ox.clip_by_global_norm(2.0), ox.adahessian(learning_rate))


def _partition(learning_rate):
    return ox.partition({True: ox.adahessian(learning_rate), False: ox.adan(learning_rate)}, ox.weights_only)


STEP = {"learning_rate": 0.01, "weight_decay": 0.1}
CLIPPED = {**STEP, "max_grad_norm": 2.0}
# The shared kernel has a singular Gram matrix along its 8 columns, so any basis of them would do.
# Without a large eps, the first step is a sign, which is flat or else magnifies rounding.
DECIDED = {"max_dim": 4, "refresh_every": 1, "eps": 0.5}
BY_PATH = {
    "learning_rate": ox.by_path({"*": ox.schedule("constant", value=0.01)}),
    "weight_decay": ox.by_path({}, default=ox.by_path({"*": 0.1})),
}
WINDOWS = ox.schedule("linear", init_value=2, end_value=1, transition_steps=1)
MOMENTUM = ox.schedule("linear", init_value=0.5, end_value=0.9, transition_steps=2)
SPIKE_WINDOW = 7
HALF = {"shape": (4, 256), "dtype": "bfloat16"}
INNER = ox.adahessian(**STEP)

CATALOGUE = {
    "adamw": Entry(ox.adamw, {**CLIPPED, "loss_scale": 2.0}, formulas.adamw),
    "adan": Entry(ox.adan, CLIPPED, formulas.adan),
    "adan-plain": Entry(ox.adan, {**STEP, "proximal": False}),
    "lamb": Entry(ox.lamb, CLIPPED, formulas.lamb, rate=0.02),
    "lamb-mindspore": Entry(ox.lamb, {**STEP, "convention": "mindspore"}),
    "ralars": Entry(ox.ralars, CLIPPED, formulas.ralars, rate=0.02),
    "adahessian": Entry(ox.adahessian, CLIPPED, formulas.adahessian, rate=1.0),
    "adahessian-mindspore": Entry(ox.adahessian, {**STEP, "convention": "mindspore", "hessian_power": 0.5}),
    "muon": Entry(ox.muon, CLIPPED, formulas.muon),
    "muon-neurons": Entry(ox.muon, {**STEP, "neuron_b2": 0.9, "scale": "spectral"}),
    "muon-parts": Entry(ox.muon, {**STEP, "splits": (1, 1), "adam_learning_rate": 0.02}, shape=(4, 16)),
    "soap": Entry(ox.soap, CLIPPED | DECIDED, formulas.soap),
    "sophia": Entry(ox.sophia, CLIPPED, formulas.sophia),
    "own_rule": Entry(own_rule, CLIPPED, formulas.own_rule),
    "matrix_rule": Entry(matrix_rule, CLIPPED, formulas.matrix_rule),
    "adamw-recipes": Entry(ox.adamw, {**STEP, "b1": MOMENTUM, "cautious_decay": True}),
    "sparse_adan": Entry(ox.sparse_adan, STEP),
    "scale_by_adam": Entry(ox.scale_by_adam, {}),
    "scale_by_rectified_adam": Entry(ox.scale_by_rectified_adam, {}),
    "scale_by_adan": Entry(ox.scale_by_adan, {}),
    "scale_by_muon": Entry(ox.scale_by_muon, {}),
    "scale_by_soap": Entry(ox.scale_by_soap, DECIDED),
    "scale_by_sophia": Entry(ox.scale_by_sophia, {}),
    "hutchinson_precondition": Entry(ox.hutchinson_precondition, {}),
    "scale_by_lamb_trust_ratio": Entry(ox.scale_by_lamb_trust_ratio, {}),
    "scale_by_lars_trust_ratio": Entry(ox.scale_by_lars_trust_ratio, {}),
    "add_decayed_weights": Entry(ox.add_decayed_weights, {"weight_decay": 0.1}),
    "scale_by_learning_rate": Entry(ox.scale_by_learning_rate, {"learning_rate": 0.01}),
    "scale_by_proximal_step": Entry(ox.scale_by_proximal_step, STEP),
    "clip_by_global_norm": Entry(ox.clip_by_global_norm, {"max_norm": 2.0}),
    "chain": Entry(_chain, {"learning_rate": 0.01}),
    "partition": Entry(_partition, {"learning_rate": 0.01}),
    "skip_nonfinite": Entry(functools.partial(ox.skip_nonfinite, INNER), {}),
    "with_dynamic_loss_scale": Entry(
        functools.partial(ox.with_dynamic_loss_scale, INNER), {"initial_scale": 2.0}
    ),
    "with_master_weights": Entry(functools.partial(ox.with_master_weights, INNER), {}, **HALF),
    "with_bfloat16_state": Entry(functools.partial(ox.with_bfloat16_state, INNER), {}),
    "with_8bit_state": Entry(functools.partial(ox.with_8bit_state, INNER), {}, shape=(4, 256)),
    "with_master_weights-24": Entry(functools.partial(ox.with_master_weights, INNER, bits=24), {}, **HALF),
    "with_stochastic_rounding": Entry(functools.partial(ox.with_stochastic_rounding, INNER), {}, **HALF),
    "accumulate": Entry(functools.partial(ox.accumulate, INNER), {"steps": 2}),
    "accumulate-scheduled": Entry(functools.partial(ox.accumulate, INNER, steps=WINDOWS), {}),
    "adamw-by-path": Entry(ox.adamw, BY_PATH),
    "skip_spikes": Entry(functools.partial(ox.skip_spikes, INNER), {"window": SPIKE_WINDOW}),
    "with_weight_average": Entry(functools.partial(ox.with_weight_average, INNER), {"decay": 0.9}),
    "freeze": Entry(functools.partial(ox.freeze, INNER), {"mask": False}),
}


def takes(name, argument):
    return argument in inspect.signature(CATALOGUE[name].factory).parameters


def accepted(name, **options):
    """Those of `options` that this factory has."""
    return {argument: value for argument, value in options.items() if takes(name, argument)}


def wraps(name):
    return getattr(CATALOGUE[name].factory, "args", ()) == (INNER,)


def build(name):
    return CATALOGUE[name].factory(**CATALOGUE[name].arguments)


OPTIMIZERS = tuple(name for name in CATALOGUE if "-" not in name and takes(name, "max_grad_norm"))
# These need each layer whole, and so must move it between devices.
MATRIX_METHODS = ("muon", "soap", "matrix_rule")
