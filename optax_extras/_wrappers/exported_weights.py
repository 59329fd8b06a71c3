"""The parameters with all the precision that a state keeps for them."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax

from optax_extras._base.checks import errors_from
from optax_extras._base.types import PyTree
from optax_extras._numerics.dtypes import is_half, widened
from optax_extras._sharding.placement import readable
from optax_extras._state import TRAITS, find, outermost
from optax_extras._tree import paths


def _kept(state: PyTree) -> Iterator[tuple[paths.Entry, Any]]:
    """What the outermost formats keep for each weight, and its reader: any further in keep nothing."""
    for place in outermost(state, lambda place: place.traits.weights):
        for field in place.traits.like_params:
            found = paths.entries(getattr(place.node, field))
            yield from ((entry, place.traits.weights) for entry in found if not paths.is_absent(entry.value))


@errors_from("get_master_weights")
def get_master_weights(state: PyTree, params: PyTree) -> PyTree:
    """The parameters at their full precision, for export: half-precision leaves come back in float32.

    A leaf with master weights, of 32 or 24 bits, gets their value. Any other is widened as it is.

    Args:
        state: An optimizer state, with master weights at any depth or with none.
        params: The parameters that go with it, in the dtypes that you hold them in.

    Examples:
        >>> tx = ox.with_master_weights(optax.sgd(2.0**-10), bits=24)
        >>> params = jnp.ones((), jnp.bfloat16)
        >>> updates, state = tx.update(params, tx.init(params), params)
        >>> params = optax.apply_updates(params, updates)
        >>> float(params), float(ox.get_master_weights(state, params))
        (1.0, 0.9990234375)
    """
    if isinstance(state, optax.GradientTransformation) or find(params, lambda traits: traits.ours):
        raise TypeError("the arguments must be the optimizer's state, and then the parameters.")
    fields = {field for traits in TRAITS.values() if traits.weights for field in traits.like_params}
    if not find(state, lambda traits: traits.weights) and any(
        fields & {*e.path} for e in paths.entries(state)
    ):
        raise TypeError(
            "`state` is plain dicts, which do not say what they hold. Pass the optimizer's own state, such as"
            " `optimizer.opt_state`, and restore a checkpoint into the result of `tx.init`."
        )
    return precise_weights(state, params)


def precise_weights(state: PyTree, params: PyTree) -> PyTree:
    kept = {entry.path: (entry, kind) for entry, kind in _kept(state)}
    shapes = {entry.path: np.shape(entry.value) for entry in paths.entries(params)}
    if odd := [entry for path, (entry, _) in kept.items() if shapes.get(path) != np.shape(entry.value)]:
        raise ValueError(
            f"`params` lacks these leaves of `state`, or their shapes differ: {paths.list_names(odd)}."
        )

    def exported(entry: paths.Entry) -> Any:
        weight = readable(entry.value)
        if is_half(weight) and entry.path in kept:
            extra, kind = kept[entry.path]
            return kind.export(jnp.asarray(weight), jnp.asarray(readable(extra.value)))
        return widened(weight)

    return paths.map_entries(exported, params)
