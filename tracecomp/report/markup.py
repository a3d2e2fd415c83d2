"""What all views share: markup, tables and saving. They hold no script and load nothing."""

import functools
import html
import importlib.resources
import itertools
import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pygments.token import Token

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_ROWS_SHOWN = 20
_QUANTITY = re.compile(r"[\d.]+ ?(%|s|ms|us|B|[KMG]iB|GB/s)?|")
_COLOURED = {
    Token.Comment.Preproc: "keyword",
    Token.Comment: "comment",
    Token.Keyword: "keyword",
    Token.Operator.Word: "keyword",
    Token.String: "string",
    Token.Number: "number",
}

Item = TypeVar("Item")


def escape(text: object) -> str:
    """Anyone's text as HTML. Notebooks would typeset what stands between dollar signs."""
    printable = str(text).encode(errors="backslashreplace").decode()
    return html.escape(printable).replace("$", "&#36;")


@functools.cache
def _lexer(language: str) -> Any:
    from pygments.lexers import get_lexer_by_name  # Slow to import, and few programs show a view.

    return get_lexer_by_name(language)


@functools.cache
def _colour(token: Any) -> str:
    return next((kind for family, kind in _COLOURED.items() if token in family), "")


def highlight(code: str, language: str = "python") -> str:
    """Few kinds of token get an element, which keeps a long trace's page small."""
    tokens = [(token, text) for _, token, text in _lexer(language).get_tokens_unprocessed(code)]
    pieces = [
        ("call" if token in Token.Name and following == "(" else _colour(token), text)
        for (token, text), (_, following) in itertools.pairwise([*tokens, (Token, "")])
    ]
    groups = itertools.groupby(pieces, lambda piece: piece[0])
    runs = ((kind, "".join(text for _, text in run)) for kind, run in groups)
    return "".join(span(kind, text) if kind else escape(text) for kind, text in runs)


def span(kind: str, text: object) -> str:
    return f'<span class="tc-{kind}">{escape(text)}</span>'


def div(kind: str, markup: str) -> str:
    return f'<div class="tc-{kind}">{markup}</div>'


def fold(summary: str, body: str, kind: str = "fold", is_open: bool = False) -> str:
    """Both arguments are HTML. A browser does not lay out what is folded."""
    return f'<details class="tc-{kind}"{" open" * is_open}><summary>{summary}</summary>{body}</details>'


def heading(title: str, note: str = "") -> str:
    return div("title", f"{escape(title)} {span('note', note)}")


def legend(**keys: str) -> str:
    return div("legend", "".join(span(f"key tc-{kind}", text) for kind, text in keys.items()))


def size_text(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.2f} GiB"


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def styled(body: str) -> str:
    style = importlib.resources.files(__package__).joinpath("views.css").read_text()
    return f'<style>{style}</style><div class="tracecomp tex2jax_ignore mathjax_ignore">{body}</div>'


class View:
    """Shows as HTML in a notebook, and as text elsewhere."""

    def __init__(self, title: str, body: str) -> None:
        self.title, self._body = title, body

    def html(self) -> str:
        return self._body

    def __repr__(self) -> str:
        return f"<{self.title}: show it in a notebook, or call .save(path)>"

    def _repr_html_(self) -> str:
        return styled(self.html())

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Writes one HTML file that needs nothing else."""
        head = (
            '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
            '<meta name="color-scheme" content="light dark">'
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
            f"<title>{escape(self.title)}</title>"
        )
        page = f'<!doctype html><html lang="en"><head>{head}</head><body>{self._repr_html_()}</body></html>\n'
        Path(path).write_text(page, encoding="utf-8")
        return Path(path)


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
