"""Turns products with a single row into multiplications and sums, as in decoding one token at a time.

They are bound by reading the matrix, which a fused loop does as fast as a library, and so the work around
them joins the same call.
"""

from tracecomp.ir import BoundSymbol, Proxy, Trace
from tracecomp.ir.sizes import hint
from tracecomp.ops import lang
from tracecomp.ops.dtypes import FLOATS, HALVES
from tracecomp.ops.linalg import addmm, mm
from tracecomp.transforms.cleanup import drop_gradient_marks
from tracecomp.transforms.flatten import to_primitives

_SHORTEST_ROW = 16


def _has_one_row(bsym: BoundSymbol) -> bool:
    if bsym.sym not in (mm, addmm) or bsym.kwargs:
        return False
    row, matrix = bsym.args[-2:]
    fits = row.device.type == "cpu" and row.dtype in (*FLOATS, *HALVES) and hint(row.shape[0]) == 1
    return fits and min(map(hint, matrix.shape)) >= _SHORTEST_ROW and 1 in map(hint, matrix.strides)


def _as_sum(bsym: BoundSymbol) -> Proxy | None:
    if not _has_one_row(bsym):
        return None
    *addend, row, matrix = bsym.args
    total = lang.sum(lang.widen(lang.reshape(row, (-1, 1))) * lang.widen(matrix), [0])
    return lang.convert(total + lang.widen(addend[0]) if addend else total, row.dtype)


def fuse_vector_products(trace: Trace) -> Trace:
    if not any(map(_has_one_row, trace.bound_symbols)):
        return trace
    rewritten = trace.rewrite(_as_sum)
    return drop_gradient_marks(rewritten.replace(bound_symbols=to_primitives(rewritten.bound_symbols)))
