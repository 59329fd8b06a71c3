"""How the axes of a traced array run along those of a leaf, much as NumPy's strides say it."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self


class Piece(NamedTuple):
    """`size` places along one axis of the leaf, `step` apart. An `axis` of `None` is not the leaf's."""

    axis: int | None
    size: int
    step: int = 1


def size_of(pieces: Iterable[Piece]) -> int:
    return math.prod(piece.size for piece in pieces)


class View(NamedTuple):
    """A leaf as one array holds it, be that the weight itself or the result of its product."""

    leaf: int
    # For each axis of the array, the pieces that a reshape has merged into it.
    axes: tuple[tuple[Piece, ...], ...]
    # For each axis of the leaf, where the array begins.
    starts: tuple[int, ...]
    # The axes of the leaf that a product with another leaf has summed over, as in a merged LoRA pair.
    inner: frozenset[int] = frozenset()
    # Those along which a router's gates have weighted the result.
    gated: frozenset[int] = frozenset()
    # Whether the result has gone through attention, or into a residual stream.
    is_mixed: bool = False

    def along(self, axes: Iterable[int] | None = None) -> set[int]:
        """The axes of the leaf that these axes of the array, or any, run along."""
        chosen = self.axes if axes is None else (self.axes[axis] for axis in axes)
        return {piece.axis for pieces in chosen for piece in pieces if piece.axis is not None}

    def only_along(self, axes: Sequence[int]) -> set[int]:
        """Those of them that no other axis of the array runs along."""
        return self.along(axes) - self.along(axis for axis in range(len(self.axes)) if axis not in axes)

    def span(self, axis: int) -> range:
        """The part of an axis of the leaf that the array holds."""
        extents = (piece.size * piece.step for pieces in self.axes for piece in pieces if piece.axis == axis)
        return range(self.starts[axis], self.starts[axis] + max(extents, default=1))

    def moved(self, sources: Iterable[int | None], shape: Sequence[int]) -> Self:
        """In an array of `shape`, whose axes were those at `sources`. They may have grown or shrunk."""

        def resized(pieces: tuple[Piece, ...], size: int) -> tuple[Piece, ...]:
            if not pieces or size_of(pieces) == size:
                return pieces
            return pieces[0]._replace(size=max(size // size_of(pieces[1:]), 1)), *pieces[1:]

        kept = (() if source is None else self.axes[source] for source in sources)
        return self._replace(axes=tuple(map(resized, kept, shape)))

    def shifted(self, axis: int, places: int) -> Self | None:
        """With one axis of the array starting later. `None` if no part of the leaf's axis starts there."""
        first, *rest = self.axes[axis] or [Piece(None, 1)]
        if (
            first.axis is None
            or places % size_of(rest)
            or len(self.span(first.axis)) > first.size * first.step
        ):
            return None
        starts = list(self.starts)
        starts[first.axis] += places // size_of(rest) * first.step
        return self._replace(starts=tuple(starts))

    def reshaped(self, old: Sequence[int], new: Sequence[int]) -> Self | None:
        """`None` if the new axes cut across the old ones."""
        left: list[Piece] = []
        for pieces, size in zip(self.axes, old, strict=True):
            for piece in (p for p in pieces or [Piece(None, size)] if p.size > 1):
                is_sequel = left and left[-1].axis == piece.axis
                if is_sequel and (piece.axis is None or left[-1].step == piece.size * piece.step):
                    piece = piece._replace(size=left.pop().size * piece.size)
                left.append(piece)
        axes = []
        for size in new:
            taken = []
            while size > 1:
                if not left or (size % left[0].size and left[0].size % size):
                    return None
                axis, length, step = left.pop(0)
                if length > size:
                    left.insert(0, Piece(axis, length // size, step))
                    length, step = size, step * length // size
                taken.append(Piece(axis, length, step))
                size //= length
            axes.append(tuple(taken) if any(piece.axis is not None for piece in taken) else ())
        return None if left else self._replace(axes=tuple(axes))


class Value(NamedTuple):
    """What is known of one traced array."""

    shape: tuple[int, ...]
    # A bit for each leaf that it is computed from.
    leaves: int = 0
    views: tuple[View, ...] = ()
    # Whether it is computed from other arrays that came from outside: a batch, or frozen weights.
    is_data: bool = False
    # Whether it is the result of a layer.
    is_activation: bool = False
    is_one_hot: bool = False

    @property
    def is_weight(self) -> bool:
        return bool(self.views) and not self.is_activation

    def moved(self, sources: Iterable[int | None], shape: Sequence[int]) -> Self:
        sources = list(sources)
        return self._replace(shape=tuple(shape), views=tuple(v.moved(sources, shape) for v in self.views))

    def spread(self, places: Sequence[int], shape: Sequence[int]) -> Self:
        """Broadcast to `shape`, with its axes at `places`."""
        source = {place: axis for axis, place in enumerate(places) if self.shape[axis] == shape[place]}
        return self.moved(map(source.get, range(len(shape))), shape)
