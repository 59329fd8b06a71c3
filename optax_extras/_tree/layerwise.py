"""`layerwise_decay`: a rate that shrinks from the top layer down."""

import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

import jax
import numpy as np

from optax_extras._base import checks
from optax_extras._base.checks import errors_from
from optax_extras._base.types import Axes, Frozen, Scalar, ScalarOrSchedule
from optax_extras._tree import paths
from optax_extras._tree.options import is_integers
from optax_extras._tree.paths import Entry
from optax_extras._tree.rules import (
    LeafRule,
    hidden_layers,
    option_type,
    require_matches,
    rules_in,
    values_of,
)
from optax_extras._tree.stacks import lengths, other_axes

_FACTOR = checks.Range(0, 1, "(]")


class Scaled(Frozen):
    """A number or a schedule, times a factor. A stack has an array of factors, of its own rank."""

    rate: ScalarOrSchedule
    factor: Any
    # What `factor` is a power of.
    per_layer: tuple[Any, ...] = ()

    def __call__(self, count: Any) -> Any:
        return self.factor * (self.rate(count) if callable(self.rate) else self.rate)


@option_type
class LayerwiseDecay(LeafRule):
    learning_rate: Any
    factor: Any
    layers: str
    before: tuple[str, ...]
    stacked: bool | tuple[int]

    def choices(self) -> list[Any]:
        return [Scaled(1.0, self.factor)]

    def inner_rules(self) -> Iterator[LeafRule]:
        return rules_in(self.learning_rate)

    def values(self, found: Sequence[Entry], wanted: Sequence[Entry], layer_axes: Sequence[int]) -> list[Any]:
        require_matches(found, self.before, "`before` pattern")
        depth = self._stack_depth(found) if self.stacked else self._depth(found)
        rates = values_of(self.learning_rate, found, wanted, layer_axes)
        return [self._scaled(rate, self._factor(e, depth)) for rate, e in zip(rates, wanted, strict=True)]

    def resolve(self, params: Any) -> Any:
        return jax.tree.map(lambda rate: rate if callable(rate.rate) else rate(0), super().resolve(params))

    def _scaled(self, rate: Any, factor: Any) -> Any:
        inner = rate if isinstance(rate, Scaled) else Scaled(rate, 1.0)
        return (
            rate
            if rate is ...
            else Scaled(inner.rate, inner.factor * factor, (*inner.per_layer, self.factor))
        )

    def _factor(self, entry: Entry, depth: int | None) -> Any:
        number = self._number(entry.name, self.layers)
        is_layer = fnmatchcase(entry.name, self.layers) if self.stacked else number is not None
        is_before = any(fnmatchcase(entry.name, pattern) for pattern in self.before)
        if is_layer and is_before:
            raise ValueError(f"'{entry.name}' matches both `layers` and `before`. Narrow one of them.")
        if not (is_layer or is_before):
            return 1.0
        if depth is None:
            raise ValueError(
                f"the rate of '{entry.name}' depends on the number of layers, but all that"
                f" {self.layers!r} could match is hidden from this optimizer. Set that rate with `by_path`."
            )
        if not (is_layer and self.stacked):
            return self.factor ** (depth + 1 if number is None else depth - number)
        others = other_axes(self._stacked_axes(entry), np.ndim(entry.value))
        exponents = np.expand_dims(np.arange(depth, 0, -1.0), others)
        return self.factor ** exponents.astype(getattr(self.factor, "dtype", float))

    def _number(self, name: str, pattern: str) -> int | None:
        if self.stacked:
            return None
        start, end = pattern.split("{}")
        numbers = {
            int(digits[0])
            for digits in re.finditer(r"[0-9]+", name)
            if fnmatchcase(name[: digits.start()], start) and fnmatchcase(name[digits.end() :], end)
        }
        if len(numbers) > 1:
            raise ValueError(
                f"`layers` {self.layers!r} fits the numbers {sorted(numbers)} in '{name}'. Spell out what"
                " stands next to the layer's number."
            )
        return next(iter(numbers), None)

    def _depth(self, found: Sequence[Entry]) -> int | None:
        """One more than the highest number. Layers that are frozen, `None` or in another part count too."""
        whole_layer = re.sub(r"(\{\}[^/]*).*", r"\1", self.layers)
        left_out = [entry.name for entry in found if entry.value is None]
        numbers = {self._number(entry.name, self.layers) for entry in found}
        numbers |= {self._number(name, whole_layer) for name in (*hidden_layers(found), *left_out)}
        if known := [number for number in numbers if number is not None]:
            return max(known) + 1
        require_matches(found, [self.layers], "`layers` pattern")
        return None

    def _stacked_axes(self, entry: Entry) -> Axes:
        """Its one stacked axis, or none if the leaf has too few."""
        (axis,), rank = self.stacked if isinstance(self.stacked, tuple) else (0,), np.ndim(entry.value)
        return (axis % rank,) if -rank <= axis < rank else ()

    def _stack_depth(self, found: Sequence[Entry]) -> int | None:
        require_matches(found, [self.layers], "`layers` pattern")
        stacks = [e for e in found if paths.is_numeric(e.value) and fnmatchcase(e.name, self.layers)]
        depths = [lengths(np.shape(entry.value), self._stacked_axes(entry)) for entry in stacks]
        for entry, depth in zip(stacks, depths, strict=True):
            if not depth or depth != depths[0]:
                axis = "a first axis" if self.stacked is True else f"an axis {self.stacked}"
                raise ValueError(
                    f"the leaves that `layers` matches must be stacked on {axis} of one length, but"
                    f" '{stacks[0].name}' has shape {np.shape(stacks[0].value)}"
                    f" and '{entry.name}' has {np.shape(entry.value)}."
                )
        return depths[0][0] if stacks else None


