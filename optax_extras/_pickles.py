"""Lets a state that was pickled by release 0.1.0 find its types, whose files have moved."""

import importlib
import sys
import types

_MOVED = {
    "_core": (),
    "_core.rows": ("SparseRows",),
    "_core.rules": ("ByPath", "WeightsOnly"),
    "_sparse": ("SparseAdanState",),
    "_transforms": (),
    "_transforms.adam": ("ScaleByAdamState",),
    "_transforms.adan": ("ScaleByAdanState",),
    "_transforms.clipping": ("ClipByGlobalNormState",),
    "_transforms.hutchinson": ("HutchinsonState",),
    "_transforms.momentum": ("MomentumState",),
    "_transforms.scaling": ("ScheduleState",),
    "_transforms.trust_ratio": ("TrustRatioState",),
    "_wrappers.inner": ("MasterWeightsState",),
}


def keep_old_module_names() -> None:
    package = importlib.import_module("optax_extras")
    for suffix, names in _MOVED.items():
        module = sys.modules[f"optax_extras.{suffix}"] = types.ModuleType(f"optax_extras.{suffix}")
        vars(module).update({name: getattr(package, name) for name in names})
