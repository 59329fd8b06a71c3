"""A new wrapper to copy. Importing it would add it to the library, so its test runs it in a new process."""

from typing import NamedTuple

import jax
import optax

from optax_extras._base.types import PyTree, Scalar
from optax_extras._engine import Context, Leaves, Step, Transformation, kinds, public
from optax_extras._interop.opaque import node_of
from optax_extras._numerics.averages import average
from optax_extras._numerics.dtypes import like
from optax_extras._state import Role, find, state_type, unboxed
from optax_extras._wrappers.wrapper import Wrapper


@state_type(
    Role.RECORD,
    "with_smoothing",
    like_params=("smooth",),
    report=lambda state, inside: {"smoothed_steps": unboxed(state.count)},
)
class SmoothingState(NamedTuple):
    """Steps taken, the running average of the gradients, and the inner state."""

    count: jax.Array  # type: ignore[assignment]
    smooth: PyTree
    inner_state: PyTree


class Smoothing(Wrapper):
    decay: Scalar

    def start(self, params: PyTree, context: Context) -> SmoothingState:
        leaves = Leaves(params)
        inner_state = self.start_inner(leaves, context)
        if find(inner_state, Role.SKIPPING):
            raise ValueError("it would remember bad or scaled gradients. Put it inside the skipping wrapper.")
        return SmoothingState(leaves.counter(), leaves.zeros(), inner_state)

    def advance(self, step: Step, state: SmoothingState) -> SmoothingState:
        olds = step.take(state.smooth)
        step.map(lambda index, gradient: average(like(self.decay, gradient), olds[index], gradient))
        smooth = step.put(state.smooth, list(map(step.commit, step.updates, olds)))
        inner_state = self.run_inner(step, state.inner_state, step.context)
        return SmoothingState(step.counted(state.count), smooth, inner_state)


@public
def with_smoothing(tx: optax.GradientTransformation, decay: kinds.DecayRate = 0.9) -> Transformation:
    """Gives `tx` the running average of the gradients in place of each gradient."""
    return Smoothing(node_of(tx), decay).transformation()
