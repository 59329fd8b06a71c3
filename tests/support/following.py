"""Runs a nesting beside its float64 model, with bad steps and spikes, and compares every step."""

import inspect
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_extras as ox
from support import assert_identical, nestings
from support.catalogue import CATALOGUE, accepted
from support.layouts import shaped
from support.nestings import LAYERS

SHAPES = {"bias": (3,), "kernel": (2, 3)}
# Large enough for 8-bit blocks, and for the statistics of a rounding.
WIDE = {"wide": (32, 32)}
GUARDS = ("skip_nonfinite", "skip_spikes", "with_dynamic_loss_scale")
MASTERS = ("with_master_weights", "with_master_weights-24")
RATE, CALLS = 0.25, 12


def _by_columns(params, is_fused):
    """A model that uses each column of the kernel apart: in its result, or as a layer of its own."""
    columns = jnp.unstack(jnp.ones(2) @ params["kernel"] if is_fused else params["kernel"], axis=-1)
    hidden = sum(column.sum() * jnp.ones(32) for column in columns) + params["bias"].sum()
    return hidden @ params.get("wide", np.eye(32)) @ np.eye(32), params.get("frozen")


def _build(name, layers, shapes, generator):
    options = {
        "learning_rate": RATE,
        "weight_decay": 0.1,
        "max_grad_norm": [None, 1.0][generator.integers(2)],
        # At Sophia's default, these curvatures make nearly every step a sign, which hides them.
        **accepted(name, rho=4.0),
    }
    # In half of the nestings, the kernel's columns step apart, and Muon's bias has a rate of its own.
    parts = accepted(name, splits=ox.by_path({"kernel": 3}), adam_learning_rate=RATE / 2)
    parts = (parts or accepted(name, stacked=ox.by_path({"kernel": (1,)}))) if len(layers) % 2 else {}
    given = dict(parts)
    if parts and len(layers) == 3:  # A layout finds the stack, but no splits into single outputs.
        given.pop("stacked", None)
        given["layout"] = ox.trace_layout(_by_columns, shaped(shapes), "splits" in parts)
    tx = CATALOGUE[name].factory(**options, **given)
    defaults = {key: p.default for key, p in inspect.signature(CATALOGUE[name].factory).parameters.items()}
    used = [*inspect.signature(CATALOGUE[name].formula).parameters, "b1", "b2", "eps", "eps_root"]
    models = [
        nestings.Optimizer(name, parts, **{key: defaults[key] for key in used if key in defaults} | options)
    ]
    for layer in reversed(layers):
        wrap, model = LAYERS[layer]
        tx = wrap(tx)
        models.append(model(models[-1]))
    return tx, models


def _precedes(layers, first, second):
    return any(name in first and set(layers[index + 1 :]) & set(second) for index, name in enumerate(layers))


def _calls(name, layers, shapes, dtype, generator):
    """The gradient and the curvature of each call."""
    # optax's branches need updates of the gradients' dtype, and its sums never recover from a NaN.
    branching = {"optax.apply_if_finite", "optax.MultiSteps"} & set(layers)
    dtype = jnp.float32 if branching or generator.random() < 0.5 else dtype
    guards = [index for index, layer in enumerate(layers) if layer in GUARDS]
    bad = generator.choice(CALLS - 2, 3) if guards and "optax.MultiSteps" not in layers[: guards[0]] else ()
    # Calls with and without curvature are two programs, which only an optimizer that reads it is worth.
    is_curved = name in ("adahessian", "sophia")
    with_curvature = 0.7 if is_curved else generator.integers(2)
    for call in range(CALLS):
        size = 8 if "skip_spikes" in layers and call == CALLS - 2 else 1
        # The models do not see the frozen leaf, so it must add next to nothing to a guard's norm.
        grads = {
            k: generator.uniform(-size, size, s) * (1e-3 if k == "frozen" else 1) for k, s in shapes.items()
        }
        diag = (
            {k: generator.uniform(1, 3, s) for k, s in shapes.items()}
            if generator.random() < with_curvature
            else None
        )
        if call in bad:
            in_curvature = diag is not None and is_curved and generator.random() < 0.5
            (diag if in_curvature else grads)["kernel"][0, 0] = generator.choice([np.nan, np.inf])
        yield _cast(grads, dtype), _cast(diag, np.float32)


def _cast(tree, dtype):
    return jax.tree.map(lambda leaf: leaf.astype(dtype), tree)


def _exact(tree):
    return None if tree is None else [np.asarray(tree[key], float) for key in SHAPES | WIDE if key in tree]


