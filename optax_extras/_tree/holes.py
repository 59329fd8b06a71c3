"""A state keeps its holes out of Flax's boxes, since a trainer takes every box for an array.

A hole is an `optax.MaskedNode`, where a stage has no moment for a leaf. If the gradients come in boxes, as in
Linen, the holes go back into theirs while a stage reads them, so that its trees have one structure.
"""

from typing import Any

import jax

from optax_extras._base.types import PyTree
from optax_extras._tree import paths


def _is_place(node: Any) -> bool:
    return paths.is_box(node) or paths.is_entry(node)


def _is_boxed_hole(node: Any) -> bool:
    return paths.is_box(node) and any(map(paths.is_hidden, jax.tree.leaves(node, paths.is_hidden)))


def bare(state: PyTree) -> PyTree:
    def opened(node: Any) -> Any:
        is_empty_ref = paths.is_box(node) and getattr(node, "ref", False) and not jax.tree.leaves(node)
        return jax.tree.leaves(node, paths.is_absent)[0] if is_empty_ref or _is_boxed_hole(node) else node

    return jax.tree.map(opened, state, is_leaf=paths.is_box)


def may_need_boxes(state: PyTree, gradients: PyTree) -> bool:
    has_boxes = any(map(paths.is_box, jax.tree.leaves(gradients, _is_place)))
    return has_boxes and any(map(paths.is_hidden, jax.tree.leaves(state, _is_place)))


def boxed_as(model: PyTree, tree: PyTree) -> PyTree:
    """`tree` with a box around each hole where `model` has one, or `tree` itself if none needs it."""
    changed = []

    def in_its_box(place: Any, node: Any) -> Any:
        if not (paths.is_hidden(node) and paths.is_box(place)):
            return node
        changed.append(node)
        return jax.tree.map(lambda _: node, place, is_leaf=paths.is_entry)

    try:
        result = jax.tree.map(in_its_box, model, tree, is_leaf=_is_place)
    except ValueError:  # The trees differ in more than that, which their reader will say.
        return tree
    return result if changed else tree
