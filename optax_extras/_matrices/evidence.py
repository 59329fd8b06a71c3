"""Signs, in names and shapes, that a leaf is not what its name makes it. None changes a step or a state."""

import collections
import math
import re
from collections.abc import Sequence
from typing import Any, Literal, get_args

import numpy as np

from optax_extras._matrices.names import HEADS, by_class, input_axes_of
from optax_extras._tree import paths
from optax_extras._tree.purposes import as_nested, purpose_of
from optax_extras._tree.rules import weights_only
from optax_extras._tree.stacks import lengths, other_axes, stacked_axes

# What a step may depend on: a leaf's stacked axes, its matrices, AdaHessian's axes, or `weights_only`.
Concern = Literal["stack", "matrix", "average", "weight"]
CONCERNS = get_args(Concern)

_INTO_HEADS = r"^(w_?|to_|linear_|proj_)?(q|k|v|qk|kv|qkv|query|key|value|(query_)?key_value)"
_INTO_HEADS += r"(_?(proj|projection|linear|dense|layer|einsum|kernel|weight|w|[ab]))?$|^c_attn$|^in_proj$"
_MLP = r"expert|moe|mlp|ffn|feed_?forward"
_OF_AN_MLP = r"^(wi|w_?(in|up|gate|down)|w[123]|(gate|up|down|gate_up)_proj|(dense|linear|fc)_?\d*)(_\d)?$"
_NO_MATRIX = r"(^|_)(cls|tokens?|pos|position(s|al)?|log|table|queries|latents|registers|freqs|code\w+)($|_)"
_OF_A_HEAD = r"(^|_)(head|classifier|predictor|predictions|cls|score|vocab|outputs?|fc)($|_)"
_OUTER = r"^(shared|output|output_layer|tok|tokens?|pos|positions?)$"
# With so many rows, a matrix that is far from square has one for each word.
_VOCABULARY = 5_000


class _Leaf:
    """`given` and `axes` are its options. `shape` is without stacked axes, and `()` if it is hidden."""

    def __init__(self, entry: paths.Entry, given: Any = None, axes: Any = "flax") -> None:
        self.entry, self.given, self.order = entry, given, by_class(entry, axes)
        self.levels = tuple(map(str.lower, as_nested(entry).path)) or ("",)
        self.layer, self.name, self.purpose = self.levels[:-1], self.levels[-1], purpose_of(as_nested(entry))
        self.whole = np.shape(entry.value) if paths.is_numeric(entry.value) else ()
        self.stacked = stacked = stacked_axes(entry, given or ())
        self.shape = shape = lengths(self.whole, other_axes(stacked, len(self.whole)))
        self.inputs = input_axes_of(entry, axes, stacked) if shape[1:] and isinstance(axes, str) else ()
        self.outputs_last = (*shape[:0:-1], *shape[:1]) if self.order == "torch" else shape
        self.is_layer = self.name in ("kernel", "weight", "w")
        self.is_vector = self.purpose in ("bias", "scale") or bool(re.fullmatch(r"b(\d|_.*)?", self.name))
        self.is_table = self.purpose == "embedding" or (
            self.name != "kernel" and self.says("emb|table|wte", -2)
        )
        self.is_in_attention = self.says(_INTO_HEADS, -2) or self.says("attn|attention|mha")
        is_in_a_pair = self.name == "0" and "".join(self.layer[-1:]).isdigit()
        *module, own = self.layer if (self.is_layer and self.layer) or is_in_a_pair else self.levels
        stem = own.rstrip("0123456789")
        self.series, self.number = (*module, stem.rstrip("_")), int(own[len(stem) :][:9] or 0)

    def says(self, words: str, start: int = 0, stop: int | None = None) -> bool:
        return any(re.search(words, level) for level in self.levels[start:stop])


