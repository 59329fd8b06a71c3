"""The table of keys that other libraries write, and what each means here."""

import enum
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from optax_extras._base import checks
from optax_extras._config import text


class Extra(enum.Enum):
    """What a config can say of an optimizer that is none of its arguments."""

    CLIP = "the clip"
    CLIP_MODE = "the kind of gradient clipping"
    CYCLE = "the number of accumulated micro-batches"
    OTHER_DECAY = "the kind of weight decay"  # Why it is not ours, or `None` if it is.
    ALWAYS_ADAPT = "where the trust ratio applies"
    SPARE_BIASES = "whether biases and norm scales decay"
    SCHEDULED_BY_CALL = "what a schedule counts"
    TORCH_ADAM = "whose Adam it is"
    MATRIX_RATE = "the learning rate of the matrices"
    ROW_OR_TABLE = "`coefficients`"
    GRAM_DECAY = "the decay rate of the Gram matrices"


class Key(NamedTuple):
    """`read` turns the key and its value into the value of `sets`, or into `...` to leave that unset."""

    sets: str | Extra | None = None
    read: Callable[[str, Any], Any] = lambda key, value: value
    only: tuple[str, ...] = ()  # The optimizers for which it means this, if not all.
    also: str | None = None  # Another argument that gets the same value.


IGNORED = Key()
COUPLED = (
    "this Adam adds it to the gradient, and ours decays apart from it. For AdamW's decay, name adamw. For"
    " the same steps, chain add_decayed_weights and an adamw without decay"
)
_UNSCALED = (
    "beside Keras's old `decay` it is TensorFlow Addons', which is not multiplied by the learning rate."
    " Divide it by the learning rate, and remove `decay`"
)
_BY_GROUP = "Use `mask`, or `by_path` for the learning rate or the weight decay."
_MINDSPORE_CLIP = 5.0


def lacking(advice: str = "", off: tuple[Any, ...] = (None, False), only: tuple[str, ...] = ()) -> Key:
    """A feature that we do not have. Its key is dropped while it holds one of the values `off`."""

    def read(key: str, value: Any) -> None:
        if not text.is_one_of(value, *off):
            raise ValueError(f"`{key}: {checks.brief(value)}` is not supported. {advice}".rstrip())

    return Key(None, read, only)


def unless_null(key: str, value: Any) -> Any:
    return ... if text.scalar(value) is None else value


def _flag(if_true: Any = True, if_false: Any = False) -> Callable[[str, Any], Any]:
    return lambda key, value: if_true if checks.flag(key, text.scalar(value)) else if_false


def _clip(key: str, value: Any) -> Any:
    return ... if text.is_one_of(value, None, 0) else checks.LIMIT(key, text.scalar(value))


def _clip_grad(key: str, value: Any) -> Any:
    """timm's is a norm, and mmengine's the arguments of torch's `clip_grad_norm_`."""
    if not isinstance(value, Mapping):
        return _clip(key, value)
    usual = {"type": ("norm",), "norm_type": (2,), "error_if_nonfinite": (False,)}
    others = {
        name: item
        for name, item in value.items()
        if name not in ("max_norm", "foreach", "_delete_") and not text.is_one_of(item, *usual.get(name, ()))
    }
    if others or "max_norm" not in value:
        raise ValueError(
            f"`{key}` can only clip the global 2-norm to a `max_norm`, got {checks.brief(others or value)}."
        )
    return _clip(f"{key}/max_norm", value["max_norm"])


def _cycle(key: str, value: Any) -> Any:
    return ... if text.is_one_of(value, None, 1) else checks.positive_integer(key, text.whole(value))


def _changes_a_group(options: Any) -> bool:
    if not isinstance(options, Mapping):
        return not text.is_one_of(options, None, 1)
    return any(
        _changes_a_group(item) if key == "custom_keys" or isinstance(item, Mapping) else _is_factor(key, item)
        for key, item in options.items()
    )


def _is_factor(key: Any, value: Any) -> bool:
    return key != "bypass_duplicate" and not (str(key).endswith("_mult") and text.is_one_of(value, 1))


def _paramwise(key: str, value: Any) -> None:
    if _changes_a_group(value):
        raise ValueError(f"`{key}` goes by the names and types of torch's modules. {_BY_GROUP}")


def _params(key: str, value: Any) -> None:
    if isinstance(value, Mapping | list) and value:
        raise ValueError(f"`{key}` is read only as DeepSpeed's arguments, beside `type`. {_BY_GROUP}")


def _old_keras_decay(key: str, value: Any) -> str:
    _RATE_DECAY.read(key, value)
    return _UNSCALED


# The spellings that an error offers. `betas` sets each of b1, b2 and b3 that the optimizer has.
SPELLINGS = {
    "lr": Key("learning_rate"),
    "epsilon": Key("eps"),
    "betas": Key("b1"),
    "no_prox": Key("proximal", _flag(False, True)),
    "clip": Key("max_grad_norm", _flag(_MINDSPORE_CLIP, None)),
    **{f"beta{gap}{digit}": Key(f"b{digit}") for gap in ("", "_") for digit in "123"},
}
BETAS = ("betas", "opt_betas")

