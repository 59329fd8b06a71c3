"""Master weights for half-precision parameters."""

from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_extras._base import checks
from optax_extras._base.types import PyTree
from optax_extras._engine import Context, Leaves, Step, Transformation, kinds, public
from optax_extras._formats.rounded_weights import (
    MasterWeights24,
    WeightKeeper,
    held_dtypes,
    with_weights_kept,
)
from optax_extras._interop.opaque import node_of
from optax_extras._numerics.dtypes import cast, firmly_typed, widened
from optax_extras._numerics.rounding import rounds_to
from optax_extras._sharding.placement import allocated, split_like
from optax_extras._state import Role, WeightFormat, state_type
from optax_extras._xla.tracing import traced_once

_FLOAT32 = np.dtype(np.float32)


def current_master(master: jax.Array, weight: jax.Array, dtype: np.dtype) -> jax.Array:
    """The master copy, except where the parameter is no longer its rounding: someone set that one."""
    weight = split_like(weight, master)
    if dtype.itemsize >= 4:
        return weight
    master = cast(master, weight.dtype)
    return jnp.where(rounds_to(master, weight, dtype), master, weight)


@traced_once
def precise_beside(weight: jax.Array, master: jax.Array) -> jax.Array:
    """`current_master` in float32, for a weight that is still in half precision."""
    return current_master(cast(master, _FLOAT32), cast(weight, _FLOAT32), weight.dtype)


def _exported(weight: jax.Array, master: jax.Array) -> jax.Array:
    wide = widened(weight)
    return split_like(current_master(master, wide, weight.dtype), wide)


_COPIES = WeightFormat(precise_beside, lambda weight, exact: exact, _exported, rounds=False)


@state_type(Role.WEIGHTS, "with_master_weights", like_params=("master",), weights=_COPIES)
class MasterWeightsState(NamedTuple):
    """The parameters in at least float32, and the state of the transformation that moves them."""

    master: PyTree
    inner_state: PyTree


class MasterWeights(WeightKeeper):
    def start(self, params: PyTree, context: Context) -> MasterWeightsState:
        leaves, wide = Leaves(params), widened(allocated(params))
        # A copy even of float32 leaves: a buffer shared with the parameters could not be donated.
        master = firmly_typed(jax.tree.map(jnp.copy, wide))
        return MasterWeightsState(master, self.start_inner(leaves, context, wide))

    def advance(self, step: Step, state: MasterWeightsState) -> MasterWeightsState:
        stored, dtypes = step.take(state.master), held_dtypes(step)
        current = list(map(current_master, stored, step.params, dtypes))
        context = with_weights_kept(step.context)
        seen = step.put(step.with_boxed_holes(state.master), current)
        inner_state = self.run_inner(step, state.inner_state, context, seen)
        moved = [
            step.commit(master + cast(change, master.dtype), old)
            for master, change, old in zip(current, step.updates, stored, strict=True)
        ]

        def to_master(index: int, change: jax.Array) -> jax.Array:
            if dtypes[index].itemsize >= 4:
                return change
            return moved[index].astype(dtypes[index]).astype(current[index].dtype) - step.params[index]

        step.map(to_master)
        return MasterWeightsState(step.put(state.master, moved), inner_state)


def _read_bits(name: str, given: Any) -> int:
    bits = checks.static(name, given)
    if not isinstance(bits, int | float) or bits not in (24, 32):
        raise ValueError(
            f"`{name}` must be 32 or 24, got {given!r}. To keep no bits beside the weights,"
            " use `with_stochastic_rounding`."
        )
    return int(bits)


@public
def with_master_weights(
    tx: optax.GradientTransformation,
    *,
    bits: Annotated[int | np.integer, _read_bits] = np.int32(32),
    shard_axes: kinds.ShardAxes = None,
) -> Transformation:
    """Keeps a more precise copy of bf16 or float16 parameters, so that small updates add up.

    `tx` sees the copy and float32 gradients. The updates are float32, and plain
    `optax.apply_updates` takes each parameter to its rounded copy; nothing may rescale them.
    If you set a parameter yourself, by loading or projecting it, the copy follows.

    Args:
        tx: Any gradient transformation, with its learning rate.
        bits: 32 keeps a float32 copy. 24 keeps one byte beside each weight, which counts 256ths of
            the gap to the next weight, and is rounded stochastically.
        shard_axes: For 24 bits, how the parameters are sharded inside `shard_map`; by default, the
            `shard_axes` of `tx`.

    Examples:
        >>> tx = ox.with_master_weights(optax.sgd(1e-3))
        >>> params = jnp.ones((), jnp.bfloat16)
        >>> state = tx.init(params)
        >>> for _ in range(4):
        ...     updates, state = tx.update(jnp.ones_like(params), state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> float(params)
        0.99609375
    """
    node = MasterWeights(node_of(tx)) if bits == 32 else MasterWeights24(node_of(tx), shard_axes)
    return node.transformation()
