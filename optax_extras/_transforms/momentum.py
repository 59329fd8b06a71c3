"""Bias-corrected momentum: AdaHessian's numerator."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_extras._core import checks, moments
from optax_extras._core.leaves import Step
from optax_extras._core.stage import Transformation, transformation
from optax_extras._core.types import PyTree, Scalar


class MomentumState(NamedTuple):
    """Steps taken, and the running average of the gradient."""

    count: jax.Array  # type: ignore[assignment]
    mu: PyTree


def scale_by_momentum(b1: Scalar) -> Transformation:
    b1 = checks.number("b1", b1, checks.DECAY_RATE)

    def advance(step: Step, state: MomentumState) -> MomentumState:
        count = jnp.asarray(optax.safe_increment(state.count))
        mu = moments.advance_averages(step, b1, step.take(state.mu), step.updates)
        correction = moments.bias_correction(b1, count, step.scalar_dtype)
        step.replace([moments.corrected(moment, correction) for moment in mu])
        return MomentumState(step.commit(count, state.count), step.put(state.mu, mu))

    return transformation(lambda leaves: MomentumState(leaves.counter(), leaves.zeros()), advance)
