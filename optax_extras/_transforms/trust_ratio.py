"""Layer-wise trust ratios: LAMB's and LARS's."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_extras._core import checks, shards
from optax_extras._core.dtypes import cast, like
from optax_extras._core.kernels import computed_once
from optax_extras._core.leaves import Leaves, Step
from optax_extras._core.norms import (
    CHEAP,
    COSTLY,
    STORED,
    block_axis,
    mean_over_devices,
    safe_sqrt,
    sum_of_squares,
    sum_over_devices,
)
from optax_extras._core.options import mask_option, stacked_option
from optax_extras._core.stage import Transformation, public, transformation
from optax_extras._core.types import PerLeaf, Scalar

# Gives the sum of squares of each layer in a leaf, over all devices, in blocks of a given length.
SumOfSquares = Callable[[jax.Array, int], jax.Array]


class TrustRatioState(NamedTuple):
    """The last ratio of each leaf by path: a scalar, or one for each stacked layer."""

    trust_ratios: Any


class Layers:
    """The per-leaf options of a trust ratio, and the work that follows from them."""

    def __init__(self, mask: PerLeaf, stacked: PerLeaf, shard_axes: PerLeaf) -> None:
        self.mask = mask_option(mask, stacked=stacked)
        self.stacked = stacked_option(stacked)
        self.layouts = shards.shard_option(shard_axes)

    def init(self, leaves: Leaves) -> TrustRatioState:
        if not leaves:
            # `optax.tree.map_params` calls `init` without leaves to learn the state's structure.
            # An array here tells it that the ratios are one field, and not like the parameters.
            return TrustRatioState(leaves.scalar(1))
        leaves.option(self.mask)
        ratios = {}
        for entry, name, layer_axes, layout in zip(
            leaves.entries,
            leaves.names,
            leaves.layer_axes(self.stacked),
            leaves.option(self.layouts),
            strict=True,
        ):
            if layer_axes:
                # Derived from the leaf, so that the ratios are sharded as its layers are.
                inner = tuple(range(layer_axes, np.ndim(entry.value)))
                ones = shards.zeros_like(entry.value, np.dtype(np.float32)).sum(inner) + 1
                split = shards.split_of(entry.value, name, layout)
                ones = mean_over_devices(ones, split.over(inner, name, "`stacked`"))
                ratios[name] = _all_layers(ones, split, name)
            else:
                ratios[name] = leaves.scalar(1)
        return TrustRatioState(ratios)

    def advance(
        self, step: Step, state: TrustRatioState, ratio_of: Callable[[int, SumOfSquares], jax.Array]
    ) -> TrustRatioState:
        """Scales the update of each selected leaf `i` by `ratio_of(i, sum_of_squares)`."""
        if not step:
            return state
        stored, updates = dict(state.trust_ratios), list(step.updates)
        options = zip(
            step.option(self.mask), step.layer_axes(self.stacked), step.splits(self.layouts), strict=True
        )
        for index, (selected, layer_axes, split) in enumerate(options):
            if not selected:
                continue
            update, name = updates[index], step.names[index]
            inner = tuple(range(layer_axes, update.ndim))
            axes = split.over(inner, name, "`stacked`") if layer_axes else split.axes

            def total(
                array: jax.Array, block: int, layer_axes: int = layer_axes, axes: tuple[str, ...] = axes
            ) -> jax.Array:
                return sum_over_devices(sum_of_squares(array, layer_axes, block), axes)

            ratio = ratio_of(index, total)
            updates[index] = update * like(jnp.expand_dims(ratio, inner) if layer_axes else ratio, update)
            if name not in stored:
                raise ValueError(
                    f"the state has no trust ratio for '{name}': it was made for other parameters."
                )
            if ratio.shape != stored[name].shape:
                ratio = _all_layers(ratio, split, name)
            stored[name] = step.commit(ratio, stored[name])
        step.replace(updates)
        return TrustRatioState(stored)


def _all_layers(ratios: jax.Array, split: shards.Split, name: str) -> jax.Array:
    """Where `shard_map` splits the layers themselves, gives every device the ratios of all."""
    for dimension in range(ratios.ndim):
        axes = split.over([dimension], name, "`stacked`")
        if axes:
            shape = list(ratios.shape)
            shape[dimension] *= lax.axis_size(axes)
            start = lax.axis_index(axes) * ratios.shape[dimension]
            padded = lax.dynamic_update_slice_in_dim(jnp.zeros(shape, ratios.dtype), ratios, start, dimension)
            ratios = lax.psum(padded, axes)
    return ratios


def squared_weight_norm(step: Step, index: int, total: SumOfSquares) -> jax.Array:
    weight = step.params[index]
    return total(weight, STORED if weight is step.entries[index].value else CHEAP)


def _direction(step: Step, index: int) -> jax.Array:
    """A leaf's update, for its norm: computed anew where that saves writing it to memory."""
    if step.recompute is not None and block_axis(step.updates[index], COSTLY) is not None:
        return step.recompute(index)
    return step.updates[index]


