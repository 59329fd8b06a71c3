"""MindSpore's LAMB, whose trust ratio is not that of the step it takes."""

from typing import Any

import jax
import jax.numpy as jnp

from optax_extras._core import checks, moments
from optax_extras._core.dtypes import cast
from optax_extras._core.leaves import Leaves, Step
from optax_extras._core.norms import CHEAP, COSTLY
from optax_extras._core.stage import Transformation, stage_of, transformation
from optax_extras._core.types import Scalar
from optax_extras._transforms.adam import advance_moments, init_moments
from optax_extras._transforms.trust_ratio import Layers, SumOfSquares, lamb_ratio, squared_weight_norm


def scale_by_mindspore_lamb(
    b1: Scalar,
    b2: Scalar,
    eps: Scalar,
    eps_root: Scalar,
    decay: Transformation,
    bounds: tuple[Scalar, Scalar],
    layers: Layers,
) -> Transformation:
    """Adam, `decay` and a trust ratio in one, because the ratio needs the moments and the gradient.

    The step has eps outside the root, but the ratio's norm has it inside; and the
    ratio is 1 where the gradient, not the step, is 0.
    """
    b1, b2 = checks.number("b1", b1, checks.DECAY_RATE), checks.number("b2", b2, checks.DECAY_RATE)
    eps, eps_root = checks.epsilons(eps, eps_root)
    decay_stage = stage_of(decay)

    def init(leaves: Leaves) -> tuple[Any, ...]:
        return init_moments(leaves), decay_stage.init(leaves), layers.init(leaves)

    def advance(step: Step, states: tuple[Any, ...]) -> tuple[Any, ...]:
        gradients = step.updates
        now, adam_state = advance_moments(step, states[0], b1, b2)

        def decayed_direction(inside: Scalar, outside: Scalar) -> Any:
            pairs = zip(now.mu, now.nu, strict=True)
            step.replace([moments.adaptive_step(*pair, *now.corrections, inside, outside) for pair in pairs])
            return decay_stage.advance(step, states[1])

        decayed_direction(eps + eps_root, 0.0)
        measured = step.updates
        decay_state = decayed_direction(eps_root, eps)
        low, high = (cast(bound, step.scalar_dtype) for bound in bounds)

        def ratio_of(index: int, total: SumOfSquares) -> jax.Array:
            squares = jnp.where(total(gradients[index], CHEAP) == 0, 0, total(measured[index], COSTLY))
            return lamb_ratio(squared_weight_norm(step, index, total), squares, low, high)

        return adam_state, decay_state, layers.advance(step, states[2], ratio_of)

    return transformation(init, advance)
