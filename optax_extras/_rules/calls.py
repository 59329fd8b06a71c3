"""Calls a user's rule for one layer or matrix, and checks what it gives."""

import collections
import copy
import dataclasses
import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from optax_extras._base.checks import brief
from optax_extras._base.types import Shape
from optax_extras._engine import spreading
from optax_extras._engine.batches import LayerRule
from optax_extras._engine.elementwise import in_precision_of
from optax_extras._engine.spreading import Arrays, Stack
from optax_extras._numerics.dtypes import cast, dtype_of, is_inexact, real_dtype, wider
from optax_extras._sharding.placement import manual_axes
from optax_extras._tree.matrices import EqualParts
from optax_extras._tree.paths import is_numeric
from optax_extras._xla.fence import placed_like
from optax_extras._xla.tracing import traced_apart, unless_transformed

# Unlike a plain dict, it keeps its order through JAX's transformations.
Statistics: TypeAlias = collections.OrderedDict[str, Any]
_KEY_AS_DATA = "Keep its `jax.random.key_data`, and call `jax.random.wrap_key_data` on that in `step`."


def _is_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def declared(rule: Any, name: str) -> Any:
    """What a rule sets under this name. A hyperparameter does so only if it is a flag with a default."""
    defaults = {field.name: field.default for field in dataclasses.fields(rule)}
    is_mode = name.startswith("takes_") and isinstance(defaults.get(name), bool)
    return getattr(rule, name, None) if is_mode or name not in defaults else None


def first_statistics(rule: Any, shape: Shape) -> Statistics:
    given = rule.init_statistics(shape) if declared(rule, "init_statistics") else {}
    method = f"`{type(rule).__name__}.init_statistics`"
    if not isinstance(given, Mapping):
        raise TypeError(f"{method} must give a dict of arrays, got {brief(given)} for the shape {shape}.")
    found = Statistics()
    for name, value in given.items():
        if _is_key(value):
            raise TypeError(f"{method} gave a random key for {brief(name)}. {_KEY_AS_DATA}")
        is_number = is_numeric(value) and jnp.issubdtype(dtype_of(value), jnp.number)
        if not (isinstance(name, str) and name.isidentifier() and is_number):
            raise TypeError(
                f"{method} must map plain names to arrays of floats or integers, got {brief(value)} for"
                f" {brief(name)}."
            )
        array = jnp.asarray(value)
        # A bare 0 is the start of a float. Only a dtype that the rule has chosen makes an integer.
        found[name] = array.astype(float) if array.weak_type and not is_inexact(array) else array
    return found


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class LayerView:
    """How a rule sees a layer: whole, or as one matrix for each part of its `groups`."""

    shape: Shape
    groups: tuple[EqualParts, ...] = ()
    # For each of `shapes`, the names of its statistics, if the rule has any.
    names: tuple[tuple[str, ...], ...] = ()

    @property
    def shapes(self) -> list[Shape]:
        return [(outputs, self.shape[1]) for _, outputs in self.groups] or [self.shape]

    def key(self, name: str, group: int) -> str:
        return f"{name}.{group}" if self.groups else name

    def for_rule(self, rule: Any) -> Self:
        found = (jax.eval_shape(functools.partial(first_statistics, rule, shape)) for shape in self.shapes)
        return dataclasses.replace(self, names=tuple(map(tuple, found)))

    def first_values(self, rule: Any) -> dict[str, jax.Array]:
        return {
            self.key(name, group): lax.broadcast(value, self.groups[group][:1] if self.groups else ())
            for group, shape in enumerate(self.shapes)
            for name, value in first_statistics(rule, shape).items()
        }


@dataclasses.dataclass(frozen=True)
class _Constants:
    """A rule without its arrays. Under a schedule each step has a new one, which must not compile anew."""

    key: Any
    rule: Any = dataclasses.field(compare=False)


