"""Live memory over forward and backward, worked out from the traces."""

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

from tracecomp.ir import BoundSymbol, Proxy, Scope, Trace
from tracecomp.report import steps
from tracecomp.report.markup import View, escape, grouped, heading, legend, plural, size_text
from tracecomp.report.outline import Totals, module_table, totals
from tracecomp.runtime.api import last_entry
from tracecomp.runtime.observe import does_work
from tracecomp.runtime.program import Part
from tracecomp.transforms.ownership import Bases

_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM = 900, 290, 84, 26, 260


class Point(NamedTuple):
    """While one step runs. `live` includes `saved`, and neither counts the call's arguments."""

    direction: str
    step: str
    live: int
    saved: int
    module_path: str = ""


@dataclass
class _Lifetime:
    size: int
    first: int
    last: int
    saved: bool
    is_made: bool  # by its first step


class _Timeline:
    def __init__(self) -> None:
        self.steps: list[tuple[str, BoundSymbol]] = []
        self.lifetimes: list[_Lifetime] = []

    def begin(self, proxy: Proxy, saved: bool = False, is_made: bool = False) -> _Lifetime:
        now = len(self.steps)
        self.lifetimes.append(_Lifetime(steps.footprint(proxy), now, now, saved, is_made))
        return self.lifetimes[-1]

    def run(self, direction: str, trace: Trace, lives: dict[Proxy, _Lifetime]) -> None:
        base = Bases(trace.bound_symbols)
        for bsym in filter(does_work, trace.bound_symbols):
            for proxy in map(base, bsym.inputs):
                if proxy in lives:
                    lives[proxy].last = len(self.steps)
            lives |= {p: self.begin(p, is_made=True) for p in bsym.outputs if base(p) is p}
            self.steps.append((direction, bsym))

    def points(self) -> list[Point]:
        def totals(lifetimes: list[_Lifetime]) -> list[int]:
            changes = [0] * (len(self.steps) + 2)
            for life in lifetimes:
                changes[life.first] += life.size
                changes[life.last + 1] -= life.size
            return list(itertools.accumulate(changes))

        live, saved = totals(self.lifetimes), totals([life for life in self.lifetimes if life.saved])
        return [
            Point(direction, repr(bsym.sym), now, held, bsym.module_path)
            for (direction, bsym), now, held in zip(self.steps, live, saved)
        ]

    def by_module(self, peak: int) -> Totals:
        """A tensor counts for the module that makes it. `peak` is the place of a step."""
        costs = []
        for life in (life for life in self.lifetimes if life.is_made):
            direction, bsym = self.steps[life.first]
            kinds = {f"made in {way}": way == direction for way in ("forward", "backward")}
            kinds |= {"saved": life.saved, "live at the peak": life.first <= peak <= life.last}
            costs += [(bsym.module_path, kind, life.size * holds) for kind, holds in kinds.items()]
        return totals(costs)


def _held_until_backward(part: Part, scopes: dict[Proxy, Scope | None]) -> list[Proxy]:
    """A checkpoint holds its inputs in place of what is saved inside it. Other scopes move that elsewhere."""
    if part.scope is None:
        return part.node.saved if part.node else []
    outside = [proxy for proxy in part.inputs if scopes.get(proxy) is not part.scope]
    return outside if part.scope.name == "checkpoint" else []


def _simulate(fn: Any) -> _Timeline:
    entry, timeline, forward = last_entry(fn), _Timeline(), steps.final_traces(fn)["forward"]
    base, arguments, parts = Bases(forward.bound_symbols), entry.recording.trace.labels, entry.program.parts
    lives: dict[Proxy, _Lifetime] = {}
    timeline.run("forward", forward, lives)
    to_the_end = [lives[base(proxy)] for proxy in entry.history[-1].outputs if base(proxy) in lives]
    in_transit: dict[Proxy, list[_Lifetime]] = {}  # gradients on their way to an earlier node
    scopes = {proxy: part.scope for part in parts for proxy in part.outputs}
    for part in reversed(parts):
        held = {base(proxy) for proxy in _held_until_backward(part, scopes)} & lives.keys()
        arriving = [life for proxy in part.outputs for life in in_transit.pop(proxy, ())]
        for life in (*arriving, *(lives[proxy] for proxy in held)):
            life.last = len(timeline.steps) - 1
        for proxy in held:
            lives[proxy].saved = True
        if part.node is None:
            continue
        trace = part.node.backward_history()[-1]
        local = {
            arg: lives[base(arg)] if base(arg) in held else timeline.begin(arg, arg in set(part.node.saved))
            for arg in trace.args
            if base(arg) not in arguments
        }
        timeline.run("backward", trace, local)
        own = Bases(trace.bound_symbols)
        for proxy, gradient in zip(part.node.wrt, trace.output):
            if gradient is not None and own(gradient) in local:
                waiting = to_the_end if proxy in arguments else in_transit.setdefault(proxy, [])
                waiting.append(local[own(gradient)])
    for life in to_the_end:
        life.last = len(timeline.steps) - 1
    return timeline


