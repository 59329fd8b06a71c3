"""SOAP."""

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_extras._algorithms.soap import rotations
from optax_extras._algorithms.soap.rotations import ByAxis
from optax_extras._base.types import Axes, PyTree, Scalar
from optax_extras._engine import Leaves, Stage, Step, Transformation, kinds, layer_state, pipeline, public
from optax_extras._engine.batches import LayerRule
from optax_extras._engine.elementwise import in_precision_of
from optax_extras._engine.slots import slot_of
from optax_extras._engine.spreading import Arrays, Stack, spread
from optax_extras._engine.whole_layers import LayerPlan, step_layers
from optax_extras._matrices.doubts import require_sure
from optax_extras._numerics.averages import average, bias_correction, capped, divide, root, unless_infinite
from optax_extras._numerics.dtypes import abs_squared, cast, like, real_dtype
from optax_extras._sharding.slices import UNCUT, Cut
from optax_extras._sharding.splits import WHOLE, mean_over_devices
from optax_extras._stages.clipping import clipping
from optax_extras._stages.descent import Decay, DecayAfterStep
from optax_extras._state import Moment, Role, state_type
from optax_extras._tree.options import Option, StackedOption
from optax_extras._tree.stacks import lengths, other_axes
from optax_extras._xla.tracing import same_unless, traced_once

_LARGEST_RATIO = 10.0
# How much larger the error of an accelerator's product is than that of float32's rounding.
_THREE_PASSES = 128.0
# From five layers on, slices would send more than scattering the layers does.
_MOST_SLICED = 4
_LARGEST_COUNT = 2**31 - 1
_MOST_ELEMENTS = 2**32


# `m` is kept rotated too. Unrotated, a small format's error would reach directions whose `v` is almost 0.
_MOMENTS = {"rotated_mu": Moment(), "rotated_nu": Moment(squares=True)}


@state_type(Role.MOMENTS, "SOAP", moments=_MOMENTS, by_leaf_name=("grams", "bases"))
class ScaleBySoapState(NamedTuple):
    """The number of calls, the moments `Rm` and `v`, and the Gram matrices and bases by path and axis."""

    count: jax.Array  # type: ignore[assignment]
    rotated_mu: PyTree
    rotated_nu: PyTree
    grams: Any
    bases: Any


def _with_new_bases(t: jax.Array, _: float, layer: Arrays, cut: Cut = UNCUT) -> Arrays:
    ((m, v), (grams, bases)), new = layer, {}
    # The longest axis needs the most scratch memory, so it goes before any other's result is held.
    for key in sorted(bases, key=lambda key: -bases[key].shape[1]):
        axis = int(key)
        gram, q = (rotations.to_work_with(squares[key], axis, cut) for squares in (grams, bases))
        q, m, v = rotations.refreshed(t == 0, axis, cut, gram, q, m, v)
        new[key] = rotations.to_store(q, axis, cut)
    return Arrays((m, v), (grams, new))


