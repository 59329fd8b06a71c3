"""With a constant gradient, a moment's corrected value is that gradient at any decay rate."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import optax_extras as ox
from support import assert_close, assert_identical

PARAMS = {"bias": jnp.ones(2), "kernel": jnp.ones((2, 2))}
ADAM, OTHER = ox.adamw(1.0), ox.adamw(1.0, 0.5, 0.8)
LABELS = {"bias": "long name", "kernel": "z"}
RISING = optax.linear_schedule(0.5, 0.9, 10)


def run(tx, calls, state=None):
    """The last updates and the state."""

    def step(state, _):
        extra = {"hessian_diag": PARAMS}
        return optax.with_extra_args_support(tx).update(PARAMS, state, PARAMS, **extra)[::-1]

    state, updates = jax.lax.scan(step, tx.init(PARAMS) if state is None else state, length=calls)
    return jax.tree.map(lambda each: each[-1], updates), state


PAIRS = {
    "muon": (ADAM, ox.muon(1.0)),
    "radam": (ox.lamb(1.0, 0.5, 0.8), ox.scale_by_rectified_adam()),
    "adan": (ox.adan(1.0), ox.sparse_adan(1.0, 0.5, 0.6, 0.7)),
    "adahessian": (ox.adahessian(1.0), ox.adahessian(1.0, 0.5, 0.8)),
    "soap": (ox.soap(1.0, max_dim=1), ox.soap(1.0, 0.5, 0.8, max_dim=1)),
    "groups": (
        ox.partition({"long name": ADAM, "z": OTHER}, LABELS),
        optax.partition({"z": ADAM, "long name": OTHER}, LABELS),
    ),
    "optax": (optax.chain(optax.clip(9), optax.adamw(1.0)), optax.chain(optax.clip(9), OTHER)),
    "wrapped": (optax.MultiSteps(optax.adam(1.0), 1), ox.skip_nonfinite(OTHER)),
    "injected": (optax.inject_hyperparams(optax.adam)(1.0, b2=0.99), OTHER),
}


@pytest.mark.parametrize("name", PAIRS)
def test_the_next_step_is_that_of_a_run_that_always_had_the_new_rates(name):
    old, new = PAIRS[name]
    source = TrainState(6, None, PARAMS, old, run(old, 6)[1])
    moved, stayed = run(new, 1, ox.migrate(source, new, PARAMS))[0], run(new, 7)[0]
    assert_close(moved, stayed, 1e-3)


def test_an_nnx_optimizer_brings_its_rates():
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    optimizer, tx = nnx.Optimizer(model, ADAM, wrt=nnx.Param), ox.muon(1.0)
    optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model)))
    adam = ox.migrate({"opt_state": optimizer, "params": nnx.state(model)}, tx, model)[1][2]
    np.testing.assert_allclose(adam.nu["bias"][...], 1 - 0.95, rtol=1e-5)


def test_momentum_is_rescaled_only_for_a_stage_that_corrects_it():
    source = {"opt_state": run(ADAM, 6)[1], "tx": ADAM}
    assert_close(ox.migrate(source, ox.muon(1.0), PARAMS)[1][0].mu["kernel"], jnp.full((2, 2), 1 - 0.9**6))
    source = {"opt_state": run(ox.sophia(1.0), 6)[1][1], "tx": ox.sophia(1.0)}
    moved = ox.migrate(source, ox.adahessian(1.0), PARAMS)[1]
    assert_close(moved.mu["bias"], jnp.full(2, 1 - 0.9**6))


@pytest.mark.parametrize("make", [ox.adamw, optax.inject_hyperparams(optax.adam)], ids=["ours", "injected"])
def test_a_scheduled_rate_counts_with_its_last_value(make):
    old = make(1.0, b2=RISING)
    source = {"opt_state": run(old, 6)[1], "tx": old}
    assert_identical(ox.migrate(source, old, PARAMS), source["opt_state"])
    was, now = (
        optax.tree.get(state, "nu")["bias"]
        for state in (source["opt_state"], ox.migrate(source, ADAM, PARAMS))
    )
    assert_close(now / (1 - 0.999**6), was / (1 - 0.7**6))


def test_8_bit_moments_are_rescaled_too():
    params, old = jnp.ones(4096), ox.with_8bit_state(ADAM)
    source = {"opt_state": jax.jit(old.update)(params, old.init(params), params)[1], "tx": old}
    moved = ox.migrate(ox.migrate(source, ox.with_8bit_state(OTHER), params), OTHER, params)
    np.testing.assert_allclose(optax.tree.get(moved, "nu"), 1 - 0.8, rtol=1e-3)


@pytest.mark.parametrize("make", [optax.adamax, optax.yogi, optax.contrib.adopt])
def test_a_known_lookalike_of_adam_is_refused(make):
    old = make(1.0)
    source = {"opt_state": old.init(PARAMS), "tx": old}
    with pytest.raises(ValueError, match=f"{make.__name__}'s in `source`"):
        ox.migrate(source, ADAM, PARAMS)
    assert_identical(ox.migrate(source, ox.skip_nonfinite(old), PARAMS).inner_state, source["opt_state"])
