"""The dataflow picture: a box for each kernel and library call, in the order in which they run."""

from collections.abc import Container
from typing import Any, NamedTuple

from tracecomp.ir import Proxy, Trace, Uses
from tracecomp.report import steps
from tracecomp.report.markup import View, escape, fold, heading, legend, plural, size_text
from tracecomp.report.outline import Block, by_module
from tracecomp.runtime.api import last_entry
from tracecomp.runtime.observe import does_work
from tracecomp.transforms.ownership import Bases

_ROW, _BOX_HEIGHT, _BOX_WIDTH, _LANE = 54, 40, 440, 9  # pixels
_CHARACTER = 7.3
_MOST_LANES = 24  # Further edges share the outermost.
_ROWS_PER_PAGE = 100
_ROWS_IN_ONE_PIECE = 40  # A longer module folds by the modules in it.
_VALUES_SHOWN = 3


class _Edge(NamedTuple):
    start: int
    stop: int
    lane: int  # 0 goes straight down to the next box


class _Graph:
    def __init__(self, trace: Trace, saved: Container[Proxy]) -> None:
        """`saved` knows tensors by the value whose memory they show."""
        self.trace, self.saved = trace, saved
        self.base, self.arguments = Bases(trace.bound_symbols), set(trace.args)
        self.boxes = [bsym for bsym in trace.bound_symbols if does_work(bsym)]
        self.edges = self._route()
        self.left = 16 + _LANE * max((edge.lane for edge in self.edges), default=0)

    def _route(self) -> list[_Edge]:
        """All edges from one box share a lane, which is free again after the last of them."""
        uses = Uses(self.boxes, resolve=lambda proxies: map(self.base, proxies))
        edges, busy_until = [], [0] * _MOST_LANES
        for row, bsym in enumerate(self.boxes):
            stops = sorted({stop for proxy in bsym.outputs for stop in uses.read_at.get(proxy, ())})
            lane = next((at for at, end in enumerate(busy_until) if end <= row), _MOST_LANES - 1)
            edges += [_Edge(row, stop, 0 if stop == row + 1 else lane + 1) for stop in stops]
            busy_until[lane] = max([busy_until[lane], *(stop for stop in stops if stop > row + 1)])
        return edges

    def html(self, direction: str) -> str:
        def describe(block: Block) -> tuple[str, bool]:
            return plural(len(block.places), "step"), bool(block.copies or block.places[_ROWS_IN_ONE_PIECE:])

        folds = by_module(self.boxes, self._pages, describe, _ROWS_IN_ONE_PIECE)
        return heading(direction, plural(len(self.boxes), "step")) + folds

    def _pages(self, rows: range) -> str:
        pages = [rows[at : at + _ROWS_PER_PAGE] for at in range(0, len(rows), _ROWS_PER_PAGE)]
        if len(pages) < 2:
            return "".join(map(self._page, pages))
        title = f"steps {{}} to {{}} of {len(self.boxes)}".format
        folds = (fold(title(p.start + 1, p.stop), self._page(p), is_open=p is pages[0]) for p in pages)
        return "".join(folds)

    def _page(self, rows: range) -> str:
        edges = [edge for edge in self.edges if edge.start < rows.stop and edge.stop >= rows.start]
        width, height = self.left + _BOX_WIDTH + 560, len(rows) * _ROW + 10
        shapes = "".join([*map(self._edge, edges), *map(self._box, rows)])
        size = f'width="{width}" height="{height}" viewBox="0 {rows.start * _ROW - 10} {width} {height}"'
        return f'<div class="tc-picture"><svg {size} role="img" aria-label="dataflow">{shapes}</svg></div>'

    def _edge(self, edge: _Edge) -> str:
        top, bottom = edge.start * _ROW, edge.stop * _ROW
        if not edge.lane:
            path = f"M{self.left + 40} {top + _BOX_HEIGHT}V{bottom - 1}m-3 -5l3 5l3 -5"
        else:
            x = self.left - 3 - _LANE * edge.lane
            path = f"M{self.left} {top + 28}H{x + 5}q-5 0 -5 5V{bottom + 7}q0 5 5 5"
            path += f"H{self.left - 1}m-5 -3l5 3l-5 3"
        return f'<path class="tc-edge" d="{path}"/>'

    def _box(self, row: int) -> str:
        bsym, x, y = self.boxes[row], self.left, row * _ROW
        fused = bsym.sym.is_fusion
        operations, where = steps.operations(bsym), steps.places(bsym.subsymbols if fused else [bsym], most=3)
        detail = f"{len(operations)} fused: {' '.join(operations)}" if fused else ""
        room = int((_BOX_WIDTH - 16) / _CHARACTER)
        name = _clip(repr(bsym.sym), room)
        module, module_room = bsym.module_path, room - len(name) - 2
        module = _clip(module[::-1], module_room)[::-1]  # Its end says most.
        corner = module or _clip(where, module_room) * fused
        parts = [
            f"<title>{escape(bsym)}\n{escape(detail)}\n{escape(where)}</title>",
            f'<rect class="tc-{"fused" if fused else "library"}" x="{x}" y="{y}" width="{_BOX_WIDTH}" '
            f'height="{_BOX_HEIGHT}" rx="6"/>',
            _text(x + 8, y + 16, name, 'font-weight="600"'),
            _text(x + 8, y + 33, _clip(detail or where, room), 'class="tc-note"'),
            _text(x + _BOX_WIDTH - 8, y + 16, corner, 'class="tc-note" text-anchor="end"'),
        ]
        read = [proxy for proxy in dict.fromkeys(map(self.base, bsym.inputs)) if proxy in self.arguments]
        parts += self._values("makes", bsym.outputs, y + 15) + self._values("reads", read, y + 34)
        return f"<g>{''.join(parts)}</g>"

    def _values(self, verb: str, proxies: list[Proxy], y: int) -> list[str]:
        if not proxies:
            return []
        x: float = self.left + _BOX_WIDTH + 12
        parts = [_text(x, y, verb, 'class="tc-note"')]
        x += (len(verb) + 1.5) * _CHARACTER
        ordered = sorted(proxies, key=lambda proxy: proxy not in self.saved)
        for place, proxy in enumerate(ordered):
            path = self.trace.labels.get(proxy, "") if verb == "reads" else ""
            label = path if path not in ("", "saved") else repr(proxy)
            label = label if len(label) <= 30 else f"…{label[-29:]}"
            if place == _VALUES_SHOWN or x + len(label) * _CHARACTER > self.left + _BOX_WIDTH + 520:
                return [*parts, _text(x, y, f"+{len(ordered) - place}", 'class="tc-note"')]
            width = (len(label) + 1) * _CHARACTER
            if proxy in self.saved:
                corner = f'x="{x - 4:.0f}" y="{y - 12}"'
                parts.append(f'<rect class="tc-kept" {corner} width="{width:.0f}" height="16" rx="4"/>')
            parts.append(_text(x, y, label))
            x += width + 6
        return parts


def _clip(text: str, room: int) -> str:
    return text if len(text) <= room else f"{text[: max(room - 1, 0)]}…"


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y}" {attributes}>{escape(text)}</text>' if text else ""


def dataflow(fn: Any) -> View:
    """A picture of the latest compiled call, with its fused regions and saved tensors marked."""
    traces, entry = steps.final_traces(fn), last_entry(fn)
    base, arguments = Bases(traces["forward"].bound_symbols), entry.recording.trace.labels
    made = {proxy: base(proxy) for proxy in entry.program.saved if base(proxy) not in arguments}
    kept = f"saved for backward, {size_text(sum(map(steps.footprint, set(made.values()))))}"
    body = legend(fused="fused kernel", library="library call", kept=kept)
    body += _Graph(traces["forward"], set(made.values())).html("forward")
    if "backward" in traces:
        paths = {proxy: arguments[base(proxy)] for proxy in entry.program.saved if proxy not in made}
        body += _Graph(traces["backward"].replace(labels=paths), made).html("backward")
    return View("dataflow", body)