class MemoryPlot(View):
    title = "live memory"

    def __init__(self, fn: Any) -> None:
        timeline = _simulate(fn)
        self.points = timeline.points()
        self.peak = max((point.live for point in self.points), default=0)
        self._peak_at = next((at for at, point in enumerate(self.points) if point.live == self.peak), 0)
        self.modules = timeline.by_module(self._peak_at)
        self._tables = module_table(last_entry(fn).recording.trace, self.modules, size_text)

    def __repr__(self) -> str:
        saved = max((point.saved for point in self.points), default=0)
        summary = f"live memory: {size_text(self.peak)} at the peak, {size_text(saved)} saved for backward"
        return "\n\n".join([summary, *(table.text() for table in self._tables)])

    def _x(self, step: float) -> float:
        return round(_LEFT + step * (_WIDTH - _LEFT - 10) / len(self.points), 1)

    def _y(self, size: float) -> float:
        return round(_BOTTOM - size * (_BOTTOM - _TOP) / max(self.peak, 1), 1)

    def _area(self, kind: str, tops: list[int], bottoms: list[int]) -> str:
        there = "".join(f"V{self._y(size)}H{self._x(at + 1)}" for at, size in enumerate(tops))
        back = "".join(f"V{self._y(size)}H{self._x(at)}" for at, size in reversed(list(enumerate(bottoms))))
        return f'<path class="tc-{kind}" d="M{_LEFT} {self._y(bottoms[0])}{there}{back}Z"/>'

    def _axes(self) -> str:
        step = 2 ** max((self.peak // 3).bit_length() - 1, 0)
        parts = [
            f'<path class="tc-grid" d="M{_LEFT} {self._y(size)}H{_WIDTH - 10}"/>'
            f'<text class="tc-note" x="{_LEFT - 6}" y="{self._y(size) + 4}" text-anchor="end">'
            f"{size_text(size)}</text>"
            for size in range(0, self.peak + 1, step)
        ]
        for direction, places in grouped(range(len(self.points)), lambda at: self.points[at][0]).items():
            parts.append(f'<path class="tc-edge" d="M{self._x(places[0])} {_TOP - 4}V{_BOTTOM + 20}"/>')
            parts.append(f'<text x="{self._x(places[0]) + 6}" y="{_BOTTOM + 18}">{direction}</text>')
        return "".join(parts)

    def html(self) -> str:
        if not self.points:
            return heading("The call allocates nothing")
        live, saved = [point.live for point in self.points], [point.saved for point in self.points]
        at, step = self._peak_at, self.points[self._peak_at]
        side = "end" if at > len(live) / 2 else "start"
        module = step.module_path and f" of {step.module_path}"
        label = escape(f"peak {size_text(self.peak)}, in {step.step}{module}")
        shapes = (
            f"{self._axes()}{self._area('fused', live, saved)}{self._area('kept', saved, [0] * len(saved))}"
            f'<circle cx="{self._x(at + 0.5)}" cy="{_TOP}" r="3"/>'
            f'<text x="{self._x(at + 0.5)}" y="{_TOP - 10}" text-anchor="{side}">{label}</text>'
        )
        keys = legend(kept="saved for backward", fused="temporaries, results and gradients")
        frame = f'class="tc-plot" viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{label}"'
        note = f"{plural(len(live), 'step')} from left to right. Arguments and parameters are not counted."
        tables = "".join(table.html() for table in self._tables)
        return f'{keys}<svg {frame}>{shapes}</svg><div class="tc-note">{note}</div>{tables}'


def memory_plot(fn: Any) -> MemoryPlot:
    """The bytes that the latest compiled call holds at each step of forward and backward."""
    return MemoryPlot(fn)
