"""What a parameter is for, as far as its name tells."""

import re
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Literal

from optax_extras._base.types import Path
from optax_extras._tree.paths import Entry

Purpose = Literal["bias", "scale", "kernel", "embedding"]

_WHOLE_NAMES: dict[str, Purpose] = {"offset": "bias", "gamma": "scale"}
# Alone, these may be any matrix, as B is in LoRA. Beside their partner they are biases.
_BIAS_PARTNERS = {"b": "w", "beta": "gamma"}
# In order: "embedding_scale" is a scale.
_WORDS: dict[str, Purpose] = {
    "bias": "bias",
    "biases": "bias",
    "scale": "scale",
    "kernel": "kernel",
    "embedding": "embedding",
    "embeddings": "embedding",
}
# These say how something is held, and not what it is, as in "position_bias_table".
_HOLDERS = ("table", "emb", "embed", "embedding", "embeddings")
_NORM_LAYER = re.compile(r"(^|_)((layer|batch|group|rms|instance|pre|post)?norm|ln|bn)\d*($|_)")

# Muon reads none of the rest, so it may grow. These match a name's words, joined by single spaces.
_TOKEN = r"(cls|class|mask|dist|distillation|reg|register|storage) ?tokens?"
_NORM = r"(layer|batch|group|rms|instance|pre|post)?norm|ln|lnf|bn|rms"
# The decay rates and step sizes of state-space models and RWKV.
_RATE = r"a ?log|log ?a|a (real|imag)|lambda (re|im)|log (dt|step)|time (decay|first|faaaa)"
_NO_WEIGHT = re.compile(
    rf"\b({_TOKEN}|{_RATE}|registers|^gamma|gains?|({_NORM})( f| pre| post| final)?( [gbw]| weight| beta)?)$"
)
_IN_A_NORM = re.compile(r"[gbw]|weights?|alpha|beta|shift")
# What these names are depends on the leaves beside them.
_SHORT = re.compile(r"[gd]|b([qkvo]|[0-9_].*)?")
_EMBEDDING = re.compile(
    rf"\b((tok|token|word|pos|patch|input)?(embs?|embd|embeds?|embedd(er|ings?))|posembed|wte|wpe|{_TOKEN}"
    r"|(token|pos|position|positional) (enc|encoder|encodings?|table)|patchify|(patch|conv) proj(ection)?)\b"
)
# A dense layer embeds inputs only if its name says so: `patch_embed` does, and `bbox_embed` is a head.
_OF_INPUTS = re.compile(
    r"\b(tok|word|vocab|position|posemb|patch|input|obs|time|(pos|conv|src|in|x|t|wte|wpe)\b)"
)
_ON_TOP = re.compile(r"\b(head|out|output|final|after|logits|classifier|pooler|unembed|un embed)\b")


def _levels(key: str) -> list[str]:
    """The keys that a flat checkpoint has joined into one: by dots, by slashes or in a tuple."""
    return re.findall(r"[^./(),']+", key.replace(", ", ",")) or [key]


def as_nested(entry: Entry) -> Entry:
    """`entry` as it would be in a nested tree, and outside any box that gives its one array no name."""
    while (
        entry.siblings == ("0",)
        and entry.parent.path
        and not isinstance(entry.parent.value, list | tuple | Mapping)
    ):
        entry = entry.parent._replace(value=entry.value)
    if not entry.path:
        return entry
    *layer, name = _levels(entry.path[-1])
    # Only these names are read beside a partner, and a flat checkpoint has thousands of siblings.
    has_partner = name.lower() in _BIAS_PARTNERS or _SHORT.fullmatch(name.lower())
    others = map(_levels, entry.siblings if has_partner else ())
    return entry._replace(
        path=tuple(level for key in entry.path for level in _levels(key)),
        siblings=tuple(levels[-1] for levels in others if levels[:-1] == layer),
    )


def purpose_of(entry: Entry) -> Purpose | None:
    """The purpose of a leaf, or `None` where its name does not say."""
    name = entry.path[-1].lower() if entry.path else ""
    if name in _WHOLE_NAMES:
        return _WHOLE_NAMES[name]
    if name in _BIAS_PARTNERS and _BIAS_PARTNERS[name] in map(str.lower, entry.siblings):
        return "bias"
    words = re.split(r"[^a-z]+", name)
    for word, found in _WORDS.items():
        if word in words:
            return found
    # Equinox and torch call everything "weight", so the layer that holds it decides.
    if name == "weight":
        holder = entry.holder.__name__ if entry.holder else ""
        parent = entry.path[-2].lower() if len(entry.path) > 1 else ""
        if holder == "Embedding":
            return "embedding"
        named_as_norm = _NORM_LAYER.search(parent) and not holder.startswith(("Linear", "Conv"))
        if holder.endswith("Norm") or named_as_norm:
            return "scale"
    return None