class Evidence:
    """`model` has the leaves that `freeze` or a partition hides too: with their shapes, if it is ours."""

    def __init__(self, entries: Sequence[paths.Entry], stacks: Any, axes: Any, model: Sequence[Any]) -> None:
        self.own, shown = list(map(_Leaf, entries, stacks, axes)), {entry.path for entry in entries}
        self.leaves = self.own + [_Leaf(entry) for entry in model if entry.path not in shown]
        self.named, self.shapes = {x.levels: x.shape for x in self.leaves}, {x.whole for x in self.leaves}
        hidden = [x for x in self.leaves if paths.is_hidden(x.entry.value)]
        self.hidden = {(x.series, x.number) for x in hidden if not (x.is_vector or x.is_table)}
        self.hides_biases = any(x.purpose == "bias" for x in hidden)
        weights = [x for x in self.leaves if x.shape[1:] and not x.is_vector]
        self.rows = {x.shape[0] for x in weights if x.is_table}
        layers = [x.outputs_last for x in weights if not x.is_table]
        self.inputs = {n for s in layers for n in (math.prod(s[:-1]), s[-2], s[0] * (len(s) < 4))}
        self.sides = collections.Counter(n for shape in set(map(frozenset, layers)) for n in shape)
        self.heads = {x.outputs_last[0] for x in weights if HEADS.intersection(x.levels[-2:])}
        self.dense = collections.defaultdict[Any, dict[int, int]](dict)
        for leaf in (x for x in weights if len(x.shape) == 2):
            self.dense[leaf.series][leaf.number] = leaf.outputs_last[1]
        # In Mamba and its kin, the convolution that lies beside `in_proj` is depthwise.
        self.mixers = {x.layer[: -x.is_layer or None] for x in self.leaves if x.says("^in_proj", -2)}
        self.orders = {(x.name, x.order, self._order_by_bias(x)) for x in weights}

    def _bias(self, leaf: _Leaf) -> tuple[int, ...]:
        names = (
            ("bias", "b") if leaf.is_layer else (f"b{leaf.name[1:]}",) * bool(re.fullmatch(r"w\d", leaf.name))
        )
        return max((self.named.get((*leaf.layer, name), ()) for name in names), default=())

    def _is_convolution(self, leaf: _Leaf) -> bool:
        shape, holder = leaf.shape, getattr(leaf.entry.holder, "__name__", "")
        is_square = (
            len(shape) > 3 and shape[0] == shape[1] and (leaf.name == "kernel" or shape[0] in (3, 5, 7))
        )
        has_window = is_square or 1 in shape[:2]
        has_window = shape[-1] <= 7 if leaf.name == "weight" else has_window and not leaf.says("einsum")
        return has_window or leaf.says("conv", -2) or holder.startswith("Conv") or len(self._bias(leaf)) == 1

    def _has_an_axis_too_many(self, leaf: _Leaf) -> bool:
        shape, kernel = leaf.shape, self.named.get((*leaf.layer, "kernel"), ())
        if leaf.is_vector:  # Attention has a vector for each head, and a DenseGeneral a bias like its result.
            is_usual = leaf.is_in_attention or (kernel[-2:] == shape and len(set(kernel[:2])) > 1)
            return len(shape) == 2 and min(shape) > 1 and not is_usual
        if len(shape) < 3 or self._is_convolution(leaf) or self._bias(leaf) == shape[1:]:
            return False
        if leaf.says(_INTO_HEADS, -2):  # Its inputs come first, and only in Flax's own may they be few.
            is_fused = leaf.says("qk|kv|key_value|c_attn|in_proj", -2)
            is_flax = len(shape) == 3 and (*leaf.layer[:-1], "out", "kernel") in self.named
            return not is_flax and (shape[0] < max(shape[1:-1]) or (len(shape) > 3 and not is_fused))
        is_unnumbered = leaf.says("^(layers|blocks)$", 0, -1) and not leaf.says(r"^\d+$")
        is_mirrored = shape[-1] != shape[-2] and (*shape[:-2], shape[-1], shape[-2]) in self.shapes
        is_routed = any(shape[0] in self.named.get((*leaf.layer, name), ()) for name in ("router", "gate"))
        is_expert = leaf.name != "kernel" and (is_mirrored or is_routed)
        is_named = is_unnumbered or leaf.says("^scan|^vmap") or leaf.says(_OF_AN_MLP, -2)
        is_named |= leaf.says(_MLP) and (is_mirrored or self.named.get((*leaf.layer, "bias")) != ())
        return (is_named or is_expert) and not leaf.is_in_attention

    def _stacked(self) -> set[_Leaf]:
        """Flax scans layers on the first axis, and MaxText on the second. A stack holds some matrix."""
        odd = {
            x
            for x in self.leaves
            if (x.is_vector if x.given else x.given is None and self._has_an_axis_too_many(x))
        }
        odd = {leaf for leaf in odd if leaf.whole[1:]}
        found, modules = {leaf for leaf in odd if not leaf.is_vector}, collections.defaultdict(list)
        for leaf in (leaf for leaf in self.leaves if paths.is_numeric(leaf.entry.value)):
            for depth in range(len(leaf.levels)):
                modules[leaf.levels[:depth]].append(leaf)
        for module, below in modules.items():
            candidates = {(a, x.whole[a]) for x in odd.intersection(below) for a in x.stacked[:1] or (0, 1)}
            for axis, length in candidates:
                alike = [x for x in below if x.whole[axis : axis + 1] == (length,) and x.whole[1:]]
                alike = [x for x in alike if length < math.prod(x.whole)]
                if len(alike) < len(below):  # Experts may share their layer with other leaves.
                    alike = [x for x in alike if x.layer == module and (x.is_vector or x.whole[2:])]
                if odd.intersection(alike) and any(x.whole[2:] and 1 not in x.whole[-2:] for x in alike):
                    has_vectors = any(leaf.is_vector for leaf in alike)
                    found |= {x for x in alike if x.whole[2:] or (has_vectors and not x.says("router|gate"))}
        return found

    def _order_by_bias(self, leaf: _Leaf) -> str:
        """A bias has one number for each output."""
        outputs = math.prod(self._bias(leaf) or [-1]) if leaf.name != "kernel" or not leaf.shape[2:] else -1
        fitting = [name for name, end in (("torch", 0), ("flax", -1)) if leaf.shape[end] == outputs]
        return fitting[0] if len(fitting) == 1 else ""

    def _is_reversed(self, leaf: _Leaf) -> bool:
        shape, other = leaf.shape, "torch" if leaf.order == "flax" else "flax"
        if found := self._order_by_bias(leaf):
            return found == other
        # Equinox's own layers have their outputs first, and a user's may follow them.
        if any(each.__module__.startswith("equinox") for each in getattr(leaf.entry.holder, "__mro__", ())):
            return leaf.order == "flax" and bool(leaf.inputs) and 1 not in shape
        namesakes = {order for order in ("flax", "torch") if (leaf.name, leaf.order, order) in self.orders}
        if namesakes:
            return other in namesakes
        has_window = len(shape) > 3 and shape[-1] == shape[-2] != shape[0] != shape[1]
        is_torch = leaf.says("(^|_)weight($|_)", -1) or "parametrizations" in leaf.layer
        return other == "torch" and is_torch and (has_window or (bool(leaf.layer) and not self.hides_biases))

    def _is_outer(self, leaf: _Leaf) -> bool:
        """Whether no layer takes in its outputs, and its place, name or size is that of a head or a table."""
        if any(series != leaf.series or number > leaf.number for series, number in self.hidden):
            return False
        (inputs, outputs), series = leaf.outputs_last, self.dense[leaf.series]
        is_fed = self.hidden or any(number < leaf.number and series[number] == inputs for number in series)
        last = max(series, default=0)  # Before it may lie the end of another tower.
        is_last = series.get(last) not in self.inputs and (leaf.number == last or outputs < inputs)
        is_last &= bool(is_fed) and all(outputs < inputs == width for width in self.heads)
        if outputs not in self.inputs and (is_last or leaf.says("logit", -2)):
            return True
        if leaf.says(f"{_MLP}|(^|_)(ff|block)($|_(?!head))") or leaf.says(r"\d", 0, -1 - leaf.is_layer):
            return False
        is_dense = leaf.name == "kernel" or getattr(leaf.entry.holder, "__name__", "").startswith("Linear")
        is_dense |= leaf.number < last or leaf.says("^(dense|linear)", -2, -1)
        hides_its_bias = () in (self.named.get((*leaf.layer, name)) for name in ("bias", "b"))
        is_dense |= hides_its_bias
        ends = [outputs] if is_dense or self._order_by_bias(leaf) == leaf.order else leaf.shape
        unread = max((n for n in ends if self.sides[n] == 1), default=0)
        is_large, is_named = unread >= max(_VOCABULARY, 4 * min(leaf.shape)), unread and leaf.says(_OF_A_HEAD)
        if not is_dense or outputs in self.rows:
            return bool(is_large or is_named or (not is_dense and leaf.says(_OUTER, -2, -1)))
        return bool((is_large and is_named) or (unread and HEADS.intersection(leaf.layer)))

    def _other_reading(self, leaf: _Leaf) -> str:
        shape, bias = leaf.shape, self._bias(leaf)
        is_named = leaf.says(_NO_MATRIX, -1) and not leaf.says(r"(^|_)(w\d*|weights?|kernel|proj)($|_)", -1)
        is_array = not leaf.is_layer and (is_named or (len(shape) > 2 and math.prod(shape) == max(shape) > 1))
        is_mixer = leaf.says("conv", -2) and leaf.layer[: -leaf.is_layer or None] in self.mixers
        is_depthwise = is_mixer or leaf.says("depthwise|(^|_)dw($|_|conv)", -2)
        is_depthwise &= 1 in leaf.outputs_last[:-1]
        if is_array or is_depthwise or (leaf.name != "kernel" and leaf.says("bias(_table)?$", -2, -1)):
            return "it may be no matrix"
        if len(leaf.whole) == 2 and not leaf.is_in_attention and self._is_outer(leaf):
            return "it may be an output head or an embedding table"
        if len(shape) < 3 or leaf.order == "torch" or self._is_convolution(leaf):
            return ""
        into_heads = leaf.says(_INTO_HEADS, -2) or (leaf.is_in_attention and shape[0] > max(shape[1:]))
        inputs = len(shape) - len(bias) if bias[1:] else 1 if into_heads else len(leaf.inputs)
        return "it may have several output axes" * (0 < inputs != len(leaf.inputs))

    def signs(self) -> list[dict[str, str]]:
        """For each leaf, what is in doubt, and why."""
        stacked, found = self._stacked(), [dict[str, str]() for _ in self.own]
        for leaf, signs in zip(self.own, found, strict=True):
            is_named = isinstance(leaf.order, str)
            about = ["matrix"] * bool(leaf.inputs) + ["average"] * is_named
            if is_named and not leaf.entry.path and len(leaf.whole) == 1 and max(leaf.whole) >= 4:
                signs["matrix"] = "it is one flat vector, as `optax.flatten` makes, and so holds no matrix"
            if leaf.inputs and (reason := self._other_reading(leaf)):
                signs["matrix"] = reason
            if is_named and leaf.shape[1:] and not leaf.is_vector and self._is_reversed(leaf):
                signs |= dict.fromkeys(about, "its inputs and outputs may be the other way round")
            if leaf in stacked and leaf.given is None:
                is_selected = weights_only.value(leaf.entry, 0) != weights_only.value(leaf.entry, 1)
                about += ["stack"] * (not leaf.says("einsum", -2)) + ["weight"] * is_selected
                signs |= dict.fromkeys(about, "it may be a stack of layers or experts")
        return found
