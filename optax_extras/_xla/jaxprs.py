"""Reads and replays traced programs."""

import functools
import importlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from optax_extras._base.types import is_traced


@functools.cache
def _core() -> Any:
    return importlib.import_module("jax.extend.core")


def equations(jaxpr: Any) -> Iterator[Any]:
    """Every equation of a traced program, at any depth."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in _core().jaxprs_in_params(equation.params):
            yield from equations(inner)


def live_equations(function: Callable[..., Any], *args: Any) -> Iterator[Any]:
    """The equations that the result of `function(*args)` depends on."""
    from jax.interpreters.partial_eval import dce_jaxpr

    traced = jax.make_jaxpr(function)(*args)
    jaxpr = traced if isinstance(traced, _core().Jaxpr) else traced.jaxpr
    return equations(dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0])


def is_variable(operand: Any) -> bool:
    return not isinstance(operand, _core().Literal)


def computed_from(inputs: Sequence[Any], equations: Iterable[Any]) -> set[Any]:
    """The variables that these equations, in their order, lead to from `inputs`."""
    reached = set(inputs)
    for equation in equations:
        if not reached.isdisjoint(filter(is_variable, equation.invars)):
            reached.update(equation.outvars)
    return reached


def depends_on_inputs(function: Callable[..., Any], *args: Any) -> list[bool]:
    """For each leaf of `function(*args)`, whether it is computed from the values of `args`."""
    jaxpr = jax.make_jaxpr(function)(*args)
    reached = computed_from(jaxpr.invars, jaxpr.eqns)
    return [is_variable(result) and result in reached for result in jaxpr.outvars]


def apply(equation: Any, inputs: Sequence[Any]) -> list[Any]:
    primitive = equation.primitive
    result = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return list(result) if primitive.multiple_results else [result]


def replay(jaxpr: Any, inputs: Sequence[Any], run: Callable[[Any, list[Any]], Sequence[Any]]) -> list[Any]:
    """Runs a traced program, in which `run(equation, inputs)` gives each equation's results."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*jaxpr.consts, *inputs], strict=True))

    def read(operands: Sequence[Any]) -> list[Any]:
        return [values[operand] if is_variable(operand) else operand.val for operand in operands]

    for equation in jaxpr.eqns:
        with equation.ctx.manager:
            values.update(zip(equation.outvars, run(equation, read(equation.invars)), strict=True))
    return read(jaxpr.outvars)


def in_plain_primitives(function: Callable[..., Any], *args: Any) -> Any:
    """Its program, without the newer primitives that hide theirs. Tracers that it closes over come first."""
    return jax.jit(function).trace(*args).lojax.jaxpr


def is_backward(equation: Any) -> bool:
    """Whether reverse-mode differentiation has made it."""
    return "transpose(" in str(equation.source_info.name_stack)


def is_resize(equation: Any) -> bool:
    """Whether it is `jax.image.resize`, whose products with interpolation weights would look like layers."""
    return equation.params.get("name") == "_resize"


def shape_of(operand: Any) -> tuple[int, ...]:
    return getattr(operand.aval, "shape", ())  # A token has none.


def constants(jaxpr: Any) -> Iterator[tuple[Any, bool]]:
    """The arrays that a traced program closes over, and whether each just counts from 0."""
    for variable, value in zip(jaxpr.constvars, getattr(jaxpr, "consts", ()), strict=True):
        is_short = np.ndim(value) == 1 and not is_traced(value) and value.dtype.kind == "i"
        yield variable, is_short and np.array_equal(value, np.arange(len(value)))


def called(equation: Any) -> list[Any]:
    """The programs that give an equation's results: a call's, a loop's body, or each branch."""
    kinds, programs = (_core().Jaxpr, _core().ClosedJaxpr), []
    for name, value in equation.params.items():
        for program in value if type(value) is tuple else [value]:
            if isinstance(program, kinds) and name != "cond_jaxpr" and _fits(program, equation):
                programs.append(program)
    return programs


def _fits(program: Any, equation: Any) -> bool:
    """A scatter or a reduction holds a program too, but for single elements."""
    if len(program.outvars) != len(equation.outvars) or len(program.invars) > len(equation.invars):
        return False
    pairs = zip(
        [*program.invars, *program.outvars][::-1], [*equation.invars, *equation.outvars][::-1], strict=False
    )
    return equation.primitive.name == "scan" or all(len(shape_of(a)) == len(shape_of(b)) for a, b in pairs)


@functools.cache
def _public_primitives() -> set[str]:
    found = (each for module in (jax.lax, _core().primitives) for each in vars(module).values())
    return {each.name for each in found if isinstance(each, _core().Primitive)}


def is_opaque(equation: Any) -> bool:
    """Whether it may multiply its operands out of sight, as a callback or a custom kernel does."""
    name = equation.primitive.name
    is_strange = "solve" in name or name not in _public_primitives()
    return "call" in name or (is_strange and sum(bool(shape_of(each)) for each in equation.invars) > 1)
