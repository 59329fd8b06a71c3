"""Copies a config from any container into dicts and lists, within limits on its size."""

import re
from collections.abc import Mapping, Set
from typing import Any, NoReturn

from optax_extras._algorithms.muon.newton_schulz import repeated
from optax_extras._base.checks import brief, positive_integer, shortened
from optax_extras._config import text

MAX_DEPTH = 32
MAX_VALUES = 1_000_000
MAX_BLOCKS = 10_000  # Each takes far longer to build than a value takes to read.
MAX_LENGTH = 4_000
MAX_TOTAL_LENGTH = 30_000_000
MAX_DIGITS = 309  # Those of the largest float.
_TOO_MANY_DIGITS = 10**MAX_DIGITS
_END_OF_A_TUPLE = re.compile(r"[-+.\de]*\)+")


class Unordered(dict[Any, Any]):
    """From a container that may have sorted its keys, as `ml_collections.ConfigDict` does."""


class Unreadable:
    """Stands for a value that its container would not give, such as OmegaConf's `???`."""

    def __init__(self, error: Exception) -> None:
        self._reason = type(error).__name__

    def __repr__(self) -> str:
        return f"<no value: {self._reason}>"


def _item(container: Any, key: Any) -> Any:
    try:
        return container[key]
    except Exception as error:  # Each library has errors of its own.
        return Unreadable(error)


def _coefficients(steps: Any) -> int:
    """How many `ns_steps` stands for. A value that is refused where it is read gets that better error."""
    try:
        return 3 * len(repeated((), positive_integer("ns_steps", text.whole(steps))))
    except (TypeError, ValueError):
        return 0


class _Copier:
    """Counts a repeated YAML anchor each time that it is used. The limit on depth also ends a cycle."""

    def __init__(self) -> None:
        self._values, self._length = 1, 0
        self._path: list[Any] = []

    def copy(self, value: Any) -> Any:
        if isinstance(value, str | bytes):
            self._measure(value)
        elif isinstance(value, int):
            if abs(value) >= _TOO_MANY_DIGITS:
                self._refuse(f"a whole number may have at most {MAX_DIGITS} digits")
        elif isinstance(value, Mapping):
            return dict(zip(value, self._items(value, value, named=True), strict=True))
        elif text.is_list(value):
            return self._items(value, range(len(value)))
        elif isinstance(value, Set):  # No argument takes one, but YAML can repeat it.
            self.copy(list(value))
        elif all(hasattr(type(value), method) for method in ("keys", "items", "__getitem__")):
            return Unordered(zip(keys := value.keys(), self._items(value, keys, named=True), strict=True))
        return value

    def _items(self, container: Any, keys: Any, *, named: bool = False) -> list[Any]:
        self._count(len(keys))
        if len(self._path) >= MAX_DEPTH:
            self._refuse(f"the nesting is too deep: a config's depth may be at most {MAX_DEPTH} levels")
        items = []
        for key in keys:
            self._path.append(key)
            if named:
                self.copy(key)
            items.append(self.copy(_item(container, key)))
            if items[-1] is None and isinstance(key, str) and _END_OF_A_TUPLE.fullmatch(key):
                self._refuse("inside braces, YAML cuts a tuple at its commas. Put the tuple in quotes")
            if isinstance(key, str) and text.spelling(key) == "ns_steps":
                self._count(_coefficients(items[-1]), ", and each iteration counts as three")
            self._path.pop()
        return items

    def _count(self, values: int, remark: str = "") -> None:
        self._values += values
        if self._values > MAX_VALUES:
            self._refuse(f"a config may hold at most {MAX_VALUES:,} values{remark}")

    def _measure(self, value: str | bytes) -> None:
        self._length += len(value)
        if len(value) > MAX_LENGTH:
            self._refuse(f"a key or a text may have at most {MAX_LENGTH:,} characters, got {len(value):,}")
        if self._length > MAX_TOTAL_LENGTH:
            self._refuse(f"a config may hold at most {MAX_TOTAL_LENGTH:,} characters of text")
        if isinstance(value, str):  # It may be a tuple.
            self._count(value.count(","))
        if len(value) > MAX_DIGITS and isinstance(number := text.scalar(value), int):
            self.copy(number)

    def _refuse(self, limit: str) -> NoReturn:
        where = "/".join(key[:60] if isinstance(key, str) else brief(key) for key in self._path)
        raise ValueError(f"`{shortened(where, 120)}`: {limit}." if where else f"{limit}.")


def bounded_copy(config: Any) -> Any:
    return _Copier().copy(config)
