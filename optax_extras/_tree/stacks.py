"""`stacked`: the axes of a leaf that index layers, experts or heads."""

from collections.abc import Container, Sequence

import numpy as np

from optax_extras._base.types import Axes
from optax_extras._tree.paths import Entry


def stacked_axes(entry: Entry, given: Sequence[int]) -> Axes:
    """What `read_stacked` gave, as this leaf's axes in their order."""
    rank = np.ndim(entry.value)
    axes = {axis % rank for axis in given[:rank] if -rank <= axis < rank}
    if len(axes) < len(given):
        raise ValueError(
            f"`stacked` is {len(given) if isinstance(given, range) else given} for '{entry.name}', which has"
            f" shape {np.shape(entry.value)}. Choose the stacked leaves with `by_path`,"
            " and name an axis once."
        )
    return tuple(sorted(axes))


def other_axes(axes: Container[int], rank: int) -> Axes:
    return tuple(axis for axis in range(rank) if axis not in axes)


def lengths(shape: Sequence[int], axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(shape[axis] for axis in axes)
