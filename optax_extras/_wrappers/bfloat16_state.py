"""Moments stored in bfloat16, with stochastic rounding."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from optax_extras._core.gate import commit
from optax_extras._core.leaves import Leaves, Step
from optax_extras._core.noise import random_bits, scramble
from optax_extras._core.paths import is_numeric
from optax_extras._core.stage import Transformation, public
from optax_extras._core.types import PyTree
from optax_extras._wrappers import inner
from optax_extras._wrappers.find_moments import moments_of


class Bfloat16State(NamedTuple):
    """Steps taken, which seed the rounding, and the inner state with its moments in bfloat16."""

    count: jax.Array  # type: ignore[assignment]
    inner_state: PyTree


def _map_chosen(change: Callable[[Any], jax.Array], chosen: list[bool], state: PyTree) -> PyTree:
    leaves, structure = jax.tree.flatten(state)
    return jax.tree.unflatten(
        structure, [change(leaf) if flag else leaf for leaf, flag in zip(leaves, chosen, strict=True)]
    )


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


@public
def with_bfloat16_state(tx: optax.GradientTransformation) -> Transformation:
    """Stores the moments of `tx` in bfloat16, which halves their memory.

    Arithmetic stays in float32. Rounding is stochastic, so a slow average keeps moving where
    rounding to nearest would stall it. The noise depends only on the step, the leaf and the
    position, so replicas agree and a checkpoint resumes exactly. Counters, scalars, master
    weights and other copies of the parameters, accumulated sums, arrays of another shape than the
    parameters', and complex or float64 leaves are left alone.

    Args:
        tx: Any gradient transformation.

    Examples:
        >>> state = ox.with_bfloat16_state(ox.adan(1e-3)).init(jnp.zeros(1000))
        >>> sum(leaf.nbytes for leaf in jax.tree.leaves(state)) // 1000
        8
    """
    wrapped = inner.checked(tx)

    def init(params: PyTree) -> Bfloat16State:
        count, state = Leaves(params).counter(), inner.init_in_float32(wrapped, params)
        chosen = moments_of(wrapped, params, state)
        return Bfloat16State(count, _map_chosen(lambda leaf: jnp.asarray(leaf, jnp.bfloat16), chosen, state))

    def update(
        updates: PyTree, state: Bfloat16State, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, Bfloat16State]:
        step = Step(updates, params, extra)
        chosen = [
            leaf.dtype == jnp.bfloat16 if is_numeric(leaf) and np.ndim(leaf) else False
            for leaf in jax.tree.leaves(state.inner_state)
        ]
        wide = _map_chosen(lambda leaf: jnp.asarray(leaf, jnp.float32), chosen, state.inner_state)
        params = inner.float32_params(wrapped, step, params, wide)
        changes, wide = inner.run(
            wrapped, step.result(inner.float32_dtypes(step)), wide, params, extra, step.gate
        )
        step.adopt(changes)

        streams = np.arange(2 * len(jax.tree.leaves(wide)), dtype=np.uint32).reshape(-1, 2)
        seeds = iter(
            scramble(
                scramble(jnp.asarray(state.count, np.uint32) + np.uint32(1)) + scramble(jnp.asarray(streams))
            )
        )
        narrow = commit(
            _map_chosen(lambda leaf: _round_stochastically(leaf, next(seeds)), chosen, wide),
            state.inner_state,
            None,
        )
        if step.gate is not None:  # Rounding leaves a value that is already bfloat16 as it is.
            jax.tree.map(step.gate.settle, narrow, state.inner_state)
        count = step.commit(optax.safe_increment(state.count), state.count)
        return step.result(inner.output_dtypes(step, narrow)), Bfloat16State(count, narrow)

    return Transformation(init, update)
