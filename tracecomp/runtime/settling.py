"""Decides whether a function gets another trace. One that never comes twice does not pay."""

import functools
import inspect
import re
import reprlib
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tracecomp.ir import Trace
from tracecomp.ir.sizes import hint
from tracecomp.runtime.cache import Miss, Stats, Variants
from tracecomp.runtime.call_mode import CallMode
from tracecomp.runtime.observe import does_work
from tracecomp.runtime.options import Options
from tracecomp.runtime.pipeline import Entry
from tracecomp.runtime.shortfalls import Fallback, FallbackLog, RetraceWarning, warn

MAX_TRACES = 64
MAX_TRACES_FOR_VALUES = 12  # with equal guards on everything but the values in tensors
MAX_FAILED_REHEARSALS = 16
RETRACES_TO_WARN = 8  # for one and the same cause
FREE_TRACES = RETRACES_TO_WARN + 1
FREE_TRACES_OF_A_CHILD = 4
EAGER_CALLS_BEFORE_A_RETRY = 32
CALLS_BEFORE_JUDGING = 32
FEW_OPERATORS, SMALL_BYTES = 8, 2**16


class Retrace(NamedTuple):
    """Why a call was recorded again."""

    subject: str  # what failed its guard
    text: str
    values: Sequence[Any] = ()  # the old one and the new one, if they are known

    def advice(self) -> str:
        change = ", as from {} to {}".format(*map(reprlib.repr, self.values)) if self.values else ""
        if self.values and all(type(value) in (int, float, tuple) for value in self.values):
            return f"{change}. See explain() for the line that needs its exact value."
        return f"{change}. Use it outside the jitted function, or in a part marked with tracecomp.disable."


@dataclass
class Policy:
    fn: Callable[..., Any]
    options: Options
    counts: Stats
    variants: dict[Any, Variants]
    is_child: bool
    traces: int = 0
    failures: int = 0  # of rehearsals
    retraces: list[Retrace] = field(default_factory=list)  # one for each trace after the first

    def objection(self, mode: CallMode, misses: Sequence[Miss], earlier: FallbackLog) -> Fallback | None:
        """Why a call that fits no trace gets no new one."""
        by_value = [miss for miss in misses if miss.by_value]
        if len(by_value) >= MAX_TRACES_FOR_VALUES:
            entry, subject, _ = by_value[0]
            why = Fallback(f"it keeps reading new values out of tensors: {subject}", "Keep them in tensors")
            self.variants[mode].retire([miss.entry for miss in by_value], entry.prologue, why)
            return why
        if self.traces >= MAX_TRACES:
            reason = f"it has {MAX_TRACES} traces already, and none fits"
            return Fallback(reason, "See explain() for what keeps changing")
        # A checkpoint must find its block run in the same way both times.
        if not mode.saved_tensor_hooks and self._is_unsettled():
            cause = self._with_parameter_names(statistics.mode(each.subject for each in self.retraces))
            reason = f"each call needs a new trace, mostly for {cause}"
            return Fallback(reason, "See explain() for what changes")
        if self.failures >= MAX_FAILED_REHEARSALS:
            return next(reversed(earlier.calls), Fallback("recording it keeps failing", "See explain()"))
        return None

    def _is_unsettled(self) -> bool:
        """Beyond its free traces, it earns one with each cache hit, and one when its eager calls double."""
        counts, options = self.counts, self.options
        earned = counts.cache_hits + (counts.eager_calls // EAGER_CALLS_BEFORE_A_RETRY).bit_length()
        if self.traces < earned + (FREE_TRACES_OF_A_CHILD if self.is_child else FREE_TRACES):
            return False
        is_static = options.dynamic is False or options.memory_budget is not None
        if is_static or options.fallback == "error" or options.transforms:  # These ask for every trace.
            return False
        return self.is_child or any(b.module_path for trace in self._recorded() for b in trace.bound_symbols)

    def note_trace(self, name: str, entry: Entry, misses: Sequence[Miss]) -> None:
        self.traces += 1
        if self.traces == 1:
            return
        self.retraces.append(retrace := _retrace(misses, entry))
        if sum(each.subject == retrace.subject for each in self.retraces) == RETRACES_TO_WARN:
            cause = self._with_parameter_names(retrace.text) + retrace.advice()
            warn(f"{name} has been compiled {self.traces} times, since {cause}", RetraceWarning)

    @functools.cached_property
    def is_trivial(self) -> bool:
        """Whether it has only been a few operators on small tensors. Guards and a node cost more."""
        if self.options.transforms or self.options.executors is not None or self.counts.eager_calls:
            return False
        return all(
            sum(does_work(leaf) for bsym in trace.bound_symbols for leaf in bsym.leaves()) <= FEW_OPERATORS
            and all(hint(proxy.nbytes) <= SMALL_BYTES for proxy in (*trace.args, *trace.outputs))
            for trace in self._recorded()
        )

    def _recorded(self) -> list[Trace]:
        return [entry.recording.trace for each in list(self.variants.values()) for entry in each.entries]

    def _with_parameter_names(self, text: str) -> str:
        """Writes `label` for `args[1]` and for `kwargs['label']`."""
        try:
            parameters = inspect.signature(self.fn).parameters.values()
        except ValueError:  # It is written in C.
            return text
        names = {str(at): p.name for at, p in enumerate(parameters) if p.kind < p.VAR_POSITIONAL}
        text = re.sub(r"\bargs\[(\d+)\]", lambda found: names.get(found[1], found[0]), text)
        return re.sub(r"\bkwargs\['(\w+)'\]", r"\1", text)


def _retrace(misses: Sequence[Miss], new: Entry) -> Retrace:
    if not misses:
        return Retrace("modes", "torch's modes changed")
    old, subject, by_value = max(misses, key=lambda miss: miss.by_value)
    if by_value:  # The text ends with the value, which is another each time.
        return Retrace(subject.partition(" no longer ")[0], subject)
    values = [entry.recording.seen[subject] for entry in (old, new) if subject in entry.recording.seen]
    return Retrace(subject.rpartition(", for ")[2], f"{subject} changed", values if len(values) == 2 else ())
