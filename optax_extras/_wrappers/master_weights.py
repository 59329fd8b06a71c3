"""Float32 master weights for half-precision parameters."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from optax_extras._base.types import PyTree
from optax_extras._engine.context import Context
from optax_extras._engine.leaves import Leaves
from optax_extras._engine.node import Transformation, public
from optax_extras._engine.opaque import firmly_typed, in_float32, node_of
from optax_extras._engine.stage import Wrapper
from optax_extras._engine.states import MasterWeightsState
from optax_extras._engine.step import Step
from optax_extras._numerics.dtypes import cast, dtype_of
from optax_extras._sharding.placement import split_like


def _current(master: jax.Array, weight: jax.Array, dtype: np.dtype) -> jax.Array:
    """The master copy, except where the parameter is no longer its rounding: someone set that one."""
    weight = split_like(weight, master)
    if dtype.itemsize >= 4:
        return weight
    info = jnp.finfo(dtype)
    master = cast(master, weight.dtype)
    # By distance, because an accelerator's compiler may drop a cast to half precision and back.
    smaller = jnp.minimum(jnp.abs(master), jnp.abs(weight)).astype(np.float32)
    exponent = lax.bitcast_convert_type(smaller, np.uint32) & np.uint32(0x7F800000)
    power_of_two = lax.bitcast_convert_type(exponent, np.float32).astype(weight.dtype)
    spacing = jnp.maximum(float(info.eps) * power_of_two, max(float(info.smallest_subnormal), 1e-37))
    return jnp.where(jnp.abs(master - weight) <= 0.51 * spacing, master, weight)


class MasterWeights(Wrapper):
    def start(self, params: PyTree, context: Context) -> MasterWeightsState:
        leaves, wide = Leaves(params), in_float32(params)
        # A copy even of float32 leaves: a buffer shared with the parameters could not be donated.
        master = firmly_typed(jax.tree.map(jnp.copy, wide))
        return MasterWeightsState(master, self.start_inner(leaves, context, wide))

    def advance(self, step: Step, state: MasterWeightsState) -> MasterWeightsState:
        held, stored = step.context.held, step.take(state.master)
        # An opaque stage in between has shown the parameters in float32.
        halves = {} if held.copied else dict(held.dtypes)
        dtypes = [halves.get(entry.path, dtype_of(entry.value)) for entry in step.entries]
        current = list(map(_current, stored, step.params, dtypes))
        context = step.context._replace(held=held._replace(copied=True))
        inner_state = self.run_inner(step, state.inner_state, context, step.put(state.master, current))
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


@public
def with_master_weights(tx: optax.GradientTransformation) -> Transformation:
    """Makes half-precision parameters follow a float32 copy, so that small steps add up.

    `tx` sees the copy and float32 gradients. The updates are float32, and plain
    `optax.apply_updates` takes each parameter to its rounded copy; nothing may rescale them.
    If you set a parameter yourself, by loading or projecting it, the copy follows.

    Args:
        tx: Any gradient transformation, with its learning rate.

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
    return MasterWeights(node_of(tx)).transformation()
