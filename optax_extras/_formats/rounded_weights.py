"""Half-precision weights without a float32 copy: rounded at random, to 24 bits or to their own 16."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_extras._base.types import PyTree
from optax_extras._engine import Context, Leaves, Step, Transformation, kinds, public
from optax_extras._engine.half_weights import rounded_update, with_slope_of
from optax_extras._engine.noise import Noise, seed_of
from optax_extras._interop.opaque import node_of
from optax_extras._numerics import rounding
from optax_extras._numerics.dtypes import at_least_float32, cast, dtype_of, widened
from optax_extras._sharding.placement import split_like
from optax_extras._sharding.splits import ShardSpec
from optax_extras._state import Role, WeightFormat, state_type
from optax_extras._tree import paths
from optax_extras._tree.options import Option
from optax_extras._wrappers.wrapper import Wrapper
from optax_extras._xla import fusion
from optax_extras._xla.tracing import traced_once

_FLOAT32 = np.dtype(np.float32)


@traced_once
def _stepped(
    weight: jax.Array, master: jax.Array, change: jax.Array, dtype: np.dtype, noise: Noise
) -> tuple[jax.Array, jax.Array]:
    """The low byte of `master + change`, and the update that takes `weight` to the rest of it."""
    weight, change = (split_like(cast(array, _FLOAT32), master) for array in (weight, change))
    kept = fusion.computed_once(jax.lax.stop_gradient(noise.rounded(master + change, dtype, extra_bits=8)))
    new, low_byte = rounding.parted(kept, dtype)
    # A weight that is infinite, and stays so, has no difference to take.
    update = jnp.where(kept == weight, 0, jnp.where(jnp.isfinite(kept), new, kept) - weight)
    return low_byte, with_slope_of(update, change)


@traced_once
def _extended(weight: jax.Array, low_byte: jax.Array, dtype: np.dtype) -> jax.Array:
    """A weight of `dtype` with what its low byte adds."""
    if dtype.itemsize >= 4:
        return weight
    return rounding.joined(split_like(cast(weight, _FLOAT32), low_byte), jnp.asarray(low_byte), dtype)


def held_dtypes(step: Step) -> list[np.dtype]:
    """What each leaf will be rounded to, although an opaque stage may have shown it in float32."""
    if step.context.held.copied:
        return [at_least_float32(dtype_of(entry.value)) for entry in step.entries]
    halves = dict(step.context.held.dtypes)
    return [halves.get(entry.path, dtype_of(entry.value)) for entry in step.entries]


def with_weights_kept(context: Context) -> Context:
    """The context inside a format for the weights, where another has nothing left to do."""
    return context._replace(held=context.held._replace(copied=True))


class WeightKeeper(Wrapper):
    """A format for the weights, in which their small steps add up."""

    def facts(self, leaves: Leaves) -> Iterator[tuple[str, paths.Entry, Any]]:
        return (("weight_format", entry, True) for entry in leaves.entries)

    def finish(self, step: Step, state: Any) -> PyTree:
        step.count_as_rounded()
        return super().finish(step, state)


class RoundedWeights(WeightKeeper):
    shard_axes: Option[ShardSpec]

    def start_inner(self, leaves: Leaves, context: Context, params: PyTree = None) -> PyTree:
        # A `shard_axes` that does not fit should fail here, not in a step.
        self.shard_specs(self.shard_axes, leaves, context)
        return super().start_inner(leaves, context, params)

    def halves(self, step: Step, count: jax.Array) -> Iterator[tuple[int, np.dtype, Noise]]:
        """The index, the dtype and this step's noise for each half-precision leaf."""
        shard_specs = self.shard_specs(self.shard_axes, step, step.context)
        seed = seed_of(count)
        for index, (entry, dtype) in enumerate(zip(step.entries, held_dtypes(step), strict=True)):
            if dtype.itemsize < 4:
                shard = step.split(index, shard_specs.get(entry.path)).shard(np.ndim(entry.value), entry.name)
                yield index, dtype, Noise.of(seed, entry.path, shard)


@state_type(Role.SEED, "format", weights=WeightFormat())
class StochasticRoundingState(NamedTuple):
    """The step count, which seeds the rounding, and the inner state."""

    count: jax.Array  # type: ignore[assignment]
    inner_state: PyTree


class StochasticRounding(RoundedWeights):
    def start(self, params: PyTree, context: Context) -> StochasticRoundingState:
        leaves = Leaves(params)
        _require_true_dtypes(leaves, context)
        return StochasticRoundingState(leaves.counter(), self.start_inner(leaves, context))

    def advance(self, step: Step, state: StochasticRoundingState) -> StochasticRoundingState:
        step.require_params()
        inner_state = self.run_inner(step, state.inner_state, with_weights_kept(step.context))
        updates = list(step.updates)
        for index, dtype, noise in self.halves(step, state.count):
            updates[index] = rounded_update(step.params[index], updates[index], dtype, noise)
        step.replace(updates)
        return StochasticRoundingState(step.reseeded(state.count), inner_state)


