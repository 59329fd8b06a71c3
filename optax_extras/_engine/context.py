"""What the transformations around one of ours tell it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from optax_extras._base.types import AxisNames, Path, PyTree
from optax_extras._numerics.dtypes import cast
from optax_extras._tree import paths

# For each path, a way to compute that update again from an equal copy of its parameter.
Repeats: TypeAlias = dict[Path, Callable[[jax.Array], jax.Array]]


class Held(NamedTuple):
    """What must cross an opaque stage."""

    # The parameters that the user holds in half precision, which a wrapper may have widened.
    dtypes: frozenset[tuple[Path, np.dtype]] = frozenset()
    # Whether a format further out makes their small steps add up.
    copied: bool = False
    # The axes over which the guards further out skip together, if they hold a window that may be shared.
    guarded_over: frozenset[str] | None = None

    def narrowed(self, params: PyTree) -> PyTree:
        """`params` in the dtypes that the user holds them in."""
        dtypes = dict(self.dtypes)

        def narrow(entry: paths.Entry) -> Any:
            is_widened = entry.path in dtypes and isinstance(entry.value, jax.Array)
            return cast(entry.value, dtypes[entry.path]) if is_widened else entry.value

        return paths.map_entries(narrow, params) if dtypes else params


# Carries `Context.held` across an opaque stage. Unlike a global, it is part of `jit`'s cache key.
HELD = jax.make_user_context(Held())


class Context(NamedTuple):
    """Handed down beside the trees. It never reaches a stage that is not ours."""

    # The extra arguments of `update`.
    extra: Mapping[str, Any]
    held: Held = Held()
    # Inside a wrapper, opaque stages work in float32. `guarded` is set for `init` alone.
    wrapped: bool = False
    guarded: bool = False
    # Where false, the step must leave the state as it was, and its updates are discarded.
    gate: jax.Array | None = None
    # Whether that is because a guard has skipped the step, and not because `accumulate` waits.
    skipped: jax.Array | None = None
    # The gate is shut on most calls, so costly work is worth a branch.
    seldom: bool = False
    # Where false, `hessian_diag` stands for `None`.
    estimated: jax.Array | None = None
    # A guard has measured these very gradients, so their squares do not overflow.
    bounded: bool = False
    # For each path, a way to compute that gradient again, where a norm should not read the first.
    again: Mapping[Path, Callable[[], jax.Array]] | None = None
    # For a wrapper that reads the finished updates twice: the last stage inside may fill this.
    repeats: Repeats | None = None
    # What the optimizer that is running was given as `shard_axes`.
    shard_axes: Any = None

    def after_a_change(self) -> "Context":
        """The context once a stage has changed the gradients."""
        return self._replace(bounded=False, again=None)

    def with_weights_kept(self) -> "Context":
        """The context inside a format for the weights, where another has nothing left to do."""
        return self._replace(held=self.held._replace(copied=True))

    def guarded_over(self, axes: AxisNames) -> "Context":
        outer = self.held.guarded_over
        agreed = frozenset(axes) if outer is None else outer.intersection(axes)
        return self._replace(held=self.held._replace(guarded_over=agreed))

    def rejecting(self, bad: jax.Array) -> "Context":
        """The context inside a guard that skips where `bad`."""
        skipped = both(self.gate, bad)
        skipped = skipped if self.skipped is None else skipped | self.skipped
        return self._replace(gate=both(self.gate, ~bad), skipped=skipped)


def both(gate: jax.Array | None, condition: jax.Array) -> jax.Array:
    return condition if gate is None else gate & condition
