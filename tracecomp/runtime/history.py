"""The traces of a jitted function's latest call."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from tracecomp.ir import Trace
from tracecomp.runtime.api import jitted_function
from tracecomp.runtime.cache import Stats
from tracecomp.runtime.pipeline import Entry
from tracecomp.transforms.cleanup import DELETE, free_after_last_use


def stats(fn: Any) -> Stats:
    """Counts of calls, as of now."""
    function = jitted_function(fn)
    return dataclasses.replace(function.counts, kernels_built=function.log.kernels_built)


def last_entry(fn: Any) -> Entry:
    function = jitted_function(fn)
    if function.last_entry is None:
        cause = "has only run eagerly; see explain()" if function.counts.calls else "has not been called yet"
        raise RuntimeError(f"there is no trace: {function!r} {cause}")
    return function.last_entry


def last_prologue_traces(fn: Any) -> list[Trace]:
    """The guards that the latest compiled call passed."""
    return [last_entry(fn).recording.prologue]


def last_linked_trace(fn: Any) -> Trace:
    """All that the latest compiled call ran between its guards and its result. It prints with its parts."""
    return last_entry(fn).linked


def last_traces(fn: Any) -> list[Trace]:
    """The forward after each pass. Where a call is several autograd nodes, they are shown as one trace."""
    entry = last_entry(fn)
    program, whole = entry.program, entry.history[-1]
    if len(program.parts) == 1 and program.parts[0].history:
        return [*entry.history, *program.parts[0].history]
    histories = [
        p.history or [whole.replace(bound_symbols=p.segment.bound_symbols, name="")] for p in program.parts
    ]

    def joined(parts: list[Trace]) -> Trace:
        saves = all(type(part.output[0]) is tuple for part, p in zip(parts, program.parts) if p.node)
        return whole.replace(output=(whole.output, program.saved)) if saves and program.saved else whole

    return [*entry.history, *_by_pass(histories, joined)]


def last_backward_traces(fn: Any) -> list[Trace]:
    """The backward that ran last, or else the usual one, after each pass. Empty if there is no backward."""
    histories = [node.backward_history() for node in reversed(last_entry(fn).program.nodes)]

    def joined(parts: list[Trace]) -> Trace:
        labels = {arg: part.labels.get(arg, "") for part in parts for arg in part.args}
        return parts[0].replace(args=list(labels), labels=labels, output=tuple(part.output for part in parts))

    return list(histories[0]) if len(histories) == 1 else _by_pass(histories, joined)


def _by_pass(histories: Sequence[Sequence[Trace]], joined: Callable[[list[Trace]], Trace]) -> list[Trace]:
    """For each pass, the steps of all parts as they stood then. `joined` gives the arguments and results."""
    names: list[str] = []
    for history in histories:
        place = 0
        for name in (trace.name for trace in history if trace.name):
            if name not in names:
                names.insert(place, name)
            place = names.index(name) + 1
    parts, traces = [history[0] for history in histories], []
    for name in names:
        parts = [next((t for t in history if t.name == name), now) for history, now in zip(histories, parts)]
        bsyms = [bsym for part in parts for bsym in part.bound_symbols if bsym.sym is not DELETE]
        trace = joined(parts).replace(name=name, bound_symbols=bsyms)
        traces.append(free_after_last_use(trace) if name == "free after last use" else trace)
    return traces