def is_flat_key_of_a_bias(entry: Entry) -> bool:
    """Whether a flat key calls its layer a bias or a scale, as `relative_attention_bias.weight` does."""
    layers = " ".join(_levels("".join(entry.path[-1:]))[:-1]).lower()
    *_, last = ["", *(word for word in re.findall("[a-z]+", layers) if word not in _HOLDERS)]
    return _WORDS.get(last) in ("bias", "scale") and purpose_of(as_nested(entry)) != "kernel"


def _words(name: str) -> str:
    """`PatchEmbed_0` as "patch embed"."""
    return " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)).lower()


def only_looks_like_a_weight(entry: Entry, layer_axes: int) -> bool:
    """Whether a leaf with a matrix's rank is a gain, a bias, a learned token or a decay rate."""
    entry = as_nested(entry)
    *_, layer, name = ["", "", *entry.path]
    shape, words = getattr(entry.value, "shape", ()), _words(name)
    is_vector = sum(length > 1 for length in shape) - layer_axes <= 1
    if words in ("cls", "class embedding", "cls embedding"):  # As matrices, these are a head and tables.
        return is_vector
    if purpose_of(entry) is not None:
        return False
    if _NO_WEIGHT.search(words):
        return True
    holder = entry.holder.__name__ if entry.holder else ""
    around = _words(f"{holder} {layer}")
    # An adaptive norm computes its gains with a matrix, and a weight norm or a spectral one holds a matrix.
    holds_matrix = words in ("w", "weight") and re.search(r"\b(ada|adaptive|weight|spectral)\b", around)
    is_linear = holds_matrix or re.search(r"\b(linear|dense|conv|fc|proj)\b", around)
    is_norm = holder.endswith("Norm") or (re.search(rf"\b({_NORM})\b", _words(layer)) and not is_linear)
    if is_norm and _IN_A_NORM.fullmatch(words):
        return True
    if _SHORT.fullmatch(name := name.lower()):
        beside = set(map(str.lower, entry.siblings))
        is_bias = (
            name[0] == "b" and f"w{name[1:]}" in beside and f"a{name[1:]}" not in beside
        )  # LoRA has an A.
        if is_bias or beside == {"g", "b"} or (name == "d" and "a_log" in beside):
            return True
    # A vector with axes to broadcast along. A matrix with one output is a weight still.
    is_named = words in ("w", "weight") or _EMBEDDING.search(words)
    return is_vector and len(shape) - layer_axes > 2 and not is_named


def _is_in_a_dense_layer(entry: Entry, all_paths: Container[Path]) -> bool:
    holder = entry.holder.__name__ if entry.holder else ""
    *layer, name = entry.path
    has_bias = name in ("weight", "bias", "w", "b") and any((*layer, b) in all_paths for b in ("bias", "b"))
    return has_bias or name == "kernel" or holder.startswith(("Linear", "Conv"))


def input_embeddings(found: Sequence[Entry], is_layer: Callable[[Entry], bool]) -> set[Path]:
    """The paths of the leaves that embed tokens, positions or patches for these layers."""
    nested = [(entry, as_nested(entry), is_layer(entry)) for entry in found]
    around = {each.path[:end] for _, each, inside in nested if inside for end in range(len(each.path))}
    all_paths = {each.path for _, each, _ in nested}
    embeddings, towers, of_inputs = {}, set(), set()
    for entry, each in ((entry, each) for entry, each, inside in nested if not inside):
        # A module that holds the layers too may have any name, such as `embedding_model`.
        fork = sum(each.path[:end] in around for end in range(1, len(each.path)))
        branch, levels = each.path[: fork + 1], list(map(_words, each.path[fork:]))
        classes, inner = [], entry
        while len(inner.path) > fork + 1:
            classes.append(_words(getattr(inner.holder, "__name__", "")))
            inner = inner.parent
        # T5 and BART call their table `shared`.
        if any(map(_EMBEDDING.search, [*levels, *classes])) or levels == ["shared", "weight"]:
            if not any(map(_ON_TOP.search, levels)):
                embeddings[entry.path] = branch
                named = [name for name in (*levels, *classes) if _EMBEDDING.search(name)]
                is_plain = _EMBEDDING.fullmatch(levels[0].removesuffix(" layer"))
                if (
                    is_plain
                    or any(map(_OF_INPUTS.search, named))
                    or not _is_in_a_dense_layer(each, all_paths)
                ):
                    of_inputs.add(branch)
        elif any(re.search(r"(layers?|blocks?|^h)$", level) for level in levels[1:-1]):
            towers.add(branch)  # It has layers of its own, which its embeddings feed.
    return {path for path, branch in embeddings.items() if branch in of_inputs and branch not in towers}


def names_a_parameter(entry: Entry) -> bool:
    """Whether the last key of the path is a usual name for an array, rather than for a layer."""
    usual = ("kernel", "bias", "scale", "embedding", "weight", "w", *_WHOLE_NAMES, *_BIAS_PARTNERS)
    return bool(entry.path) and entry.path[-1] in usual
