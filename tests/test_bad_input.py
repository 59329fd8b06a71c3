import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_extras as ox
from support import first_update
from support.catalogue import CATALOGUE, OPTIMIZERS, build

pytestmark = pytest.mark.cheap

NEVER_A_NUMBER = [float("nan"), -0.1, "1e-3", (0.9, 0.999), True, 1j, np.ones(2)]
BAD = {
    **{name: [1, 1.5, None, *NEVER_A_NUMBER] for name in ("b1", "b2", "b3", "adam_b1", "adam_b2")},
    "neuron_b2": [1, *NEVER_A_NUMBER],
    **{name: [float("inf"), None, *NEVER_A_NUMBER] for name in ("eps", "eps_root", "adam_eps", "rho")},
    **{
        name: [float("inf"), None, (0.9, "x"), *(bad for bad in NEVER_A_NUMBER if not isinstance(bad, tuple))]
        for name in ("learning_rate", "weight_decay")
    },
    **{
        name: [0, *NEVER_A_NUMBER]
        for name in ("max_norm", "max_grad_norm", "loss_scale", "max_ratio", "initial_scale")
    },
    **{
        name: ["yes", 1, None]
        for name in ("proximal", "nesterov", "adam_nesterov", "lazy", "weighted", "force_adaptive_momentum")
    },
    **{
        name: [0, -1, 2.5, True, "2"]
        for name in ("block_size", "steps", "growth_interval", "ns_steps", "refresh_every", "max_dim")
    },
    **{name: ["kernel", 0.5, {"a": 2}, ox.by_path({"*": "no"})] for name in ("mask", "trust_ratio_mask")},
    "window": [1, 0, 2.5, True, "8", 10**7],
    "factor": [0, *NEVER_A_NUMBER],
    "decay": [1, None, *NEVER_A_NUMBER],
    "axis_name": [3, ("x", 0)],
    "min_ratio": [-1, 11.0],
    "scale_clip": [3.0, (3.0, 1.0), (-1.0, 1.0), (1.0, 2.0, 3.0)],
    "bits": [16, 0, 24.5, "24", None, True, np.ones(2)],
    "threshold": [3.0, float("nan")],
    "hessian_power": [-0.5, 1.5],
    "convention": ["torch", None],
    "mu_dtype": [jnp.int32, "half-ish"],
    "stacked": [-1, 1.5, "yes"],
    "average_axes": ["keras", (0.5,), True],
    "input_axes": ["keras", (0.5,), True],
    "ns_dtype": [jnp.int32, jnp.complex64, jnp.float8_e4m3fn],
    "coefficients": [
        "keller",
        None,
        3,
        (1, 2, 3),
        [],
        [(1, 2)],
        [(1, 2, 3), (1, 2)],
        [(1, 2, np.nan)],
        ["123"],
    ],
    "scale": ["rms", None, 0.2],
    "shard_axes": [3, (1, 2)],
    "growth_factor": [0.5],
    "backoff_factor": [0, 2.0],
    "min_scale": [0, 4.0],
    "max_scale": [1.0, float("inf")],
}


@pytest.mark.parametrize("name", [name for name in CATALOGUE if name not in ("chain", "partition")])
def test_every_argument_refuses_bad_values_by_name(name):
    factory, arguments, *_ = CATALOGUE[name]
    for argument in inspect.signature(factory).parameters:
        any_number = name.endswith("_rule") and argument == "b1"
        for value in [float("nan"), "0.9", None, True] if any_number else BAD.get(argument, [object()]):
            with pytest.raises((TypeError, ValueError), match=rf"(?s)^{name.split('-')[0]}: .*`{argument}"):
                factory(**arguments | {argument: value})


@pytest.mark.parametrize("wrapper", [ox.skip_nonfinite, ox.with_master_weights, ox.with_bfloat16_state])
def test_wrappers_refuse_a_factory_in_place_of_a_transformation(wrapper):
    with pytest.raises(TypeError, match="`tx` must be"):
        wrapper(ox.adamw)


