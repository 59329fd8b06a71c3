"""Muon and NorMuon."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from optax_extras._algorithms import newton_schulz
from optax_extras._algorithms.adamw import Adam
from optax_extras._algorithms.clipping import clipping
from optax_extras._algorithms.descent import Decay, Descend
from optax_extras._algorithms.momentum import PlainMomentum
from optax_extras._algorithms.orthogonalize import Form, Orthogonalize
from optax_extras._base.notices import notice
from optax_extras._engine import Leaves, Stage, Step, Transformation, kinds, layer_state, pipeline, public
from optax_extras._engine.elementwise import Elementwise
from optax_extras._engine.rates import Instead
from optax_extras._engine.whole_layers import LayerPlan, step_layers
from optax_extras._matrices.doubts import doubts
from optax_extras._matrices.reading import InputAxes, Matrices, Reading, Run, Splits
from optax_extras._numerics.dtypes import dtype_of, real_dtype
from optax_extras._sharding.splits import Shard, ShardSpec
from optax_extras._state import Role, state_type
from optax_extras._tree.paths import Entry
from optax_extras._tree.stacks import lengths
from optax_extras._xla.fusion import written_out

# As NumPy scalars, which `optax.inject_hyperparams` leaves alone.
_FIVE, _EPS = np.int32(5), np.float32(1e-7)


@state_type(Role.STATISTICS, "NorMuon", filed=("mean_squares",))
class NeuronState(NamedTuple):
    """NorMuon's running mean square of each output, by path. `None` for plain Muon."""

    mean_squares: Any


class Muon(Stage):
    """Its state is the matrices' momentum, their neurons' averages, and Adam's for the other leaves."""

    momentum: Elementwise
    rule: Orthogonalize
    adam: Elementwise
    scale: str
    reading: Reading
    adams_name: str = "adamw"

    def _plan(self, matrices: Matrices, shard: Shard, shard_spec: ShardSpec) -> LayerPlan:
        ins, outs, runs = matrices.input_axes, matrices.output_axes, matrices.runs
        inputs, outputs, by_neuron = matrices.size(ins), matrices.size(outs), self.rule.neuron_b2 is not None
        if runs != (Run(1, outputs),):
            within, form = (*outs, *ins), Form(outputs, True, runs)
        # A matrix and its transpose then share a batch. A square one keeps its order, which costs no copy.
        elif (inputs, ins) < (outputs, outs):
            within, form = (*ins, *outs), Form(inputs, not by_neuron)
        else:
            within, form = (*outs, *ins), Form(outputs, True)
        shapes = (*lengths(matrices.shape, matrices.stacked), outputs) if by_neuron else None
        return LayerPlan(matrices.stacked, shard, True, shapes, form, shard_spec, within)

    def _plans(self, leaves: Leaves, found: dict[int, tuple[Matrices, Shard]]) -> list[LayerPlan]:
        shard_specs = leaves.option(self.reading.shard_axes)
        return [self._plan(*pair, shard_specs[index]) for index, pair in found.items()]

    def _scaled(self, x: jax.Array, matrices: Matrices, shard: Shard) -> jax.Array:
        """`c·X`, where each part of a leaf has its own `c`."""
        inputs, (parts, outputs) = matrices.size(matrices.input_axes), np.transpose(matrices.runs)
        if self.scale == "adamw":
            factors = 0.2 * np.sqrt(np.maximum(outputs, inputs))
        else:
            factors = np.sqrt(np.maximum(1, outputs / inputs))
        if len(set(factors)) == 1:
            return float(factors[0]) * x
        shape = [size if axis in matrices.output_axes else 1 for axis, size in enumerate(matrices.shape)]
        return shard.part_of(np.repeat(factors, parts * outputs).reshape(shape).astype(x.dtype)) * x

    def facts(self, leaves: Leaves) -> Iterator[tuple[str, Entry, Any]]:
        found = self.reading.matrices(leaves)
        for index, entry in enumerate(leaves.entries):
            yield (
                ("matrices", entry, found[index][0])
                if index in found
                else ("instead", entry, self.adams_name)
            )

    def first_state(self, leaves: Leaves) -> tuple[Any, ...]:
        found, neurons = self.reading.matrices(leaves), {}
        if text := doubts(self.reading, leaves):
            notice(text)
        for index, plan in zip(found, self._plans(leaves, found), strict=True):
            if plan.shapes:
                leaf = leaves.entries[index].value
                dtype = real_dtype(dtype_of(leaf))
                neurons[leaves.names[index]] = layer_state.whole_zeros(leaf, plan.shard, plan.shapes, dtype)
        return (
            self.momentum.first_state(leaves.part(list(found))),
            NeuronState(None if self.rule.neuron_b2 is None else layer_state.filed(leaves, neurons)),
            self.adam.first_state(leaves.part([i for i in range(len(leaves)) if i not in found])),
        )

    def advance(self, step: Step, state: Sequence[Any]) -> tuple[Any, ...]:
        found = self.reading.matrices(step)
        ours, adams = step.part(list(found)), step.part([i for i in range(len(step)) if i not in found])
        momentum = self.momentum.advance(ours, state[0])
        ours.map(lambda _, x: written_out(x))
        plans, matrices = self._plans(step, found), list(found.values())
        _, (neurons,) = step_layers(ours, self.rule, plans, tables=[state[1].mean_squares])
        ours.map(lambda index, x: self._scaled(x, *matrices[index]))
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
    coefficients: kinds.Coefficients = "jordan",
    eps: kinds.NonNegative = _EPS,
    scale: kinds.Scale = "adamw",
    neuron_b2: kinds.OptionalDecayRate = None,
    input_axes: InputAxes = "flax",
    stacked: kinds.Stacked = None,
    splits: Splits = None,
    adam_b1: kinds.DecayRate = 0.9,
    adam_b2: kinds.DecayRate = 0.95,
    adam_eps: kinds.NonNegative = 1e-8,
    shard_axes: kinds.ShardAxes = None,
) -> Transformation:
    """Rescales each matrix's update to `c·X`, and every other leaf's to Adam's direction.

    `X` starts as `b1·m + (1 - b1)·g`, divided by its norm plus `eps`. Then for each row `(a, b, c)`
    of the coefficients, `R = XXᵀ` and `X ← (aI + bR + cR²)X`. That takes its singular values to
    about 1. The arguments are those of `muon`.

    Examples:
        >>> tx = ox.scale_by_muon(scale="spectral")
        >>> grads = jnp.diag(jnp.array([100.0, 1.0]))
        >>> print(jnp.diag(tx.update(grads, tx.init(grads))[0]).round(1))
        [0.7 0.7]
    """
    momentum, adam = PlainMomentum(b1, nesterov), Adam(adam_b1, adam_b2, adam_eps, 0.0, None)
    rule = Orthogonalize(newton_schulz.table_of(coefficients, ns_steps), eps, ns_dtype, neuron_b2)
    reading = Reading(input_axes, stacked, splits, shard_axes)
    return Muon(
        Elementwise(momentum), rule, Elementwise(adam), scale, reading, "scale_by_adam"
    ).transformation()


