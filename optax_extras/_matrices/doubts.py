"""Says where a layout has probably misread a leaf, and writes the arguments that would mend that.

A guess never changes a step or a state, so the lists of names behind it are free to change.
"""

import collections
import dataclasses
import fnmatch
import glob
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from optax_extras._engine import Leaves
from optax_extras._matrices.guess_axes import AxesGuesser
from optax_extras._matrices.guess_stacks import guess_stacks
from optax_extras._matrices.neighbours import Leaf, Model
from optax_extras._matrices.reading import Reading
from optax_extras._tree import paths

_MOST_NAMES = 300
_FLATTENED = (
    "The parameters are one flat vector, as `optax.flatten` makes them, so {} finds no matrix and takes"
    " AdamW's step. Remove `optax.flatten`. If AdamW's step is what you want, pass:\ninput_axes=None"
)


def _candidates(name: str) -> Iterator[str]:
    """Patterns for a leaf, the most general first: its modules, its name in any layer, and its own name."""
    name = glob.escape(name)
    cuts = [found.start() for found in re.finditer("[/.]", name)]
    yield from (re.sub(r"\d+", "*", name[: cut + 1]) + "*" for cut in cuts)
    yield from ("*" + name[cut:] for cut in cuts[-2:-1])
    yield re.sub(r"\d+", "*", name)
    yield name


def _code(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value or None)


def _as_argument(values: Mapping[str, Any], default: Any, usual: Any) -> str:
    """Code for an option that has these values, by the names of the leaves."""
    if len(distinct := set(values.values())) == 1:
        return _code(*distinct)
    patterns, matches = {}, {}
    left = {name for name, value in values.items() if value != default}
    for name, value in values.items():
        for pattern in _candidates(name) if name in left else ():
            if pattern not in matches:
                matches[pattern] = list(filter(re.compile(fnmatch.translate(pattern)).match, values))
            is_worthwhile = len(matches[pattern]) > 1 or pattern == glob.escape(name)
            if is_worthwhile and all(values[other] == value for other in matches[pattern]):
                patterns[pattern], left = value, left.difference(matches[pattern])
                break
    pairs = ", ".join(f"{_code(pattern)}: {_code(value)}" for pattern, value in patterns.items())
    return f"ox.by_path({{{pairs}}}{'' if default == usual else f', default={_code(default)}'})"


def _arguments(given: Sequence[Leaf], guessed: Sequence[Leaf]) -> Iterator[str]:
    """Each takes the place of the user's own, so it also holds what that said."""
    pairs = list(zip(given, guessed, strict=True))
    if any(old.stacked != new.stacked for old, new in pairs):
        yield "stacked=" + _as_argument({leaf.entry.name: leaf.stacked for leaf in guessed}, (), ())
    if any(old.input_axes != new.input_axes for old, new in pairs):
        layouts = [leaf.input_axes for leaf in guessed if isinstance(leaf.input_axes, str)]
        in_use = [leaf.input_axes for leaf in guessed if isinstance(leaf.input_axes, str) and leaf.matrices]
        default = collections.Counter(in_use or layouts or ["flax"]).most_common(1)[0][0]
        values = {
            leaf.entry.name: leaf.input_axes if leaf.matrices or not leaf.input_axes else default
            for leaf in guessed
            if len(leaf.shape) >= 2
        }
        yield "input_axes=" + _as_argument(values, default, "flax")


def _as_given(reading: Reading, leaves: Leaves) -> list[Leaf]:
    options = leaves.stacked_axes(reading.stacked), leaves.option(reading.input_axes)
    shard_specs, given = leaves.option(reading.shard_axes), []
    for index, (entry, stacked, input_axes) in enumerate(zip(leaves.entries, *options, strict=True)):
        shape = np.shape(entry.value)
        if isinstance(shard_specs[index], jax.P):
            shape = leaves.shard(index, shard_specs[index], "a matrix step").whole_shape(shape)
        given.append(Leaf(entry._replace(value=jax.ShapeDtypeStruct(shape, np.float32)), stacked, input_axes))
    return given


def _is_flattened(leaf: Leaf) -> bool:
    """A bare vector that is long enough to hold a matrix."""
    shape = leaf.entry.value.shape
    return not leaf.entry.path and len(shape) == 1 and shape[0] >= 4 and isinstance(leaf.input_axes, str)


def doubts(name: str, reading: Reading, leaves: Leaves) -> str | None:
    given = _as_given(reading, leaves)
    if len(given) == 1 and _is_flattened(given[0]):
        return _FLATTENED.format(name)
    model = Model(map(dataclasses.replace, given))
    guess_stacks(model)
    guesser, alike = AxesGuesser(model), collections.defaultdict(list)
    for old, new in zip(given, model.leaves, strict=True):
        reasons = ["stacked"] if new.stacked != old.stacked else []
        if isinstance(new.input_axes, str) and (before := new.matrices):
            input_axes, reason = guesser.guess(new)
            if dataclasses.replace(new, input_axes=input_axes).matrices != before:
                new.input_axes, reasons = input_axes, [*reasons, reason]
        if old.matrices != new.matrices:
            probably = " and ".join(reasons) + (f": {new.matrices}" if new.matrices else ", for AdamW")
            alike[f"read as {old.matrices}, but probably {probably}"].append(old.entry)
    if not alike:
        return None
    lines = (f"- {paths.list_names(entries, _MOST_NAMES)}: {doubt}." for doubt, entries in alike.items())
    advice = (
        "A leaf whose `input_axes` is a tuple or None is never doubted. To read them as suggested, pass:",
        ", ".join(_arguments(given, model.leaves)),
    )
    return "\n".join(itertools.chain([f"{name} may have misread these leaves:"], lines, advice))
