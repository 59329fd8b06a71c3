"""A lazy step on 2,048 rows of an embedding table."""

from collections.abc import Iterator
from typing import Any

import jax
import optax

import optax_extras as ox
from benchmarks.speed.optimizers import OPTIONS, timed_step
from benchmarks.speed.timing import Row, Timed, against, compile_step, interleave
from benchmarks.speed.trees import filled

ROWS, WIDTH, LISTED = 500_000, 64, 2048


def _table(rows: int, seed: int = 0) -> jax.Array:
    return filled({"table": (rows, WIDTH)}, "float32", seed)["table"]


def _lazy(rows: int) -> Timed:
    tx, table = ox.sparse_adan(**OPTIONS), _table(rows)

    def step(carry: Any, values: jax.Array) -> Any:
        table, state, key = carry
        key, row_key = jax.random.split(key)  # New rows at every step, or they would stay in the cache.
        grads = ox.SparseRows(jax.random.randint(row_key, (LISTED,), 0, rows), values)
        updates, state = tx.update(grads, state, table)
        return ox.apply_updates(table, updates), state, key

    return compile_step(step, (table, tx.init(table), jax.random.key(0)), _table(LISTED, 1))


def _dense() -> Timed:
    return timed_step(optax.adan(**OPTIONS), _table(ROWS), _table(ROWS, 1))


def measure(repeats: int) -> Iterator[Row]:
    small, large, dense = "lazy, 500,000 rows", "lazy, 5,000,000 rows", "optax.adan, 500,000 rows"
    times = interleave({small: _lazy(ROWS), large: _lazy(10 * ROWS), dense: _dense()}, repeats)
    yield against(small, dense, times)
    yield against(large, small, times)
