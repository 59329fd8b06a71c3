"""A lazy step on 2,048 rows of an embedding table."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

import optax_extras as ox
from benchmarks.speed.optimizers import OPTIONS, timed_step
from benchmarks.speed.timing import Row, Timed, against, compile_step, interleave
from benchmarks.speed.trees import filled

ROWS, WIDTH, LISTED = 500_000, 64, 2048
_OURS, _PEER = ox.sparse_adan(**OPTIONS), optax.adan(**OPTIONS)


def _table(rows: int, seed: int = 0) -> jax.Array:
    return filled({"table": (rows, WIDTH)}, "float32", seed)["table"]


def _ours(table: jax.Array, state: Any, rows: jax.Array, values: jax.Array) -> Any:
    updates, state = _OURS.update(ox.SparseRows(rows, values), state, table)
    return ox.apply_updates(table, updates), state


def _by_hand(table: jax.Array, state: Any, rows: jax.Array, values: jax.Array) -> Any:
    """optax's Adan on the listed rows alone: sum the repeated ones, gather, step and scatter."""
    rows, places = jnp.unique(rows, return_inverse=True, size=LISTED, fill_value=len(table))
    weights, moments = jax.tree.map(lambda x: x[rows] if x.ndim else x, (table, state))
    updates, moments = _PEER.update(jax.ops.segment_sum(values, places, LISTED), moments, weights)
    # The rows are read before any is written, so that the compiler need not copy a table.
    new = jax.lax.optimization_barrier((weights + updates, moments))
    return jax.tree.map(lambda x, part: x.at[rows].set(part) if x.ndim else part, (table, state), new)


def _lazy(rows: int, tx: optax.GradientTransformation = _OURS, update: Any = _ours) -> Timed:
    def step(carry: Any, values: jax.Array) -> Any:
        key, row_key = jax.random.split(carry[2])  # New rows at every step, or they would stay in the cache.
        return *update(*carry[:2], jax.random.randint(row_key, (LISTED,), 0, rows), values), key

    table = _table(rows)
    return compile_step(step, (table, tx.init(table), jax.random.key(0)), _table(LISTED, 1))


def measure(repeats: int) -> Iterator[Row]:
    small, large = "lazy, 500,000 rows", "lazy, 5,000,000 rows"
    peers = {
        "optax.adan, gathered rows": _lazy(ROWS, _PEER, _by_hand),
        "optax.adan, 500,000 rows": timed_step(_PEER, _table(ROWS), _table(ROWS, 1)),
    }
    times = interleave({small: _lazy(ROWS), large: _lazy(10 * ROWS), **peers}, repeats)
    yield from (against(small, name, times) for name in peers)
    yield against(large, small, times)
