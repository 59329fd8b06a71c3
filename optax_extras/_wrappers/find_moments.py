"""Tells the moments in any optimizer's state from what must keep its precision."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax
from jax.extend.core import Literal

from optax_extras._core.paths import children, is_numeric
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


def moments_of(tx: Transformation, params: PyTree, state: PyTree) -> list[bool]:
    """For each leaf of `state`, the first of `tx`, whether it is a float32 moment.

    Others' states also hold constants and copies of the parameters, which rounding would move.
    """
    shapes = {np.shape(leaf) for leaf in jax.tree.leaves(params)} - {()}
    verdicts = [
        verdict if is_numeric(leaf) and np.shape(leaf) in shapes and leaf.dtype == np.float32 else False
        for leaf, verdict in zip(jax.tree.leaves(state), _by_field(state), strict=True)
    ]
    copies = _starts_from_params(tx, params) if None in verdicts else [False] * len(verdicts)
    return [not copy if verdict is None else verdict for verdict, copy in zip(verdicts, copies, strict=True)]
