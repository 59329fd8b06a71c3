"""From a config, as people bring it, to a transformation."""

import inspect
from collections.abc import Mapping
from typing import Any

from optax_extras._base.checks import brief, errors_from
from optax_extras._config import text
from optax_extras._config.blocks import Block, Settings, fields_of, unpack
from optax_extras._config.keys import OPTIMIZER_KEYS, SPELLINGS, WRAPPER_KEYS, Extra
from optax_extras._config.limits import bounded_copy
from optax_extras._config.muon_keys import MUON_KEYS, as_timms, table_from, with_two_rates
from optax_extras._config.origins import (
    DEEPSPEED_MUON,
    DIALECTS,
    OPTAX_MUON,
    OPTIMIZERS,
    OURS,
    REFUSED,
    TIMM_MUON,
    TORCH_DECAY,
    Origin,
)
from optax_extras._config.problems import Problems
from optax_extras._config.values import VERSION, read_value
from optax_extras._engine import Transformation, kinds
from optax_extras._engine.factories import FACTORIES, REGISTERED, takes_layout
from optax_extras._stages.clipping import clip_by_global_norm
from optax_extras._tree.rules import LeafRule, weights_only
from optax_extras._wrappers.accumulate import accumulate
from optax_extras._wrappers.composition import chain

# In the place of a nested config that has a problem, so that what surrounds it can still be checked.
_STAND_IN = chain()
_NAME_KEYS = {dialect.name_key for dialect in DIALECTS}


def _take_in(
    extras: dict[Extra, Any], arguments: dict[str, Any], parameters: Mapping[str, Any], problems: Problems
) -> None:
    """Moves those `extras` that the optimizer itself can express into its `arguments`."""
    decay = arguments.get("weight_decay", 0)
    decays = not text.is_one_of(decay, 0)
    if decays and (reason := extras.get(Extra.OTHER_DECAY)):
        problems.add(ValueError(f"`weight_decay: {brief(decay)}` is not supported here: {reason}."))
    if decays and extras.get(Extra.SPARE_BIASES) and "mask" in parameters:
        arguments.setdefault("mask", weights_only)
    # timm gives a trust ratio only to what decays.
    if not extras.get(Extra.ALWAYS_ADAPT, True) and "trust_ratio_mask" not in arguments:
        if isinstance(decay, LeafRule):
            problems.add(ValueError("a `weight_decay` by path needs `always_adapt` or a `trust_ratio_mask`."))
        arguments["trust_ratio_mask"] = arguments.get("mask") if decays else False
    if {Extra.CYCLE, Extra.SCHEDULED_BY_CALL} <= extras.keys() and callable(arguments.get("learning_rate")):
        problems.add(
            ValueError(
                "with `gradient_accumulation_steps`, Keras's schedule counts calls, and ours counts steps."
                " Nest the optimizer in accumulate, with the schedule's lengths in steps."
            )
        )
    if Extra.CLIP in extras:
        if not text.is_one_of(mode := extras.get(Extra.CLIP_MODE), None, "norm"):
            problems.add(ValueError(f"`clip_mode: {brief(mode)}` is not supported. We clip by the norm."))
        if "max_grad_norm" in parameters and arguments.get("max_grad_norm") is None:
            arguments["max_grad_norm"] = extras.pop(Extra.CLIP)


def _wrapped(tx: Transformation, extras: dict[Extra, Any]) -> Transformation:
    """`tx` inside the rest. As in every origin, a cycle's mean gradient is what gets clipped."""
    if Extra.CLIP in extras:
        tx = chain(clip_by_global_norm(extras[Extra.CLIP]), tx)
    return accumulate(tx, extras[Extra.CYCLE]) if Extra.CYCLE in extras else tx


