"""What `describe` gives, and how it reads in a terminal and in a notebook."""

import collections
import itertools
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from optax_extras._base import tables

_HEADER = (
    "leaf",
    "shape",
    "algorithm",
    "learning rate",
    "weight decay",
    "trust ratio",
    "frozen",
    "matrices",
    "state",
)
# Fewer layers than this read better one by one.
_FOLD_FROM = 4


class Amount(NamedTuple):
    """A rate as text: its number or schedule, and what `layerwise_decay` makes of it, layer by layer."""

    base: str
    by_layer: tuple[str, ...]


class Row(NamedTuple):
    name: str
    shape: tuple[int, ...]
    algorithm: str
    rate: Amount
    decay: Amount
    trust_ratio: str
    frozen: str
    matrices: str
    state_bytes: int


_Group: TypeAlias = tuple[str, list[Row]]


def _span(amounts: Sequence[Amount]) -> str:
    first, last = amounts[0].by_layer[0], amounts[-1].by_layer[-1]
    return first if first == last else f"{first} to {last}"


def _ranges(numbers: Sequence[str]) -> str:
    grouped = itertools.groupby(enumerate(numbers), lambda pair: int(pair[1]) - pair[0])
    runs = ([number for _, number in run] for _, run in grouped)
    return ",".join(run[0] if len(run) == 1 else f"{run[0]}..{run[-1]}" for run in runs)


def _size(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, 4)
    return f"{count / 1000**power:.1f} {' kMGT'[power]}B" if power else f"{count} B"


def _templates(name: str) -> list[tuple[tuple[str, str], str]]:
    """What stands around each number in a name, and that number. Those in braces are folded already."""
    numbers = (found for found in re.finditer(r"\{.*?\}|[0-9]{1,9}", name) if found[0].isdigit())
    return [((name[: found.start()], name[found.end() :]), found[0]) for found in numbers]


def _folded(groups: Sequence[_Group]) -> Sequence[_Group]:
    """Joins the groups that differ only in one number of their names, such as a layer's or an expert's."""
    uses = collections.Counter(template for name, _ in groups for template, _ in _templates(name))
    alike: dict[Any, list[tuple[str, str, list[Row]]]] = {}
    for index, (name, rows) in enumerate(groups):
        template, number = max(_templates(name), key=lambda pair: uses[pair[0]], default=(("", ""), "0"))
        row = rows[0]
        treatment = row.shape, row.algorithm, row.rate.base, row.decay.base, *row[5:]
        key = treatment if uses[template] >= _FOLD_FROM and name != "".join(template) else index
        alike.setdefault((template, key), []).append((number, name, rows))
    folded = []
    for (template, _), members in alike.items():
        numbers, names, parts = zip(*sorted(members, key=lambda member: int(member[0])), strict=True)
        name = f"{{{_ranges(numbers)}}}".join(template) if len(names) > 1 else names[0]
        folded.append((name, [row for part in parts for row in part]))
    return _folded(folded) if len(folded) < len(groups) else folded


class Description:
    """The table that `describe` gives. Print it, or let a notebook show it.

    Attributes:
        state_bytes: The size of the whole optimizer state, summed over all shards.
    """

    def __init__(self, rows: Sequence[Row], notes: Sequence[str], state_bytes: int) -> None:
        self._rows, self._notes, self.state_bytes = rows, notes, state_bytes

    def _table(self) -> list[list[str]]:
        """The header, and then the rows. Only an optimizer that reads matrices gets their column."""

        def cells(name: str, rows: list[Row]) -> list[str]:
            first, state = rows[0], _size(sum(row.state_bytes for row in rows))
            rates = _span([row.rate for row in rows]), _span([row.decay for row in rows])
            facts = first.trust_ratio, first.frozen, first.matrices or "-"
            return [name, str(first.shape), first.algorithm, *rates, *facts, state]

        groups = _folded([(row.name, [row]) for row in self._rows])
        shown = [title != "matrices" or any(row.matrices for row in self._rows) for title in _HEADER]
        return [list(itertools.compress(row, shown)) for row in (_HEADER, *itertools.starmap(cells, groups))]

    def _footer(self) -> list[str]:
        sizes = [math.prod(row.shape) for row in self._rows]
        frozen = sum(size for size, row in zip(sizes, self._rows, strict=True) if row.frozen == "yes")
        each = f", or {self.state_bytes / sum(sizes):.2f} for each parameter" if sum(sizes) else ""
        are = "are known to be" if any(row.frozen == "?" for row in self._rows) else "are"
        totals = [
            f"Total: {sum(sizes):,} parameters in {len(sizes):,} leaves, of which {frozen:,} {are} frozen.",
            f"State: {self.state_bytes:,} bytes ({_size(self.state_bytes)}){each}.",
        ]
        return [*totals, *self._notes]

    def __repr__(self) -> str:
        return tables.as_text(self._table(), self._footer(), ends_in_numbers=True)

    def _repr_html_(self) -> str:
        return tables.as_html(self._table(), self._footer())
