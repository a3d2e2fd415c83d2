"""Passes for traces in which a Python loop, such as a recurrent cell's, has repeated a few small steps."""

import collections
import dataclasses
from collections.abc import Sequence

import torch

from tracecomp.ir import BoundSymbol, Effect, Kind, Proxy, Symbol, Trace, Uses
from tracecomp.ir.sizes import hint
from tracecomp.ops import lang, linalg, prims
from tracecomp.transforms.library_calls import rewritten

_LEAST_PRODUCTS, _MOST_PRODUCTS = 4, 16  # that become one; all of their operands wait in memory for it
_MOST_DEPTH = 128
_LEAST_SLICES = 8

_STACKED_ROWS = Symbol(
    "stacked_rows",
    lambda *parts: torch.cat(parts),
    lambda *parts: parts[0].like((sum(part.shape[0] for part in parts), parts[0].shape[1])),
    module="kernels",
)
_SLICE = dataclasses.replace(prims.narrow, module="kernels", kind=Kind.CALL)


def merge_summed_products(trace: Trace) -> Trace:
    """A weight's gradient is a sum with a shallow product for each use. One deep product writes it once."""
    steps, uses = trace.bound_symbols, Uses(trace.bound_symbols, trace.outputs)
    sums: dict[Proxy, tuple[list[Proxy], list[BoundSymbol]]] = {}  # that one addition reads, as their terms
    stacks: dict[tuple[Proxy, ...], Proxy] = {}

    def is_only_added(proxy: Proxy) -> bool:
        place, *others = uses.read_at.get(proxy, [uses.end])
        return not others and place < uses.end and steps[place].sym is prims.add

    def stacked(parts: Sequence[Proxy]) -> Proxy:
        if tuple(parts) not in stacks:
            stacks[tuple(parts)] = _STACKED_ROWS(*parts)
        return stacks[tuple(parts)]

    def transposed(proxy: Proxy) -> Proxy:
        maker = steps[uses.made_at[proxy]] if proxy in uses.made_at else None
        return (
            maker.args[0]
            if maker and maker.sym is prims.permute and maker.args[1] == (1, 0)
            else lang.transpose(proxy)
        )

    def replace(bsym: BoundSymbol) -> Proxy | None:
        if Effect.WRITES in bsym.effects:
            sums.clear()
            stacks.clear()
        elif bsym.sym is linalg.mm and is_only_added(out := bsym.output):
            if (
                out.dtype is torch.float32
                and out.device.type == "cpu"
                and hint(bsym.args[1].shape[0]) <= _MOST_DEPTH
            ):
                sums[out] = [], [bsym]
        elif bsym.sym is prims.add and len(bsym.inputs) == 2 and any(p in sums for p in bsym.inputs):
            left, right = (sums.pop(proxy, ([proxy], [])) for proxy in bsym.inputs)
            others, products = left[0] + right[0], left[1] + right[1]
            if len(products) < _MOST_PRODUCTS and is_only_added(bsym.output):
                sums[bsym.output] = others, products
            elif len(products) >= _LEAST_PRODUCTS:
                columns = stacked([transposed(product.args[0]) for product in products])
                rows = stacked([product.args[1] for product in products])
                return lang.total([linalg.mm(lang.transpose(columns), rows), *others])
        return None

    return rewritten(trace, replace)


def keep_slices_outside(trace: Trace) -> Trace:
    """Inside a region a slice's start is a constant, so each turn of a loop would need its own build."""
    fused = {
        p for bsym in trace.bound_symbols if bsym.sym.kind not in (Kind.CALL, Kind.VIEW) for p in bsym.outputs
    }
    slices = collections.defaultdict(list)
    for bsym in trace.bound_symbols:
        if bsym.sym.kind is Kind.VIEW and bsym.args[0] in fused:
            fused.add(bsym.output)
        elif bsym.sym is prims.narrow:
            slices[bsym.args[0], bsym.args[1]].append(bsym)
    # With fewer calls than slices, the turns share a region.
    calls = sum(bsym.sym.kind is Kind.CALL for bsym in trace.bound_symbols)
    chosen = {bsym for group in slices.values() if _LEAST_SLICES <= len(group) <= calls for bsym in group}
    if not chosen or any(Effect.WRITES in bsym.effects for bsym in trace.bound_symbols):
        return trace
    return trace.replace(
        bound_symbols=[b.replace(sym=_SLICE) if b in chosen else b for b in trace.bound_symbols]
    )
