"""`by_path` and `weights_only`: per-leaf options that go by name."""

import re
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NoReturn

import jax
import numpy as np

from optax_extras._base import checks
from optax_extras._base.pickling import PublicName
from optax_extras._base.types import Immutable, PyTree
from optax_extras._tree import paths
from optax_extras._tree.paths import Entry
from optax_extras._tree.purposes import (
    as_nested,
    is_flat_key_of_a_bias,
    names_a_parameter,
    only_looks_like_a_weight,
    purpose_of,
)
from optax_extras._tree.rows import SparseRows


class LeafRule:
    """The type of `by_path`, `weights_only` and `layerwise_decay` rules. Only `resolve` is public.

    A rule is not callable, because `optax.inject_hyperparams` would take it for a schedule.
    """

    def choices(self) -> list[Any]:
        """The values that it can give, so that they can be checked before there is a tree."""
        return [True]

    def inner_rules(self) -> Iterator["LeafRule"]:
        return iter(())

    def values(self, found: Sequence[Entry], wanted: Sequence[Entry], layer_axes: Sequence[int]) -> list[Any]:
        """The value for each of `wanted`. Raises if the rule cannot have been meant for the tree `found`."""
        return list(map(self.value, wanted, layer_axes))

    def value(self, entry: Entry, layer_axes: int = 0) -> Any:
        """All that a rule needs to define if it looks at one leaf at a time."""
        raise NotImplementedError

    def resolve(self, params: PyTree) -> PyTree:
        """The value for each leaf, as a tree: the function that optax's own options take."""
        found = paths.entries(params)
        wanted = [entry for entry in found if not paths.is_absent(entry.value)]
        chosen = iter(self.values(found, wanted, [0] * len(wanted)))
        values = [entry.value if paths.is_absent(entry.value) else next(chosen) for entry in found]
        unset = [entry for entry, value in zip(found, values, strict=True) if value is ...]
        if unset:  # optax would read the placeholder as true.
            raise ValueError(
                f"by_path: `resolve` needs a `default`, as no pattern matches: {paths.list_names(unset)}."
            )
        return jax.tree.unflatten(jax.tree.structure(params, is_leaf=paths.is_entry), values)

    def __bool__(self) -> NoReturn:
        # `optax.masked` would read the rule as one true flag, and silently select everything.
        raise TypeError(
            f"{self!r} is an option for optax_extras. To use it with optax's own"
            " `mask` or labels, pass its `.resolve` method."
        )


def rules_in(option: Any) -> Iterator[LeafRule]:
    """`option` if it is a rule, and the rules inside it at any depth."""
    if isinstance(option, LeafRule):
        yield option
        yield from option.inner_rules()


def values_of(option: Any, found: Sequence[Entry], wanted: Sequence[Entry], axes: Sequence[int]) -> list[Any]:
    return option.values(found, wanted, axes) if isinstance(option, LeafRule) else [option] * len(wanted)


def is_weight(entry: Entry, layer_axes: int) -> bool:
    """Muon's layouts go by this, so it decides what a saved state holds, and must not change."""
    found = purpose_of(as_nested(entry))
    if found is not None:
        return found in ("kernel", "embedding")
    if isinstance(entry.value, SparseRows):
        return np.ndim(entry.value.values) > np.ndim(entry.value.indices)
    return len(getattr(entry.value, "shape", ())) - layer_axes >= 2


