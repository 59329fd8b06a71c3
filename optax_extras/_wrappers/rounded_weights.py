"""Half-precision weights without a float32 copy: rounded at random, to 24 bits or to their own 16."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_extras._base.types import PyTree
from optax_extras._engine import tricks
from optax_extras._engine.arguments import ShardAxes
from optax_extras._engine.context import Context, Repeats
from optax_extras._engine.layouts import Format
from optax_extras._engine.leaves import Leaves
from optax_extras._engine.node import Transformation, public
from optax_extras._engine.noise import Noise, seeds_at, stream_of
from optax_extras._engine.opaque import node_of
from optax_extras._engine.states import MasterWeights24State, StochasticRoundingState
from optax_extras._engine.step import Step
from optax_extras._numerics import rounding
from optax_extras._numerics.dtypes import cast
from optax_extras._sharding.placement import split_like
from optax_extras._tree import paths

_FLOAT32 = np.dtype(np.float32)


@jax.custom_jvp
def _with_slope_of(value: jax.Array, smooth: jax.Array) -> jax.Array:
    """Rounding makes stairs, whose derivative is taken to be that of the smooth step."""
    return value


_with_slope_of.defjvps(None, lambda tangent, *_: tangent)


def _update_to(new: jax.Array, weight: jax.Array, change: jax.Array) -> jax.Array:
    # A weight that is or becomes infinite takes its step as it would without us.
    return _with_slope_of(jnp.where(jnp.isfinite(new), new - split_like(weight, new), change), change)


@tricks.kernel
def _rounded_update(weight: jax.Array, change: jax.Array, dtype: np.dtype, noise: Noise) -> jax.Array:
    weight, change = _aligned(weight, change)
    return _update_to(rounding.rounded(weight + change, dtype, noise.like(weight, 23)), weight, change)


@tricks.kernel
def _low_byte(master: jax.Array, change: jax.Array, dtype: np.dtype, noise: Noise) -> jax.Array:
    master, change = _aligned(master, change)
    return rounding.low_byte_of(master + change, dtype, noise.like(master, 23))


@tricks.kernel
def _update_beside(
    low_byte: jax.Array, weight: jax.Array, master: jax.Array, change: jax.Array, dtype: np.dtype
) -> jax.Array:
    master, change = _aligned(master, change)
    return _update_to(rounding.weight_of(master + change, low_byte, dtype), cast(weight, _FLOAT32), change)


def _aligned(start: jax.Array, change: jax.Array) -> tuple[jax.Array, jax.Array]:
    return cast(start, _FLOAT32), split_like(cast(change, _FLOAT32), start)


@tricks.kernel
def extended(weight: jax.Array, low_byte: jax.Array, dtype: np.dtype) -> jax.Array:
    """A weight of `dtype` with what its low byte adds."""
    if dtype.itemsize >= 4:
        return weight
    return rounding.joined(split_like(cast(weight, _FLOAT32), low_byte), jnp.asarray(low_byte), dtype)


class RoundedWeights(Format):
    def start_inner(self, leaves: Leaves, context: Context, params: PyTree = None) -> PyTree:
        self.layouts(leaves, context)  # A `shard_axes` that does not fit should fail here, not in a step.
        return super().start_inner(leaves, context, params)

    def halves(self, step: Step, count: jax.Array) -> Iterator[tuple[int, np.dtype, Noise]]:
        """The index, the dtype and this step's noise for each half-precision leaf."""
        layouts = self.layouts(step, step.context)
        seeds = seeds_at(count, [stream_of("weight", entry.path) for entry in step.entries])
        for index, (entry, dtype) in enumerate(zip(step.entries, step.held_dtypes(), strict=True)):
            if dtype.itemsize < 4:
                shard = step.split(index, layouts.get(entry.path)).shard(np.ndim(entry.value), entry.name)
                yield index, dtype, Noise(seeds[index], shard)


class StochasticRounding(RoundedWeights):
    def start(self, params: PyTree, context: Context) -> StochasticRoundingState:
        leaves = Leaves(params)
        _require_true_dtypes(leaves, context)
        return StochasticRoundingState(leaves.counter(), self.start_inner(leaves, context))

    def advance(self, step: Step, state: StochasticRoundingState) -> StochasticRoundingState:
        step.require_params()
        inner_state = self.run_inner(step, state.inner_state, step.context.with_weights_kept())
        updates = list(step.updates)
        for index, dtype, noise in self.halves(step, state.count):
            updates[index] = _rounded_update(step.params[index], updates[index], dtype, noise)
        step.replace(updates)
        return StochasticRoundingState(step.counted(state.count), inner_state)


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


class MasterWeights24(RoundedWeights):
    def start(self, params: PyTree, context: Context) -> MasterWeights24State:
        leaves = Leaves(params)
        low_bytes = leaves.zeros(lambda _: np.dtype(np.int8))
        return MasterWeights24State(leaves.counter(), low_bytes, self.start_inner(leaves, context))

    def advance(self, step: Step, state: MasterWeights24State) -> MasterWeights24State:
        low_bytes, repeats = step.take(state.low_bytes), Repeats()
        masters = list(map(extended, step.params, low_bytes, step.held_dtypes()))
        seen = step.put(step.given_params, masters) if step else step.given_params
        inner_state = self.run_inner(step, state.inner_state, step.context.with_weights_kept(), seen, repeats)
        never, updates = tricks.Never.negative(jnp.asarray(state.count)).on_cpu, list(step.updates)
        copies = tricks.Copies(never, jax.tree.leaves(inner_state))
        for index, dtype, noise in self.halves(step, state.count):
            entry, change, old = step.entries[index], updates[index], low_bytes[index]
            weight, copy = tricks.disguised((jnp.asarray(entry.value), copies.of(old)))
            new = tricks.after(
                step.commit(_low_byte(masters[index], change, dtype, noise), old), [copy], never
            )
            # The weight's loop repeats the step from the copy, so that the step is never kept in memory.
            master = extended(weight, copy, dtype)
            change = repeats[entry.path](master) if entry.path in repeats else change
            low_bytes[index], updates[index] = new, _update_beside(new, weight, master, change, dtype)
            copies.done(new)
        step.replace(updates)
        return MasterWeights24State(
            step.counted(state.count), step.put(state.low_bytes, low_bytes), inner_state
        )


@public
def with_stochastic_rounding(
    tx: optax.GradientTransformation, *, shard_axes: ShardAxes = None
) -> Transformation:
    """Rounds each half-precision weight up or down at random, so that small steps add up on average.

    It keeps no copy of the weights. The updates are float32, and plain `optax.apply_updates` takes
    each weight to its chosen value; nothing may rescale them. The noise depends only on the step,
    the leaf and the position in the whole leaf, so replicas agree and a checkpoint resumes exactly.
    Leaves of 32 bits or more take their steps unchanged.

    Args:
        tx: Any gradient transformation, with its learning rate.
        shard_axes: How the parameters are split inside `shard_map`; by default, as `tx` was told.

    Examples:
        >>> tx = ox.with_stochastic_rounding(optax.sgd(1e-3))
        >>> params = jnp.ones(100_000, jnp.bfloat16)
        >>> updates, _ = tx.update(params, tx.init(params), params)
        >>> round(float(optax.apply_updates(params, updates).mean(dtype="float32")), 4)
        0.999
    """
    return StochasticRounding(node_of(tx), shard_axes).transformation()
