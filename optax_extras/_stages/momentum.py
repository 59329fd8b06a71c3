"""The running average of the gradient, on which several optimizers build."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from optax_extras._base.types import PyTree, Scalar
from optax_extras._engine.elementwise import MomentRule
from optax_extras._numerics.averages import average, bias_correction
from optax_extras._state import Moment, Role, state_type


@state_type(Role.MOMENTS, "momentum", moments={"mu": Moment(momentum=True)})
class MomentumState(NamedTuple):
    """The step count, and the exponential moving average of the gradient."""

    count: jax.Array  # type: ignore[assignment]
    mu: PyTree


class Momentum(MomentRule):
    b1: Scalar

    State = MomentumState

    def advance(self, old: Any, g: jax.Array, started: jax.Array) -> tuple[jax.Array, ...]:
        return (average(self.b1, old.mu, g),)

    def factors(self, t: jax.Array) -> tuple[jax.Array, ...]:
        return (bias_correction(self.b1, t),)

    def direction(self, new: Any, g: jax.Array, factors: Sequence[jax.Array]) -> jax.Array:
        return new.mu * factors[0]


class PlainMomentum(Momentum):
    """Without bias correction. With `nesterov`, it looks one step ahead."""

    nesterov: Any = False

    caps_input = False

    def factors(self, t: jax.Array) -> tuple[jax.Array, ...]:
        return ()

    def direction(self, new: Any, g: jax.Array, factors: Sequence[jax.Array]) -> jax.Array:
        return average(self.b1, new.mu, g) if self.nesterov else new.mu
