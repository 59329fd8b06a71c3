"""`public`, which makes a factory part of the library, and the node that records each call of one."""

import contextlib
import dataclasses
import functools
import inspect
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec

import jax
import jax.numpy as jnp
import numpy as np

from optax_extras._base.checks import OrSchedule, errors_from
from optax_extras._base.pickling import PublicName
from optax_extras._base.types import PyTree
from optax_extras._engine.context import Context
from optax_extras._engine.kinds import AnyLayout
from optax_extras._engine.node import Node, Transformation, seen_node
from optax_extras._state import Role, traits_of, unboxed
from optax_extras._tree.layout import is_relative
from optax_extras._tree.options import Option, Source

P = ParamSpec("P")

# Everything that a config can name, and those of the names that users have registered.
FACTORIES: dict[str, Callable[..., Transformation]] = {}
REGISTERED: set[str] = set()
# `freeze` checks that an optimizer inside has one too. Any other would leave out the factors without a word.
_TAKE_RELATIVE_LAYOUTS = ("adamw", "adan", "sparse_adan", "muon", "freeze")


def _types_in(state: PyTree) -> str:
    return f"({', '.join(map(_types_in, state))})" if type(state) in (tuple, list) else type(state).__name__


class PublicCall(Node):
    """A node, and the call of a public factory that made it. Its errors carry that name."""

    name: str
    arguments: tuple[tuple[str, Any], ...]
    # The user's rule that the factory was registered with, if any.
    rule: type | None
    node: Node

    def __repr__(self) -> str:
        return f"<optax_extras.{self.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        if self.rule is None:
            return PublicName(f"{self.name}.unpickle"), (dict(self.arguments),)
        return PublicName("register.unpickle"), (self.name, self.rule, dict(self.arguments))

    def children(self, params: PyTree, context: Context) -> list[tuple[Node, PyTree]]:
        return [(self.node, params)]

    def states_inside(self, state: PyTree) -> list[tuple[str, Node, PyTree]]:
        return [(self.name, self.node, state)]

    def node_for(self, state: PyTree) -> Node:
        return self.node

    @property
    def has_relative_layout(self) -> bool:
        return is_relative(dict(self.arguments).get("layout"))

    def _require_plain_layout(self) -> None:
        if self.has_relative_layout and self.name not in _TAKE_RELATIVE_LAYOUTS:
            raise ValueError(
                "`layout` comes from `relative_to`, but only `adamw`, `adan`, `sparse_adan` and `muon` can"
                " carry a learning rate over to another width. Pass the plain layout, and tune at this width."
            )

    def start(self, params: PyTree, context: Context) -> PyTree:
        with errors_from(self.name):
            self._require_plain_layout()
            return self.node_for(()).start(params, context)

    def run(self, updates: PyTree, state: PyTree, params: PyTree, context: Context) -> tuple[PyTree, PyTree]:
        context = context._replace(shard_axes=dict(self.arguments).get("shard_axes"))
        with errors_from(self.name):
            self._require_plain_layout()
            node = self.node_for(state)
            try:
                return node.run(updates, state, params, context)
            except (AttributeError, LookupError, TypeError, ValueError) as error:
                given = expected = _types_in(state)
                # If `init` refuses the tree too, the first error stands.
                with contextlib.suppress(Exception):
                    start = functools.partial(node.start, context=context)
                    expected = _types_in(jax.eval_shape(start, updates if params is None else params))
                if given == expected:
                    raise
                raise ValueError(
                    f"`state` must be {expected}, as this optimizer's `init` gives, got {given}."
                    " Was it made with other options or wrappers? Then convert it with `migrate`."
                ) from error


def _stage_states(state: PyTree) -> Iterator[Any]:
    if type(state) in (tuple, list):
        yield from (inner for part in state for inner in _stage_states(part))
    elif "count" in getattr(state, "_fields", ()):
        yield state


