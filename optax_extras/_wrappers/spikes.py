"""Skipping steps whose gradient norm or loss is far above the recent ones."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from optax_extras._base.types import PyTree, Scalar
from optax_extras._engine import Context, Leaves, Step, Transformation, kinds, public
from optax_extras._interop.opaque import node_of
from optax_extras._numerics.dtypes import cast, like
from optax_extras._sharding.splits import mean_of_replicas
from optax_extras._state import Role, find, state_type, unboxed
from optax_extras._wrappers.guard import Guard, GuardState, Measures
from optax_extras._wrappers.loss_scale import DynamicLossScaleState
from optax_extras._wrappers.tally import is_loss, weighed
from optax_extras._wrappers.wrapper import Wrapper

_FLOAT32 = np.dtype(np.float32)
# A rise of less than this share is float32's rounding, even after values that were all equal.
_ROUNDING = 1e-5
# After so many skipped calls in a row, a rise is taken for a lasting change.
_PATIENCE = 6


def _report(state: Any, inside: Mapping[str, jax.Array]) -> dict[str, Any]:
    return {"skipped_spikes": inside.get("skipped_spikes", 0) + unboxed(state.spikes)}


@state_type(Role.SPIKES, "skip_spikes", report=_report)
class SpikeState(NamedTuple):
    """The count of spikes, the recent norms and losses with their counts, and a `skip_nonfinite` state."""

    spikes: jax.Array
    norms: jax.Array
    norms_held: jax.Array
    values: jax.Array
    values_held: jax.Array
    inner_state: GuardState


class Recent(NamedTuple):
    """The last `count` values, newest first, and zeros after them."""

    values: jax.Array
    count: jax.Array  # type: ignore[assignment]

    def limit(self, factor: Scalar) -> jax.Array:
        """The largest value that is no spike."""
        recent, count = map(jnp.asarray, self)
        held, n = jnp.arange(len(recent), dtype=count.dtype) < count, cast(jnp.maximum(count, 1), _FLOAT32)
        unit = jnp.maximum(jnp.abs(recent).max(), 1e-30)  # So that no square overflows or vanishes.
        mean = (recent / unit).sum() / n
        deviation = jnp.sqrt(jnp.where(held, (recent / unit - mean) ** 2, 0).sum() / n)
        margin = jnp.maximum(like(factor, deviation) * deviation, _ROUNDING * jnp.abs(mean))
        return jnp.where(2 * count >= len(recent), (mean + margin) * unit, jnp.inf)

    def entered(self, step: Step, value: jax.Array, enters: jax.Array, is_new_level: jax.Array) -> "Recent":
        """A new level also replaces every second value, which raises the limit above it at once."""
        longer = jnp.where(enters, jnp.minimum(self.count + 1, len(self.values)), self.count)
        place = jnp.arange(len(self.values), dtype=longer.dtype)
        is_filled = (place == 0) | (is_new_level & (place % 2 == 0) & (place < longer))
        shifted = jnp.where(enters, jnp.where(is_filled, value, jnp.roll(self.values, 1)), self.values)
        return Recent(step.commit(shifted, self.values), step.commit(longer, self.count))


def _loss(given: Any, seen: Measures) -> jax.Array:
    """The mean of the devices' losses, so that they all decide alike."""
    if not is_loss(given):
        raise TypeError(f"`value` must be the loss, as one real number, got {given!r}.")
    value = lax.stop_gradient(cast(given, _FLOAT32))
    if (weight := seen.weight) is None:
        return mean_of_replicas(value, seen.devices)
    weighted, total = mean_of_replicas((weighed(value, weight), cast(weight, _FLOAT32)), seen.devices)
    return weighted / jnp.where(total > 0, total, 1)


class SkipSpikes(Wrapper):
    inner: Guard
    window: int
    factor: Scalar

    takes_rows = True

    def start(self, params: PyTree, context: Context) -> SpikeState:
        leaves, guard = Leaves(params), self.inner.start(params, context)
        if len(find(guard, DynamicLossScaleState)) > 1:
            raise ValueError(
                "`tx` holds several loss scales, so the gradient's true norm is unknown. Put one"
                " `with_dynamic_loss_scale` around `skip_spikes`."
            )
        norms, values = (jnp.zeros(self.window, _FLOAT32) + leaves.scalar(0) for _ in range(2))
        return SpikeState(leaves.counter(), norms, leaves.counter(), values, leaves.counter(), guard)

    def advance(self, step: Step, state: SpikeState) -> SpikeState:
        if np.shape(state.norms) != (self.window,):
            raise ValueError(f"`window` is {self.window}, but the state's has shape {np.shape(state.norms)}.")
        seen = self.inner.measure(step, state.inner_state)
        norm = cast(seen.norm, _FLOAT32)
        for scale in find(state, DynamicLossScaleState):  # Its growth would look like a spike.
            norm /= cast(scale.loss_scale, _FLOAT32)
        is_lasting = jnp.asarray(state.inner_state.consecutive_skips) >= _PATIENCE

        def judged(recent: Recent, value: jax.Array, is_finite: jax.Array) -> tuple[jax.Array, Recent]:
            limit = recent.limit(self.factor)
            # At its full height, one spike would raise the limit so far that the next ones pass.
            remembered = jnp.where(is_lasting, value, jnp.minimum(value, limit))
            recent = recent.entered(step, remembered, seen.counts & is_finite, is_lasting & (value > limit))
            return ~is_finite | (value > limit), recent

        (spike, norms), values = judged(Recent(*state[1:3]), norm, seen.finite), Recent(*state[3:5])
        if step.context.extra.get("value") is not None:
            value = _loss(step.context.extra["value"], seen)
            in_loss, values = judged(values, value, jnp.isfinite(value))
            spike |= in_loss
        spike &= seen.counts & seen.finite
        spikes = step.commit(jnp.where(spike, optax.safe_increment(state.spikes), state.spikes), state.spikes)
        seen = seen._replace(refused=spike if seen.refused is None else spike | seen.refused)
        return SpikeState(spikes, *norms, *values, self.inner.admit(step, state.inner_state, seen))


@public
def skip_spikes(
    tx: optax.GradientTransformation, *, window: kinds.Window = np.int32(128), factor: kinds.Limit = 6.0
) -> Transformation:
    """Skips loss spikes and gradient spikes, as well as the steps that `skip_nonfinite` skips.

    A spike is a gradient norm more than `factor` standard deviations above the mean of the last
    `window` finite ones. If `update` gets the loss as `value=`, the same goes for that, and a loss
    that is not finite is skipped too. Nothing is a spike until half that many have been seen. A spike is
    remembered only at the height of the limit, so it does not hide later ones. After six skipped calls in a
    row, the seventh spike is taken for a new level, and is the last to be skipped. A level that only some
    calls have takes longer to be accepted. A dynamic loss scale does not back off for a spike.
    `diagnostics` reports the skips. It accepts `SparseRows`.

    Args:
        tx: Any gradient transformation.
        window: How many calls to remember; from 2 to a million.
        factor: How many deviations make a spike; above 0.

    Examples:
        >>> tx = ox.skip_spikes(optax.sgd(1.0), window=4)
        >>> state = tx.init(0.0)
        >>> for gradient in (1.0, 2.0, 50.0):
        ...     update, state = tx.update(gradient, state)
        >>> float(update), int(ox.diagnostics(state)["skipped_spikes"])
        (0.0, 1)
    """
    return SkipSpikes(Guard(node_of(tx)), int(window), factor).transformation()
