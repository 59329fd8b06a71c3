"""Gathers what the parts of one call have to warn of, so that the caller gets a single warning."""

import contextlib
import contextvars
import warnings
from collections.abc import Iterator

_GATHERED = contextvars.ContextVar[list[str] | None]("notices", default=None)


def notice(text: str) -> None:
    """A wrapper may start the optimizer inside it several times, so a text counts once."""
    if (notices := _GATHERED.get()) is not None and text not in notices:
        notices.append(text)


@contextlib.contextmanager
def gathered() -> Iterator[list[str]]:
    notices: list[str] = []
    token = _GATHERED.set(notices)
    try:
        yield notices
    finally:
        _GATHERED.reset(token)


@contextlib.contextmanager
def in_one_warning(stacklevel: int) -> Iterator[None]:
    """Warns of the notices from the block, unless a caller is gathering them already."""
    if _GATHERED.get() is not None:
        yield
        return
    with gathered() as notices:
        yield
    if notices:
        warnings.warn("\n\n".join(notices), stacklevel=stacklevel + 2)  # Past this function and `__exit__`.
