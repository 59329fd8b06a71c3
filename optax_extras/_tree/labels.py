"""The labels of a partition, laid over a tree."""

from collections.abc import Hashable
from typing import Any

import jax

from optax_extras._base import checks
from optax_extras._base.types import Frozen, Path, PerLeaf, PyTree
from optax_extras._tree import paths
from optax_extras._tree.options import Option, is_function
from optax_extras._tree.rules import LeafRule


class Label(Frozen):
    """A label as one leaf, even if it is a tuple or `None`."""

    value: Hashable


class Labels(Frozen):
    """The `labels` that the user gave, and the `groups` that they may name."""

    given: PerLeaf
    groups: tuple[Hashable, ...]

    def __post_init__(self) -> None:
        self._option(self.given)

    def _is_label(self, node: Any) -> bool:
        return paths.is_absent(node) or (type(node) is tuple and node in self.groups)

    def _read(self, name: str, value: Any) -> Any:
        if value in self.groups:
            return value
        if value is None or value is ...:  # An error only where a leaf needs a label.
            return ...
        raise ValueError(f"{name} must be one of {', '.join(map(repr, self.groups))}, got {value!r}.")

    def _option(self, given: PerLeaf) -> Option[Any]:
        return Option("labels", given, self._read, ..., self._is_label)

    def for_tree(self, tree: PyTree, params: PyTree) -> PyTree:
        """A prefix of `tree` that holds a `Label` for each part, and `None` where `tree` is absent.

        A label that stands for a whole subtree stays one, as in optax, since that shapes the state.
        """
        wanted = [entry for entry in paths.entries(tree) if not paths.is_absent(entry.value)]
        given = self.given(params) if is_function(self.given) and wanted else self.given
        found = paths.entries(params, lambda node: paths.is_entry(node) or paths.children(node) == [])
        weights = {entry.path: entry for entry in found}
        values = self._option(given).resolve(params, found, [weights.get(e.path, e) for e in wanted], None)
        if unset := [entry for entry, value in zip(wanted, values, strict=True) if value is ...]:
            raise ValueError(f"`labels` has no label, and no `default`, for: {paths.list_names(unset)}.")
        leaves = {entry.path: value for entry, value in zip(wanted, values, strict=True)}
        listed = [] if isinstance(given, LeafRule) or not wanted else paths.entries(given, self._is_label)
        whole = {e.path: e.value for e in listed if e.box is None and not paths.is_absent(e.value)}

        def label(path: Path, node: PyTree) -> PyTree:
            if path in whole and node is not None:
                return Label(checks.static("labels", whole[path]))
            if paths.is_entry(node) or paths.children(node) is None:
                return Label(leaves[path]) if path in leaves else None

            def child(keys: Any, value: PyTree) -> PyTree:
                return label(path if paths.is_box(node) else (*path, paths.key_name(keys)), value)

            return jax.tree.map_with_path(child, node, is_leaf=lambda value: value is not node)

        return label((), tree)
