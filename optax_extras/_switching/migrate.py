"""The order in which a state is carried over."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_extras._algorithms.sparse_adan import SparseAdan
from optax_extras._base.checks import errors_from
from optax_extras._base.types import Path, PyTree
from optax_extras._engine import Context, Leaves, Node
from optax_extras._interop import lookahead
from optax_extras._interop.opaque import node_of
from optax_extras._sharding.placement import readable
from optax_extras._state import Place, Role
from optax_extras._switching import records, sources
from optax_extras._switching.counts import Clock
from optax_extras._switching.cycles import CycleCarrier
from optax_extras._switching.moments import MomentCarrier
from optax_extras._switching.outline import Outline, by_path, cells, outline
from optax_extras._switching.pieces import Pieces, held_by, listed
from optax_extras._switching.weights import WeightCarrier
from optax_extras._tree.layerwise import Scaled
from optax_extras._wrappers.freeze import Freeze


# A state does not show these two things, so they are read from the new optimizer itself. An opaque stage
# hides them. That can only lead to a refusal, never to another number.
def _frozen(tx: Node, params: PyTree) -> set[Path]:
    found = ((node, seen) for node, seen in tx.descendants(params, Context({})) if isinstance(node, Freeze))
    return {leaf for node, seen in found for leaf in node.frozen(seen, Context({}))}


def _require_sparse_schedules(target: Pieces, clock: Clock, tx: Node, params: PyTree) -> None:
    """`sparse_adan` has one count for its bias correction and its schedules."""
    late = [s for s in target.of(Role.MOMENTS) if "seen" in s.trees and s.number("count") != clock.steps(s)]
    constant: set[Path] = set()
    for node, seen in tx.descendants(params, Context({})) if late else ():
        if isinstance(node, SparseAdan):
            rates = [rate for each in node.rates() for rate in each.of(Leaves(seen))]
            if not any(callable(rate.rate if isinstance(rate, Scaled) else rate) for rate in rates):
                constant |= Leaves(seen).paths
    if leaves := held_by(late) - constant:
        raise ValueError(
            "`sparse_adan` has one `count` for its bias correction and its schedules, and for"
            f" {listed(leaves)} the two differ. Give it a constant learning rate and weight decay, inside"
            " our `chain` or `partition`, and chain `optax.scale_by_schedule` after it."
        )


def _carry(
    source: Pieces, target: Pieces, views: list[Leaves], earlier: Outline, old_tx: Any, tx: Node
) -> None:
    names = {e.path: name for view in views for e, name in zip(view.entries, view.names, strict=True)}
    params = {entry.path: entry.value for view in views for entry in view.found}
    clock, weights = Clock(source, target), WeightCarrier(source, target, params, by_path(earlier, params))
    moments = MomentCarrier(source, target, clock, names, (old_tx, tx))
    cycles = CycleCarrier(source, target, clock, names.keys() - _frozen(tx, views[0].tree))
    cycles.require_places()
    moments.require_same_matrices()
    for piece in target.of(Role.MOMENTS):
        moments.carry(piece)
    moments.require_all_understood()
    for piece in target.of(Role.LOSS_SCALE):  # Before the cycles, whose sums may be scaled.
        records.carry_loss_scale(piece, source, target)
    for piece in target.all:
        if piece.traits.role in (Role.SEED, Role.INJECTION, Role.WEIGHTS) and piece.has("count"):
            clock.set_count(piece)
        match piece.traits.role:
            case Role.SCHEDULE:
                clock.set_schedule(piece)
            case Role.CYCLE | Role.AVERAGE if not piece.leaves:  # An empty part has only its counts.
                records.carry_records(piece, source, target)
            case Role.CYCLE:
                cycles.carry(piece)
            case Role.WEIGHTS:
                weights.carry_masters(piece)
            case Role.AVERAGE:
                weights.carry_average(piece)
            case Role.SKIPPING:
                records.carry_skips(piece, source, target)
            case Role.SPIKES:
                records.carry_spikes(piece, source, target)
            case Role.INJECTION:
                records.carry_hyperparameters(piece, source, target)
            case Role.RECORD | Role.STATISTICS:
                records.carry_records(piece, source, target)
    _require_sparse_schedules(target, clock, tx, views[0].tree)


@errors_from("migrate")
def migrate(source: Any, tx: optax.GradientTransformation, params: PyTree) -> PyTree:
    """Returns an optimizer state for `tx` that continues where `source` stopped.

    Moments are matched by field and path. Counts, schedules, loss scales, master weights, averages and
    accumulated gradients are carried over. Whatever cannot be is an error that names the field and the
    leaf. A part of a partition whose leaves are all new starts its own bias correction. `source` stays
    whole, and shares no buffer with the result. Call this outside `jit`.

    If `source` has the old optimizer as its `tx`, the betas may change: each moment is rescaled to keep its
    bias-corrected value. A bare state does not hold its hyperparameters, so it is taken to have those of
    `tx`. Pass `{"opt_state": state, "tx": old}` if it has others.

    Args:
        source: A state of ours or of optax's, typed or as the plain dicts and lists of a checkpoint; a
            `TrainState` or an `nnx.Optimizer`; or a mapping such as `{"count": 7, "mu": tree, "nu": tree}`.
        tx: The optimizer to continue with.
        params: The parameters to continue with, as `tx.init` takes them. If `source` is an `nnx.Optimizer`,
            this may be its model. If it is only a checkpoint of one, pass `nnx.state(model, nnx.Param)`.

    Returns:
        A state like that of `tx.init(params)`. If `source` is an `nnx.Optimizer` or its `opt_state`, it
        is in the variables that `nnx.Optimizer` keeps.

    Examples:
        >>> old, params = optax.adam(0.1), {"w": jnp.ones(2)}
        >>> _, state = old.update(params, old.init(params))
        >>> tx = ox.skip_nonfinite(ox.adamw(0.1, max_grad_norm=1.0))
        >>> int(ox.diagnostics(ox.migrate(state, tx, params), tx)["step"])
        1
    """
    old, earlier, old_tx = sources.contents(source)
    node = node_of(tx)
    params, state = sources.as_source_holds_them(source, tx, params)
    new, structure = outline(Place(state)), jax.tree.structure(state)
    views = list(map(Leaves, lookahead.views_of(jax.tree.map(readable, params))))
    del state  # Now each first array is freed as it is replaced.
    for _, cell in cells(new):  # Some of optax's stages start from the parameters' own buffers.
        cell.array = jnp.copy(cell.array) if isinstance(cell.array, jax.Array) else cell.array

    leaves = {entry.path for view in views for entry in view.found}
    target = Pieces(new, leaves)
    leaves |= held_by(target.all)
    origin = Pieces(old, leaves)
    sources.check(origin, target, leaves)
    _carry(origin, target, views, earlier, old_tx, node)
    return jax.tree.unflatten(structure, [cell.array for _, cell in cells(new)])
