"""Moments stored in bfloat16, with stochastic rounding."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_extras._base.types import PyTree
from optax_extras._engine import Context, Leaves, Step, Transformation, public
from optax_extras._engine.noise import Noise, seed_of, to_bfloat16_at_random
from optax_extras._engine.slots import Slot, is_slot
from optax_extras._formats.find_moments import moments_of
from optax_extras._interop.opaque import node_of
from optax_extras._numerics.dtypes import cast
from optax_extras._state import Place, Role, rewrite, state_type
from optax_extras._tree import paths
from optax_extras._wrappers.wrapper import Wrapper


@state_type(Role.SEED, "format")
class Bfloat16State(NamedTuple):
    """The step count, which seeds the rounding, and the inner state with its moments in bfloat16."""

    count: jax.Array  # type: ignore[assignment]
    inner_state: PyTree


class Bfloat16Slot(Slot):
    """A moment in bfloat16, rounded stochastically."""

    noise: Noise

    def load(self) -> jax.Array:
        return jnp.asarray(self.array, np.float32)

    def store(self, value: jax.Array, gate: jax.Array | None) -> Self:
        return super().store(to_bfloat16_at_random(cast(value, np.dtype(np.float32)), self.noise), gate)


def _is_narrow(leaf: Any) -> bool:
    return paths.is_numeric(leaf) and np.ndim(leaf) > 0 and leaf.dtype == jnp.bfloat16


def _without_sums(place: Place) -> Any:
    """`accumulate` rounds its own bfloat16 sums."""
    is_sum = place.holder_traits.ours and place.field in place.holder_traits.like_params
    return jax.tree.map(lambda _: 0, place.node) if is_sum else ...


class Bfloat16Format(Wrapper):
    def start(self, params: PyTree, context: Context) -> Bfloat16State:
        leaves = Leaves(params)
        state = self.start_inner(leaves, context)
        chosen = iter(moments_of(state, params, lambda params: self.start_inner(leaves, context, params)))
        narrow = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.bfloat16) if next(chosen) else leaf, state)
        return Bfloat16State(leaves.counter(), narrow)

    def advance(self, step: Step, state: Bfloat16State) -> Bfloat16State:
        seed = seed_of(state.count)
        chosen = list(map(_is_narrow, jax.tree.leaves(rewrite(state.inner_state, _without_sums), is_slot)))
        rounds = iter(chosen)

        def opened(entry: paths.Entry) -> Any:
            return (
                Bfloat16Slot(entry.value, Noise.of(seed, entry.path, draw=1)) if next(rounds) else entry.value
            )

        inner_state = self.run_inner(
            step, paths.map_entries(opened, state.inner_state, is_slot), step.context
        )
        new, structure = jax.tree.flatten(inner_state, is_slot)
        narrow = [leaf.array if is_ours else leaf for leaf, is_ours in zip(new, chosen, strict=True)]
        return Bfloat16State(step.reseeded(state.count), jax.tree.unflatten(structure, narrow))


@public
def with_bfloat16_state(tx: optax.GradientTransformation) -> Transformation:
    """Stores the optimizer state's moments in bfloat16 (bf16), which halves their memory.

    Arithmetic stays in float32, and our optimizers compute the step from the rounded moments.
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
    return Bfloat16Format(node_of(tx)).transformation()
