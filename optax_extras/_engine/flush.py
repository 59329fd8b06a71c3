"""The `flush=` of a call, which ends an accumulation cycle even if a skipping wrapper rejects that call.

The wrapper then leaves its gate open, and passes zero gradients with a `flush` that says that the call is
void. That is still true as a flag, and unlike a context it crosses opaque stages.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_extras._base.types import AxisNames, Path, PyTree, is_traced
from optax_extras._engine.context import Context, both
from optax_extras._numerics.dtypes import is_inexact
from optax_extras._sharding.splits import differing, sum_over_devices
from optax_extras._state import Place, Role, find, unboxed
from optax_extras._tree import paths

_VOID = np.int32(-(2**31))


def cycles_in(state: PyTree) -> list[Any]:
    return find(state, lambda traits: traits.ours and traits.role is Role.CYCLE)


def holds_weights(state: PyTree) -> bool:
    return any(getattr(cycle, "weight_sum", None) is not None for cycle in cycles_in(state))


def is_pending(state: PyTree) -> jax.Array:
    """Whether any cycle has begun, so that there is something to flush."""
    return jnp.stack([unboxed(cycle.mini_step) > 0 for cycle in cycles_in(state)]).any()


def _idle_parts(place: Place) -> list[Path]:
    """The parts of an opaque stage's state that neither hold a cycle nor follow one in a chain."""
    if not cycles_in(place.node):
        return [place.path]
    inside = [] if place.traits.ours else place.inside()  # Ours see for themselves that the call is void.
    holders = [index for index, part in enumerate(inside) if cycles_in(part.node)]
    if type(place.node) in (tuple, list):
        inside = inside[: holders[0] + 1]
    elif not isinstance(place.node, dict):
        inside = [inside[index] for index in holders]
    return [path for part in inside for path in _idle_parts(part)]


def flushes(extra: Mapping[str, Any], axes: AxisNames) -> jax.Array | None:
    """Whether any of the devices ends the cycle, or `None` if it is plain that none does."""
    if (flush := extra.get("flush")) is None or flush is False:
        return None
    if not paths.is_numeric(flush) or np.shape(flush) != () or is_inexact(flush):
        raise TypeError(f"`flush` must be True or False, got {flush!r}.")
    asking = differing(flush, axes) if is_traced(flush) else ()  # A device that sent alone would hang.
    return sum_over_devices(jnp.asarray(flush, bool).astype(np.int32), asking) != 0


def voided(context: Context, is_void: jax.Array) -> Context:
    return context.with_extra(flush=jnp.where(is_void, _VOID, jnp.asarray(context.extra["flush"], np.int32)))


def void_in(context: Context) -> jax.Array | None:
    """Whether this call only ends the cycle, or `None` if it cannot be such a one."""
    flush = context.extra.get("flush")
    if isinstance(flush, jax.Array) and flush.shape == () and flush.dtype == np.int32:
        return flush == _VOID
    return None


def zeros_where(condition: jax.Array, tree: PyTree) -> PyTree:
    def zeroed(leaf: Any) -> Any:
        return jnp.where(condition, jnp.zeros_like(leaf), leaf) if is_inexact(leaf) else leaf

    return jax.tree.map(zeroed, tree)


def only_cycles(void: jax.Array, changes: PyTree, state: PyTree, gates: Iterator[Any]) -> tuple[Any, Any]:
    """An opaque stage's updates and each array's gate, with all but its cycles still in a void call."""
    idle, sums = _idle_parts(Place(state)), [cycle.grad_sum for cycle in cycles_in(state)]
    still = paths.hidden_from(sums, (entry.path for entry in paths.entries(changes)))

    def update_of(entry: paths.Entry) -> Any:
        return zeros_where(void, entry.value) if entry.path in still else entry.value

    def gate_of(entry: paths.Entry, gate: Any) -> Any:
        return both(gate, ~void) if any(entry.path[: len(path)] == path for path in idle) else gate

    pairs = zip(paths.entries(state, lambda _: False), gates, strict=True)
    return paths.map_entries(update_of, changes), (gate_of(*pair) for pair in pairs)
