"""Reads values as people and YAML write them."""

import difflib
import re
from collections.abc import Iterable, Sequence
from typing import Any

from optax_extras._base.checks import brief

_WORDS = {"true": True, "false": False, "none": None, "null": None}
_NUMBER = re.compile(r"[+-]?((\d++(\.\d*+)?|\.\d++)(e[+-]?\d++)?|inf)", re.ASCII)
_MAX_NAMES = 40
_TOKEN = re.compile(r"[()\[\]]|[^\s,()\[\]]+")
_NUMBERS = re.compile(r"[-+.\deE,()\[\]\s]*")
_MAX_BRACKETS = 8


def is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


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


def _bracketed(written: str) -> list[Any] | None:
    """The items of a text, with a tuple for each pair of brackets. `None` if those do not pair up."""
    levels: list[list[Any]] = [[]]
    for token in _TOKEN.findall(written):
        if token in "([":
            levels.append([])
        elif token not in ")]":
            levels[-1].append(token.strip("'\""))
        elif len(levels) > 1:
            levels[-2].append(tuple(levels.pop()))
        else:
            return None
        if len(levels) > _MAX_BRACKETS:
            return None
    return levels[0] if len(levels) == 1 else None


def listed(value: Any) -> Any:
    """`"(0.9, 0.99)"`, which YAML leaves as text, as a tuple of its items. They may be tuples too."""
    if is_list(value) and any(isinstance(item, str) and "(" in item for item in value):
        # Inside square brackets, YAML cuts a tuple at its commas: `[(1, 2)]` is `["(1", "2)"]`.
        written = ",".join(map(str, value))
        return (_bracketed(written) if _NUMBERS.fullmatch(written) else None) or value
    if not isinstance(value, str) or (items := _bracketed(value)) is None:
        return value
    return items[0] if len(items) == 1 and is_list(items[0]) else tuple(items)


def tupled(value: Any) -> Any:
    """`listed`, where one value would do too. Like Python, it does not take `(1)` for a tuple."""
    is_one = isinstance(value, str) and "," not in value and value.replace(" ", "") != "()"
    return value if is_one else listed(value)


def spelling(name: Any) -> str:
    return str(name).strip().lower().replace("-", "_")


def dtype_name(name: str) -> str:
    """Gives `bfloat16` for `bf16` or `torch.bfloat16`, and likewise for the other floats."""
    name = re.sub(r"^(jax\.numpy|jnp|numpy|np|torch)\.", "", spelling(name))
    return re.sub(r"^(b?)fp?(16|32|64)$", r"\1float\2", name)


def is_one_of(value: Any, *allowed: Any) -> bool:
    """Whether `value`, read as text is, equals one of `allowed`. An array never does."""
    value = scalar(value)
    return not getattr(value, "ndim", 0) and (spelling(value) if isinstance(value, str) else value) in allowed


def _meant(typed: str, choices: Iterable[str]) -> list[str]:
    """The known name that `typed` is a slip for, if any.

    Another first letter, digit or length is how different things are named: `nadamw` and `adamw`, `beta3`
    and `beta2`, `clipnorm` and `clip`.
    """
    marks = re.findall(r"^.|\d", typed)
    alike = [c for c in choices if re.findall(r"^.|\d", c) == marks and abs(len(c) - len(typed)) <= 1]
    return difflib.get_close_matches(typed, alike, n=1, cutoff=0.75 if len(typed) > 3 else 0.6)


def unknown(kind: str, names: Sequence[Any], known: Iterable[str], *, hint: bool = True) -> ValueError:
    choices, shown = sorted(known), names[:_MAX_NAMES]
    meant = [repr(name) for typed in shown for name in _meant(spelling(typed), choices)]
    more = f" and {len(names) - len(shown):,} more" if len(names) > len(shown) else ""
    question = f" Did you mean {', '.join(meant)}?" if hint and meant else ""
    return ValueError(
        f"unknown {kind} {', '.join(map(brief, shown))}{more}.{question} Known: {', '.join(choices)}."
    )
