"""Computes only the rows that a slice keeps, as of a classifier's first token or a decoder's last.

The slice moves up through steps that treat each row alone. It works on primitives, where there is no
backward: there a row that is not finite would reach the weights' gradients even if nothing read it.
"""

import math
from typing import NamedTuple

from tracecomp.ir import BoundSymbol, Kind, Proxy, Shape, Size, Trace, layout
from tracecomp.ir.sizes import hint, is_symbolic
from tracecomp.ops import lang, linalg, prims
from tracecomp.transforms.dce import live_part

_PRODUCTS = (linalg.mm, linalg.addmm, linalg.bmm)
_TAKE_ANY_LAYOUT = (Kind.POINTWISE, Kind.REDUCTION, Kind.INDEXING)
_RESTRIDABLE_VIEWS = (prims.reshape, prims.permute, prims.expand, prims.narrow, prims.alias)


class _Rows(NamedTuple):
    """A slice of dimension 1, with the value seen as [groups, period, all the rest]."""

    groups: Size
    period: Size
    start: Size
    length: Size
    step: int

    def place(self, shape: Shape) -> tuple[int, Size] | None:
        """The dimension of `shape` that holds the periods, and how many of them."""
        for dim, size in enumerate(shape):
            found = math.prod(shape[:dim]), size
            for outside, inside in ((self.groups, 1), (1, self.groups)):
                if layout.same_shape(found, (outside, inside * self.period)):
                    return dim, inside
        return None

    def _known_place(self, shape: Shape) -> tuple[int, Size]:
        place = self.place(shape)
        assert place is not None, f"{shape} does not hold {self}"
        return place

    def shape_in(self, shape: Shape) -> Shape:
        dim, periods = self._known_place(shape)
        return lang.resized(shape, dim, periods * self.length)

    def take(self, value: Proxy) -> Proxy:
        dim, periods = self._known_place(value.shape)
        apart = lang.reshape(value, lang.resized(value.shape, dim, periods, self.period))
        return lang.reshape(prims.narrow(apart, dim + 1, *self[2:]), self.shape_in(value.shape))


def _rows_kept_by(bsym: BoundSymbol) -> _Rows | None:
    if bsym.sym is not prims.narrow or not hint(bsym.output.numel()):
        return None
    value, dim, start, length, step = bsym.args
    if step > 1 and is_symbolic(value.shape[dim]):  # Reshaping would guard whether `step` divides that size.
        return None
    rows = _Rows(math.prod(value.shape[:dim]), value.shape[dim], start, length, step)
    return rows if 2 * hint(length) <= hint(rows.period) else None


def _row_operands(bsym: BoundSymbol, rows: _Rows) -> list[int]:
    """Where the arguments stand whose same rows give `rows` of the result. Empty if rows are mixed."""
    place = rows.place(bsym.output.shape) if isinstance(bsym.output, Proxy) else None
    if place is None or bsym.effects:
        return []
    dim, shape = place[0], bsym.output.shape
    if bsym.sym.kind is Kind.POINTWISE:
        return [at for at, arg in enumerate(bsym.args) if isinstance(arg, Proxy)]
    if bsym.sym in _PRODUCTS and dim == len(shape) - 2:
        has_rows = bsym.args[0].ndim > 1 and layout.same_shape(bsym.args[0].shape[:-1], shape[:-1])
        return sorted({0, len(bsym.args) - 2} if has_rows else {len(bsym.args) - 2})
    if bsym.sym.kind is Kind.REDUCTION or bsym.sym is prims.expand:
        return [0] if layout.same_shape(bsym.args[0].shape[: dim + 1], shape[: dim + 1]) else []
    return [0] if bsym.sym is prims.reshape and rows.place(bsym.args[0].shape) else []


def _find_narrowed(trace: Trace) -> dict[BoundSymbol, tuple[_Rows, list[int]]]:
    """The slices, and the steps of which they read only those rows, each with its `_row_operands`."""
    found = {}
    wanted: dict[Proxy, _Rows | None] = dict.fromkeys(trace.outputs)  # None: all of it
    keep_strides = set(trace.outputs)
    for bsym in reversed(trace.bound_symbols):
        rows = wanted.get(bsym.outputs[0]) if bsym.outputs else None
        places = _row_operands(bsym, rows) if rows else []
        is_free_view = bsym.sym in _RESTRIDABLE_VIEWS and bsym.output not in keep_strides
        if is_free_view and not places and (rows := _rows_kept_by(bsym)):
            places = [0]
        if rows and places:
            found[bsym] = rows, places
        whole = [arg for at, arg in enumerate(bsym.args) if at not in places]
        for proxy in (bsym.args[at] for at in places):
            earlier = wanted.setdefault(proxy, rows)
            wanted[proxy] = rows if earlier and rows and layout.same_shape(earlier, rows) else None
        wanted |= dict.fromkeys((a for a in whole if isinstance(a, Proxy)) if places else bsym.inputs)
        if not (is_free_view or bsym.sym.kind in _TAKE_ANY_LAYOUT or bsym.sym in _PRODUCTS):
            keep_strides.update(bsym.inputs)
    return found


def skip_unread_rows(trace: Trace) -> Trace:
    narrowed = _find_narrowed(trace)
    if not any(bsym.sym in _PRODUCTS for bsym in narrowed):  # Fusion already skips the rows of the others.
        return trace
    parts: dict[Proxy, Proxy] = {}  # the wanted rows of a value that is no longer computed
    moved: dict[Proxy, Proxy] = {}  # a slice or a view of one, which now has other strides
    with trace.builder() as builder:
        for old in trace.bound_symbols:
            builder.follow(old)
            bsym, (rows, places) = old.substitute(moved), narrowed.get(old, (None, []))
            args = list(bsym.args)
            if rows is None:
                if bsym is not old and bsym.sym in _RESTRIDABLE_VIEWS:
                    moved[old.output] = (lang.reshape if bsym.sym is prims.reshape else bsym.sym)(*args)
                else:
                    bsym.emit()
                continue
            for at in places:
                args[at] = parts[old.args[at]] if old.args[at] in parts else rows.take(args[at])
            if bsym.sym is prims.narrow:
                moved[old.output] = lang.reshape(args[0], old.output.shape)
            elif bsym.sym in (prims.reshape, prims.expand):
                to_shape = lang.reshape if bsym.sym is prims.reshape else lang.expand
                parts[old.output] = to_shape(args[0], rows.shape_in(old.output.shape))
            else:
                parts[old.output] = args[0] if bsym.sym is prims.copy else bsym.sym(*args, **bsym.kwargs)
    return trace.replace(bound_symbols=live_part(builder.bound_symbols, trace.outputs))