@public
def muon(
    learning_rate: kinds.Rate,
    b1: kinds.DecayRate = 0.95,
    *,
    nesterov: kinds.Flag = True,
    ns_steps: kinds.Count = _FIVE,
    ns_dtype: kinds.ProductDtype = None,
    coefficients: kinds.Coefficients = "jordan",
    eps: kinds.NonNegative = _EPS,
    scale: kinds.Scale = "adamw",
    neuron_b2: kinds.OptionalDecayRate = None,
    input_axes: InputAxes = "flax",
    stacked: kinds.Stacked = None,
    splits: Splits = None,
    adam_b1: kinds.DecayRate = 0.9,
    adam_b2: kinds.DecayRate = 0.95,
    adam_eps: kinds.NonNegative = 1e-8,
    adam_learning_rate: kinds.OptionalRate = None,
    adam_weight_decay: kinds.OptionalRate = None,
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
        ns_dtype: The dtype in which real matrices are iterated. By default that is float16 on a
            GPU, bfloat16 on a TPU and float32 on a CPU, while float64 leaves keep their precision.
        coefficients: `"jordan"` for the authors' `(3.4445, -4.775, 2.0315)` in every iteration,
            `"polar_express"` for the five rows of Amsel et al., or a triple for each iteration.
        eps: Added to a matrix's norm. With 0, the step does not depend on the gradient's scale.
        scale: `"adamw"` for `c = 0.2·√max(outputs, inputs)`, with which AdamW's rate and decay
            carry over, or `"spectral"` for the authors' `c = √max(1, outputs/inputs)`.
        neuron_b2: If given, NorMuon: each row of `X` is divided by the root of its running mean
            square, which decays at this rate, and `X` keeps its norm.
        input_axes: For each leaf, the tuple of its input axes, counted without the stacked ones, `None` for
            AdamW, or the layout `"flax"` or `"torch"` (Equinox too). A layout gives embeddings,
            heads, biases and scales to AdamW. Ranks 0 and 1 always take AdamW.
        stacked: The axes that index layers: a tuple, or how many lead. Each layer is a matrix of its own.
        splits: For each leaf, a number of equal parts or a tuple of proportions, such as `(4, 1, 1)`.
            The flattened outputs are cut into these parts, and each is a matrix with its own `c`.
        adam_b1: AdamW's `b1`.
        adam_b2: AdamW's `b2`.
        adam_eps: AdamW's `eps`.
        adam_learning_rate: `η` for the leaves that take AdamW, if it is not `learning_rate`.
        adam_weight_decay: `λ` for those of them that `mask` selects, if it is not `weight_decay`.
        weight_decay: `λ`: a number >= 0, a schedule, or a rule such as `by_path`.
        mask: The leaves that decay; by default all.
        max_grad_norm: Clip the gradient to this global norm first.
        shard_axes: How the parameters are split, inside `shard_map` or on a mesh with Auto axes.

    Examples:
        >>> tx = ox.muon(0.1)
        >>> params = {"bias": jnp.ones(4), "kernel": jnp.ones((4, 4))}
        >>> updates, state = tx.update(params, tx.init(params), params)
        >>> round(float(updates["bias"][0]), 3), round(float(updates["kernel"][0, 0]), 3)
        (-0.1, -0.007)
    """
    momentum, adam = PlainMomentum(b1, nesterov), Adam(adam_b1, adam_b2, adam_eps, 0.0, None)
    rule = Orthogonalize(newton_schulz.table_of(coefficients, ns_steps), eps, ns_dtype, neuron_b2)
    reading = Reading(input_axes, stacked, splits, shard_axes)

    def for_adam(name: str, rate: Any) -> Instead | None:
        return None if rate is None else Instead(name, rate, reading.others, (input_axes, stacked))

    return pipeline(
        clipping(max_grad_norm, shard_axes),
        Muon(Elementwise(momentum), rule, Elementwise(adam), scale, reading),
        Decay(weight_decay, mask, stacked, for_adam("adam_weight_decay", adam_weight_decay)),
        Descend(learning_rate, instead=for_adam("adam_learning_rate", adam_learning_rate)),
    )
