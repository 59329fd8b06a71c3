"""`by_path` and `weights_only`: per-leaf options that go by name."""

import dataclasses
import fnmatch
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jax
import numpy as np

from optax_extras._base.types import PyTree
from optax_extras._tree import paths
from optax_extras._tree.paths import Entry
from optax_extras._tree.roles import names_a_parameter, role
from optax_extras._tree.rows import SparseRows


class LeafRule:
    """The base of `ByPath` and `WeightsOnly`, for annotations. Only `resolve` is public.

    A rule is not callable, because `optax.inject_hyperparams` would take it for a schedule.
    """

    def check(self, found: Sequence[Entry]) -> None:
        """Raises if the rule cannot have been meant for this tree."""

    def value(self, entry: Entry, layer_axes: int = 0) -> Any:
        raise NotImplementedError

    def resolve(self, params: PyTree) -> PyTree:
        """The value for each leaf, as a tree: the function that optax's own options take."""
        found = paths.entries(params)
        self.check(found)
        values = [entry.value if paths.is_absent(entry.value) else self.value(entry) for entry in found]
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


class WeightsOnly(LeafRule):
    """The type of `weights_only`."""

    def value(self, entry: Entry, layer_axes: int = 0) -> bool:
        found = role(entry)
        if found is not None:
            return found in ("kernel", "embedding")
        if isinstance(entry.value, SparseRows):
            return np.ndim(entry.value.values) > np.ndim(entry.value.indices)
        return len(getattr(entry.value, "shape", ())) - layer_axes >= 2

    def __repr__(self) -> str:
        return "weights_only"


weights_only = WeightsOnly()
"""A mask that selects kernels and embeddings, and no bias or norm scale of any rank.

Names decide first. For an unknown name, a rank of 2 or more after any `stacked` axes decides.
Pass `weights_only.resolve` where optax itself wants a mask.
"""


@dataclasses.dataclass(frozen=True)
class ByPath(LeafRule):
    """The type that `by_path` returns."""

    patterns: tuple[tuple[str, Any], ...]
    default: Any

    def value(self, entry: Entry, layer_axes: int = 0) -> Any:
        for pattern, value in self.patterns:
            if fnmatch.fnmatchcase(entry.name, pattern):
                return value
        return self.default

    def check(self, found: Sequence[Entry]) -> None:
        present = [entry for entry in found if entry.value is not None]
        leaf_names = {entry.path[-1:] for entry in present if not paths.is_hidden(entry.value)}
        if not leaf_names:
            return
        # `optax.masked` can hide a whole layer, and with it the names of its leaves.
        hidden_layers = [
            f"{entry.name}/"
            for entry in present
            if entry.path[-1:] not in leaf_names and not names_a_parameter(entry)
        ]
        for pattern, _ in self.patterns:
            if any(fnmatch.fnmatchcase(entry.name, pattern) for entry in present):
                continue
            if not any(_may_match_below(pattern, layer) for layer in hidden_layers):
                raise ValueError(
                    f"the by_path pattern {pattern!r} matches no leaf."
                    f" The paths are: {paths.list_names(present)}."
                )


def _may_match_below(pattern: str, layer: str) -> bool:
    literal = re.split(r"[*?\[]", pattern)[0]
    return literal.startswith(layer) or (literal != pattern and layer.startswith(literal))


def by_path(patterns: Mapping[str, Any], default: Any = ...) -> ByPath:
    """Sets a per-leaf option by the paths of the leaves.

    A path joins keys with `/`, as in `encoder/layers/0/kernel`. A pattern that matches
    no leaf is an error that lists the real paths.

    Args:
        patterns: Shell-style patterns and their values. A pattern must match the whole
            path, `*` also crosses `/`, and the first match wins.
        default: The value for the other leaves. If left out, the option's own default.

    Returns:
        A rule for `mask`, `trust_ratio_mask`, `stacked`, `labels` or any option for axes.
        Its `resolve(params)` gives the values as a tree, for optax's own masks and labels.

    Examples:
        >>> no_bias = ox.by_path({"*/bias": False}, default=True)
        >>> no_bias.resolve({"dense": {"bias": 0.0, "kernel": 1.0}})
        {'dense': {'bias': False, 'kernel': True}}
        >>> tx = ox.adamw(1e-3, weight_decay=0.1, mask=no_bias)
    """
    if not isinstance(patterns, Mapping) or not all(isinstance(key, str) for key in patterns):
        raise TypeError(f"by_path: `patterns` must map strings to values, got {patterns!r}.")
    return ByPath(tuple(patterns.items()), default)
