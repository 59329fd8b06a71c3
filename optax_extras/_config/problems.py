"""Gathers all that is wrong with a config into one error."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator

from optax_extras._base.checks import shortened
from optax_extras._config.limits import MAX_BLOCKS

_MAX_PLACE = 120
# Checks outside this package may quote a whole value.
_MAX_REASON = 400
_MAX_LINE = 1_200
_MAX_ERROR = 4_000


class _TooManyBlocks(Exception):
    """No `ValueError`, since reading goes on after those."""


@dataclasses.dataclass(frozen=True)
class Problems:
    """The problems of the whole config, as seen from one place in it."""

    _place: str
    _found: list[tuple[type[Exception], str]]
    _blocks: Iterator[int]

    def __len__(self) -> int:
        return len(self._found)

    def at(self, place: str) -> "Problems":
        return dataclasses.replace(self, _place=f"{self._place}{place}: ")

    def of_block(self, place: str) -> "Problems":
        """As `at`, for an optimizer or a rate that is about to be built."""
        if next(self._blocks) >= MAX_BLOCKS:
            raise _TooManyBlocks(
                f"{shortened(self._place + place, _MAX_PLACE)}: a config may nest at most {MAX_BLOCKS:,}"
                " transformations and schedules."
            )
        return self.at(place)

    def add(self, error: Exception, length: int = _MAX_LINE) -> None:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        self._found.append((kind, shortened(self._place, _MAX_PLACE) + shortened(str(error), length)))

    def add_caught(self, error: Exception) -> None:
        self.add(error, _MAX_REASON)

    @contextlib.contextmanager
    def noted(self) -> Iterator[None]:
        """Adds an error from inside the block, and goes on after it."""
        try:
            yield
        except (TypeError, ValueError) as error:
            self.add_caught(error)

    def _raise_any(self) -> None:
        """The error has the type of the first problem."""
        if not self._found:
            return
        kind, lines = self._found[0][0], list(dict.fromkeys(line for _, line in self._found))
        if len(lines) == 1:
            raise kind(lines[0])
        shown = sum(length <= _MAX_ERROR for length in itertools.accumulate(map(len, lines)))
        more = [f"and {len(lines) - shown:,} more."] if shown < len(lines) else []
        raise kind("\n- ".join([f"the config has {len(lines):,} problems:", *lines[:shown], *more]))

    @classmethod
    @contextlib.contextmanager
    def gathered(cls) -> Iterator["Problems"]:
        """Raises all that is added inside the block, at its end."""
        problems = cls("", [], itertools.count())
        try:
            yield problems
        except _TooManyBlocks as error:
            raise ValueError(*error.args) from None
        problems._raise_any()
