"""Operators that join, rearrange or overwrite parts of tensors, at positions known in advance."""

import functools
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch

from tracecomp.ir import Proxy, Size, map_proxies
from tracecomp.ops import lang, prims
from tracecomp.ops.aten import aten, composite, decline_if, gradient, symbol_for
from tracecomp.ops.factories import clone
from tracecomp.ops.lang import where
from tracecomp.ops.views import diagonal_length, slice_range

# Joining


def _common_type(tensors: Sequence[Proxy]) -> torch.dtype:
    return functools.reduce(torch.promote_types, [tensor.dtype for tensor in tensors])


@composite(aten.cat.default)
def _cat(tensors: Sequence[Proxy], dim: int = 0) -> Proxy:
    dtype = _common_type(tensors)
    decline_if(not any(tensor.numel() for tensor in tensors))
    joined = [lang.convert(tensor, dtype) for tensor in tensors if tensor.numel()]
    return lang.cat(joined, dim % joined[0].ndim)


@gradient(aten.cat.default)
def _cat_gradient(g: Proxy, out: Proxy, tensors: Sequence[Proxy], dim: int = 0) -> tuple[list[Proxy]]:
    """Empty operands take no part in the result, but get a gradient all the same."""
    pieces = iter(lang.pieces(g, dim % g.ndim, [x.shape[dim] for x in tensors if x.numel()]))
    return ([next(pieces) if x.numel() else lang.full_like(x, 0) for x in tensors],)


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
    if a.device.type != "cpu" and length == 1:  # Pieces that several operators read would take a launch more.
        return where(lang.positions(a, dim) == first, source, a)
    if step == 1 or length < 2:
        after = first + length
        pieces = [lang.narrow(a, dim, 0, first), source, lang.narrow(a, dim, after, a.shape[dim] - after)]
        return lang.cat(pieces, dim)
    offset = prims.iota(a.shape[dim], a.device) - first
    written = (offset >= 0) & (offset < length * step) & (lang.fmod(offset, step) == 0)
    return where(lang.along(written, dim, a.ndim), lang.take(source, dim, lang.quotient(offset, step)), a)


@composite(aten.select_scatter.default)
def _select_scatter(a: Proxy, source: Proxy, dim: int, index: Size) -> Proxy:
    index %= a.shape[dim]
    return _slice_scatter(a, lang.unsqueeze(source, dim), dim, index, index + 1)


def _derive(name: str, view: Any, scatter: Callable[..., Proxy]) -> None:
    """The backward of a view is a scatter into zeros, and the backward of that scatter takes the view."""

    @composite(getattr(aten, f"{name}_backward").default)
    def backward(g: Proxy, shape: Sequence[Size], *place: Any) -> Proxy:
        return scatter(lang.full_like(g, 0, shape), g, *place)

    @gradient(getattr(aten, f"{name}_scatter").default)
    def vjp(g: Proxy, out: Proxy, a: Proxy, source: Proxy, *place: Any) -> Any:
        covered = symbol_for(view)(g, *place)
        return scatter(g, lang.full_like(covered, 0), *place), lang.convert(covered, source.dtype)


_derive("slice", aten.slice.Tensor, _slice_scatter)
_derive("select", aten.select.int, _select_scatter)


@composite(aten.diagonal_scatter.default)
def diagonal_scatter(a: Proxy, source: Proxy, offset: int = 0, first: int = 0, second: int = 1) -> Proxy:
    first, second = first % a.ndim, second % a.ndim
    decline_if(not a.numel() or not diagonal_length(a.shape[first], a.shape[second], offset))
    # The diagonal runs along the rows, and the mask picks its column.
    rows = lang.pad(lang.convert(source, a.dtype), source.ndim - 1, max(-offset, 0), 0)
    rows = lang.pad(rows, source.ndim - 1, 0, a.shape[first] - rows.shape[-1])
    order = [*(dim for dim in range(a.ndim) if dim not in (first, second)), first, second]
    spread = lang.permute(lang.unsqueeze(rows, -1), map(order.index, range(a.ndim)))
    return where(lang.positions(a, second) - lang.positions(a, first) == offset, spread, a)


@composite(aten.diag_embed.default)
def _diag_embed(a: Proxy, offset: int = 0, first: int = -2, second: int = -1) -> Proxy:
    shape = list(a.shape[:-1])
    for dim in sorted((first % (a.ndim + 1), second % (a.ndim + 1))):
        shape.insert(dim, a.shape[-1] + abs(offset))
    return diagonal_scatter(lang.full_like(a, 0, shape), a, offset, first, second)


# Rearranging


def _above_diagonal(a: Proxy) -> Proxy:
    return lang.positions(a, a.ndim - 1) - lang.positions(a, a.ndim - 2)


composite(aten.tril.default)(lambda a, offset=0: where(_above_diagonal(a) <= offset, a, False))
composite(aten.triu.default)(lambda a, offset=0: where(_above_diagonal(a) >= offset, a, False))


@composite(aten.flip.default)
def _flip(a: Proxy, dims: Sequence[int]) -> Proxy:
    for dim in dims:
        if a.numel() > 1 and a.shape[dim] > 1:
            a = lang.take(a, dim % a.ndim, (a.shape[dim] - 1) - prims.iota(a.shape[dim], a.device))
    return a


flip = symbol_for(aten.flip.default)
gradient(flip)(lambda g, out, a, dims: flip(g, dims))


