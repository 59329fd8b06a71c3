"""Leaves that never change."""

from collections.abc import Iterator
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import optax

from optax_extras._base.types import Path, PerLeaf, PyTree
from optax_extras._engine import Context, Leaves, Node, Step, Transformation, kinds, public
from optax_extras._engine.factories import PublicCall
from optax_extras._interop import lookahead
from optax_extras._interop.opaque import node_of
from optax_extras._matrices.doubts import require_weights
from optax_extras._tree import paths
from optax_extras._tree.layout import is_relative
from optax_extras._tree.options import Option, read_flag
from optax_extras._tree.rules import LeafRule


def _hidden(tree: PyTree, frozen: set[Path]) -> PyTree:
    def shown(entry: paths.Entry) -> Any:
        return optax.MaskedNode() if entry.path in frozen and entry.value is not None else entry.value

    return paths.map_entries(shown, tree)


def _hole_for_none(gradient: PyTree, weights: PyTree) -> PyTree:
    """optax wants the same holes in both trees."""
    return weights if gradient is None and not jax.tree.leaves(weights) else gradient


def _require_factors(inner: Node, params: PyTree, context: Context) -> None:
    nodes: list[Node] = []
    inner.visit(lambda node, *_: nodes.append(node), params, context)
    if not any(isinstance(node, PublicCall) and node.has_relative_layout for node in nodes):
        raise ValueError(
            "`layout` comes from `relative_to`, but here it serves only `mask`, so no learning rate would"
            " get its factor. Give it to the `adamw`, `adan`, `sparse_adan` or `muon` inside too."
        )


class Freeze(Node):
    """Its state is that of `inner`, which has a hole for each frozen leaf."""

    inner: Node
    mask: Option[bool | None]

    def frozen(self, params: PyTree, context: Context) -> set[Path]:
        params = context.held.narrowed(params)
        found = paths.entries(params)
        present = [entry for entry in found if not paths.is_absent(entry.value)]
        flags = self.mask.resolve(params, found, present, None)
        if unset := [entry for entry, flag in zip(present, flags, strict=True) if flag is None]:
            raise TypeError(f"`mask` must be True or False, but is None for: {paths.list_names(unset)}.")
        return {entry.path for entry, flag in zip(present, flags, strict=True) if flag}

    def children(self, params: PyTree, context: Context) -> list[tuple[Node, PyTree]]:
        return [(self.inner, _hidden(params, self.frozen(params, context)))]

    def states_inside(self, state: PyTree) -> list[tuple[str, Node, PyTree]]:
        return [("inner", self.inner, state)]

    def facts(self, leaves: Leaves) -> Iterator[tuple[str, paths.Entry, Any]]:
        frozen = self.frozen(leaves.tree, Context({}))
        return (("frozen", entry, "yes") for entry in leaves.found if entry.path in frozen)

    def start(self, params: PyTree, context: Context) -> PyTree:
        if not self.mask.source.goes_by_names:
            require_weights(Leaves(params, context), self.mask)
        trained = _hidden(params, self.frozen(params, context))
        if is_relative(self.mask.source.layout):
            _require_factors(self.inner, trained, context)
        return self.inner.start(trained, context)

    def run(self, updates: PyTree, state: PyTree, params: PyTree, context: Context) -> tuple[PyTree, PyTree]:
        updates = lookahead.for_both_copies(updates, params)
        whole = Step(updates, params, context, takes_rows=True)
        frozen = self.frozen(whole.tree, context)
        gradients, weights = _hidden(updates, frozen), _hidden(params, frozen)
        if params is not None:
            gradients = jax.tree.map(_hole_for_none, gradients, weights, is_leaf=paths.is_entry)
        whole.map(lambda _, gradient: jnp.zeros_like(gradient))
        zeros = whole.result(whole.result_dtypes)
        moves, state = self.inner.run(gradients, state, weights, context)

        def merged(still: PyTree, move: PyTree) -> PyTree:
            return move if jax.tree.leaves(move) else still

        return jax.tree.map(merged, zeros, moves, is_leaf=paths.is_entry), state


def _read_frozen(label: str, value: Any) -> bool | None:
    return None if value is None else read_flag(label, value)


class _Frozen(kinds.EachLeaf):
    def __call__(self, name: str, given: PerLeaf) -> Option[Any]:
        # Elsewhere a mask of `None` selects everything, which here would silently stop all training.
        if given is None or (isinstance(given, LeafRule) and any(c is None for c in given.choices())):
            raise TypeError(
                f"`{name}` must be True for the leaves to freeze and False for the rest, not None."
            )
        return super().__call__(name, given)


@public
def freeze(
    tx: optax.GradientTransformation,
    mask: Annotated[PerLeaf, _Frozen(_read_frozen, default=False)],
    *,
    layout: kinds.AnyLayout = None,
) -> Transformation:
    """Gives the leaves where `mask` is true zero updates, and hides them from `tx`.

    They have no optimizer state, get no weight decay, and count in none of its norms. So put this outside
    every other wrapper. It accepts `SparseRows`.

    Args:
        tx: Any gradient transformation.
        mask: The leaves to freeze, in any per-leaf form. Those that a rule does not match train.
        layout: What `weights_only` goes by in `mask`. An optimizer inside needs its own.

    Examples:
        >>> tx = ox.freeze(optax.sgd(1.0), ox.by_path({"embed": True}))
        >>> params = {"embed": 1.0, "head": 1.0}
        >>> jax.tree.map(float, tx.update(params, tx.init(params), params)[0])
        {'embed': 0.0, 'head': -1.0}
    """
    return Freeze(node_of(tx), mask).transformation()