def _origin(block: Block) -> Origin:
    is_bare = block.library == ""
    names = (block.full_name, block.name) if is_bare else (block.full_name,)
    origin = next((OPTIMIZERS[name] for name in names if name in OPTIMIZERS), None)
    if is_bare:
        origin = block.dialect.names.get(block.name, origin)
    # A rule that is registered as `adam` wins over the table.
    is_ours = block.library in ("", OURS) and block.name in FACTORIES and block.full_name not in REFUSED
    if is_ours and (not origin or origin.ours != block.name):
        return Origin(block.name)
    if origin is not None:
        return origin
    if reason := REFUSED.get(block.full_name) or REFUSED.get(block.name):
        raise ValueError(f"{brief(block.written)} {reason}.")
    known = FACTORIES if block.library in ("", OURS) else [name for name in OPTIMIZERS if "." in name]
    raise text.unknown("name", [block.written], known, hint=is_bare)


def _parts(value: Any, version: int, problems: Problems) -> dict[Any, Transformation]:
    pairs = list(value.items()) if isinstance(value, Mapping) else value
    if not text.is_list(pairs) or not all(
        text.is_list(p) and len(p) == 2 and isinstance(p[0], str | int) for p in pairs
    ):
        raise TypeError("`transforms` must map each label to a config, or list pairs of the two.")
    parts = {
        label: _build(config, version, problems.of_block(f"`transforms[{brief(label)}]`"))
        for label, config in pairs
    }
    if len(parts) < len(pairs):
        raise ValueError("`transforms` lists a label twice.")
    return parts


def _argument(name: str, kind: Any, value: Any, version: int, problems: Problems) -> Any:
    if name == "tx":
        return _build(value, version, problems.of_block("`tx`"))
    if name == "transformations":
        if not text.is_list(value):
            raise TypeError(f"`transformations` must be a list of configs, got a {type(value).__name__}.")
        return [
            _build(config, version, problems.of_block(f"`{name}[{index}]`"))
            for index, config in enumerate(value)
        ]
    return (
        _parts(value, version, problems) if name == "transforms" else read_value(name, kind, value, problems)
    )


def _check(parameter: inspect.Parameter, value: Any) -> None:
    for read in getattr(parameter.annotation, "__metadata__", ()):
        read(parameter.name, value)


def _completed(origin: Origin, values: dict[str | Extra, Any], problems: Problems) -> dict[str | Extra, Any]:
    """With the origin's defaults, and with what several keys say only together."""
    given = {**origin.defaults, **values}
    if given.get(Extra.TORCH_ADAM) and not given.get(Extra.OTHER_DECAY):
        given.setdefault("weight_decay", TORCH_DECAY)
    if origin is OPTAX_MUON or origin is TIMM_MUON:  # Their one flag serves their Adam too.
        given.setdefault("adam_nesterov", text.is_one_of(given.get("nesterov", True), True))
    with problems.noted():
        if origin is TIMM_MUON:
            given = as_timms(given)
        if Extra.ROW_OR_TABLE in given:
            if "coefficients" in given:
                raise ValueError("two keys set `coefficients`. Keep one.")
            given["coefficients"] = given[Extra.ROW_OR_TABLE]
    if not text.is_one_of(decay := given.get(Extra.GRAM_DECAY), None, -1, text.scalar(given.get("b2", 0.95))):
        problems.add(
            ValueError(f"`shampoo_beta: {brief(decay)}` is not supported. It must be -1, or equal `b2`.")
        )
    return with_two_rates(given) if origin is DEEPSPEED_MUON else given


