"""Skipping steps whose gradient or curvature is not finite."""

from typing import Any

import optax

from optax_extras._core.leaves import Leaves, Step
from optax_extras._core.stage import Transformation, public
from optax_extras._core.types import PyTree
from optax_extras._wrappers import inner
from optax_extras._wrappers.guard import GuardState, guarded_step, init_guard


@public
def skip_nonfinite(tx: optax.GradientTransformation) -> Transformation:
    """Skips every step whose gradient or `hessian_diag` would ruin the state.

    That is a global norm that is NaN or not below 1e18, where the moments overflow. A skipped
    step gives zero updates and leaves the inner state untouched, however often it happens.
    All devices of a `shard_map` or `pmap` skip together. `diagnostics` reports the skips.
    Takes `SparseRows`.

    Args:
        tx: Any gradient transformation. It works in at least float32, since half-precision
            moments would overflow far below that limit.

    Examples:
        >>> tx = ox.skip_nonfinite(ox.adamw(0.1))
        >>> updates, state = tx.update(jnp.array([jnp.nan, 1.0]), tx.init(jnp.ones(2)))
        >>> updates.tolist(), int(ox.diagnostics(state)["skipped_steps"])
        ([0.0, 0.0], 1)
    """
    guarded = inner.checked(tx)

    def init(params: PyTree) -> GuardState:
        return init_guard(Leaves(params), inner.init_in_float32(guarded, params))

    def update(
        updates: PyTree, state: GuardState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, GuardState]:
        step = Step(updates, params, extra, sparse=True)
        _, state = guarded_step(guarded, step, state, params)
        return step.result(inner.output_dtypes(step, state)), state

    return Transformation(init, update)
