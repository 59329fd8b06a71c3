"""The stage that scales each layer's update by a formula of two norms."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from optax_extras._engine import Leaves, Stage, Step
from optax_extras._engine.elementwise import set_direction
from optax_extras._engine.norms import StackedLeaf
from optax_extras._engine.stage import Pipeline
from optax_extras._matrices.doubts import require_sure, require_weights
from optax_extras._numerics.dtypes import like
from optax_extras._sharding.boxes import boxed_by_layer
from optax_extras._state import Role, state_type, unboxed
from optax_extras._tree.options import Option, StackedOption
from optax_extras._tree.paths import Entry
from optax_extras._xla import fusion, reductions


def _report(state: Any, inside: Mapping[str, jax.Array]) -> dict[str, Any]:
    by_leaf = state.trust_ratios if isinstance(state.trust_ratios, dict) else {}
    return {"trust_ratio": {name: unboxed(ratio) for name, ratio in by_leaf.items()}}


@state_type(Role.RECORD, "trust ratio", by_leaf_name=("trust_ratios",), report=_report)
class TrustRatioState(NamedTuple):
    """The last trust ratio of each leaf by path: a scalar, or one for each stacked layer."""

    trust_ratios: Any


class TrustRatio(Stage):
    """`formula` gets the squared norms of a layer's weights and of its update, and then the `bounds`."""

    formula: Callable[..., jax.Array]
    bounds: Any
    mask: Option[bool]
    stacked: StackedOption
    shard_axes: Option[Any]

    def facts(self, leaves: Leaves) -> Iterator[tuple[str, Entry, Any]]:
        options = zip(leaves.entries, leaves.option(self.mask, self.stacked), strict=True)
        return (("trust_ratio", entry, True) for entry, trusted in options if trusted)

    def first_state(self, leaves: Leaves) -> TrustRatioState:
        if not leaves:
            # `optax.tree.map_params` calls `init` without leaves to learn the state's structure.
            # An array here tells it that the ratios are one field, and not like the parameters.
            return TrustRatioState(leaves.scalar(1))
        require_sure(leaves, self.stacked.source, "stack", leaves.option(self.mask, self.stacked))
        require_weights(leaves, self.mask)
        ratios = {}
        options = zip(
            leaves.names, leaves.stacked_axes(self.stacked), leaves.option(self.shard_axes), strict=True
        )
        for index, (name, axes, shard_spec) in enumerate(options):
            leaf = leaves.entries[index].value
            if axes:
                layers = StackedLeaf(index, name, axes, np.ndim(leaf), leaves.split(index, shard_spec))
                ratios[name] = boxed_by_layer(leaves.entries[index], axes, layers.ones(leaf))
            else:
                ratios[name] = leaves.scalar(1)
        return TrustRatioState(ratios)

    def advance(self, step: Step, state: TrustRatioState) -> TrustRatioState:
        return self.scale(step, state, lambda layers: layers.update_squares(step))

    def scale(
        self, step: Step, state: TrustRatioState, measure: Callable[[StackedLeaf], jax.Array]
    ) -> TrustRatioState:
        if not step:
            return state
        mask = step.option(self.mask, self.stacked)
        options = zip(mask, step.stacked_axes(self.stacked), step.splits(self.shard_axes), strict=True)
        selected = [
            StackedLeaf(index, step.names[index], axes, step.updates[index].ndim, split)
            for index, (trusted, axes, split) in enumerate(options)
            if trusted
        ]
        squares = [(layers.weight_squares(step), measure(layers)) for layers in selected]
        stored, factors = dict(state.trust_ratios), {}
        ratios = reductions.for_each_leaf(self.formula, squares, *self.bounds)
        for layers, ratio in zip(selected, ratios, strict=True):
            name = layers.name
            if name not in stored:
                raise ValueError(
                    f"the state has no trust ratio for '{name}': it was made for other parameters."
                )
            factors[layers.position] = layers.broadcast(ratio)
            recorded = ratio if ratio.shape == unboxed(stored[name]).shape else layers.gathered(ratio)
            stored[name] = step.commit_in_box(recorded, stored[name])
        step.map(lambda i, update: update * like(factors[i], update) if i in factors else update)
        return TrustRatioState(stored)


class Layerwise(Pipeline):
    """A clip, a direction, weight decay, a trust ratio and the learning rate.

    A layer without momentum gets no ratio, which would blow its weight decay up to a whole step.
    """

    stages: tuple[Any, ...]

    def advance(self, step: Step, state: Sequence[Any]) -> tuple[Any, ...]:
        clip, direction, decay, trust_ratio, descend = self.stages
        clipped = clip.advance(step, state[0])
        now, moments = direction.advance_moments(step, state[1])
        measured = copy.copy(step)
        set_direction(step, direction.rule, now)
        now = now._replace(slots=[list(map(fusion.read_anew, slots)) for slots in now.slots])
        set_direction(measured, direction.rule, now, for_a_norm=True)
        undecayed, _ = measured.updates, decay.advance(measured, state[2])

        def measure(layers: StackedLeaf) -> jax.Array:
            is_decayed = measured.updates[layers.position] is not undecayed[layers.position]
            return layers.update_squares(measured, now.slots[layers.position][0] if is_decayed else None)

        decayed = decay.advance(step, state[2])
        ratios = trust_ratio.scale(step, state[3], measure)
        return clipped, moments, decayed, ratios, descend.advance(step, state[4])
