"""All views of a function on one page."""

import functools
from collections.abc import Sequence
from typing import Any

from tracecomp.ir import Trace
from tracecomp.report.difference import Difference
from tracecomp.report.explanation import explain
from tracecomp.report.listing import Listing, trace_note
from tracecomp.report.markup import View, escape, fold, span
from tracecomp.report.memory import memory_plot
from tracecomp.report.picture import dataflow
from tracecomp.runtime.api import jitted_function, last_backward_traces, last_traces

# A page holds dozens of traces, and would take long to load if all were highlighted to their end.
_brief_listing = functools.partial(Listing, budget=8_000, always_folds=False)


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


def overview(fn: Any) -> View:
    """The explanation, the memory plot, the dataflow picture, and every trace with what its pass changed."""
    function, sections = jitted_function(fn), {"Explanation": explain(fn).html()}
    if function.last_entry is not None:
        sections |= {"Live memory": memory_plot(fn).html(), "Dataflow": dataflow(fn).html()}
        sections |= {"Forward": _passes(last_traces(fn)), "Backward": _passes(last_backward_traces(fn))}
        sections["Guards"] = _brief_listing().trace(function.last_entry.recording.prologue)
    opened = "Explanation", "Live memory"
    folds = (fold(name, body, "section", name in opened) for name, body in sections.items() if body)
    return View(f"tracecomp: {function.name}", "".join(folds))