def _transformation(block: Block, settings: Settings, version: int, problems: Problems) -> Transformation:
    origin = _origin(block)
    factory = FACTORIES[origin.ours]
    parameters = inspect.signature(factory).parameters
    tables = [origin.keys, block.dialect.keys, SPELLINGS]
    if "learning_rate" in parameters:
        tables += [MUON_KEYS, OPTIMIZER_KEYS]
    settings.read(origin.ours, block.fields, parameters, tables, borrowed=origin.keys)
    usual = block.dialect.defaults if block.library == "" and origin.ours not in REGISTERED else {}
    given = _completed(origin, {**usual, **settings.values}, problems)
    if "transformations" in parameters and "transformations" not in given:
        raise ValueError("a chain needs its 'transformations': a list of configs.")
    extras = {key: value for key, value in given.items() if isinstance(key, Extra)}
    arguments: dict[str, Any] = {}
    for key, value in given.items():
        if isinstance(key, str):
            with problems.noted():
                if (kind := parameters[key].annotation) == kinds.Coefficients:
                    value = table_from(text.tupled(value), given)
                arguments[key] = _argument(key, kind, value, version, problems)
    if version == 1 and takes_layout(factory):  # Its checkpoints fit only the reading by names.
        arguments.setdefault("layout", "names")
    _take_in(extras, arguments, parameters, problems)

    def make(transformations: Any = (), **arguments: Any) -> Transformation:
        return _wrapped(factory(*transformations, **arguments), extras)

    return settings.call(origin.ours, make, parameters, arguments, _check) or _STAND_IN


def _fields(config: Any, version: int, problems: Problems) -> tuple[dict[str, Any], int]:
    """With its version. A config without one has that of the config around it."""
    if not isinstance(config, Mapping):
        raise TypeError(f"a config must be a mapping with a 'name', got {brief(config)}.")
    fields = fields_of(config, problems)
    version = text.whole(fields.pop("version", version))
    if type(version) is not int or not 1 <= version <= VERSION:
        raise ValueError(
            f"the config has `version` {brief(version)}, but this release reads versions 1 and {VERSION}."
        )
    return fields, version


def _build(config: Any, version: int, problems: Problems) -> Transformation:
    settings = Settings(problems)
    try:
        fields, version = _fields(config, version, problems)
        if isinstance(fields.get("optimizer"), Mapping) and fields.keys() & _NAME_KEYS <= {"type"}:
            inner = fields.pop("optimizer")
            settings.read("the block around `optimizer`", fields, {}, [WRAPPER_KEYS])
            fields, version = _fields(inner, version, problems)
        block = unpack(fields, problems)
        if block is None:
            others = ", ".join(map(repr, sorted(_NAME_KEYS - {"name"})))
            raise ValueError(f"a config needs a 'name' (or {others}): one of {', '.join(sorted(FACTORIES))}.")
        return _transformation(block, settings, version, problems)
    except (TypeError, ValueError) as error:
        problems.add(error)
        return _STAND_IN


@errors_from("from_config")
def from_config(mapping: Any) -> Transformation:
    """Builds the transformation that a config describes. It imports and evaluates nothing.

    It reads what `get_config` wrote, and optimizer blocks as Hydra, torchtune, Lightning, mmengine,
    DeepSpeed, timm and Keras write them, in any letter case and with numbers as text. A name with
    its module, such as `torch.optim.AdamW`, takes that library's defaults, and so does a bare name in a
    block of mmengine's, DeepSpeed's, timm's or Keras's form. Any other bare name takes ours. Keys that
    change nothing are dropped, and a feature that we lack is refused if it is on.

    Args:
        mapping: The config: any mapping, an OmegaConf `DictConfig` or an ml_collections `ConfigDict`.

    Raises:
        ValueError: With every problem of the config, or the limit on size that it breaks, and the key at
            fault. It is a `TypeError` if the first problem is a missing value, or one of the wrong type.

    Examples:
        >>> tx = ox.from_config({"name": "Adan", "lr": "3e-3", "no_prox": True})
        >>> ox.get_config(tx)["learning_rate"], ox.get_config(tx)["proximal"]
        (0.003, False)
        >>> tx = ox.from_config({"_target_": "torch.optim.AdamW", "lr": 2e-4, "fused": True})
        >>> ox.get_config(tx)["weight_decay"]
        0.01
    """
    with Problems.gathered() as problems:
        return _build(bounded_copy(mapping), VERSION, problems)
