"""Builds optax transformations from stages, and remembers how each was made."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, ParamSpec, TypeAlias

import jax
import optax

from optax_extras._core.leaves import Leaves, Step
from optax_extras._core.types import PyTree

Transformation: TypeAlias = optax.GradientTransformationExtraArgs
P = ParamSpec("P")


class Stage(NamedTuple):
    """`init` makes the state; `advance` rewrites the step's updates and returns the next state."""

    init: Callable[[Leaves], Any]
    advance: Callable[[Step, Any], Any]


class Recipe(NamedTuple):
    """The call that made a transformation, and the functions that it gave."""

    name: str
    arguments: dict[str, Any]
    made: tuple[Any, Any]


def transformation(
    init: Callable[[Leaves], Any],
    advance: Callable[[Step, Any], Any],
    *,
    sparse: bool = False,
    keep_dtype: bool = False,
) -> Transformation:
    """A stage as a transformation. It takes `SparseRows` if `sparse`."""

    def update(updates: PyTree, state: Any, params: PyTree = None, **extra: Any) -> tuple[PyTree, Any]:
        step = Step(updates, params, extra, sparse=sparse)
        state = advance(step, state)
        return step.result(step.gradient_dtypes if keep_dtype else None), state

    vars(update)["stage"] = Stage(init, advance)
    return Transformation(lambda params: init(Leaves(params)), update)


def stateless(change: Callable[[Step], None]) -> Transformation:
    def advance(step: Step, state: optax.EmptyState) -> optax.EmptyState:
        change(step)
        return state

    return transformation(lambda _: optax.EmptyState(), advance)


def stage_of(tx: Transformation) -> Stage:
    stage: Stage = vars(tx.update)["stage"]
    return stage


def chain(*transformations: Transformation) -> Transformation:
    """`optax.chain` for our stages: it checks the trees once and stays in float32 between them."""
    stages = [stage_of(tx) for tx in transformations]

    def advance(step: Step, states: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(stage.advance(step, state) for stage, state in zip(stages, states, strict=True))

    return transformation(lambda leaves: tuple(stage.init(leaves) for stage in stages), advance)


@contextlib.contextmanager
def errors_from(name: str) -> Iterator[None]:
    """Puts `name` in front of the message of a `TypeError` or `ValueError`."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if type(error) in (TypeError, ValueError) and len(error.args) == 1:
            error.args = (f"{name}: {error.args[0]}",)
        raise


def _layout(state: PyTree) -> str:
    return f"({', '.join(map(_layout, state))})" if type(state) in (tuple, list) else type(state).__name__


def _explaining_foreign_state(tx: Transformation) -> Callable[..., tuple[PyTree, PyTree]]:
    """`tx.update`, which on failure looks whether the state is another transformation's."""

    @functools.wraps(tx.update)
    def update(updates: PyTree, state: PyTree, params: PyTree = None, **extra: Any) -> tuple[PyTree, PyTree]:
        try:
            result: tuple[PyTree, PyTree] = tx.update(updates, state, params, **extra)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            given = expected = _layout(state)
            with contextlib.suppress(Exception):  # If `init` refuses the tree too, the first error stands.
                expected = _layout(jax.eval_shape(tx.init, updates if params is None else params))
            if given == expected:
                raise
            raise ValueError(
                f"`state` must be {expected}, as this optimizer's `init` gives, got {given}."
                " Was it made with other options or wrappers?"
            ) from error
        return result

    return update


def public(factory: Callable[P, Transformation]) -> Callable[P, Transformation]:
    """Marks a public factory: its errors carry its name, and `get_config` can describe its result."""
    name, signature = factory.__name__, inspect.signature(factory)

    @functools.wraps(factory)
    def build(*args: P.args, **kwargs: P.kwargs) -> Transformation:
        with errors_from(name):
            bound = signature.bind(*args, **kwargs)
            made = factory(*args, **kwargs)
        bound.apply_defaults()
        init, update = errors_from(name)(made.init), errors_from(name)(_explaining_foreign_state(made))
        # A list is copied: its numbers have been read, and the caller may change it later.
        arguments = {
            key: value[:] if type(value) is list else value for key, value in bound.arguments.items()
        }
        vars(update)["recipe"] = Recipe(name, arguments, (init, update))
        return Transformation(init, update)

    return build


def recipe_of(tx: Any) -> Recipe | None:
    recipe: Recipe | None = getattr(getattr(tx, "update", None), "recipe", None)
    # `functools.wraps` copies the attribute to functions that may do something else.
    return recipe if recipe is not None and recipe.made == (tx.init, tx.update) else None
