"""Muon and NorMuon."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from optax_extras._algorithms.adamw import Adam, NesterovAdam
from optax_extras._algorithms.muon import newton_schulz
from optax_extras._algorithms.muon.orthogonalize import Orthogonalize
from optax_extras._algorithms.muon.scale import MuonWidths, by_output, scales
from optax_extras._engine import Leaves, Step, Transformation, kinds, layer_state, pipeline, public
from optax_extras._engine.elementwise import Elementwise
from optax_extras._engine.whole_layers import step_layers
from optax_extras._matrices.reading import Found, InputAxes, Reading, Splits
from optax_extras._matrices.stage import MatricesOrAdam, States
from optax_extras._numerics.dtypes import dtype_of, real_dtype
from optax_extras._sharding.splits import Shard
from optax_extras._stages.clipping import clipping
from optax_extras._stages.descent import Decay, Descend
from optax_extras._stages.momentum import PlainMomentum
from optax_extras._state import Role, state_type
from optax_extras._tree.matrices import Matrices
from optax_extras._xla.fusion import written_out


@state_type(Role.STATISTICS, "NorMuon", by_leaf_name=("mean_squares",))
class NeuronState(NamedTuple):
    """NorMuon's running mean square of each output, by path. `None` for plain Muon."""

    mean_squares: Any


class Muon(MatricesOrAdam):
    """The state of its matrices is their momentum and their neurons' averages."""

    momentum: Elementwise
    rule: Orthogonalize
    scale: str

    def _scaled(self, x: jax.Array, matrices: Matrices, shard: Shard) -> jax.Array:
        """`s·X`, where each part of a leaf has its own `s`."""
        s = by_output(scales(matrices, self.scale), matrices)
        return (s if isinstance(s, float) else shard.part_of(s.astype(x.dtype))) * x

    def first_for_matrices(self, leaves: Leaves, found: Sequence[Found]) -> States:
        neurons = {}
        for name, entry, each in zip(leaves.names, leaves.entries, found, strict=True):
            if shape := self.rule.plan(*each).shapes:
                dtype = real_dtype(dtype_of(entry.value))
                neurons[name] = layer_state.whole_zeros(entry.value, each.shard, shape, dtype)
        table = None if self.rule.neuron_b2 is None else layer_state.as_field(leaves, neurons)
        return self.momentum.first_state(leaves), NeuronState(table)

    def advance_matrices(self, step: Step, found: Sequence[Found], state: Sequence[Any]) -> States:
        momentum = self.momentum.advance(step, state[0])
        step.map(lambda _, x: written_out(x))
        plans = [self.rule.plan(*each) for each in found]
        _, (neurons,) = step_layers(step, self.rule, plans, tables=[state[1].mean_squares])
        step.map(lambda index, x: self._scaled(x, found[index].matrices, found[index].shard))
        return momentum, NeuronState(neurons)


@public
def scale_by_muon(
    b1: kinds.DecayRate = 0.95,
    *,
    nesterov: kinds.Flag = True,
    ns_steps: kinds.Count = np.int32(5),
    ns_dtype: kinds.ProductDtype = None,
    coefficients: kinds.Coefficients = "jordan",
    eps: kinds.NonNegative = np.float32(1e-7),
    scale: kinds.Scale = "adamw",
    neuron_b2: kinds.OptionalDecayRate = None,
    input_axes: InputAxes = "flax",
    stacked: kinds.Stacked = None,
    splits: Splits = None,
    adam_b1: kinds.DecayRate = 0.9,
    adam_b2: kinds.DecayRate = 0.95,
    adam_eps: kinds.NonNegative = 1e-8,
    adam_nesterov: kinds.Flag = False,
    layout: kinds.AnyLayout = None,
    shard_axes: kinds.ShardAxes = None,
) -> Transformation:
    """Rescales each matrix's update to `s·X`, and every other leaf's to Adam's direction.

    `X` starts as `b1·m + (1 - b1)·g`, divided by its norm plus `eps`. Then for each row `(a, b, c)`
    of the coefficients, `R = XXᵀ` and `X ← (aI + bR + cR²)X`. That takes its singular values to
    about 1. The arguments are those of `muon`.

    Examples:
        >>> tx = ox.scale_by_muon(scale="spectral")
        >>> grads = jnp.diag(jnp.array([100.0, 1.0]))
        >>> print(jnp.diag(tx.update(grads, tx.init(grads))[0]).round(1))
        [0.7 0.7]
    """
    momentum = PlainMomentum(b1, nesterov)
    adam = (NesterovAdam if adam_nesterov else Adam)(adam_b1, adam_b2, adam_eps, 0.0, None)
    rule = Orthogonalize(newton_schulz.table_of(coefficients, ns_steps), eps, ns_dtype, neuron_b2)
    reading = Reading(input_axes, stacked, splits, shard_axes)
    return Muon(
        reading, Elementwise(adam), "scale_by_adam", Elementwise(momentum), rule, scale
    ).transformation()


