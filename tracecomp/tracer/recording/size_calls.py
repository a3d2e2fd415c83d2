"""Composite operators that would pin a symbolic number in C++, restated in calls that keep it.

Each runs on shadows, and returns NotImplemented to let torch's own run.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tracecomp.ir.sizes import is_symbolic
from tracecomp.ops.aten import aten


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
    sizes = (tensor.numel() for tensor in tensors if tensor is not None)
    if not (is_symbolic(momentum) and a.numel() and all(size == a.shape[1] for size in sizes)):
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
