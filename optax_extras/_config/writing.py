"""From a transformation to its config."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding, PartitionSpec

from optax_extras._config import text
from optax_extras._config.names import PER_LEAF, VERSION
from optax_extras._config.schedules import NamedSchedule
from optax_extras._core import paths
from optax_extras._core.options import is_function, is_value
from optax_extras._core.rules import ByPath, WeightsOnly
from optax_extras._core.stage import errors_from, recipe_of


def _plain(name: str, value: Any) -> Any:
    if isinstance(value, jax.Array | np.ndarray | np.generic) and not isinstance(value, jax.core.Tracer):
        value = value.tolist()
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)  # JSON has no infinity.
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, NamedSchedule):
        return {"schedule": value.name} | {key: _plain(name, item) for key, item in value.arguments.items()}
    if isinstance(value, NamedSharding):
        value = value.spec
    if isinstance(value, PartitionSpec):
        return {"partition_spec": _plain(name, tuple(value))}
    if isinstance(value, Mapping):
        return {str(key): _plain(name, item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [_plain(name, item) for item in value]
    hint = " Make a schedule with `optax_extras.schedule(name, ...)`." if callable(value) else ""
    raise TypeError(f"`{name}` is {value!r}, which cannot be stored as data.{hint}")


def _per_leaf(name: str, option: Any) -> Any:
    if isinstance(option, WeightsOnly):
        return "weights_only"
    if isinstance(option, ByPath):
        # Pairs, since the first match wins and a writer may sort a mapping's keys.
        rule = {"by_path": _plain(name, option.patterns)}
        return rule if option.default is ... else rule | {"default": _plain(name, option.default)}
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


def _describe(tx: Any) -> dict[str, Any]:
    recipe = recipe_of(tx)
    if recipe is None:
        raise TypeError(
            "`tx` was not made by optax_extras, so it cannot be stored as data."
            " That includes optax's optimizers, `optax.chain` and `optax.partition`."
        )
    config: dict[str, Any] = {"name": recipe.name}
    with errors_from(recipe.name):
        for name, value in recipe.arguments.items():
            if name == "tx":
                config[name] = _describe(value)
            elif name == "mu_dtype" and value is not None:
                config[name] = jnp.dtype(value).name
            else:
                config[name] = _per_leaf(name, value) if name in PER_LEAF else _plain(name, value)
    return config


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
        (1, 'adan', 0.003)
    """
    config = {"version": VERSION} | _describe(tx)
    text.check_size(config)
    return config
