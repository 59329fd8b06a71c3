"""The estimate that `update` makes itself, when it is given the loss as `value_fn`."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_extras._base.checks import brief, errors_from
from optax_extras._base.types import Path, PyTree
from optax_extras._curvature.estimator import value_grad_and_hessian_diag
from optax_extras._numerics.dtypes import is_inexact
from optax_extras._sharding.placement import manual_axes
from optax_extras._sharding.splits import differing
from optax_extras._state import Role, find, traits_of, unboxed
from optax_extras._tree import paths
from optax_extras._tree.rows import SparseRows

_FOR_OPTIMIZERS = {"value_fn", "value", "grad", "weight", "flush"}


def argument_names(value_fn: Callable[..., Any]) -> list[str]:
    """The extra arguments that it gets. Its first is the parameters, whatever that is called."""
    if not callable(value_fn):
        raise TypeError(f"`value_fn` must be the loss, as a function of `params`, got {brief(value_fn)}.")
    return list(inspect.signature(value_fn).parameters)[1:]


def _arguments(value_fn: Callable[..., Any], extra: Mapping[str, Any]) -> dict[str, Any]:
    named = {name: extra[name] for name in argument_names(value_fn) if name in extra}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in inspect.signature(value_fn).parameters.values())
    if takes_any and (unnamed := sorted(extra.keys() - named.keys() - _FOR_OPTIMIZERS)):
        raise TypeError(f"it gets only the arguments that its signature names, so name or bind {unnamed}.")
    return named


def _key(state: PyTree, readers: Sequence[Any]) -> jax.Array:
    """Every call advances one of these counts, so it gets a probe of its own without any new state."""
    key = jax.random.key(0)
    for holders, field in [
        (readers, "count"),
        (find(state, Role.CYCLE), "mini_step"),
        (find(state, Role.SKIPPING), "consecutive_skips"),
    ]:
        number = jnp.zeros((), np.uint32)
        for holder in holders:  # An inner count may fall as an outer one rises, so they cannot just be added.
            count = unboxed(getattr(holder, traits_of(holder).field(field)))
            number = number * np.uint32(2**16 + 1) + count.astype(np.uint32)
        key = jax.random.fold_in(key, number)
    return key


def _require_agreement(arrays: Sequence[Any]) -> None:
    """Nothing shows whether devices that differ share a mean loss, a sum, or nothing at all."""
    devices = tuple(axis for axis in manual_axes() if lax.axis_size(axis) > 1)
    if any(differing(array, devices) for array in arrays):
        raise ValueError(
            "each device would estimate its own curvature, and replicas would drift apart. Pass"
            " `hessian_diag` from `value_grad_and_hessian_diag`, with its `axis_name` or `shard_axes`. Or, in"
            " a `shard_map` with `check_vma` and replicated parameters, return the `pmean` of the loss."
        )


def _wanted(gradients: PyTree, params: PyTree, readers: Sequence[Any]) -> set[Path]:
    """The leaves whose curvature is read. A probe of the others would only add work and noise."""
    if params is None:
        raise ValueError("`params` is needed: call `update(updates, state, params, value_fn=loss)`.")
    if hidden := [entry for entry in paths.entries(params) if paths.is_hidden(entry.value)]:
        raise ValueError(
            f"`optax.masked` or `optax.partition` hides {paths.list_names(hidden, 3)}, so the loss cannot be"
            " computed. Use `optax_extras.partition` or `freeze` in its place."
        )
    dense = {entry.path for entry in paths.entries(gradients) if paths.is_numeric(entry.value)}
    return dense - paths.hidden_from(readers, dense)


@errors_from("value_fn")
def estimate(gradients: PyTree, state: PyTree, params: PyTree, extra: Mapping[str, Any]) -> PyTree:
    """Hutchinson's estimate for the stages in `state` that read one, as a tree like `params`."""
    value_fn, readers = extra["value_fn"], find(state, lambda traits: traits.curvature)
    arguments, wanted = _arguments(value_fn, extra), _wanted(gradients, params, readers)
    probed = {e.path: e.value for e in paths.entries(params) if e.path in wanted and is_inexact(e.value)}
    _require_agreement(jax.tree.leaves((list(probed.values()), gradients)))

    def loss(leaves: list[jax.Array]) -> jax.Array:
        moved = dict(zip(probed, leaves, strict=True))
        try:
            value = value_fn(paths.map_entries(lambda e: moved.get(e.path, e.value), params), **arguments)
        except Exception as error:
            error.add_note(
                f"`value_fn` got the {type(params).__name__} that `update` got as `params`. From"
                " `nnx.Optimizer` that is a state and not the model, and from `optax.flatten` one vector."
            )
            raise
        if not paths.is_numeric(value):
            raise TypeError(f"it must give the loss alone, as one number, got {type(value).__name__}.")
        _require_agreement([value])
        return value

    derivatives = value_grad_and_hessian_diag(loss, shard_axes=())
    found = dict(zip(probed, derivatives(list(probed.values()), key=_key(state, readers))[2], strict=True))
    tables = {entry.path for entry in paths.entries(gradients) if isinstance(entry.value, SparseRows)}

    def for_leaf(entry: paths.Entry) -> Any:
        if entry.path in found or entry.path in tables or not paths.is_numeric(entry.value):
            return found.get(entry.path)
        return jnp.zeros_like(entry.value, np.float32)

    return paths.map_entries(for_leaf, params)