@composite(aten.roll.default)
def _roll(a: Proxy, shifts: Sequence[Size], dims: Sequence[int] = ()) -> Proxy:
    if a.numel() < 2:
        return a
    if not dims:
        return lang.reshape(_roll(lang.reshape(a, (a.numel(),)), shifts, [0]), a.shape)
    for shift, dim in zip(shifts, dims):
        dim, size = dim % a.ndim, a.shape[dim]
        cut = -shift % size
        a = lang.cat([lang.narrow(a, dim, cut, size - cut), lang.narrow(a, dim, 0, cut)], dim)
    return a


@composite(aten.repeat.default)
def _repeat(a: Proxy, counts: Sequence[Size]) -> Proxy:
    pairs = list(zip(counts, (1,) * (len(counts) - a.ndim) + a.shape))
    single = lang.reshape(a, [n for _, size in pairs for n in (1, size)])
    repeated = lang.contiguous(lang.expand(single, [n for pair in pairs for n in pair]))
    return lang.reshape(repeated, [times * size for times, size in pairs])


def _shuffled(a: Proxy, split: Sequence[Size], order: Sequence[int], merged: Sequence[Size]) -> Proxy:
    """Splits the last three dimensions, reorders the parts and merges them again."""
    batch = a.shape[:-3]
    dims = [*range(len(batch)), *(len(batch) + dim for dim in order)]
    return lang.reshape(lang.permute(lang.reshape(a, (*batch, *split)), dims), (*batch, *merged))


@composite(aten.pixel_shuffle.default)
def _pixel_shuffle(a: Proxy, factor: int) -> Proxy:
    channels, height, width = a.shape[-3] // factor**2, *a.shape[-2:]
    split = (channels, factor, factor, height, width)
    return _shuffled(a, split, (0, 3, 1, 4, 2), (channels, height * factor, width * factor))


@composite(aten.pixel_unshuffle.default)
def _pixel_unshuffle(a: Proxy, factor: int) -> Proxy:
    channels, height, width = a.shape[-3], a.shape[-2] // factor, a.shape[-1] // factor
    split = (channels, height, factor, width, factor)
    return _shuffled(a, split, (0, 2, 4, 1, 3), (channels * factor**2, height, width))


@composite(aten.channel_shuffle.default)
def _channel_shuffle(a: Proxy, groups: int) -> Proxy:
    decline_if(not a.numel())  # Torch returns a view.
    grouped = lang.reshape(a, lang.resized(a.shape, 1, groups, a.shape[1] // groups))
    return lang.reshape(lang.transpose(grouped, 1, 2), a.shape)


def _copy_of(view: Any, *args: Any, **kwargs: Any) -> Any:
    views = symbol_for(view).expand(args, kwargs)
    return map_proxies(functools.partial(clone, memory_format=torch.contiguous_format), views)


for _view in (
    *("alias.default", "diagonal.default", "expand.default", "permute.default", "select.int", "slice.Tensor"),
    *("split.Tensor", "split_with_sizes.default", "squeeze.default", "squeeze.dim", "squeeze.dims"),
    *("t.default", "transpose.int", "unbind.int", "unfold.default", "unsqueeze.default", "view.default"),
):
    _copying, _viewing = attrgetter(_view.replace(".", "_copy."), _view)(aten)
    composite(_copying)(functools.partial(_copy_of, _viewing))


# Padding


def _paddings(a: Proxy, amounts: Sequence[Size]) -> list[tuple[int, Size, Size]]:
    """Dimension, amount before and amount after. Torch lists the last dimension first."""
    return [(a.ndim - 1 - back, *pair) for back, pair in enumerate(zip(amounts[::2], amounts[1::2]))]


@composite(aten.constant_pad_nd.default)
def _constant_pad(a: Proxy, amounts: Sequence[Size], value: Any = 0) -> Proxy:
    requires_grad = a.requires_grad
    for dim, before, after in _paddings(a, amounts):
        kept = lang.narrow(a, dim, max(-before, 0), a.shape[dim] + min(before, 0) + min(after, 0))
        # It is all cut away, but still gets a gradient.
        decline_if(requires_grad and kept is not a and not kept.numel())
        a = lang.pad(kept, dim, max(before, 0), max(after, 0), value)
    return a


def _edge_pad(reflects: bool, a: Proxy, amounts: Sequence[Size]) -> Proxy:
    def border(dim: int, length: Size, at_end: bool) -> list[Proxy]:
        if length <= 0:
            return []
        if reflects:
            return [flip(lang.narrow(a, dim, a.shape[dim] - 1 - length if at_end else 1, length), [dim])]
        edge = lang.narrow(a, dim, a.shape[dim] - 1 if at_end else 0, 1)
        return [lang.expand(edge, lang.resized(a.shape, dim, length))]

    decline_if(not a.numel())
    for dim, before, after in _paddings(a, amounts):
        padded = lang.cat([*border(dim, before, False), a, *border(dim, after, True)], dim)
        a = lang.narrow(padded, dim, max(-before, 0), a.shape[dim] + before + after)
    return a


for _rank in (1, 2, 3):
    composite(getattr(aten, f"reflection_pad{_rank}d").default)(functools.partial(_edge_pad, True))
    composite(getattr(aten, f"replication_pad{_rank}d").default)(functools.partial(_edge_pad, False))