_RATE_DECAY = lacking("Give the learning rate as a schedule.")
_PER_VARIABLE = "We clip only the norm of the whole gradient, with `max_grad_norm`."
_EMPTY: tuple[Any, ...] = (None, [])
DECOUPLED = Key(Extra.OTHER_DECAY, _flag(None, COUPLED), ("adamw",))

# What stands around an optimizer. mmengine and DeepSpeed write these beside its block.
AROUND = {
    "clip_grad": Key(Extra.CLIP, _clip_grad),
    "gradient_clipping": Key(Extra.CLIP, _clip),
    "accumulative_counts": Key(Extra.CYCLE, _cycle),
    "gradient_accumulation_steps": Key(Extra.CYCLE, _cycle),
    "paramwise_cfg": Key(None, _paramwise),
    "constructor": lacking(_BY_GROUP, (None, "defaultoptimwrapperconstructor")),
    "_delete_": IGNORED,
}
WRAPPER_KEYS = AROUND | {
    "type": lacking("For float16, nest the optimizer in with_dynamic_loss_scale.", ("optimwrapper",)),
    "dtype": IGNORED,  # Of the model's arithmetic.
}

OPTIMIZER_KEYS = AROUND | {
    # torch
    **dict.fromkeys(("fused", "foreach", "capturable", "differentiable"), IGNORED),
    "params": Key(None, _params),
    "amsgrad": lacking(),
    "maximize": lacking("Negate the loss."),
    "decoupled_weight_decay": DECOUPLED,
    # optax
    "nesterov": lacking(only=("adamw", "lamb")),
    # timm
    "opt_betas": Key("b1", unless_null),
    "opt_eps": Key("eps", unless_null),
    "opt_foreach": IGNORED,
    "clip_mode": Key(Extra.CLIP_MODE),
    "grad_accum_steps": Key(Extra.CYCLE, _cycle),
    "trust_clip": Key("max_ratio", _flag(1.0, None), ("lamb",)),
    "always_adapt": Key(Extra.ALWAYS_ADAPT, _flag(), ("lamb",)),
    "bias_correction": lacking(off=(True,), only=("adamw", "adan", "lamb")),
    "grad_averaging": lacking(off=(True,), only=("lamb",)),
    "decoupled_decay": lacking(only=("lamb",)),
    "caution": lacking(),
    "corrected_weight_decay": lacking(),
    "filter_bias_and_bn": Key(
        Extra.SPARE_BIASES, lambda key, value: _flag()(key, text.scalar(value) or False)
    ),
    "layer_decay": lacking("Give the learning rate as a `layerwise_decay`.", (None, 1)),
    **dict.fromkeys(("layer_decay_min_scale", "layer_decay_no_opt_scale"), IGNORED),  # Of `layer_decay`.
    # DeepSpeed
    "adam_w_mode": DECOUPLED,
    "adamw_mode": DECOUPLED,
    "torch_adam": Key(Extra.TORCH_ADAM, _flag(), ("adamw",)),
    "set_grad_none": IGNORED,
    "fp32_optimizer_states": lacking("Nest the optimizer in with_bfloat16_state.", (None, True)),
    "max_coeff": Key("max_ratio", only=("lamb",)),
    "min_coeff": Key("min_ratio", only=("lamb",)),
    "eps_inside_sqrt": lacking("Write `eps: 0` and `eps_root`."),
    # The authors' SOAP
    "precondition_frequency": Key("refresh_every", only=("soap",)),
    "max_precond_dim": Key("max_dim", only=("soap",)),
    "shampoo_beta": Key(Extra.GRAM_DECAY, only=("soap",)),
    **dict.fromkeys(("merge_dims", "precondition_1d", "normalize_grads"), lacking(only=("soap",))),
    "correct_bias": lacking(off=(True,), only=("soap",)),
    "data_format": Key(only=("soap",)),  # Of `merge_dims`.
    # Keras
    **dict.fromkeys(("jit_compile", "is_legacy_optimizer"), IGNORED),
    "global_clipnorm": Key(Extra.CLIP, _clip),
    "clipnorm": lacking(f"It clips each variable alone. {_PER_VARIABLE}"),
    "clipvalue": lacking(_PER_VARIABLE),
    "use_ema": lacking("with_weight_average keeps an average of the weights, but a bias-corrected one."),
    **dict.fromkeys(("ema_momentum", "ema_overwrite_frequency"), IGNORED),  # Of `use_ema`.
    "loss_scale_factor": lacking("Scale the loss yourself, and give adamw's `loss_scale`.", (None, 1)),
    "exclude_from_weight_decay": lacking("Use `mask`.", _EMPTY),
    "exclude_from_layer_adaptation": lacking("Use `trust_ratio_mask`.", _EMPTY),
    "decay": _RATE_DECAY,
}
ADDONS_KEYS = {"decay": Key(Extra.OTHER_DECAY, _old_keras_decay)}
