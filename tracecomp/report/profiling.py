"""`profile`: time, bytes and bandwidth for each kernel and library call."""

import collections
import linecache
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from tracecomp.ir import BoundSymbol, SourceLine, Trace
from tracecomp.ir.proxy import tensors_in
from tracecomp.report import steps
from tracecomp.report.markup import Report, Table, grouped, plural, size_text
from tracecomp.report.outline import module_table, totals
from tracecomp.report.watching import Spectator
from tracecomp.runtime.api import jitted_function, last_traces

_REPEATS = 5
_COST = "time", "share", "bytes", "bandwidth"


class Measurement(NamedTuple):
    """The uses of one kernel or library call, for one line of one module."""

    direction: str
    name: str
    source: SourceLine | None
    calls: int
    seconds: float
    nbytes: int  # of its inputs and outputs, each counted once
    module_path: str = ""


def _total(rows: list[Measurement]) -> Measurement:
    calls, seconds, nbytes = map(sum, zip(*(row[3:6] for row in rows)))
    return rows[0]._replace(calls=calls, seconds=seconds, nbytes=nbytes)


class Profile(Report):
    """`modules` has each module's seconds in "forward" and "backward", with those of the modules in it."""

    def __init__(self, name: str, rows: list[Measurement], recorded: Trace) -> None:
        self.rows, self.seconds = sorted(rows, key=lambda row: -row.seconds), sum(row.seconds for row in rows)
        self.modules = totals((row.module_path, row.direction, row.seconds) for row in rows)
        by_line = [
            (*cost, steps.place(r.source), linecache.getline(*r.source).strip()[:80] if r.source else "")
            for r, *cost in self._costs(lambda row: row.source)
        ]
        by_kernel = [
            (*cost, r.calls, r.direction, r.name, steps.place(r.source))
            for r, *cost in self._costs(lambda row: row[:3])
        ]
        note = f"{_time_text(self.seconds)} in {plural(sum(row.calls for row in rows), 'call')}"
        tables = module_table(recorded, self.modules, _time_text)
        columns = *_COST, "calls", "in", "name", "line"
        tables.append(Table("Kernels and library calls", columns, by_kernel, note))
        tables.append(Table("Source lines", (*_COST, "line", "code"), by_line))
        super().__init__(f"profile({name})", tables)

    def _costs(self, key: Callable[[Measurement], Any]) -> Iterator[tuple[Any, ...]]:
        """The total of each group, the slowest first, and then its cells."""
        for row in sorted(map(_total, grouped(self.rows, key).values()), key=lambda row: -row.seconds):
            share, bandwidth = row.seconds / self.seconds, row.nbytes / row.seconds / 1e9
            yield row, _time_text(row.seconds), f"{share:.0%}", size_text(row.nbytes), f"{bandwidth:.1f} GB/s"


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
    rows = []
    for (direction, bsym), times in stopwatch.times.items():
        calls = max(len(times) // _REPEATS, 1)  # A checkpointed step runs twice.
        cost = calls, calls * max(min(times), 1e-9), calls * stopwatch.sizes[bsym]
        rows.append(Measurement(direction, repr(bsym.sym), steps.main_source(bsym), *cost, bsym.module_path))
    rows = list(map(_total, grouped(rows, lambda row: (row[:3], row.module_path)).values()))
    return Profile(jitted_function(fn).name, rows, last_traces(fn)[0])
