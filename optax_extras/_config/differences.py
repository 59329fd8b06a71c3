"""Warns where a bare name takes our defaults, although the form of its block shows another library's."""

import json
from collections.abc import Container, Mapping
from typing import Any

from optax_extras._base.notices import notice
from optax_extras._config import text
from optax_extras._config.keys import Extra
from optax_extras._config.muon_keys import QUINTIC
from optax_extras._config.origins import DEEPSPEED, MMENGINE, TIMM

# By library and optimizer: each key to add, with the settings that make it needless.
_TO_ADD: dict[tuple[str, str], dict[str, tuple[str | Extra, ...]]] = {
    (MMENGINE, "adamw"): {"weight_decay: 0.01": ("weight_decay",)},
    (MMENGINE, "muon"): {"scale: spectral": ("scale",), "weight_decay: 0.1": ("weight_decay",)},
    (TIMM, "adahessian"): {"eps: 1e-8": ("eps",), "average_axes: []": ("average_axes", "block_size")},
    (TIMM, "lamb"): {
        "max_grad_norm: 1.0": ("max_grad_norm",),
        "trust_clip: false": ("max_ratio",),
        "always_adapt: false": (Extra.ALWAYS_ADAPT, "trust_ratio_mask"),
    },
    (TIMM, "muon"): {
        "nesterov: false": ("nesterov",),
        "momentum: 0.9": ("b1",),
        "adam_eps: 1e-7": ("adam_eps",),
        f"coefficients: {json.dumps(QUINTIC)}": ("coefficients", Extra.ROW_OR_TABLE),
    },
    (DEEPSPEED, "lamb"): {"eps: 1e-8": ("eps",), "min_coeff: 0.01": ("min_ratio",)},
}


def note_differences(library: str, name: str, values: Mapping[Any, Any], said: Container[Any]) -> None:
    """`values` are those that the block sets, and `said` also has what it switches off."""
    keys = dict(_TO_ADD.get((library, name), {}))
    if library == TIMM and not text.is_one_of(values.get("weight_decay"), None, 0):
        keys["mask: weights_only"] = ("mask",)
    if library == DEEPSPEED:
        keys["gradient_clipping: 1.0"] = (Extra.CLIP, "max_grad_norm")
    if missing := [key for key, settings in keys.items() if not any(each in said for each in settings)]:
        notice(
            f"from_config: this block has {library}'s form, but the bare name {name!r} takes our defaults."
            f" For {library}'s, add {', '.join(f'`{key}`' for key in missing)}. Any value of these keys ends"
            " this warning."
        )
    if (library, name) == (DEEPSPEED, "muon") and "scale" not in said:
        notice(
            "from_config: DeepSpeed's Muon is read with its own step size, `scale: spectral`. Version 0.1.0"
            " read it as `scale: adamw`, whose steps are up to 0.2·√width times as large. Add either one to"
            " end this warning."
        )
