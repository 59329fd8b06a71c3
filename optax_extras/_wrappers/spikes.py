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
from optax_extras._engine.flush import zeros_where
from optax_extras._interop.opaque import node_of
from optax_extras._numerics.dtypes import cast, like
from optax_extras._sharding.splits import max_over_devices, mean_of_replicas
from optax_extras._state import Role, find, state_type, unboxed
from optax_extras._wrappers.loss_scale import DynamicLossScaleState
from optax_extras._wrappers.skipping import GuardState, Measures, SkipNonfinite
from optax_extras._wrappers.sums import is_loss, weighed
from optax_extras._wrappers.wrapper import Wrapper

_FLOAT32 = np.dtype(np.float32)
# A rise of less than this share is float32's rounding, even after values that were all equal.
_ROUNDING = 1e-5
# After so many spikes in a row, a rise is taken for a lasting change.
_PATIENCE = 6
# No window is this long. The state may gain no field, so its counts' higher bits hold two more numbers.
HELD_BELOW = 2**20


def _report(state: Any, inside: Mapping[str, jax.Array]) -> dict[str, Any]:
    return {"skipped_spikes": inside.get("skipped_spikes", 0) + unboxed(state.spikes)}


@state_type(Role.SPIKES, "skip_spikes", report=_report)
class SpikeState(NamedTuple):
    """The count of spikes, the recent norms and losses with their counts, and a `skip_nonfinite` state.

    From bit 20 up, `norms_held` also holds the usual `weight`, and `values_held` the spikes in a row.
    """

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

    def mean(self) -> jax.Array:
        return (self.values / cast(jnp.maximum(self.count, 1), _FLOAT32)).sum()

    def limit(self, factor: Scalar) -> jax.Array:
        """The largest value that is no spike."""
        recent, count = self
        held, n = jnp.arange(len(recent), dtype=count.dtype) < count, cast(jnp.maximum(count, 1), _FLOAT32)
        unit = jnp.maximum(jnp.abs(recent).max(), 1e-30)  # So that no square overflows or vanishes.
        mean = (recent / unit).sum() / n
        deviation = jnp.sqrt(jnp.where(held, (recent / unit - mean) ** 2, 0).sum() / n)
        margin = jnp.maximum(like(factor, deviation) * deviation, _ROUNDING * jnp.abs(mean))
        return jnp.where(2 * count >= len(recent), (mean + margin) * unit, jnp.inf)

    def entered(self, value: jax.Array, enters: jax.Array, is_new_level: jax.Array) -> "Recent":
        """A new level also replaces every second value, which raises the limit above it at once."""
        longer = jnp.where(enters, jnp.minimum(self.count + 1, len(self.values)), self.count)
        place = jnp.arange(len(self.values), dtype=longer.dtype)
        is_filled = (place == 0) | (is_new_level & (place % 2 == 0) & (place < longer))
        shifted = jnp.where(enters, jnp.where(is_filled, value, jnp.roll(self.values, 1)), self.values)
        return Recent(shifted, longer)

    def forgotten(self, condition: jax.Array) -> "Recent":
        return zeros_where(condition, self)._replace(count=jnp.where(condition, 0, self.count))


def _grade(weight: jax.Array) -> jax.Array:
    """A weight in sixteenths of an octave, from 1 to 2,047."""
    return jnp.clip(jnp.round(16 * jnp.log2(cast(weight, _FLOAT32))) + 1024, 1, 2047).astype(np.int32)


def _discount(weight: jax.Array, usual: jax.Array) -> jax.Array:
    """About `√(weight / usual)`, and at most 1: a mean over fewer tokens is that much noisier."""
    lighter = jnp.maximum(usual - _grade(weight), 0)
    return jnp.exp2(-(lighter + jnp.minimum(lighter, 8)).astype(np.float32) / 32)  # `usual` is not exact.


