"""Muon and NorMuon."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_extras._algorithms.adamw import Adam
from optax_extras._algorithms.clipping import clipping
from optax_extras._algorithms.descent import Decay, Descend
from optax_extras._algorithms.input_axes import InputAxes, input_axes_of
from optax_extras._algorithms.momentum import PlainMomentum
from optax_extras._engine import Leaves, Stage, Step, Transformation, kinds, layer_state, pipeline, public
from optax_extras._engine.batches import Arrays
from optax_extras._engine.elementwise import Elementwise
from optax_extras._engine.whole_layers import LayerPlan, LayerRule, step_layers
from optax_extras._numerics.averages import average, root, safe_sqrt
from optax_extras._numerics.dtypes import abs_squared, cast, dtype_of, real_dtype
from optax_extras._state import Role, state_type
from optax_extras._tree.options import Option
from optax_extras._tree.paths import Entry

# As a NumPy integer, which `optax.inject_hyperparams` leaves alone.
_FIVE = np.int32(5)


@state_type(Role.STATISTICS, "NorMuon", filed=("mean_squares",))
class NeuronState(NamedTuple):
    """NorMuon's running mean square of each output, by path. `None` for plain Muon."""

    mean_squares: Any


def _norm(x: jax.Array) -> jax.Array:
    return safe_sqrt(jnp.sum(abs_squared(x)))


def newton_schulz(x: jax.Array, steps: int, dtype: np.dtype | None) -> jax.Array:
    """Takes every singular value of a wide matrix to about 1."""
    wide, narrow = x.dtype, x.dtype if dtype is None or jnp.iscomplexobj(x) else dtype
    x = cast(x / (_norm(x) + 1e-7), narrow)
    for _ in range(steps):
        a = x @ x.conj().T
        # Summed in the wide dtype, since bfloat16 would round the coefficients.
        factor = 3.4445 * jnp.eye(len(a), dtype=wide) - 4.775 * cast(a, wide) + 2.0315 * cast(a @ a, wide)
        x = cast(factor, narrow) @ x
    return cast(x, wide)


class Orthogonalize(LayerRule):
    ns_steps: Any
    ns_dtype: Any
    scale: str
    neuron_b2: Any

    statistics = "averages"

    def on_matrix(self, x: jax.Array, s: Any = None) -> tuple[jax.Array, Any]:
        """`x` has a row for each output, and `s` is NorMuon's average for each."""
        outputs, inputs = x.shape
        if outputs > inputs:
            x = newton_schulz(x.T, self.ns_steps, self.ns_dtype).T
        else:
            x = newton_schulz(x, self.ns_steps, self.ns_dtype)
        if self.neuron_b2 is not None:
            s = average(self.neuron_b2, s, jnp.mean(abs_squared(x), 1))
            y = x / (root(s)[:, None] + 1e-10)
            x = cast(y * (_norm(x) / (_norm(y) + 1e-10)), x.dtype)
        if self.scale == "adamw":
            return 0.2 * math.sqrt(max(outputs, inputs)) * x, s
        return math.sqrt(max(1, outputs / inputs)) * x, s

    def on_layer(self, t: None, input_axes: tuple[int, ...], layer: Arrays) -> Arrays:
        last = tuple(range(-len(input_axes), 0))
        x = jnp.moveaxis(layer.like_leaf[0], input_axes, last)
        matrix, s = self.on_matrix(x.reshape(-1, math.prod(x.shape[last[0] :])), *layer.beside)
        return Arrays((jnp.moveaxis(matrix.reshape(x.shape), last, input_axes),), () if s is None else (s,))


