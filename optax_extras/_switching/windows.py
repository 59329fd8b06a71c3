"""Carries a half-filled window of `accumulate` or `optax.MultiSteps`."""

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


def _gradients(window: Piece) -> str:
    return window.spec.field("grad_sum")


class WindowCarrier:
    def __init__(self, source: Pieces, target: Pieces, clock: Clock, trained: set[Path]) -> None:
        self._source, self._target, self._clock, self._trained = source, target, clock, trained
        self._calls = {window: int(window.number("mini_step")) for window in source.of(Role.WINDOW)}

    def _donor(self, window: Piece, leaf: Path) -> Piece | None:
        ours, theirs = (pieces.at(Role.WINDOW, leaf) for pieces in (self._target, self._source))
        if len(ours) != len(theirs) and not any(map(self._calls.get, theirs)):
            return None
        return counterpart(window, ours, theirs, _gradients(window), leaf)

    def require_places(self) -> None:
        """Only a leaf that is known to stop training may lose what it has accumulated."""
        for window, calls in self._calls.items():
            lost = [leaf for leaf in window.leaves & self._trained if not self._target.at(Role.WINDOW, leaf)]
            if calls and lost:
                raise ValueError(
                    f"`{_gradients(window)}` for {listed(lost)} holds {calls} micro-batches that have not"
                    f" been applied, and `tx` does not accumulate there. {_BETWEEN}"
                )

    def carry(self, window: Piece) -> None:
        if window.has("count"):
            self._clock.set_count(window)
        found = {leaf: self._donor(window, leaf) for leaf in sorted(window.leaves)}
        donors = {leaf: donor for leaf, donor in found.items() if donor is not None}
        calls = agreed("mini_step", [(leaf, self._calls[donor]) for leaf, donor in donors.items()], 0)
        if calls:
            self._carry_totals(window, donors, calls)
        for leaf, donor in donors.items():
            self._carry_sums(donor, window, leaf, calls)

    def _carry_totals(self, window: Piece, donors: dict[Path, Piece], calls: int) -> None:
        if new := window.leaves & self._trained - donors.keys():
            raise ValueError(
                f"`source` has no `{_gradients(window)}` for {listed(new)}, and the other leaves have"
                f" accumulated {calls} micro-batches. {_BETWEEN}"
            )
        distinct = {donor: leaf for leaf, donor in donors.items()}
        for donor, leaf in distinct.items():
            if donor.has("weight_sum") != window.has("weight_sum"):
                raise ValueError(
                    f"`{_gradients(donor)}`{about(leaf)} holds {calls} micro-batches, and only one of"
                    f" `source` and `tx` is `weighted`. {_BETWEEN}"
                )
        has_curvature = all(each.trees.get("hessian_diag_sum") for each in (window, *distinct))
        for path, cell in window.arrays.items():
            is_total = path[0] != window.spec.field("count") and (has_curvature or path != ("estimates",))
            if is_total and all(path in donor.arrays for donor in distinct):
                totals = [(leaf, donor.number(*path)) for donor, leaf in distinct.items()]
                fill(cell, agreed(name_of(path), totals))

    def _carry_sums(self, donor: Piece, window: Piece, leaf: Path, calls: int) -> None:
        factor = _unit(window, self._target, leaf, calls) / _unit(donor, self._source, leaf, calls)
        # `MultiSteps` never gets rid of a NaN.
        can_drop = "grad_sum" in window.trees and _later(window, self._target, Role.GUARD, leaf)
        for theirs, ours in ((_gradients(donor), _gradients(window)), ("hessian_diag_sum",) * 2):
            old, new = donor.trees.get(theirs, {}).get(leaf), window.trees.get(ours, {}).get(leaf)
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


def _later(window: Piece, pieces: Pieces, role: Role, leaf: Path) -> list[Piece]:
    """Those that get the window's mean, and not each call's gradient."""
    return [s for s in pieces.at(role, leaf) if pieces.all.index(s) > pieces.all.index(window)]


def _unit(window: Piece, pieces: Pieces, leaf: Path, calls: int) -> float:
    """What a window holds for a true sum of 1. optax keeps a mean, and a later loss scale is still in it."""
    scale = math.prod(float(s.number("loss_scale")) for s in _later(window, pieces, Role.LOSS_SCALE, leaf))
    return scale / max(calls, 1) if _gradients(window) == "acc_grads" else scale
