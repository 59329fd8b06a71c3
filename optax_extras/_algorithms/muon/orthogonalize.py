"""Muon's rule for one matrix, and the dtype in which matrices travel and are iterated."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_extras._algorithms.muon import newton_schulz
from optax_extras._base import checks
from optax_extras._base.checks import errors_from
from optax_extras._base.types import Scalar
from optax_extras._engine import kinds
from optax_extras._engine.batches import LayerRule
from optax_extras._engine.spreading import Arrays, Stack, spread
from optax_extras._engine.whole_layers import LayerPlan, results_of
from optax_extras._numerics.averages import average, root, safe_sqrt
from optax_extras._numerics.dtypes import abs_squared, at_least_float32, cast, is_inexact
from optax_extras._sharding.scattering import cutting_axes
from optax_extras._sharding.slices import UNCUT, Cut
from optax_extras._sharding.splits import WHOLE, Shard, ShardSpec
from optax_extras._tree.matrices import EqualParts, Matrices
from optax_extras._tree.stacks import lengths
from optax_extras._xla.tracing import self_contained, with_derivative_of

# What float32 matrices are iterated in. A GPU takes float16, in which the cheaper Gram form is stable.
_DTYPES = {"cpu": np.float32, "tpu": jnp.bfloat16, "default": np.float16}


def _norm(x: jax.Array) -> jax.Array:
    return safe_sqrt(jnp.sum(abs_squared(x)))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Form:
    """How a layer arrives: with its shorter side first, or its outputs first if it is cut into `groups`."""

    height: int
    # Only NorMuon can tell the difference, so plain Muon says so of every layer.
    rows_are_outputs: bool
    groups: tuple[EqualParts, ...] = ()


class Orthogonalize(LayerRule):
    table: newton_schulz.Polynomials
    eps: Scalar
    ns_dtype: Any
    neuron_b2: Any

    statistics = "averages"

    def plan(self, matrices: Matrices, shard: Shard, shard_spec: ShardSpec) -> LayerPlan:
        ins, outs, groups = matrices.input_axes, matrices.output_axes, matrices.groups
        inputs, outputs, by_neuron = matrices.size(ins), matrices.size(outs), self.neuron_b2 is not None
        if groups != (EqualParts(1, outputs),):
            within, form = (*outs, *ins), Form(outputs, True, groups)
        # A matrix and its transpose then share a batch. A square one keeps its order, which costs no copy.
        elif (inputs, ins) < (outputs, outs):
            within, form = (*ins, *outs), Form(inputs, not by_neuron)
        else:
            within, form = (*outs, *ins), Form(outputs, True)
        shapes = (*lengths(matrices.shape, matrices.stacked), outputs) if by_neuron else None
        return LayerPlan(matrices.stacked, shard, True, shapes, form, shard_spec, within)

    def _narrowed(self, dtype: np.dtype, stack: Stack) -> Stack:
        (x,), layer = stack.arrays.like_leaf, stack.shard.after(stack.layer_axes)
        x = newton_schulz.normalized(x, self.eps, tuple(range(stack.layer_axes, x.ndim)), cutting_axes(layer))
        return stack.holding([cast(x, dtype)], stack.arrays.beside)

    def _batch_in(self, stacks: list[Stack], dtype: Any) -> list[Arrays]:
        first, (leaf,) = stacks[0], stacks[0].arrays.like_leaf
        maths = partial(Orthogonalize.on_layer, narrow_to=dtype)
        # Layers that are narrowed where they lie take less to send or copy, but cost kernels for each leaf.
        # The parts of a layer are narrowed later, each by its own norm, so that a small one keeps its digits.
        is_uncut = not first.option.groups
        if dtype != leaf.dtype and is_uncut and (first.devices > 1 or len(stacks) == 1):
            maths, stacks = partial(maths, narrow_to=None), [self._narrowed(dtype, stack) for stack in stacks]
        # Every device repeats the work on the Gram matrices of sliced layers, which pays for two at most.
        can_slice = leaf.ndim - first.layer_axes == 2 and self.neuron_b2 is None and is_uncut
        results = spread(maths, (self, None), stacks, most_sliced=2 if can_slice else 0)
        return [Arrays((cast(x, leaf.dtype) / newton_schulz.UNIT,), beside) for (x,), beside in results]

    def on_batch(self, t: None, stacks: list[Stack]) -> list[Arrays]:
        wide = stacks[0].arrays.like_leaf[0].dtype

        def in_dtype(dtype: Any) -> list[Arrays]:
            batch = partial(Orthogonalize._batch_in, dtype=np.dtype(dtype))
            if dtype == wide:
                return batch(self, stacks)
            # A derivative can have any size, and would not fit the range of float16.
            return with_derivative_of(partial(batch, dtype=wide), batch, self, stacks)

        if self.ns_dtype is None and wide == np.float32:
            ways = {name: self_contained(partial(in_dtype, dtype)) for name, dtype in _DTYPES.items()}
            return lax.platform_dependent(**ways)
        return in_dtype(wide if self.ns_dtype is None or wide.kind == "c" else self.ns_dtype)

    def _on_matrix(
        self, x: jax.Array, s: jax.Array | None, inputs_axis: int, cut: Cut, narrow_to: Any
    ) -> tuple[jax.Array, jax.Array | None]:
        """For a wide `x`, and NorMuon's mean squares `s` of its outputs."""
        if narrow_to is not None:
            x = cast(newton_schulz.normalized(x, self.eps, (0, 1), cut.mesh_axes), narrow_to)
        x = newton_schulz.orthogonalized(x, self.table, cut.mesh_axes)
        if s is None:
            return x, None
        x = cast(x, at_least_float32(x.dtype)) / newton_schulz.UNIT
        s = average(self.neuron_b2, s, jnp.mean(abs_squared(x), inputs_axis))
        y = x / (jnp.expand_dims(root(s), inputs_axis) + 1e-10)
        return y * (newton_schulz.UNIT * _norm(x) / (_norm(y) + 1e-10)), s

    def _on_parts(
        self, x: jax.Array, s: jax.Array | None, groups: tuple[EqualParts, ...], narrow_to: Any
    ) -> tuple[jax.Array, jax.Array | None]:
        results, start = [], 0
        for parts, outputs in groups:
            rows, is_tall = slice(start, start := start + parts * outputs), outputs > x.shape[1]
            xs, ss = x[rows].reshape(parts, outputs, -1), None if s is None else s[rows].reshape(parts, -1)
            each = partial(self._on_matrix, inputs_axis=int(not is_tall), cut=UNCUT, narrow_to=narrow_to)
            xs, ss = jax.vmap(each)(xs.mT if is_tall else xs, ss)
            results.append(
                jax.tree.map(lambda array: lax.collapse(array, 0, 2), (xs.mT if is_tall else xs, ss))
            )
        return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *results)

    def on_layer(self, t: None, form: Form, layer: Arrays, cut: Cut = UNCUT, narrow_to: Any = None) -> Arrays:
        (g,), s = layer.like_leaf, layer.beside[0] if layer.beside else None
        x = g.reshape(form.height, -1)
        if form.groups:
            x, s = self._on_parts(x, s, form.groups, narrow_to)
        else:
            x, s = self._on_matrix(x, s, int(form.rows_are_outputs), cut, narrow_to)
        return (
            Arrays((x.reshape(g.shape),)) if s is None else Arrays((cast(x, g.dtype).reshape(g.shape),), (s,))
        )


