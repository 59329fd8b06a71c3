"""Small helpers that the tests share."""

import collections
import itertools
import os
import subprocess
import sys
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_extras as ox

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"


def pairwise(**options):
    """Parametrizes a test with cases in which every two values of different options meet, but not all."""
    cases = list(itertools.product(*(range(len(values)) for values in options.values())))
    pairs = {case: set(itertools.combinations(enumerate(case), 2)) for case in cases}
    unmet, chosen = set().union(*pairs.values()), []
    while unmet:
        # Among equals, the one whose values have been used least.
        used = collections.Counter(value for case in chosen for value in enumerate(case))
        chosen.append(max(cases, key=lambda c: (len(pairs[c] & unmet), -sum(used[v] for v in enumerate(c)))))
        unmet -= pairs[chosen[-1]]
    values = [list(each) for each in options.values()]
    return pytest.mark.parametrize(
        list(options), [list(map(list.__getitem__, values, c)) for c in sorted(chosen)]
    )


def random_tree(seed, shapes=None, dtype=jnp.float32):
    generator = np.random.default_rng(seed)
    shapes = shapes or {"dense": {"kernel": (4, 8), "bias": (8,)}}
    draw = lambda shape: jnp.asarray(generator.standard_normal(shape), dtype)  # noqa: E731
    return jax.tree.map(draw, shapes, is_leaf=lambda node: isinstance(node, tuple))


def curvature_like(grads):
    """A stand-in estimate that is well away from zero."""
    return jax.tree.map(lambda g: jnp.abs(g) + 1, grads)


def stepper(tx):
    """`(params, state, grads) -> (params, state)`, with curvature for whatever needs it."""

    def step(params, state, grads):
        updates, state = tx.update(grads, state, params, hessian_diag=curvature_like(grads))
        return optax.apply_updates(params, updates), state

    return step


def train(tx, params, gradients, state=None):
    state, step = tx.init(params) if state is None else state, jax.jit(stepper(tx))
    for grads in gradients:
        params, state = step(params, state, grads)
    return params, state


def against_the_clip(diag, grads, max_norm):
    """The curvature that a clip scales to `diag`. Stored records are from a clip that left it alone."""
    return optax.tree.scale(jnp.maximum(optax.tree.norm(grads) / max_norm, 1), diag)


def first_update(tx, params, grads, **extra):
    return tx.update(grads, tx.init(params), params, **extra)[0]


def repeat(tx, params, grads, steps):
    start = params, tx.init(params)
    return jax.lax.scan(lambda carry, _: (stepper(tx)(*carry, grads), None), start, length=steps)[0]


def assert_close(actual, expected, rtol=1e-5, atol=1e-6):
    """In double precision whatever the dtypes, and with NaN unequal to itself."""
    actual, expected = jax.tree.map(lambda leaf: np.asarray(leaf, complex), (actual, expected))
    assert not any(np.isnan(leaf).any() for leaf in jax.tree.leaves(actual)), actual
    chex.assert_trees_all_close(actual, expected, rtol=rtol, atol=atol)


def assert_identical(actual, expected):
    actual, expected = jax.tree.map(np.asarray, (actual, expected))
    chex.assert_trees_all_equal_shapes_and_dtypes(actual, expected)
    chex.assert_trees_all_equal(
        *jax.tree.map(lambda x: np.frombuffer(x.tobytes(), np.uint8), (actual, expected))
    )


def types(tree):
    return jax.tree.map(jax.typeof, tree)


def cpu_mesh(shape=(4,), names=("x",), kind="Auto"):
    kinds = (getattr(jax.sharding.AxisType, kind),) * len(names)
    return jax.make_mesh(shape, names, kinds, devices=jax.devices("cpu")[: np.prod(shape)])


def place(tree, mesh, specs):
    return jax.device_put(tree, jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs))


def state_specs(tx, params, specs):
    def is_hidden(node):
        return isinstance(node, optax.MaskedNode)

    return optax.tree.map_params(
        tx,
        lambda moment, spec: moment if is_hidden(moment) else spec,
        jax.eval_shape(tx.init, params),
        specs,
        transform_non_params=lambda _: jax.P(),
        is_leaf=is_hidden,
    )


def mixed_precision(tx):
    """Every wrapper, in the recommended order."""
    return ox.with_dynamic_loss_scale(
        ox.accumulate(ox.with_master_weights(ox.with_bfloat16_state(tx)), 2), 4.0
    )


def seven_bytes(tx, **options):
    return ox.with_master_weights(ox.with_8bit_state(tx, **options), bits=24)


def six_bytes(tx, **options):
    return ox.with_stochastic_rounding(ox.with_8bit_state(tx, **options))


def bytes_each(state, params):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state)) / optax.tree.size(params)


def distance(actual, expected):
    """The norm of the difference, as a share of that of `expected`."""
    actual, expected = (
        np.concatenate([np.asarray(leaf, float).ravel() for leaf in jax.tree.leaves(tree)])
        for tree in (actual, expected)
    )
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def start_python(*arguments, cwd=ROOT):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)], cwd=cwd, env=environment, text=True, **pipes
    )


def finish(process):
    """The exit status and both outputs. The process is stopped whatever happens."""
    with process:
        try:
            output, errors = process.communicate(timeout=300)
        finally:
            process.kill()
    return process.returncode, output, errors


def run_python(*arguments, cwd=ROOT):
    status, output, errors = finish(start_python(*arguments, cwd=cwd))
    assert status == 0, errors
    return output
