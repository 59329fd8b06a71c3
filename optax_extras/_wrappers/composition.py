"""`chain` and `partition`: optax's, in a form that wrappers and configs see through."""

import functools
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import optax

from optax_extras._base.types import PerLeaf, PyTree
from optax_extras._engine import Context, Node, Transformation, flush, public
from optax_extras._engine.node import by_position
from optax_extras._interop.opaque import node_of
from optax_extras._tree import paths
from optax_extras._tree.labels import Labels
from optax_extras._wrappers.chain_order import (
    Call,
    require_final_updates,
    require_no_clip,
    require_unscaling_first,
)


class Chain(Node):
    links: tuple[Node, ...]

    def children(self, params: PyTree, context: Context) -> list[tuple[Node, PyTree]]:
        return [(link, params) for link in self.links]

    def states_inside(self, state: PyTree) -> list[tuple[str, Node, PyTree]]:
        return by_position(self.links, state)

    def start(self, params: PyTree, context: Context) -> PyTree:
        states = tuple(link.start(params, context) for link in self.links)
        require_unscaling_first(self.links, states, params)
        return states

    def run(self, updates: PyTree, state: PyTree, params: PyTree, context: Context) -> tuple[PyTree, PyTree]:
        earlier: list[Call] = []
        for place, (link, old) in enumerate(zip(self.links, state, strict=True), 1):
            own = context
            if (void := flush.void_in(context)) is not None and not flush.cycles_in(state[:place]):
                own = own.rejecting(void)
            diag = context.extra.get("hessian_diag")
            call = Call(link, updates, old, *link.run(updates, old, params, own))
            require_final_updates(earlier, call, params, context)
            if diag is not None and diag is context.extra["hessian_diag"]:
                require_no_clip(call, state[place:], place - 1, params, context)
            earlier.append(call)
            updates, context = call.returned, context._replace(bounded=False)
        return updates, tuple(call.new_state for call in earlier)


def _shown_to(group: Hashable, labels: PyTree, tree: PyTree) -> PyTree:
    def shown(label: Any, part: PyTree) -> PyTree:
        return part if label is None or label.value == group else optax.MaskedNode()

    return None if tree is None else jax.tree.map(shown, labels, tree, is_leaf=lambda label: label is None)


def _taken_from(group: Hashable, label: Any, changed: PyTree, unchanged: PyTree) -> PyTree:
    return changed if label is not None and label.value == group else unchanged


class Partition(Node):
    parts: tuple[tuple[Hashable, Node], ...]
    labels: Labels

    def children(self, params: PyTree, context: Context) -> list[tuple[Node, PyTree]]:
        labels = self.labels.for_tree(params, context.held.narrowed(params))
        return [(part, _shown_to(group, labels, params)) for group, part in self.parts]

    def states_inside(self, state: PyTree) -> list[tuple[str, Node, PyTree]]:
        return [(str(group), part, state.inner_states[group].inner_state) for group, part in self.parts]

    def start(self, params: PyTree, context: Context) -> PyTree:
        states = [
            optax.MaskedState(part.start(seen, context)) for part, seen in self.children(params, context)
        ]
        return optax.PartitionState(dict(zip(dict(self.parts), states, strict=True)))

    def run(self, updates: PyTree, state: PyTree, params: PyTree, context: Context) -> tuple[PyTree, PyTree]:
        held = context.held.narrowed(updates if params is None else params)
        labels, states = self.labels.for_tree(updates, held), {}
        for group, part in self.parts:
            gradients, weights = (_shown_to(group, labels, tree) for tree in (updates, params))
            old = state.inner_states[group].inner_state
            if (void := flush.void_in(context)) is None or flush.cycles_in(old):
                changes, new = part.run(gradients, old, weights, context)
            else:
                changes, new = part.run(gradients, old, weights, context.rejecting(void))
                changes = flush.zeros_where(void, changes)
            take = functools.partial(_taken_from, group)
            updates = jax.tree.map(take, labels, changes, updates, is_leaf=paths.is_absent)
            states[group] = optax.MaskedState(new)
        return updates, optax.PartitionState(states)


@public
def chain(*transformations: optax.GradientTransformation) -> Transformation:
    """Applies transformations one after another, with the steps and the state of `optax.chain`.

    Unlike `optax.chain`, it can be stored in a config, and our wrappers can skip a step or quantize the
    state inside it without making a copy. It also lets our clip scale `hessian_diag` for the later links,
    puts off our rounding of half-precision weights to the end, and refuses an order that would be wrong.

    Args:
        *transformations: Ours, optax's or your own.

    Examples:
        >>> tx = ox.chain(ox.clip_by_global_norm(5.0), optax.sgd(1.0))
        >>> grads = jnp.array([30.0, 40.0])
        >>> tx.update(grads, tx.init(grads))[0].tolist()
        [-3.0, -4.0]
    """
    links = (node_of(tx, f"`transformations[{index}]`") for index, tx in enumerate(transformations))
    return Chain(tuple(links)).transformation()


@public
def partition(transforms: Mapping[Any, optax.GradientTransformation], labels: PerLeaf) -> Transformation:
    """Gives each leaf to the transformation of its label, with the state of `optax.partition`.

    Unlike `optax.partition`, it can be stored in a config, and `describe` can see inside it.

    Args:
        transforms: A transformation for each label: ours, optax's or your own.
        labels: One label, a tree or a prefix of one, a `by_path` rule, or a function. That gets the
            parameters in the dtypes that you hold them in, whatever wraps the partition.

    Examples:
        >>> labels = ox.by_path({"*bias": "still"}, default="train")
        >>> tx = ox.partition({"train": optax.sgd(1.0), "still": optax.set_to_zero()}, labels)
        >>> params = {"bias": 1.0, "kernel": 1.0}
        >>> jax.tree.map(float, tx.update(params, tx.init(params), params)[0])
        {'bias': 0.0, 'kernel': -1.0}
    """
    if not isinstance(transforms, Mapping) or not transforms:
        raise TypeError(f"`transforms` must map each label to a transformation, got {transforms!r}.")
    parts = tuple((label, node_of(tx, f"`transforms[{label!r}]`")) for label, tx in transforms.items())
    return Partition(parts, Labels(labels, tuple(transforms))).transformation()
