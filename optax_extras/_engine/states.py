"""Our state types, and how to find them in any nesting of chains, partitions and wrappers.

A state shows what it is even where its transformation cannot be seen, so decisions that must not
depend on that are taken from the state. The wrappers' states are here because the engine takes some.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from optax_extras._base.types import PyTree
from optax_extras._numerics.dtypes import at_least_float32, real_dtype

T = TypeVar("T", bound=type)


class Moment(NamedTuple):
    """One array that a rule keeps for each leaf."""

    # It is real and never negative.
    squares: bool = False
    # It is real, even for a complex leaf.
    real: bool = False
    # Nobody has said whether it can be negative.
    of_any_sign: bool = False
    # The other moments that are computed from its old value.
    read_by: tuple[str, ...] = ()
    # What it is stored in, if the user has asked for another dtype.
    dtype: np.dtype | None = None

    def working_dtype(self, leaf: np.dtype) -> np.dtype:
        return real_dtype(leaf) if self.squares or self.real else at_least_float32(leaf)

    def stored_dtype(self, leaf: np.dtype) -> np.dtype:
        return self.working_dtype(leaf) if self.dtype is None else self.dtype


class Traits(NamedTuple):
    """The fields of a state that are moments, which may be rounded, and whether its stage reads curvature."""

    moments: dict[str, Moment]
    curvature: bool


TRAITS: dict[type, Traits] = {}


def state_type(*, curvature: bool = False, **moments: Moment) -> Callable[[T], T]:
    def register(kind: T) -> T:
        TRAITS[kind] = Traits(moments, curvature)
        kind.__module__ = "optax_extras"  # A pickled state then outlives the file that defines it.
        return kind

    return register


@state_type()
class GuardState(NamedTuple):
    """Skips in all and in a row, the norm of the last accepted gradient, and the inner state."""

    skipped_steps: jax.Array
    consecutive_skips: jax.Array
    grad_norm: jax.Array
    inner_state: PyTree


@state_type()
class DynamicLossScaleState(NamedTuple):
    """The scale for the next loss, good steps since it last changed, and the guard's state."""

    loss_scale: jax.Array
    good_steps: jax.Array
    inner_state: GuardState


@state_type()
class AccumulateState(NamedTuple):
    """Calls and estimates since the last inner step, their sums, and the inner state."""

    mini_step: jax.Array
    estimates: jax.Array
    grad_sum: PyTree
    hessian_diag_sum: PyTree  # `None` where the inner transformation takes no curvature.
    inner_state: PyTree


@state_type()
class WindowState(NamedTuple):
    """The state of `accumulate` with `weighted`, `axis_name` or a schedule.

    It also counts the steps. If `weighted`, `weight_sum` and `estimates` are sums of the calls' weights,
    and `loss_sum` is the weighted sum of their `value`s, with the sum of those calls' weights.
    """

    count: jax.Array  # type: ignore[assignment]
    mini_step: jax.Array
    estimates: jax.Array
    weight_sum: Any
    loss_sum: Any
    grad_sum: PyTree
    hessian_diag_sum: PyTree
    inner_state: PyTree


@state_type()
class SpikeState(NamedTuple):
    """Spikes skipped; recent norms and losses, newest first, each with their number; the guard's state."""

    spikes: jax.Array
    norms: jax.Array
    norms_held: jax.Array
    values: jax.Array
    values_held: jax.Array
    inner_state: GuardState


@state_type()
class WeightAverageState(NamedTuple):
    """Steps taken, the bias-corrected average of the weights, and the inner state."""

    count: jax.Array  # type: ignore[assignment]
    average: PyTree
    inner_state: PyTree


@state_type()
class MasterWeightsState(NamedTuple):
    """The parameters in at least float32, and the state of the transformation that moves them."""

    master: PyTree
    inner_state: PyTree


@state_type()
class MasterWeights24State(NamedTuple):
    """Steps taken, which seed the rounding, each weight's extra byte, and the inner state."""

    count: jax.Array  # type: ignore[assignment]
    low_bytes: PyTree
    inner_state: PyTree


@state_type()
class StochasticRoundingState(NamedTuple):
    """Steps taken, which seed the rounding, and the inner state."""

    count: jax.Array  # type: ignore[assignment]
    inner_state: PyTree


# These take a half-precision weight to a value of their choosing, by a float32 update.
WEIGHT_FORMATS = (MasterWeightsState, MasterWeights24State, StochasticRoundingState)


def find(state: PyTree, kinds: type | tuple[type, ...]) -> list[Any]:
    """The states of these kinds in `state`, outermost first."""
    nodes: list[Any] = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kinds))
    outermost = filter(lambda node: isinstance(node, kinds), nodes)
    return [each for found in outermost for each in (found, *find(tuple(found), kinds))]


def unboxed(field: Any) -> jax.Array:
    """The array in a field of a state; `nnx.Optimizer` keeps each in a variable."""
    (array,) = jax.tree.leaves(field)
    return jnp.asarray(array[...] if isinstance(array, jax.Ref) else array)
