"""Tells the moments in any optimizer's state from what must keep its precision."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax
from jax.extend.core import Literal

from optax_extras._core.paths import Entry, children, entries, is_numeric
from optax_extras._core.stage import Transformation
from optax_extras._core.states import is_ours
from optax_extras._core.types import PyTree
from optax_extras._transforms.trust_ratio import TrustRatioState
from optax_extras._wrappers import inner
from optax_extras._wrappers.accumulate import AccumulateState

# States whose own fields are not moments, though their inner state may hold some.
_FULL_PRECISION = (
    inner.MasterWeightsState,
    AccumulateState,
    TrustRatioState,
    optax.InjectStatefulHyperparamsState,
    optax.MultiStepsState,
)
_INNER_FIELDS = ("inner_state", "inner_opt_state")


def _by_field(node: Any, verdict: bool | None = None) -> Iterator[bool | None]:
    """For each leaf, whether its field holds moments; `None` where the field does not say."""
    named = children(node)
    if named is None:
        yield verdict
    is_state = hasattr(node, "_fields") and verdict is None
    for key, child in named or ():
        if not is_state or key in _INNER_FIELDS:
            yield from _by_field(child, verdict)
        elif isinstance(node, _FULL_PRECISION) or key.endswith("params"):
            yield from _by_field(child, False)
        else:
            yield from _by_field(child, True if is_ours(node) else None)


def _starts_from_params(tx: Transformation, params: PyTree) -> list[bool]:
    """For each leaf of the state, whether `init` computes it from the parameters' values."""
    jaxpr = jax.make_jaxpr(lambda params: inner.init_in_float32(tx, params))(params).jaxpr
    reached = set(jaxpr.invars)

    def is_reached(variable: Any) -> bool:
        return not isinstance(variable, Literal) and variable in reached

    for equation in jaxpr.eqns:
        if any(map(is_reached, equation.invars)):
            reached.update(equation.outvars)
    return list(map(is_reached, jaxpr.outvars))


def _leaves(tree: PyTree) -> list[Entry]:
    return entries(tree, is_leaf=lambda _: False)


def moments_of(tx: Transformation, params: PyTree, state: PyTree) -> list[bool]:
    """For each leaf of `state`, the first of `tx`, whether it is a float32 moment.

    Others' states also hold constants and copies of the parameters, which rounding would move.
    """
    places = {(entry.path, np.shape(entry.value)) for entry in _leaves(params)}
    shapes = {shape for _, shape in places} - {()}

    def narrowed(entry: Entry, verdict: bool | None) -> bool | None:
        if not (
            is_numeric(entry.value) and np.shape(entry.value) in shapes and entry.value.dtype == np.float32
        ):
            return False
        # A constant can have a parameter's shape by chance, but not its path as well.
        spans = itertools.combinations_with_replacement(range(len(entry.path) + 1), 2)
        filed = any((entry.path[start:end], entry.value.shape) in places for start, end in spans)
        return verdict if verdict or filed else False

    verdicts = list(map(narrowed, _leaves(state), _by_field(state)))
    copies = _starts_from_params(tx, params) if None in verdicts else [False] * len(verdicts)
    return [not copy if verdict is None else verdict for verdict, copy in zip(verdicts, copies, strict=True)]
