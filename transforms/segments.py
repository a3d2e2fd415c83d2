"""Cuts a trace into autograd nodes, where eager mode's graph can be told apart from a single node.

Work shares a node only if it leads to the same outputs. So backward through one output leaves the others'
saved tensors alone, and an output that feeds another passes its gradient on. Between nodes stand operators
that torch's autograd runs itself: those with no gradient rule, views that the caller gets, and writes.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tracecomp.ir import BoundSymbol, Effect, Proxy, Scope, Trace
from tracecomp.ops import boundary, prims
from tracecomp.transforms.dce import live_part
from tracecomp.transforms.flatten import flatten
from tracecomp.transforms.grad import active_values, gradient_inputs, is_unit

# Nothing moves across these. What follows a collective may raise, and other ranks would then wait forever.
_SEEN_OUTSIDE = Effect.COMMUNICATES | Effect.PYTHON


@dataclass(eq=False)
class Segment:
    by_torch: bool
    scope: Scope | None
    stage: int
    reaches: int = 0  # a bit for each output that its gradients come from; 0 while it has none
    bound_symbols: list[BoundSymbol] = field(default_factory=list)
    wrt: dict[Proxy, None] = field(default_factory=dict)  # the inputs that get a gradient


@dataclass
class Dataflow:
    """A trace in the units that autodiff sees, and where its gradients flow."""

    trace: Trace
    reaches: dict[Proxy, int]  # for each value that gets a gradient, from which outputs
    views: Collection[Proxy]

    @staticmethod
    def of(trace: Trace, wrt: Collection[Proxy], views: Collection[Proxy]) -> "Dataflow":
        def keep_whole(bsym: BoundSymbol) -> bool:
            return is_unit(bsym) or (bsym.sym.aliases and any(proxy in views for proxy in bsym.outputs))

        units = live_part(flatten(trace.bound_symbols, keep_whole), trace.outputs)
        active = active_values(units, wrt)
        ends = [*trace.outputs, *(bsym.args[1] for bsym in units if bsym.sym is prims.copy_)]
        reaches = {end: 1 << place for place, end in enumerate(dict.fromkeys(ends)) if end in active}
        for bsym in reversed(units):
            if bits := _bits(bsym.outputs, reaches):
                reaches.update({p: reaches.get(p, 0) | bits for p in gradient_inputs(bsym) if p in active})
        return Dataflow(trace.replace(bound_symbols=units), reaches, views)

    def runs_by_torch(self, bsym: BoundSymbol) -> bool:
        if bsym.effects & _SEEN_OUTSIDE or any(proxy in self.views for proxy in bsym.outputs):
            return True
        if bsym.sym in boundary.WRITE_STEPS:
            return bool(self.reaches)
        return not bsym.sym.has_gradient_rule and bool(_bits(bsym.outputs, self.reaches))


def _bits(proxies: Sequence[Proxy], reaches: Mapping[Proxy, int]) -> int:
    bits = 0
    for proxy in proxies:
        bits |= reaches.get(proxy, 0)
    return bits


def split(flow: Dataflow, cuts: Collection[int] = ()) -> list[Segment]:
    """Also cuts before each position in `cuts`, which starts a new stage."""
    segments: list[Segment] = []
    home: dict[Proxy, int] = {}
    latest: dict[Any, int] = {}  # by the outputs reached
    stage = floor = last_random = 0
    last_compiled = -1
    for position, bsym in enumerate(flow.trace.bound_symbols):
        stage += position in cuts
        scope = bsym.scope if flow.reaches else None
        if segments and (segments[-1].scope, segments[-1].stage) != (scope, stage):
            floor = len(segments)
        earliest = max([floor, *(home.get(proxy, 0) for proxy in bsym.inputs)])
        if Effect.RANDOM in bsym.effects:
            earliest = max(earliest, last_random)
        if Effect.WRITES in bsym.effects:
            earliest = max(earliest, len(segments) - 1)
        bits, by_torch = _bits(bsym.outputs, flow.reaches), flow.runs_by_torch(bsym)
        place = latest.get(bits, -1)
        if place < earliest and last_compiled >= 0 and not (bits and segments[last_compiled].reaches):
            place = last_compiled
        if by_torch or place < earliest:
            place = len(segments)
            segments.append(Segment(by_torch, scope, stage))
            last_compiled = last_compiled if by_torch else place
        segment = segments[place]
        segment.bound_symbols.append(bsym)
        if bits and not by_torch:
            segment.reaches, latest[bits] = bits, place
            entering = (p for p in gradient_inputs(bsym) if p in flow.reaches and home.get(p) != place)
            segment.wrt.update(dict.fromkeys(entering))
        home.update(dict.fromkeys(bsym.outputs, place))
        if Effect.GUARDS in bsym.effects:  # It may decide a size, which later work reads with no edge.
            floor = max(floor, place)
        if bsym.effects & _SEEN_OUTSIDE:
            floor = len(segments)
        last_random = place if Effect.RANDOM in bsym.effects else last_random
    return segments


def boundaries(
    parts: Sequence[Sequence[BoundSymbol]], results: Sequence[Proxy]
) -> list[tuple[list[Proxy], list[Proxy]]]:
    """The inputs and the outputs of consecutive parts of a trace."""
    needed, found = set(results), []
    for part in reversed(parts):
        made = {proxy: None for bsym in part for proxy in bsym.outputs}
        inputs = list(dict.fromkeys(proxy for bsym in part for proxy in bsym.inputs if proxy not in made))
        found.append((inputs, [proxy for proxy in made if proxy in needed]))
        needed.update(inputs)
    return found[::-1]