def ratio_bounds(min_ratio: Any, max_ratio: Any) -> tuple[Scalar, Scalar]:
    low = checks.number("min_ratio", min_ratio, checks.NON_NEGATIVE)
    high = checks.number("max_ratio", math.inf if max_ratio is None else max_ratio, checks.LIMIT)
    checks.ordered("min_ratio", low, "max_ratio", high)
    return low, high


@jax.jit
def lamb_ratio(weight_squares: jax.Array, update_squares: jax.Array, low: Scalar, high: Scalar) -> jax.Array:
    undefined = (weight_squares == 0) | (update_squares == 0)
    ratio = jnp.sqrt(jnp.where(undefined, 1, weight_squares)) / jnp.sqrt(
        jnp.where(undefined, 1, update_squares)
    )
    ratio = jnp.clip(ratio, cast(low, ratio.dtype), cast(high, ratio.dtype))
    return computed_once(ratio, weight_squares)


@jax.jit
def _lars_ratio(weight_squares: jax.Array, update_squares: jax.Array, low: Scalar, high: Scalar) -> jax.Array:
    dtype = weight_squares.dtype
    scale = jnp.clip(safe_sqrt(weight_squares), cast(low, dtype), cast(high, dtype))
    undefined = (scale == 0) | (update_squares == 0)
    ratio = jnp.where(undefined, 1, scale) / jnp.sqrt(jnp.where(undefined, 1, update_squares))
    return computed_once(ratio, weight_squares)


def _scale_by_ratio(
    formula: Callable[..., jax.Array], bounds: tuple[Scalar, Scalar], layers: Layers
) -> Transformation:
    def advance(step: Step, state: TrustRatioState) -> TrustRatioState:
        low, high = (cast(bound, step.scalar_dtype) for bound in bounds)

        def ratio_of(index: int, total: SumOfSquares) -> jax.Array:
            return formula(
                squared_weight_norm(step, index, total), total(_direction(step, index), COSTLY), low, high
            )

        return layers.advance(step, state, ratio_of)

    return transformation(layers.init, advance)


@public
def scale_by_lamb_trust_ratio(
    min_ratio: Scalar = 0.0,
    max_ratio: Scalar | None = 10.0,
    *,
    mask: PerLeaf = None,
    stacked: PerLeaf = None,
    shard_axes: PerLeaf = None,
) -> Transformation:
    """Scales each layer's update `u` by `clip(‖w‖/‖u‖)`, the ratio being 1 if either norm is 0.

    Args:
        min_ratio: The smallest ratio.
        max_ratio: The largest ratio, or `None` for no cap.
        mask: The leaves to scale; the others pass unchanged.
        stacked: The number of leading axes that index layers. Each layer gets its own ratio.
        shard_axes: How the parameters are split inside `shard_map`.

    Examples:
        >>> tx = ox.scale_by_lamb_trust_ratio()
        >>> params = jnp.array([30.0, 40.0])
        >>> tx.update(jnp.ones(2), tx.init(params), params)[0].tolist()
        [10.0, 10.0]
    """
    return _scale_by_ratio(lamb_ratio, ratio_bounds(min_ratio, max_ratio), Layers(mask, stacked, shard_axes))


@public
def scale_by_lars_trust_ratio(
    scale_clip: tuple[Scalar, Scalar | None] | None = (0.0, 10.0),
    *,
    mask: PerLeaf = None,
    stacked: PerLeaf = None,
    shard_axes: PerLeaf = None,
) -> Transformation:
    """Scales each layer's update `u` by `clip(‖w‖)/‖u‖`, or by 1 if either of those is 0.

    Args:
        scale_clip: The bounds of the weight norm; an upper bound of `None` lifts the cap.
            As in Holocron, `scale_clip=None` means the default.
        mask: The leaves to scale; the others pass unchanged.
        stacked: The number of leading axes that index layers. Each layer gets its own ratio.
        shard_axes: How the parameters are split inside `shard_map`.

    Examples:
        >>> tx = ox.scale_by_lars_trust_ratio()
        >>> params = jnp.array([30.0, 40.0])
        >>> tx.update(jnp.array([3.0, 4.0]), tx.init(params), params)[0].tolist()
        [6.0, 8.0]
    """
    pair = (0.0, 10.0) if scale_clip is None else scale_clip
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"`scale_clip` must be a pair (low, high), got {scale_clip!r}.")
    low = checks.number("scale_clip[0]", pair[0], checks.NON_NEGATIVE)
    high = checks.number("scale_clip[1]", math.inf if pair[1] is None else pair[1], checks.LIMIT)
    checks.ordered("scale_clip[0]", low, "scale_clip[1]", high)
    return _scale_by_ratio(_lars_ratio, (low, high), Layers(mask, stacked, shard_axes))
