"""Tables that print as text and show as HTML."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from tracecomp.report.markup import View, escape, fold, heading

_ROWS_SHOWN = 20
_QUANTITY = re.compile(r"[\d.]+ ?(%|s|ms|us|B|[KMG]iB|GB/s)?|")

Item = TypeVar("Item")


@dataclass
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]
    note: str = ""

    def _cells(self) -> list[list[str]]:
        return [[" ".join(str(cell).split()) for cell in row] for row in (self.columns, *self.rows)]

    def _numeric(self) -> list[bool]:
        return [all(_QUANTITY.fullmatch(str(cell)) for cell in column) for column in zip(*self.rows)]

    def text(self) -> str:
        lines = [f"{self.title}: {self.note}" if self.note else self.title]
        cells = self._cells() if self.rows else []
        widths = [max(map(len, column)) for column in zip(*cells)]
        pads = [str.rjust if numeric else str.ljust for numeric in self._numeric()]
        lines += ["  " + "  ".join(pad(*pair) for pad, *pair in zip(pads, row, widths)) for row in cells]  # type: ignore[arg-type]
        return "\n".join(line.rstrip() for line in lines)

    def html(self) -> str:
        styles = [' class="tc-right"' if numeric else "" for numeric in self._numeric()]
        header, *rows = self._cells()

        def line(row: list[str], tag: str) -> str:
            return "".join(f"<{tag}{style}>{escape(cell)}</{tag}>" for style, cell in zip(styles, row))

        def table(part: list[list[str]]) -> str:
            body = "".join(f"<tr>{line(row, 'td')}</tr>" for row in part)
            return f"<table><tr>{line(header, 'th')}</tr>{body}</table>" if part else ""

        rest = rows[_ROWS_SHOWN:]
        more = fold(f"{len(rest)} more", table(rest)) if rest else ""
        return heading(self.title, self.note) + table(rows[:_ROWS_SHOWN]) + more


class Report(View):
    """A view made of tables."""

    def __init__(self, title: str, tables: Sequence[Table]) -> None:
        self.title, self._tables = title, tables

    def tables(self) -> Sequence[Table]:
        return self._tables

    def html(self) -> str:
        return "".join(table.html() for table in self._tables)

    def __repr__(self) -> str:
        return "\n\n".join(table.text() for table in self._tables)


def grouped(items: Iterable[Item], key: Callable[[Item], Any]) -> dict[Any, list[Item]]:
    """In the order in which the keys first appear."""
    groups: dict[Any, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
