"""Type aliases shared by the whole package."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias, dataclass_transform

import jax
import numpy as np

PyTree: TypeAlias = Any
Scalar: TypeAlias = float | jax.Array | np.floating | np.integer | np.ndarray
ScalarOrSchedule: TypeAlias = Scalar | Callable[[Any], Any]
# One value for every leaf, a pytree, a function of the parameters or a `by_path` rule.
PerLeaf: TypeAlias = Any
Path: TypeAlias = tuple[str, ...]
Axes: TypeAlias = tuple[int, ...]
AxisNames: TypeAlias = tuple[str, ...]


@dataclass_transform(frozen_default=True, eq_default=False)
class Frozen:
    """Subclasses are immutable dataclasses that compare by identity."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, eq=False)(cls)


class FrozenTree(Frozen):
    """Subclasses are pytrees too, with every field a child."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        jax.tree_util.register_dataclass(cls)


# What a function raises if it is traced, but reads its arrays in Python or NumPy.
NEEDS_VALUES = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)


def is_traced(value: Any) -> bool:
    # A tracer passes for an array, but its class is not one.
    return isinstance(value, jax.Array) and not issubclass(type(value), jax.Array)
