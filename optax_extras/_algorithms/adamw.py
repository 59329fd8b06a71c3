"""Adam and AdamW."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from optax_extras._base.types import PyTree, Scalar
from optax_extras._engine import Transformation, kinds, pipeline, public
from optax_extras._engine.elementwise import Elementwise, MomentRule
from optax_extras._engine.widths import Widths
from optax_extras._numerics.averages import average, bias_correction, capped, divide, root
from optax_extras._numerics.dtypes import abs_squared
from optax_extras._stages.clipping import clipping
from optax_extras._stages.descent import Decay, Descend, Unscale
from optax_extras._state import Moment, Role, state_type
from optax_extras._tree.options import Source


@state_type(Role.MOMENTS, "Adam", moments={"mu": Moment(momentum=True), "nu": Moment(squares=True)})
class ScaleByAdamState(NamedTuple):
    """The step count, and the exponential moving averages of the gradient and of its square."""

    count: jax.Array  # type: ignore[assignment]
    mu: PyTree
    nu: PyTree


class Adam(MomentRule):
    b1: Scalar
    b2: Scalar
    eps: Scalar
    eps_root: Scalar
    mu_dtype: Any

    State = ScaleByAdamState

    def moments(self) -> dict[str, Moment]:
        return super().moments() | {"mu": Moment(dtype=self.mu_dtype)}

    def advance(self, old: Any, g: jax.Array, started: jax.Array) -> tuple[jax.Array, ...]:
        return average(self.b1, old.mu, g), average(self.b2, old.nu, abs_squared(g))

    def factors(self, t: jax.Array) -> tuple[jax.Array, ...]:
        return bias_correction(self.b1, t), bias_correction(self.b2, t)

    def direction(self, new: Any, g: jax.Array, factors: Sequence[jax.Array]) -> jax.Array:
        first, second = factors
        return divide(new.mu * first, root(new.nu * second, self.eps_root), self.eps)


class NesterovAdam(Adam):
    """Dozat's NAdam, as optax has it: the momentum looks one step ahead."""

    def factors(self, t: jax.Array) -> tuple[jax.Array, ...]:
        return *super().factors(t), bias_correction(self.b1, t + 1)

    def direction(self, new: Any, g: jax.Array, factors: Sequence[jax.Array]) -> jax.Array:
        first, second, next_first = factors
        ahead = average(self.b1, new.mu * next_first, capped(g) * first)
        return divide(ahead, root(new.nu * second, self.eps_root), self.eps)


@public
def scale_by_adam(
    b1: kinds.DecayRate = 0.9,
    b2: kinds.DecayRate = 0.999,
    eps: kinds.NonNegative = 1e-8,
    *,
    eps_root: kinds.NonNegative = 0.0,
    mu_dtype: kinds.Dtype = None,
) -> Transformation:
    """Rescales updates to `m̂ / (√(v̂ + eps_root) + eps)`, in at least float32.

    `m̂` and `v̂` are the bias-corrected exponential moving averages of the gradient and of its square.
    See Kingma and Ba, [Adam](https://arxiv.org/abs/1412.6980).

    Args:
        b1: Decay rate of `m`, in [0, 1).
        b2: Decay rate of `v`, in [0, 1).
        eps: Added to the square root.
        eps_root: Added under the square root, to keep derivatives of the step finite at `v = 0`.
        mu_dtype: Dtype in which `m` is stored. By default at least float32.

    Examples:
        >>> tx = ox.scale_by_adam()
        >>> grads = jnp.array([1e-3, -300.0], jnp.float16)
        >>> tx.update(grads, tx.init(grads))[0].tolist()
        [1.0, -1.0]
    """
    return Elementwise(Adam(b1, b2, eps, eps_root, mu_dtype)).transformation()


@public
def adamw(
    learning_rate: kinds.Rate,
    b1: kinds.DecayRate = 0.9,
    b2: kinds.DecayRate = 0.999,
    eps: kinds.NonNegative = 1e-8,
    *,
    eps_root: kinds.NonNegative = 0.0,
    mu_dtype: kinds.Dtype = None,
    loss_scale: kinds.Positive = 1.0,
    weight_decay: kinds.Rate = 0.0,
    mask: kinds.Mask = None,
    cautious_decay: kinds.Flag = False,
    max_grad_norm: kinds.OptionalLimit = None,
    layout: kinds.AnyLayout = None,
    shard_axes: kinds.ShardAxes = None,
) -> Transformation:
    """Adam with decoupled weight decay: `w ← w - η(m̂/(√v̂ + eps) + λw)`.

    See Loshchilov and Hutter, [AdamW](https://arxiv.org/abs/1711.05101). Unlike optax's and PyTorch's, it
    has no weight decay by default.

    Args:
        learning_rate: The learning rate `η`: a number >= 0, a schedule, a `by_path` rule or a pytree.
        b1: Decay rate of the momentum `m`, the gradient's exponential moving average, in [0, 1).
        b2: Decay rate of the second moment `v`, in [0, 1).
        eps: Added to the square root.
        eps_root: Added under the square root, to keep derivatives of the step finite.
        mu_dtype: Dtype in which `m` is stored. By default at least float32.
        loss_scale: The fixed factor that the loss was multiplied by. It is removed before clipping.
        weight_decay: The weight decay `λ`: a number >= 0, a schedule, a `by_path` rule or a pytree.
        mask: The leaves that get weight decay. By default, all do.
        cautious_decay: Apply weight decay to an element only where its direction `u` has `u·w ≥ 0`, and so
            shrinks it too.
        max_grad_norm: Turns on gradient clipping, to this global norm.
        layout: What each leaf is: a `Layout` from `trace_layout`, optax's dimension numbers, or `"names"`.
        shard_axes: How the parameters are sharded inside `shard_map`.

    Examples:
        >>> tx = ox.adamw(0.1, weight_decay=0.5)
        >>> params = jnp.array([1.0, 2.0])
        >>> updates, state = tx.update(jnp.ones(2), tx.init(params), params)
        >>> [round(weight, 4) for weight in optax.apply_updates(params, updates).tolist()]
        [0.85, 1.8]
    """
    widths = Widths(Source(layout))
    return pipeline(
        Unscale(loss_scale),
        clipping(max_grad_norm, shard_axes),
        Elementwise(Adam(b1, b2, eps, eps_root, mu_dtype)),
        Decay(weight_decay, mask, cautious=cautious_decay, widths=widths),
        Descend(learning_rate, widths=widths),
    )
