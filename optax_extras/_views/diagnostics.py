"""A view into an optimizer's state."""

import collections
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import jax
import optax

from optax_extras._base.checks import errors_from
from optax_extras._base.types import PyTree
from optax_extras._interop.opaque import node_of
from optax_extras._state import TRAITS, Place, walk
from optax_extras._views.next_step import Metric, next_step

_Records: TypeAlias = dict[Metric, jax.Array]


def _side_by_side(parts: Sequence[Place], *, chained: bool = False) -> _Records:
    """The records of several states, with labels for those that are partial or would collide."""
    found = [(place, _records(place)) for place in parts]
    uses = collections.Counter(key for _, records in found for key in records)
    merged: _Records = {}
    for place, records in found:
        for key, value in records.items():
            needs_label = isinstance(place.node, optax.MaskedState) or (uses[key] > 1 and not chained)
            while needs_label or key in merged:
                key, needs_label = key._replace(labels=(place.field, *key.labels)), False
            merged[key] = value
    return merged


def _records(place: Place) -> _Records:
    if not (traits := place.traits).ours:
        return _side_by_side(place.inside(), chained=type(place.node) is tuple)
    records = _side_by_side([p._replace(field="masked") for p in place.inside() if p.field == traits.inner])
    inside = {key.name: value for key, value in records.items() if key == Metric(key.name)}
    for name, value in (traits.report(place.node, inside) if traits.report else {}).items():
        by_leaf = {(leaf,): v for leaf, v in value.items()} if isinstance(value, dict) else {(): value}
        records |= {Metric(name, leaf): array for leaf, array in by_leaf.items()}
    return records


def _has_lost_its_types(state: PyTree) -> bool:
    """Whether it holds no state that we know, but a dict with the fields of one."""
    places = list(walk(state))
    return not any(type(place.node) in TRAITS for place in places) and any(
        set(kind._fields) - {traits.inner, *traits.optional} <= set(place.node) <= set(kind._fields)
        for place in places
        if isinstance(place.node, Mapping) and place.node
        for kind, traits in TRAITS.items()
    )


@errors_from("diagnostics")
def diagnostics(state: PyTree, tx: optax.GradientTransformation | None = None) -> dict[str, jax.Array]:
    """What the optimizer recorded at its last step, as a flat dict of arrays for a logger.

    It only reads the state, so it adds no pass over the parameters, and works under `jit`.

    | Metric | Value |
    |---|---|
    | `grad_norm` | The unscaled gradient norm before clipping. It needs clipping or a skipping wrapper |
    | `trust_ratio/<path>` | A leaf's trust ratio, or a vector of them for stacked layers |
    | `loss_scale` | The dynamic scale for the next step |
    | `skipped_steps`, `consecutive_skips` | The number of skipped steps, in total and in a row |
    | `skipped_spikes` | How many of those were spikes |
    | `step` | With `tx`: the steps taken, without skipped calls and those that only accumulate |
    | `learning_rate`, `weight_decay` | With `tx`: the next step's. A rule adds `/<path>` for each leaf |
    | `adam_learning_rate`, `adam_weight_decay` | With `tx`: the same for Muon's other leaves, if given |
    | `b1`, `decay` and so on | With `tx`: the next value of each schedule, as `<name>/b1` if `b1` is taken |

    A leaf's rate is a vector if it differs between its layers or its parts. A key is present only if a
    transformation records it. Where several record the same one, their labels or positions tell them apart,
    as in `grad_norm/encoder`.

    Args:
        state: Any nesting of chains, partitions and wrappers, or an object that holds one.
        tx: The optimizer of that state.

    Examples:
        >>> tx = ox.lamb(0.1, max_grad_norm=1.0)
        >>> params = {"w": jnp.array([3.0, 4.0])}
        >>> _, state = tx.update(params, tx.init(params), params)
        >>> {name: round(float(value), 3) for name, value in ox.diagnostics(state).items()}
        {'grad_norm': 5.0, 'trust_ratio/w': 3.536}
    """
    if isinstance(state, optax.GradientTransformation):
        raise TypeError("`state` must be what `init` or `update` gave, got the optimizer itself.")
    records = _records(Place(state))
    if not records and _has_lost_its_types(state):
        raise TypeError(
            "`state` is plain dicts, which do not say what they hold. Pass the `nnx.Optimizer` itself and not"
            " its `nnx.state`, and restore a checkpoint into the result of `tx.init`."
        )
    uses = collections.Counter(key[:2] for key in records)
    if tx is not None:
        own_state = state if isinstance(state, tuple) else getattr(state, "opt_state", state)
        rates = next_step(node_of(tx), own_state, {key.name for key in records})
        records |= rates
        # One part's rate does not speak for the leaves of another, which a rule may have listed.
        places = collections.Counter(name for name, _ in {(key.name, key.labels) for key in rates})
        uses.update(key[:2] for key in rates for _ in range(1 if key.leaf else places[key.name]))
    named: dict[str, jax.Array] = {}
    for key in sorted(records, key=lambda key: bool(key.leaf)):
        labels = key.labels if uses[key[:2]] > 1 else ()
        while (name := "/".join((key.name, *labels, *key.leaf))) in named:  # A leaf has a part's name.
            labels += key.labels or ("leaf",)
        named[name] = records[key]
    return named
