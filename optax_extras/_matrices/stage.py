"""What Muon and a user's rule for matrices share: the matrices take one step, and the other leaves Adam's."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from optax_extras._engine import Leaves, Stage, Step
from optax_extras._matrices.doubts import require_sure
from optax_extras._matrices.reading import Found, Reading
from optax_extras._tree.paths import Entry

States: TypeAlias = tuple[Any, ...]


class MatricesOrAdam(Stage):
    """Its state is that of the matrices, and then Adam's."""

    reading: Reading
    adam: Stage
    # For `describe`.
    adams_name: str

    def first_for_matrices(self, leaves: Leaves, found: Sequence[Found]) -> States:
        raise NotImplementedError

    def advance_matrices(self, step: Step, found: Sequence[Found], state: Sequence[Any]) -> States:
        raise NotImplementedError

    def facts(self, leaves: Leaves) -> Iterator[tuple[str, Entry, Any]]:
        found = self.reading.matrices(leaves)
        for i, entry in enumerate(leaves.entries):
            yield (
                ("matrices", entry, found[i].matrices) if i in found else ("instead", entry, self.adams_name)
            )

    def first_state(self, leaves: Leaves) -> States:
        found = self.reading.matrices(leaves)
        require_sure(leaves, source := self.reading.stacked.source, "matrix")
        if (
            leaves
            and not found
            and not source.may_hold_matrices(leaves.tree)
            and "flax" in leaves.option(self.reading.input_axes)
        ):
            leaves.refuse(
                "`layout` holds no matrix, so every leaf would take AdamW's step. Print it for the reasons."
                " If that is what you want, pass `input_axes=None`."
            )
        ours, adams = leaves.part(list(found)), leaves.part([i for i in range(len(leaves)) if i not in found])
        return *self.first_for_matrices(ours, list(found.values())), self.adam.first_state(adams)

    def advance(self, step: Step, state: Sequence[Any]) -> States:
        found = self.reading.matrices(step)
        ours, adams = step.part(list(found)), step.part([i for i in range(len(step)) if i not in found])
        state = *self.advance_matrices(ours, list(found.values()), state), self.adam.advance(adams, state[-1])
        step.join(ours, adams)
        return state
