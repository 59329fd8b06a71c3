"""A running average of the weights."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_extras._base.checks import errors_from
from optax_extras._base.types import NEEDS_VALUES, PyTree, Scalar
from optax_extras._engine import Context, Leaves, Step, Transformation, both, kinds, public, successor
from optax_extras._engine.half_weights import rounded
from optax_extras._engine.step import apply_updates
from optax_extras._interop.opaque import node_of
from optax_extras._numerics import rounding
from optax_extras._numerics.averages import log_decay
from optax_extras._numerics.dtypes import cast, is_half, is_inexact, like, widened
from optax_extras._sharding.placement import readable, split_like
from optax_extras._sharding.splits import on_any_device
from optax_extras._state import Role, find, state_type, traits_of, unboxed
from optax_extras._tree import paths
from optax_extras._tree.rows import SparseRows
from optax_extras._wrappers.exported_weights import get_master_weights, precise_weights
from optax_extras._wrappers.wrapper import Wrapper

_SPANS = 512


@state_type(Role.AVERAGE, "with_weight_average", like_params=("average",))
class WeightAverageState(NamedTuple):
    """The step count, the bias-corrected average of the weights, and the inner state."""

    count: jax.Array  # type: ignore[assignment]
    average: PyTree
    inner_state: PyTree


def _took_a_step(step: Step, old: PyTree, new: PyTree) -> jax.Array | None:
    """Whether nothing inside held this call back, or a weight moved all the same. `None` if nothing can."""
    pairs = zip(*(find(state, lambda traits: traits.stepped) for state in (old, new)), strict=True)
    if not (signs := [jnp.asarray(test(a, b)) for a, b in pairs if (test := traits_of(b).stepped)]):
        return None
    stepped = functools.reduce(jnp.logical_or, [u.any() for u in step.updates], jnp.stack(signs).all())
    return on_any_device(stepped)


def _log_product(schedule: optax.Schedule, steps: jax.Array, dtype: np.dtype) -> jax.Array:
    """The logarithm of the product of the first `steps` decays, which the state has no place for.

    It is exact for 1,024 steps. Later, the steps are sampled in spans that are shortest at both ends, and at
    most 4% as long as their distance from the nearer one.
    """
    half, places = (steps + 1) // 2, np.arange(_SPANS + 1, dtype=np.int32)
    grown = (half.astype(np.float32) ** (places / np.float32(_SPANS)).astype(np.float32)).astype(np.int32)
    first = jnp.where(places == _SPANS, half, jnp.minimum(jnp.maximum(places, grown), half)) * (places > 0)
    edges = jnp.concatenate([first, jnp.maximum(steps - jnp.flip(first)[1:], half)])
    middles, lengths = edges[:-1] + jnp.diff(edges) // 2, jnp.diff(edges)
    try:
        decays = jax.vmap(lambda count: cast(schedule(count), dtype))(middles)
    except NEEDS_VALUES:  # Outside `jit`, a schedule may be written in Python or NumPy.
        decays = jnp.array([schedule(count) for count in middles.tolist()], dtype)
    return jnp.sum(lengths.astype(dtype) * log_decay(decays, dtype))


def _round_now(step: Step) -> None:
    """The average must see which way each half-precision weight goes, and nothing changes that later."""
    if step.context.unrounded:
        updates = step.leaves_of(
            rounded(step.as_tree(step.updates), step.given_params, step.context), "updates"
        )
        step.replace([u.values if isinstance(u, SparseRows) else u for u in updates])
        step.count_as_rounded()


class WeightAverage(Wrapper):
    decay: Scalar
    schedule: optax.Schedule | None = None

    takes_rows = True

    def knowing(self, arguments: dict[str, Any]) -> "WeightAverage":
        return dataclasses.replace(self, schedule=arguments["decay"])

    def _share(self, t: jax.Array, dtype: np.dtype) -> jax.Array:
        """The newest weights' share in the average, which is stored corrected so that anyone can read it."""
        log_product = t.astype(dtype) * log_decay(self.decay, dtype)
        if self.schedule is not None:
            log_product = _log_product(self.schedule, t - 1, dtype) + log_decay(self.decay, dtype)
        share = like(1 - self.decay, log_product) * (-1 / jnp.expm1(log_product))
        # A schedule may end at a decay of 1, which is taken to ask for the plain mean.
        return jnp.where((t == 1) | (self.decay == 1), 1 / t.astype(dtype), share)

    def start(self, params: PyTree, context: Context) -> WeightAverageState:
        leaves = Leaves(params)
        return WeightAverageState(leaves.counter(), leaves.zeros(), self.start_inner(leaves, context))

    def advance(self, step: Step, state: WeightAverageState) -> WeightAverageState:
        step.require_params()
        inner_state = self.run_inner(step, state.inner_state, step.context)
        stepped = _took_a_step(step, state.inner_state, inner_state)
        _round_now(step)
        gate = step.context.gate if stepped is None else both(step.context.gate, stepped)
        t = jnp.asarray(optax.safe_increment(state.count))
        share = self._share(t, step.scalar_dtype)
        weights = {entry.path: entry.value for entry in paths.entries(self._weights_after(step, inner_state))}

        def advanced(entry: paths.Entry) -> Any:
            old, weight = entry.value, weights.get(entry.path)
            if paths.is_absent(old) or paths.is_absent(weight) or not is_inexact(weight):
                return old
            old = jnp.asarray(old)
            return successor(
                old + like(share, old) * (split_like(cast(weight, old.dtype), old) - old), old, gate
            )

        average = paths.map_entries(advanced, state.average)
        return WeightAverageState(successor(t, state.count, gate), average, inner_state)

    def _weights_after(self, step: Step, inner_state: PyTree) -> PyTree:
        """What the user will hold after this step, or the master weights that go with that."""
        if not step:
            return step.given_params
        held = step.context.held
        params = step.given_params if held.copied else held.narrowed(step.given_params)

        def as_held(weight: Any, exact: Any) -> Any:
            return rounding.nearest(exact, weight.dtype).astype(weight.dtype) if is_half(weight) else exact

        moved = apply_updates(widened(params), self.finish(step, inner_state))
        return precise_weights(inner_state, jax.tree.map(as_held, params, moved))


