"""Operators that make, fill, copy or convert tensors."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from tracecomp.ir import Proxy, Size, layout
from tracecomp.ops import lang, prims
from tracecomp.ops.aten import HostNumbers, aten, composite, decline_if, gradient, register
from tracecomp.ops.dtypes import STORED, Number, Operand, result_type

_CPU = torch.device("cpu")


def _placement(options: dict[str, Any], dtype: torch.dtype, device: torch.device = _CPU) -> Any:
    """The dtype and device that a factory's options ask for. It declines what primitives cannot make."""
    dtype, device = options.get("dtype") or dtype, torch.device(options.get("device") or device)
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    plain = options.get("layout") in (None, torch.strided) and not options.get("pin_memory")
    known = device == _CPU or device.type == "cuda"
    decline_if(not (plain and known and dtype in STORED))
    return dtype, device


def _full(shape: Sequence[Size], value: Number, like: Proxy | None = None, **options: Any) -> Proxy:
    defaults = (result_type(value), _CPU) if like is None else (like.dtype, like.device)
    dtype, device = _placement(options, *defaults)
    return prims.full(tuple(shape), lang.stored(value, dtype), dtype, device)


def _register_fills(value: float, plain: Any, new: Any, like: Any) -> None:
    composite(plain)(lambda shape, value=value, **options: _full(shape, value, **options))
    composite(new.default)(lambda a, shape, value=value, **options: _full(shape, value, a, **options))
    composite(like.default)(lambda a, value=value, **options: _full(a.shape, value, a, **options))


_register_fills(math.nan, aten.full.default, aten.new_full, aten.full_like)  # These are given their value.
_register_fills(0.0, aten.zeros.default, aten.new_zeros, aten.zeros_like)
_register_fills(0.0, aten.empty.memory_format, aten.new_empty, aten.empty_like)
_register_fills(1.0, aten.ones.default, aten.new_ones, aten.ones_like)


@composite(aten.empty_strided.default)
def _empty_strided(shape: Sequence[Size], strides: Sequence[Size], **options: Any) -> Proxy:
    decline_if(layout.overlaps_itself(shape, strides))
    return _full(shape, 0.0, **options)


@composite(aten.scalar_tensor.default)
def _scalar_tensor(value: Number, *, dtype: torch.dtype | None = None, **options: Any) -> Proxy:
    return _full((), value, dtype=dtype or torch.get_default_dtype(), **options)


composite(aten.new_empty_strided.default)(lambda a, *rest, **more: _empty_strided(*rest, like=a, **more))


@composite(aten.arange.start, aten.arange.start_step)
def _arange(start: Number, end: Number, step: Number = 1, **options: Any) -> Proxy:
    natural = result_type(start, end, step)
    dtype, device = _placement(options, natural)
    decline_if(natural.is_floating_point and not dtype.is_floating_point)
    decline_if(start % 1 or step % 1)  # The last bit is the kernel's own, and may decide an index.
    if natural.is_floating_point:
        values = lang.convert(prims.iota(math.ceil((end - start) / step), device), torch.float64)
    else:
        values = prims.iota(max(-((start - end) // step), 0), device)
    values = lang.scaled(values, step)
    return lang.convert(values + start if start or step < 0 else values, dtype)  # 0 * step may be -0.0.


composite(aten.arange.default)(lambda end, **options: _arange(0, end, **options))


@composite(aten.eye.default, aten.eye.m)
def _eye(rows: Size, columns: Size | None = None, **options: Any) -> Proxy:
    dtype, device = _placement(options, torch.get_default_dtype())
    row = lang.unsqueeze(prims.iota(rows, device), 1)
    return lang.convert(row == prims.iota(rows if columns is None else columns, device), dtype)


def _moved(a: Proxy, device: torch.device, non_blocking: bool) -> Proxy:
    """The other copies are left to torch, whose autograd gives each side's backward its own stream."""
    routes = [("cpu", "cuda")] if a.requires_grad else [("cpu", "cuda"), ("cuda", "cpu")]
    decline_if(a.device != device and (non_blocking or (a.device.type, device.type) not in routes))
    return lang.moved(a, device)


_FILLS = (aten.fill.Scalar, aten.fill_.Scalar, aten.fill.Tensor, aten.fill_.Tensor, aten.zero_.default)
_COPIES = (aten.copy.default, aten.copy_.default)
register(*_COPIES, host_numbers=HostNumbers.AS_GIVEN)


@composite(*_FILLS, *_COPIES)
def _copy(a: Proxy, source: Operand = 0, non_blocking: bool = False) -> Proxy:
    if not isinstance(source, Proxy):
        return lang.full_like(a, source)
    source = lang.squeeze(_moved(source, a.device, non_blocking), range(source.ndim - a.ndim))
    return lang.expand(lang.convert(source, a.dtype), a.shape)


@gradient(*_FILLS, *_COPIES, aten.bernoulli_.float)
def _overwrite_gradient(g: Proxy, out: Proxy, a: Proxy, *source: Any, **_: Any) -> tuple[Proxy, ...]:
    """What was overwritten gets zeros, as in eager mode, and not None."""
    if not source or not isinstance(source[0], Proxy):
        return (lang.full_like(a, 0),)
    padded = lang.reshape(g, (1,) * (source[0].ndim - g.ndim) + g.shape)
    for_source: Any = lang.gradient_for(source[0], padded)
    return lang.full_like(a, 0), lang.moved(for_source, source[0].device)


@composite(aten.clone.default, aten.lift_fresh_copy.default)
def clone(a: Proxy, *, memory_format: torch.memory_format | None = None) -> Proxy:
    if memory_format is torch.contiguous_format:
        return prims.copy(a, layout.contiguous_strides(a.shape))
    if memory_format in (torch.channels_last, torch.channels_last_3d):
        return prims.copy(a, layout.strides_in_order(a.shape, [0, *range(2, a.ndim), 1]))
    return prims.copy(a, layout.dense_strides(a.shape, a.strides))


@composite(aten._to_copy.default)
def _to_copy(a: Proxy, *, memory_format: torch.memory_format | None = None, **options: Any) -> Proxy:
    dtype, device = _placement(options, a.dtype, a.device)
    a = _moved(a, device, options.get("non_blocking", False))
    if dtype is not a.dtype and memory_format in (None, torch.preserve_format):
        return prims.convert(a, dtype)
    return clone(lang.convert(a, dtype), memory_format=memory_format)
