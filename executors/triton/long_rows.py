"""Cuts a few long rows into pieces, where one reduction waits for another: a variance, or a softmax's sum.

Split as they stand, the two reductions would each read the rows and each need a launch to finish. A piece
fits in registers, so one program finds both of its results, around the piece's own mean or maximum. A small
phase then moves each piece's result to the common centre, and adds them up.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from tracecomp.executors.fusion import Region
from tracecomp.executors.fusion.loop_ir import Limits
from tracecomp.ir import BoundSymbol, Builder, Kind, Proxy, Shape, Symbol, layout
from tracecomp.ir.sizes import is_symbolic, typical
from tracecomp.ops import lang, prims
from tracecomp.transforms.dce import live_part

_PIECES = 512  # in all rows together, if they are long enough
_USUAL, _LONGEST = 1024, 8192  # elements in a piece
_UNEVEN = 8  # How many times shorter than wanted a piece may be, where the sizes have no better factor.


class _Pieces(NamedTuple):
    """A tensor in a shape whose dimensions `inner` span one piece."""

    values: Proxy
    inner: tuple[int, ...]
    shape: Shape  # of one result for each piece, in the rank of the tensor

    def results(self, reduced: Proxy) -> Proxy:
        return lang.reshape(reduced, self.shape)


def _squares(pieces: _Pieces, total: Proxy, centre: Proxy) -> Proxy:
    """Each piece's `sum((x - centre)²)`, given its `sum(x)`."""
    length = math.prod(pieces.values.shape[dim] for dim in pieces.inner)
    centred, offset = pieces.values - total / length, pieces.results(total) / length - centre
    return pieces.results(prims.sum(centred * centred, pieces.inner)) + length * (offset * offset)


def _exponentials(pieces: _Pieces, peak: Proxy, centre: Proxy) -> Proxy:
    """Each piece's `sum(exp(x - centre))`, given its `amax(x)`."""
    weights = prims.exp(pieces.values - lang.where(abs(peak) == math.inf, 0, peak))
    return pieces.results(prims.sum(weights, pieces.inner)) * prims.exp(pieces.results(peak) - centre)


# For the term of a sum: the reduction that comes first, and what a piece adds to the sum.
_RULES: dict[Symbol, tuple[Symbol, Callable[[_Pieces, Proxy, Proxy], Proxy]]] = {
    prims.mul: (prims.sum, _squares),
    prims.exp: (prims.amax, _exponentials),
}


def cut_long_rows(region: Region, limits: Limits) -> Region:
    producers = {proxy: bsym for bsym in region.bound_symbols for proxy in bsym.outputs}
    reductions = {(b.sym, *b.args): b for b in region.bound_symbols if b.sym.kind is Kind.REDUCTION}
    order = {bsym: place for place, bsym in enumerate(reductions.values())}
    replaced: dict[BoundSymbol, list[BoundSymbol]] = {}
    with Builder() as builder:
        for second in reductions.values():
            if (found := _shifted_term(second, producers)) is None:
                continue
            (term, values, centre), dims = found, second.args[1]
            prim, combine = _RULES[term]
            first = reductions.get((prim, values, dims))
            if first is None or first in replaced or order[first] > order[second]:
                continue
            with builder.nested() as for_first:
                if (pieces := _cut(values, dims, limits)) is None:
                    continue
                partial = prim(pieces.values, pieces.inner)
                prim.emit((pieces.results(partial), dims), {}, first.output)
            with builder.nested() as for_second:
                for dim in dims:
                    centre = lang.narrow(centre, dim, 0, 1)
                prims.sum.emit((combine(pieces, partial, centre), dims), {}, second.output)
            replaced |= {first: for_first, second: for_second}
    if not replaced:
        return region
    bsyms = [new for bsym in region.bound_symbols for new in replaced.get(bsym, [bsym])]
    return dataclasses.replace(region, bound_symbols=live_part(bsyms, region.outputs))


def _shifted_term(
    reduction: BoundSymbol, producers: Mapping[Proxy, BoundSymbol]
) -> tuple[Symbol, Proxy, Proxy] | None:
    """For a sum of `term(x - centre)` with one centre for each row, and an `x` that it was found from."""
    term = producers.get(reduction.args[0])
    if reduction.sym is not prims.sum or term is None or term.sym not in _RULES:
        return None
    shift = producers.get(term.inputs[0])
    if shift is None or shift.sym is not prims.sub or any(arg is not shift.output for arg in term.args):
        return None
    if len(shift.inputs) != 2 or not shift.output.dtype.is_floating_point:
        return None
    values, centre = shift.inputs
    return None if any(centre.strides[dim] for dim in reduction.args[1]) else (term.sym, values, centre)


def _cut(values: Proxy, dims: tuple[int, ...], limits: Limits) -> _Pieces | None:
    """A piece takes in the innermost reduced dimensions whole, and an even part of one more."""
    order = [dim for dim in layout.memory_order(values.shape, values.strides) if values.shape[dim] != 1]
    whole = math.prod(values.shape[dim] for dim in dims)
    rows = math.prod(size for dim, size in enumerate(values.shape) if dim not in dims)
    if order[-1] not in dims:  # Neighbours in memory belong to different rows, as in channels-last images.
        longest, is_long = limits.max_strided_row, typical(whole) > limits.max_strided_row
        wanted = longest // 2
    else:
        longest, wanted = _LONGEST, min(max(typical(rows * whole) // _PIECES, _USUAL), _LONGEST)
        is_long = whole > limits.max_serial and rows < limits.min_rows
    shape, inner, length = list(values.shape), [], 1
    for dim in reversed([dim for dim in order if dim in dims]) if is_long else ():
        if is_symbolic(size := values.shape[dim]):
            break
        part = _largest_factor(size, wanted // length)
        if _UNEVEN * part * length < wanted:
            part = _largest_factor(size, longest // length)
        shape[dim], length = size // part, length * part
        inner.append(dim)
        if part < size or length >= wanted:
            break
    if _UNEVEN * length < min(wanted, _USUAL):
        return None
    last = inner[-1]
    factored = lang.resized(values.shape, last, shape[last], values.shape[last] // shape[last])
    spanned = tuple(sorted(dim + (dim >= last) for dim in inner))
    return _Pieces(prims.reshape(values, factored), spanned, tuple(shape))


def _largest_factor(size: int, most: int) -> int:
    return next(factor for factor in range(min(size, most), 0, -1) if size % factor == 0)
