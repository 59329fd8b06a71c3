"""Lets a pickle from an earlier release find its functions and classes, whose files have moved."""

import sys

# Where each module has gone. The package itself stands in for one of which only public names were pickled.
_MOVED = {
    **dict.fromkeys(["_core", "_core.rows", "_diagnostics", "_sparse", "_engine.apply"], ""),
    **dict.fromkeys(["_optimizers", "_transforms", "_wrappers.inner", "_wrappers.skip_nonfinite"], ""),
    **{f"_optimizers.{name}": "" for name in ("adahessian", "adamw", "adan", "lamb", "ralars")},
    **{f"_transforms.{name}": "" for name in ("adam", "adan", "clipping", "hutchinson", "momentum")},
    **{f"_transforms.{name}": "" for name in ("rectified_adam", "scaling", "trust_ratio", "weight_decay")},
    **{f"_engine.{name}": f"._algorithms.{name}" for name in ("own_rule", "trust_ratio")},
    **{f"_wrappers.{n}": f"._formats.{n}" for n in ("bfloat16_state", "master_weights", "rounded_weights")},
    "_wrappers.eight_bit_state": "._formats.eight_bits.wrapper",
    "_base.errors": "._base.checks",
    "_core.rules": "._tree.rules",
    "_curvature.labels": "._curvature.probes",
    "_sharding.replicas": "._sharding.splits",
    "_engine.arguments": "._engine.kinds",
    "_engine.composition": "._wrappers.composition",
    "_engine.opaque": "._interop.opaque",
    "_engine.rule": "._engine.elementwise",
}
# A pickled transformation names these private ones too.
_RENAMED = {"_engine.rule.Moments": "Elementwise", "_sharding.splits.read_layout": "read_shard_spec"}
_RENAMED |= {"_core.rules.Rule": "LeafRule", "_tree.options.read_layer_axes": "read_stacked"}


def keep_old_names() -> None:
    for old, new in _MOVED.items():
        sys.modules[f"optax_extras.{old}"] = sys.modules[f"optax_extras{new}"]
    for old, new in _RENAMED.items():
        module, name = f"optax_extras.{old}".rsplit(".", 1)
        setattr(sys.modules[module], name, getattr(sys.modules[module], new))