def read_rate(name: str, given: Any) -> ScalarOrSchedule | LeafRule:
    if not isinstance(given, LeafRule):
        return checks.number_or_schedule(name, given)
    for choice in given.choices():
        if choice is not ...:
            checks.number_or_schedule(name, choice)
    return given


def _read_stacked(given: Any) -> bool | tuple[int]:
    if isinstance(given, bool):
        return given
    if is_integers(given) and len(given) == 1:
        return (int(given[0]),)
    raise (ValueError if is_integers(given) else TypeError)(
        f"`stacked` must be True or False, or a tuple of one axis, got {checks.brief(given)}."
    )


@errors_from("layerwise_decay")
def layerwise_decay(
    learning_rate: ScalarOrSchedule | LeafRule,
    factor: Scalar,
    *,
    layers: str,
    before: str | Sequence[str] = (),
    stacked: bool | tuple[int] = False,
) -> LeafRule:
    """A `learning_rate` that is smaller for lower layers, as is usual in fine-tuning.

    Layer i of L, counted from 0, gets `factor^(L - i)` of the rate. What comes before the layers
    gets `factor^(L + 1)`, and any other leaf the whole rate. L is the highest number plus one.
    Patterns are those of `by_path`.

    Args:
        learning_rate: The rate at the top: a number, a schedule, or another rule.
        factor: What each layer further down multiplies it by, in (0, 1].
        layers: A pattern with `{}` for the layer's number, such as `"h/{}/*"`.
        before: Patterns for the leaves below the first layer, such as embeddings.
        stacked: If true, `layers` is a plain pattern for leaves that hold all layers on their first axis.
            A tuple of one axis, such as `(1,)`, names another.

    Examples:
        >>> rate = ox.layerwise_decay(1.0, 0.5, layers="h/{}", before=["embed"])
        >>> rate.resolve({"embed": 0.0, "h": [0.0, 0.0], "head": 0.0})
        {'embed': 0.125, 'h': [0.25, 0.5], 'head': 1.0}
        >>> tx = ox.adamw(rate)
    """
    stacked, layers = _read_stacked(checks.static("stacked", stacked)), checks.text("layers", layers)
    if layers.count("{}") != (0 if stacked else 1):
        raise ValueError(
            "`layers` must have one {} for the layer's number, as 'h/{}/*' does, or else none and"
            f" `stacked=True`. Got {checks.brief(layers)} with `stacked={stacked}`."
        )
    patterns = (before,) if isinstance(before, str) else before
    if not isinstance(patterns, Sequence) or not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"`before` must be a list of patterns, got {checks.brief(before)}.")
    rate = read_rate("learning_rate", learning_rate)
    return LayerwiseDecay(rate, _FACTOR("factor", factor), layers, tuple(patterns), stacked)
