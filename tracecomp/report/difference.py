"""What one pass did: the difference between two traces."""

import difflib
import itertools
from collections.abc import Sequence

from tracecomp.ir import BoundSymbol, Trace
from tracecomp.ir.printer import Printer
from tracecomp.report.listing import Listing
from tracecomp.report.markup import View, div, escape, fold, heading, plural, span
from tracecomp.report.outline import Block, by_module

_CONTEXT = 2
_MARKS = {" ": "line", "-": "line tc-removed", "+": "line tc-added"}

_Row = tuple[str, list[str]]  # a mark, and the lines that have it


class Difference(View):
    def __init__(self, before: Trace, after: Trace) -> None:
        self.title = f"{before.name} → {after.name}"
        printer = Printer()  # One for both, so that equal symbols get equal names.
        old, new = ([printer.statement(bsym) for bsym in trace.bound_symbols] for trace in (before, after))
        self._lines: list[tuple[str, str]] = []  # with their marks: one for each of `_steps`, and the returns
        self._steps: list[BoundSymbol] = []
        for kind, *ends in difflib.SequenceMatcher(None, old, new).get_opcodes():
            removed, added = slice(*ends[:2]), slice(*ends[2:])
            if kind != "equal":
                self._lines += [("-", text) for text in old[removed]]
                self._steps += before.bound_symbols[removed]
            self._lines += [(" " if kind == "equal" else "+", text) for text in new[added]]
            self._steps += after.bound_symbols[added]
        was, now = (f"return {printer.value(trace.output)}" for trace in (before, after))
        self._lines += [(" ", now)] if was == now else [("-", was), ("+", now)]
        self.note = _note(self._lines)

    def __repr__(self) -> str:
        return "\n".join([f"# {self.title}: {self.note}", *_as_text(_rows(self._lines))])

    def code(self, listing: Listing) -> str:
        def rich(mark: str, lines: list[str]) -> str:
            if len(lines) == 1:
                return div(_MARKS[mark], f"{mark} {listing.code(lines[0])}")
            hidden = "\n".join(f"    {text}" for text in lines)
            return fold(span("comment", f"# {len(lines)} unchanged"), escape(hidden))

        def show(places: range) -> str:
            rows = _rows(self._lines[places.start : places.stop])
            return listing.in_stretches(rows, "rows", lambda part: "".join(rich(*r) for r in part), _as_text)

        def describe(block: Block) -> tuple[str, bool]:
            lines = self._lines[block.places.start : block.places.stop]
            return _note(lines), any(mark != " " for mark, _ in lines)

        returns = range(len(self._steps), len(self._lines))
        return div("code", by_module(self._steps, show, describe) + show(returns))

    def html(self) -> str:
        return heading(self.title, self.note) + self.code(Listing())


def _note(lines: Sequence[tuple[str, str]]) -> str:
    marks = [mark for mark, _ in lines]
    return f"{plural(marks.count('-'), 'line')} removed, {marks.count('+')} added"


def _rows(lines: Sequence[tuple[str, str]]) -> list[_Row]:
    """One line a row, except that the middle of a long unchanged run is one row."""
    rows: list[_Row] = []
    for mark, run in itertools.groupby(lines, lambda line: line[0]):
        parts = [[text] for _, text in run]
        if mark == " " and len(parts) > 2 * _CONTEXT + 2:
            parts[_CONTEXT:-_CONTEXT] = [[text for (text,) in parts[_CONTEXT:-_CONTEXT]]]
        rows += [(mark, part) for part in parts]
    return rows


def _as_text(rows: Sequence[_Row]) -> list[str]:
    return [f"  # {len(lines)} unchanged" if lines[1:] else f"{mark} {lines[0]}" for mark, lines in rows]


def diff(before: Trace, after: Trace) -> Difference:
    """The statements that differ between two traces, such as neighbours in `last_traces`."""
    if not isinstance(before, Trace) or not isinstance(after, Trace):
        raise TypeError(f"diff takes two traces, not {type(before).__name__} and {type(after).__name__}")
    return Difference(before, after)
