"""Random nestings of wrappers and combinators, with random dtypes and bad steps, against float64."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_extras as ox
from support import nestings
from support.catalogue import CATALOGUE, OPTIMIZERS, accepted
from support.nestings import LAYERS

pytestmark = pytest.mark.usefixtures("quick_compilation")

SHAPES = {"bias": (3,), "kernel": (2, 3)}
GUARDS = ("skip_nonfinite", "skip_spikes", "with_dynamic_loss_scale")
RATE, CALLS = 0.25, 12
SEEDS = [seed if seed < 15 else pytest.param(seed, marks=pytest.mark.slow) for seed in range(120)]


def test_every_wrapper_has_a_model():
    wrappers = {name for name in ox.__all__ if name in CATALOGUE}
    wrappers = {name for name in wrappers if "tx" in inspect.signature(getattr(ox, name)).parameters}
    assert wrappers and wrappers <= set(LAYERS)


def draw_layers(generator):
    """Outermost first. There is one loss scale at most, and one partition of the frozen leaf."""
    names = list(generator.choice(list(LAYERS), generator.integers(2, 6)))
    once = [("with_dynamic_loss_scale",), ("partition", "optax.partition"), ("optax.MultiSteps",)]
    return [
        str(name)
        for index, name in enumerate(names)
        if not any(name in kind and set(kind) & set(names[:index]) for kind in once)
    ]


def build(name, layers, generator):
    options = {
        "learning_rate": RATE,
        "weight_decay": 0.1,
        "max_grad_norm": [None, 1.0][generator.integers(2)],
        # At Sophia's default, these curvatures make nearly every step a sign, which hides them.
        **accepted(name, rho=4.0),
    }
    tx = CATALOGUE[name].factory(**options)
    defaults = {key: p.default for key, p in inspect.signature(CATALOGUE[name].factory).parameters.items()}
    used = [*inspect.signature(CATALOGUE[name].formula).parameters, "b1", "b2", "eps", "eps_root"]
    models = [nestings.Optimizer(name, **{key: defaults[key] for key in used if key in defaults} | options)]
    for layer in reversed(layers):
        wrap, model = LAYERS[layer]
        tx = wrap(tx)
        models.append(model(models[-1]))
    return tx, models


def precedes(layers, first, second):
    return any(name in first and set(layers[index + 1 :]) & set(second) for index, name in enumerate(layers))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_nesting_follows_its_model(seed):
    generator = np.random.default_rng(seed)
    name, layers = OPTIMIZERS[seed % len(OPTIMIZERS)], draw_layers(generator)
    tx, models = build(name, layers, generator)
    dtype = jnp.dtype(generator.choice(["float32", "bfloat16", "float16"]))
    # optax's branches need updates of the gradients' dtype, and its sums never recover from a NaN.
    branching = {"optax.apply_if_finite", "optax.MultiSteps"} & set(layers)
    gradient_dtype = jnp.float32 if branching or generator.random() < 0.5 else dtype
    guards = [index for index, layer in enumerate(layers) if layer in GUARDS]
    may_fail = guards and "optax.MultiSteps" not in layers[: guards[0]]
    shapes = SHAPES | (
        {"frozen": (1,)} if any("partition" in layer or layer == "freeze" for layer in layers) else {}
    )

    def draw(dtype, offset=0):
        values = {key: offset + generator.uniform(-1, 1, shape) for key, shape in shapes.items()}
        return optax.tree.cast(jax.tree.map(jnp.asarray, values), dtype)

    def exact(tree):
        return None if tree is None else [np.asarray(tree[key], np.float64) for key in SHAPES]

    @jax.jit
    def step(params, state, grads, diag):
        scale = ox.get_loss_scale(state) if "with_dynamic_loss_scale" in layers else 1.0
        grads, diag = jax.tree.map(lambda leaf: (leaf * scale).astype(leaf.dtype), (grads, diag))
        updates, state = tx.update(grads, state, params, hessian_diag=diag)
        return optax.apply_updates(params, updates), state

    params = draw(dtype)
    deaf = layers[guards[0] :] if guards else []
    if precedes(deaf, ["optax.MultiSteps"], ["with_dynamic_loss_scale"]):
        with pytest.raises(ValueError, match="never back off"):
            tx.init(params)
        return
    state = tx.init(params)
    for _ in range(CALLS):
        grads, diag = draw(gradient_dtype), draw(jnp.float32, 2) if generator.random() < 0.7 else None
        if may_fail and generator.random() < 0.25:
            in_curvature = diag is not None and name in ("adahessian", "sophia") and generator.random() < 0.5
            broken = diag if in_curvature else grads
            broken["kernel"] = broken["kernel"].at[0, 0].set(float(generator.choice([np.nan, np.inf])))
        for model in models if dtype == jnp.float32 else ():
            model.weights = None  # A float32 parameter is its own master.
        before, expected = exact(params), models[-1].step(exact(params), exact(grads), exact(diag))
        params, state = step(params, state, grads, diag)
        for old, found, wanted in zip(before, exact(params), expected, strict=True):
            # One rounding of the weight and one of the update; bfloat16 moments add theirs to the step.
            allowed = float(jnp.finfo(dtype).eps) * (np.abs(wanted) + np.abs(wanted - old)) + 1e-5
            allowed += 0.03 * RATE * ("with_bfloat16_state" in layers and (wanted != old).any())
            # Each rounding to 24 bits adds up to a 256th of a gap, and these weights stay below 4.
            allowed += (
                ("with_master_weights-24" in layers) * float(jnp.finfo(dtype).eps) * 2 / 256 * CALLS**0.5
            )
            np.testing.assert_array_less(np.abs(found - wanted), allowed, f"{name} in {layers}, {dtype}")
    for model in models:
        if isinstance(model, nestings.Scale):
            assert ox.get_loss_scale(state) == model.scale, layers
