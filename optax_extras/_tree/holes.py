"""A state keeps its holes out of Flax's boxes, since a trainer takes every box for an array.

A hole is an `optax.MaskedNode`, where a stage has no moment for a leaf. If the gradients come in boxes, as in
Linen, the holes go back into theirs for one step, so that all the trees have the same structure.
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


def boxed(state: PyTree, params: PyTree) -> PyTree:
    """`state` with each bare hole in its parameter's box. If there is none, the result is `state` itself."""
    has_boxes = any(map(paths.is_box, places := jax.tree.leaves(params, _is_place)))
    if not (has_boxes and any(map(paths.is_hidden, jax.tree.leaves(state, _is_place)))):
        return state
    changed = []

    def is_like_params(node: Any) -> bool:
        may_be = type(node) is type(params) or len(places) == 1  # Spares most nodes the comparison.
        return may_be and paths.same_structure(node, params, _is_place)

    def in_its_box(node: Any, param: Any) -> Any:
        if not (paths.is_hidden(node) and paths.is_box(param)):
            return node
        changed.append(node)
        return jax.tree.map(lambda _: node, param, is_leaf=paths.is_entry)

    def like_params(node: Any) -> Any:
        return jax.tree.map(in_its_box, node, params, is_leaf=_is_place) if is_like_params(node) else node

    result = jax.tree.map(like_params, state, is_leaf=is_like_params)
    return result if changed else state
