"""Clipping by the global norm."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_extras._base.types import PyTree, Scalar
from optax_extras._engine import Leaves, Stage, Step, Transformation, kinds, public
from optax_extras._engine.norms import global_norm
from optax_extras._numerics.dtypes import cast
from optax_extras._state import Role, state_type, unboxed
from optax_extras._tree.options import Option


@state_type(Role.RECORD, "clip", report=lambda state, _: {"grad_norm": unboxed(state.grad_norm)})
class ClipByGlobalNormState(NamedTuple):
    """The last gradient's norm, before clipping."""

    grad_norm: jax.Array


class Clip(Stage):
    max_norm: Scalar
    shard_axes: Option[Any]

    takes_rows = True

    def first_state(self, leaves: Leaves) -> ClipByGlobalNormState:
        leaves.option(self.shard_axes)
        return ClipByGlobalNormState(leaves.scalar(0))

    def advance(self, step: Step, state: ClipByGlobalNormState) -> ClipByGlobalNormState:
        norm = global_norm(step, [split.axes for split in step.splits(self.shard_axes)])
        limit = cast(self.max_norm, norm.dtype)
        factor = jnp.where(norm <= limit, 1, limit) / jnp.where(norm <= limit, 1, norm)
        step.scale_derivatives(factor)
        return ClipByGlobalNormState(step.commit(norm, state.grad_norm))

    def finish(self, step: Step, state: Any) -> PyTree:
        return step.result(step.gradient_dtypes)


def clipping(max_norm: Scalar | None, shard_axes: Option[Any]) -> Stage:
    """Clipping, or an empty stage that keeps the others in their places."""
    return Stage() if max_norm is None else Clip(max_norm, shard_axes)


@public
def clip_by_global_norm(max_norm: kinds.Limit, *, shard_axes: kinds.ShardAxes = None) -> Transformation:
    """Gradient clipping: scales all updates by `max_norm / max(‖g‖, max_norm)`, with the global norm.

    The norm is taken in at least float32 and does not overflow; updates keep their dtype.
    In `chain`, the later links get `hessian_diag` scaled by the same factor.
    It accepts `SparseRows`, and returns them with duplicates summed, in at least float32. Pass
    `params` too, so that rows past the end are known to be padding.

    Args:
        max_norm: The largest norm that passes unchanged; above 0.
        shard_axes: How the parameters are sharded inside `shard_map`.

    Examples:
        >>> tx = ox.clip_by_global_norm(5.0)
        >>> grads = jnp.array([300.0, 400.0], jnp.float16)
        >>> tx.update(grads, tx.init(grads))[0].tolist()
        [3.0, 4.0]
    """
    return Clip(max_norm, shard_axes).transformation()
