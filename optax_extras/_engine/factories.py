"""`public`, which makes a factory part of the library, and schedules for its hyperparameters."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec

import jax
import jax.numpy as jnp
import numpy as np

from optax_extras._base.checks import OrSchedule, errors_from
from optax_extras._base.types import PyTree
from optax_extras._engine.context import Context
from optax_extras._engine.node import FACTORIES, Described, Node, Transformation, seen_node, takes_layout
from optax_extras._state import Role, spec_of, unboxed
from optax_extras._tree.options import Option, Source

P = ParamSpec("P")
_MUTABLE = (list, dict, np.ndarray)


def _stage_states(state: PyTree) -> Iterator[Any]:
    if type(state) in (tuple, list):
        yield from (inner for part in state for inner in _stage_states(part))
    elif "count" in getattr(state, "_fields", ()):
        yield state


def steps_taken(state: PyTree) -> jax.Array:
    """The count that the learning rate follows, or else that of the moments; one of estimates comes last."""
    found = sorted(
        _stage_states(state), key=lambda s: (spec_of(s).role is not Role.SCHEDULE, bool(spec_of(s).curvature))
    )
    return jnp.asarray(unboxed(found[0].count) if found else np.int32(0))


def _node(transformation: Transformation) -> Node:
    node = seen_node(transformation)
    assert node is not None
    return node


class Scheduled(Described):
    """Calls its factory again for each step, with that step's values, as `optax.inject_hyperparams` does.

    Its own `node` has stand-ins for those values, and serves only to show the structure.
    """

    factory: Callable[..., Transformation]
    constants: dict[str, Any]
    schedules: dict[str, tuple[Callable[[Any], Any], OrSchedule]]

    def values(self, count: jax.Array) -> dict[str, Any]:
        return {name: kind.read(name, schedule(count)) for name, (schedule, kind) in self.schedules.items()}

    def _for(self, state: PyTree) -> Described:
        with errors_from(self.name):
            made = inspect.unwrap(self.factory)(**self.constants | self.values(steps_taken(state)))
        return Described(self.name, self.arguments, _node(made).knowing(dict(self.arguments)))

    def start(self, params: PyTree, context: Context) -> PyTree:
        return self._for(()).start(params, context)

    def run(self, updates: PyTree, state: PyTree, params: PyTree, context: Context) -> tuple[PyTree, PyTree]:
        return self._for(state).run(updates, state, params, context)


def _stand_in(default: Any) -> Any:
    """A number in the place of a schedule. A rule's own checks pass over one that is no Python float."""
    return default if type(default) is float else np.float32(0.5)


def _with_layout(arguments: dict[str, Any]) -> dict[str, Any]:
    """The per-leaf options among `arguments`, once they know the call's `layout`."""
    options = {
        key: value for key, value in arguments.items() if isinstance(value, Option) and key != "layout"
    }
    describing = options.keys() & {"stacked", "input_axes", "average_axes", "shard_axes"}
    source = Source(arguments["layout"], {key: options[key] for key in sorted(describing)})
    return {key: dataclasses.replace(option, source=source) for key, option in options.items()}


def public(factory: Callable[P, Transformation]) -> Callable[P, Transformation]:
    """Marks a public factory: configs can name it, and each argument's annotation reads and checks it."""
    name, signature = factory.__name__, inspect.signature(factory)

    @functools.wraps(factory)
    def build(*args: P.args, **kwargs: P.kwargs) -> Transformation:
        with errors_from(name):
            bound, schedules = signature.bind(*args, **kwargs), {}
            bound.apply_defaults()
            # What the caller could change later is copied.
            given = {k: v.copy() if type(v) in _MUTABLE else v for k, v in bound.arguments.items()}
            for key, value in given.items():
                parameter = signature.parameters[key]
                for read in getattr(parameter.annotation, "__metadata__", ()):
                    bound.arguments[key] = read(key, value)
                    if isinstance(read, OrSchedule) and callable(value):
                        schedules[key] = value, read
                        bound.arguments[key] = _stand_in(parameter.default)
            if takes_layout(factory):
                bound.arguments.update(_with_layout(bound.arguments))
            described = name, tuple(given.items()), _node(factory(*bound.args, **bound.kwargs))
        if not schedules:
            return Described(*described).transformation()
        # Pickle finds a function by its name, which now stands for `build`. A rule's factory is a partial,
        # and goes without its signature, whose annotations JAX 0.10 cannot pickle.
        picklable: Any = build
        if isinstance(factory, functools.partial):
            picklable = functools.partial(factory.func, *factory.args)
        return Scheduled(*described, picklable, bound.arguments, schedules).transformation()

    FACTORIES[name] = build
    return build
