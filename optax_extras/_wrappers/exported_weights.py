"""The parameters with all the precision that a state keeps for them."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_extras._base.errors import errors_from
from optax_extras._base.types import PyTree
from optax_extras._engine.states import TRAITS, WEIGHT_FORMATS, MasterWeights24State, MasterWeightsState, find
from optax_extras._numerics.dtypes import dtype_of, is_half, widened
from optax_extras._sharding.placement import readable, split_like
from optax_extras._tree import paths
from optax_extras._wrappers.master_weights import current_master
from optax_extras._wrappers.rounded_weights import extended

_FIELDS = {MasterWeightsState: "master", MasterWeights24State: "low_bytes"}


def _kept(state: PyTree) -> Iterator[tuple[paths.Entry, type]]:
    """The copies and low bytes of the outermost formats: any further in have nothing to keep."""
    for node in jax.tree.leaves(state, lambda node: isinstance(node, WEIGHT_FORMATS)):
        if type(node) in _FIELDS:
            found = paths.entries(getattr(node, _FIELDS[type(node)]))
            yield from ((entry, type(node)) for entry in found if not paths.is_absent(entry.value))


def _precise(weight: jax.Array, entry: paths.Entry, kind: type) -> jax.Array:
    wide, kept = jnp.asarray(widened(weight)), jnp.asarray(readable(entry.value))
    if kind is MasterWeightsState:
        return split_like(current_master(kept, wide, dtype_of(weight)), wide)
    value = split_like(extended(wide, kept, dtype_of(weight)), wide)
    # Half way to the next weight, a cast might choose that one. The last bit of float32 decides it.
    return jnp.where(split_like(kept, wide) == -128, jnp.nextafter(value, wide), value)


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
    if isinstance(state, optax.GradientTransformation) or find(params, tuple(TRAITS)):
        raise TypeError("the arguments must be the optimizer's state, and then the parameters.")
    if not find(state, WEIGHT_FORMATS) and any({*_FIELDS.values()} & {*e.path} for e in paths.entries(state)):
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
            return _precise(weight, *kept[entry.path])
        return widened(weight)

    return paths.map_entries(exported, params)
