"""Passes for traces in which a Python loop, such as a recurrent cell's, has repeated a few small steps."""

import collections
import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from tracecomp.ir import BoundSymbol, Effect, Kind, Proxy, Symbol, Trace, Uses, layout
from tracecomp.ir.sizes import hint
from tracecomp.ops import lang, linalg, prims
from tracecomp.transforms.library_calls import rewritten

_LEAST_PRODUCTS, _MOST_PRODUCTS = 4, 16  # that become one; all of their operands wait in memory for it
_MOST_ROWS = 128  # of the matrix that a turn of the loop has
_MOST_RESULT_BYTES = 1 << 18
_LEAST_SLICES = 8

_STACKED_ROWS = Symbol(
    "stacked_rows",
    lambda *parts: torch.cat(parts),
    lambda *parts: parts[0].like((sum(part.shape[0] for part in parts), parts[0].shape[1])),
    module="kernels",
)
_SLICE = dataclasses.replace(prims.narrow, module="kernels", kind=Kind.CALL)


class _Rows(NamedTuple):
    """A matrix that is a slice of a contiguous tensor's first dimension."""

    whole: Proxy
    start: int
    length: int

    def then(self, later: "_Rows") -> "_Rows | None":
        follows = later.whole is self.whole and later.start == self.start + self.length
        return self._replace(length=self.length + later.length) if follows else None

    def matrix(self) -> Proxy:
        return lang.reshape(lang.narrow(self.whole, 0, self.start, self.length), (-1, self.whole.shape[-1]))


def _sliced_matrices(trace: Trace) -> dict[Proxy, _Rows]:
    found: dict[Proxy, _Rows] = {}
    for bsym in trace.bound_symbols:
        if bsym.sym is prims.narrow:
            whole, dim, start, length, step = bsym.args
            if all(type(n) is int for n in (*whole.shape, *whole.strides, start, length)) and whole.nbytes:
                is_plain = layout.same_layout(
                    whole.shape, whole.strides, layout.contiguous_strides(whole.shape)
                )
                if is_plain and (dim, step) == (0, 1) and whole.ndim > 1:
                    found[bsym.output] = _Rows(whole, start, length)
        elif bsym.sym is prims.reshape and bsym.args[0] in found:
            rows = found[bsym.args[0]]
            if layout.same_shape(bsym.output.shape[-1:], rows.whole.shape[-1:]):
                found[bsym.output] = rows
    return found


def _is_small_product(bsym: BoundSymbol, rows: Proxy) -> bool:
    is_ours = bsym.output.dtype is torch.float32 and bsym.output.device.type == "cpu"
    return is_ours and hint(rows.shape[0]) <= _MOST_ROWS


def merge_products_of_slices(trace: Trace) -> Trace:
    """A cell's inputs do not depend on its state, so one product with the weight serves many turns."""
    steps, slices = trace.bound_symbols, _sliced_matrices(trace)
    if len(slices) < _LEAST_PRODUCTS:
        return trace
    uses = Uses(steps, trace.outputs)
    runs: dict[BoundSymbol, tuple[_Rows, list[BoundSymbol]]] = {}  # by their first product
    latest: dict[tuple[Proxy, ...], BoundSymbol] = {}  # by the other operands
    for bsym in steps:
        if Effect.WRITES in bsym.effects:
            latest.clear()
        if bsym.sym not in (linalg.mm, linalg.addmm) or bsym.kwargs or bsym.args[-2] not in slices:
            continue
        *bias, a, b = bsym.args
        readers = uses.read_at.get(bsym.output, [uses.end])  # They must not let a view of the result out.
        is_used_up = all(at < uses.end and steps[at].sym.kind is Kind.POINTWISE for at in readers)
        is_small = _is_small_product(bsym, a) and bsym.output.nbytes <= _MOST_RESULT_BYTES
        if is_used_up and is_small and all(p.ndim == 1 for p in bias):
            rows, products = runs.get(latest.get((*bias, b), bsym), (slices[a], []))
            if 0 < len(products) < _MOST_PRODUCTS and (longer := rows.then(slices[a])):
                runs[products[0]] = longer, [*products, bsym]
            else:
                runs[bsym], latest[*bias, b] = (slices[a], [bsym]), bsym
    pending: dict[BoundSymbol, tuple[Proxy, int]] = {}

    def replace(bsym: BoundSymbol) -> Proxy | None:
        if bsym in runs and len(runs[bsym][1]) >= _LEAST_PRODUCTS:
            rows, products = runs[bsym]
            result = bsym.sym(*bsym.args[:-2], rows.matrix(), bsym.args[-1])
            starts = itertools.accumulate((product.output.shape[0] for product in products), initial=0)
            pending.update((product, (result, start)) for product, start in zip(products, starts))
        if bsym not in pending:
            return None
        result, start = pending[bsym]
        return _SLICE(result, 0, start, bsym.output.shape[0], 1)

    return rewritten(trace, replace)


def merge_summed_products(trace: Trace) -> Trace:
    """A weight's gradient is a sum with a shallow product for each use. One deep product writes it once."""
    steps, uses = trace.bound_symbols, Uses(trace.bound_symbols, trace.outputs)
    sums: dict[Proxy, tuple[list[Proxy], list[BoundSymbol]]] = {}  # that one addition reads, as their terms
    stacks: dict[tuple[Proxy, ...], Proxy] = {}
    slices = _sliced_matrices(trace)

    def is_only_added(proxy: Proxy) -> bool:
        place, *others = uses.read_at.get(proxy, [uses.end])
        return not others and place < uses.end and steps[place].sym is prims.add

    def stacked(parts: Sequence[Proxy]) -> Proxy:
        rows = slices.get(parts[0])
        for part in parts[1:]:
            rows = rows.then(slices[part]) if rows and part in slices else None
        if rows:
            return rows.matrix()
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
            if _is_small_product(bsym, bsym.args[1]):
                sums[out] = [], [bsym]
        elif bsym.sym is prims.add and len(bsym.inputs) == 2 and any(p in sums for p in bsym.inputs):
            left, right = (sums.pop(proxy, ([proxy], [])) for proxy in bsym.inputs)
            others, products = left[0] + right[0], left[1] + right[1]
            if len(products) < _MOST_PRODUCTS and is_only_added(bsym.output):
                sums[bsym.output] = others, products
            elif len(products) >= _LEAST_PRODUCTS:
                products.reverse()  # Backward meets a loop's slices from the last to the first.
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
