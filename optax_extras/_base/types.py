"""Type aliases shared by the whole package."""

import dataclasses
import inspect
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
Shape: TypeAlias = tuple[int, ...]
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


@dataclass_transform(frozen_default=True)
class Immutable:
    """An immutable argument that compares by its fields. Hydra would take a dataclass apart, as a config."""

    def __init__(self, *values: Any, **named: Any) -> None:
        vars(self).update(zip(inspect.get_annotations(type(self)), values, strict=False), **named)

    def __setattr__(self, name: str, value: Any) -> None:
        raise dataclasses.FrozenInstanceError(f"cannot assign to field {name!r}")

    def _fields(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in inspect.get_annotations(type(self))}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self._fields() == other._fields()

    def __hash__(self) -> int:
        return hash(type(self))  # A field may be a dict or an array.

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in self._fields().items())})"


# What a function raises if it is traced, but reads its arrays in Python or NumPy.
NEEDS_VALUES = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)
