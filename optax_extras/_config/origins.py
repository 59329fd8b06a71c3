"""The tables of how other libraries lay out a block, and of what their optimizers' names mean.

docs/reference/configs.md lists the releases that these were checked against.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from optax_extras._config import muon_keys
from optax_extras._config.keys import ADDONS_KEYS, COUPLED, IGNORED, Extra, Key, lacking, unless_null


class Origin(NamedTuple):
    """Another library's optimizer or schedule as one of ours, with its defaults under our names."""

    ours: str
    defaults: Mapping[str | Extra, Any] = {}
    keys: Mapping[str, Key] = {}


class Dialect(NamedTuple):
    """One way to write a block."""

    name_key: str
    holders: tuple[str, ...] = ()  # The keys under which arguments are nested.
    keys: Mapping[str, Key] = {}
    needs: tuple[str, ...] = ()  # Further keys, which tell it from the next with this `name_key`.
    library: str = ""  # Whose optimizer a name without a module is, if the dialect says so.
    module_key: str = ""
    names: Mapping[str, Origin] = {}  # What bare names mean in such a block, before any other table.
    defaults: Mapping[str | Extra, Any] = {}  # For every bare name of ours.


OURS, OPTAX, KERAS = "optax_extras", "optax", "keras.optimizers"
_NO_ARGUMENTS = lacking("It must be a mapping of arguments.", (None, []))
_HYDRA = dict.fromkeys(("_partial_", "_convert_", "_recursive_"), IGNORED)
_TIMM = {
    "lr": Key("learning_rate", unless_null),
    # timm's script always writes it, but passes it to none of these.
    "momentum": Key(only=("adamw", "adan", "lamb", "adahessian")),
    **muon_keys.TIMM_KEYS,
    **dict.fromkeys(("opt_kwargs", "opt_args"), _NO_ARGUMENTS),
}
_SERIALISED = dict.fromkeys(("name", "registered_name", "shared_object_id", "build_config"), IGNORED)
# With all of these a block is Keras's `get_config()`, and leaves no default to choose.
_WHOLE_KERAS_CONFIG = ("learning_rate", "weight_decay", "beta_1", "beta_2", "epsilon", "use_ema")

# The modules from which each library's names can be imported.
MODULES = {
    OURS: re.compile(r"optax_extras(\.\w+)*"),
    OPTAX: re.compile(r"optax(\.(_src|schedules|transforms)(\.\w+)?)?"),
    "optax.contrib": re.compile(r"optax\.contrib(\._\w+)?"),
    "torch.optim": re.compile(r"torch\.optim(\.\w+)?"),
    "timm.optim": re.compile(r"timm\.optim(\.\w+)?"),
    "deepspeed.ops": re.compile(r"deepspeed\.ops(\.\w+)*"),
    KERAS: re.compile(
        r"(tf|tensorflow|((tf|tensorflow)\.|tf_)?keras(\.src(\.backend\.\w+)?)?)\.optimizers(\.\w+)*"
    ),
}
# What Keras adds to a name: a prefix in some files of Keras 2, and a number to all but the first in Keras 3.
KERAS_AFFIXES = re.compile(r"^custom>|_\d{1,9}$")

_Defaults = dict[str | Extra, Any]
_ADAM: _Defaults = {"b1": 0.9, "b2": 0.999, "eps": 1e-8, "weight_decay": 0.0}
_RATE: _Defaults = {"learning_rate": 1e-3}
_UNCAPPED: _Defaults = _ADAM | {"eps": 1e-6, "max_ratio": None}
_KERAS: _Defaults = _ADAM | _RATE | {"eps": 1e-7, Extra.SCHEDULED_BY_CALL: True}
TORCH_DECAY = 0.01
_TORCH_ADAM = Origin("adamw", _ADAM | _RATE | {Extra.OTHER_DECAY: COUPLED})
_TORCH_ADAMW = Origin("adamw", _ADAM | _RATE | {"weight_decay": TORCH_DECAY})
_KERAS_ADAMW = Origin("adamw", _KERAS | {"weight_decay": 0.004}, ADDONS_KEYS)
_SPECTRAL: _Defaults = {"scale": "spectral"}
DEEPSPEED_MUON = Origin("muon", _SPECTRAL | {"adam_eps": 1e-10}, muon_keys.DEEPSPEED_KEYS)
TIMM_MUON = Origin("muon", {"b1": 0.9, "nesterov": False})
OPTAX_MUON = Origin(
    "muon", _SPECTRAL | {"eps": 1e-8, "adam_b2": 0.999, "adam_weight_decay": 0.0}, muon_keys.OPTAX_KEYS
)
_TORCH_MUON = Origin("muon", _SPECTRAL | _RATE | {"weight_decay": 0.1})
_TIMM_LAMB: _Defaults = _UNCAPPED | {"max_grad_norm": 1.0, Extra.ALWAYS_ADAPT: False}
_OUTSIDE_THE_RATIO = "Keras's LAMB applies it outside the trust ratio, and ours inside"
_EITHER_DECAY = (
    "some libraries' Adam adds it to the gradient, and others' decays apart from it. For the second, name"
    " adamw. For the first, chain add_decayed_weights and an adamw without decay"
)