def _require_true_dtypes(leaves: Leaves, context: Context) -> None:
    """An opaque stage shows the parameters in float32, and their true dtypes are found by path."""
    held = [path for path, _ in context.held.dtypes]
    hidden = [entry.path for entry in leaves.found if paths.is_absent(entry.value)]
    is_known = (path in leaves.paths or any(path[: len(start)] == start for start in hidden) for path in held)
    if held and leaves and not context.held.copied and not any(is_known):
        raise ValueError(
            "a stage around this one rearranges the parameters, which hides their dtypes. Put"
            " `with_stochastic_rounding` outside that stage."
        )


@traced_once
def _low_byte_beside(weight: jax.Array, exact: jax.Array) -> jax.Array:
    return rounding.low_byte_beside(cast(weight, _FLOAT32), exact, weight.dtype)


def _precise(weight: jax.Array, low_byte: jax.Array) -> jax.Array:
    wide = widened(weight)
    value = split_like(_extended(wide, low_byte, weight.dtype), wide)
    return jnp.where(wide == 0, wide, value)  # Beside a pruned weight, the byte is left over.


def _exported(weight: jax.Array, low_byte: jax.Array) -> jax.Array:
    wide, value = widened(weight), _precise(weight, low_byte)
    # Half way to the next weight, a cast might choose that one. The last bit of float32 decides it.
    return jnp.where(split_like(low_byte, wide) == -128, jnp.nextafter(value, wide), value)


_LOW_BYTES = WeightFormat(_precise, _low_byte_beside, _exported)


@state_type(Role.WEIGHTS, "with_master_weights", like_params=("low_bytes",), weights=_LOW_BYTES)
class MasterWeights24State(NamedTuple):
    """The step count, which seeds the rounding, each weight's extra byte, and the inner state."""

    count: jax.Array  # type: ignore[assignment]
    low_bytes: PyTree
    inner_state: PyTree


class MasterWeights24(RoundedWeights):
    def start(self, params: PyTree, context: Context) -> MasterWeights24State:
        leaves = Leaves(params)
        low_bytes = leaves.zeros(lambda _: np.dtype(np.int8))
        return MasterWeights24State(leaves.counter(), low_bytes, self.start_inner(leaves, context))

    def advance(self, step: Step, state: MasterWeights24State) -> MasterWeights24State:
        low_bytes = step.take(state.low_bytes)
        masters = list(map(_extended, step.params, low_bytes, held_dtypes(step)))
        seen = step.put(step.given_params, masters) if step else step.given_params
        inner_state = self.run_inner(step, state.inner_state, with_weights_kept(step.context), seen)
        halves = {index: rest for index, *rest in self.halves(step, state.count)}

        def stepped(index: int, change: jax.Array) -> tuple[jax.Array, jax.Array]:
            low_byte, update = _stepped(step.params[index], masters[index], change, *halves[index])
            return step.commit(low_byte, low_bytes[index]), update

        updates = list(step.updates)
        for index, results in fusion.one_at_a_time(stepped, {i: updates[i] for i in halves}).items():
            low_bytes[index], updates[index] = results
        step.replace(updates)
        return MasterWeights24State(
            step.reseeded(state.count), step.put(state.low_bytes, low_bytes), inner_state
        )


@public
def with_stochastic_rounding(
    tx: optax.GradientTransformation, *, shard_axes: kinds.ShardAxes = None
) -> Transformation:
    """Rounds each bf16 or float16 weight up or down at random, so that small updates add up on average.

    Our optimizers do that by themselves, so this is for optax's and for other transformations.
    It keeps no copy of the weights. The updates are float32, and plain `optax.apply_updates` takes
    each weight to its chosen value; nothing may rescale them. The noise depends only on the step,
    the leaf and the position in the whole leaf, so replicas agree and a checkpoint resumes exactly.
    Leaves of 32 bits or more take their steps unchanged.

    Args:
        tx: Any gradient transformation, with its learning rate.
        shard_axes: How the parameters are sharded inside `shard_map`; by default, the `shard_axes` of `tx`.

    Examples:
        >>> tx = ox.with_stochastic_rounding(optax.sgd(1e-3))
        >>> params = jnp.ones(100_000, jnp.bfloat16)
        >>> updates, _ = tx.update(params, tx.init(params), params)
        >>> round(float(optax.apply_updates(params, updates).mean(dtype="float32")), 4)
        0.999
    """
    return StochasticRounding(node_of(tx), shard_axes).transformation()
