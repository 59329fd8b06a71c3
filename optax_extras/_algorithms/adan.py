"""Adan."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_extras._base.types import PyTree, Scalar, is_traced
from optax_extras._engine import Transformation, kinds, pipeline, public
from optax_extras._engine.elementwise import Elementwise, MomentRule
from optax_extras._engine.widths import Widths
from optax_extras._numerics.averages import average, bias_correction, divide, root
from optax_extras._numerics.dtypes import abs_squared
from optax_extras._stages.clipping import clipping
from optax_extras._stages.descent import Decay, Descend, ProximalStep
from optax_extras._state import Moment, Role, state_type
from optax_extras._tree.options import Source

ADAN_MOMENTS = {
    "mu": Moment(momentum=True),
    "delta": Moment(),
    "nu": Moment(squares=True),
    "previous_grad": Moment(read_by=("delta", "nu")),
}


@state_type(Role.MOMENTS, "Adan", moments=ADAN_MOMENTS)
class ScaleByAdanState(NamedTuple):
    """The step count, the exponential moving averages m, D and n, and the last gradient."""

    count: jax.Array  # type: ignore[assignment]
    mu: PyTree
    delta: PyTree
    nu: PyTree
    previous_grad: PyTree


class Adan(MomentRule):
    b1: Scalar
    b2: Scalar
    b3: Scalar
    eps: Scalar
    eps_root: Scalar

    State = ScaleByAdanState

    def advance(self, old: Any, g: jax.Array, started: jax.Array) -> tuple[jax.Array, ...]:
        change = jnp.where(started, g - old.previous_grad, 0)
        return (
            average(self.b1, old.mu, g),
            average(self.b2, old.delta, change),
            average(self.b3, old.nu, abs_squared(g + self.b2 * change)),
            g,
        )

    def factors(self, t: jax.Array) -> tuple[jax.Array, ...]:
        return bias_correction(self.b1, t), bias_correction(self.b2, t) * self.b2, bias_correction(self.b3, t)

    def direction(self, new: Any, g: jax.Array, factors: Sequence[jax.Array]) -> jax.Array:
        first, second, third = factors
        return divide(new.mu * first + new.delta * second, root(new.nu * third, self.eps_root), self.eps)

    def check(self) -> None:
        betas = self.b1, self.b2, self.b3
        if all(not is_traced(beta) and 0 < float(beta) <= 0.2 for beta in betas):
            given = ", ".join(f"{float(beta):g}" for beta in betas)
            meant = ", ".join(f"{1 - float(beta):g}" for beta in betas)
            raise ValueError(
                f"the betas ({given}) are in the paper's convention, and would keep almost no momentum. Those"
                f" of the authors' code, and ours, are one minus these: ({meant})."
            )


@public
def scale_by_adan(
    b1: kinds.DecayRate = 0.98,
    b2: kinds.DecayRate = 0.92,
    b3: kinds.DecayRate = 0.99,
    eps: kinds.NonNegative = 1e-8,
    *,
    eps_root: kinds.NonNegative = 0.0,
) -> Transformation:
    """Rescales updates to Adan's `(m̂ + b2·D̂) / (√n̂ + eps)`.

    With `d` the change in the gradient `g` since the last step (0 at the first), `m`, `D` and `n`
    are the exponential moving averages of `g`, `d` and `(g + b2·d)²`. The decay rates are those of the
    authors' code: one minus the betas of Xie et al., [Adan](https://arxiv.org/abs/2208.06677).

    Args:
        b1: Decay rate of `m`, in [0, 1).
        b2: Decay rate of `D`, and the weight of `d`, in [0, 1).
        b3: Decay rate of `n`, in [0, 1).
        eps: Added to the square root.
        eps_root: Added under the square root.

    Examples:
        >>> tx = ox.scale_by_adan()
        >>> _, state = tx.update(1.0, tx.init(0.0))
        >>> round(float(tx.update(-1.0, state)[0]), 5)
        -0.45398
    """
    return Elementwise(Adan(b1, b2, b3, eps, eps_root)).transformation()


@public
def adan(
    learning_rate: kinds.Rate,
    b1: kinds.DecayRate = 0.98,
    b2: kinds.DecayRate = 0.92,
    b3: kinds.DecayRate = 0.99,
    eps: kinds.NonNegative = 1e-8,
    *,
    eps_root: kinds.NonNegative = 0.0,
    proximal: kinds.Flag = True,
    weight_decay: kinds.Rate = 0.0,
    mask: kinds.Mask = None,
    max_grad_norm: kinds.OptionalLimit = None,
    layout: kinds.AnyLayout = None,
    shard_axes: kinds.ShardAxes = None,
) -> Transformation:
    """Adaptive Nesterov momentum: `w ← (w - ηu)/(1 + ηλ)`, with `u` from `scale_by_adan`.

    See Xie et al., [Adan](https://arxiv.org/abs/2208.06677). To restart, call `init` again.

    Args:
        learning_rate: The learning rate `η`: a number >= 0, a schedule, a `by_path` rule or a pytree.
        b1: Decay rate of the momentum, the gradient's exponential moving average, in [0, 1).
        b2: Decay rate of the average of the gradient's change, in [0, 1).
        b3: Decay rate of the second moment, in [0, 1).
        eps: Added to the square root.
        eps_root: Added under the square root, to keep derivatives of the step finite.
        proximal: If false, apply weight decay as AdamW does: `w ← w - η(u + λw)`.
        weight_decay: The weight decay `λ`: a number >= 0, a schedule, a `by_path` rule or a pytree.
        mask: The leaves that get weight decay. By default, all do.
        max_grad_norm: Turns on gradient clipping, to this global norm.
        layout: What each leaf is: a `Layout` from `trace_layout`, optax's dimension numbers, or `"names"`.
        shard_axes: How the parameters are sharded inside `shard_map`.

    Examples:
        >>> tx = ox.adan(0.1, weight_decay=0.5)
        >>> updates, state = tx.update(0.0, tx.init(1.0), 1.0)
        >>> round(1.0 + float(updates), 5)
        0.95238
    """
    widths = Widths(Source(layout))
    decay = Decay(weight_decay, mask, widths=widths)
    descent = (
        [ProximalStep(learning_rate, decay)] if proximal else [decay, Descend(learning_rate, widths=widths)]
    )
    return pipeline(
        clipping(max_grad_norm, shard_axes), Elementwise(Adan(b1, b2, b3, eps, eps_root)), *descent
    )
