"""From the data of one argument to its value: a number, a schedule, a rule or a tree."""

import functools
import inspect
import itertools
import re
from collections.abc import Callable, Mapping
from typing import Any

from jax.sharding import PartitionSpec

from optax_extras._base import checks
from optax_extras._config import text
from optax_extras._config.blocks import Settings, fields_of, unpack
from optax_extras._config.keys import SPELLINGS
from optax_extras._config.layouts import layout_from
from optax_extras._config.limits import Unordered
from optax_extras._config.origins import OPTAX, OURS, SCHEDULES, Origin
from optax_extras._config.problems import Problems
from optax_extras._config.schedules import NamedSchedule, checked_argument, find_schedule, schedule
from optax_extras._engine import kinds
from optax_extras._engine.factories import FACTORIES
from optax_extras._tree.layerwise import layerwise_decay
from optax_extras._tree.rules import LeafRule, by_path, weights_only

VERSION = 2
# In the place of a rate that has a problem, so that what surrounds it can still be checked.
_STAND_IN = schedule("constant", value=1)
_MAX_UNORDERED_PATTERNS = 200
_TUPLES = ("average_axes", "input_axes", "splits")
_NAMES_A_SCHEDULE = ("schedule", "name", "_target_", "class_name")


def kind_of(factory: str, argument: str) -> Any:
    parameters: Any = inspect.signature(FACTORIES[factory]).parameters if factory in FACTORIES else {}
    if argument not in parameters:
        raise ValueError(f"no rule with `{argument}` has this name here. Call `register` for it first.")
    return parameters[argument].annotation


def is_per_leaf(kind: Any) -> bool:
    return any(isinstance(reader, kinds.EachLeaf) for reader in getattr(kind, "__metadata__", ()))


def _numbers(value: Any) -> Any:
    if isinstance(value, Mapping):  # JSON turns the steps of `boundaries_and_scales` into text.
        return {text.whole(key): _numbers(item) for key, item in value.items()}
    return [_numbers(item) for item in value] if text.is_list(value) else text.scalar(value)


def _schedule_origin(fields: dict[str, Any], problems: Problems) -> tuple[Origin, dict[str, Any]]:
    """Which schedule `fields` name, and the rest of them."""
    block = unpack(fields, problems) if fields.keys() & {"_target_", "class_name"} else None
    if block is not None and (block.library, block.name) != (OURS, "schedule"):
        origin = Origin(block.name) if block.library == OPTAX else SCHEDULES.get(block.full_name)
        if origin is None:
            raise text.unknown("schedule", [block.written], [*SCHEDULES, "those of optax"], hint=False)
        return origin._replace(keys={**block.dialect.keys, **origin.keys}), block.fields
    rest = dict(fields if block is None else block.fields)
    names = [rest.pop(key) for key in ("schedule", "name") if key in rest]
    if len(names) != 1:
        raise ValueError(f"a schedule needs its name once, under 'schedule', got {checks.brief(fields)}.")
    return Origin(names[0], keys={} if block is None else block.dialect.keys), rest


def _schedule(config: Any, problems: Problems) -> NamedSchedule:
    try:
        if not isinstance(config, Mapping):
            raise TypeError(f"a schedule must be a mapping with a 'name', got {checks.brief(config)}.")
        origin, fields = _schedule_origin(fields_of(config, problems), problems)
        name, signature = find_schedule(origin.ours)
    except (TypeError, ValueError) as error:
        problems.add(error)
        return _STAND_IN
    settings = Settings(problems)
    settings.read(name, fields, signature.parameters, [origin.keys])
    arguments = {
        str(key): [
            _schedule(item, problems.of_block(f"`{key}[{index}]`")) for index, item in enumerate(value)
        ]
        if key == "schedules" and text.is_list(value)
        else _numbers(text.listed(value) if key == "boundaries" else value)
        for key, value in {**origin.defaults, **settings.values}.items()
    }
    make = functools.partial(schedule, name)
    return settings.call(name, make, signature.parameters, arguments, checked_argument) or _STAND_IN


def _names(value: Any) -> Any:
    """Mesh axes. A name may be any text, so only brackets make a tuple."""
    if not (
        isinstance(value, str) and value.startswith(("(", "[")) and text.is_list(items := text.listed(value))
    ):
        return value
    return [None if text.scalar(item) is None else item for item in items]


