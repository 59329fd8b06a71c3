"""A transformation as an immutable object, which wrappers and configs can read."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, TypeAlias

import jax
import optax

from optax_extras._base.types import Frozen, PyTree
from optax_extras._engine.context import HELD, Context
from optax_extras._engine.estimates import with_estimate
from optax_extras._engine.flush import holds_weights
from optax_extras._engine.half_weights import rounded
from optax_extras._engine.leaves import Leaves
from optax_extras._sharding.placement import readable, with_scalars_beside
from optax_extras._tree import holes
from optax_extras._tree.paths import Entry, is_box

Transformation: TypeAlias = optax.GradientTransformationExtraArgs
# Takes a node, the parameters that it sees, and the nodes around it from the outside in.
Look: TypeAlias = Callable[["Node", PyTree, tuple["Node", ...]], None]


class Node(Frozen):
    """`start` and `run` are `init` and `update` with a context. Nodes call those; users call these."""

    is_opaque: ClassVar[bool] = False

    def start(self, params: PyTree, context: Context) -> PyTree:
        raise NotImplementedError

    def run(self, updates: PyTree, state: PyTree, params: PyTree, context: Context) -> tuple[PyTree, PyTree]:
        raise NotImplementedError

    def children(self, params: PyTree, context: Context) -> list[tuple["Node", PyTree]]:
        """The nodes directly inside this one, each with the parameters that it sees."""
        return []

    def states_inside(self, state: PyTree) -> list[tuple[str, "Node", PyTree]]:
        """The same nodes, each with a label and its part of `state`."""
        return []

    def facts(self, leaves: Leaves) -> Iterator[tuple[str, Entry, Any]]:
        """What `describe` shows of this node: a column, a leaf, and a value for that."""
        return iter(())

    def knowing(self, arguments: dict[str, Any]) -> "Node":
        """This node has one step's values of the schedules in `arguments`. Some need their past too."""
        return self

    def descendants(self, params: PyTree, context: Context) -> Iterator[tuple["Node", PyTree]]:
        yield self, params
        for child, seen in self.children(params, context):
            yield from child.descendants(seen, context)

    def visit(self, look: Look, params: PyTree, context: Context, around: tuple["Node", ...] = ()) -> None:
        """Calls `look` for its descendants, and for those behind opaque stages, which costs a trace."""
        look(self, params, around)
        for child, seen in self.children(params, context):
            child.visit(look, seen, context, (*around, self))

    def init(self, params: PyTree) -> PyTree:
        params, context = jax.tree.map(readable, params), Context({}, HELD.value)
        if (report := context.held.report) is not None:
            with HELD(context.held._replace(report=None)):
                report(self, params)
                return self.init(params)
        state = self.start(params, context._replace(whole=params))
        has_boxes = any(map(is_box, jax.tree.leaves(params, is_box)))
        return with_scalars_beside(params, holes.bare(state) if has_boxes else state)

    def update(
        self, /, updates: PyTree, state: PyTree, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, PyTree]:
        params = jax.tree.map(readable, params)
        context = Context(
            with_estimate(extra, updates, state, params) if "value_fn" in extra else extra, HELD.value
        )
        if "weight" in extra and holds_weights(state):
            context = context._replace(held=context.held._replace(weight_is_used=True))
        nodes = functools.partial(self.descendants, updates if params is None else params, context)
        context = context._replace(nodes=nodes, unrounded=None if params is None else {})
        updates, state = self.run(updates, state, params, context)
        if context.unrounded:
            updates = rounded(updates, params, context, is_last=not context.held.rounded_later)
        return updates, state

    def transformation(self) -> Transformation:
        return Transformation(self.method("init"), self.method("update"))

    def method(self, name: str) -> Any:
        """Users' pickles call this by its name."""
        return functools.update_wrapper(_Method(getattr(self, name)), getattr(self, name))


class _Method(functools.partial[Any]):
    """A node's `init` or `update`. cloudpickle would save a bound method under its private class's name."""

    @property
    def __self__(self) -> Any:
        return getattr(self.func, "__self__", None)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.methodcaller("method", self.func.__name__), (self.__self__,)


def seen_node(tx: Any) -> Node | None:
    """The node whose methods `tx` holds, if it holds both."""
    methods = (getattr(tx, name, None) for name in ("init", "update"))
    init, update = (method.func if isinstance(method, _Method) else method for method in methods)
    node = getattr(update, "__self__", None)
    return node if isinstance(node, Node) and (init, update) == (node.init, node.update) else None


def by_position(nodes: Sequence[Node], state: Sequence[PyTree]) -> list[tuple[str, Node, PyTree]]:
    return [(str(place), *pair) for place, pair in enumerate(zip(nodes, state, strict=True))]
