"""A transformation as an immutable object, which wrappers and configs can read."""

import contextlib
import functools
import inspect
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, TypeAlias

import jax
import optax

from optax_extras._base.checks import errors_from
from optax_extras._base.types import Frozen, PyTree
from optax_extras._engine.context import HELD, Context
from optax_extras._engine.estimates import with_estimate
from optax_extras._engine.flush import holds_weights
from optax_extras._engine.half_weights import rounded
from optax_extras._engine.kinds import AnyLayout
from optax_extras._engine.leaves import Leaves
from optax_extras._sharding.placement import readable, with_scalars_beside
from optax_extras._tree import holes
from optax_extras._tree.paths import Entry

Transformation: TypeAlias = optax.GradientTransformationExtraArgs
# Takes a node, the parameters that it sees, and the nodes around it from the outside in.
Look: TypeAlias = Callable[["Node", PyTree, tuple["Node", ...]], None]
# Everything that a config can name, and those of the names that users have registered.
FACTORIES: dict[str, Callable[..., Transformation]] = {}
REGISTERED: set[str] = set()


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
        return with_scalars_beside(params, holes.bare(state))

    def update(
        self, /, updates: PyTree, state: PyTree, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, PyTree]:
        params = jax.tree.map(readable, params)
        context = Context(with_estimate(extra, updates, state, params), HELD.value)
        if "weight" in extra and holds_weights(state):
            context = context._replace(held=context.held._replace(weight_is_used=True))
        nodes = functools.partial(self.descendants, updates if params is None else params, context)
        context = context._replace(nodes=nodes, unrounded=None if params is None else {})
        updates, state = self.run(updates, state, params, context)
        return rounded(updates, params, context, is_last=not context.held.rounded_later), state

    def transformation(self) -> Transformation:
        return Transformation(self.init, self.update)


def seen_node(tx: Any) -> Node | None:
    """The node whose methods `tx` holds, if it holds both."""
    node = getattr(getattr(tx, "update", None), "__self__", None)
    return node if isinstance(node, Node) and (tx.init, tx.update) == (node.init, node.update) else None


def by_position(nodes: Sequence[Node], state: Sequence[PyTree]) -> list[tuple[str, Node, PyTree]]:
    return [(str(place), *pair) for place, pair in enumerate(zip(nodes, state, strict=True))]


def takes_layout(factory: Callable[..., Any]) -> bool:
    """A user's rule may have a hyperparameter of that name."""
    parameter = inspect.signature(factory).parameters.get("layout")
    return parameter is not None and parameter.annotation == AnyLayout


def _types_in(state: PyTree) -> str:
    return f"({', '.join(map(_types_in, state))})" if type(state) in (tuple, list) else type(state).__name__


class Described(Node):
    """A node, and the call of a public factory that made it. Its errors carry that name."""

    name: str
    arguments: tuple[tuple[str, Any], ...]
    node: Node

    def __repr__(self) -> str:
        return f"<optax_extras.{self.name}>"

    def __setstate__(self, fields: dict[str, Any]) -> None:
        """Makes the call again, since a pickle's nodes may be those of an older release."""
        is_older = "layout" not in dict(fields["arguments"])
        if is_older and fields["name"] in FACTORIES and takes_layout(FACTORIES[fields["name"]]):
            fields["arguments"] = (*fields["arguments"], ("layout", "names"))
        if fields["name"] in FACTORIES.keys() - REGISTERED:
            factory = FACTORIES[fields["name"]]
            call = inspect.BoundArguments(inspect.signature(factory), OrderedDict(fields["arguments"]))
            with warnings.catch_warnings(action="ignore"):  # The first call gave them.
                fields = vars(seen_node(factory(*call.args, **call.kwargs)))
        vars(self).update(fields)

    def children(self, params: PyTree, context: Context) -> list[tuple[Node, PyTree]]:
        return [(self.node, params)]

    def states_inside(self, state: PyTree) -> list[tuple[str, Node, PyTree]]:
        return [(self.name, self.node, state)]

    def start(self, params: PyTree, context: Context) -> PyTree:
        with errors_from(self.name):
            return self.node.start(params, context)

    def run(self, updates: PyTree, state: PyTree, params: PyTree, context: Context) -> tuple[PyTree, PyTree]:
        context = context._replace(shard_axes=dict(self.arguments).get("shard_axes"))
        with errors_from(self.name):
            try:
                return self.node.run(updates, state, params, context)
            except (AttributeError, LookupError, TypeError, ValueError) as error:
                given = expected = _types_in(state)
                # If `init` refuses the tree too, the first error stands.
                with contextlib.suppress(Exception):
                    start = functools.partial(self.node.start, context=context)
                    expected = _types_in(jax.eval_shape(start, updates if params is None else params))
                if given == expected:
                    raise
                raise ValueError(
                    f"`state` must be {expected}, as this optimizer's `init` gives, got {given}."
                    " Was it made with other options or wrappers? Then convert it with `migrate`."
                ) from error
