"""Finds a model's layers by their paths, and counts them, for `layerwise_decay`."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple, TypeAlias

import numpy as np

from optax_extras._base.types import Axes, Frozen
from optax_extras._tree import paths
from optax_extras._tree.paths import Entry
from optax_extras._tree.rules import hidden_layers, require_matches
from optax_extras._tree.stacks import lengths

# The place of a pattern in its list, and the numbers that fill it.
LayerId: TypeAlias = tuple[int, ...]


class LayerCount(NamedTuple):
    """The number of each layer, or of the first in each stack, and how many there are."""

    first: Mapping[LayerId, int]
    depth: int


def _fillings(name: str, pattern: str) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Each way to fill the `{}` of a pattern: what stands before the first, and the numbers."""
    start, slot, end = pattern.partition("{}")
    if not slot and fnmatchcase(name, pattern):
        yield "", ()
    for digits in re.finditer(r"[0-9]+", name) if slot else ():
        if fnmatchcase(before := name[: digits.start()], start):
            yield from ((before, (int(digits[0]), *rest)) for _, rest in _fillings(name[digits.end() :], end))


def _key(name: str, patterns: Sequence[str]) -> LayerId | None:
    for place, pattern in enumerate(patterns):
        found = sorted({numbers for _, numbers in _fillings(name, pattern)})
        if len(found) > 1:
            shown = [numbers[0] if len(numbers) == 1 else numbers for numbers in found]
            raise ValueError(
                f"`layers` {pattern!r} fits the numbers {shown} in '{name}'. Spell out what stands next to"
                " the layer's number."
            )
        if found:
            return place, *found[0]
    return None


class _Patterns(Frozen):
    given: str | tuple[str, ...]

    @property
    def patterns(self) -> tuple[str, ...]:
        return (self.given,) if isinstance(self.given, str) else self.given

    def key_of(self, name: str) -> LayerId | None:
        return _key(name, self.patterns)


class Numbers(_Patterns):
    """Layers with numbers in their paths. Those that are frozen, `None` or in another part count too."""

    def layers_in(self, found: Sequence[Entry]) -> LayerCount | None:
        """`None` if they cannot be counted."""
        wholes = [re.sub(r"(.*\{\}[^/]*).*|/\*$", r"\1", pattern) for pattern in self.patterns]
        hidden, left_out = hidden_layers(found), [entry.name for entry in found if entry.value is None]
        keys = {self.key_of(entry.name) for entry in found} | {
            _key(name, wholes) for name in hidden + left_out
        }
        known = sorted(key for key in keys if key is not None)
        unmatched = [
            pattern for place, pattern in enumerate(self.patterns) if all(key[0] != place for key in known)
        ]
        require_matches(found, unmatched, "`layers` pattern")
        self._refuse_repeats(found)
        if isinstance(self.given, str) and self.given.count("{}") == 1:
            return LayerCount({key: key[1] for key in known}, known[-1][1] + 1) if known else None
        # A module that is missing as a whole holds an unknown number of layers.
        modules = [whole[: cut.start()] for whole in wholes for cut in re.finditer("/", whole)]
        named = [module for module in modules if "*" not in module]
        gaps = [(name, modules) for name in hidden] + [(name, named) for name in left_out]
        is_open = any(
            self.key_of(name) is _key(name, wholes) is None and _key(name, among) for name, among in gaps
        )
        return (
            None if unmatched or is_open else LayerCount({key: n for n, key in enumerate(known)}, len(known))
        )

    def _refuse_repeats(self, found: Sequence[Entry]) -> None:
        """Siblings such as `attn_0` and `mlp_0` are one layer, but those of two modules or stages are not."""
        first: dict[LayerId, tuple[str, str]] = {}
        for entry in found:
            if (key := self.key_of(entry.name)) is None:
                continue
            before, _ = next(_fillings(entry.name, self.patterns[key[0]]))
            module = re.sub(r"[^/.0-9]*$", "", before)
            if first.setdefault(key, (module, entry.name))[0] != module:
                raise ValueError(
                    f"the layers' numbers repeat under {self.patterns[key[0]]!r}, so '{first[key][1]}' and"
                    f" '{entry.name}' would get one learning rate. To number the layers in a row, write a"
                    " {} for each number in their paths, or a list with a pattern for each group of layers."
                    " For groups that lie side by side, give each its own `layerwise_decay` with `by_path`."
                )


class Stacks(_Patterns):
    """Leaves that hold all their layers on one axis. Each pattern is a stack."""

    stacked: bool | tuple[int]

    def axes_of(self, entry: Entry) -> Axes:
        """Its one stacked axis, or none if the leaf has too few."""
        (axis,), rank = self.stacked if isinstance(self.stacked, tuple) else (0,), np.ndim(entry.value)
        return (axis % rank,) if -rank <= axis < rank else ()

    def _depth(self, stacks: Sequence[Entry]) -> int:
        depths = [lengths(np.shape(entry.value), self.axes_of(entry)) for entry in stacks]
        for entry, depth in zip(stacks, depths, strict=True):
            if not depth or depth != depths[0]:
                axis = "a first axis" if self.stacked is True else f"an axis {self.stacked}"
                raise ValueError(
                    f"the leaves that `layers` matches must be stacked on {axis} of one length, but"
                    f" '{stacks[0].name}' has shape {np.shape(stacks[0].value)}"
                    f" and '{entry.name}' has {np.shape(entry.value)}."
                )
        return depths[0][0]

    def layers_in(self, found: Sequence[Entry]) -> LayerCount | None:
        require_matches(found, self.patterns, "`layers` pattern")
        keys, arrays = (
            [(place,) for place in range(len(self.patterns))],
            [e for e in found if paths.is_numeric(e.value)],
        )
        stacks = [[entry for entry in arrays if self.key_of(entry.name) == key] for key in keys]
        if not all(stacks):
            return None
        *firsts, depth = itertools.accumulate(map(self._depth, stacks), initial=0)
        return LayerCount(dict(zip(keys, firsts, strict=True)), depth)