@public
def with_weight_average(tx: optax.GradientTransformation, decay: kinds.DecayRate) -> Transformation:
    """Keeps an exponential moving average (EMA) of the weights, in float32. The steps do not change.

    The average is bias-corrected, so it owes nothing to the weights before the first step. It
    follows master weights where `tx` has them, and stands still on a call that takes no step.
    Read it with `get_weight_average`. Nothing may change the updates afterwards. It accepts `SparseRows`.

    Args:
        tx: Any gradient transformation, with its learning rate.
        decay: In [0, 1). The average looks back about `1 / (1 - decay)` steps. It can stop short of
            a weight by `6e-8 / (1 - decay)` of its size, where float32 rounds its moves away.

    Examples:
        >>> tx = ox.with_weight_average(optax.sgd(1.0), 0.5)
        >>> params, state = 0.0, tx.init(0.0)
        >>> for _ in range(2):
        ...     updates, state = tx.update(-3.0, state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> float(params), round(float(ox.get_weight_average(state, params)), 4)
        (6.0, 5.0)
    """
    return WeightAverage(node_of(tx), decay).transformation()


@errors_from("get_weight_average")
def get_weight_average(state: PyTree, params: PyTree) -> PyTree:
    """The averaged parameters, in at least float32, as a tree like `params`.

    A leaf that has no average, because it is frozen or no step has been taken, gets its value now.

    Args:
        state: An optimizer state that holds a `with_weight_average`, at any depth.
        params: The parameters that go with it.
    """
    if not (found := find(state, WeightAverageState)):
        raise ValueError(
            "`state` holds no `with_weight_average`. Pass the optimizer's own state, such as"
            " `optimizer.opt_state`, and then the parameters."
        )
    shapes, averages = {entry.path: np.shape(entry.value) for entry in paths.entries(params)}, {}
    for each in found:
        for entry in paths.leaves(each.average):
            if entry.path in averages:
                raise ValueError(f"`state` holds two averages of '{entry.name}'. Pass the part that has one.")
            if shapes.get(entry.path) != np.shape(entry.value):
                raise ValueError(f"`params` lacks the leaf '{entry.name}' of `state`, or its shape differs.")
            averages[entry.path] = unboxed(each.count), jnp.asarray(readable(entry.value))

    def chosen(entry: paths.Entry) -> Any:
        if entry.path not in averages or not is_inexact(entry.value):
            return entry.value
        (count, average), weight = averages[entry.path], jnp.asarray(entry.value)
        return jnp.where(count > 0, split_like(average, weight), cast(weight, average.dtype))

    return paths.map_entries(chosen, get_master_weights(state, params))
