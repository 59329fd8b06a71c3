"""SOAP."""

from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_extras._algorithms.clipping import clipping
from optax_extras._algorithms.descent import Decay, DecayAfterStep
from optax_extras._base.types import PyTree, Scalar
from optax_extras._engine import Leaves, Stage, Step, Transformation, kinds, layer_state, pipeline, public
from optax_extras._engine.batches import Arrays
from optax_extras._engine.elementwise import in_precision_of
from optax_extras._engine.whole_layers import LayerPlan, LayerRule, step_layers
from optax_extras._numerics.averages import average, bias_correction, divide, root
from optax_extras._numerics.bases import eigenvectors, near_one, orthonormalized, rayleigh_quotients
from optax_extras._numerics.dtypes import abs_squared, at_least_float32, dtype_of, real_dtype
from optax_extras._sharding.splits import WHOLE
from optax_extras._state import Moment, Role, state_type
from optax_extras._tree.options import Option
from optax_extras._xla.tracing import kernel

# A square matrix for each axis that has one. The keys are text, as a checkpoint would make them.
ByAxis: TypeAlias = dict[str, jax.Array]
# As NumPy integers, which `optax.inject_hyperparams` leaves alone.
_TEN, _TEN_THOUSAND = np.int32(10), np.int32(10_000)


# `m` is kept rotated too. Unrotated, a small format's error would reach directions whose `v` is almost 0.
_MOMENTS = {"rotated_mu": Moment(), "rotated_nu": Moment(squares=True)}


@state_type(Role.MOMENTS, "SOAP", moments=_MOMENTS, filed=("grams", "bases"))
class ScaleBySoapState(NamedTuple):
    """Calls so far, the averages `Rm` and `v`, and by path and axis the Gram matrices and their bases."""

    count: jax.Array  # type: ignore[assignment]
    rotated_mu: PyTree
    rotated_nu: PyTree
    grams: Any
    bases: Any


def _rotated(x: jax.Array, bases: ByAxis, *, back: bool = False) -> jax.Array:
    for axis, q in bases.items():
        x = jnp.moveaxis(jnp.tensordot(x, q.T if back else q.conj(), (int(axis), 0)), -1, int(axis))
    return x


def _rounding_error(x: jax.Array, bases: ByAxis) -> jax.Array:
    """The square of a rotation's error. Where a singular gradient leaves `v` at 0, `Rm` is still as large."""
    errors = lax.stop_gradient(x) * float(jnp.finfo(x.dtype).eps)
    return jnp.mean(abs_squared(errors), tuple(map(int, bases)), keepdims=True)


def _gram(g: jax.Array, axis: int) -> jax.Array:
    others = [other for other in range(g.ndim) if other != axis]
    return jnp.tensordot(g, g.conj(), (others, others))


def _first_bases(grams: ByAxis, _: ByAxis, m: jax.Array, v: jax.Array) -> tuple[ByAxis, jax.Array, jax.Array]:
    return {axis: eigenvectors(near_one(gram)) for axis, gram in grams.items()}, m, v


def _refreshed(
    grams: ByAxis, bases: ByAxis, m: jax.Array, v: jax.Array
) -> tuple[ByAxis, jax.Array, jax.Array]:
    new = {}
    for axis, q in bases.items():
        gram = near_one(grams[axis])
        order = jnp.argsort(-rayleigh_quotients(gram, q))
        new[axis], v = orthonormalized(gram @ q[:, order]), jnp.take(v, order, int(axis), mode="clip")
    return new, _rotated(_rotated(m, bases, back=True), new), v


class RotatedAdam(LayerRule):
    b1: Scalar
    b2: Scalar
    eps: Scalar
    refresh_every: Any

    statistics = "bases"

    def step(self, t: jax.Array, g: jax.Array, m: jax.Array, v: jax.Array, bases: ByAxis) -> Any:
        """The direction, and the next `m` and `v`. Both are in the rotated axes."""
        g, t = _rotated(g, bases), jnp.maximum(t, 1).astype(v.dtype)
        m, v = average(self.b1, m, g), average(self.b2, v, abs_squared(g))
        size = root(jnp.maximum(v, _rounding_error(m, bases)) if bases else v)
        u = _rotated(divide(m, size, self.eps), bases, back=True)
        return u * (bias_correction(self.b1, t) / jnp.sqrt(bias_correction(self.b2, t))), m, v

    def learn(self, t: jax.Array, g: jax.Array, grams: ByAxis, *rotated: Any) -> Any:
        """The next Gram matrices. Then the bases, `m` and `v`, which change only when that is due."""
        grams = {axis: average(self.b2, gram, _gram(g, int(axis))) for axis, gram in grams.items()}
        due = jnp.where(t == 0, 2, t % min(self.refresh_every, 2**31 - 1) == 0)
        return grams, *lax.switch(due, [lambda _, *same: same, _refreshed, _first_bases], grams, *rotated)

    def on_layer(self, t: jax.Array, option: None, layer: Arrays) -> Arrays:
        g, m, v = layer.like_leaf
        rule, (grams, bases) = in_precision_of(g, self), layer_state.matching(layer.beside, g, m, v, t, self)
        u, m, v = rule.step(t, g, m, v, bases)
        grams, bases, m, v = rule.learn(t, g, grams, bases, m, v)
        return Arrays((u, m, v), (grams, bases))

    def in_place(self, t: jax.Array, plan: LayerPlan, leaf: Arrays) -> Arrays:
        return _without_bases(self, t, leaf)


