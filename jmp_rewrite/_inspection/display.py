"""Reports as text and as HTML, from one description."""

import dataclasses
import html
import os
import re
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    limit: int | None = None

    def shown(self) -> tuple[Sequence[Sequence[str]], str]:
        rows = self.rows[: self.limit]
        return rows, f"... and {len(self.rows) - len(rows)} more" if rows != self.rows else ""


class Displayed:
    """Prints, and shows in a notebook, as its `_blocks`: sentences and tables."""

    def _blocks(self) -> list[str | Table]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return "\n\n".join(b if isinstance(b, str) else _text(b) for b in self._filled())

    def _repr_html_(self) -> str:
        return "\n".join(
            _tag("p", b, "white-space: pre-wrap") if isinstance(b, str) else _html(b)
            for b in self._filled()
        )

    def _filled(self) -> list[str | Table]:
        return [block for block in self._blocks() if isinstance(block, str) or block.rows]


def records(rows: Sequence[Any]) -> list[dict[str, Any]]:
    return [{f.name: _plain(getattr(row, f.name)) for f in dataclasses.fields(row)} for row in rows]


def _plain(x: Any) -> Any:
    if isinstance(x, tuple):
        return list(map(_plain, x))
    return x if isinstance(x, bool | int | float | str | None) else str(x)


def progress(tool: str, message: str, transient: bool = False) -> None:
    """A line on stderr. A `transient` one is for terminals only, where the next replaces it."""
    if not transient or sys.stderr.isatty():
        line = f"{tool}: {message}".ljust(48 * sys.stderr.isatty())
        print(line, end="\r" if transient else "\n", file=sys.stderr, flush=True)


def duration(seconds: float) -> str:
    """Three digits, in the largest unit that shows at least 1."""
    for unit, size in (("s", 1), ("ms", 1e-3), ("us", 1e-6)):
        if (count := float(f"{seconds / size:.3g}")) >= 1:
            return f"{count:g} {unit}"
    return f"{seconds * 1e9:.0f} ns"


def layers(paths: Sequence[str], sources: Sequence[str], most: int) -> list[str]:
    """Each op's layer: the finest scopes that make at most `most` groups, or its source line."""
    scopes = [[name for name in path.split("/")[1:-1] if "->" not in name] for path in paths]
    names: list[str] = []
    for depth in range(max([1, *map(len, scopes)]), 0, -1):
        pairs = zip(scopes, sources, strict=True)
        names = ["/" + "/".join(s[:depth]) if s else short(source) for s, source in pairs]
        if len(set(names)) > most:
            names = [re.sub(r"\d+", "*", name) if name[0] == "/" else name for name in names]
        if len(set(names)) <= most:
            break
    return names


def short(source: str) -> str:
    return os.path.basename(source)


def _text(table: Table) -> str:
    rows, more = table.shown()
    widths = [max(map(len, column)) for column in zip(table.header, *rows, strict=True)]
    lines = [
        "  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in (table.header, *rows)
    ]
    return "\n".join([f"{table.title}:", *lines, *([f"  {more}"] if more else [])])


def _html(table: Table) -> str:
    rows, more = table.shown()
    cells = [("th", table.header), *(("td", row) for row in rows)]
    lines = [f"<tr>{''.join(_tag(tag, cell) for cell in row)}</tr>" for tag, row in cells]
    body = f"<table>{_tag('caption', table.title)}{''.join(lines)}</table>"
    return body + (_tag("p", more) if more else "")


def _tag(name: str, text: str, style: str = "text-align: left") -> str:
    return f'<{name} style="{style}">{html.escape(text)}</{name}>'
