"""The order in which a state is carried over."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_extras._base.errors import errors_from
from optax_extras._base.types import PyTree
from optax_extras._engine.leaves import Leaves
from optax_extras._engine.node import Node
from optax_extras._engine.opaque import node_of
from optax_extras._sharding.placement import readable
from optax_extras._switching import guards, plans, records, sources
from optax_extras._switching.counts import Clock
from optax_extras._switching.kinds import Role
from optax_extras._switching.moments import Moments
from optax_extras._switching.outline import Outline, by_path, cells, outline
from optax_extras._switching.stages import Stages, held_by
from optax_extras._switching.weights import Weights
from optax_extras._switching.windows import Windows


def _views(params: PyTree) -> list[Leaves]:
    """What is inside `optax.lookahead` sees one copy."""
    params = jax.tree.map(readable, params)
    return [Leaves(params), *([Leaves(params.fast)] if isinstance(params, optax.LookaheadParams) else [])]


def _carry(source: Stages, target: Stages, views: list[Leaves], earlier: Outline, tx: Node) -> None:
    names = {e.path: name for view in views for e, name in zip(view.entries, view.names, strict=True)}
    params = {entry.path: entry.value for view in views for entry in view.found}
    clock, weights = Clock(source, target), Weights(source, target, params, by_path(earlier, params))
    moments = Moments(source, target, clock, names)
    windows = Windows(source, target, clock, names.keys() - plans.frozen(tx, views[0].tree))
    windows.require_places()
    for stage in target.of(Role.MOMENTS):
        moments.carry(stage)
    moments.require_all_understood()
    for stage in target.of(Role.LOSS_SCALE):  # Before the windows, whose sums may be scaled.
        guards.carry_loss_scale(stage, source, target)
    for stage in target.all:
        if stage.kind.role in (Role.SEED, Role.INJECTION, Role.WEIGHTS) and stage.has("count"):
            clock.set_count(stage)
        match stage.kind.role:
            case Role.SCHEDULE:
                clock.set_schedule(stage)
            case Role.WINDOW | Role.AVERAGE if not stage.leaves:  # An empty part has only its counts.
                records.carry_records(stage, source, target)
            case Role.WINDOW:
                windows.carry(stage)
            case Role.WEIGHTS:
                weights.carry_masters(stage)
            case Role.AVERAGE:
                weights.carry_average(stage)
            case Role.GUARD:
                guards.carry_skips(stage, source, target)
            case Role.SPIKES:
                guards.carry_spikes(stage, source, target)
            case Role.INJECTION:
                records.carry_hyperparameters(stage, source, target)
            case Role.RECORD | Role.NEURONS:
                records.carry_records(stage, source, target)
    plans.require_sparse_schedules(target, clock, tx, views[0].tree)


@errors_from("migrate")
def migrate(source: Any, tx: optax.GradientTransformation, params: PyTree) -> PyTree:
    """A state for `tx` that goes on where `source` stopped.

    Moments are matched by field and path. Counts, schedules, loss scales, master weights, averages and
    a half-filled window come along, and what cannot is an error that names the field and the leaf.
    A group whose leaves are all new starts its own bias correction. `source` stays whole, and shares
    no buffer with the result. Call this outside `jit`.

    A state does not hold its hyperparameters, so give `tx` the same betas. Nor does it tell optax's
    Adamax, Yogi and ADOPT from Adam, although their moments mean something else.

    Args:
        source: A state of ours or of optax's, typed or as the plain dicts and lists of a checkpoint; a
            `TrainState` or an `nnx.Optimizer`; or a mapping such as `{"count": 7, "mu": tree, "nu": tree}`.
        tx: The optimizer to go on with.
        params: The parameters to go on with, as `tx.init` takes them.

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
    old, earlier = sources.state_and_params(source)
    node = node_of(tx)
    params, state = sources.as_source_holds_them(source, tx, params)
    new, structure, views = outline(state), jax.tree.structure(state), _views(params)
    del state  # Now each first array is freed as it is replaced.
    for _, cell in cells(new):  # Some of optax's stages start from the parameters' own buffers.
        cell.array = jnp.copy(cell.array) if isinstance(cell.array, jax.Array) else cell.array

    leaves = {entry.path for view in views for entry in view.found}
    target = Stages(new, leaves)
    leaves |= held_by(target.all)
    origin = Stages(old, leaves)
    sources.check(origin, target, leaves)
    _carry(origin, target, views, earlier, node)
    return jax.tree.unflatten(structure, [cell.array for _, cell in cells(new)])
