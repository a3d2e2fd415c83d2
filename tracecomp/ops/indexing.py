"""Operators that read elements at computed positions, or join and rearrange tensors."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from tracecomp.ir import Proxy, Size
from tracecomp.ops import lang, prims
from tracecomp.ops.aten import aten, composite, gradient, library, symbol_for
from tracecomp.ops.lang import where
from tracecomp.ops.views import diagonal_length, select, slice_range

# Joining


def _common_type(tensors: Sequence[Proxy]) -> torch.dtype:
    return functools.reduce(torch.promote_types, [tensor.dtype for tensor in tensors])


@composite(aten.cat.default)
def _cat(tensors: Sequence[Proxy], dim: int = 0) -> Proxy:
    dtype = _common_type(tensors)
    if not any(tensor.numel() for tensor in tensors):
        return NotImplemented
    joined = [lang.convert(tensor, dtype) for tensor in tensors if tensor.numel()]
    return lang.cat(joined, dim % joined[0].ndim)


@gradient(aten.cat.default)
def _cat_gradient(g: Proxy, out: Proxy, tensors: Sequence[Proxy], dim: int = 0) -> tuple[list[Proxy]]:
    """Empty operands take no part in the result, but get a gradient all the same."""
    pieces, start, dim = [], 0, dim % g.ndim
    for tensor in tensors:
        if tensor.numel():
            pieces.append(lang.convert(lang.narrow(g, dim, start, tensor.shape[dim]), tensor.dtype))
            start += tensor.shape[dim]
        else:
            pieces.append(lang.full_like(tensor, 0))
    return (pieces,)


@composite(aten.stack.default)
def _stack(tensors: Sequence[Proxy], dim: int = 0) -> Proxy:
    dtype, dim = _common_type(tensors), dim % (tensors[0].ndim + 1)
    return lang.cat([lang.unsqueeze(lang.convert(tensor, dtype), dim) for tensor in tensors], dim)


# Writes through views


@composite(aten.slice_scatter.default)
def _slice_scatter(
    a: Proxy, source: Proxy, dim: int = 0, start: Size | None = None, end: Size | None = None, step: int = 1
) -> Proxy:
    dim, source = dim % a.ndim, lang.convert(source, a.dtype)
    first, length = slice_range(a.shape[dim], start, end, step)
    if step == 1 or length < 2:
        after = first + length
        pieces = [lang.narrow(a, dim, 0, first), source, lang.narrow(a, dim, after, a.shape[dim] - after)]
        return lang.cat(pieces, dim)
    offset = prims.iota(a.shape[dim], a.device) - first
    written = (offset >= 0) & (offset < length * step) & (lang.fmod(offset, step) == 0)
    return where(lang.along(written, dim, a.ndim), lang.take(source, dim, lang.quotient(offset, step)), a)


@gradient(aten.slice_scatter.default)
def _slice_scatter_gradient(g: Proxy, out: Proxy, a: Proxy, source: Proxy, *place: Any) -> Any:
    covered = symbol_for(aten.slice.Tensor)(g, *place)
    return _slice_scatter(g, lang.full_like(covered, 0), *place), lang.convert(covered, source.dtype)


@composite(aten.select_scatter.default)
def _select_scatter(a: Proxy, source: Proxy, dim: int, index: Size) -> Proxy:
    index %= a.shape[dim]
    return _slice_scatter(a, lang.unsqueeze(source, dim), dim, index, index + 1)


@gradient(aten.select_scatter.default)
def _select_scatter_gradient(g: Proxy, out: Proxy, a: Proxy, source: Proxy, dim: int, index: Size) -> Any:
    covered = select(g, dim, index)
    return _select_scatter(g, lang.full_like(covered, 0), dim, index), lang.convert(covered, source.dtype)


@composite(aten.diagonal_scatter.default)
def diagonal_scatter(a: Proxy, source: Proxy, offset: int = 0, first: int = 0, second: int = 1) -> Proxy:
    first, second = first % a.ndim, second % a.ndim
    if not a.numel() or not diagonal_length(a.shape[first], a.shape[second], offset):
        return NotImplemented
    # The diagonal runs along the rows, and the mask picks its column.
    rows = lang.pad(lang.convert(source, a.dtype), source.ndim - 1, max(-offset, 0), 0)
    rows = lang.pad(rows, source.ndim - 1, 0, a.shape[first] - rows.shape[-1])
    order = [*(dim for dim in range(a.ndim) if dim not in (first, second)), first, second]
    spread = lang.permute(lang.unsqueeze(rows, -1), map(order.index, range(a.ndim)))
    return where(lang.positions(a, second) - lang.positions(a, first) == offset, spread, a)


# Embedding


@composite(aten.embedding.default)
def _embedding(
    weight: Proxy, index: Proxy, padding: Size = -1, by_frequency: bool = False, sparse: bool = False
) -> Proxy:
    if sparse or weight.ndim != 2:
        return NotImplemented
    lang.require_within(index, 0, weight.shape[0], IndexError, "index out of range in self")
    return lang.take(weight, 0, index)


@library(aten.embedding_dense_backward.default)
def embedding_backward(g: Proxy, index: Proxy, rows: Size, padding: Size, by_frequency: bool) -> Proxy:
    return g.like((rows, g.shape[-1]))


@gradient(aten.embedding.default)
def _embedding_gradient(
    g: Proxy, out: Proxy, weight: Proxy, index: Proxy, padding: Size = -1, by_frequency: bool = False, *_: Any
) -> Proxy:
    return embedding_backward(g, index, weight.shape[0], padding, by_frequency)


@gradient(aten.embedding_dense_backward.default)
def _embedding_backward_gradient(
    gg: Proxy, out: Proxy, g: Proxy, index: Proxy, rows: Size, padding: Size, by_frequency: bool
) -> Proxy:
    taken = lang.take(gg, 0, index)
    return taken if padding < 0 else where(lang.unsqueeze(index, -1) == padding, 0, taken)
