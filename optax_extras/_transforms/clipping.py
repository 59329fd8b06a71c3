"""Clipping by the global norm."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_extras._core import checks
from optax_extras._core.dtypes import cast, like
from optax_extras._core.leaves import Leaves, Step
from optax_extras._core.norms import global_sum_of_squares, safe_sqrt
from optax_extras._core.shards import shard_option
from optax_extras._core.stage import Transformation, public, transformation
from optax_extras._core.types import PerLeaf, Scalar

# Brings the square of the largest float32 back into range.
_SHRINK = 2.0**-80


class ClipByGlobalNormState(NamedTuple):
    """The last gradient's norm, before clipping."""

    grad_norm: jax.Array


@public
def clip_by_global_norm(max_norm: Scalar, *, shard_axes: PerLeaf = None) -> Transformation:
    """Scales all updates by `max_norm / max(‖g‖, max_norm)`, with the norm over the whole tree.

    The norm is taken in at least float32 and does not overflow; updates keep their dtype.
    Takes `SparseRows`, and gives them back with duplicates summed, in at least float32. Pass
    `params` too, so that rows past the end are known to be padding.

    Args:
        max_norm: The largest norm that passes unchanged; above 0.
        shard_axes: How the parameters are split inside `shard_map`.

    Examples:
        >>> tx = ox.clip_by_global_norm(5.0)
        >>> grads = jnp.array([300.0, 400.0], jnp.float16)
        >>> tx.update(grads, tx.init(grads))[0].tolist()
        [3.0, 4.0]
    """
    max_norm = checks.number("max_norm", max_norm, checks.LIMIT)
    layouts = shard_option(shard_axes)

    def init(leaves: Leaves) -> ClipByGlobalNormState:
        leaves.option(layouts)
        return ClipByGlobalNormState(leaves.scalar(0))

    def advance(step: Step, state: ClipByGlobalNormState) -> ClipByGlobalNormState:
        axes = [split.axes for split in step.splits(layouts)]
        total = global_sum_of_squares(step.updates, axes, step.scalar_dtype)
        if step.gate is None:
            # Squares overflow from a norm of 2e19, and clipping would then zero the gradient.
            # A guard skips such a step, which saves this second sum.
            shrunk = global_sum_of_squares([g * _SHRINK for g in step.updates], axes, step.scalar_dtype)
            overflowed = jnp.isinf(total)
            norm = safe_sqrt(jnp.where(overflowed, shrunk, total))
            norm = jnp.where(overflowed, norm / _SHRINK, norm)
        else:
            norm = safe_sqrt(total)
        limit = cast(max_norm, norm.dtype)
        passes = norm <= limit
        factor = jnp.where(passes, 1, limit) / jnp.where(passes, 1, norm)
        step.map(lambda _, update: update * like(factor, update))
        return ClipByGlobalNormState(step.commit(norm, state.grad_norm))

    return transformation(init, advance, sparse=True, keep_dtype=True)
