"""Glue: unscaling and the learning rate."""

from typing import NamedTuple

import jax
import optax

from optax_extras._core import checks
from optax_extras._core.dtypes import like
from optax_extras._core.leaves import Leaves, Step
from optax_extras._core.moments import scheduled
from optax_extras._core.stage import Transformation, stateless, transformation
from optax_extras._core.types import Scalar, ScalarOrSchedule


class ScheduleState(NamedTuple):
    """Steps taken. Kept for plain numbers too, so a checkpoint fits either."""

    count: jax.Array  # type: ignore[assignment]


def init_schedule(leaves: Leaves) -> ScheduleState:
    return ScheduleState(leaves.counter())


def tick(step: Step, state: ScheduleState) -> ScheduleState:
    return ScheduleState(step.commit(optax.safe_increment(state.count), state.count))


def unscale(loss_scale: Scalar) -> Transformation:
    loss_scale = checks.number("loss_scale", loss_scale, checks.POSITIVE)

    def change(step: Step) -> None:
        if not (isinstance(loss_scale, float) and loss_scale == 1):
            step.map(lambda _, update: update * like(1 / loss_scale, update))

    return stateless(change)


def scale_by_learning_rate(learning_rate: ScalarOrSchedule) -> Transformation:
    learning_rate = checks.number_or_schedule("learning_rate", learning_rate)

    def advance(step: Step, state: ScheduleState) -> ScheduleState:
        factor = -scheduled("learning_rate", learning_rate, state.count, step.scalar_dtype)
        step.map(lambda _, update: update * like(factor, update))
        return tick(step, state)

    return transformation(init_schedule, advance)
