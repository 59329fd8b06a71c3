"""From a config, as people bring it, to a transformation."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jax.sharding import PartitionSpec

from optax_extras._base import checks
from optax_extras._base.errors import errors_from
from optax_extras._config import text
from optax_extras._config.kinds import VERSION, is_per_leaf
from optax_extras._config.schedules import NamedSchedule, schedule
from optax_extras._engine.arguments import (
    AxisName,
    Convention,
    Count,
    CountOrSchedule,
    Dtype,
    Integer,
    OptionalCount,
    ProductDtype,
    Rate,
    Scale,
    Text,
    Window,
)
from optax_extras._engine.node import FACTORIES, Transformation
from optax_extras._tree.layerwise import layerwise_decay
from optax_extras._tree.rules import LeafRule, by_path, weights_only

# The originals' spellings, and the argument that each sets (`betas`: the first of them).
_ALIASES = {
    "lr": "learning_rate",
    "epsilon": "eps",
    "betas": "b1",
    "no_prox": "proximal",
    "clip": "max_grad_norm",
    **{f"beta{gap}{digit}": f"b{digit}" for gap in ("", "_") for digit in "123"},
}
_MINDSPORE_CLIP = 5.0


def _fields(config: Any, what: str) -> dict[str, Any]:
    if not isinstance(config, Mapping):
        raise TypeError(f"{what} must be a mapping with a 'name', got {config!r}.")
    fields: dict[str, Any] = {}
    for key, value in config.items():
        if text.spelling(key) in fields:
            raise ValueError(f"the key {text.spelling(key)!r} is given twice, in different spellings.")
        fields[text.spelling(key)] = value
    return fields


def _schedule(config: Mapping[Any, Any]) -> NamedSchedule:
    fields = _fields(config, "a schedule")
    names = [fields.pop(key) for key in ("schedule", "name") if key in fields]
    if len(names) != 1:
        raise ValueError(f"a schedule needs its name once, under 'schedule', got {dict(config)!r}.")
    arguments = {
        key: [_schedule(item) for item in value]
        if key == "schedules" and text.is_list(value)
        else _numbers(value)
        for key, value in fields.items()
    }
    return schedule(names[0], **arguments)


def _numbers(value: Any) -> Any:
    if isinstance(value, Mapping):  # JSON turns the steps of `boundaries_and_scales` into text.
        return {text.whole(key): _numbers(item) for key, item in value.items()}
    return [_numbers(item) for item in value] if text.is_list(value) else text.scalar(value)


def _leaf_value(name: str, value: Any) -> Any:
    """One value of a per-leaf option, or a tree of them."""
    if isinstance(value, Mapping):
        if set(value) == {"partition_spec"} and text.is_list(value["partition_spec"]):
            return PartitionSpec(
                *(tuple(part) if text.is_list(part) else part for part in value["partition_spec"])
            )
        return {str(key): _leaf_value(name, item) for key, item in value.items()}
    if text.is_list(value):
        items = [_leaf_value(name, item) for item in value]
        return tuple(items) if name in ("average_axes", "input_axes", "shard_axes") else items
    if name in ("shard_axes", "labels"):  # An axis or a part may be called "0", or "X".
        return value
    return text.spelling(value) if text.spelling(value) in ("flax", "torch") else text.whole(value)


def _has_key(value: Any, key: str) -> bool:
    return isinstance(value, Mapping) and key in map(text.spelling, value)


def _by_path(name: str, config: Any, read: Callable[[str, Any], Any]) -> LeafRule:
    fields = _fields(config, f"`{name}`")
    for key in set(fields) - {"by_path", "default"}:
        raise text.unknown(f"key in `{name}`", key, ("by_path", "default"))
    patterns = fields["by_path"]
    pairs = list(patterns.items()) if isinstance(patterns, Mapping) else patterns
    if not text.is_list(pairs) or not all(
        text.is_list(p) and len(p) == 2 and isinstance(p[0], str) for p in pairs
    ):
        raise TypeError(f"'by_path' in `{name}` must hold pairs of a pattern and a value, got {patterns!r}.")
    table: dict[str, Any] = {}
    for pattern, item in pairs:
        table.setdefault(pattern, read(name, item))
    return by_path(table, read(name, fields["default"]) if "default" in fields else ...)


def _layerwise(name: str, config: Any) -> LeafRule:
    outer = _fields(config, f"`{name}`")
    if len(outer) > 1 or not isinstance(outer["layerwise_decay"], Mapping):
        raise TypeError(
            f"in `{name}`, all arguments of 'layerwise_decay' must be in a mapping under that key."
        )
    readers: dict[str, Any] = {
        "learning_rate": functools.partial(_rate, name),
        "factor": text.scalar,
        "stacked": text.scalar,
    }
    known, arguments = inspect.signature(layerwise_decay).parameters, {}
    for key, value in _fields(outer["layerwise_decay"], f"`{name}`").items():
        if (argument := _ALIASES.get(key, key)) not in known:
            raise text.unknown("key for layerwise_decay", key, known)
        if argument in arguments:
            raise ValueError(f"'layerwise_decay' has `{argument}` twice, in different spellings.")
        arguments[argument] = readers[argument](value) if argument in readers else value
    return layerwise_decay(**arguments)


def _rate(name: str, value: Any) -> Any:
    if _has_key(value, "by_path"):
        return _by_path(name, value, _rate)
    if _has_key(value, "layerwise_decay"):
        return _layerwise(name, value)
    if isinstance(value, Mapping):
        with errors_from(f"`{name}`"):
            return _schedule(value)
    value = text.scalar(value)
    return 0.0 if name == "weight_decay" and value is None else value  # As Keras writes "no decay".


def _is_weights_only(value: Any) -> bool:
    return isinstance(value, str) and text.spelling(value) == "weights_only"


def _in_a_rule(name: str, value: Any) -> Any:
    if _has_key(value, "by_path"):
        return _by_path(name, value, _in_a_rule)
    return weights_only if _is_weights_only(value) and name != "shard_axes" else _leaf_value(name, value)


def _per_leaf(name: str, value: Any) -> Any:
    if _is_weights_only(value) or _has_key(value, "by_path"):
        return _in_a_rule(name, value)
    if isinstance(value, Mapping) and set(value) == {"tree"} and isinstance(value["tree"], Mapping):
        value = value["tree"]
    return None if name != "labels" and text.scalar(value) is None else _leaf_value(name, value)


def _parts(value: Any) -> dict[Any, Transformation]:
    pairs = list(value.items()) if isinstance(value, Mapping) else value
    if not text.is_list(pairs) or not all(
        text.is_list(p) and len(p) == 2 and isinstance(p[0], str | int) for p in pairs
    ):
        raise TypeError("`transforms` must map each label to a config, or list pairs of the two.")
    parts = {label: _build(config, f"`transforms[{label!r}]`") for label, config in pairs}
    if len(parts) < len(pairs):
        raise ValueError("`transforms` lists a label twice.")
    return parts


def _argument(name: str, kind: Any, value: Any) -> Any:
    if name == "tx":
        return _build(value, "`tx`")
    if name == "transformations":
        if not text.is_list(value):
            raise TypeError(f"`transformations` must be a list of configs, got a {type(value).__name__}.")
        return [_build(config, f"`{name}[{index}]`") for index, config in enumerate(value)]
    if name == "transforms":
        return _parts(value)
    if name == "labels" or is_per_leaf(kind):
        return _per_leaf(name, value)
    if kind == Rate or (kind == CountOrSchedule and isinstance(value, Mapping)):
        return _rate(name, value)
    if kind == AxisName:
        return tuple(value) if text.is_list(value) else None if text.scalar(value) is None else value
    if kind == Text:
        return value
    if kind in (Count, CountOrSchedule, Integer, OptionalCount, Window):
        return text.whole(value)
    if kind in (Convention, Dtype, ProductDtype, Scale) and isinstance(value, str):
        value = text.spelling(value)
    value = tuple(_numbers(value)) if text.is_list(value) else text.scalar(value)
    is_off = name == "max_grad_norm" and type(value) in (int, float) and value == 0
    return None if is_off else value


def _expand(key: str, value: Any, parameters: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The arguments, under our names, that one key sets."""
    if key in parameters:
        yield key, value
    elif key == "betas":
        names = [name for name in ("b1", "b2", "b3") if name in parameters]
        if not text.is_list(value) or len(value) != len(names):
            raise ValueError(
                f"`betas` must be a list of {len(names)} numbers ({', '.join(names)}), got {value!r}."
            )
        yield from zip(names, value, strict=True)
    elif key == "no_prox":
        yield "proximal", not checks.flag(key, text.scalar(value))
    elif key == "clip":
        yield "max_grad_norm", _MINDSPORE_CLIP if checks.flag(key, text.scalar(value)) else None
    else:
        yield _ALIASES[key], value


