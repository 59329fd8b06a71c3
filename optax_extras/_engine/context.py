"""What the transformations around one of ours tell it."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from optax_extras._base.types import Path, PyTree
from optax_extras._numerics.dtypes import cast, is_half
from optax_extras._tree import paths


class Held(NamedTuple):
    """The part of a context that must cross an opaque stage too, since results depend on it."""

    # The parameters that the user holds in half precision, which a wrapper may have widened.
    dtypes: frozenset[tuple[Path, np.dtype]] = frozenset()
    # Whether a format further out makes their small steps add up.
    copied: bool = False
    # The axes over which the wrappers further out skip together, if they hold sums that may be shared.
    skipping_over: frozenset[str] | None = None
    # Whether a node further out will round them stochastically.
    rounded_later: bool = False
    # Whether a weighted cycle anywhere in this call has a use for its `weight`.
    weight_is_used: bool = False
    # Set while an opaque stage's `init` is traced. Our outermost nodes in it call this with their parameters.
    report: Callable[[Any, PyTree], None] | None = None
    # Set while `init` is traced only to look at it. It takes the doubts that `init` would refuse.
    note: Callable[[str], None] | None = None

    def halves(self, params: Iterable[paths.Entry]) -> dict[Path, np.dtype]:
        """The dtypes of those that the user holds in 16 bits, unless a format looks after them."""
        dtypes = dict(self.dtypes)
        found = {
            entry.path: entry.value.dtype if is_half(entry.value) else dtypes.get(entry.path)
            for entry in (() if self.copied else params)
            if paths.is_numeric(entry.value)
        }
        return {path: dtype for path, dtype in found.items() if dtype is not None and dtype.itemsize == 2}

    def narrowed(self, params: PyTree) -> PyTree:
        """`params` in the dtypes that the user holds them in."""
        dtypes = dict(self.dtypes)

        def narrow(entry: paths.Entry) -> Any:
            is_widened = entry.path in dtypes and isinstance(entry.value, jax.Array)
            return cast(entry.value, dtypes[entry.path]) if is_widened else entry.value

        return paths.map_entries(narrow, params) if dtypes else params


# Carries `Context.held` across an opaque stage. Unlike a global, it is part of `jit`'s cache key.
HELD = jax.make_user_context(Held())


class Unrounded(NamedTuple):
    """A half-precision leaf whose update has had its learning rate, and waits in float32 to be rounded."""

    weight_dtype: np.dtype
    # The step counts that seed its noise.
    counts: tuple[Any, ...]
    # Its `shard_axes`, if an opaque stage hides that.
    shard_spec: Any = None
    # The dtype that the update would have had.
    result_dtype: np.dtype = np.dtype(np.float32)


class Context(NamedTuple):
    """Handed down beside the trees. It never reaches a stage that is not ours. Most nodes only pass it on."""

    # The extra arguments of `update`. A stage that scales `hessian_diag` does so here, for all later ones.
    extra: dict[str, Any]
    held: Held = Held()
    # Gives all the nodes of this call, each with the parameters that it sees.
    nodes: Callable[[], Iterable[tuple[Any, PyTree]]] = tuple
    # In `init`, the parameters before any `freeze` or partition of ours hid some.
    whole: PyTree = None
    # Filled by the stages for the outermost node, if it has `params`. See `half_weights.py`.
    unrounded: dict[Path, Unrounded] | None = None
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
    # The norm of these very gradients is known not to overflow, so a clip needs one sum and not two.
    bounded: bool = False

    def with_extra(self, **extra: Any) -> "Context":
        return self._replace(extra={**self.extra, **extra})

    def rejecting(self, bad: jax.Array) -> "Context":
        """The context inside a wrapper that skips the step where `bad`."""
        skipped = both(self.gate, bad)
        skipped = skipped if self.skipped is None else skipped | self.skipped
        return self._replace(gate=both(self.gate, ~bad), skipped=skipped)


def both(gate: jax.Array | None, condition: jax.Array) -> jax.Array:
    return condition if gate is None else gate & condition
