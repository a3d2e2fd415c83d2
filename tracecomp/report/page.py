"""All views of a function on one page."""

from collections.abc import Sequence
from typing import Any

from tracecomp.ir import Trace
from tracecomp.report.difference import Difference
from tracecomp.report.explanation import explain
from tracecomp.report.listing import Listing, trace_note
from tracecomp.report.markup import View, escape, fold, span
from tracecomp.report.memory import memory_plot
from tracecomp.report.picture import dataflow
from tracecomp.runtime.api import jitted_function
from tracecomp.runtime.history import last_backward_traces, last_prologue_traces, last_traces


def _brief_listing() -> Listing:
    """A page holds dozens of traces, and would take long to load if all were highlighted to their end."""
    return Listing(budget=8_000, always_folds=False)


class Overview(View):
    def __init__(self, fn: Any) -> None:
        function = jitted_function(fn)
        self.title, self.sections = f"tracecomp: {function.name}", {"Explanation": explain(fn).html()}
        if function.last_entry is None:
            return
        self.sections |= {"Live memory": memory_plot(fn).html(), "Dataflow": dataflow(fn).html()}
        for name, traces in (("Forward", last_traces(fn)), ("Backward", last_backward_traces(fn))):
            if traces:
                self.sections[name] = _passes(traces)
        self.sections["Guards"] = _brief_listing().trace(last_prologue_traces(fn)[-1])

    def html(self) -> str:
        return "".join(
            fold(name, body, "section", is_open=name in ("Explanation", "Live memory"))
            for name, body in self.sections.items()
        )


def _passes(traces: Sequence[Trace]) -> str:
    parts = []
    for place, trace in enumerate(traces):
        is_last = place == len(traces) - 1
        body = (Listing() if is_last else _brief_listing()).trace(trace)
        if place:
            change = Difference(traces[place - 1], trace)
            summary = f"what it changed {span('note', change.note)}"
            body = fold(summary, change.code(_brief_listing()), "change") + body
        summary = f"after <b>{escape(trace.name)}</b> {span('note', trace_note(trace))}"
        parts.append(fold(summary, body, "pass", is_open=is_last))
    return "".join(parts)


def overview(fn: Any) -> Overview:
    """The explanation, the memory plot, the dataflow picture, and every trace with what its pass changed."""
    return Overview(fn)