def _build(config: Any, what: str) -> Transformation:
    fields = _fields(config, what)
    version = text.whole(fields.pop("version", VERSION))
    if type(version) is not int or version != VERSION:
        raise ValueError(f"the config has `version` {version!r}, but this release reads version {VERSION}.")
    if "name" not in fields:
        raise ValueError(f"{what} needs a 'name': one of {', '.join(sorted(FACTORIES))}.")
    name = fields.pop("name")
    if text.spelling(name) not in FACTORIES:
        raise text.unknown("name", name, FACTORIES)
    factory = FACTORIES[text.spelling(name)]
    parameters = inspect.signature(factory).parameters
    known = {*parameters, *(alias for alias, target in _ALIASES.items() if target in parameters)}
    arguments: dict[str, Any] = {}
    sources: dict[str, str] = {}
    for key, given in fields.items():
        if key not in known:
            raise text.unknown(f"key for {factory.__name__}", key, known)
        for argument, value in _expand(key, given, parameters):
            if argument in sources:
                raise ValueError(f"{sources[argument]!r} and {key!r} both set `{argument}`. Keep one.")
            sources[argument] = key
            arguments[argument] = _argument(argument, parameters[argument].annotation, value)
    if "transformations" in parameters and not arguments:
        raise ValueError("a chain needs its 'transformations': a list of configs.")
    return factory(*arguments.pop("transformations", ()), **arguments)


@errors_from("from_config")
def from_config(mapping: Mapping[str, Any]) -> Transformation:
    """Builds the transformation that a config describes. It imports and evaluates nothing.

    Takes what `get_config` wrote, and configs as people write them: any letter case, numbers as
    text, lists for tuples, and the originals' spellings (`lr`, `betas`, `beta1`, `beta_1`,
    `epsilon`, `no_prox`, `clip`, and `max_grad_norm` 0 for none). What is left out gets our
    default, which may not be the original's.

    Args:
        mapping: The config, nested at most 32 levels deep.

    Examples:
        >>> tx = ox.from_config({"name": "Adan", "lr": "3e-3", "no_prox": True})
        >>> ox.get_config(tx)["learning_rate"], ox.get_config(tx)["proximal"]
        (0.003, False)
    """
    text.check_size(mapping)
    return _build(mapping, "the config")
