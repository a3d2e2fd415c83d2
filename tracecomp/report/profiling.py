"""`profile`: time, bytes and bandwidth for each kernel and library call."""

import collections
import linecache
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tracecomp.ir import BoundSymbol, SourceLine, Trace
from tracecomp.ir.proxy import tensors_in
from tracecomp.report import steps
from tracecomp.report.markup import plural, size_text
from tracecomp.report.outline import module_table, totals
from tracecomp.report.tables import Report, Table, grouped
from tracecomp.report.watching import Spectator
from tracecomp.runtime.api import jitted_function
from tracecomp.runtime.history import last_traces

_REPEATS = 5


class Measurement(NamedTuple):
    """The uses of one kernel or library call, for one line of one module."""

    direction: str
    name: str
    source: SourceLine | None
    calls: int
    seconds: float
    nbytes: int  # of its inputs and outputs, each counted once
    module_path: str = ""


class Profile(Report):
    """`modules` has each module's seconds in "forward" and "backward", with those of the modules in it."""

    def __init__(self, name: str, rows: list[Measurement], recorded: Trace) -> None:
        self.rows, self.seconds = sorted(rows, key=lambda row: -row.seconds), sum(row.seconds for row in rows)
        self.modules = totals((row.module_path, row.direction, row.seconds) for row in rows)
        by_module = module_table(recorded, self.modules, _time_text)
        super().__init__(f"profile({name})", [*by_module, *self._by_kernel_and_line()])

    def _grouped(self, key: Callable[[Measurement], Any]) -> list[tuple[Any, list[Measurement]]]:
        return sorted(grouped(self.rows, key).items(), key=lambda pair: -sum(row.seconds for row in pair[1]))

    def _cost(self, rows: list[Measurement]) -> tuple[str, ...]:
        seconds, size = sum(row.seconds for row in rows), sum(row.nbytes for row in rows)
        share, bandwidth = seconds / self.seconds, size / seconds / 1e9
        return _time_text(seconds), f"{share:.0%}", size_text(size), f"{bandwidth:.1f} GB/s"

    def _by_kernel_and_line(self) -> list[Table]:
        by_line = [
            (*self._cost(rows), steps.place(line), linecache.getline(*line).strip()[:80] if line else "")
            for line, rows in self._grouped(lambda row: row.source)
        ]
        by_kernel = [
            (*self._cost(rows), sum(row.calls for row in rows), direction, name, steps.place(source))
            for (direction, name, source), rows in self._grouped(lambda row: row[:3])
        ]
        note = f"{_time_text(self.seconds)} in {plural(sum(row.calls for row in self.rows), 'call')}"
        cost = ("time", "share", "bytes", "bandwidth")
        return [
            Table("Kernels and library calls", (*cost, "calls", "in", "name", "line"), by_kernel, note),
            Table("Source lines", (*cost, "line", "code"), by_line),
        ]


def _time_text(seconds: float) -> str:
    return f"{seconds * 1e6:.0f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


class _Stopwatch(Spectator):
    def __init__(self) -> None:
        super().__init__()
        self.times: dict[tuple[str, BoundSymbol], list[float]] = collections.defaultdict(list)
        self.sizes: dict[BoundSymbol, int] = {}

    def step(self, direction: str, bsym: BoundSymbol, /, *args: Any, **kwargs: Any) -> Any:
        devices = {proxy.device for proxy in (*bsym.inputs, *bsym.outputs) if proxy.device.type == "cuda"}
        start = _time_when_idle(devices)
        result = bsym.sym.fn(*args, **kwargs)
        self.times[direction, bsym].append(_time_when_idle(devices) - start)
        tensors = {id(tensor): tensor for tensor in tensors_in((args, kwargs, result))}.values()
        self.sizes[bsym] = sum(steps.bytes_spanned(t.shape, t.stride(), t.dtype) for t in tensors)
        return result


def _time_when_idle(devices: set[torch.device]) -> float:
    for device in devices:
        torch.cuda.synchronize(device)
    return time.perf_counter()


def profile(fn: Any, /, *args: Any, **kwargs: Any) -> Profile:
    """Calls `fn` six times, each with a backward if it has one, and keeps the best time of each step."""
    _Stopwatch().watch(fn, args, kwargs)
    stopwatch = _Stopwatch()
    for _ in range(_REPEATS):
        stopwatch.watch(fn, args, kwargs)
    groups: dict[tuple[Any, ...], list[tuple[float, int]]] = collections.defaultdict(list)
    for (direction, bsym), times in stopwatch.times.items():
        calls = max(len(times) // _REPEATS, 1)  # A checkpointed step runs twice.
        key = direction, repr(bsym.sym), steps.main_source(bsym), bsym.module_path
        groups[key] += [(max(min(times), 1e-9), stopwatch.sizes[bsym])] * calls
    rows = [
        Measurement(
            direction, name, source, len(uses), sum(t for t, _ in uses), sum(n for _, n in uses), path
        )
        for (direction, name, source, path), uses in groups.items()
    ]
    return Profile(jitted_function(fn).name, rows, last_traces(fn)[0])
