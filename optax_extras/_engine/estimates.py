"""How a curvature estimate that was made from `value_fn` reaches the stages that read it.

The outermost node makes it, since only that one is sure to see all the parameters as the user holds them.
Our nodes then pass it on as `hessian_diag`, as if the user had. But optax's line searches refuse an argument
that they do not know, so it crosses an opaque stage attached to `value_fn`.
"""

import inspect
from collections.abc import Callable
from typing import Any

from optax_extras._base.types import PyTree
from optax_extras._state import find, traits_of


class _Estimated:
    """The user's `value_fn`, with its signature, and the estimate."""

    def __init__(self, value_fn: Callable[..., Any], diag: PyTree) -> None:
        self.value_fn, self.diag = value_fn, diag
        self.__signature__ = inspect.signature(value_fn)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.value_fn(*args, **kwargs)


def with_estimate(extra: dict[str, Any], gradients: PyTree, state: PyTree, params: PyTree) -> dict[str, Any]:
    """The extra arguments of `update`, with `hessian_diag` if a stage needs it and `value_fn` gives it."""
    if "hessian_diag" in extra or (value_fn := extra.get("value_fn")) is None:
        return extra
    if not isinstance(value_fn, _Estimated):
        if not (readers := find(state, lambda traits: traits.curvature)):
            return extra
        estimate: Any = traits_of(readers[0]).curvature
        value_fn = _Estimated(value_fn, estimate(gradients, state, params, extra))
    return extra | {"value_fn": value_fn, "hessian_diag": value_fn.diag}


def as_passed(extra: dict[str, Any]) -> dict[str, Any]:
    """The extra arguments for an opaque stage, under no other names than the user's."""
    if not isinstance(value_fn := extra.get("value_fn"), _Estimated):
        return extra
    others = {name: value for name, value in extra.items() if name != "hessian_diag"}
    return others | {"value_fn": _Estimated(value_fn.value_fn, extra["hessian_diag"])}