class WeightsOnly(LeafRule):
    """The type of `weights_only`."""

    def value(self, entry: Entry, layer_axes: int = 0) -> bool:
        if entry.is_weight is not None:
            return entry.is_weight
        return is_weight(entry, layer_axes) and not (
            is_flat_key_of_a_bias(entry) or only_looks_like_a_weight(entry, layer_axes)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return PublicName("weights_only").__reduce__()

    def __repr__(self) -> str:
        return "weights_only"


weights_only = WeightsOnly()
"""A weight decay mask that selects kernels and embeddings, and no bias or norm scale of any rank.

With a `layout`, it selects that layout's matrices, heads and tables. Otherwise names decide first, and also
leave out learned tokens and a state-space model's decay rates. For an unknown name, a rank of 2 or more after
any `stacked` axes decides.
Pass `weights_only.resolve` where optax itself wants a mask.
"""


class ByPath(Immutable, LeafRule):
    """The type that `by_path` returns."""

    patterns: tuple[tuple[str, Any], ...]
    default: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return PublicName("by_path"), (dict(self.patterns), self.default)

    @property
    def _options(self) -> list[Any]:
        return [*(value for _, value in self.patterns), self.default]

    def choices(self) -> list[Any]:
        return [
            c
            for option in self._options
            for c in (option.choices() if isinstance(option, LeafRule) else [option])
        ]

    def inner_rules(self) -> Iterator[LeafRule]:
        return (rule for option in self._options for rule in rules_in(option))

    def values(self, found: Sequence[Entry], wanted: Sequence[Entry], layer_axes: Sequence[int]) -> list[Any]:
        patterns = [pattern for pattern, _ in self.patterns]
        require_matches(found, patterns, "by_path pattern")
        values: dict[int, Any] = {}
        for pattern, option in zip([*patterns, "*"], self._options, strict=True):
            mine = [
                i for i, entry in enumerate(wanted) if i not in values and fnmatchcase(entry.name, pattern)
            ]
            chosen = values_of(option, found, [wanted[i] for i in mine], [layer_axes[i] for i in mine])
            values.update(zip(mine, chosen, strict=True))
        return [values[index] for index in range(len(wanted))]


def hidden_layers(found: Sequence[Entry]) -> list[str]:
    """`optax.masked` can hide a whole layer, and with it the names of its leaves."""
    leaf_names = {entry.path[-1:] for entry in found if not paths.is_absent(entry.value)}
    hidden = (entry for entry in found if paths.is_hidden(entry.value))
    return [
        entry.name for entry in hidden if entry.path[-1:] not in leaf_names and not names_a_parameter(entry)
    ]


def require_matches(found: Sequence[Entry], patterns: Sequence[str], what: str) -> None:
    if all(paths.is_absent(entry.value) for entry in found):
        return
    present = [entry for entry in found if entry.value is not None]
    for pattern in patterns:
        if any(fnmatchcase(entry.name, pattern) for entry in present):
            continue
        if not any(_may_match_below(pattern, f"{layer}/") for layer in hidden_layers(found)):
            raise ValueError(
                f"the {what} {checks.brief(pattern)} matches no leaf."
                f" The paths are: {paths.list_names(present)}."
            )


def _may_match_below(pattern: str, layer: str) -> bool:
    literal = re.split(r"[*?\[]|\{\}", pattern)[0]
    return literal.startswith(layer) or (literal != pattern and layer.startswith(literal))


def by_path(patterns: Mapping[str, Any], default: Any = ...) -> ByPath:
    """Sets a per-leaf option by the paths of the leaves.

    A path joins keys with `/`, as in `encoder/layers/0/kernel`. A pattern that matches
    no leaf is an error that lists the real paths.

    Args:
        patterns: Shell-style patterns and their values. A pattern must match the whole
            path, `*` also crosses `/`, and the first match wins.
        default: The value for the other leaves. If left out, the option's own default. This, or the
            value of a pattern, may be another rule, such as `weights_only`.

    Returns:
        A rule for `learning_rate`, `weight_decay`, a mask, `stacked`, `labels` or any option for axes.
        Its `resolve(params)` gives the values as a tree, for optax's own masks and labels.

    Examples:
        >>> no_bias = ox.by_path({"*/bias": False}, default=True)
        >>> no_bias.resolve({"dense": {"bias": 0.0, "kernel": 1.0}})
        {'dense': {'bias': False, 'kernel': True}}
        >>> tx = ox.adamw(1e-3, weight_decay=0.1, mask=no_bias)
    """
    if not isinstance(patterns, Mapping) or not all(isinstance(key, str) for key in patterns):
        raise TypeError(f"by_path: `patterns` must map strings to values, got {checks.brief(patterns)}.")
    return ByPath(tuple(patterns.items()), default)