@errors_from("orthogonalize")
def orthogonalize(
    x: jax.typing.ArrayLike,
    *,
    coefficients: Any = "jordan",
    steps: int = 5,
    dtype: Any = None,
    eps: Scalar = 1e-7,
) -> jax.Array:
    """Muon's iteration, which takes a matrix's singular values to about 1 and keeps its singular vectors.

    `X` starts as `x / (‖x‖ + eps)`. For each row `(a, b, c)` of the coefficients, `R = XXᵀ` and
    `X ← (aI + bR + cR²)X`. The result has the shape and the dtype of `x`, and no further scale factor.

    Args:
        x: A matrix, or a batch of them on the last two axes.
        coefficients: `"jordan"`, `"polar_express"` or a triple for each iteration, as for `muon`.
        steps: The number of iterations, unless `coefficients` lists several rows.
        dtype: The dtype to iterate in, as `muon`'s `ns_dtype`.
        eps: Added to each matrix's norm.

    Examples:
        >>> print(jnp.diag(ox.orthogonalize(jnp.diag(jnp.array([100.0, 1.0])))).round(1))
        [0.7 0.7]
    """
    rows, count = kinds.coefficients("coefficients", coefficients), checks.positive_integer("steps", steps)
    table = newton_schulz.table_of(rows, count, "steps")
    rule = Orthogonalize(table, checks.NON_NEGATIVE("eps", eps), kinds.product_dtype("dtype", dtype), None)
    if (x := jnp.asarray(x)).ndim < 2:
        raise ValueError(f"`x` must be a matrix or a batch of them, got shape {x.shape}.")
    wide = cast(x, at_least_float32(x.dtype))
    if x.size:
        plan = rule.plan(Matrices(x.shape, tuple(range(x.ndim - 2)), (x.ndim - 1,)), WHOLE, None)
        (wide,) = results_of(rule, None, [plan], [Arrays((wide,))])[0].like_leaf
    return cast(wide, x.dtype) if is_inexact(x) else wide