def _leaf_value(name: str, value: Any) -> Any:
    """One value of a per-leaf option, or a tree of them."""
    if name == "shard_axes":
        value = _names(value)
    elif name == "stacked" or name in _TUPLES:
        value = text.tupled(value)
        if name == "stacked" and isinstance(value, tuple):  # It was text, so it is no tree.
            return tuple(map(text.whole, value))
    if isinstance(value, Mapping):
        if set(value) == {"partition_spec"} and text.is_list(parts := _names(value["partition_spec"])):
            return PartitionSpec(*(tuple(part) if text.is_list(part) else part for part in parts))
        if name == "stacked" and len(value) == 1 and _has_key(value, "axes"):
            (axes,) = map(text.tupled, value.values())
            if text.is_list(axes):
                return tuple(map(text.whole, axes))
        return {str(key): _leaf_value(name, item) for key, item in value.items()}
    if text.is_list(value):
        items = [_leaf_value(name, item) for item in value]
        return tuple(items) if name in (*_TUPLES, "shard_axes") else items
    if name in ("shard_axes", "labels"):  # An axis or a part may be called "0", or "X".
        return value
    return text.spelling(value) if text.spelling(value) in ("flax", "torch") else text.whole(value)


def _has_key(value: Any, key: str) -> bool:
    return isinstance(value, Mapping) and key in map(text.spelling, value)


def _order_may_matter(patterns: Mapping[str, Any]) -> bool:
    """Whether two patterns with different values could match one path, by their literal starts and ends."""
    pieces = [(re.split(r"[*?\[\]]", pattern), value) for pattern, value in patterns.items()]
    return len(pieces) > _MAX_UNORDERED_PATTERNS or any(
        (len(a) > 1 or len(b) > 1)
        and (a[0].startswith(b[0]) or b[0].startswith(a[0]))
        and (a[-1].endswith(b[-1]) or b[-1].endswith(a[-1]))
        and first != second
        for (a, first), (b, second) in itertools.combinations(pieces, 2)
    )


def _pair(items: Any) -> Any:
    """YAML reads `[qkv, (4, 1, 1)]` as four items."""
    is_torn = text.is_list(items) and len(items) > 2 and isinstance(items[1], str) and items[1][:1] == "("
    return [items[0], ",".join(map(str, items[1:]))] if is_torn else items


def _by_path(name: str, config: Any, read: Callable[[str, Any, Problems], Any], problems: Problems) -> Any:
    fields = fields_of(config, problems)
    if unknown := [key for key in fields if key not in ("by_path", "default")]:
        problems.add(text.unknown(f"key in `{name}`", unknown, ("by_path", "default")))
    patterns = fields["by_path"]
    pairs = list(patterns.items()) if isinstance(patterns, Mapping) else patterns
    pairs = list(map(_pair, pairs)) if text.is_list(pairs) else pairs
    if not text.is_list(pairs) or not all(
        text.is_list(p) and len(p) == 2 and isinstance(p[0], str) for p in pairs
    ):
        raise TypeError(
            f"'by_path' in `{name}` must hold pairs of a pattern and a value, got {checks.brief(patterns)}."
        )
    if isinstance(patterns, Unordered) and _order_may_matter(patterns):
        raise ValueError(
            f"the first match wins in the 'by_path' of `{name}`, but its container sorts the patterns."
            " Give them as a list of pairs."
        )
    table: dict[str, Any] = {}
    for pattern, item in pairs:
        table.setdefault(pattern, read(name, item, problems))
    return by_path(table, read(name, fields["default"], problems) if "default" in fields else ...)


def _patterns(value: Any, in_each: str = "") -> Any:
    """A tuple of them in round brackets. Square ones and spaces can be part of a pattern."""
    if not (isinstance(value, str) and value.startswith("(") and value.endswith(")")):
        return value
    patterns = [pattern for part in value[1:-1].split(",") if (pattern := part.strip(" '\""))]
    return patterns if all(in_each in pattern for pattern in patterns) else value


def _layerwise(name: str, config: Any, problems: Problems) -> LeafRule | NamedSchedule:
    outer = fields_of(config, problems)
    if len(outer) > 1 or not isinstance(outer["layerwise_decay"], Mapping):
        raise TypeError(
            f"in `{name}`, all arguments of 'layerwise_decay' must be in a mapping under that key."
        )
    readers: dict[Any, Any] = {
        "learning_rate": lambda value: _rate(name, value, problems),
        "factor": text.scalar,
        "before": _patterns,
        "layers": lambda value: _patterns(value, "{}"),
        "stacked": lambda value: _leaf_value("stacked", {"axes": value} if text.is_list(value) else value),
    }
    parameters, settings = inspect.signature(layerwise_decay).parameters, Settings(problems)
    settings.read("layerwise_decay", fields_of(outer["layerwise_decay"], problems), parameters, [SPELLINGS])
    arguments = {str(key): readers[key](v) if key in readers else v for key, v in settings.values.items()}
    valid: dict[str, Any] = {"learning_rate": 1, "factor": 1, "layers": "{}"}

    def check(parameter: inspect.Parameter, value: Any) -> None:
        if parameter.name not in ("layers", "stacked"):  # Each of these is right only with the other.
            layerwise_decay(**valid | {parameter.name: value})

    rule = settings.call("layerwise_decay", layerwise_decay, parameters, arguments, check)
    return _STAND_IN if rule is None else rule


