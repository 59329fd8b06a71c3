"""A model's leaves by their names and shapes, from which the guesses are made."""

import collections
import dataclasses
import functools
import re
from collections.abc import Iterable

import numpy as np

from optax_extras._base.types import Axes, Path
from optax_extras._matrices.layouts import input_axes_of
from optax_extras._matrices.reading import Matrices
from optax_extras._tree.paths import Entry
from optax_extras._tree.purposes import Purpose, as_nested, purpose_of
from optax_extras._tree.stacks import lengths, other_axes

_INTO_HEADS = re.compile(
    r"(w_?|to_|linear_|proj_)?(q|k|v|qk|kv|qkv|query|key|value|key_value|query_key_value)"
    r"(_?(proj|projection|linear|dense|layer|einsum|kernel|weight|w|[ab]))?|c_attn|in_proj"
)


@dataclasses.dataclass(eq=False)
class Leaf:
    """One leaf, with values of the two options that a guess may change."""

    entry: Entry
    stacked: Axes
    input_axes: str | Axes

    @functools.cached_property
    def levels(self) -> Path:
        return tuple(map(str.lower, as_nested(self.entry).path)) or ("",)

    @functools.cached_property
    def purpose(self) -> Purpose | None:
        return purpose_of(as_nested(self.entry))

    @property
    def name(self) -> str:
        return self.levels[-1]

    @property
    def layer(self) -> Path:
        return self.levels[:-1]

    @property
    def holder(self) -> str:
        """The class of its layer, which only Equinox's trees keep."""
        return self.entry.holder.__name__ if self.entry.holder else ""

    @property
    def axes(self) -> Axes:
        return other_axes(self.stacked, np.ndim(self.entry.value))

    @property
    def shape(self) -> tuple[int, ...]:
        """Without the stacked axes."""
        return lengths(np.shape(self.entry.value), self.axes)

    @property
    def matrices(self) -> Matrices | None:
        inputs = input_axes_of(self.entry, self.input_axes, self.stacked)
        return Matrices(np.shape(self.entry.value), self.stacked, inputs) if inputs else None

    @property
    def is_vector(self) -> bool:
        return self.purpose in ("bias", "scale") or bool(re.fullmatch(r"b(\d|_.*)?", self.name))

    @property
    def leads_into_heads(self) -> bool:
        return any(map(_INTO_HEADS.fullmatch, self.levels[-2:]))

    @property
    def is_in_attention(self) -> bool:
        return self.leads_into_heads or self.says("attn|attention|mha")

    def says(self, words: str, levels: slice = slice(None)) -> bool:
        """Whether these levels of its path hold a match of the regular expression."""
        return any(re.search(words, level) for level in self.levels[levels])


class Model:
    def __init__(self, leaves: Iterable[Leaf]) -> None:
        self.leaves = list(leaves)
        self.shapes = {np.shape(leaf.entry.value) for leaf in self.leaves}
        vectors = (leaf.shape for leaf in self.leaves if leaf.is_vector and len(leaf.shape) == 2)
        # For each stack of vectors, the axis that is shorter, and its length.
        self.stacks_of_vectors = {(shape.index(min(shape)), min(shape)) for shape in vectors}
        self._named = {leaf.levels: leaf for leaf in self.leaves}
        self.below: dict[Path, list[Leaf]] = collections.defaultdict(list)
        for leaf in self.leaves:
            for depth in range(len(leaf.levels)):
                self.below[leaf.levels[:depth]].append(leaf)

    def shape_at(self, levels: Path) -> tuple[int, ...]:
        """`()` where there is no leaf."""
        return self._named[levels].shape if levels in self._named else ()

    def shape_beside(self, leaf: Leaf, name: str) -> tuple[int, ...]:
        return self.shape_at((*leaf.layer, name))

    def bias_of(self, leaf: Leaf) -> tuple[int, ...]:
        return self.shape_beside(leaf, "bias") if leaf.name in ("kernel", "weight") else ()

    @staticmethod
    def ancestors(leaf: Leaf) -> list[Path]:
        """From its layer up to the root."""
        return [leaf.levels[:depth] for depth in reversed(range(len(leaf.levels)))]