class RotatedAdam(LayerRule):
    b1: Scalar
    b2: Scalar
    eps: Scalar
    refresh_every: Any

    statistics, one_batch_at_a_time = "bases", True

    @property
    def period(self) -> int:
        return min(self.refresh_every, _LARGEST_COUNT)

    def _denominator(
        self,
        m: jax.Array,
        v: jax.Array,
        correction: jax.Array,
        axes: tuple[int, ...],
        rounding: float,
        cut: Cut,
    ) -> jax.Array:
        """`√v`, raised where `v` is almost 0 and `m` is not. Adam's own steps seldom meet these bounds."""
        eps = float(jnp.finfo(m.dtype).eps)
        # Rotations spread their own rounding error to every direction, and that of the stored `m`.
        error = jnp.mean(abs_squared(lax.stop_gradient(m) * eps), axes, keepdims=True)
        error = mean_over_devices(error, cut.mesh_axes if cut.axis in axes else ())
        noise = jnp.sqrt(error) * max(rounding / eps, _THREE_PASSES)
        # The least `√v` that is usual beside this `m`. A refresh turns `m`, but only reorders `v`.
        usual = jnp.abs(m) * (correction / jnp.maximum(1, (1 - self.b1) / jnp.sqrt(1 - self.b2)))
        least = jnp.maximum(jnp.minimum(usual, noise), usual / _LARGEST_RATIO)
        return jnp.maximum(root(jnp.maximum(v, error)), least)

    def on_layer(self, t: jax.Array, rounding: float, layer: Arrays, cut: Cut = UNCUT) -> Arrays:
        """From `g`, `m`, `v` and the bases, to the direction, the next moments and `g`'s Gram matrices."""
        given, m, v = layer.like_leaf
        # A rotation can gather a whole layer into one element, which is then squared.
        g = capped(given, terms=_MOST_ELEMENTS if layer.beside else 1)
        bases = {
            int(a): rotations.to_work_with(cast(q, g.dtype), int(a), cut)
            for a, q in dict(layer.beside).items()
        }
        rule, t, x = in_precision_of(g, self), jnp.maximum(t, 1).astype(v.dtype), g
        for axis, q in bases.items():
            x = rotations.rotated(x, axis, q, cut)
        m, v = unless_infinite(average(rule.b1, m, x), given), average(rule.b2, v, abs_squared(x))
        correction = bias_correction(rule.b1, t) / jnp.sqrt(bias_correction(rule.b2, t))
        size = rule._denominator(m, v, correction, tuple(bases), rounding, cut) if bases else root(v)
        u = divide(m, size, rule.eps)
        for axis, q in bases.items():
            u = rotations.rotated_back(u, axis, q, cut)
        return Arrays((u * correction, m, v), {str(axis): rotations.gram(g, axis, cut) for axis in bases})

    def on_batch(self, t: jax.Array, stacks: list[Stack]) -> list[Arrays]:
        """The running Gram matrices stay where they lie, and the bases come back only from a refresh."""
        given = [stack.holding(stack.arrays.like_leaf, stack.arrays.beside[1]) for stack in stacks]
        stepped = spread(RotatedAdam.on_layer, (self, t), given, most_sliced=_MOST_SLICED)
        kept, blend = [], partial(average, like(self.b2, stepped[0].like_leaf[0]))
        for stack, ((_, m, v), terms) in zip(stacks, stepped, strict=True):
            grams, bases = jax.tree.map(partial(cast, dtype=m.dtype), stack.arrays.beside)
            kept.append(stack.holding((m, v), (jax.tree.map(blend, grams, terms), bases)))

        def moments_and_bases(leaves: Iterable[Arrays]) -> list[Any]:
            return [(*leaf.like_leaf, leaf.beside[1]) for leaf in leaves]

        # Unchecked, since a TPU's quickest `eigh` does not say which of its arrays differ between devices.
        refresh = partial(spread, _with_new_bases, (t,), kept, most_sliced=_MOST_SLICED, checked=False)
        news = same_unless(
            t % self.period == 0,
            lambda: moments_and_bases(refresh()),
            moments_and_bases(stack.arrays for stack in kept),
        )
        return [
            Arrays((result.like_leaf[0], m, v), (stack.arrays.beside[0], bases))
            for result, stack, (m, v, bases) in zip(stepped, kept, news, strict=True)
        ]

    def in_place(self, t: jax.Array, stack: Stack) -> Arrays:
        return _without_bases(self, t, stack.arrays)


@traced_once
def _without_bases(rule: RotatedAdam, t: jax.Array, arrays: Arrays) -> Arrays:
    with jax.numpy_dtype_promotion("standard"):
        return rule.on_layer(t, 0.0, arrays)


class Soap(Stage):
    rule: RotatedAdam
    max_dim: Any
    stacked: StackedOption
    shard_axes: Option[Any]

    def _plans(self, leaves: Leaves) -> list[LayerPlan]:
        def plan(index: int, stacked: Axes, shard_spec: Any) -> LayerPlan:
            shape = np.shape(leaves.entries[index].value)
            if len(shape) - len(stacked) < 2 or 0 in shape:
                return LayerPlan(stacked, WHOLE, batched=False, shapes={})
            shard = leaves.shard(index, shard_spec, "a matrix step")
            shape = shard.whole_shape(shape)
            sizes = enumerate(lengths(shape, other_axes(stacked, len(shape))))
            squares = {str(axis): (*lengths(shape, stacked), n, n) for axis, n in sizes if n <= self.max_dim}
            return LayerPlan(stacked, shard, batched=bool(squares), shapes=squares, shard_spec=shard_spec)

        return list(
            map(plan, range(len(leaves)), leaves.stacked_axes(self.stacked), leaves.option(self.shard_axes))
        )

    def first_state(self, leaves: Leaves) -> ScaleBySoapState:
        require_sure(leaves, self.stacked.source, "stack")
        grams: dict[str, ByAxis] = {}
        bases: dict[str, ByAxis] = {}
        for name, entry, plan in zip(leaves.names, leaves.entries, self._plans(leaves), strict=True):
            for axis in plan.shapes:
                squares = partial(layer_state.squares, entry, plan.shard, plan.stacked, int(axis))
                grams.setdefault(name, {})[axis] = squares(identity=False)
                # These serve a leaf whose first gradient is `None`, until they are refreshed.
                bases.setdefault(name, {})[axis] = squares(identity=True)
        grams, bases = layer_state.as_field(leaves, grams), layer_state.as_field(leaves, bases)
        return ScaleBySoapState(leaves.counter(), leaves.zeros(), leaves.zeros(real_dtype), grams, bases)

    def advance(self, step: Step, state: ScaleBySoapState) -> ScaleBySoapState:
        t, moments = jnp.asarray(state.count), [(getattr(state, name), m) for name, m in _MOMENTS.items()]
        started = t > 0  # The first call only finds the bases.
        tables = [state.grams, state.bases]
        pairs = zip(self._plans(step), step.take(state.rotated_mu), strict=True)
        plans = [plan._replace(option=slot_of(m).relative_error) for plan, m in pairs]
        trees, tables = step_layers(step, self.rule, plans, t, moments, tables, started)
        step.move_only_if(started)
        # A count that stopped would never reach a refresh again, so it repeats its last period.
        count = jnp.where(t < _LARGEST_COUNT, t, t - self.rule.period) + 1
        return ScaleBySoapState(step.commit(count, state.count), *trees, *tables)


