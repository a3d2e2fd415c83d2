"""Operators that read or write at positions that a tensor gives.

Reads are primitives. Writes go to torch's kernels. A composite checks the positions first, so that neither
the kernels nor the gradient rules have an effect of their own.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tracecomp.ir import Proxy, Shape, Size, Symbol
from tracecomp.ops import lang, prims
from tracecomp.ops.aten import (
    HostNumbers,
    aten,
    completed,
    composite,
    decline_if,
    gradient,
    library,
    register,
)
from tracecomp.ops.dtypes import Number, Operand, as_number
from tracecomp.ops.lang import where
from tracecomp.ops.prim_gradients import scatter_add

_INDEX_TYPES = (torch.int64, torch.int32)


def _checked(index: Proxy, size: Size, error: type[Exception] = IndexError, wraps: bool = False) -> Proxy:
    """`index` as int64, once it is known to lie within `size`. With `wraps` it may count from the end."""
    index = lang.convert(index, torch.int64)
    message = f"index is out of bounds for a dimension with size {size}"
    lang.require_within(index, -size if wraps else 0, size, error, message)
    return where(index < 0, index + size, index) if wraps else index


# Whole slices along one dimension


@Symbol.running(lambda a, *_: a.like(a.shape), "kernels")
def index_add(a: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    if a.device.type == "cpu":
        return a.index_add(dim, index, source)
    # On a GPU this form sorts the indices, so its sums do not vary from run to run.
    return aten.index_put.default(a, [*[None] * dim, index], source, True)


index_copy = Symbol("index_copy", torch.index_copy, index_add.meta, "kernels")


@gradient(lang.take)
def _take_gradient(g: Proxy, out: Proxy, a: Proxy, dim: int, index: Proxy) -> Proxy:
    if not g.numel():
        return lang.full_like(a, 0)
    index = lang.clamp(lang.convert(lang.reshape(index, (-1,)), torch.int64), 0, a.shape[dim] - 1)
    return index_add(lang.full_like(a, 0), dim, index, lang.reshape(g, lang.resized(a.shape, dim, -1)))


def _vector(index: Proxy) -> Proxy:
    return lang.reshape(index, (index.numel(),))


@composite(aten.index_select.default)
def _index_select(a: Proxy, dim: int, index: Proxy) -> Proxy:
    decline_if(not a.ndim or not a.numel())
    return lang.take(a, dim % a.ndim, _checked(_vector(index), a.shape[dim]))


def _write_slices(write: Symbol, a: Proxy, dim: int, index: Proxy, source: Proxy, alpha: Number = 1) -> Proxy:
    decline_if(not a.ndim or not a.numel() or source.ndim != a.ndim)
    decline_if(alpha != 1 and not a.dtype.is_floating_point)
    return write(a, dim % a.ndim, _checked(_vector(index), a.shape[dim]), lang.scaled(source, alpha))


def _slices_vjp(write: Symbol, g: Proxy, out: Proxy, a: Proxy, dim: int, index: Proxy, source: Proxy) -> Any:
    kept = write(g, dim, index, lang.full_like(source, 0)) if write is index_copy else g
    return kept, None, None, lang.take(g, dim, index)


for _write, _overload in ((index_add, aten.index_add.default), (index_copy, aten.index_copy.default)):
    composite(_overload)(functools.partial(_write_slices, _write))
    gradient(_write)(functools.partial(_slices_vjp, _write))


@composite(aten.take.default)
def _take(a: Proxy, index: Proxy) -> Proxy:
    return lang.take(_vector(a), 0, _checked(index, a.numel(), wraps=True))


# Subscripts. Those of a CUDA tensor may be on the host, as in `x[torch.arange(n), labels]`.

register(aten.index.Tensor, aten.index_put.default, host_numbers=HostNumbers.AS_GIVEN)


def _subscripts(a: Proxy, indices: Sequence[Proxy | None]) -> tuple[list[int], int, Proxy]:
    """For `a[indices]`: an order that puts the indexed dimensions side by side, where they then start, and
    checked positions in those dimensions merged. It declines masks, for which data decide the result's size.
    """
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    decline_if(not (given and a.numel()))
    decline_if(any(index.dtype not in _INDEX_TYPES or not index.numel() for index in given.values()))
    dims = list(given)
    others = [dim for dim in range(a.ndim) if dim not in given]
    start = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0
    first, *rest = (_checked(lang.moved(given[dim], a.device), a.shape[dim], wraps=True) for dim in dims)
    for dim, index in zip(dims[1:], rest):
        first = first * a.shape[dim] + index
    return [*others[:start], *dims, *others[start:]], start, first


def _merged(a: Proxy, start: int, indices: Sequence[Proxy | None]) -> Proxy:
    end = start + sum(index is not None for index in indices)
    return lang.reshape(a, (*a.shape[:start], math.prod(a.shape[start:end]), *a.shape[end:]))


@composite(aten.index.Tensor, aten._unsafe_index.Tensor)
def _index(a: Proxy, indices: Sequence[Proxy | None]) -> Proxy:
    order, start, positions = _subscripts(a, indices)
    return lang.take(_merged(lang.permute(a, order), start, indices), start, positions)


@composite(aten.index_put.default)
def _index_put(a: Proxy, indices: Sequence[Proxy | None], values: Proxy, accumulate: bool = False) -> Proxy:
    given, values = [index for index in indices if index is not None], lang.moved(values, a.device)
    if len(given) == 1 and given[0].dtype is torch.bool and values.numel() == 1 and a.dtype is values.dtype:
        before = next(dim for dim, index in enumerate(indices) if index is not None)
        mask = lang.moved(given[0], a.device)
        mask = lang.reshape(mask, mask.shape + (1,) * (a.ndim - before - mask.ndim))
        value = lang.reshape(values, ())
        return where(mask, a + value if accumulate else value, a)
    decline_if(a.dtype is not values.dtype)
    order, start, positions = _subscripts(a, indices)
    permuted = lang.permute(a, order)
    merged = _merged(permuted, start, indices)
    shape = lang.resized(merged.shape, start, *positions.shape)
    values = lang.expand(lang.squeeze(values, range(values.ndim - len(shape))), shape)
    values = lang.reshape(values, lang.resized(merged.shape, start, positions.numel()))
    written = (index_add if accumulate else index_copy)(merged, start, _vector(positions), values)
    return lang.permute(lang.reshape(written, permuted.shape), map(order.index, range(a.ndim)))


# Single elements along one dimension


def _cropped(a: Proxy, shape: Shape, apart_from: int | None = None) -> Proxy:
    for dim, size in enumerate(shape):
        a = a if dim == apart_from else lang.narrow(a, dim, 0, size)
    return a


def _are_regular(a: Proxy, index: Proxy) -> bool:
    return a.ndim == index.ndim > 0 and a.numel() > 0 and index.numel() > 0


@composite(aten.gather.default)
def _gather(a: Proxy, dim: int, index: Proxy, *, sparse_grad: bool = False) -> Proxy:
    decline_if(sparse_grad or not _are_regular(a, index))
    dim %= a.ndim
    return prims.gather(_cropped(a, index.shape, dim), dim, _checked(index, a.shape[dim], RuntimeError))


scatter = Symbol("scatter", torch.scatter, scatter_add.meta, "kernels")


def _write_elements(write: Symbol, a: Proxy, dim: int, index: Proxy, source: Operand) -> Proxy:
    decline_if(not _are_regular(a, index) or (isinstance(source, Proxy) and source.shape != index.shape))
    dim, index = dim % a.ndim, _checked(index, a.shape[dim], RuntimeError)
    source = source if isinstance(source, Proxy) else as_number(source, a.dtype)
    if write is scatter and index.shape == lang.resized(a.shape, dim, 1):  # One a row, as in a one-hot code.
        return where(lang.positions(a, dim) == index, source, a)
    return write(a, dim, index, source)


def _elements_vjp(write: Symbol, g: Proxy, out: Proxy, a: Proxy, dim: int, index: Proxy, source: Any) -> Any:
    kept = write(g, dim, index, 0) if write is scatter else g
    taken = prims.gather(_cropped(g, index.shape, dim), dim, index) if isinstance(source, Proxy) else None
    return kept, None, None, taken


composite(aten.scatter.src, aten.scatter.value)(functools.partial(_write_elements, scatter))
composite(aten.scatter_add.default)(functools.partial(_write_elements, scatter_add))
for _write in (scatter, scatter_add):
    gradient(_write)(functools.partial(_elements_vjp, _write))


# Embedding


@composite(aten.embedding.default)
def _embedding(
    weight: Proxy, index: Proxy, padding: Size = -1, by_frequency: bool = False, sparse: bool = False
) -> Proxy:
    decline_if(sparse or weight.ndim != 2)
    lang.require_within(index, 0, weight.shape[0], IndexError, "index out of range in self")
    return lang.take(weight, 0, index)


@library(aten.embedding_dense_backward.default)
def embedding_backward(g: Proxy, index: Proxy, rows: Size, padding: Size, by_frequency: bool) -> Proxy:
    return g.like((rows, g.shape[-1]))


@gradient(aten.embedding.default)
def _embedding_gradient(g: Proxy, out: Proxy, weight: Proxy, index: Proxy, *options: Any) -> Proxy:
    return embedding_backward(g, index, weight.shape[0], *completed(options, -1, False)[:2])


@gradient(aten.embedding_dense_backward.default)
def _embedding_backward_gradient(gg: Proxy, out: Proxy, g: Proxy, index: Proxy, *options: Any) -> Proxy:
    _, padding, _ = options
    taken = lang.take(gg, 0, index)
    return taken if padding < 0 else where(lang.unsqueeze(index, -1) == padding, 0, taken)
