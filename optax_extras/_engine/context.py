"""What the transformations around one of ours tell it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from optax_extras._base.types import Path, PyTree
from optax_extras._numerics.dtypes import cast
from optax_extras._tree import paths

# For each path, a way to compute that update again from an equal copy of its parameter.
Repeats: TypeAlias = dict[Path, Callable[[jax.Array], jax.Array]]


class Held(NamedTuple):
    """The part of a context that must cross an opaque stage too, since results depend on it."""

    # The parameters that the user holds in half precision, which a wrapper may have widened.
    dtypes: frozenset[tuple[Path, np.dtype]] = frozenset()
    # Whether a format further out makes their small steps add up.
    copied: bool = False
    # The axes over which the wrappers further out skip together, if they hold sums that may be shared.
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


class Shortcuts(NamedTuple):
    """Ways to save a pass over memory. No result depends on them, so any node may drop them."""

    # The norm of these very gradients is known not to overflow, so a clip needs one sum and not two.
    bounded: bool = False
    # For each path, a way to compute that gradient again. XLA would write out one that is read twice.
    again: Mapping[Path, Callable[[], jax.Array]] | None = None
    # Set by a wrapper that reads the finished updates twice, for the last stage inside it to fill.
    repeats: Repeats | None = None


class Context(NamedTuple):
    """Handed down beside the trees. It never reaches a stage that is not ours. Most nodes only pass it on."""

    # The extra arguments of `update`.
    extra: Mapping[str, Any]
    held: Held = Held()
    # Inside a wrapper, opaque stages work in float32, and updates are not yet split as their parameters are.
    wrapped: bool = False
    # Where false, the step must leave the state as it was, and its updates are discarded. `None` is open.
    gate: jax.Array | None = None
    # Whether the gate is shut because of a bad gradient, and not because the step is still to come.
    skipped: jax.Array | None = None
    # The gate is shut on most calls, so expensive work is worth a branch.
    seldom: bool = False
    # Where false, `hessian_diag` stands for `None`: under `jit` it cannot be an array on some calls only.
    estimated: jax.Array | None = None
    # What the running optimizer was given as `shard_axes`, for a rate that differs between stacked layers.
    shard_axes: Any = None
    shortcuts: Shortcuts = Shortcuts()

    def offering(self, **shortcuts: Any) -> "Context":
        return self._replace(shortcuts=self.shortcuts._replace(**shortcuts))

    def after_a_change(self) -> "Context":
        """The context once a stage has changed the gradients."""
        return self.offering(bounded=False, again=None)

    def with_extra(self, **extra: Any) -> "Context":
        return self._replace(extra={**self.extra, **extra})

    def rejecting(self, bad: jax.Array) -> "Context":
        """The context inside a wrapper that skips the step where `bad`."""
        skipped = both(self.gate, bad)
        skipped = skipped if self.skipped is None else skipped | self.skipped
        return self._replace(gate=both(self.gate, ~bad), skipped=skipped)


def both(gate: jax.Array | None, condition: jax.Array) -> jax.Array:
    return condition if gate is None else gate & condition
