"""What surrounds a direction: unscaling, weight decay and the learning rate."""

from typing import Any, NamedTuple

import jax
import numpy as np

from optax_extras._base.types import Scalar, ScalarOrSchedule
from optax_extras._engine.arguments import Mask, Rate
from optax_extras._engine.leaves import Leaves
from optax_extras._engine.node import Transformation, public
from optax_extras._engine.stage import Stage
from optax_extras._engine.states import state_type
from optax_extras._engine.step import Step
from optax_extras._numerics.dtypes import cast, is_zero, like
from optax_extras._tree.options import Option


@state_type()
class ScheduleState(NamedTuple):
    """Steps taken. Kept for plain numbers too, so a checkpoint fits either."""

    count: jax.Array  # type: ignore[assignment]


def _tick(step: Step, state: ScheduleState) -> ScheduleState:
    return ScheduleState(step.counted(state.count))


def _scheduled(name: str, value: ScalarOrSchedule, step: Step, state: ScheduleState) -> float | jax.Array:
    result = value(state.count) if callable(value) else value
    if np.shape(result) != ():
        raise ValueError(f"the schedule `{name}` must give one number, got shape {np.shape(result)}.")
    return float(result) if isinstance(result, int | float) else cast(result, step.scalar_dtype)


class Unscale(Stage):
    loss_scale: Scalar

    def advance(self, step: Step, state: Any) -> Any:
        if not is_zero(self.loss_scale - 1):
            step.scale(1 / self.loss_scale)
        return state


class Descend(Stage):
    learning_rate: ScalarOrSchedule

    def first_state(self, leaves: Leaves) -> ScheduleState:
        return ScheduleState(leaves.counter())

    def advance(self, step: Step, state: ScheduleState) -> ScheduleState:
        step.scale(-_scheduled("learning_rate", self.learning_rate, step, state))
        return _tick(step, state)


class Decay(Stage):
    weight_decay: ScalarOrSchedule
    mask: Option[bool]
    stacked: Option[int] | None = None

    def first_state(self, leaves: Leaves) -> ScheduleState:
        leaves.option(self.mask, self.stacked)  # A mask that does not fit should fail here, not in a step.
        return ScheduleState(leaves.counter())

    def advance(self, step: Step, state: ScheduleState) -> ScheduleState:
        self.add(step, state)
        return _tick(step, state)

    def chosen(self, step: Step, state: ScheduleState) -> tuple[float | jax.Array, list[bool]]:
        """λ, and which leaves decay."""
        decay = _scheduled("weight_decay", self.weight_decay, step, state)
        return decay, [selected and not is_zero(decay) for selected in step.option(self.mask, self.stacked)]

    def add(self, step: Step, state: ScheduleState) -> tuple[float | jax.Array, list[bool]]:
        """Adds λw to the updates, and returns what `chosen` does."""
        decay, decays = self.chosen(step, state)
        step.map(lambda i, update: update + like(decay, update) * step.params[i] if decays[i] else update)
        return decay, decays


class ProximalStep(Stage):
    learning_rate: ScalarOrSchedule
    decay: Decay

    def first_state(self, leaves: Leaves) -> ScheduleState:
        return self.decay.first_state(leaves)

    def advance(self, step: Step, state: ScheduleState) -> ScheduleState:
        # Written as -η(u + λw)/(1 + ηλ): subtracting w from the new weight would lose a small step.
        rate = _scheduled("learning_rate", self.learning_rate, step, state)
        decay, decays = self.decay.add(step, state)
        plain, proximal = -rate, -rate / (1 + rate * decay)
        step.map(lambda index, update: update * like(proximal if decays[index] else plain, update))
        return _tick(step, state)


class DecayAfterStep(ProximalStep):
    """Takes `w` to (w - ηu)(1 - ηλ)."""

    def advance(self, step: Step, state: ScheduleState) -> ScheduleState:
        rate = _scheduled("learning_rate", self.learning_rate, step, state)
        decay, decays = self.decay.chosen(step, state)
        step.map(lambda i, update: update * like(1 - rate * decay, update) if decays[i] else update)
        self.decay.add(step, state)
        step.scale(-rate)
        return _tick(step, state)


@public
def add_decayed_weights(weight_decay: Rate = 0.0, mask: Mask = None) -> Transformation:
    """Adds `weight_decay * w` to the updates.

    Args:
        weight_decay: A number >= 0, or a schedule.
        mask: The leaves that decay; by default all.

    Examples:
        >>> tx = ox.add_decayed_weights(0.5, mask=ox.weights_only)
        >>> params = {"bias": 4.0, "kernel": 4.0}
        >>> updates, _ = tx.update({"bias": 1.0, "kernel": 1.0}, tx.init(params), params)
        >>> float(updates["bias"]), float(updates["kernel"])
        (1.0, 3.0)
    """
    return Decay(weight_decay, mask).transformation()


@public
def scale_by_proximal_step(
    learning_rate: Rate, weight_decay: Rate = 0.0, mask: Mask = None
) -> Transformation:
    """Turns a direction `u` into the update that takes `w` to `(w - η·u) / (1 + η·λ)`.

    This is Adan's last stage. It owns the learning rate and the sign, so nothing should follow it.

    Args:
        learning_rate: `η`: a number >= 0, or a schedule.
        weight_decay: `λ`: a number >= 0, or a schedule.
        mask: The leaves that decay; by default all.

    Examples:
        >>> tx = ox.scale_by_proximal_step(1.0, weight_decay=1.0)
        >>> float(tx.update(0.0, tx.init(8.0), 8.0)[0])
        -4.0
    """
    return ProximalStep(learning_rate, Decay(weight_decay, mask)).transformation()
