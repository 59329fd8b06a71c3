"""What a parameter is for, as far as its name tells."""

import re
from collections.abc import Mapping
from typing import Literal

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
    others = map(_levels, entry.siblings if name.lower() in _BIAS_PARTNERS else ())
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


def names_a_parameter(entry: Entry) -> bool:
    """Whether the last key of the path is a usual name for an array, rather than for a layer."""
    usual = ("kernel", "bias", "scale", "embedding", "weight", "w", *_WHOLE_NAMES, *_BIAS_PARTNERS)
    return bool(entry.path) and entry.path[-1] in usual
