"""A view into an optimizer's state."""

import collections
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import optax

from optax_extras._algorithms.clipping import ClipByGlobalNormState
from optax_extras._base.errors import errors_from
from optax_extras._base.types import PyTree
from optax_extras._engine.opaque import node_of
from optax_extras._engine.states import TRAITS, DynamicLossScaleState, GuardState, SpikeState, unboxed
from optax_extras._engine.trust_ratio import TrustRatioState
from optax_extras._tree.paths import children
from optax_extras._views.next_step import Key, next_step

_Records: TypeAlias = dict[Key, jax.Array]


def _side_by_side(parts: Sequence[tuple[str, Any]], *, chained: bool = False) -> _Records:
    """The records of several states, with labels for those that are partial or would collide."""
    found = [(label, state, _records(state)) for label, state in parts]
    uses = collections.Counter(key for *_, records in found for key in records)
    merged: _Records = {}
    for label, state, records in found:
        for key, value in records.items():
            needs_label = isinstance(state, optax.MaskedState) or (uses[key] > 1 and not chained)
            while needs_label or key in merged:
                key, needs_label = key._replace(labels=(label, *key.labels)), False
            merged[key] = value
    return merged


def _records(state: PyTree) -> _Records:
    if type(state) not in TRAITS:
        return _side_by_side(children(state) or (), chained=type(state) is tuple)
    records = _side_by_side([("masked", getattr(state, "inner_state", ()))])
    if isinstance(state, GuardState):
        # A stage further in has seen the gradient unscaled.
        records.setdefault(Key("grad_norm"), unboxed(state.grad_norm))
        for name in ("skipped_steps", "consecutive_skips"):  # Nested guards never count a step twice.
            key, count = Key(name), unboxed(getattr(state, name))
            records[key] = records[key] + count if key in records else count
    elif isinstance(state, SpikeState):
        records[Key("skipped_spikes")] = records.get(Key("skipped_spikes"), 0) + unboxed(state.spikes)
    elif isinstance(state, ClipByGlobalNormState):
        records[Key("grad_norm")] = unboxed(state.grad_norm)
    elif isinstance(state, DynamicLossScaleState):
        records[Key("loss_scale")] = unboxed(state.loss_scale)
    elif isinstance(state, TrustRatioState) and isinstance(state.trust_ratios, dict):
        records |= {Key("trust_ratio", (path,)): unboxed(ratio) for path, ratio in state.trust_ratios.items()}
    return records


@errors_from("diagnostics")
def diagnostics(state: PyTree, tx: optax.GradientTransformation | None = None) -> dict[str, jax.Array]:
    """What the stages recorded at their last step, as a flat dict of arrays for a logger.

    It only reads the state, so it adds no pass over the parameters, and works under `jit`.

    | Key | Value |
    |---|---|
    | `grad_norm` | The unscaled norm before clipping, from a clip or else from a guard |
    | `trust_ratio/<path>` | A leaf's ratio, or for a stacked leaf a vector of its layers' |
    | `loss_scale` | The dynamic scale for the next step |
    | `skipped_steps`, `consecutive_skips` | Steps that guards skipped, in all and in a row |
    | `skipped_spikes` | How many of those were spikes |
    | `step` | With `tx`: the steps taken, without skipped calls and those that only accumulate |
    | `learning_rate`, `weight_decay` | With `tx`: the next step's. A rule adds `/<path>` for each leaf |

    A key is present only if a stage records it. Where several record the same one, their labels
    or positions tell them apart, as in `grad_norm/encoder`.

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
    records = _records(state)
    uses = collections.Counter(key[:2] for key in records)
    if tx is not None:
        rates = next_step(
            node_of(tx), getattr(state, "opt_state", state) if not isinstance(state, tuple) else state
        )
        records |= rates
        # One part's rate does not speak for the leaves of another, which a rule may have listed.
        places = collections.Counter(name for name, _ in {(key.name, key.labels) for key in rates})
        uses.update(key[:2] for key in rates for _ in range(1 if key.leaf else places[key.name]))
    return {
        "/".join((key.name, *(key.labels if uses[key[:2]] > 1 else ()), *key.leaf)): value
        for key, value in records.items()
    }