@kernel
def _without_bases(rule: RotatedAdam, t: jax.Array, arrays: Arrays) -> Arrays:
    with jax.numpy_dtype_promotion("standard"):
        g, m, v = arrays.like_leaf
        return Arrays(in_precision_of(g, rule).step(t, g, m, v, {}))


class Soap(Stage):
    rule: RotatedAdam
    max_dim: Any
    stacked: Option[int]
    shard_axes: Option[Any]

    def _plans(self, leaves: Leaves) -> list[LayerPlan]:
        def plan(index: int, layer_axes: int, shard_spec: Any) -> LayerPlan:
            shape = np.shape(leaves.entries[index].value)
            if len(shape) - layer_axes < 2 or 0 in shape:
                return LayerPlan(layer_axes, WHOLE, batched=False, shapes={})
            shard = leaves.shard(index, shard_spec, "a matrix step")
            shape = shard.whole_shape(shape)
            sizes = {str(axis): n for axis, n in enumerate(shape[layer_axes:]) if n <= self.max_dim}
            squares = {axis: (*shape[:layer_axes], n, n) for axis, n in sizes.items()}
            return LayerPlan(layer_axes, shard, batched=bool(squares), shapes=squares)

        return list(
            map(plan, range(len(leaves)), leaves.layer_axes(self.stacked), leaves.option(self.shard_axes))
        )

    def first_state(self, leaves: Leaves) -> ScaleBySoapState:
        grams: dict[str, ByAxis] = {}
        bases: dict[str, ByAxis] = {}
        for name, entry, plan in zip(leaves.names, leaves.entries, self._plans(leaves), strict=True):
            dtype = at_least_float32(dtype_of(entry.value))
            for axis, shape in plan.shapes.items():
                zeros = layer_state.square_zeros(entry.value, plan.shard, plan.layer_axes, int(axis), dtype)
                grams.setdefault(name, {})[axis] = zeros
                # These serve a leaf whose first gradient is `None`, until they are refreshed.
                bases.setdefault(name, {})[axis] = zeros + jnp.broadcast_to(
                    jnp.eye(shape[-1], dtype=dtype), shape
                )
        grams, bases = layer_state.filed(leaves, grams), layer_state.filed(leaves, bases)
        return ScaleBySoapState(leaves.counter(), leaves.zeros(), leaves.zeros(real_dtype), grams, bases)

    def advance(self, step: Step, state: ScaleBySoapState) -> ScaleBySoapState:
        t, moments = jnp.asarray(state.count), [(getattr(state, name), m) for name, m in _MOMENTS.items()]
        started = t > 0  # The first call only finds the bases.
        tables = [state.grams, state.bases]
        trees, tables = step_layers(step, self.rule, self._plans(step), t, moments, tables, started)
        step.move_only_if(started)
        return ScaleBySoapState(step.counted(state.count), *trees, *tables)


@public
def scale_by_soap(
    b1: kinds.DecayRate = 0.95,
    b2: kinds.DecayRate = 0.95,
    eps: kinds.NonNegative = 1e-8,
    *,
    refresh_every: kinds.Count = _TEN,
    max_dim: kinds.Count = _TEN_THOUSAND,
    stacked: kinds.Stacked = None,
    shard_axes: kinds.ShardAxes = None,
) -> Transformation:
    """Rescales updates to Adam's direction in rotated axes: `R⁻¹(Rm/(√v + eps))·√(1 - b2ᵗ)/(1 - b1ᵗ)`.

    `R` rotates each axis of a leaf into the eigenvectors of the gradient's running Gram matrix along
    it. `m` and `v` are the running averages of `g` and `(Rg)²`. The first call only finds `R`, and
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
    refresh_every: kinds.Count = _TEN,
    max_dim: kinds.Count = _TEN_THOUSAND,
    stacked: kinds.Stacked = None,
    weight_decay: kinds.Rate = 0.0,
    mask: kinds.Mask = None,
    max_grad_norm: kinds.OptionalLimit = None,
    shard_axes: kinds.ShardAxes = None,
) -> Transformation:
    """Adam in the axes that Shampoo finds: `w ← (w - ηu)(1 - ηλ)`, with `u` from `scale_by_soap`.

    The first call only finds the bases, and moves nothing. Leaves of rank 0 or 1 are not rotated.
    See Vyas et al., [SOAP](https://github.com/nikhilvyas/SOAP).

    Args:
        learning_rate: `η`: a number >= 0, a schedule, or a rule such as `by_path`.
        b1: Decay rate of the gradient's average `m`, in [0, 1).
        b2: Decay rate of the second moment `v` and of the Gram matrices, in [0, 1).
        eps: Added to the square root.
        refresh_every: The steps between two QR decompositions, which bring the bases up to date.
        max_dim: A longer axis is not rotated. An axis of length n keeps two n×n float32 matrices.
        stacked: The number of leading axes that index layers. Each layer gets its own bases.
        weight_decay: `λ`: a number >= 0, a schedule, or a rule such as `by_path`.
        mask: The leaves that decay; by default all.
        max_grad_norm: Clip the gradient to this global norm first.
        shard_axes: How the parameters are split inside `shard_map`.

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
