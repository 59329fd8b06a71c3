"""What a device's own compiler and arithmetic could get wrong. Each check gives a figure and its limit."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_extras as ox
from benchmarks.report import records


class Check(NamedTuple):
    name: str
    measure: Callable[[], float]
    limit: float


def _normal(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def _distance(found: Any, expected: Any) -> float:
    found, expected = np.asarray(found, float), np.asarray(expected, float)
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def _replayed(name: str, in_full: bool) -> float:
    options = {"ns_dtype": "float32"} if in_full and "muon" in name else {}
    with jax.default_matmul_precision("highest" if in_full else None):
        return records.replay(name, jnp.float32, **options)[0]


def default_limit(name: str, platform: str) -> float | None:
    """Only Muon and SOAP have products. Muon's limit is that of the record which was made in bfloat16.

    A TPU iterates in bfloat16. Polar Express magnifies that rounding more, so that the authors' own form of
    the iteration ends 0.036 from the record `muon_splits`.
    """
    if (name, platform) == ("muon_splits", "tpu"):
        return 3.6e-2
    return 2e-2 if "muon" in name else 1e-3 if "soap" in name else None


def replays(short: bool) -> Iterator[Check]:
    for name in ("adamw_torch", "muon_authors", "soap_authors") if short else records.NAMES:
        yield Check(f"`{name}`", functools.partial(_replayed, name, True), records.float32_limit(name))
        if limit := default_limit(name, jax.default_backend()):
            yield Check(
                f"`{name}`, in the default precision", functools.partial(_replayed, name, False), limit
            )


def _largest_singular_value(height: int) -> float:
    left, right = (np.linalg.qr(_normal(0, rows, height))[0] for rows in (height, 4 * height))
    spectra = [np.logspace(0, -4, height), np.arange(height) < 4]
    gradients = np.array(
        [size * (left * s) @ right.T for s in spectra for size in (1e-20, 1, 1e30)], np.float32
    )
    tx = ox.scale_by_muon(eps=0.0, scale="spectral", input_axes=(1,), stacked=1)
    steps = jax.jit(tx.update)(gradients, tx.init(gradients))[0]
    return float(np.linalg.norm(np.asarray(steps), 2, (1, 2)).max())


def _rotation_error(size: int) -> float:
    """SOAP's first momentum is a rotated gradient, which NumPy computes again from the stored bases."""
    tx, (first, second) = ox.scale_by_soap(b1=0.0), _normal(0, 2, size, size)
    update = jax.jit(tx.update)
    state = update(second, update(first, tx.init(first))[1])[1]
    left, right = (np.asarray(basis, float) for basis in jax.tree.leaves(state.bases))
    return _distance(state.rotated_mu, left.T @ second @ right)


def _departure(state: Any) -> float:
    bases = [np.asarray(basis, float) for basis in jax.tree.leaves(state.bases)]
    return float(np.max([np.abs(q.mT @ q - np.eye(q.shape[-1])).max() for q in bases]))


def _departure_on_uneven_rows(size: int) -> float:
    """Of the first bases and of refreshed ones, for four layers whose rows' sizes span 17 decades."""
    tx = ox.scale_by_soap(refresh_every=1, stacked=1)
    gradient = _normal(0, 4, size, 64) * np.logspace(0, -17, size, dtype=np.float32)[:, None]
    update = jax.jit(tx.update)
    first = update(gradient, tx.init(gradient))[1]
    return float(np.max([_departure(first), _departure(update(gradient, first)[1])]))


def departure_from_orthonormal(compiled: Callable[..., Any] = jax.jit) -> float:
    """The most that `QᵀQ` departs from the identity, for a table whose rare rows have tiny Gram entries."""
    tx, random, worst = ox.scale_by_soap(b2=0.5, refresh_every=5), np.random.default_rng(0), 0.0
    state, update = tx.init(jnp.zeros((256, 32))), compiled(tx.update)
    for _ in range(150):
        gradient = np.zeros((256, 32), np.float32)
        np.add.at(gradient, np.minimum(random.zipf(1.5, 16), 256) - 1, random.standard_normal((16, 32)))
        state = update(gradient, state)[1]
        worst = np.maximum(worst, _departure(state))
    return float(worst)


