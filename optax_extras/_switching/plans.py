"""The two things that a state does not show, and that `migrate` reads from the new optimizer itself.

An opaque stage hides them. That can only lead to a refusal, never to another number.
"""

from optax_extras._algorithms.sparse_adan import SparseAdan
from optax_extras._base.types import Path, PyTree
from optax_extras._engine.context import Context
from optax_extras._engine.leaves import Leaves
from optax_extras._engine.node import Node
from optax_extras._switching.counts import Clock
from optax_extras._switching.kinds import Role
from optax_extras._switching.stages import Stages, held_by, listed
from optax_extras._tree.layerwise import Scaled
from optax_extras._wrappers.freeze import Freeze


def frozen(tx: Node, params: PyTree) -> set[Path]:
    found = ((node, seen) for node, seen in tx.walk(params, Context({})) if isinstance(node, Freeze))
    return {leaf for node, seen in found for leaf in node.frozen(seen, Context({}))}


def require_sparse_schedules(target: Stages, clock: Clock, tx: Node, params: PyTree) -> None:
    """`sparse_adan` has one count for its bias correction and its schedules."""
    late = [s for s in target.of(Role.MOMENTS) if "seen" in s.trees and s.number("count") != clock.steps(s)]
    constant: set[Path] = set()
    for node, seen in tx.walk(params, Context({})) if late else ():
        if isinstance(node, SparseAdan):
            rates = [rate for each in node.rates() for rate in each.of(Leaves(seen))]
            if not any(callable(rate.rate if isinstance(rate, Scaled) else rate) for rate in rates):
                constant |= Leaves(seen).paths
    if leaves := held_by(late) - constant:
        raise ValueError(
            "`sparse_adan` has one `count` for its bias correction and its schedules, and for"
            f" {listed(leaves)} the two differ. Give it constant rates, inside our `chain` or `partition`,"
            " and chain `optax.scale_by_schedule` after it."
        )