class Muon(Stage):
    """Its state is the matrices' momentum, their neurons' averages, and Adam's for the other leaves."""

    momentum: Elementwise
    rule: Orthogonalize
    adam: Elementwise
    input_axes: Option[Any]
    stacked: Option[int]
    shard_axes: Option[Any]
    adams_name: str = "adamw"

    def matrices(self, leaves: Leaves) -> tuple[dict[int, LayerPlan], list[int]]:
        """The plans of the matrices by their place, and the places of the other leaves."""
        wanted_axes, plans = leaves.option(self.input_axes), {}
        options = wanted_axes, leaves.layer_axes(self.stacked), leaves.option(self.shard_axes)
        for index, (wanted, layer_axes, shard_spec) in enumerate(zip(*options, strict=True)):
            if axes := input_axes_of(leaves.entries[index], wanted, layer_axes):
                shard = leaves.shard(index, shard_spec, "a matrix step")
                shape = shard.whole_shape(np.shape(leaves.entries[index].value))
                outputs = math.prod(n for axis, n in enumerate(shape[layer_axes:]) if axis not in axes)
                neurons = None if self.rule.neuron_b2 is None else (*shape[:layer_axes], outputs)
                plans[index] = LayerPlan(layer_axes, shard, shapes=neurons, option=axes)
        return plans, [index for index in range(len(leaves)) if index not in plans]

    def facts(self, leaves: Leaves) -> Iterator[tuple[str, Entry, Any]]:
        return (("instead", leaves.entries[index], self.adams_name) for index in self.matrices(leaves)[1])

    def first_state(self, leaves: Leaves) -> tuple[Any, ...]:
        (matrices, others), neurons = self.matrices(leaves), {}
        for index, plan in matrices.items() if self.rule.neuron_b2 is not None else ():
            leaf = leaves.entries[index].value
            dtype = real_dtype(dtype_of(leaf))
            neurons[leaves.names[index]] = layer_state.whole_zeros(leaf, plan.shard, plan.shapes, dtype)
        return (
            self.momentum.first_state(leaves.part(list(matrices))),
            NeuronState(None if self.rule.neuron_b2 is None else layer_state.filed(leaves, neurons)),
            self.adam.first_state(leaves.part(others)),
        )

    def advance(self, step: Step, state: Sequence[Any]) -> tuple[Any, ...]:
        matrices, others = self.matrices(step)
        ours, adams = step.part(list(matrices)), step.part(others)
        momentum = self.momentum.advance(ours, state[0])
        _, (neurons,) = step_layers(ours, self.rule, list(matrices.values()), tables=[state[1].mean_squares])
        adam = self.adam.advance(adams, state[2])
        step.join(ours, adams)
        return momentum, NeuronState(neurons), adam


@public
def scale_by_muon(
    b1: kinds.DecayRate = 0.95,
    *,
    nesterov: kinds.Flag = True,
    ns_steps: kinds.Count = _FIVE,
    ns_dtype: kinds.ProductDtype = None,
    scale: kinds.Scale = "adamw",
    neuron_b2: kinds.OptionalDecayRate = None,
    input_axes: InputAxes = "flax",
    stacked: kinds.Stacked = None,
    adam_b1: kinds.DecayRate = 0.9,
    adam_b2: kinds.DecayRate = 0.95,
    adam_eps: kinds.NonNegative = 1e-8,
    shard_axes: kinds.ShardAxes = None,
) -> Transformation:
    """Rescales each matrix's update to `c·X`, and every other leaf's to Adam's direction.

    `X` starts as `b1·m + (1 - b1)·g` over its norm, with a row for each output. Then `ns_steps`
    times, on its wide side, `A = XXᵀ` and `X ← 3.4445X + (-4.775A + 2.0315A²)X`. That takes its
    singular values to about 1. The arguments are those of `muon`.

    Examples:
        >>> tx = ox.scale_by_muon(scale="spectral")
        >>> grads = jnp.diag(jnp.array([100.0, 1.0]))
        >>> print(jnp.diag(tx.update(grads, tx.init(grads))[0]).round(1))
        [0.7 0.7]
    """
    momentum, adam = PlainMomentum(b1, nesterov), Adam(adam_b1, adam_b2, adam_eps, 0.0, None)
    rule = Orthogonalize(ns_steps, ns_dtype, scale, neuron_b2)
    options = input_axes, stacked, shard_axes
    return Muon(Elementwise(momentum), rule, Elementwise(adam), *options, "scale_by_adam").transformation()


