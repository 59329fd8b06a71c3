"""Type aliases shared by the whole package."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax

PyTree: TypeAlias = Any
Scalar: TypeAlias = float | jax.Array
ScalarOrSchedule: TypeAlias = Scalar | Callable[[Any], Any]
# One value for every leaf, a pytree, a function of the parameters or a `by_path` rule.
PerLeaf: TypeAlias = Any
Path: TypeAlias = tuple[str, ...]
AxisNames: TypeAlias = tuple[str, ...]
