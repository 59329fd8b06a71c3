"""Makes an optimizer of a user's rule, with a name in configs."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from optax_extras._algorithms.adamw import Adam
from optax_extras._base.checks import errors_from
from optax_extras._base.pickling import PublicName
from optax_extras._engine import Stage, Transformation, kinds, pipeline
from optax_extras._engine.elementwise import Elementwise
from optax_extras._engine.factories import FACTORIES, REGISTERED, recording
from optax_extras._matrices.reading import InputAxes, Reading, Splits
from optax_extras._rules.calls import declared
from optax_extras._rules.rule import Rule
from optax_extras._rules.stages import OnElements, OnLayers, OnMatrices
from optax_extras._stages.clipping import clipping
from optax_extras._stages.descent import Decay, Descend

_KINDS = {
    "float": kinds.Real,
    "int": kinds.Integer,
    "bool": kinds.Flag,
    "str": kinds.Text,
    "tuple": kinds.Tuple,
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


def _optional(*, cautious_decay: kinds.Flag = False, layout: kinds.AnyLayout = None) -> None:
    """It has these too, unless one of its rule's hyperparameters has that name."""


def _for_matrices(
    *,
    input_axes: InputAxes = "flax",
    splits: Splits = None,
    adam_b1: kinds.DecayRate = 0.9,
    adam_b2: kinds.DecayRate = 0.95,
    adam_eps: kinds.NonNegative = 1e-8,
    adam_learning_rate: kinds.OptionalRate = None,
    adam_weight_decay: kinds.OptionalRate = None,
) -> None:
    """And likewise these, if its rule takes matrices."""


def _further(rule: type[Rule] | Rule) -> dict[str, inspect.Parameter]:
    groups = (_for_matrices, _optional) if declared(rule, "takes_matrices") else (_optional,)
    return {name: each for group in groups for name, each in inspect.signature(group).parameters.items()}


def _signature(rule: Any) -> inspect.Signature:
    common, own = inspect.signature(_common).parameters, {}
    for field in dataclasses.fields(rule):
        if field.name in ("moments", "elementwise"):
            raise TypeError(f"`{field.name}` is no hyperparameter, so it must have no annotation.")
        if field.name in _TAKEN or field.name in common or not _NAME.fullmatch(field.name):
            raise ValueError(
                f"the hyperparameter `{field.name}` needs another name: a free one, in lower case."
            )
        kind = _KINDS.get(getattr(field.type, "__name__", str(field.type)).partition("[")[0].lower())
        if kind is None:
            raise TypeError(f"the hyperparameter `{field.name}` must be annotated {' or '.join(_KINDS)}.")
        parameter = inspect.signature(rule).parameters[field.name].replace(annotation=kind)
        # `optax.inject_hyperparams` would trace an int.
        is_int = kind == kinds.Integer and type(parameter.default) is int
        own[field.name] = parameter.replace(default=np.int64(parameter.default)) if is_int else parameter
    rate, *others = common.values()
    further = (parameter for name, parameter in _further(rule).items() if name not in own)
    return inspect.Signature([rate, *own.values(), *others, *further], return_annotation=Transformation)


def _optimizer(rule: type[Rule], /, *args: Any, **kwargs: Any) -> Transformation:
    given = _signature(rule).bind(*args, **kwargs).arguments
    maths = rule(**{field.name: given.pop(field.name) for field in dataclasses.fields(rule)})
    for name, parameter in (_further(rule) | _further(maths)).items():
        given.setdefault(name, parameter.annotation.__metadata__[0](name, parameter.default))
    stacked, shard_axes = given["stacked"], given["shard_axes"]
    is_elementwise = maths.elementwise and not declared(maths, "init_statistics")
    direction: Stage = (OnElements if is_elementwise else OnLayers)(maths, stacked, shard_axes)
    rate = decay = None
    if declared(maths, "takes_matrices"):
        reading = Reading(given["input_axes"], stacked, given["splits"], shard_axes)
        adam = Elementwise(Adam(given["adam_b1"], given["adam_b2"], given["adam_eps"], 0.0, None))
        direction = OnMatrices(reading, adam, "adamw", maths)
        rate, decay = (
            reading.for_adam(name, given[name]) for name in ("adam_learning_rate", "adam_weight_decay")
        )
    return pipeline(
        clipping(given["max_grad_norm"], shard_axes),
        direction,
        Decay(given["weight_decay"], given["mask"], stacked, decay, given["cautious_decay"]),
        Descend(given["learning_rate"], rate),
    )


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
        keywords `stacked`, `weight_decay`, `mask`, `cautious_decay`, `layout`, `max_grad_norm` and
        `shard_axes`. For a rule that takes matrices, it also has `muon`'s `input_axes`, `splits` and `adam_*`
        arguments.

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
    FACTORIES[name] = unlisted_factory(name, rule)
    REGISTERED.add(name)
    return FACTORIES[name]


class _Factory(functools.partial[Transformation]):
    """cloudpickle would save a local function with all the private names that it uses."""

    def __reduce__(self) -> tuple[Any, ...]:
        return PublicName("register.unpickle"), (vars(self)["__name__"], vars(self)["rule"])


def unlisted_factory(name: str, rule: type[Rule]) -> Any:
    """What `register` returns. Opening a pickle must not take over a name that configs use."""
    factory = functools.partial(_optimizer, rule)
    vars(factory).update(
        __name__=name, __qualname__=name, __doc__=rule.__doc__, __signature__=_signature(rule), rule=rule
    )
    recorded = recording(factory, rule)
    return functools.update_wrapper(_Factory(recorded), recorded)


def _unpickle(name: str, rule: type[Rule], arguments: dict[str, Any] | None = None) -> Any:
    factory = unlisted_factory(name, rule)
    return factory if arguments is None else factory.unpickle(arguments)


vars(register)["unpickle"] = _unpickle  # Users' pickles name it, so it must stay.
