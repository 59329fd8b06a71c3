"""What a config needs to know of a factory's arguments, read from their annotations."""

import inspect
from typing import Any

from optax_extras._engine.arguments import EachLeaf
from optax_extras._engine.node import FACTORIES

VERSION = 1


def kind_of(factory: str, argument: str) -> Any:
    parameters: Any = inspect.signature(FACTORIES[factory]).parameters if factory in FACTORIES else {}
    if argument not in parameters:
        raise ValueError(f"no rule with `{argument}` has this name here. Call `register` for it first.")
    return parameters[argument].annotation


def is_per_leaf(kind: Any) -> bool:
    return any(isinstance(reader, EachLeaf) for reader in getattr(kind, "__metadata__", ()))