def _allowed(layers, dtype, old, wanted):
    """One rounding of the weight and one of the update; bfloat16 moments add theirs to the step."""
    allowed = float(jnp.finfo(dtype).eps) * (np.abs(wanted) + np.abs(wanted - old)) + 1e-5
    allowed += 0.03 * RATE * ("with_bfloat16_state" in layers and (wanted != old).any())
    # Each rounding to 24 bits adds up to a 256th of a gap, and these weights stay below 4.
    return allowed + ("with_master_weights-24" in layers) * float(jnp.finfo(dtype).eps) * 2 / 256 * CALLS**0.5


def _check_rounding(layers, dtype, found, wanted, master):
    """The allowance for a half-precision weight is so wide that it would pass without its format."""
    formats = [layer for layer in layers if layer in (*MASTERS, "with_stochastic_rounding")]
    if dtype == np.float32 or not formats or {"with_8bit_state", "with_bfloat16_state"} & set(layers):
        return
    gaps = 2.0 ** np.floor(np.log2(np.abs(wanted))) * float(jnp.finfo(dtype).eps)
    if formats[0] in MASTERS:  # Rounding to the nearest would give a quarter of a gap.
        assert np.median(np.abs(master - wanted) / gaps) < 0.05, layers
    else:  # A quarter of them go to the further neighbour.
        assert 0.15 < np.mean(np.abs(found - wanted) / gaps > 0.5) < 0.35, layers


def assert_follows_its_model(name, layers, dtype, generator):
    """`layers` wrap the optimizer `name`, outermost first. Gives the models, or nothing if it is refused."""
    dtype = jnp.dtype(dtype)
    is_rounded = {*MASTERS, "with_stochastic_rounding"} & set(layers) and dtype != np.float32
    shapes = SHAPES | (WIDE if is_rounded or "with_8bit_state" in layers else {})
    shapes |= {"frozen": (1,)} if any("partition" in layer or layer == "freeze" for layer in layers) else {}
    tx, models = _build(name, layers, shapes, generator)
    params = first = _cast({key: generator.uniform(-1, 1, shape) for key, shape in shapes.items()}, dtype)
    guarded = list(itertools.dropwhile(lambda layer: layer not in GUARDS, layers))
    refusals = [
        layer
        for layer, model in zip(layers, models[::-1], strict=False)
        if _precedes(layers, [layer], model.refuses)
    ]
    refusals += ["never back off"] * _precedes(guarded, ["optax.MultiSteps"], ["with_dynamic_loss_scale"])
    if refusals:
        with pytest.raises(ValueError, match="|".join(refusals)):
            tx.init(params)
        return []

    @jax.jit
    def step(params, state, grads, diag):
        scale = ox.get_loss_scale(state) if "with_dynamic_loss_scale" in layers else 1.0
        grads, diag = jax.tree.map(lambda leaf: (leaf * scale).astype(leaf.dtype), (grads, diag))
        updates, state = tx.update(grads, state, params, hessian_diag=diag)
        params = optax.apply_updates(params, updates)
        return params, state, ox.get_master_weights(state, params)

    state, label = tx.init(params), f"{name} in {layers}, {dtype}"
    for grads, diag in _calls(name, layers, shapes, dtype, generator):
        for model in models if dtype == np.float32 else ():
            model.weights = None  # A float32 parameter is its own master.
        before, expected = _exact(params), models[-1].step(_exact(params), _exact(grads), _exact(diag))
        params, state, masters = step(params, state, grads, diag)
        for key, old, found, wanted in zip(shapes, before, _exact(params), expected, strict=False):
            error, allowed = np.abs(found - wanted), _allowed(layers, dtype, old, wanted)
            if key not in WIDE:
                np.testing.assert_array_less(error, allowed, label)
                continue
            # Single elements may be far off: in 8 bits, and where a step is a sign that rounding decides.
            noise = (0.15 if "with_8bit_state" in layers else 0.01) * np.linalg.norm(wanted - old)
            assert np.linalg.norm(error) < np.linalg.norm(allowed) + noise, label
            if (wanted != old).all():
                _check_rounding(layers, dtype, found, wanted, _exact(masters)[-1])
            for model in models:  # So that the noise does not add up.
                if getattr(model, "weights", None):
                    model.weights[-1] = _exact(masters)[-1]
    _check_the_end(layers, dtype, models, state, params)
    assert_identical(params.get("frozen"), first.get("frozen"))
    return models


def _check_the_end(layers, dtype, models, state, params):
    spikes = sum(getattr(model, "spikes", 0) for model in models)
    assert sum(n for key, n in ox.diagnostics(state).items() if "skipped_spikes" in key) == spikes, layers
    for layer, model in zip(layers, reversed(models), strict=False):
        for found, wanted in model.readings(state, params) if layers.count(layer) == 1 else ():
            allowed = 2 * _allowed(layers, dtype, 0, np.max(np.abs(wanted), keepdims=True))
            assert (np.abs(found - wanted) < allowed).all(), layers
