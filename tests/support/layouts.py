"""Shapes to trace, and layouts in a form to compare."""

import jax

from optax_extras._tree.layout import leaves_of


def shaped(shapes):
    return jax.tree.map(
        lambda shape: jax.ShapeDtypeStruct(tuple(shape), "float32"),
        shapes,
        is_leaf=lambda x: not isinstance(x, dict),
    )


def readings(layout):
    """For each leaf, such as "3 × (8→8) on 0" for matrices that are stacked on the first axis."""

    def text(leaf):
        what = {"matrix": "", "head": "head "}.get(leaf.kind)
        stack = f" on {','.join(map(str, leaf.stacked))}" * bool(leaf.stacked)
        return (leaf.kind if what is None else what + leaf.sizes) + stack

    return {"/".join(path) or "<root>": text(leaf) for path, leaf in leaves_of(layout).items()}