@pytest.mark.parametrize("name", CATALOGUE)
def test_a_gradient_that_would_broadcast_names_its_leaf(name):
    with pytest.raises(ValueError, match=r"'layer/w'.*\(3, 1\).*\(3,\)"):
        first_update(
            build(name), {"layer": {"w": jnp.ones(3)}}, {"layer": {"w": jnp.ones((3, 1))}}, hessian_diag=None
        )


def test_the_state_catches_a_wrong_shape_without_params():
    tx = ox.scale_by_adam()
    with pytest.raises(ValueError, match="'w'"):
        tx.update({"w": jnp.ones((3, 1))}, tx.init({"w": jnp.ones(3)}))


def test_different_trees_name_the_odd_leaves():
    with pytest.raises(ValueError, match="Only one has: b, c"):
        first_update(ox.adamw(1.0), {"a": 1.0, "b": 1.0}, {"a": 1.0, "c": 1.0})


def test_a_leaf_that_is_no_array_is_named():
    with pytest.raises(TypeError, match="'activation'"):
        ox.adamw(1.0).init({"activation": jax.nn.relu})


@pytest.mark.parametrize(
    "tx", [ox.lamb(1.0), ox.adan(1.0, weight_decay=0.1), ox.with_master_weights(optax.sgd(1.0))]
)
def test_missing_params(tx):
    with pytest.raises(ValueError, match="`params` is needed"):
        tx.update(1.0, tx.init(1.0))


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_injected_hyperparameters_must_not_be_half_precision(name, dtype):
    params, factory = jnp.ones(2, dtype), CATALOGUE[name].factory
    with pytest.raises(TypeError, match="hyperparam_dtype"):
        optax.inject_hyperparams(factory)(0.5).init(params)
    tx = optax.inject_hyperparams(factory, hyperparam_dtype=jnp.float32)(0.5)
    assert np.isfinite(first_update(tx, params, params, hessian_diag=params).astype(float)).all()


@pytest.mark.parametrize(
    ("factory", "argument", "value"),
    [(ox.lamb, "stacked", 1), (ox.adahessian, "block_size", 2), (ox.adamw, "mu_dtype", jnp.bfloat16)],
)
def test_injected_structure_asks_for_static_args(factory, argument, value):
    params = jnp.ones((2, 2))

    def step(tx):
        return jax.jit(tx.update)(params, tx.init(params), params, hessian_diag=params)[0]

    with pytest.raises(TypeError, match=f"static_args=.*{argument}"):
        step(optax.inject_hyperparams(factory)(0.5, **{argument: value}))
    assert (step(optax.inject_hyperparams(factory, static_args=argument)(0.5, **{argument: value})) < 0).all()


def test_a_real_mu_dtype_never_drops_an_imaginary_part():
    with pytest.raises(TypeError, match="mu_dtype"):
        first_update(ox.adamw(1.0, mu_dtype=jnp.bfloat16), 1j, 1j)


@pytest.mark.parametrize(
    "tx",
    [
        ox.adamw(0.1, max_grad_norm=1.0),
        ox.lamb(0.1),
        ox.adan(0.1),
        ox.skip_nonfinite(ox.adamw(0.1)),
        ox.scale_by_adam(),
    ],
)
@pytest.mark.parametrize("state", [ox.adamw(0.1).init, lambda _: {"0": {}}, lambda _: None])
def test_the_state_of_another_optimizer_is_named(tx, state):
    with pytest.raises(ValueError, match=r"`state` must be .*State.*other options or wrappers"):
        tx.update(1.0, state(1.0), 1.0)


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit])
@pytest.mark.parametrize("tx", [ox.adamw(1.0), ox.clip_by_global_norm(1.0), ox.accumulate(optax.sgd(1.0), 1)])
def test_an_integer_gradient_needs_params_to_say_what_it_is(outer, tx):
    with pytest.raises(TypeError, match=r"'w' is of integers.*`params`"):
        outer(tx.update)({"w": 2}, tx.init({"w": 1.0}))
    assert abs(outer(tx.update)({"w": 2}, tx.init({"w": 1.0}), {"w": 1.0})[0]["w"]) > 0.99
