"""Gathers all that is wrong with a config into one error."""

import contextlib
import itertools
from collections.abc import Iterator

from optax_extras._base.checks import shortened

_MAX_PLACE = 120
# Checks outside this package may quote a whole value.
_MAX_REASON = 400
_MAX_LINE = 1_200
_MAX_ERROR = 4_000


class Problems:
    """The problems of the whole config, as seen from one place in it."""

    def __init__(self, place: str = "", found: list[tuple[type[Exception], str]] | None = None) -> None:
        self._place, self._found = place, [] if found is None else found

    def __len__(self) -> int:
        return len(self._found)

    def at(self, place: str) -> "Problems":
        return Problems(f"{self._place}{place}: ", self._found)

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

    def raise_any(self) -> None:
        """The error has the type of the first problem."""
        if not self._found:
            return
        kind, lines = self._found[0][0], list(dict.fromkeys(line for _, line in self._found))
        if len(lines) == 1:
            raise kind(lines[0])
        shown = sum(length <= _MAX_ERROR for length in itertools.accumulate(map(len, lines)))
        more = [f"and {len(lines) - shown:,} more."] if shown < len(lines) else []
        raise kind("\n- ".join([f"the config has {len(lines):,} problems:", *lines[:shown], *more]))
