"""Makes an optimizer of a user's rule, with a name in configs."""

import dataclasses
import inspect
import math
import re
from collections.abc import Callable
from typing import Annotated, Any

import numpy as np

from optax_extras._algorithms.clipping import clipping
from optax_extras._algorithms.descent import Decay, Descend
from optax_extras._algorithms.own_rule import OwnRule, Rule
from optax_extras._base import checks
from optax_extras._base.checks import errors_from
from optax_extras._engine import Transformation, kinds, pipeline, public
from optax_extras._engine.node import FACTORIES, REGISTERED

_KINDS = {
    "float": Annotated[Any, checks.Range(-math.inf, math.inf, "[]")],
    "int": kinds.Integer,
    "bool": kinds.Flag,
    "str": kinds.Text,
}
# As a config's reader spells its keys.
_NAME = re.compile(r"[a-z][a-z0-9_]*")
_TAKEN = {"name", "version", "tx", "transformations", "transforms", "labels", "step"}


def _common(
    learning_rate: kinds.Rate,
    *,
    stacked: kinds.Stacked = None,
    weight_decay: kinds.Rate = 0.0,
    mask: kinds.Mask = None,
    max_grad_norm: kinds.OptionalLimit = None,
    shard_axes: kinds.ShardAxes = None,
) -> None:
    """The arguments that every such optimizer has."""


def _signature(rule: Any) -> inspect.Signature:
    common, own = inspect.signature(_common).parameters, []
    for field in dataclasses.fields(rule):
        if field.name in ("moments", "elementwise"):
            raise TypeError(f"`{field.name}` is no hyperparameter, so it must have no annotation.")
        if field.name in _TAKEN or field.name in common or not _NAME.fullmatch(field.name):
            raise ValueError(
                f"the hyperparameter `{field.name}` needs another name: a free one, in lower case."
            )
        kind = _KINDS.get(getattr(field.type, "__name__", str(field.type)))
        if kind is None:
            raise TypeError(f"the hyperparameter `{field.name}` must be annotated {' or '.join(_KINDS)}.")
        parameter = inspect.signature(rule).parameters[field.name].replace(annotation=kind)
        if (
            kind == kinds.Integer and type(field.default) is int
        ):  # `optax.inject_hyperparams` would trace an int.
            parameter = parameter.replace(default=np.int64(field.default))
        own.append(parameter)
    rate, *others = common.values()
    return inspect.Signature([rate, *own, *others], return_annotation=Transformation)


def _check(name: Any, rule: Any) -> None:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ValueError(f"`name` must be lower-case letters, digits and underscores, got {name!r}.")
    if name in FACTORIES and name not in REGISTERED:
        raise ValueError(f"`name` {name!r} is one of this library's own. Choose another.")
    if not (isinstance(rule, type) and issubclass(rule, Rule)) or rule.step is Rule.step:
        raise TypeError(f"`rule` must be a subclass of `Rule` that defines `step`, got {rule!r}.")
    names = rule.moments
    if not isinstance(names, tuple | list) or len({n for n in names if isinstance(n, str)}) < len(names):
        raise TypeError(f'`moments` must list distinct names, as ("mu",) does, got {names!r}.')


@errors_from("register")
def register(name: str, rule: type[Rule]) -> Callable[..., Transformation]:
    """Makes an optimizer of your own rule, and lets configs name it.

    Args:
        name: Its name in configs and errors. A later call with this name takes it over, as when
            you run a notebook's cell again. The names of this library's own are refused.
        rule: A subclass of `Rule`.

    Returns:
        A function like `adamw`. It takes `learning_rate`, then the rule's hyperparameters, and as
        keywords `stacked`, `weight_decay`, `mask`, `max_grad_norm` and `shard_axes`.

    Examples:
        >>> class Sign(ox.Rule):
        ...     def step(self, t, g):
        ...         return jnp.sign(g)
        >>> sign = ox.register("sign", Sign)
        >>> tx = ox.from_config({"name": "sign", "lr": 0.5})
        >>> float(tx.update(3.0, tx.init(0.0))[0])
        -0.5
    """
    _check(name, rule)
    signature = _signature(rule)

    def factory(*args: Any, **kwargs: Any) -> Transformation:
        given = signature.bind(*args, **kwargs).arguments
        maths = rule(**{field.name: given[field.name] for field in dataclasses.fields(rule)})
        return pipeline(
            clipping(given["max_grad_norm"], given["shard_axes"]),
            OwnRule(maths, given["stacked"], given["shard_axes"]),
            Decay(given["weight_decay"], given["mask"], given["stacked"]),
            Descend(given["learning_rate"]),
        )

    factory.__name__ = factory.__qualname__ = name
    factory.__doc__, vars(factory)["__signature__"] = rule.__doc__, signature
    REGISTERED.add(name)
    return public(factory)