def steps_taken(state: PyTree) -> jax.Array:
    """The count that the learning rate follows, or else that of the moments; one of estimates comes last."""
    found = sorted(
        _stage_states(state),
        key=lambda s: (traits_of(s).role is not Role.SCHEDULE, bool(traits_of(s).curvature)),
    )
    return jnp.asarray(unboxed(found[0].count) if found else np.int32(0))


class ScheduledCall(PublicCall):
    """Calls its factory again for each step, with that step's values, as `optax.inject_hyperparams` does.

    Its own `node` has stand-ins for those values, and serves only to show the structure.
    """

    # It has the other arguments already.
    factory: Callable[..., Node]
    schedules: dict[str, tuple[Callable[[Any], Any], OrSchedule]]

    def values(self, count: jax.Array) -> dict[str, Any]:
        return {name: kind.read(name, schedule(count)) for name, (schedule, kind) in self.schedules.items()}

    def node_for(self, state: PyTree) -> Node:
        return self.factory(**self.values(steps_taken(state))).knowing(dict(self.arguments))


def takes_layout(factory: Callable[..., Any]) -> bool:
    """A user's rule may have a hyperparameter of that name."""
    parameter = inspect.signature(factory).parameters.get("layout")
    return parameter is not None and parameter.annotation == AnyLayout


def _with_layout(arguments: dict[str, Any]) -> dict[str, Any]:
    """The per-leaf options among `arguments`, once they know the call's `layout`."""
    options = {k: value for k, value in arguments.items() if isinstance(value, Option) and k != "layout"}
    describing = options.keys() & {"stacked", "input_axes", "average_axes", "shard_axes"}
    source = Source(arguments["layout"], {key: options[key] for key in sorted(describing)})
    return {key: dataclasses.replace(option, source=source) for key, option in options.items()}


def _copied(value: Any) -> Any:
    """An argument that its caller can no longer change."""
    if type(value) is dict:
        return {key: _copied(each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    return value.copy() if type(value) is np.ndarray else value


def recording(factory: Callable[P, Transformation], rule: type | None = None) -> Callable[P, Transformation]:
    """`factory`, with each argument read and checked by its annotation, and with the call on record."""
    name, signature, has_layout = factory.__name__, inspect.signature(factory), takes_layout(factory)

    def make(*args: Any, **kwargs: Any) -> Any:
        return seen_node(factory(*args, **kwargs))

    @functools.wraps(factory)
    def build(*args: P.args, **kwargs: P.kwargs) -> Transformation:
        with errors_from(name):
            bound, schedules = signature.bind(*args, **kwargs), {}
            bound.apply_defaults()
            given = {key: _copied(value) for key, value in bound.arguments.items()}
            for key, value in given.items():
                parameter = signature.parameters[key]
                for read in getattr(parameter.annotation, "__metadata__", ()):
                    bound.arguments[key] = read(key, value)
                    if isinstance(read, OrSchedule) and callable(value):
                        # A number stands in. A rule's own checks pass over one that is no Python float.
                        schedules[key], default = (value, read), parameter.default
                        bound.arguments[key] = default if type(default) is float else np.float32(0.5)
            bound.arguments.update(_with_layout(bound.arguments) if has_layout else {})
            call = name, tuple(given.items()), rule, make(*bound.args, **bound.kwargs)
        if not schedules:
            return PublicCall(*call).transformation()
        return ScheduledCall(*call, functools.partial(make, **bound.arguments), schedules).transformation()

    def unpickle(arguments: dict[str, Any]) -> Any:
        call = inspect.BoundArguments(signature, OrderedDict(arguments))
        with warnings.catch_warnings(action="ignore"):  # The first call gave them.
            return seen_node(build(*call.args, **call.kwargs))

    vars(build)["unpickle"] = unpickle  # Users' pickles name it, so it must stay.
    return build


def public(factory: Callable[P, Transformation]) -> Callable[P, Transformation]:
    """Marks a public factory, which configs and pickles can then name."""
    recorded = FACTORIES[factory.__name__] = recording(factory)
    recorded.__module__ = "optax_extras"  # `optax.inject_hyperparams` puts the factory itself into a pickle.
    return recorded