def _sharded_error(tx: optax.GradientTransformation, width: int) -> float:
    """Three steps of stacked layers with their rows split over all the devices, against those on one."""
    mesh = jax.make_mesh((jax.device_count(),), ("x",), (jax.sharding.AxisType.Auto,))
    width += -width % mesh.size
    # Well-separated singular values, or SOAP's bases would be arbitrary.
    left, right = (np.linalg.qr(_normal(seed, 2, width, width))[0] for seed in range(2))
    first = (left * np.linspace(1, 8, width, dtype=np.float32)) @ right
    gradients = [first, *(first + 0.1 * _normal(2, 2, *first.shape))]

    def last_update(sharding: jax.sharding.Sharding) -> jax.Array:
        state, update = jax.jit(tx.init)(jax.device_put(first, sharding)), jax.jit(tx.update)
        for gradient in jax.device_put(gradients, sharding):
            updates, state = update(gradient, state)
        return updates

    alone = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    return _distance(last_update(jax.NamedSharding(mesh, jax.P(None, "x"))), last_update(alone))


def on_all_devices(short: bool) -> Iterator[Check]:
    width = 32 if short else 512  # A TPU decomposes a matrix of more than 256 rows in another way.
    muon, soap = ox.scale_by_muon(stacked=1), ox.scale_by_soap(eps=0.1, refresh_every=1, stacked=1)
    for name, tx in {"Muon": muon, "SOAP": soap}.items():
        yield Check(name, functools.partial(_sharded_error, tx, width), 2e-2)


def _drift_error(wrap: Callable[..., Any]) -> float:
    """Each step is a tenth of the gap between two bfloat16 weights, so plain rounding loses them all."""
    start, gradient = jnp.full((64, 256), 1.5, jnp.bfloat16), jnp.ones((64, 256), jnp.bfloat16)

    def moved(tx: optax.GradientTransformation, params: jax.Array) -> float:
        def step(carry: Any, _: None) -> Any:
            updates, state = tx.update(gradient * jnp.linspace(1, 2, 256), carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), state), None

        return 1.5 - np.asarray(jax.lax.scan(step, (params, tx.init(params)), length=200)[0][0], float).mean()

    tx = ox.adamw(2**-7 / 10)
    return _distance(moved(wrap(tx), start), moved(tx, start.astype(np.float32)))


def _changed_by_a_skip(tx: optax.GradientTransformation) -> float:
    """The number of elements in the weights and the optimizer state that an infinite gradient changes."""
    tx = ox.skip_nonfinite(ox.with_master_weights(ox.with_8bit_state(tx), bits=24))

    @jax.jit
    def step(params: jax.Array, state: Any, gradient: jax.Array) -> Any:
        updates, state = tx.update(gradient, state, params)
        return optax.apply_updates(params, updates), state

    params, gradient = jnp.asarray(_normal(0, 2, 64, 64), jnp.bfloat16)
    bad = gradient.at[3, 5].set(np.inf)
    before = step(*step(*step(params, tx.init(params), bad), gradient), gradient)
    after = step(*before, bad)
    pairs = zip(*(jax.tree.leaves((w, state.inner_state)) for w, state in (before, after)), strict=True)
    return sum(int(np.sum(np.asarray(old) != np.asarray(new))) for old, new in pairs)


def arithmetic(short: bool) -> Iterator[Check]:
    size = 32 if short else 512
    yield Check(
        "Muon: the largest singular value on hard gradients", lambda: _largest_singular_value(size), 1.26
    )
    yield Check("SOAP: the relative error of a rotation", lambda: _rotation_error(size), 1e-4)
    yield Check("SOAP: how far a sparse table's bases are from orthonormal", departure_from_orthonormal, 1e-4)
    yield Check(
        "SOAP: the same for rows of very different sizes", lambda: _departure_on_uneven_rows(size), 1e-4
    )
    formats = {
        "24-bit weights and 8-bit moments": lambda tx: ox.with_master_weights(
            ox.with_8bit_state(tx), bits=24
        ),
        "stochastic rounding and bfloat16 moments": lambda tx: ox.with_stochastic_rounding(
            ox.with_bfloat16_state(tx)
        ),
    }
    for name, wrap in formats.items():
        yield Check(
            f"The relative bias of small steps with {name}", functools.partial(_drift_error, wrap), 0.02
        )
    for name in ("muon",) if short else ("adamw", "muon", "soap"):
        measure = functools.partial(_changed_by_a_skip, getattr(ox, name)(0.1))
        yield Check(f"Elements that a skipped step of `{name}` changes, in the 7-byte recipe", measure, 0)
