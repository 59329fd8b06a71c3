"""Rows of text as a table, for a terminal and for a notebook."""

import html
from collections.abc import Sequence


def _printable(text: str) -> str:
    """Keeps a line break or a terminal's escape code in a name from acting as one."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def as_text(rows: Sequence[Sequence[str]], notes: Sequence[str], *, ends_in_numbers: bool = False) -> str:
    """The first row is the header."""
    table = [list(map(_printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    table.insert(1, ["-" * width for width in widths])
    last = widths[-1] if ends_in_numbers else 0
    lines = ("  ".join([*map(str.ljust, row[:-1], widths), row[-1].rjust(last)]) for row in table)
    return "\n".join([*lines, "", *map(_printable, notes)])


def as_html(rows: Sequence[Sequence[str]], notes: Sequence[str]) -> str:
    def tagged(tag: str, texts: Sequence[str]) -> str:
        escaped = (html.escape(_printable(text)) for text in texts)
        return "".join(f'<{tag} style="text-align: left">{text}</{tag}>' for text in escaped)

    body = "".join(f"<tr>{tagged('td', cells)}</tr>" for cells in rows[1:])
    # The classes keep a notebook from reading `$` in a name as mathematics.
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'
        f"<table><thead><tr>{tagged('th', rows[0])}</tr></thead>"
        f"<tbody>{body}</tbody></table>{tagged('p', notes)}</div>"
    )
