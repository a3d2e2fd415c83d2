"""Operators that return views. Each comes out as view primitives with eager's strides."""

import itertools
from collections.abc import Sequence
from typing import Any

from tracecomp.ir import Proxy, Size, layout
from tracecomp.ir.sizes import hint
from tracecomp.ops import lang, prims
from tracecomp.ops.aten import aten, composite, decline_if, gradient

_TO_THE_END = 2**62

composite(aten.view.default, aten._unsafe_view.default)(lang.reshape)
composite(aten.unsqueeze.default)(lang.unsqueeze)
composite(aten.transpose.int)(lang.transpose)
composite(aten.alias.default, aten.detach.default, aten.lift_fresh.default)(prims.alias)
composite(aten._reshape_alias.default)(lambda a, shape, strides: lang.reshape(a, shape))
composite(aten.t.default)(lambda a: lang.transpose(a, 0, -1))
composite(aten.permute.default)(lambda a, dims: lang.permute(a, [dim % a.ndim for dim in dims]))


@composite(aten.expand.default)
def _expand(a: Proxy, shape: Sequence[Size], *, implicit: bool = False) -> Proxy:
    padded = (1,) * (len(shape) - a.ndim) + a.shape
    return lang.expand(a, [old if new == -1 else new for old, new in zip(padded, shape)])


@composite(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
def _squeeze(a: Proxy, dims: int | Sequence[int] | None = None) -> Proxy:
    dims = range(a.ndim) if dims is None else [dims] if isinstance(dims, int) else dims
    return lang.squeeze(a, [dim % a.ndim for dim in dims if a.ndim and a.shape[dim] == 1])


@composite(aten.select.int)
def select(a: Proxy, dim: int, index: Size) -> Proxy:
    dim %= a.ndim
    return lang.squeeze(lang.narrow(a, dim, index + a.shape[dim] if index < 0 else index, 1), [dim])


def slice_range(size: Size, start: Size | None, end: Size | None, step: int) -> tuple[Size, Size]:
    """The first position and the length of a slice."""

    def clamped(position: Size | None, default: Size) -> Size:
        if position is None or (type(position) is int and position >= _TO_THE_END):
            return default if position is None else size
        return max(position + size, 0) if position < 0 else position if position <= size else size

    first = clamped(start, 0)
    length = (clamped(end, size) - first + step - 1) // step
    return (first, length) if length > 0 else (0, 0)


@composite(aten.slice.Tensor)
def _slice(
    a: Proxy, dim: int = 0, start: Size | None = None, end: Size | None = None, step: int = 1
) -> Proxy:
    first, length = slice_range(a.shape[dim], start, end, step)
    return lang.narrow(a, dim % a.ndim, first, length, step if length > 1 else 1)


def _piece_sizes(total: Size, sizes: Size | Sequence[Size]) -> Sequence[Size]:
    if not isinstance(sizes, int):
        return sizes
    if not total:
        return [0]
    whole = (hint(total) - 1) // hint(sizes)  # The guards then hold the number of pieces, and not their size.
    rest = total - whole * sizes
    return [sizes] * whole + [min(max(rest, 1), sizes)]


_SPLITS = (
    *(aten.split.Tensor, aten.split_with_sizes.default),
    *(aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default),
)


@composite(*_SPLITS)
def _split(a: Proxy, sizes: Size | Sequence[Size], dim: int = 0) -> tuple[Proxy, ...]:
    return lang.pieces(a, dim % a.ndim, _piece_sizes(a.shape[dim], sizes))


@gradient(*_SPLITS)
def _split_gradient(gs: Any, outs: Any, a: Proxy, sizes: Size | Sequence[Size], dim: int = 0) -> Proxy:
    dim %= a.ndim
    gs = [gs] if isinstance(gs, Proxy) else gs
    pieces = []
    pairs = zip(gs, _piece_sizes(a.shape[dim], sizes))
    for missing, run in itertools.groupby(pairs, key=lambda pair: pair[0] is None):
        if missing:
            pieces.append(lang.full_like(a, 0, lang.resized(a.shape, dim, sum(size for _, size in run))))
        else:
            pieces += [lang.reshape(g, lang.resized(a.shape, dim, size)) for g, size in run]
    return lang.cat(pieces, dim)


composite(aten.unbind.int)(lambda a, dim=0: tuple(select(a, dim, index) for index in range(a.shape[dim])))
gradient(aten.unbind.int)(lambda gs, outs, a, dim=0: _split_gradient(gs, outs, a, 1, dim))


def diagonal_length(rows: Size, columns: Size, offset: int) -> Size:
    return max(min(rows + min(offset, 0), columns - max(offset, 0)), 0)


@composite(aten.diagonal.default)
def _diagonal(a: Proxy, offset: int = 0, first: int = 0, second: int = 1) -> Proxy:
    """A stepped slice of the two dimensions merged, where their strides allow that."""
    first, second = first % a.ndim, second % a.ndim
    if a.strides[first] < a.strides[second]:
        first, second, offset = second, first, -offset
    a = lang.permute(a, [*(dim for dim in range(a.ndim) if dim not in (first, second)), first, second])
    *batch, rows, columns = a.shape
    length, merged = diagonal_length(rows, columns, offset), (*batch, rows * columns)
    decline_if(not length or layout.view_strides(a.shape, a.strides, merged) is None)
    start = offset if offset >= 0 else -offset * columns
    return lang.narrow(lang.reshape(a, merged), len(batch), start, length, columns + 1)


@composite(aten.unfold.default)
def _unfold(a: Proxy, dim: int, size: Size, step: int) -> Proxy:
    """Only windows that do not overlap are a view that the primitives can take."""
    decline_if(not a.ndim or not size)
    dim %= a.ndim
    count = (a.shape[dim] - size) // step + 1
    step = step if count > 1 else size
    decline_if(step < size or count * step > a.shape[dim])
    blocks = lang.reshape(lang.narrow(a, dim, 0, count * step), lang.resized(a.shape, dim, count, step))
    windows = lang.narrow(blocks, dim + 1, 0, size)
    return lang.permute(windows, [*range(dim + 1), *range(dim + 2, windows.ndim), dim + 1])
