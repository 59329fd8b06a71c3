"""Moments stored in bfloat16, with stochastic rounding."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_extras._base.types import PyTree
from optax_extras._engine.context import Context
from optax_extras._engine.leaves import Leaves
from optax_extras._engine.node import Transformation, public
from optax_extras._engine.noise import seeds_at
from optax_extras._engine.opaque import node_of
from optax_extras._engine.stage import Wrapper
from optax_extras._engine.states import state_type
from optax_extras._engine.step import Step
from optax_extras._engine.storage import Rounded, is_slot
from optax_extras._tree.paths import is_numeric
from optax_extras._wrappers.find_moments import moments_of


@state_type()
class Bfloat16State(NamedTuple):
    """Steps taken, which seed the rounding, and the inner state with its moments in bfloat16."""

    count: jax.Array  # type: ignore[assignment]
    inner_state: PyTree


def _is_narrow(leaf: Any) -> bool:
    return is_numeric(leaf) and np.ndim(leaf) > 0 and leaf.dtype == jnp.bfloat16


class Bfloat16Moments(Wrapper):
    def start(self, params: PyTree, context: Context) -> Bfloat16State:
        leaves = Leaves(params)
        state = self.start_inner(leaves, context)
        chosen = iter(moments_of(state, params, lambda params: self.start_inner(leaves, context, params)))
        narrow = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.bfloat16) if next(chosen) else leaf, state)
        return Bfloat16State(leaves.counter(), narrow)

    def advance(self, step: Step, state: Bfloat16State) -> Bfloat16State:
        stored = jax.tree.leaves(state.inner_state, is_slot)
        seeds = iter(seeds_at(state.count, range(sum(map(_is_narrow, stored)))))
        slots = jax.tree.map(
            lambda x: Rounded(x, next(seeds)) if _is_narrow(x) else x, state.inner_state, is_leaf=is_slot
        )
        new, structure = jax.tree.flatten(self.run_inner(step, slots, step.context), is_slot)
        narrow = [leaf.array if _is_narrow(old) else leaf for leaf, old in zip(new, stored, strict=True)]
        return Bfloat16State(step.counted(state.count), jax.tree.unflatten(structure, narrow))


@public
def with_bfloat16_state(tx: optax.GradientTransformation) -> Transformation:
    """Stores the moments of `tx` in bfloat16, which halves their memory.

    Arithmetic stays in float32, and our stages compute the step from the rounded moments.
    Rounding is stochastic, so a slow average keeps moving where rounding to nearest would stall
    it. The noise depends only on the step, the leaf and the position, so replicas agree and a
    checkpoint resumes exactly. Counters, scalars, master weights and other copies of the
    parameters, accumulated sums, arrays of another shape than the parameters', and complex or
    float64 leaves are left alone.

    Args:
        tx: Any gradient transformation.

    Examples:
        >>> state = ox.with_bfloat16_state(ox.adan(1e-3)).init(jnp.zeros(1000))
        >>> sum(leaf.nbytes for leaf in jax.tree.leaves(state)) // 1000
        8
    """
    return Bfloat16Moments(node_of(tx)).transformation()
