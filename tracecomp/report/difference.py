"""What one pass did: the difference between two traces."""

import difflib
from collections.abc import Sequence
from itertools import starmap

from tracecomp.ir import Trace
from tracecomp.ir.printer import Printer
from tracecomp.report.listing import Listing, line
from tracecomp.report.markup import View, escape, fold, heading, plural, span

_CONTEXT = 2
_MARKS = {" ": "", "-": "removed", "+": "added"}

_Row = tuple[str, list[str]]  # a mark, and the lines that have it


class Difference(View):
    def __init__(self, before: Trace, after: Trace) -> None:
        self.title = f"{before.name} → {after.name}"
        printer = Printer()  # One for both, so that equal symbols get equal names.
        old, new = ([*map(printer.statement, t.bound_symbols), _result(printer, t)] for t in (before, after))
        self.runs: list[_Row] = []
        for kind, old_start, old_stop, new_start, new_stop in difflib.SequenceMatcher(
            None, old, new
        ).get_opcodes():
            removed, added = old[old_start:old_stop], new[new_start:new_stop]
            self.runs += [(" ", added)] if kind == "equal" else [("-", removed), ("+", added)]

    @property
    def note(self) -> str:
        removed, added = (sum(len(lines) for mark, lines in self.runs if mark == sign) for sign in "-+")
        return f"{plural(removed, 'line')} removed, {added} added"

    def _rows(self) -> list[_Row]:
        """One line a row, except that the middle of a long unchanged run is one row."""
        rows: list[_Row] = []
        for mark, lines in self.runs:
            parts = [[text] for text in lines]
            if mark == " " and len(lines) > 2 * _CONTEXT + 2:
                parts[_CONTEXT:-_CONTEXT] = [lines[_CONTEXT:-_CONTEXT]]
            rows += [(mark, part) for part in parts]
        return rows

    def __repr__(self) -> str:
        return "\n".join([f"# {self.title}: {self.note}", *_as_text(self._rows())])

    def code(self, listing: Listing) -> str:
        def rich(mark: str, lines: list[str]) -> str:
            if len(lines) == 1:
                return line(f"{mark} {listing.code(lines[0])}", _MARKS[mark])
            hidden = "\n".join(f"    {text}" for text in lines)
            return fold(span("comment", f"# {len(lines)} unchanged"), escape(hidden))

        body = listing.in_stretches(self._rows(), "rows", lambda rows: "".join(starmap(rich, rows)), _as_text)
        return f'<div class="tc-code">{body}</div>'

    def html(self) -> str:
        return heading(self.title, self.note) + self.code(Listing())


def _as_text(rows: Sequence[_Row]) -> list[str]:
    return [
        f"{mark} {lines[0]}" if len(lines) == 1 else f"  # {len(lines)} unchanged" for mark, lines in rows
    ]


def _result(printer: Printer, trace: Trace) -> str:
    return f"return {printer.value(trace.output)}"


def diff(before: Trace, after: Trace) -> Difference:
    """The statements that differ between two traces, such as neighbours in `last_traces`."""
    if not isinstance(before, Trace) or not isinstance(after, Trace):
        raise TypeError(f"diff takes two traces, not {type(before).__name__} and {type(after).__name__}")
    return Difference(before, after)
