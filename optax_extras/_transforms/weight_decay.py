"""Weight decay: decoupled, and proximal."""

import functools

import jax

from optax_extras._core import checks
from optax_extras._core.dtypes import is_zero, like
from optax_extras._core.leaves import Leaves, Step
from optax_extras._core.moments import scheduled
from optax_extras._core.options import Option, mask_option
from optax_extras._core.stage import Transformation, public, transformation
from optax_extras._core.types import PerLeaf, Scalar, ScalarOrSchedule
from optax_extras._transforms.scaling import ScheduleState, init_schedule, tick


def _init(mask: Option[bool], leaves: Leaves) -> ScheduleState:
    leaves.option(mask)  # A mask that does not fit should fail here, not at the first step.
    return init_schedule(leaves)


def _add_decay(step: Step, decay: Scalar, mask: Option[bool]) -> list[bool]:
    """Adds `decay * w` to the updates that `mask` selects, and says which those were."""
    decays = [selected and not is_zero(decay) for selected in step.option(mask)]

    def add(index: int, update: jax.Array) -> jax.Array:
        return update + like(decay, update) * step.params[index] if decays[index] else update

    step.map(add)
    return decays


@public
def add_decayed_weights(weight_decay: ScalarOrSchedule = 0.0, mask: PerLeaf = None) -> Transformation:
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
    weight_decay = checks.number_or_schedule("weight_decay", weight_decay)
    selection = mask_option(mask)

    def advance(step: Step, state: ScheduleState) -> ScheduleState:
        _add_decay(step, scheduled("weight_decay", weight_decay, state.count, step.scalar_dtype), selection)
        return tick(step, state)

    return transformation(functools.partial(_init, selection), advance)


@public
def scale_by_proximal_step(
    learning_rate: ScalarOrSchedule, weight_decay: ScalarOrSchedule = 0.0, mask: PerLeaf = None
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
    learning_rate = checks.number_or_schedule("learning_rate", learning_rate)
    weight_decay = checks.number_or_schedule("weight_decay", weight_decay)
    selection = mask_option(mask)

    def advance(step: Step, state: ScheduleState) -> ScheduleState:
        rate = scheduled("learning_rate", learning_rate, state.count, step.scalar_dtype)
        decay = scheduled("weight_decay", weight_decay, state.count, step.scalar_dtype)
        # Written as -η(u + λw)/(1 + ηλ): subtracting w from the new weight would lose a small step.
        decays = _add_decay(step, decay, selection)
        plain, proximal = -rate, -rate / (1 + rate * decay)
        step.map(lambda index, update: update * like(proximal if decays[index] else plain, update))
        return tick(step, state)

    return transformation(functools.partial(_init, selection), advance)
