"""What one pass did: the difference between two traces."""

import difflib

from tracecomp.ir import Trace
from tracecomp.ir.printer import Printer
from tracecomp.report.listing import Listing, in_stretches, line
from tracecomp.report.markup import View, escape, fold, heading, plural, span

_CONTEXT = 2
_MARKS = {" ": "", "-": "removed", "+": "added"}


class Difference(View):
    def __init__(self, before: Trace, after: Trace) -> None:
        self.title = f"{before.name} → {after.name}"
        printer = Printer()  # One for both, so that equal symbols get equal names.
        old, new = ([*map(printer.statement, t.bound_symbols), _result(printer, t)] for t in (before, after))
        self.runs: list[tuple[str, list[str]]] = []  # a mark, and the lines that have it
        for kind, old_start, old_stop, new_start, new_stop in difflib.SequenceMatcher(
            None, old, new
        ).get_opcodes():
            removed, added = old[old_start:old_stop], new[new_start:new_stop]
            self.runs += [(" ", added)] if kind == "equal" else [("-", removed), ("+", added)]

    @property
    def note(self) -> str:
        removed, added = (sum(len(lines) for mark, lines in self.runs if mark == sign) for sign in "-+")
        return f"{plural(removed, 'line')} removed, {added} added"

    def _rows(self) -> list[tuple[str, list[str]]]:
        """One line a row, except that a long unchanged run is one row."""
        rows = []
        for mark, lines in self.runs:
            long = mark == " " and len(lines) > 2 * _CONTEXT + 2
            head, hidden, tail = (
                (lines[:_CONTEXT], lines[_CONTEXT:-_CONTEXT], lines[-_CONTEXT:]) if long else (lines, [], [])
            )
            rows += [
                (mark, part)
                for part in (*([text] for text in head), hidden, *([text] for text in tail))
                if part
            ]
        return rows

    def __repr__(self) -> str:
        rows = [
            f"{mark} {lines[0]}" if len(lines) == 1 else f"  # {len(lines)} unchanged"
            for mark, lines in self._rows()
        ]
        return "\n".join([f"# {self.title}: {self.note}", *rows])

    def code(self, listing: Listing) -> str:
        rows = [
            line(f"{mark} {listing.code(lines[0])}", _MARKS[mark])
            if len(lines) == 1
            else fold(
                span("comment", f"# {len(lines)} unchanged"),
                escape("\n".join(f"    {text}" for text in lines)),
            )
            for mark, lines in self._rows()
        ]
        return f'<div class="tc-code">{in_stretches(rows, "lines")}</div>'

    def html(self) -> str:
        return heading(self.title, self.note) + self.code(Listing())


def _result(printer: Printer, trace: Trace) -> str:
    return f"return {printer.value(trace.output)}"


def diff(before: Trace, after: Trace) -> Difference:
    """The statements that differ between two traces, such as neighbours in `last_traces`."""
    if not isinstance(before, Trace) or not isinstance(after, Trace):
        raise TypeError(f"diff takes two traces, not {type(before).__name__} and {type(after).__name__}")
    return Difference(before, after)
