"""Norms over the whole tree, stacked layers and devices. No leaf is ever flattened."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_extras._base.types import Axes, AxisNames
from optax_extras._engine.slots import Slot
from optax_extras._engine.step import Step
from optax_extras._numerics.averages import safe_sqrt
from optax_extras._numerics.dtypes import cast
from optax_extras._sharding.placement import split_like, zeros_like
from optax_extras._sharding.scattering import all_parts
from optax_extras._sharding.splits import Split, mean_over_devices, sum_over_devices
from optax_extras._tree.stacks import other_axes
from optax_extras._xla import reductions

# Brings the square of the largest float32 back into range.
_SHRINK = 2.0**-80


def global_squares(
    arrays: Sequence[jax.Array], axes: Sequence[AxisNames], dtype: np.dtype, scale: float = 1
) -> jax.Array:
    """The sum of squares over all leaves and devices, where `axes` split each leaf: replicas count once."""
    groups = collections.defaultdict(list)
    for array, names in zip(arrays, axes, strict=True):
        groups[names].append(array)
    totals = (
        sum_over_devices(reductions.total_of_squares(group, dtype, scale), names)
        for names, group in groups.items()
    )
    return sum(totals, jnp.zeros((), dtype))


def global_norm(step: Step, axes: Sequence[AxisNames]) -> jax.Array:
    """The norm of all updates. Squares overflow from 2e19, so a second sum covers that range."""
    total = global_squares(step.updates, axes, step.scalar_dtype)
    if step.context.bounded:
        return safe_sqrt(total)
    shrunk = global_squares(step.updates, axes, step.scalar_dtype, _SHRINK)
    norm = safe_sqrt(jnp.where(jnp.isinf(total), shrunk, total))
    return jnp.where(jnp.isinf(total), norm / _SHRINK, norm)


class StackedLeaf(NamedTuple):
    """One leaf as a stack of layers, which `axes` index."""

    position: int
    name: str
    axes: Axes
    rank: int
    split: Split

    @property
    def _within(self) -> Axes:
        return other_axes(self.axes, self.rank)

    @property
    def _mesh_axes(self) -> AxisNames:
        return self.split.over(self._within, self.name, "`stacked`") if self.axes else self.split.axes

    def weight_squares(self, step: Step) -> jax.Array:
        weight = step.params[self.position]
        block = reductions.STORED if weight is step.entries[self.position].value else reductions.CHEAP
        return sum_over_devices(reductions.sum_of_squares(weight, self.axes, block), self._mesh_axes)

    def update_squares(self, step: Step, momentum: Slot | None = None) -> jax.Array:
        """If a `momentum` is given, this is 0 for a layer that has none."""
        update = step.updates[self.position]
        if momentum is None:
            total = reductions.sum_of_squares(update, self.axes, reductions.COSTLY)
            return sum_over_devices(total, self._mesh_axes)
        moment = split_like(cast(momentum.load(), update.dtype), update)
        block = reductions.STORED if moment is momentum.array else reductions.CHEAP
        totals = reductions.two_sums_of_squares(update, moment, self.axes, block)
        total, of_momentum = (sum_over_devices(total, self._mesh_axes) for total in totals)
        return jnp.where(of_momentum == 0, 0, total)

    def broadcast(self, values: jax.Array) -> jax.Array:
        """A value for each layer, in a shape that broadcasts to the leaf's."""
        return jnp.expand_dims(values, self._within) if self.axes else values

    def ones(self, leaf: jax.Array) -> jax.Array:
        """A 1 for each layer. It is derived from the leaf, so that it is sharded as the layers are."""
        ones = zeros_like(leaf, np.dtype(np.float32)).sum(self._within) + 1
        return self.gathered(mean_over_devices(ones, self._mesh_axes))

    def gathered(self, values: jax.Array) -> jax.Array:
        """Where `shard_map` splits the layers themselves, gives every device the values of all."""
        for dimension, of_leaf in enumerate(self.axes):
            if axes := self.split.over([of_leaf], self.name, "`stacked`"):
                values = all_parts(values, dimension, axes, values.shape[dimension] * lax.axis_size(axes))
        return values
