"""Reads values as people and YAML write them."""

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

MAX_DEPTH = 32
_MAX_VALUES = 1_000_000
_WORDS = {"true": True, "false": False, "none": None, "null": None}
_NUMBER = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf)", re.ASCII)


def is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def check_size(config: Any) -> None:
    """Refuses deep nesting, which also ends a cycle, and a flood of repeated YAML anchors."""
    pending, seen = [(config, 1)], 0
    while pending:
        value, depth = pending.pop()
        seen += 1
        if seen > _MAX_VALUES:
            raise ValueError(f"a config may hold at most {_MAX_VALUES} values.")
        if isinstance(value, Mapping) or is_list(value):
            if depth > MAX_DEPTH:
                raise ValueError(
                    f"the nesting is too deep: a config's depth may be at most {MAX_DEPTH} levels."
                )
            pending.extend(
                (item, depth + 1) for item in (value.values() if isinstance(value, Mapping) else value)
            )


def scalar(value: Any) -> Any:
    """A number, flag or `None` written as text. Anything else is left for its argument to judge."""
    if not isinstance(value, str):
        return value
    word = value.strip().lower()
    if _NUMBER.fullmatch(word):
        return int(word) if word.lstrip("+-").isdigit() else float(word)
    return _WORDS.get(word, value)


def whole(value: Any) -> Any:
    """`2e3` as the integer that it is."""
    value = scalar(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def spelling(name: Any) -> str:
    return str(name).strip().lower().replace("-", "_")


def unknown(kind: str, name: Any, known: Iterable[str]) -> ValueError:
    choices = sorted(known)
    nearest = difflib.get_close_matches(spelling(name), choices, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return ValueError(f"unknown {kind} {name!r}.{hint} Known: {', '.join(choices)}.")
