"""Opens pickles from before version 0.4.0, which name private modules and classes.

A public class is found by its name. A transformation is made again from its recorded call, so the private
parts that it was pickled with need only be read past. Later pickles hold no such names.
"""

import functools
import sys
import types
from collections.abc import Mapping
from typing import Any

from optax_extras._engine.factories import FACTORIES, takes_layout
from optax_extras._engine.node import Node
from optax_extras._rules.registration import unlisted_factory
from optax_extras._rules.rule import Rule
from optax_extras._tree.layerwise import LayerwiseDecay
from optax_extras._tree.layout import Layout
from optax_extras._tree.rates import RateTree

_MODULES = {
    "_algorithms": """adahessian adamw adan clipping descent lamb matrix_rule momentum muon newton_schulz
        orthogonalize own_rule ralars registration soap sophia sparse_adan spatial_average trust_ratio""",
    "_base": "checks",
    "_config": "schedules",
    "_core": "rows rules",
    "_engine": """arguments composition elementwise factories kinds node opaque own_rule rates rule stage
        trust_ratio""",
    "_formats": "bfloat16_state eight_bits.wrapper master_weights rounded_weights",
    "_interop": "opaque",
    "_matrices": "reading",
    # A user's own rule names the module of its base class, if it is pickled by value.
    "_rules": "rule",
    "_sharding": "splits",
    "_sparse": "",
    "_transforms": "adam adan clipping hutchinson momentum scaling trust_ratio",
    "_tree": "labels layerwise layout options paths rates rows rules",
    "_wrappers": """accumulate bfloat16_state composition eight_bit_state freeze guard inner loss_scale
        master_weights rounded_weights spikes weight_average""",
}
_PRIVATE_FUNCTIONS = """_as_it_is _is_dimension_numbers _optimizer _read_axes _read_frozen is_absent is_value
    lamb_ratio lars_ratio read_axes read_dimension_numbers read_flag read_layer_axes read_layout
    read_shard_spec read_splits read_stacked"""


class _Unused:
    """In the place of a private class or function that is gone."""

    def __new__(cls, *fields: Any) -> "_Unused":
        return super().__new__(cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:  # Pickle does not call this.
        raise AttributeError("This private name is gone from optax_extras.")


class _OldCall(Node):
    def __setstate__(self, fields: dict[str, Any]) -> None:
        parts = (vars(stage).get("rule") for stage in vars(fields["node"]).get("stages", ()))
        rule = next((type(part) for part in parts if isinstance(part, Rule)), None)
        _OldCall.__init__(self, fields["name"], fields["arguments"], rule)

    def __init__(self, name: str, given: Any, rule: type[Rule] | None, *unused: Any) -> None:
        arguments = dict(given)
        factory: Any = FACTORIES[name] if rule is None else unlisted_factory(name, rule)
        if takes_layout(factory):  # Its state fits only the reading by names.
            arguments.setdefault("layout", "names")
        node = factory.unpickle(arguments)
        vars(self).update(vars(node))
        object.__setattr__(self, "__class__", type(node))


def _first(value: Any, /, *args: Any, **kwargs: Any) -> Any:
    return value


def _former(known: Mapping[str, Any], module: str, name: str) -> Any:
    if name in known or name[0].isupper() or name in _PRIVATE_FUNCTIONS.split():
        return known.get(name, _Unused)
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


def restore_old_names(public: Mapping[str, Any]) -> None:
    known = {**public, "Described": _OldCall, "Scheduled": _OldCall, "_unpickled": Layout}
    known |= {kind.__name__: kind for kind in (LayerwiseDecay, Node, RateTree)}  # These are still in use.
    # In `optax.inject_hyperparams`, a rule's factory was saved as code. These let it reach `_OldCall`.
    known |= dict.fromkeys(["_node", "_optimizer", "_stand_in"], _first) | {"takes_layout": takes_layout}
    for package, names in _MODULES.items():
        for name in names.split() or [""]:
            path = f"optax_extras.{package}.{name}".rstrip(".")
            module = sys.modules.setdefault(path, types.ModuleType(path))
            vars(module)["__getattr__"] = functools.partial(_former, known, path)