@public
def muon(
    learning_rate: kinds.Rate,
    b1: kinds.DecayRate = 0.95,
    *,
    nesterov: kinds.Flag = True,
    ns_steps: kinds.Count = _FIVE,
    ns_dtype: kinds.ProductDtype = None,
    scale: kinds.Scale = "adamw",
    neuron_b2: kinds.OptionalDecayRate = None,
    input_axes: InputAxes = "flax",
    stacked: kinds.Stacked = None,
    adam_b1: kinds.DecayRate = 0.9,
    adam_b2: kinds.DecayRate = 0.95,
    adam_eps: kinds.NonNegative = 1e-8,
    weight_decay: kinds.Rate = 0.0,
    mask: kinds.Mask = None,
    max_grad_norm: kinds.OptionalLimit = None,
    shard_axes: kinds.ShardAxes = None,
) -> Transformation:
    """Orthogonalised momentum for matrices, `w ← w - η(c·X + λw)`, and AdamW for the other leaves.

    `scale_by_muon` defines `X`. See Jordan et al., [Muon](https://github.com/KellerJordan/Muon),
    and Li et al., [NorMuon](https://github.com/zichongli5/NorMuon).

    Args:
        learning_rate: `η`: a number >= 0, a schedule, or a rule such as `by_path`.
        b1: Decay rate of a matrix's average gradient `m`, in [0, 1).
        nesterov: If false, `m` itself is orthogonalised.
        ns_steps: The number of Newton-Schulz iterations.
        ns_dtype: The dtype in which real matrices are iterated; by default at least float32.
            The originals use bfloat16.
        scale: `"adamw"` for `c = 0.2·√max(outputs, inputs)`, with which AdamW's rate and decay
            carry over, or `"spectral"` for the authors' `c = √max(1, outputs/inputs)`.
        neuron_b2: If given, NorMuon: each row of `X` is divided by the root of its running mean
            square, which decays at this rate, and `X` keeps its norm.
        input_axes: For each leaf, the tuple of its input axes after any stacked ones, `None` for
            AdamW, or the layout `"flax"` or `"torch"` (Equinox too). A layout gives embeddings,
            heads, biases and scales to AdamW. Ranks 0 and 1 always take AdamW.
        stacked: The number of leading axes that index layers. Each layer is a matrix of its own.
        adam_b1: AdamW's `b1`.
        adam_b2: AdamW's `b2`.
        adam_eps: AdamW's `eps`.
        weight_decay: `λ`: a number >= 0, a schedule, or a rule such as `by_path`.
        mask: The leaves that decay; by default all.
        max_grad_norm: Clip the gradient to this global norm first.
        shard_axes: How the parameters are split inside `shard_map`.

    Examples:
        >>> tx = ox.muon(0.1)
        >>> params = {"bias": jnp.ones(4), "kernel": jnp.ones((4, 4))}
        >>> updates, state = tx.update(params, tx.init(params), params)
        >>> round(float(updates["bias"][0]), 3), round(float(updates["kernel"][0, 0]), 3)
        (-0.1, -0.007)
    """
    momentum, adam = PlainMomentum(b1, nesterov), Adam(adam_b1, adam_b2, adam_eps, 0.0, None)
    rule = Orthogonalize(ns_steps, ns_dtype, scale, neuron_b2)
    return pipeline(
        clipping(max_grad_norm, shard_axes),
        Muon(Elementwise(momentum), rule, Elementwise(adam), input_axes, stacked, shard_axes),
        Decay(weight_decay, mask, stacked),
        Descend(learning_rate),
    )
