"""Muon and NorMuon."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from optax_extras._algorithms import newton_schulz
from optax_extras._algorithms.adamw import Adam
from optax_extras._algorithms.clipping import clipping
from optax_extras._algorithms.descent import Decay, Descend
from optax_extras._algorithms.input_axes import InputAxes, input_axes_of
from optax_extras._algorithms.momentum import PlainMomentum
from optax_extras._algorithms.orthogonalize import Orthogonalize
from optax_extras._engine import Leaves, Stage, Step, Transformation, kinds, layer_state, pipeline, public
from optax_extras._engine.elementwise import Elementwise
from optax_extras._engine.whole_layers import LayerPlan, step_layers
from optax_extras._numerics.dtypes import dtype_of, real_dtype
from optax_extras._state import Role, state_type
from optax_extras._tree.options import Option
from optax_extras._tree.paths import Entry
from optax_extras._xla.fusion import written_out

# As NumPy scalars, which `optax.inject_hyperparams` leaves alone.
_FIVE, _EPS = np.int32(5), np.float32(1e-7)


@state_type(Role.STATISTICS, "NorMuon", filed=("mean_squares",))
class NeuronState(NamedTuple):
    """NorMuon's running mean square of each output, by path. `None` for plain Muon."""

    mean_squares: Any


class Matrix(NamedTuple):
    """How a leaf is read, and the factor `c` of its step."""

    plan: LayerPlan
    factor: float


class Muon(Stage):
    """Its state is the matrices' momentum, their neurons' averages, and Adam's for the other leaves."""

    momentum: Elementwise
    rule: Orthogonalize
    adam: Elementwise
    scale: str
    input_axes: Option[Any]
    stacked: Option[int]
    shard_axes: Option[Any]
    adams_name: str = "adamw"

    def _matrix(self, leaf: Any, input_axes: tuple[int, ...], plan: LayerPlan) -> Matrix:
        shape, layers = plan.shard.whole_shape(np.shape(leaf)), range(plan.layer_axes)
        ins = [plan.layer_axes + axis for axis in input_axes]
        outs = [axis for axis in range(plan.layer_axes, len(shape)) if axis not in ins]
        inputs, outputs = (math.prod(shape[axis] for axis in axes) for axes in (ins, outs))
        # A matrix and its transpose then share a batch. A square one keeps its order, which costs no copy.
        inputs_first = (inputs, ins) < (outputs, outs)
        plan = plan._replace(
            order=(*layers, *ins, *outs) if inputs_first else (*layers, *outs, *ins),
            option=(min(inputs, outputs), None if self.rule.neuron_b2 is None else int(not inputs_first)),
            shapes=None if self.rule.neuron_b2 is None else (*shape[: plan.layer_axes], outputs),
        )
        if self.scale == "adamw":
            return Matrix(plan, 0.2 * math.sqrt(max(outputs, inputs)))
        return Matrix(plan, math.sqrt(max(1, outputs / inputs)))

    def matrices(self, leaves: Leaves) -> tuple[dict[int, Matrix], list[int]]:
        """The matrices by their place, and the places of the other leaves."""
        wanted_axes, found = leaves.option(self.input_axes), {}
        options = wanted_axes, leaves.layer_axes(self.stacked), leaves.option(self.shard_axes)
        for index, (wanted, layer_axes, spec) in enumerate(zip(*options, strict=True)):
            if axes := input_axes_of(leaves.entries[index], wanted, layer_axes):
                plan = LayerPlan(layer_axes, leaves.shard(index, spec, "a matrix step"), shard_spec=spec)
                found[index] = self._matrix(leaves.entries[index].value, axes, plan)
        return found, [index for index in range(len(leaves)) if index not in found]

    def facts(self, leaves: Leaves) -> Iterator[tuple[str, Entry, Any]]:
        return (("instead", leaves.entries[index], self.adams_name) for index in self.matrices(leaves)[1])

    def first_state(self, leaves: Leaves) -> tuple[Any, ...]:
        (matrices, others), neurons = self.matrices(leaves), {}
        for index, (plan, _) in matrices.items() if self.rule.neuron_b2 is not None else ():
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
        ours.map(lambda _, x: written_out(x))
        plans, factors = [m.plan for m in matrices.values()], [m.factor for m in matrices.values()]
        _, (neurons,) = step_layers(ours, self.rule, plans, tables=[state[1].mean_squares])
        ours.map(lambda index, x: factors[index] * x)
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
    options = scale, input_axes, stacked, shard_axes
    return Muon(Elementwise(momentum), rule, Elementwise(adam), *options, "scale_by_adam").transformation()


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
        ns_dtype: The dtype in which real matrices are iterated. By default that is float16 on a
            GPU, bfloat16 on a TPU and float32 on a CPU, while float64 leaves keep their precision.
        coefficients: `"jordan"` for the authors' `(3.4445, -4.775, 2.0315)` in every iteration,
            `"polar_express"` for the five rows of Amsel et al., or a triple for each iteration.
        eps: Added to a matrix's norm. With 0, the step does not depend on the gradient's scale.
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
    return pipeline(
        clipping(max_grad_norm, shard_axes),
        Muon(Elementwise(momentum), rule, Elementwise(adam), scale, input_axes, stacked, shard_axes),
        Decay(weight_decay, mask, stacked),
        Descend(learning_rate),
    )
