"""From a transformation to its config."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding, PartitionSpec

from optax_extras._base.checks import brief, errors_from
from optax_extras._base.types import is_traced
from optax_extras._config import text
from optax_extras._config.layouts import layout_as_data
from optax_extras._config.limits import bounded_copy
from optax_extras._config.schedules import NamedSchedule
from optax_extras._config.values import VERSION, is_per_leaf, kind_of
from optax_extras._engine.factories import PublicCall
from optax_extras._engine.kinds import AnyLayout, Dtype, OptionalRate, ProductDtype, Rate, SumDtype, Tuple
from optax_extras._engine.node import seen_node
from optax_extras._tree import paths
from optax_extras._tree.options import is_function, is_integers, is_value
from optax_extras._tree.rates import RateTree, is_one_rate, is_rate_tree
from optax_extras._tree.rules import ByPath, LeafRule, WeightsOnly


def _plain(name: str, value: Any) -> Any:
    if isinstance(value, jax.Array | np.ndarray | np.generic) and not is_traced(value):
        value = value.tolist()
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)  # JSON has no infinity.
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, NamedSchedule):
        return {"schedule": value.name} | {key: _plain(name, item) for key, item in value.arguments.items()}
    if isinstance(value, LeafRule):
        return _rule(name, value)
    if isinstance(value, NamedSharding):
        value = value.spec
    if isinstance(value, PartitionSpec):
        return {"partition_spec": _plain(name, tuple(value))}
    if isinstance(value, Mapping):
        return {str(key): _plain(name, item) for key, item in value.items()}
    if name == "stacked" and is_integers(value):  # A bare list would be read as a tree.
        return {"axes": list(map(int, value))}
    if isinstance(value, tuple | list):
        return [_plain(name, item) for item in value]
    hint = " Make a schedule with `optax_extras.schedule(name, ...)`." if callable(value) else ""
    raise TypeError(f"`{name}` is {brief(value)}, which cannot be stored as data.{hint}")


def _rule(name: str, rule: LeafRule) -> Any:
    if isinstance(rule, ByPath):
        # Pairs, since the first match wins and a writer may sort a mapping's keys.
        data = {"by_path": [[pattern, _plain(name, value)] for pattern, value in rule.patterns]}
        return data if rule.default is ... else data | {"default": _plain(name, rule.default)}
    if isinstance(rule, RateTree):
        return _per_leaf(name, rule.tree, is_one_rate)
    if isinstance(rule, WeightsOnly):
        return "weights_only"
    fields = vars(rule).items()
    return {"layerwise_decay": {key: _plain(key if key == "stacked" else name, item) for key, item in fields}}


def _per_leaf(name: str, option: Any, is_value: Callable[[Any], bool] = is_value) -> Any:
    if is_function(option):
        raise TypeError(
            f"`{name}` is a function, which cannot be stored as data. Use `by_path` or `weights_only`."
        )
    if is_value(option) or paths.children(option) is None:
        return _plain(name, option)
    # Options are matched to leaves by path, so nested dicts can stand for any kind of tree.
    tree: dict[str, Any] = {}
    for entry in paths.entries(option, is_value):
        if not entry.path:
            return _plain(name, entry.value)
        node = tree
        for key in entry.path[:-1]:
            node = node.setdefault(key, {})
        node[entry.path[-1]] = None if paths.is_hidden(entry.value) else _plain(name, entry.value)
    return {"tree": tree}


def _parts(transforms: Mapping[Any, Any]) -> Any:
    """A partition's parts: as pairs where a label is not text, since JSON would make it so."""
    for label in transforms:
        if not isinstance(label, str | int):
            raise TypeError(f"the label {brief(label)} cannot be stored as data. Use text or a whole number.")
    pairs: list[Any] = [[label, _describe(tx, f"transforms[{label!r}]")] for label, tx in transforms.items()]
    return dict(pairs) if all(isinstance(label, str) for label in transforms) else pairs


def _argument(name: str, kind: Any, value: Any) -> Any:
    match name:
        case "tx":
            return _describe(value, name)
        case "transformations":
            return [_describe(tx, f"{name}[{index}]") for index, tx in enumerate(value)]
        case "transforms":
            return _parts(value)
        case "labels":
            return _per_leaf(name, value, paths.is_absent)
    if kind == AnyLayout:
        return layout_as_data(value)
    if kind in (Dtype, ProductDtype, SumDtype) and value is not None:
        return jnp.dtype(value).name
    if kind == Tuple and (odd := [x for x in jax.tree.leaves(value) if text.scalar(x) is not x]):
        raise ValueError(f"`{name}` holds the text {odd[0]!r}, which a config would not read back as text.")
    if kind in (Rate, OptionalRate) and is_rate_tree(value):
        return _per_leaf(name, value, is_one_rate)
    return _per_leaf(name, value) if is_per_leaf(kind) else _plain(name, value)


def _describe(tx: Any, what: str) -> dict[str, Any]:
    node = seen_node(tx)
    if not isinstance(node, PublicCall):
        raise TypeError(
            f"`{what}` was not made by optax_extras, so it cannot be stored as data. That includes optax's"
            " optimizers, and its `chain` and `partition`: use ours of the same names."
        )
    with errors_from(node.name):
        arguments = {name: _argument(name, kind_of(node.name, name), value) for name, value in node.arguments}
    return {"name": node.name} | arguments


@errors_from("get_config")
def get_config(tx: optax.GradientTransformation) -> dict[str, Any]:
    """Describes one of our optimizers, wrappers or transformations as versioned, JSON-safe data.

    Every argument is written out, so the config does not depend on later defaults.

    Args:
        tx: What to describe. Its schedules must come from `schedule`, and its per-leaf
            options must not be functions.

    Examples:
        >>> config = ox.get_config(ox.adan(0.003))
        >>> config["version"], config["name"], config["learning_rate"]
        (2, 'adan', 0.003)
    """
    return bounded_copy({"version": VERSION} | _describe(tx, "tx"))  # Only what can be read back.
