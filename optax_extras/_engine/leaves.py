"""A tree as the flat list of its trainable leaves."""

import collections
import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

import jax
import numpy as np
import optax

from optax_extras._base.types import Axes, Path, PyTree
from optax_extras._engine.context import Context
from optax_extras._numerics.dtypes import at_least_float32, dtype_of, is_inexact
from optax_extras._sharding.placement import replicated, zeros_like
from optax_extras._sharding.splits import Shard, ShardSpec, Split, split_of
from optax_extras._tree import paths, stacks
from optax_extras._tree.layout import LeafLayout
from optax_extras._tree.options import Option, Source, StackedOption

T = TypeVar("T")


def require_array(entry: paths.Entry, value: Any, what: str) -> None:
    if not paths.is_numeric(value):
        raise TypeError(
            f"the {what} at '{entry.name}' must be an array, got {type(value).__name__}."
            " (Filter an Equinox model with `eqx.filter(model, eqx.is_array)`.)"
        )
    if hasattr(value, "dtype") and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        raise TypeError(f"the {what} at '{entry.name}' is a random key. Keep it out of the trained tree.")


class Leaves:
    """The floating and complex leaves of the parameters. A stage makes its first state from these."""

    def __init__(self, params: PyTree, context: Context | None = None) -> None:
        self.tree, self.context = params, context or Context({})
        self.found = paths.entries(params)
        present = [entry for entry in self.found if not paths.is_absent(entry.value)]
        for entry in present:
            require_array(entry, entry.value, "parameter")
        self.entries = [entry for entry in present if is_inexact(entry.value)]

    def __len__(self) -> int:
        return len(self.entries)

    @functools.cached_property
    def names(self) -> list[str]:
        """A distinct name for each leaf, even where keys that hold "/" make two paths read alike."""
        seen: collections.Counter[str] = collections.Counter()
        names = {}
        for entry in self.found:
            seen[entry.name] += 1
            names[entry.path] = entry.name + (f"#{seen[entry.name]}" if seen[entry.name] > 1 else "")
        return [names[entry.path] for entry in self.entries]

    @functools.cached_property
    def paths(self) -> set[Path]:
        return {entry.path for entry in self.entries}

    def option(self, option: Option[T], stacked: StackedOption | None = None) -> list[T]:
        return option.resolve(self.tree, self.found, self.entries, stacked)

    def layouts(self, source: Source) -> list[LeafLayout | None]:
        return source.read(self.tree, self.found, self.entries)

    def stacked_axes(self, stacked: StackedOption) -> list[Axes]:
        leaves = zip(self.entries, self.option(stacked), self.layouts(stacked.source), strict=True)
        return [
            leaf.stacked if leaf and given is None else stacks.stacked_axes(entry, given or ())
            for entry, given, leaf in leaves
        ]

    def refuse(self, doubt: str) -> None:
        if self.context.held.note is None:
            raise ValueError(doubt)
        self.context.held.note(doubt)

    def split(self, index: int, shard_spec: ShardSpec) -> Split:
        return split_of(self.entries[index].value, self.entries[index].name, shard_spec)

    def shard(self, index: int, shard_spec: ShardSpec, purpose: str) -> Shard:
        entry = self.entries[index]
        return self.split(index, shard_spec).shard(np.ndim(entry.value), entry.name, purpose)

    def part(self, indices: Sequence[int]) -> Self:
        """These leaves alone, for a stage without per-leaf options. Its moments have holes for the rest."""
        part = copy.copy(self)
        part.entries, part.names = [self.entries[i] for i in indices], [self.names[i] for i in indices]
        part.paths = {entry.path for entry in part.entries}

        def shown(entry: paths.Entry) -> Any:
            return entry.value if entry.path in part.paths or entry.value is None else optax.MaskedNode()

        part.tree = paths.map_entries(shown, self.tree)
        return part

    def splits(self, shard_axes: Option[ShardSpec]) -> list[Split]:
        return [self.split(index, shard_spec) for index, shard_spec in enumerate(self.option(shard_axes))]

    def zeros(self, dtype: Callable[[np.dtype], np.dtype] = at_least_float32) -> PyTree:
        """A moment: zeros with the shape and sharding of each parameter."""
        return jax.tree.map(lambda leaf: zeros_like(leaf, dtype(dtype_of(leaf))), self.tree)

    def scalar(self, value: Any, dtype: Any = np.float32) -> jax.Array:
        return replicated(value, dtype, self.entries[0].value if self.entries else None)

    def counter(self) -> jax.Array:
        return self.scalar(0, np.int32)
