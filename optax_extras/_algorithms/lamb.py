"""LAMB."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from optax_extras._algorithms.adamw import Adam
from optax_extras._base import checks
from optax_extras._base.types import Scalar
from optax_extras._engine import Step, Transformation, kinds, pipeline, public
from optax_extras._engine.elementwise import Elementwise, set_direction
from optax_extras._engine.norms import StackedLeaf
from optax_extras._engine.stage import Pipeline
from optax_extras._numerics.dtypes import like
from optax_extras._stages.clipping import clipping
from optax_extras._stages.descent import Decay, Descend
from optax_extras._stages.trust_ratio import Layerwise, TrustRatio


def lamb_ratio(weight_squares: jax.Array, update_squares: jax.Array, low: Scalar, high: Scalar) -> jax.Array:
    """clip(‖w‖/‖u‖), where the quotient is 1 if either norm is 0."""
    defined = (weight_squares != 0) & (update_squares != 0)
    ratio = jnp.sqrt(jnp.where(defined, weight_squares, 1)) / jnp.sqrt(jnp.where(defined, update_squares, 1))
    return jnp.clip(ratio, like(low, ratio), like(high, ratio))


class MindSporeLamb(Pipeline):
    """Adam, decay and a trust ratio that is not that of the step taken.

    The ratio's norm has eps under the root, and the ratio is 1 where the gradient, not the step, is 0.
    """

    stages: tuple[Any, ...]

    def advance(self, step: Step, state: Sequence[Any]) -> tuple[Any, ...]:
        adam, decay, trust_ratio = self.stages
        gradient, measured = copy.copy(step), copy.copy(step)
        now, moments = adam.advance_moments(step, state[0])
        set_direction(step, adam.rule, now)
        under_the_root = dataclasses.replace(adam.rule, eps=0.0, eps_root=adam.rule.eps + adam.rule.eps_root)
        set_direction(measured, under_the_root, now, for_a_norm=True)
        decay.advance(measured, state[1])

        def measure(layers: StackedLeaf) -> jax.Array:
            return jnp.where(layers.update_squares(gradient) == 0, 0, layers.update_squares(measured))

        return moments, decay.advance(step, state[1]), trust_ratio.scale(step, state[2], measure)


def _trust_ratio(min_ratio: Scalar, max_ratio: Any, *options: Any) -> TrustRatio:
    checks.ordered("min_ratio", min_ratio, "max_ratio", max_ratio)
    return TrustRatio(lamb_ratio, (min_ratio, max_ratio), *options)


@public
def scale_by_lamb_trust_ratio(
    min_ratio: kinds.NonNegative = 0.0,
    max_ratio: kinds.Cap = 10.0,
    *,
    mask: kinds.Mask = None,
    stacked: kinds.Stacked = None,
    layout: kinds.AnyLayout = None,
    shard_axes: kinds.ShardAxes = None,
) -> Transformation:
    """Scales each layer's update `u` by `clip(‖w‖/‖u‖)`, the ratio being 1 if either norm is 0.

    Args:
        min_ratio: The smallest ratio.
        max_ratio: The largest ratio, or `None` for no cap.
        mask: The leaves to scale; the others pass unchanged.
        stacked: The axes that index layers or experts, as a tuple or a number of leading axes. Each layer
            gets its own ratio.
        layout: What each leaf is: a `Layout` from `trace_layout`, optax's dimension numbers, or `"names"`.
        shard_axes: How the parameters are sharded inside `shard_map`.

    Examples:
        >>> tx = ox.scale_by_lamb_trust_ratio()
        >>> params = jnp.array([30.0, 40.0])
        >>> tx.update(jnp.ones(2), tx.init(params), params)[0].tolist()
        [10.0, 10.0]
    """
    return _trust_ratio(min_ratio, max_ratio, mask, stacked, shard_axes).transformation()


@public
def lamb(
    learning_rate: kinds.Rate,
    b1: kinds.DecayRate = 0.9,
    b2: kinds.DecayRate = 0.999,
    eps: kinds.NonNegative = 1e-6,
    *,
    eps_root: kinds.NonNegative = 0.0,
    min_ratio: kinds.NonNegative = 0.0,
    max_ratio: kinds.Cap = 10.0,
    trust_ratio_mask: kinds.Mask = None,
    stacked: kinds.Stacked = None,
    convention: kinds.Convention = "paper",
    weight_decay: kinds.Rate = 0.0,
    mask: kinds.Mask = None,
    max_grad_norm: kinds.OptionalLimit = None,
    layout: kinds.AnyLayout = None,
    shard_axes: kinds.ShardAxes = None,
) -> Transformation:
    """AdamW's step `u`, scaled layer by layer: `w ← w - η·clip(‖w‖/‖u‖)·u`.

    The ratio is 1 where `u` is nothing but weight decay. See You et al., [LAMB](https://arxiv.org/abs/1904.00962).

    Args:
        learning_rate: The learning rate `η`: a number >= 0, a schedule, a `by_path` rule or a pytree.
        b1: Decay rate of the momentum `m`, the gradient's exponential moving average, in [0, 1).
        b2: Decay rate of the second moment `v`, in [0, 1).
        eps: Added to the square root.
        eps_root: Added under the square root, to keep derivatives of the step finite.
        min_ratio: The smallest trust ratio.
        max_ratio: The largest trust ratio, or `None` for no cap, as in optax.
        trust_ratio_mask: The leaves that get a trust ratio; by default all.
        stacked: The axes that index layers or experts, as a tuple or a number of leading axes. Each layer
            gets its own ratio.
        convention: `"paper"`, or `"mindspore"`: the ratio's `u` has `eps` under the root, and
            the ratio is 1 where the gradient is 0.
        weight_decay: The weight decay `λ`: a number >= 0, a schedule, a `by_path` rule or a pytree.
        mask: The leaves that get weight decay. By default, all do.
        max_grad_norm: Turns on gradient clipping, to this global norm.
        layout: What each leaf is: a `Layout` from `trace_layout`, optax's dimension numbers, or `"names"`.
        shard_axes: How the parameters are sharded inside `shard_map`.

    Examples:
        >>> tx = ox.lamb(1.0, stacked=True)
        >>> params = jnp.array([[3.0, 4.0], [0.3, 0.4]])
        >>> updates, state = tx.update(jnp.ones((2, 2)), tx.init(params), params)
        >>> [round(update, 3) for update in updates[:, 0].tolist()]
        [-3.536, -0.354]
    """
    stages = (
        Elementwise(Adam(b1, b2, eps, eps_root, None)),
        Decay(weight_decay, mask, stacked),
        _trust_ratio(min_ratio, max_ratio, trust_ratio_mask, stacked, shard_axes),
    )
    clip, descend = clipping(max_grad_norm, shard_axes), Descend(learning_rate)
    if convention == "mindspore":
        return pipeline(clip, MindSporeLamb(stages), descend)
    return Layerwise((clip, *stages, descend)).transformation()