@public
def scale_by_soap(
    b1: kinds.DecayRate = 0.95,
    b2: kinds.DecayRate = 0.95,
    eps: kinds.NonNegative = 1e-8,
    *,
    refresh_every: kinds.Count = np.int32(10),
    max_dim: kinds.Count = np.int32(10_000),
    stacked: kinds.Stacked = None,
    layout: kinds.AnyLayout = None,
    shard_axes: kinds.ShardAxes = None,
) -> Transformation:
    """Rescales updates to Adam's direction in rotated axes: `R⁻¹(Rm/(√v + eps))·√(1 - b2ᵗ)/(1 - b1ᵗ)`.

    `R` rotates each axis of a leaf into the eigenvectors of the gradient's running Gram matrix along
    it. `m` and `v` are the exponential moving averages of `g` and `(Rg)²`. The first call only finds `R`, and
    gives zeros. The arguments are those of `soap`.

    Examples:
        >>> tx = ox.scale_by_soap()
        >>> grads = jnp.diag(jnp.array([100.0, -1.0]))
        >>> _, state = tx.update(grads, tx.init(grads))
        >>> print(jnp.diag(tx.update(grads, state)[0]).round(3))
        [ 1. -1.]
    """
    return Soap(RotatedAdam(b1, b2, eps, refresh_every), max_dim, stacked, shard_axes).transformation()


@public
def soap(
    learning_rate: kinds.Rate,
    b1: kinds.DecayRate = 0.95,
    b2: kinds.DecayRate = 0.95,
    eps: kinds.NonNegative = 1e-8,
    *,
    refresh_every: kinds.Count = np.int32(10),
    max_dim: kinds.Count = np.int32(10_000),
    stacked: kinds.Stacked = None,
    weight_decay: kinds.Rate = 0.0,
    mask: kinds.Mask = None,
    max_grad_norm: kinds.OptionalLimit = None,
    layout: kinds.AnyLayout = None,
    shard_axes: kinds.ShardAxes = None,
) -> Transformation:
    """Adam in Shampoo's eigenbasis: `w ← (w - ηu)(1 - ηλ)`, with `u` from `scale_by_soap`.

    The first call only finds the bases, and moves nothing. Leaves of rank 0 or 1 are not rotated.
    See Vyas et al., [SOAP](https://github.com/nikhilvyas/SOAP).

    Args:
        learning_rate: The learning rate `η`: a number >= 0, a schedule, a `by_path` rule or a pytree.
        b1: Decay rate of the momentum `m`, the gradient's exponential moving average, in [0, 1).
        b2: Decay rate of the second moment `v` and of the Gram matrices, in [0, 1).
        eps: Added to the square root.
        refresh_every: The steps between two QR decompositions, which bring the bases up to date.
        max_dim: A longer axis is not rotated. An axis of length n keeps two n×n float32 matrices.
        stacked: The axes that index layers or experts, as a tuple or a number of leading axes. Each layer
            gets its own bases.
        weight_decay: The weight decay `λ`: a number >= 0, a schedule, a `by_path` rule or a pytree.
        mask: The leaves that get weight decay. By default, all do.
        max_grad_norm: Turns on gradient clipping, to this global norm.
        layout: What each leaf is: a `Layout` from `trace_layout`, optax's dimension numbers, or `"names"`.
        shard_axes: How the parameters are sharded, inside `shard_map` or on a mesh with Auto axes.

    Examples:
        >>> tx = ox.soap(0.1, weight_decay=1.0)
        >>> first, state = tx.update(1.0, tx.init(1.0), 1.0)
        >>> second, state = tx.update(1.0, state, 1.0)
        >>> float(first), round(1.0 + float(second), 5)
        (0.0, 0.81)
    """
    return pipeline(
        clipping(max_grad_norm, shard_axes),
        Soap(RotatedAdam(b1, b2, eps, refresh_every), max_dim, stacked, shard_axes),
        DecayAfterStep(learning_rate, Decay(weight_decay, mask, stacked)),
    )