@public
def muon(
    learning_rate: kinds.Rate,
    b1: kinds.DecayRate = 0.95,
    *,
    nesterov: kinds.Flag = True,
    ns_steps: kinds.Count = np.int32(5),
    ns_dtype: kinds.ProductDtype = None,
    coefficients: kinds.Coefficients = "jordan",
    eps: kinds.NonNegative = np.float32(1e-7),
    scale: kinds.Scale = "adamw",
    neuron_b2: kinds.OptionalDecayRate = None,
    input_axes: InputAxes = "flax",
    stacked: kinds.Stacked = None,
    splits: Splits = None,
    adam_b1: kinds.DecayRate = 0.9,
    adam_b2: kinds.DecayRate = 0.95,
    adam_eps: kinds.NonNegative = 1e-8,
    adam_nesterov: kinds.Flag = False,
    adam_learning_rate: kinds.OptionalRate = None,
    adam_weight_decay: kinds.OptionalRate = None,
    weight_decay: kinds.Rate = 0.0,
    mask: kinds.Mask = None,
    cautious_decay: kinds.Flag = False,
    max_grad_norm: kinds.OptionalLimit = None,
    layout: kinds.AnyLayout = None,
    shard_axes: kinds.ShardAxes = None,
) -> Transformation:
    """Orthogonalised momentum for matrices, `w ← w - η(s·X + λw)`, and AdamW for the other leaves.

    `scale_by_muon` defines `X`. See Jordan et al., [Muon](https://github.com/KellerJordan/Muon),
    and Li et al., [NorMuon](https://github.com/zichongli5/NorMuon).

    Args:
        learning_rate: The learning rate `η`: a number >= 0, a schedule, a `by_path` rule or a pytree.
        b1: Decay rate of a matrix's momentum `m`, in [0, 1).
        nesterov: If false, `m` itself is orthogonalised.
        ns_steps: The number of Newton-Schulz iterations, unless `coefficients` lists several rows.
        ns_dtype: The dtype in which real matrices are iterated. By default that is float16 on a
            GPU, bfloat16 on a TPU and float32 on a CPU, by the platform that the step is compiled for.
            float64 leaves keep their precision, unless you give a dtype.
        coefficients: `"jordan"` for the authors' `(3.4445, -4.775, 2.0315)` in every iteration,
            `"polar_express"` for the first `ns_steps` of the five rows of Amsel et al., or a triple for each
            iteration. A single triple in a list is repeated `ns_steps` times.
        eps: Added to a matrix's norm. With 0, the step does not depend on the gradient's scale.
        scale: `"adamw"` for `s = 0.2·√max(outputs, inputs)`, with which AdamW's learning rate and weight
            decay carry over, or `"spectral"` for the authors' `s = √max(1, outputs/inputs)`.
        neuron_b2: If given, NorMuon: each row of `X` is divided by the root of its running mean
            square, which decays at this rate, and `X` keeps its norm.
        input_axes: For each leaf, the tuple of its input axes, counted without the stacked ones, `None` for
            AdamW, or `"flax"` or `"torch"` to go by names. The default yields to `layout`. Embeddings,
            heads, biases and scales take AdamW, as ranks 0 and 1 always do.
        stacked: The axes that index layers or experts, as a tuple or a number of leading axes. Each layer
            is a matrix of its own.
        splits: For each leaf, a number of equal parts or a tuple of proportions, such as `(4, 1, 1)`.
            The flattened outputs are cut into these parts, and each is a matrix with its own `s`.
        adam_b1: AdamW's `b1`.
        adam_b2: AdamW's `b2`.
        adam_eps: AdamW's `eps`.
        adam_nesterov: Use Nesterov momentum in AdamW too, as `optax.contrib.muon` does.
        adam_learning_rate: `η` for the leaves that take AdamW, if it is not `learning_rate`.
        adam_weight_decay: `λ` for those of them that `mask` selects, if it is not `weight_decay`.
        weight_decay: The weight decay `λ`: a number >= 0, a schedule, a `by_path` rule or a pytree.
        mask: The leaves that get weight decay. By default, all do.
        cautious_decay: Apply weight decay to an element only where its direction `u` has `u·w ≥ 0`, and so
            shrinks it too.
        max_grad_norm: Turns on gradient clipping, to this global norm.
        layout: What each leaf is: a `Layout` from `trace_layout`, optax's dimension numbers, or `"names"`.
        shard_axes: How the parameters are sharded, inside `shard_map` or on a mesh with Auto axes.

    Examples:
        >>> tx = ox.muon(0.1)
        >>> params = {"bias": jnp.ones(4), "kernel": jnp.ones((4, 4))}
        >>> updates, state = tx.update(params, tx.init(params), params)
        >>> round(float(updates["bias"][0]), 3), round(float(updates["kernel"][0, 0]), 3)
        (-0.1, -0.007)
    """
    momentum = PlainMomentum(b1, nesterov)
    adam = (NesterovAdam if adam_nesterov else Adam)(adam_b1, adam_b2, adam_eps, 0.0, None)
    rule = Orthogonalize(newton_schulz.table_of(coefficients, ns_steps), eps, ns_dtype, neuron_b2)
    reading = Reading(input_axes, stacked, splits, shard_axes)
    widths = MuonWidths(reading.stacked.source, reading, scale)
    return pipeline(
        clipping(max_grad_norm, shard_axes),
        Muon(reading, Elementwise(adam), "adamw", Elementwise(momentum), rule, scale),
        Decay(
            weight_decay,
            mask,
            stacked,
            reading.for_adam("adam_weight_decay", adam_weight_decay),
            cautious_decay,
            widths,
        ),
        Descend(learning_rate, reading.for_adam("adam_learning_rate", adam_learning_rate), widths),
    )
