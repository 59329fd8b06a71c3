"""The check and the skip that `skip_nonfinite` and `with_dynamic_loss_scale` share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from optax_extras._core import shards
from optax_extras._core.dtypes import like
from optax_extras._core.gate import Gate
from optax_extras._core.leaves import Leaves, Step
from optax_extras._core.norms import global_sum_of_squares
from optax_extras._core.stage import Transformation, recipe_of
from optax_extras._core.types import AxisNames, PyTree
from optax_extras._wrappers import inner

# From here on, the square in a second moment overflows float32.
_LARGEST_NORM = 1e18


class GuardState(NamedTuple):
    """Skips in all and in a row, the norm of the last accepted gradient, and the inner state."""

    skipped_steps: jax.Array
    consecutive_skips: jax.Array
    grad_norm: jax.Array
    inner_state: PyTree


def init_guard(leaves: Leaves, inner_state: PyTree) -> GuardState:
    return GuardState(leaves.counter(), leaves.counter(), leaves.scalar(0), inner_state)


def _inner_argument(tx: Any, name: str) -> Any:
    """What one of our optimizers, under any number of our wrappers, was given for `name`."""
    recipe = recipe_of(tx)
    if recipe is None:
        return None
    return recipe.arguments.get(name, _inner_argument(recipe.arguments.get("tx"), name))


def _split_axes(tx: Transformation, step: Step) -> list[AxisNames]:
    """For each leaf, the axes over which it differs, or which the spec given to `tx` says split it."""
    devices = shards.manual_axes()
    layouts = step.option(shards.shard_option(_inner_argument(tx, "shard_axes") if devices else None))
    found = []
    for index, (entry, layout) in enumerate(zip(step.entries, layouts, strict=True)):
        named = step.split(index, layout).axes if isinstance(layout, jax.P) else ()
        found.append(tuple(axis for axis in devices if axis in (*named, *shards.varying_axes(entry.value))))
    return found


def _norm(arrays: Sequence[jax.Array], axes: Sequence[AxisNames], step: Step) -> jax.Array:
    """The global norm, the same on every device, with NaN counted as infinite."""
    total = lax.stop_gradient(global_sum_of_squares(arrays, axes, step.scalar_dtype))
    total = jnp.where(jnp.isnan(total), jnp.inf, total)
    devices = shards.manual_axes()
    return jnp.sqrt(lax.pmax(total, devices) if devices else total)


def guarded_step(
    tx: Transformation, step: Step, state: GuardState, params: PyTree
) -> tuple[jax.Array, GuardState]:
    """Steps `tx` if all is finite. Leaves the updates in `step`, and returns the verdict."""
    axes = _split_axes(tx, step)
    fixed_scale = _inner_argument(tx, "loss_scale")
    norm = _norm(step.updates, axes, step)
    if fixed_scale is not None:
        norm = norm / jnp.asarray(fixed_scale, norm.dtype)
    healthy = norm < like(_LARGEST_NORM, norm)
    if step.extra.get("hessian_diag") is not None:
        healthy &= _norm(step.curvature(gaps_ok=True) or [], axes, step) < _LARGEST_NORM
    if step.gate is not None:
        healthy &= step.gate.is_open

    gate, gradients = Gate(healthy), step.result(inner.float32_dtypes(step))
    params = inner.float32_params(tx, step, params, state.inner_state)
    updates, inner_state = inner.run(tx, gradients, state.inner_state, params, step.extra, gate)
    step.adopt(updates)
    step.map(lambda _, update: jnp.where(healthy, update, jnp.zeros_like(update)))
    if step.gate is not None:  # This gate is shut whenever the outer one is.
        jax.tree.map(step.gate.settle, inner_state, state.inner_state)
    counters = (
        jnp.where(healthy, state.skipped_steps, optax.safe_increment(state.skipped_steps)),
        jnp.where(healthy, 0, optax.safe_increment(state.consecutive_skips)),
        gate.choose(norm, state.grad_norm),
    )
    return healthy, GuardState(*step.commit(counters, state[:3]), inner_state)  # type: ignore[call-arg]
