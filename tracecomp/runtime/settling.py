"""Tells where compiling does not pay: a call that never comes twice, and a child with next to no work."""

import statistics
from typing import Any

from tracecomp.ir import Trace
from tracecomp.ir.sizes import hint
from tracecomp.runtime.observe import does_work
from tracecomp.runtime.options import Options
from tracecomp.runtime.shortfalls import RETRACES_TO_WARN, Fallback, with_parameter_names

FREE_TRACES = RETRACES_TO_WARN + 1
FREE_TRACES_OF_A_CHILD = 4
EAGER_CALLS_BEFORE_A_RETRY = 32
CALLS_BEFORE_JUDGING = 32
FEW_OPERATORS, SMALL_BYTES = 8, 2**16


def unsettled(function: Any, is_child: bool) -> Fallback | None:
    """Why a jitted function gets no new trace just now.

    Beyond its free ones, it earns one with each cache hit, and one whenever its eager calls have doubled.
    """
    counts, retraces = function.counts, function.retraces
    earned = counts.cache_hits + (counts.eager_calls // EAGER_CALLS_BEFORE_A_RETRY).bit_length()
    if 1 + len(retraces) < earned + (FREE_TRACES_OF_A_CHILD if is_child else FREE_TRACES):
        return None
    paths = (bsym.module_path for trace in _traces(function) for bsym in trace.bound_symbols)
    if _asks_for_every_trace(function.options) or not (is_child or any(paths)):
        return None
    subject = statistics.mode(retrace.subject for retrace in retraces)
    cause = with_parameter_names(subject, function.__wrapped__)
    return Fallback(f"each call needs a new trace, mostly for {cause}", "See explain() for what changes")


def is_trivial(child: Any) -> bool:
    """Whether it has only been a few operators on small tensors. Guards and a node cost more than that."""
    if child.options.transforms or child.options.executors is not None or child.counts.eager_calls:
        return False
    return all(
        sum(does_work(leaf) for bsym in trace.bound_symbols for leaf in bsym.leaves()) <= FEW_OPERATORS
        and all(hint(proxy.nbytes) <= SMALL_BYTES for proxy in (*trace.args, *trace.outputs))
        for trace in _traces(child)
    )


def _asks_for_every_trace(options: Options) -> bool:
    static = options.dynamic is False or options.memory_budget is not None
    return static or options.fallback == "error" or bool(options.transforms)


def _traces(function: Any) -> list[Trace]:
    return [entry.recording.trace for each in list(function.variants.values()) for entry in each.entries]
