"""Stops making traces of a call that never comes twice. The modules under it may well settle."""

import statistics
from collections.abc import Iterable
from typing import Any

from tracecomp.runtime.options import Options
from tracecomp.runtime.pipeline import Entry
from tracecomp.runtime.shortfalls import RETRACES_TO_WARN, Fallback, with_parameter_names

FREE_TRACES = RETRACES_TO_WARN + 1
FREE_TRACES_OF_A_CHILD = 4
EAGER_CALLS_BEFORE_A_RETRY = 32


def unsettled(function: Any, is_child: bool) -> Fallback | None:
    """Why a jitted function gets no new trace just now.

    Beyond its free ones, it earns one with each cache hit, and one whenever its eager calls have doubled.
    """
    counts, retraces = function.counts, function.retraces
    earned = counts.cache_hits + (counts.eager_calls // EAGER_CALLS_BEFORE_A_RETRY).bit_length()
    if 1 + len(retraces) < earned + (FREE_TRACES_OF_A_CHILD if is_child else FREE_TRACES):
        return None
    entries = (entry for variants in list(function.variants.values()) for entry in variants.entries)
    if _asks_for_every_trace(function.options) or not (is_child or _call_modules(entries)):
        return None
    subject = statistics.mode(retrace.subject for retrace in retraces)
    cause = with_parameter_names(subject, function.__wrapped__)
    return Fallback(f"each call needs a new trace, mostly for {cause}", "See explain() for what changes")


def _asks_for_every_trace(options: Options) -> bool:
    static = options.dynamic is False or options.memory_budget is not None
    return static or options.fallback == "error" or bool(options.transforms)


def _call_modules(entries: Iterable[Entry]) -> bool:
    return any(bsym.module_path for entry in entries for bsym in entry.recording.trace.bound_symbols)
