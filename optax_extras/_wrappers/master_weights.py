"""Float32 master weights for half-precision parameters."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from optax_extras._core.dtypes import cast, dtype_of
from optax_extras._core.leaves import Leaves, Step
from optax_extras._core.stage import Transformation, public
from optax_extras._core.types import PyTree
from optax_extras._wrappers import inner
from optax_extras._wrappers.inner import MasterWeightsState


def _current(master: jax.Array, weight: jax.Array, dtype: np.dtype) -> jax.Array:
    """The master copy, except where the parameter is no longer its rounding: someone set that one."""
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
    wrapped = inner.checked(tx)

    def init(params: PyTree) -> MasterWeightsState:
        Leaves(params)
        # A copy even of float32 leaves: a buffer shared with the parameters could not be donated.
        master = jax.tree.map(
            lambda leaf: jnp.zeros_like(leaf) if isinstance(leaf, jax.ShapeDtypeStruct) else jnp.copy(leaf),
            inner.widened(params),
        )
        return MasterWeightsState(inner.firmly_typed(master), inner.init_in_float32(wrapped, params))

    def update(
        updates: PyTree, state: MasterWeightsState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, MasterWeightsState]:
        step = Step(updates, params, extra)
        stored, dtypes = step.take(state.master), [dtype_of(entry.value) for entry in step.entries]
        current = [_current(*leaf) for leaf in zip(stored, step.params, dtypes, strict=True)]
        float32 = inner.float32_dtypes(step)
        masters = step.put(state.master, current)
        changes, inner_state = inner.run(
            wrapped, step.result(float32), state.inner_state, masters, extra, step.gate
        )
        step.adopt(changes)
        moved = [
            step.commit(master + cast(change, master.dtype), old)
            for master, change, old in zip(current, step.updates, stored, strict=True)
        ]

        def to_master(index: int, change: jax.Array) -> jax.Array:
            if dtypes[index].itemsize >= 4:
                return change
            return moved[index].astype(dtypes[index]).astype(float32[index]) - step.params[index]

        step.map(to_master)
        return step.result(float32), MasterWeightsState(step.put(state.master, moved), inner_state)

    return Transformation(init, update)