def _rate_tree(name: str, value: Any, problems: Problems) -> Any:
    if text.is_list(value):
        return [_rate_tree(name, item, problems) for item in value]
    if not isinstance(value, Mapping):
        return text.scalar(value)
    # A parameter may have such a name too, but its value is no text.
    if any(
        text.spelling(key) in _NAMES_A_SCHEDULE and isinstance(text.scalar(item), str)
        for key, item in value.items()
    ):
        return _schedule(value, problems.of_block(f"`{name}`"))
    return {str(key): _rate_tree(name, item, problems) for key, item in value.items()}


def _rate(name: str, value: Any, problems: Problems) -> Any:
    if _has_key(value, "tree") and len(value) == 1:
        return _rate_tree(name, next(iter(value.values())), problems)
    if text.is_list(value):
        raise TypeError(
            f"`{name}` must be a number >= 0, a schedule or a rule, got {checks.brief(value)}."
            ' Write a pytree as {"tree": ...}.'
        )
    if _has_key(value, "by_path"):
        return _by_path(name, value, _rate, problems)
    if _has_key(value, "layerwise_decay"):
        return _layerwise(name, value, problems.of_block(f"`{name}`"))
    if isinstance(value, Mapping):
        return _schedule(value, problems.of_block(f"`{name}`"))
    value = text.scalar(value)
    return 0.0 if name == "weight_decay" and value is None else value  # As Keras writes "no decay".


def _is_weights_only(value: Any) -> bool:
    return isinstance(value, str) and text.spelling(value) == "weights_only"


def _in_a_rule(name: str, value: Any, problems: Problems) -> Any:
    if _has_key(value, "by_path"):
        return _by_path(name, value, _in_a_rule, problems)
    return weights_only if _is_weights_only(value) and name != "shard_axes" else _leaf_value(name, value)


def _per_leaf(name: str, value: Any, problems: Problems) -> Any:
    if _is_weights_only(value) or _has_key(value, "by_path"):
        return _in_a_rule(name, value, problems)
    if isinstance(value, Mapping) and set(value) == {"tree"} and isinstance(value["tree"], Mapping):
        value = value["tree"]
    return None if name != "labels" and text.scalar(value) is None else _leaf_value(name, value)


def read_value(name: str, kind: Any, value: Any, problems: Problems) -> Any:
    """The value of the argument `name`, whose annotation is `kind`."""
    if kind == kinds.AnyLayout:
        return layout_from(value)
    if name == "labels" or is_per_leaf(kind):
        return _per_leaf(name, value, problems)
    if kind in (kinds.Rate, kinds.OptionalRate):
        return _rate(name, value, problems)
    takes_schedule = kind in (kinds.CountOrSchedule, kinds.DecayRate, kinds.OptionalDecayRate, kinds.Real)
    if takes_schedule and isinstance(value, Mapping):
        return _schedule(value, problems.of_block(f"`{name}`"))
    if kind == kinds.Tuple:
        return _numbers(text.listed(value))
    if kind == kinds.AxisName:
        value = _names(value)
        return tuple(value) if text.is_list(value) else None if text.scalar(value) is None else value
    if kind == kinds.Text:
        return value
    if kind in (kinds.Count, kinds.CountOrSchedule, kinds.Integer, kinds.OptionalCount, kinds.Window):
        return text.whole(value)
    if kind in (kinds.Coefficients, kinds.Convention, kinds.Scale) and isinstance(value, str):
        value = text.spelling(value)
    if kind in (kinds.Dtype, kinds.ProductDtype, kinds.SumDtype) and isinstance(value, str):
        value = text.dtype_name(value)
    value = tuple(_numbers(value)) if text.is_list(value) else text.scalar(value)
    is_off = name == "max_grad_norm" and type(value) in (int, float) and value == 0
    return None if is_off else value
