"""Moments stored in bfloat16, with stochastic rounding."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from optax_extras._base.types import PyTree
from optax_extras._engine import Context, Leaves, Step, Transformation, public
from optax_extras._engine.slots import Slot, is_slot
from optax_extras._formats.find_moments import moments_of
from optax_extras._interop.opaque import node_of
from optax_extras._numerics.dtypes import cast
from optax_extras._sharding.noise import random_bits, seeds_at
from optax_extras._state import Role, state_type
from optax_extras._tree.paths import is_numeric
from optax_extras._wrappers.wrapper import Wrapper


@state_type(Role.SEED, "format")
class Bfloat16State(NamedTuple):
    """Steps taken, which seed the rounding, and the inner state with its moments in bfloat16."""

    count: jax.Array  # type: ignore[assignment]
    inner_state: PyTree


class Rounded(Slot):
    """A moment in bfloat16, rounded stochastically with the noise of two `seeds`."""

    seeds: jax.Array

    def load(self) -> jax.Array:
        return jnp.asarray(self.array, np.float32)

    def store(self, value: jax.Array, gate: jax.Array | None) -> Self:
        return super().store(_round_stochastically(cast(value, np.dtype(np.float32)), self.seeds), gate)


@jax.custom_jvp
def _round_stochastically(value: jax.Array, seeds: jax.Array) -> jax.Array:
    """Rounds float32 up or down, with the odds that make the mean exact."""
    # bfloat16 is the upper half of float32, so noise in the lower half carries with those odds.
    noisy = lax.bitcast_convert_type(value, np.uint32) + (random_bits(value, seeds) >> 16)
    rounded = lax.bitcast_convert_type(noisy & np.uint32(0xFFFF0000), np.float32)
    return jnp.where(jnp.isfinite(value), rounded, value).astype(jnp.bfloat16)


@_round_stochastically.defjvp
def _round_stochastically_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return _round_stochastically(*primals), tangents[0].astype(jnp.bfloat16)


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
