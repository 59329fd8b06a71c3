"""Turns each device's derivatives, inside `shard_map` or `pmap`, into those of the whole loss."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from optax_extras._base.types import AxisNames
from optax_extras._curvature.products import Vector
from optax_extras._sharding.splits import differing, mean_over_devices, require_bound, sum_over_devices
from optax_extras._xla.jaxprs import live_equations

_COLLECTIVES = ("psum", "pmax", "pmin", "all_", "reduce_scatter", "ppermute")


def _axes_communicated_over(loss: Callable[[Vector], Any], leaves: Vector) -> set[str]:
    found: set[str] = set()
    # Without dead code: a collective that only feeds `aux`, such as a logged metric, does not count.
    for equation in live_equations(loss, leaves):
        if equation.primitive.name.startswith(_COLLECTIVES):
            axes = equation.params.get("axes", equation.params.get("axis_name", ()))
            found.update(axes if isinstance(axes, tuple) else (axes,))
    return found


class Devices:
    """The devices that share one loss.

    The objective is the mean of the devices' losses: over the data axes, and over each axis that
    splits the parameters and over which the loss communicates. A loss that never looks at other
    shards is that shard's own term of a sum, and is left alone.
    """

    def __init__(
        self, data_axes: AxisNames, splits: list[AxisNames], loss: Callable[[Vector], Any], leaves: Vector
    ) -> None:
        require_bound(data_axes)
        model_axes = sorted({axis for axes in splits for axis in axes} - set(data_axes))
        shared = _axes_communicated_over(loss, leaves) if model_axes else set()
        self.all = (*data_axes, *model_axes)
        self._averaged = (*data_axes, *(axis for axis in model_axes if axis in shared))
        self._splits = splits
        self._leaves = leaves

    def share(self, value: jax.Array) -> jax.Array:
        """This device's term of the objective. JAX differentiates the sum of these."""
        axes = differing(value, self._averaged)
        return value / lax.axis_size(axes) if axes else value

    def mean(self, value: jax.Array) -> jax.Array:
        return mean_over_devices(value, differing(value, self._averaged))

    def total(self, derivatives: Vector) -> Vector:
        """Sums over a leaf's replicas, except where `check_vma` has made JAX do so already."""
        totals = []
        for derivative, leaf, split in zip(derivatives, self._leaves, self._splits, strict=True):
            axes = differing(leaf, tuple(axis for axis in self.all if axis not in split))
            totals.append(sum_over_devices(derivative, axes))
        return totals
