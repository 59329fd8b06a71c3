"""Guesses at a leaf's input axes, and at the leaves that are no hidden matrix."""

import collections
import dataclasses
import functools
import math
import re

from optax_extras._base.types import Axes, Path
from optax_extras._matrices.guess_stacks import is_convolution
from optax_extras._matrices.layouts import HEADS, is_in_equinox
from optax_extras._matrices.neighbours import Leaf, Model
from optax_extras._tree.purposes import is_flat_key_of_a_bias

_WHOLE_LAYER = ("kernel", "weight", "w")
_WEIGHT = r"(^|_)(w\d*|weights?|kernel|proj)($|_)"
_NO_MATRIX = (
    r"(^|_)(cls|tokens?|pos|positions?|positional|log|table|queries|latents|registers|freqs|codebook"
    r"|codevectors)($|_)"
)
_OF_A_HEAD = r"(^|_)(head|classifier|predictor|predictions|cls|score|logits|vocab|outputs?|fc)($|_)"
_ALWAYS_OUTER = r"^(shared|output|output_layer|tok|tokens?|pos|positions?)$"
_OF_A_BLOCK = r"(^|_)(mlp|ffn|ff|feed_?forward|experts?|moe|block)($|_(?!head))"
# With so many rows, a matrix that is far from square has one for each word.
_VOCABULARY = 5_000


def _is_no_matrix(leaf: Leaf) -> bool:
    if is_flat_key_of_a_bias(leaf.entry._replace(path=(".".join(leaf.levels[-2:]),), siblings=())):
        return True
    if leaf.name in _WHOLE_LAYER:
        return False
    is_one_vector = len(leaf.shape) > 2 and math.prod(leaf.shape) == max(leaf.shape) > 1
    return is_one_vector or bool(re.search(_NO_MATRIX, leaf.name) and not re.search(_WEIGHT, leaf.name))


class AxesGuesser:
    def __init__(self, model: Model) -> None:
        self._model, self._verdict = model, functools.cache(self._vote)
        # As a layout reads them, so that following one suggestion leads to no further one.
        leaves = [
            dataclasses.replace(leaf, input_axes="torch") for leaf in model.leaves if len(leaf.shape) >= 2
        ]
        # Sides are counted by distinct shapes, since a table and its head are alike.
        shapes = {frozenset(leaf.shape) for leaf in leaves if leaf.matrices}
        self._uses = collections.Counter(side for shape in shapes for side in shape)
        self._table_rows = {leaf.shape[0] for leaf in leaves if not (leaf.matrices or leaf.is_vector)}

    def _layout_by_bias(self, leaf: Leaf) -> str | None:
        outputs = math.prod(bias) if (bias := self._model.bias_of(leaf)) else None
        fitting = [name for name, end in (("torch", 0), ("flax", -1)) if leaf.shape[end] == outputs]
        return fitting[0] if len(fitting) == 1 else None

    def _vote(self, module: Path, name: str) -> str | None:
        leaves = (leaf for leaf in self._model.below[module] if leaf.name == name and len(leaf.shape) >= 2)
        votes = collections.Counter(filter(None, map(self._layout_by_bias, leaves)))
        return max(votes, key=votes.__getitem__, default=None)

    def _layout(self, leaf: Leaf) -> str | Axes:
        """A bias has one number for each output. Without one, the nearest layers that have one decide."""
        name = "weight" if "weight" in leaf.name.split("_") or "parametrizations" in leaf.layer else leaf.name
        if is_in_equinox(leaf.entry) or name not in ("weight", "kernel"):
            return leaf.input_axes
        nearest = next(filter(None, (self._verdict(m, name) for m in self._model.ancestors(leaf))), None)
        if name == "kernel":
            return "flax" if nearest == "flax" else leaf.input_axes
        if len(leaf.shape) > 3 and leaf.shape[-1] == leaf.shape[-2] != leaf.shape[0] != leaf.shape[1]:
            nearest = "torch"  # It ends in a square window.
        return self._layout_by_bias(leaf) or nearest or ("torch" if leaf.layer else leaf.input_axes)

    def _is_table_or_head(self, leaf: Leaf) -> bool:
        is_in_block = leaf.is_in_attention or leaf.says(_OF_A_BLOCK) or leaf.says(r"\d", slice(-2))
        # "layer_0/up" is a part of a numbered layer, but "Dense_0/kernel" may be a head.
        is_in_block |= leaf.says(r"\d", slice(-2, -1)) and leaf.name not in _WHOLE_LAYER
        if len(leaf.shape) != 2 or leaf.stacked or is_in_block:
            return False
        is_dense = leaf.name == "kernel" or leaf.holder.startswith("Linear")
        layout = self._layout_by_bias(leaf) or (leaf.input_axes if is_dense else None)
        outputs = {"torch": leaf.shape[:1], "flax": leaf.shape[1:]}.get(str(layout), leaf.shape)
        unread = [side for side in outputs if self._uses[side] == 1]
        is_vocabulary = max(unread, default=0) >= max(_VOCABULARY, 4 * min(leaf.shape))
        is_named = bool(unread) and leaf.says(_OF_A_HEAD)
        if not is_dense:
            return is_vocabulary or is_named or leaf.says(_ALWAYS_OUTER, slice(-2, -1))
        # Every model ends in some dense layer. A small one is worth a warning only if it is called a head.
        if not self._table_rows.isdisjoint(unread):
            return is_vocabulary or is_named
        return (is_vocabulary and is_named) or bool(unread and HEADS.intersection(leaf.layer))

    def _inputs_of_heads(self, leaf: Leaf) -> Axes:
        """Flax's layout gives a kernel one output axis, but one that leads into heads has several."""
        shape, bias = leaf.shape, self._model.bias_of(leaf)
        if len(shape) < 3 or is_convolution(leaf, self._model):
            return ()
        if 1 < len(bias) < len(shape) and shape[-len(bias) :] == bias:
            return tuple(range(len(shape) - len(bias)))
        is_widest_first = leaf.is_in_attention and shape[0] > max(shape[1:])
        return (0,) if leaf.leads_into_heads or is_widest_first else ()

    def guess(self, leaf: Leaf) -> tuple[str | Axes, str]:
        """A value of `input_axes` for a leaf that its layout takes for a matrix, and the reason for it."""
        if _is_no_matrix(leaf):
            return (), "no matrix"
        if self._is_table_or_head(leaf):
            return (), "an embedding table or an output head"
        layout = self._layout(leaf)
        if layout == "flax" and (inputs := self._inputs_of_heads(leaf)):
            return inputs, "a projection with several output axes"
        return layout, f"stored with its {'outputs' if layout == 'torch' else 'inputs'} first"
