"""What surrounds a direction: unscaling, weight decay and the learning rate."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_extras._base.types import Scalar
from optax_extras._engine import Leaves, Stage, Step, Transformation, kinds, public
from optax_extras._engine.half_weights import round_later
from optax_extras._engine.rates import Instead, Rates, RateValue, each_leaf
from optax_extras._engine.widths import Widths
from optax_extras._matrices.doubts import require_weights
from optax_extras._numerics.dtypes import is_zero, like
from optax_extras._state import Role, state_type
from optax_extras._tree.options import Option, StackedOption
from optax_extras._tree.paths import Entry
from optax_extras._tree.rates import GivenRate


@state_type(Role.SCHEDULE, "schedule")
class ScheduleState(NamedTuple):
    """The step count of a schedule. A constant keeps one too, so that a checkpoint fits either."""

    count: jax.Array  # type: ignore[assignment]


def _scale(step: Step, formula: Callable[..., RateValue], *columns: Sequence[RateValue]) -> None:
    factors = each_leaf(formula, *columns)
    step.map(lambda index, update: update * like(factors[index], update))


def _agreeing(w: jax.Array, u: jax.Array) -> jax.Array:
    """`w·[u·w ≥ 0]`. It multiplies the signs, since the product itself may underflow."""
    return jnp.where(jnp.real(jnp.sign(u).conj() * jnp.sign(w)) >= 0, w, 0)


def _add_weights(step: Step, decays: Sequence[RateValue], cautious: bool = False) -> None:
    def decayed(index: int, u: jax.Array) -> jax.Array:
        w = step.params[index]
        return u + like(decays[index], u) * (_agreeing(w, u) if cautious else w)

    step.map(lambda index, u: u if is_zero(decays[index]) else decayed(index, u))


class Unscale(Stage):
    loss_scale: Scalar

    def advance(self, step: Step, state: Any) -> Any:
        if not is_zero(self.loss_scale - 1):
            factor = 1 / self.loss_scale
            step.map(lambda _, gradient: gradient * like(factor, gradient))
        return state


class _Scheduled(Stage):
    """A stage whose rates may be schedules, and whose state counts the steps for them."""

    def apply(self, step: Step, *rates: Sequence[RateValue]) -> None:
        """Changes the updates, given each of `rates()` for each leaf."""
        raise NotImplementedError

    def first_state(self, leaves: Leaves) -> ScheduleState:
        for rates in reversed(self.rates()):
            rates.check(leaves)
            if rates.mask is not None:
                decays = any(not is_zero(given) for given in rates.arguments.values())
                require_weights(leaves, rates.mask, decays)
        return ScheduleState(leaves.counter())

    def advance(self, step: Step, state: ScheduleState) -> ScheduleState:
        self.apply(step, *(rates.at(step, state.count) for rates in self.rates()))
        seeds_noise = self.applies_learning_rate and round_later(step.context, step.entries, [state.count])
        return ScheduleState((step.reseeded if seeds_noise else step.counted)(state.count))


class Descend(_Scheduled):
    learning_rate: GivenRate
    instead: Instead | None = None
    widths: Widths | None = None

    def rates(self) -> list[Rates]:
        return [Rates("learning_rate", self.learning_rate, instead=self.instead, widths=self.widths)]

    def apply(self, step: Step, *rates: Sequence[RateValue]) -> None:
        _scale(step, operator.neg, *rates)


class Decay(_Scheduled):
    weight_decay: GivenRate
    mask: Option[bool]
    stacked: StackedOption | None = None
    instead: Instead | None = None
    cautious: Any = False
    widths: Widths | None = None

    def rates(self) -> list[Rates]:
        return [
            Rates("weight_decay", self.weight_decay, 0.0, self.mask, self.stacked, self.instead, self.widths)
        ]

    def facts(self, leaves: Leaves) -> Iterator[tuple[str, Entry, Any]]:
        yield from super().facts(leaves)
        yield from (("cautious", entry, True) for entry in leaves.entries if self.cautious)

    def apply(self, step: Step, *rates: Sequence[RateValue]) -> None:
        _add_weights(step, rates[0], self.cautious)


class ProximalStep(_Scheduled):
    learning_rate: GivenRate
    decay: Decay

    def rates(self) -> list[Rates]:
        return [Rates("learning_rate", self.learning_rate, widths=self.decay.widths), *self.decay.rates()]

    def apply(self, step: Step, *rates: Sequence[RateValue]) -> None:
        # Written as -η(u + λw)/(1 + ηλ): subtracting w from the new weight would lose a small step.
        _add_weights(step, rates[1])
        _scale(step, lambda rate, decay: -rate if is_zero(decay) else -rate / (1 + rate * decay), *rates)


class DecayAfterStep(ProximalStep):
    """Takes `w` to (w - ηu)(1 - ηλ)."""

    def apply(self, step: Step, *rates: Sequence[RateValue]) -> None:
        _scale(step, lambda rate, decay: 1.0 if is_zero(decay) else 1 - rate * decay, *rates)
        _add_weights(step, rates[1])
        _scale(step, operator.neg, rates[0])


@public
def add_decayed_weights(
    weight_decay: kinds.Rate = 0.0,
    mask: kinds.Mask = None,
    *,
    cautious: kinds.Flag = False,
    layout: kinds.AnyLayout = None,
) -> Transformation:
    """Decoupled weight decay: adds `weight_decay * w` to the updates.

    Args:
        weight_decay: A number >= 0, a schedule, a rule such as `by_path`, or a pytree.
        mask: The leaves that get weight decay. By default, all do.
        cautious: Apply weight decay to an element only where its update `u` has `u·w ≥ 0`, and so shrinks
            it too.
        layout: What each leaf is: a `Layout` from `trace_layout`, optax's dimension numbers, or `"names"`.

    Examples:
        >>> tx = ox.add_decayed_weights(0.5, mask=ox.weights_only)
        >>> params = {"bias": 4.0, "kernel": 4.0}
        >>> updates, _ = tx.update({"bias": 1.0, "kernel": 1.0}, tx.init(params), params)
        >>> float(updates["bias"]), float(updates["kernel"])
        (1.0, 3.0)
    """
    return Decay(weight_decay, mask, cautious=cautious).transformation()


@public
def scale_by_learning_rate(learning_rate: kinds.Rate) -> Transformation:
    """Multiplies the updates by `-η`. After any of optax's `scale_by_*`, it gives learning rates by path.

    Args:
        learning_rate: The learning rate `η`: a number >= 0, a schedule, a `by_path` rule or a pytree.

    Examples:
        >>> rates = ox.by_path({"embedding": 0.5}, default=0.25)
        >>> tx = ox.chain(optax.scale_by_lion(), ox.scale_by_learning_rate(rates))
        >>> params = {"embedding": 3.0, "kernel": 3.0}
        >>> jax.tree.map(float, tx.update(params, tx.init(params), params)[0])
        {'embedding': -0.5, 'kernel': -0.25}
    """
    return Descend(learning_rate).transformation()


@public
def scale_by_proximal_step(
    learning_rate: kinds.Rate,
    weight_decay: kinds.Rate = 0.0,
    mask: kinds.Mask = None,
    *,
    layout: kinds.AnyLayout = None,
) -> Transformation:
    """Turns a direction `u` into the update that takes `w` to `(w - η·u) / (1 + η·λ)`.

    This is Adan's last transformation. It applies the learning rate and the sign, so nothing should follow
    it.

    Args:
        learning_rate: The learning rate `η`: a number >= 0, a schedule, a `by_path` rule or a pytree.
        weight_decay: The weight decay `λ`: a number >= 0, a schedule, a `by_path` rule or a pytree.
        mask: The leaves that get weight decay. By default, all do.
        layout: What each leaf is: a `Layout` from `trace_layout`, optax's dimension numbers, or `"names"`.

    Examples:
        >>> tx = ox.scale_by_proximal_step(1.0, weight_decay=1.0)
        >>> float(tx.update(0.0, tx.init(8.0), 8.0)[0])
        -4.0
    """
    return ProximalStep(learning_rate, Decay(weight_decay, mask)).transformation()