class RuleCall(LayerRule):
    """A user's rule, apart from those of its hyperparameters that are arrays."""

    constants: _Constants
    arrays: dict[str, jax.Array]

    written_for_shard_map = False

    @classmethod
    def of(cls, rule: Any) -> Self:
        arrays = {name: value for name, value in vars(rule).items() if isinstance(value, jax.Array)}
        if not arrays:
            return cls(_Constants(rule, rule), {})
        bare = copy.copy(rule)
        vars(bare).update(dict.fromkeys(arrays))  # `jit`'s cache would keep a tracer alive.
        values = (repr(v) if isinstance(v, int | float | str | tuple) else id(v) for v in vars(bare).values())
        return cls(_Constants((type(rule), *values), bare), arrays)

    def call(self, t: jax.Array, arrays: Sequence[jax.Array], statistics: Statistics) -> list[jax.Array]:
        """From the gradient, the moments and perhaps the weights, to the direction and the next values."""
        g, rule = arrays[0], copy.copy(self.constants.rule)
        vars(rule).update(in_precision_of(g, self.arrays))
        given = [
            *arrays[: 1 + len(rule.moments)],
            *(
                cast(s, wider(s.dtype, real_dtype(g.dtype))) if is_inexact(s) else s
                for s in statistics.values()
            ),
        ]
        inputs = t.astype(real_dtype(g.dtype)), *given
        weights = {"w": arrays[-1]} if declared(rule, "takes_weights") else {}
        method, kept = f"`{type(rule).__name__}.step`", (*rule.moments, *statistics)
        try:
            inspect.signature(rule.step).bind(*inputs, **weights)
        except TypeError as error:
            wanted = ", ".join(["t", "g", *kept, *("*", "w") * len(weights)])
            raise TypeError(f"{method} must take ({wanted}) for the shape {g.shape}: {error}.") from None
        with jax.numpy_dtype_promotion("standard"):
            results = rule.step(*inputs, **weights)
        return _checked(method, kept, results if isinstance(results, tuple | list) else (results,), given)

    def on_layer(self, t: jax.Array, view: LayerView, layer: Arrays) -> Arrays:
        arrays = [a.reshape(view.shape) if a.size else a for a in layer.like_leaf]
        beside: dict[str, jax.Array] = dict(*layer.beside)
        count, parts, start = 1 + len(self.constants.rule.moments), [], 0
        for group, shape in enumerate(view.shapes):
            names = view.names[group] if view.names else ()
            statistics = collections.OrderedDict((name, beside[view.key(name, group)]) for name in names)
            if view.groups:
                rows = slice(start, start := start + view.groups[group].parts * shape[0])
                each = jax.vmap(functools.partial(self.call, t))
                results = each([array[rows].reshape(-1, *shape) for array in arrays], statistics)
                parts.append([lax.collapse(result, 0, 2) for result in results[:count]])
            else:
                parts.append((results := self.call(t, arrays, statistics))[:count])
            beside |= {view.key(name, group): new for name, new in zip(names, results[count:], strict=True)}
        whole = (jnp.concatenate(same) if view.groups else same[0] for same in zip(*parts, strict=True))
        return Arrays(
            tuple(a.reshape(layer.like_leaf[0].shape) for a in whole), (beside,) * len(layer.beside)
        )

    def in_place(self, t: jax.Array, stack: Stack) -> Arrays:
        rule = self.constants.rule
        if not any(declared(rule, name) for name in ("takes_weights", "takes_matrices", "init_statistics")):
            # On an Explicit mesh, such a rule may say how its results split.
            return super().in_place(t, stack)
        leaf, *_ = like_leaf = stack.arrays.like_leaf
        if not leaf.size and manual_axes():
            # Every device knows all of an empty leaf, and so gets the same statistics without an exchange.
            whole = [jnp.zeros(stack.shard.whole_shape(a.shape), a.dtype) for a in like_leaf]
            results = super().in_place(t, stack.holding(whole, stack.arrays.beside))
            return results._replace(like_leaf=like_leaf[: len(results.like_leaf)])
        bound, traced = traced_apart(LayerRule.in_place, (self, t))

        def work(traced: Any, leaves: list[Arrays]) -> list[Arrays]:
            return [bound(traced, stack._replace(arrays=leaves[0]))]

        (results,) = spreading.left_to_the_compiler(work, traced, [stack.arrays])
        if stack.devices == 1 or manual_axes():
            return results
        # On an Auto mesh the statistics would take the split of the gradient that they are computed from.
        in_their_places = unless_transformed(functools.partial(jax.tree.map, placed_like), lambda new, _: new)
        return results._replace(beside=in_their_places(results.beside, stack.arrays.beside))


def _checked(
    method: str, kept: Sequence[str], results: Sequence[Any], given: Sequence[jax.Array]
) -> list[jax.Array]:
    names = ["the direction", *(f"`{name}`" for name in kept)]
    wanted = f"{method} must give the direction" + f" and then {', '.join(names[1:])}" * bool(kept)
    if len(results) != len(given):
        raise ValueError(f"{wanted}, but gave {len(results)} results for the shape {given[0].shape}.")
    for name, result, old in zip(names, results, given, strict=True):
        if _is_key(result):
            raise TypeError(f"{method} gave a random key for {name}. {_KEY_AS_DATA}")
        if (found := getattr(result, "shape", type(result).__name__)) != old.shape:
            raise ValueError(f"{wanted}. For {name} it gave {found}, not an array of shape {old.shape}.")
        if jnp.iscomplexobj(result) and not jnp.iscomplexobj(old):
            raise TypeError(f"{method} gave a complex array for {name}, which is real.")
        if is_inexact(result) and not is_inexact(old):
            raise TypeError(f"{method} gave floats for {name}, which `init_statistics` made {old.dtype}.")
    return [cast(result, old.dtype) for result, old in zip(results, given, strict=True)]
