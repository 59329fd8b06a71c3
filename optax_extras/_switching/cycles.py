"""Carries a half-filled cycle of `accumulate` or `optax.MultiSteps`."""

import math

import jax
import jax.numpy as jnp

from optax_extras._base.types import Path
from optax_extras._state import Role
from optax_extras._switching.arrays import fill, load, require_fit, store
from optax_extras._switching.counts import Clock
from optax_extras._switching.outline import name_of
from optax_extras._switching.pieces import Piece, Pieces, about, agreed, counterpart, listed

_BETWEEN = "Migrate between two accumulation cycles."


def _gradients(cycle: Piece) -> str:
    return cycle.traits.field("grad_sum")


class CycleCarrier:
    def __init__(self, source: Pieces, target: Pieces, clock: Clock, trained: set[Path]) -> None:
        self._source, self._target, self._clock, self._trained = source, target, clock, trained
        self._calls = {cycle: int(cycle.number("mini_step")) for cycle in source.of(Role.CYCLE)}

    def _donor(self, cycle: Piece, leaf: Path) -> Piece | None:
        ours, theirs = (pieces.at(Role.CYCLE, leaf) for pieces in (self._target, self._source))
        if len(ours) != len(theirs) and not any(map(self._calls.get, theirs)):
            return None
        return counterpart(cycle, ours, theirs, _gradients(cycle), leaf)

    def require_places(self) -> None:
        """Only a leaf that is known to stop training may lose what it has accumulated."""
        for cycle, calls in self._calls.items():
            lost = [leaf for leaf in cycle.leaves & self._trained if not self._target.at(Role.CYCLE, leaf)]
            if calls and lost:
                raise ValueError(
                    f"`{_gradients(cycle)}` for {listed(lost)} holds {calls} micro-batches that have not"
                    f" been applied, and `tx` does not accumulate there. {_BETWEEN}"
                )

    def carry(self, cycle: Piece) -> None:
        if cycle.has("count"):
            self._clock.set_count(cycle)
        found = {leaf: self._donor(cycle, leaf) for leaf in sorted(cycle.leaves)}
        donors = {leaf: donor for leaf, donor in found.items() if donor is not None}
        calls = agreed("mini_step", [(leaf, self._calls[donor]) for leaf, donor in donors.items()], 0)
        if calls:
            self._carry_totals(cycle, donors, calls)
        for leaf, donor in donors.items():
            self._carry_sums(donor, cycle, leaf, calls)

    def _carry_totals(self, cycle: Piece, donors: dict[Path, Piece], calls: int) -> None:
        if new := cycle.leaves & self._trained - donors.keys():
            raise ValueError(
                f"`source` has no `{_gradients(cycle)}` for {listed(new)}, and the other leaves have"
                f" accumulated {calls} micro-batches. {_BETWEEN}"
            )
        distinct = {donor: leaf for leaf, donor in donors.items()}
        for donor, leaf in distinct.items():
            if donor.has("weight_sum") != cycle.has("weight_sum"):
                raise ValueError(
                    f"`{_gradients(donor)}`{about(leaf)} holds {calls} micro-batches, and only one of"
                    f" `source` and `tx` is `weighted`. {_BETWEEN}"
                )
        has_curvature = all(each.trees.get("hessian_diag_sum") for each in (cycle, *distinct))
        for path, cell in cycle.arrays.items():
            is_total = path[0] != cycle.traits.field("count") and (has_curvature or path != ("estimates",))
            if is_total and all(path in donor.arrays for donor in distinct):
                totals = [(leaf, donor.number(*path)) for donor, leaf in distinct.items()]
                fill(cell, agreed(name_of(path), totals))

    def _carry_sums(self, donor: Piece, cycle: Piece, leaf: Path, calls: int) -> None:
        factor = _unit(cycle, self._target, leaf, calls) / _unit(donor, self._source, leaf, calls)
        # `MultiSteps` never gets rid of a NaN.
        can_drop = "grad_sum" in cycle.trees and _later(cycle, self._target, Role.SKIPPING, leaf)
        for theirs, ours in ((_gradients(donor), _gradients(cycle)), ("hessian_diag_sum",) * 2):
            old, new = donor.trees.get(theirs, {}).get(leaf), cycle.trees.get(ours, {}).get(leaf)
            if old is None or new is None or (not calls and old.shape != new.shape):
                continue
            require_fit(old, new, f"`{theirs}`{about(leaf)}")
            total = load(old, new.cell.array)
            if calls and not can_drop and not jax.device_get(jnp.isfinite(total).all()):
                raise ValueError(
                    f"`{theirs}`{about(leaf)} is not finite, and no skipping wrapper in `tx` would drop it."
                    f" {_BETWEEN}"
                )
            if not calls:  # Zeros, split as the old sums are.
                total = jnp.zeros_like(total)
            store(new, total if factor == 1 or not old.holds_floats else total * factor)


def _later(cycle: Piece, pieces: Pieces, role: Role, leaf: Path) -> list[Piece]:
    """Those that get the cycle's mean, and not each call's gradient."""
    return [s for s in pieces.at(role, leaf) if pieces.all.index(s) > pieces.all.index(cycle)]


def _unit(cycle: Piece, pieces: Pieces, leaf: Path, calls: int) -> float:
    """What a cycle holds for a true sum of 1. optax keeps a mean, and a later loss scale is still in it."""
    scale = math.prod(float(s.number("loss_scale")) for s in _later(cycle, pieces, Role.LOSS_SCALE, leaf))
    return scale / max(calls, 1) if _gradients(cycle) == "acc_grads" else scale
