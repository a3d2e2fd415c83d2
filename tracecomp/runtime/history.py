"""The traces of a jitted function's latest call."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from tracecomp.ir import Trace
from tracecomp.runtime.api import jitted_function
from tracecomp.runtime.function import Stats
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
    saved = tuple(dict.fromkeys(proxy for node in program.nodes for proxy in node.saved))
    traces = list(entry.history)
    for name, parts in _by_pass(histories):
        bsyms = [bsym for part in parts for bsym in part.bound_symbols if bsym.sym is not DELETE]
        saves = saved and all(
            type(part.output[0]) is tuple for part, p in zip(parts, program.parts) if p.node
        )
        trace = whole.replace(
            name=name, bound_symbols=bsyms, output=(whole.output, saved) if saves else whole.output
        )
        traces.append(free_after_last_use(trace) if name == _LAST_PASS else trace)
    return traces


def last_backward_traces(fn: Any) -> list[Trace]:
    """The backward that ran last, or else the usual one, after each pass. Empty if there is no backward."""
    histories = []
    for node in reversed(last_entry(fn).program.nodes):
        backward = node.last_backward or node.backwards[node.usual_pattern]
        node.lowered(backward)
        histories.append(backward.history)
    if len(histories) < 2:
        return list(histories[0]) if histories else []
    traces = []
    for name, parts in _by_pass(histories):
        bsyms = [bsym for part in parts for bsym in part.bound_symbols if bsym.sym is not DELETE]
        labels = {arg: part.labels.get(arg, "") for part in parts for arg in part.args}
        output = tuple(part.output for part in parts)
        trace = parts[0].replace(
            name=name, args=list(labels), labels=labels, bound_symbols=bsyms, output=output
        )
        traces.append(free_after_last_use(trace) if name == _LAST_PASS else trace)
    return traces


_LAST_PASS = "free after last use"


def _by_pass(histories: Sequence[Sequence[Trace]]) -> list[tuple[str, list[Trace]]]:
    """For each pass, every part as it stood then, whether or not that pass changed it."""
    names: list[str] = []
    for history in histories:
        place = 0
        for trace in history:
            if trace.name and trace.name not in names:
                names.insert(place, trace.name)
            place = names.index(trace.name) + 1 if trace.name else place
    current = [history[0] for history in histories]
    table = []
    for name in names:
        current = [
            next((t for t in history if t.name == name), now) for history, now in zip(histories, current)
        ]
        table.append((name, current))
    return table
