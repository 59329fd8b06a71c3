"""`layerwise_decay`: a rate that shrinks from the top layer down."""

import functools
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

import jax
import numpy as np

from optax_extras._base import checks
from optax_extras._base.checks import errors_from
from optax_extras._base.pickling import PublicName
from optax_extras._base.types import Frozen, Immutable, Scalar, ScalarOrSchedule
from optax_extras._tree.layer_numbers import LayerCount, Numbers, Stacks
from optax_extras._tree.options import is_integers
from optax_extras._tree.paths import Entry
from optax_extras._tree.purposes import input_embeddings
from optax_extras._tree.rates import GivenRate, RateTree, read_rate
from optax_extras._tree.rules import LeafRule, require_matches, rules_in, values_of
from optax_extras._tree.stacks import other_axes

_FACTOR = checks.Range(0, 1, "(]")


class Scaled(Frozen):
    """A number or a schedule, times a factor. A stack has an array of factors, of its own rank."""

    rate: ScalarOrSchedule
    factor: Any
    # What `factor` is made of: the numbers that it is a power of, and any factor for the width.
    per_layer: tuple[Any, ...] = ()

    def __call__(self, count: Any) -> Any:
        return self.factor * (self.rate(count) if callable(self.rate) else self.rate)


def scaled(rate: Any, factor: Any, made_of: Any) -> Scaled:
    inner = rate if isinstance(rate, Scaled) else Scaled(rate, 1.0)
    return Scaled(inner.rate, inner.factor * factor, (*inner.per_layer, made_of))


class LayerwiseDecay(Immutable, LeafRule):
    learning_rate: Any
    factor: Any
    layers: str | tuple[str, ...]
    before: tuple[str, ...] | None
    stacked: bool | tuple[int]

    def __reduce__(self) -> tuple[Any, ...]:
        rate = self.learning_rate.tree if isinstance(self.learning_rate, RateTree) else self.learning_rate
        return functools.partial(PublicName("layerwise_decay"), **vars(self) | {"learning_rate": rate}), ()

    def choices(self) -> list[Any]:
        return [Scaled(1.0, self.factor)]

    def inner_rules(self) -> Iterator[LeafRule]:
        return rules_in(self.learning_rate)

    def values(self, found: Sequence[Entry], wanted: Sequence[Entry], layer_axes: Sequence[int]) -> list[Any]:
        require_matches(found, self.before or (), "`before` pattern")
        numbering = Stacks(self.layers, self.stacked) if self.stacked else Numbers(self.layers)
        layers = numbering.layers_in(found)
        rates = values_of(self.learning_rate, found, wanted, layer_axes)
        if self.before is None:
            before = input_embeddings(found, lambda entry: numbering.key_of(entry.name) is not None)
        else:
            before = {e.path for e in wanted if any(fnmatchcase(e.name, pattern) for pattern in self.before)}
        factors = (self._factor(entry, entry.path in before, numbering, layers) for entry in wanted)
        return [r if r is ... else scaled(r, f, self.factor) for r, f in zip(rates, factors, strict=True)]

    def resolve(self, params: Any) -> Any:
        return jax.tree.map(lambda r: r if callable(r.rate) else r(0), super().resolve(params))

    def _factor(
        self, entry: Entry, is_before: bool, numbering: Numbers | Stacks, layers: LayerCount | None
    ) -> Any:
        key = numbering.key_of(entry.name)
        if key is not None and is_before:
            raise ValueError(f"'{entry.name}' matches both `layers` and `before`. Narrow one of them.")
        if key is None and not is_before:
            return 1.0
        if layers is None:
            raise ValueError(
                f"the learning rate of '{entry.name}' depends on the number of layers, but what"
                f" {self.layers!r} could match is hidden from this optimizer. Set it with `by_path`."
            )
        if key is None:
            return self.factor ** (layers.depth + 1)
        above = layers.depth - layers.first[key]
        if isinstance(numbering, Numbers):
            return self.factor**above
        (axis,), shape = numbering.axes_of(entry), np.shape(entry.value)
        exponents = np.expand_dims(above - np.arange(float(shape[axis])), other_axes((axis,), len(shape)))
        return self.factor ** exponents.astype(getattr(self.factor, "dtype", float))


def _read_stacked(given: Any) -> bool | tuple[int]:
    if isinstance(given, bool):
        return given
    if is_integers(given) and len(given) == 1:
        return (int(given[0]),)
    raise (ValueError if is_integers(given) else TypeError)(
        f"`stacked` must be True or False, or a tuple of one axis, got {checks.brief(given)}."
    )


def _read_patterns(name: str, given: Any) -> tuple[str, ...]:
    patterns = (given,) if isinstance(given, str) else given
    if not isinstance(patterns, Sequence) or not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"`{name}` must be a list of patterns, or one, got {checks.brief(given)}.")
    return tuple(patterns)


@errors_from("layerwise_decay")
def layerwise_decay(
    learning_rate: GivenRate,
    factor: Scalar,
    *,
    layers: str | Sequence[str],
    before: str | Sequence[str] | None = None,
    stacked: bool | tuple[int] = False,
) -> LeafRule:
    """A `learning_rate` that is smaller for lower layers, as is usual in fine-tuning.

    Layer i of L, counted from 0, gets `factor^(L - i)` of the learning rate. What comes before the layers
    gets `factor^(L + 1)`, and any other leaf gets all of it. L is the highest number plus one.
    Patterns are those of `by_path`.

    Args:
        learning_rate: The learning rate of the top of the model: a number, a schedule, or another rule.
        factor: What each layer further down multiplies it by, in (0, 1].
        layers: A pattern with `{}` for the layer's number, such as `"h/{}/*"`. It may have several, or be a
            list of patterns. The layers found are then numbered from 0, in the order of the list and then of
            their numbers.
        before: Patterns for the leaves below the first layer. By default those are the embeddings outside
            the layers, which are known by their names or their class. `()` says that there are none.
        stacked: If true, `layers` is a plain pattern for leaves that hold all layers on their first axis.
            A tuple of one axis, such as `(1,)`, names another.

    Examples:
        >>> rate = ox.layerwise_decay(1.0, 0.5, layers="h/{}")
        >>> rate.resolve({"embed": 0.0, "h": [0.0, 0.0], "head": 0.0})
        {'embed': 0.125, 'h': [0.25, 0.5], 'head': 1.0}
        >>> tx = ox.adamw(rate)
    """
    stacked, patterns = _read_stacked(checks.static("stacked", stacked)), _read_patterns("layers", layers)
    if any("{}" in pattern for pattern in patterns) == bool(stacked) or not patterns:
        raise ValueError(
            "`layers` must have one {} or more for a layer's numbers, as 'h/{}/*' does, or else none and"
            f" `stacked=True`. Got {checks.brief(layers)} with `stacked={stacked}`."
        )
    rate = read_rate("learning_rate", learning_rate)
    return LayerwiseDecay(
        rate,
        _FACTOR("factor", factor),
        layers if isinstance(layers, str) else patterns,
        None if before is None else _read_patterns("before", before),
        stacked,
    )
