"""The end of a loss, from the model's outputs to its value, as a function of those outputs."""

import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from optax_extras._base.types import NEEDS_VALUES, is_traced
from optax_extras._curvature.products import Vector
from optax_extras._xla.jaxprs import apply, computed_from, is_variable, replay

# From the parameters to `((value, outputs), aux)`.
Forward: TypeAlias = Callable[[Vector], tuple[tuple[jax.Array, jax.Array], Any]]

_CALLS = ("jit", "remat2")
_KEEP_VALUES = {"reshape", "squeeze", "broadcast_in_dim", "transpose", "convert_element_type", "copy"}
_KEEP_VALUES |= {"name", "reshard", "sharding_constraint"}
_REMEDY = "or pass `example_weights`, and the estimate is that of their weighted mean."


def traced_once(forward: Forward, leaves: Vector) -> Forward:
    """`forward` as a program, which can be run and read without calling the user's function again."""
    kept: list[Any] = []

    def arrays(values: Vector) -> list[jax.Array]:
        flat, structure = jax.tree.flatten(forward(values))
        kept[:] = structure, [... if is_traced(leaf) else leaf for leaf in flat]
        return list(filter(is_traced, flat))

    def with_known_data(values: Vector) -> list[jax.Array]:
        with jax.ensure_compile_time_eval():  # Outside `jit`, a loss may branch on its batch.
            return arrays(values)

    try:
        program = jax.make_jaxpr(arrays)(leaves)
    except NEEDS_VALUES:
        try:
            program = jax.make_jaxpr(with_known_data)(leaves)
        except NEEDS_VALUES as error:
            raise TypeError(
                f"the loss cannot be traced, to find how it weighs its examples: {error}\nWrite it as for"
                f" `jit`, {_REMEDY}"
            ) from error

    def again(values: Vector) -> Any:
        results = iter(replay(program, values, apply))
        return jax.tree.unflatten(kept[0], [next(results) if leaf is ... else leaf for leaf in kept[1]])

    return again


def _inlined(seen: dict[Any, Any], equation: Any, inputs: list[Any]) -> list[Any]:
    if equation.primitive.name in ("slice", *_KEEP_VALUES):  # Written twice, `logits[:, :-1]` is one array.
        key = equation.primitive, *map(id, inputs), *equation.params.items()
        if key not in seen:
            seen[key] = inputs, apply(equation, inputs)  # Keeping the inputs keeps their ids unique.
        return list(seen[key][1])
    if equation.primitive.name not in _CALLS:
        return apply(equation, inputs)
    inner = equation.params["jaxpr"]
    if not hasattr(inner, "consts"):  # A checkpoint's program has none on JAX 0.10.
        parts = {name: getattr(inner, name) for name in ("constvars", "invars", "outvars", "eqns")}
        inner = SimpleNamespace(consts=(), **parts)
    return replay(inner, inputs, functools.partial(_inlined, seen))


class Program:
    """A traced function without inner calls, of which any part can be run alone."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        nested, arrays = jax.make_jaxpr(function)(*args), jax.tree.leaves(args)
        flat = jax.make_jaxpr(lambda inputs: replay(nested, inputs, functools.partial(_inlined, {})))(arrays)
        self.arguments, self.equations = flat.invars, flat.eqns
        self.results: Sequence[Any] = flat.outvars
        self._known = dict(zip([*flat.constvars, *flat.invars], [*flat.consts, *arrays], strict=True))

    def _is_own_ref(self, operand: Any) -> bool:
        """A mutable array that the function has made, and that any equation may write to."""
        return isinstance(operand.aval, jax.ref.AbstractRef) and operand not in self._known

    def needs(self, wanted: Any, given: Any = None) -> tuple[list[Any], set[Any]]:
        """The equations and the variables that `wanted` is computed from, if one variable is `given`."""
        equations, variables = [], set(filter(is_variable, [wanted]))
        for equation in reversed(self.equations):
            made = [*equation.outvars, *filter(self._is_own_ref, equation.invars)]
            if any(result in variables and result is not given for result in made):
                equations.append(equation)
                variables.update(filter(is_variable, equation.invars))
        return equations[::-1], variables

    def reaches(self, wanted: Any, avoiding: str | None = None) -> bool:
        """Whether `wanted` is computed from the arguments, by a way without the primitive named."""
        allowed = (equation for equation in self.equations if equation.primitive.name != avoiding)
        return wanted in computed_from(self.arguments, allowed)

    def value_of(self, wanted: Any, given: Any = None, value: Any = None) -> jax.Array:
        """Computes `wanted` and nothing else, so no effect of the rest is repeated."""
        values = self._known | {given: value}

        def read(operands: Sequence[Any]) -> list[Any]:
            return [values[operand] if is_variable(operand) else operand.val for operand in operands]

        for equation in self.needs(wanted, given)[0]:
            with equation.ctx.manager:
                values.update(zip(equation.outvars, apply(equation, read(equation.invars)), strict=True))
            values[given] = value
        return read([wanted])[0]


def _unshifted(logits: Any, makers: dict[Any, Any]) -> Any:
    """Before one number was subtracted from all of an example's logits, as `log_softmax` does.

    Cross-entropy is linear in log-probabilities: its curvature lies in that step.
    """
    while logits in makers and makers[logits].primitive.name == "sub":
        earlier, shift = makers[logits].invars
        if earlier.aval.shape != logits.aval.shape or shift.aval.shape[-1:] != (1,):
            break
        logits = earlier
    return logits


def tail_of(forward: Forward, leaves: Vector, *, of_logits: bool) -> Callable[[jax.Array], jax.Array] | None:
    """The value as a function of the outputs, or `None` if it is not computed from them."""
    program = Program(lambda values: forward(values)[0], leaves)
    value, returned = program.results
    source = returned
    if not is_variable(source):
        return None
    # The loss may return its outputs in another shape or dtype than it computes with.
    makers: dict[Any, Any] = {
        result: equation for equation in program.equations for result in equation.outvars
    }
    while source in makers and makers[source].primitive.name in _KEEP_VALUES:
        earlier = makers[source].invars[0]
        is_alike = earlier.aval.size == source.aval.size and jnp.issubdtype(earlier.aval.dtype, jnp.floating)
        if not (is_alike and is_variable(earlier)):
            break
        source = earlier
    if program.reaches(returned) and not program.reaches(returned, avoiding="stop_gradient"):
        raise ValueError("the loss's `outputs` have no derivative. Return them without `stop_gradient`.")
    lift = functools.partial(program.value_of, returned, source)
    lifted, source = source.aval, _unshifted(source, makers) if of_logits else source
    if source not in (needed := program.needs(value, source)[1]):
        if source in makers and not needed.isdisjoint(makers[source].outvars):
            raise ValueError(
                f"the loss's `value` and `outputs` come out of one `{makers[source].primitive.name}`, which"
                f" hides how it weighs its examples. Compute `value` from `outputs` after that, {_REMEDY}"
            )
        return None

    def tail(outputs: jax.Array) -> jax.Array:
        # `lift` only moves and casts the elements, so its transpose undoes it.
        return program.value_of(value, source, *jax.linear_transpose(lift, lifted)(outputs))

    return tail