OPTIMIZERS = {
    "torch.optim.adam": _TORCH_ADAM,
    "torch.optim.adamw": _TORCH_ADAMW,
    "torch.optim.muon": _TORCH_MUON,
    "optax.contrib.muon": OPTAX_MUON,
    "optax.adam": Origin("adamw", _ADAM | {Extra.OTHER_DECAY: "optax.adam has none. Name optax.adamw"}),
    "optax.adamw": Origin("adamw", _ADAM | {"weight_decay": 1e-4}),
    "optax.lamb": Origin("lamb", _UNCAPPED),
    "optax.chain": Origin("chain"),
    "optax.clip_by_global_norm": Origin("clip_by_global_norm"),
    "timm.optim.adam": _TORCH_ADAM,
    "timm.optim.adamw": _TORCH_ADAMW,
    "timm.optim.adamwlegacy": _TORCH_ADAMW,
    "timm.optim.adan": Origin("adan", _ADAM | _RATE | {"b1": 0.98, "b2": 0.92, "b3": 0.99, "proximal": True}),
    "timm.optim.lamb": Origin("lamb", _TIMM_LAMB | _RATE | {"weight_decay": 0.01}),
    "keras.optimizers.adam": Origin("adamw", _KERAS),
    "keras.optimizers.adamw": _KERAS_ADAMW,
    "keras.optimizers.adam_w": _KERAS_ADAMW,
    "keras.optimizers.lamb": Origin("lamb", _UNCAPPED | _KERAS | {Extra.OTHER_DECAY: _OUTSIDE_THE_RATIO}),
    "deepspeed.ops.fusedadam": Origin("adamw", _ADAM | _RATE),
    "deepspeed.ops.deepspeedcpuadam": Origin("adamw", _ADAM | _RATE),
    "deepspeed.ops.adam": Origin("adamw", _RATE),  # Its `type: Adam`, which decays as AdamW does.
    "deepspeed.ops.muon": DEEPSPEED_MUON,
    # Unless its block is a library's, a name without a module keeps our defaults.
    "adam": Origin("adamw", {Extra.OTHER_DECAY: _EITHER_DECAY}),
    "adamw": Origin("adamw", keys=ADDONS_KEYS),
    "adam_w": Origin("adamw"),
    "adanw": Origin("adan", {"proximal": False}),
    "lambc": Origin("lamb", {"max_ratio": 1.0}),
}

# These have no learning rate, since timm's script derives a missing one from the batch size. Its factory
# passes a weight decay of 0 in the place of each class's own.
_TIMM_NAMES = {
    "adahessian": Origin("adahessian", {"eps": 1e-8, "average_axes": ()}),
    "lamb": Origin("lamb", _TIMM_LAMB),
    "lambc": Origin("lamb", _TIMM_LAMB | {"max_ratio": 1.0}),
    "muon": TIMM_MUON,
}
_DEEPSPEED_NAMES = {
    "adamw": Origin("adamw", _RATE, {"adam_w_mode": IGNORED}),  # There the name overrules that key.
    "lamb": Origin("lamb", _RATE | {"eps": 1e-8, "min_ratio": 0.01}),
}
_MMENGINE_NAMES = {
    "adam": Origin("adamw", _RATE | {Extra.OTHER_DECAY: _EITHER_DECAY}),
    "adamw": _TORCH_ADAMW,
    "muon": _TORCH_MUON,
}

# The first that fits is taken. `name` precedes the keys that a user's rule may have as hyperparameters.
DIALECTS = (
    Dialect("_target_", keys=_HYDRA | {"_args_": Key("transformations")}),
    Dialect("_component_"),
    Dialect("name", needs=_WHOLE_KERAS_CONFIG, library=KERAS),
    Dialect("name"),
    Dialect("class_path", ("init_args", "dict_kwargs"), {"init_args": _NO_ARGUMENTS}),
    Dialect("class_name", ("config",), _SERIALISED, library=KERAS, module_key="module"),
    Dialect("opt", ("opt_kwargs", "opt_args"), _TIMM, names=_TIMM_NAMES, defaults={Extra.SPARE_BIASES: True}),
    Dialect("type", ("params",), needs=("params",), library="deepspeed.ops", names=_DEEPSPEED_NAMES),
    Dialect("type", names=_MMENGINE_NAMES),
)

# Names that are close to one of ours, for something else.
REFUSED = {
    "optax.adan": "takes other steps than our adan. Name adan, and tune it again",
    "keras.optimizers.muon": "is Keras's, which has not been checked against ours. Write `name: muon`",
    "deepspeed.ops.fusedlamb": "corrects the bias outside the trust ratio, and our lamb inside. Name lamb",
    "adamp": "is an optimizer that we lack",
    "lambw": "decays outside the trust ratio, and our lamb inside",
    "sgd": "is an optimizer that we lack. Call optax.sgd, which our wrappers take too",
    **dict.fromkeys(
        ("adamw8bit", "pagedadamw8bit"), "keeps 8 bits in a format of its own. Nest adamw in with_8bit_state"
    ),
}

_WARM_UP = (
    "Use warmup_cosine_decay_schedule. Its `peak_value` is that target, its `end_value` is `alpha` times the"
    " target, and its `decay_steps` is Keras's plus `warmup_steps`."
)
_DECAYING = {"initial_learning_rate": Key("init_value"), "decay_steps": Key("transition_steps")}
SCHEDULES = {
    "keras.optimizers.exponentialdecay": Origin("exponential_decay", keys=_DECAYING),
    "keras.optimizers.polynomialdecay": Origin(
        "polynomial_schedule",
        {"end_value": 1e-4, "power": 1.0},
        _DECAYING | {"end_learning_rate": Key("end_value"), "cycle": lacking()},
    ),
    "keras.optimizers.cosinedecay": Origin(
        "cosine_decay_schedule",
        keys={
            "initial_learning_rate": Key("init_value"),
            "warmup_target": lacking(_WARM_UP, (None,)),
            "warmup_steps": IGNORED,  # Of `warmup_target`.
        },
    ),
}
