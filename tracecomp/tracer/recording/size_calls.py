"""Torch functions that would pin a symbolic number in C++, restated in calls that keep it."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tracecomp.ir.sizes import hints, is_symbolic
from tracecomp.ops.aten import aten

_INTEGERS = (torch.int64, torch.int32)

# Functions. Each runs with the function mode on, and returns NotImplemented to let torch's own run.


def _is_position(entry: Any) -> bool:
    if type(entry) is slice:
        return any(map(_is_position, (entry.start, entry.stop, entry.step)))
    return isinstance(entry, Tensor) and not entry.ndim and entry.dtype in _INTEGERS


def _as_number(entry: Any) -> Any:
    if type(entry) is slice:
        return slice(*map(_as_number, (entry.start, entry.stop, entry.step)))
    return entry.item() if _is_position(entry) else entry


def _width(entry: Any) -> int | None:
    """How many dimensions an entry of a subscript takes up, if that is easily told."""
    if isinstance(entry, Tensor):
        return entry.ndim if entry.dtype in (torch.bool, torch.uint8) else 1
    if entry is None or entry is Ellipsis or type(entry) is bool:
        return 0
    return 1 if isinstance(entry, (int, slice)) else None


def subscript(apply: Callable[..., Any], tensor: Tensor, index: Any, *value: Any) -> Any:
    """Torch reads a 0-dim integer tensor as a number, and selects by each integer before anything else."""
    entries = list(index) if type(index) is tuple else [index]
    if any(map(_is_position, entries)):
        return apply(tensor, tuple(map(_as_number, entries)), *value)
    place = next((at for at, entry in enumerate(entries) if is_symbolic(entry)), None)
    widths: list[Any] = [] if place is None else list(map(_width, entries))
    if place is None or None in widths or sum(widths) > tensor.ndim:
        return NotImplemented
    from_the_end = any(entry is Ellipsis for entry in entries[:place])
    dim = -sum(widths[place:]) if from_the_end else sum(widths[:place])
    return apply(tensor.select(dim, entries.pop(place)), tuple(entries), *value)


def is_plain_subscript(index: Any) -> bool:
    return not any(_is_position(x) or is_symbolic(x) for x in (index if type(index) is tuple else (index,)))


def tensor_of_numbers(data: Any, **options: Any) -> Any:
    items = data if isinstance(data, (tuple, list)) else [data]
    are_numbers = all(type(item) in (bool, int, float) for item in hints(items))  # Numpy's have dtypes.
    if not (are_numbers and any(map(is_symbolic, items)) and {"dtype", "device"}.issuperset(options)):
        return NotImplemented
    if options.get("dtype") is None:
        has_floats = any(isinstance(item, float) for item in hints(items))
        options["dtype"] = torch.get_default_dtype() if has_floats else torch.int64
    parts = [torch.full((), item, **options) for item in items]
    return torch.stack(parts) if items is data else parts[0]


# Composite operators. Each runs on shadows, and returns NotImplemented likewise.


def _dropout(a: Tensor, p: float, train: bool, in_place: bool, by_channel: bool) -> Any:
    if not (train and 0 < p < 1 and a.numel() and (a.ndim >= 2 if by_channel else is_symbolic(p))):
        return NotImplemented
    if a.is_cuda and not (in_place or by_channel):
        return torch.native_dropout(a, p, train)[0]
    noise = a.new_empty((*a.shape[:2], *[1] * (a.ndim - 2))) if by_channel else torch.empty_like(a)
    noise.bernoulli_(1 - p).div_(1 - p)
    return a.mul_(noise) if in_place else a * noise


def _batch_norm(a: Tensor, *arguments: Any) -> Any:
    *tensors, training, momentum, eps, _cudnn = arguments
    if not (
        is_symbolic(momentum) and a.numel() and all(t is None or t.numel() == a.shape[1] for t in tensors)
    ):
        return NotImplemented
    return aten.native_batch_norm.default(a, *tensors, training, momentum, float(eps))[0]


def _upsample(plain: Any, a: Tensor, sizes: Any, *arguments: Any) -> Any:
    *options, factors = arguments
    if (sizes is None) == (factors is None) or len(sizes or factors) != a.ndim - 2:
        return NotImplemented
    if sizes is None:
        pairs = zip(a.shape[2:], factors)
        sizes = [size * int(by) if by.is_integer() else math.trunc(size * by) for size, by in pairs]
    return plain(a, sizes, *options, *(factors or ()))


RESTATED_OPERATORS: dict[Any, Callable[..., Any]] = {
    aten.dropout.default: functools.partial(_dropout, in_place=False, by_channel=False),
    aten.dropout_.default: functools.partial(_dropout, in_place=True, by_channel=False),
    aten.feature_dropout.default: functools.partial(_dropout, in_place=False, by_channel=True),
    aten.feature_dropout_.default: functools.partial(_dropout, in_place=True, by_channel=True),
    aten.batch_norm.default: _batch_norm,
}
for _packet in (
    *(aten.upsample_nearest1d, aten.upsample_nearest2d, aten.upsample_nearest3d),
    *(aten._upsample_nearest_exact1d, aten._upsample_nearest_exact2d, aten._upsample_nearest_exact3d),
    *(aten.upsample_linear1d, aten.upsample_bilinear2d, aten.upsample_bicubic2d, aten.upsample_trilinear3d),
):
    RESTATED_OPERATORS[_packet.vec] = functools.partial(_upsample, _packet.default)