def _usual_after(usual: jax.Array, weight: jax.Array, calls: jax.Array) -> jax.Array:
    """It rises eight times as fast as it falls, so that one call in nine is heavier. It settles at first."""
    pace = jnp.maximum(64 // (calls + 1), 1)
    return jnp.where(usual == 0, _grade(weight), usual + jnp.clip(_grade(weight) - usual, -pace, 8 * pace))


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
    inner: SkipNonfinite
    window: int
    factor: Scalar

    takes_rows = True

    def start(self, params: PyTree, context: Context) -> SpikeState:
        leaves, skipping = Leaves(params), self.inner.start(params, context)
        if len(find(skipping, DynamicLossScaleState)) > 1:
            raise ValueError(
                "`tx` holds several loss scales, so the gradient's true norm is unknown. Put one"
                " `with_dynamic_loss_scale` around `skip_spikes`."
            )
        norms, values = (jnp.zeros(self.window, _FLOAT32) + leaves.scalar(0) for _ in range(2))
        return SpikeState(leaves.counter(), norms, leaves.counter(), values, leaves.counter(), skipping)

    def advance(self, step: Step, state: SpikeState) -> SpikeState:
        if np.shape(state.norms) != (self.window,):
            raise ValueError(f"`window` is {self.window}, but the state's has shape {np.shape(state.norms)}.")
        seen = self.inner.measure(step, state.inner_state)
        (usual, norms_held), (in_a_row, values_held) = (
            jnp.divmod(held, HELD_BELOW) for held in (state.norms_held, state.values_held)
        )
        norms, values = (
            Recent(jnp.asarray(state.norms), norms_held),
            Recent(jnp.asarray(state.values), values_held),
        )
        norm, enters, discount = cast(seen.norm, _FLOAT32), seen.counts & seen.finite, None
        # Inside a weighted `accumulate`, the weight is that of the cycle.
        if is_loss(weight := step.context.extra.get("weight") if seen.weight is None else seen.weight):
            weight = lax.stop_gradient(cast(weight, _FLOAT32))
            # Calls whose weights are unknown are no measure for this one.
            norms, values = (recent.forgotten(enters & (usual == 0)) for recent in (norms, values))
            norm = max_over_devices(cast(seen.own_norm, _FLOAT32) * _discount(weight, usual), seen.devices)
            weight = mean_of_replicas(weight, seen.devices)
            discount = _discount(weight, usual)
            usual = jnp.where(enters, _usual_after(usual, weight, norms.count), usual)
        for scale in find(state, DynamicLossScaleState):  # Its growth would look like a spike.
            norm /= cast(scale.loss_scale, _FLOAT32)

        def judged(recent: Recent, value: jax.Array, is_finite: jax.Array) -> tuple[jax.Array, Recent]:
            limit, is_lasting = recent.limit(self.factor), in_a_row >= _PATIENCE
            # At its full height, one spike would raise the limit so far that the next ones pass.
            remembered = jnp.where(is_lasting, value, jnp.minimum(value, limit))
            is_high = is_finite & (value > limit)
            return is_high, recent.entered(remembered, seen.counts & is_finite, is_lasting & is_high)

        is_high, norms = judged(norms, norm, seen.finite)
        is_finite = seen.finite
        if step.context.extra.get("value") is not None:
            value = _loss(step.context.extra["value"], seen)
            if discount is not None:
                mean = values.mean()
                value = jnp.where(
                    (discount < 1) & (values.count > 0), mean + (value - mean) * discount, value
                )
            in_loss, values = judged(values, value, jnp.isfinite(value))
            is_high, is_finite = is_high | in_loss, is_finite & jnp.isfinite(value)
        spike = enters & (is_high | ~is_finite)
        # What is not finite says nothing of the level, so it neither lengthens nor ends a row of spikes.
        in_a_row = jnp.where(
            enters & is_finite, jnp.where(is_high, jnp.minimum(in_a_row + 1, _PATIENCE), 0), in_a_row
        )
        spikes = jnp.where(spike, optax.safe_increment(state.spikes), state.spikes)
        new = (
            spikes,
            norms.values,
            usual * HELD_BELOW + norms.count,
            values.values,
            in_a_row * HELD_BELOW + values.count,
        )
        seen = seen._replace(refused=spike if seen.refused is None else spike | seen.refused)
        recorded = list(map(step.commit, new, state[:5]))
        return SpikeState._make([*recorded, self.inner.admit(step, state.inner_state, seen)])


@public
def skip_spikes(
    tx: optax.GradientTransformation, *, window: kinds.Window = np.int32(128), factor: kinds.Limit = 6.0
) -> Transformation:
    """Skips loss spikes and gradient spikes, as well as the steps that `skip_nonfinite` skips.

    A spike is a gradient norm more than `factor` standard deviations above the mean of the last
    `window` finite ones. If `update` gets the loss as `value=`, the same goes for that, and a loss
    that is not finite is skipped too. Nothing is a spike until half that many have been seen. A spike is
    remembered only at the height of the limit, so it does not hide later ones. The seventh spike in a row
    is taken for a new level, and is the last to be skipped. A level that only some calls have takes longer
    to be accepted. If `update` gets a `weight`, a call with a fraction f of the usual one may stray 1/√f
    times as far. A dynamic loss scale does not back off for a spike. `diagnostics` reports the skips.
    It accepts `SparseRows`.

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
    return SkipSpikes(SkipNonfinite(node_of(tx)), int(window), factor).transformation()
