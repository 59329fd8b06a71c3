"""How the axes of a traced array run along those of a leaf, much as NumPy's strides say it."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias


class Segment(NamedTuple):
    """`size` places along one axis of the leaf, `step` apart. An `axis` of `None` is not the leaf's."""

    axis: int | None
    size: int
    step: int = 1


# For each axis of an array, the segments that a reshape has merged into it.
Segments: TypeAlias = tuple[tuple[Segment, ...], ...]
# For each axis of a result, the axis of the operand that it was, if any.
Sources: TypeAlias = Sequence[int | None]
# Layers repeat their shapes. Without this, reading a trace would take longer than making it.
remembered = functools.lru_cache(4096)


def size_of(segments: Iterable[Segment]) -> int:
    return math.prod(segment.size for segment in segments)


@remembered
def whole(shape: Sequence[int]) -> Segments:
    return tuple((Segment(axis, size),) for axis, size in enumerate(shape))


@remembered
def _along(axes: Segments, chosen: Sequence[int] | None) -> frozenset[int]:
    found = axes if chosen is None else (axes[axis] for axis in chosen)
    return frozenset(segment.axis for segments in found for segment in segments if segment.axis is not None)


@remembered
def _moved(axes: Segments, sources: Sources, shape: Sequence[int]) -> Segments:
    def resized(segments: tuple[Segment, ...], size: int) -> tuple[Segment, ...]:
        return segments and (segments[0]._replace(size=max(size // size_of(segments[1:]), 1)), *segments[1:])

    return tuple(map(resized, (() if source is None else axes[source] for source in sources), shape))


@remembered
def reshaped(axes: Segments, old: Sequence[int], new: Sequence[int]) -> Segments | None:
    """`None` if the new axes cut across the old ones."""
    left: list[Segment] = []
    for segments, size in zip(axes, old, strict=True):
        for segment in (p for p in segments or [Segment(None, size)] if p.size > 1):
            is_sequel = left and left[-1].axis == segment.axis
            if is_sequel and (segment.axis is None or left[-1].step == segment.size * segment.step):
                segment = segment._replace(size=left.pop().size * segment.size)
            left.append(segment)
    found = []
    for size in new:
        taken = []
        while size > 1:
            if not left or (size % left[0].size and left[0].size % size):
                return None
            axis, length, step = left.pop(0)
            if length > size:
                left.insert(0, Segment(axis, length // size, step))
                length, step = size, step * length // size
            taken.append(Segment(axis, length, step))
            size //= length
        found.append(tuple(taken) if any(segment.axis is not None for segment in taken) else ())
    return None if left else tuple(found)


class View(NamedTuple):
    """A leaf as one array holds it, be that the weight itself or the result of its product."""

    leaf: int
    axes: Segments
    # For each axis of the leaf, where the array begins.
    starts: tuple[int, ...]
    # The axes of the leaf that a product with another leaf has summed over, as in a merged LoRA pair.
    inner: frozenset[int] = frozenset()
    # Those along which a router's gates have weighted the result.
    gated: frozenset[int] = frozenset()
    # Whether the result has gone through attention, or into a residual stream.
    is_mixed: bool = False

    def along(self, axes: Sequence[int] | None = None) -> frozenset[int]:
        """The axes of the leaf that these axes of the array, or any, run along."""
        return _along(self.axes, axes)

    def only_along(self, axes: Sequence[int]) -> frozenset[int]:
        """Those of them that no other axis of the array runs along."""
        return self.along(axes) - self.along(tuple(a for a in range(len(self.axes)) if a not in axes))

    def span(self, axis: int) -> range:
        """The part of an axis of the leaf that the array holds."""
        extents = (
            segment.size * segment.step
            for segments in self.axes
            for segment in segments
            if segment.axis == axis
        )
        return range(self.starts[axis], self.starts[axis] + max(extents, default=1))

    def moved(self, sources: Sources, shape: Sequence[int]) -> "View":
        """In an array of `shape`, whose axes may have grown or shrunk."""
        return View(self.leaf, _moved(self.axes, sources, shape), *self[2:])

    def ungated(self) -> "View":
        """Weights that go on to be summed over tokens or time were attention's, and no router's."""
        return self._replace(gated=frozenset(), is_mixed=True) if self.gated else self

    def shifted(self, axis: int, places: int) -> "View | None":
        """With one axis of the array starting later. `None` if no part of the leaf's axis starts there."""
        (own, size, step), *rest = self.axes[axis] or [Segment(None, 1)]
        if own is None or places % size_of(rest) or len(self.span(own)) > size * step:
            return None
        start = self.starts[own] + places // size_of(rest) * step
        return self._replace(starts=(*self.starts[:own], start, *self.starts[own + 1 :]))


class Value(NamedTuple):
    """What is known of one traced array."""

    shape: tuple[int, ...]
    views: tuple[View, ...] = ()
    # A bit for each leaf that it is computed from.
    leaves: int = 0
    # Whether it is computed from other arrays that came from outside: a batch, or frozen weights.
    is_data: bool = False
    # Whether it is the result of a layer.
    is_activation: bool = False
    is_one_hot: bool = False

    @property
    def is_weight(self) -> bool:
        return bool(self.views) and not self.is_activation

    def moved(self, sources: Sources, shape: tuple[int, ...]) -> "Value":
        return Value(shape, tuple([view.moved(sources, shape) for view in self.views]), *self[2:])

    def spread(self, places: Sequence[int], shape: tuple[int, ...]) -> "Value":
        """Broadcast to `shape`, with its axes at `places`."""
        return self.moved(_spread(self.shape, places, shape), shape)


@remembered
def _spread(old: Sequence[int], places: Sequence[int], new: Sequence[int]) -> Sources:
    source = {place: axis for axis, place in enumerate(places) if old[axis] > 1 or new[place] == 1}
    return tuple(map(source.get, range(len(new))))
