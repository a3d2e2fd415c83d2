"""Softmax, and layer, group and batch normalization."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from tracecomp.ir import Proxy, Shape, Size, Symbol, map_proxies
from tracecomp.ops import lang, prims
from tracecomp.ops.aten import aten, composite, decline_if, gradient, needs_grad, symbol_for
from tracecomp.ops.lang import scaled, widen
from tracecomp.ops.reductions import count, reduced_dims

# Softmax


def _softmax(in_logs: bool, a: Proxy, dim: int, half_to_float: bool) -> Proxy:
    decline_if(not a.dtype.is_floating_point)  # Torch takes integers if there are none.
    dims, wide = reduced_dims(a, dim), widen(a)
    shifted = wide - lang.reduce(prims.amax, wide, dims) if a.numel() else wide
    weights = prims.exp(shifted)
    total = lang.sum(weights, dims)
    result = shifted - prims.log(total) if in_logs else weights * prims.reciprocal(total)
    return result if half_to_float else lang.convert(result, a.dtype)


@composite(aten._safe_softmax.default)
def _safe_softmax(a: Proxy, dim: int, dtype: torch.dtype | None = None) -> Proxy:
    """A row that is masked throughout gives zeros."""
    decline_if(not a.numel())
    dims, dtype = reduced_dims(a, dim), dtype or a.dtype
    a = widen(lang.convert(a, dtype))
    peak = lang.reduce(prims.amax, a, dims)
    masked = peak == -math.inf
    weights = prims.exp(a - lang.where(masked, 0, peak))
    return lang.convert(weights * lang.where(masked, 0, prims.reciprocal(lang.sum(weights, dims))), dtype)


def _softmax_backward(in_logs: bool, g: Proxy, out: Proxy, dim: int, dtype: torch.dtype) -> Proxy:
    g, out, dims = widen(g), widen(out), reduced_dims(g, dim)
    result = g - prims.exp(out) * lang.sum(g, dims) if in_logs else out * (g - lang.sum(g * out, dims))
    return lang.convert(result, dtype)


for _name, _in_logs in (("_softmax", False), ("_log_softmax", True)):
    composite(getattr(aten, _name).default)(functools.partial(_softmax, _in_logs))
    composite(getattr(aten, f"{_name}_backward_data").default)(functools.partial(_softmax_backward, _in_logs))
_SOFTMAXES = (aten._softmax.default, aten._safe_softmax.default)
gradient(*_SOFTMAXES)(lambda g, out, a, dim, *_: _softmax_backward(False, g, out, dim, a.dtype))
gradient(aten._log_softmax.default)(lambda g, out, a, dim, _: _softmax_backward(True, g, out, dim, a.dtype))


# What the three norms share. Parameters and statistics come shaped to broadcast against the operand.


def _shaped(tensor: Proxy | None, shape: Shape) -> Any:
    return None if tensor is None else lang.reshape(widen(tensor), shape)


def _normalize(
    a: Proxy, weight: Any, bias: Any, eps: float, shape: Shape, dims: Sequence[int], *known: Proxy
) -> tuple[Proxy, Proxy, Proxy, Proxy]:
    """The result, mean, inverse deviation and biased variance. Mean and variance may be `known`."""
    wide = widen(a)
    mean = _shaped(known[0], shape) if known else lang.mean(wide, dims)
    centered = wide - mean
    variance = _shaped(known[1], shape) if known else lang.mean(centered * centered, dims)
    rstd, weight, bias = prims.rsqrt(variance + eps), _shaped(weight, shape), _shaped(bias, shape)
    if weight is not None and lang.broadcast_shapes(weight.shape, rstd.shape) == centered.shape:
        result = centered * rstd * weight
    else:
        result = centered * scaled(rstd, weight)
    return lang.convert(result if bias is None else result + bias, a.dtype), mean, rstd, variance


def _norm_gradients(
    g: Proxy, a: Proxy, mean: Proxy, rstd: Proxy, weight: Any, bias: Any, shape: Shape, dims: Sequence[int]
) -> tuple[Proxy, Proxy | None, Proxy | None]:
    """Gradients for `a`, `weight` and `bias`. The parameters broadcast as `shape`."""
    g, scale = widen(g), _shaped(weight, shape)
    normal = (widen(a) - mean) * rstd
    # Where the parameters are constant too, one pair of sums serves all three gradients.
    shared = [dim for dim in dims if shape[dim] == 1]
    plain, weighted = lang.sum(g, shared), lang.sum(g * normal, shared)
    size = count(a, dims)
    shift, tilt = (lang.sum(scaled(sums, scale), dims) / size for sums in (plain, weighted))
    for_a = lang.convert((scaled(g, scale) - shift - normal * tilt) * rstd, a.dtype)
    return for_a, _for_parameter(weight, weighted, shape), _for_parameter(bias, plain, shape)


def _for_parameter(parameter: Proxy | None, terms: Proxy, shape: Shape) -> Proxy | None:
    if parameter is None or not needs_grad(parameter):
        return None
    return lang.reshape(lang.convert(lang.sum_to(terms, shape), parameter.dtype), parameter.shape)


def _statistics_type(a: Proxy, *parameters: Proxy | None) -> torch.dtype:
    """On the CPU the statistics have the parameters' dtype. On a GPU they are never half precision."""
    if a.device.type != "cpu":
        return torch.promote_types(a.dtype, torch.float32)
    return next((parameter.dtype for parameter in parameters if parameter is not None), a.dtype)


# Layer norm


def _layer_dims(a: Proxy, normalized: Sequence[Size]) -> tuple[Shape, range]:
    outer = a.ndim - len(normalized)
    return (1,) * outer + tuple(normalized), range(outer, a.ndim)


@composite(aten.native_layer_norm.default)
def _layer_norm(a: Proxy, normalized: Sequence[Size], weight: Any, bias: Any, eps: float) -> Any:
    decline_if(not a.numel())
    result, mean, rstd, _ = _normalize(a, weight, bias, eps, *_layer_dims(a, normalized))
    return result, *(lang.convert(x, _statistics_type(a, weight, bias)) for x in (mean, rstd))


@gradient(aten.native_layer_norm.default, auxiliary_outputs=2)
def _layer_norm_gradient(
    g: Proxy, outs: Any, a: Proxy, normalized: Sequence[Size], weight: Any, bias: Any, eps: float
) -> Any:
    shape, dims = _layer_dims(a, normalized)
    for_a, *others = _norm_gradients(g, a, widen(outs[1]), widen(outs[2]), weight, bias, shape, dims)
    return for_a, None, *others


# Group norm


def _grouped(a: Proxy, groups: int) -> tuple[Proxy, Shape, range]:
    """`a` with its channels split into groups, the parameters' shape, and the dimensions of a group."""
    split = (groups, a.shape[1] // groups)
    grouped = lang.reshape(a, lang.resized(a.shape, 1, *split))
    return grouped, (1, *split, *(1,) * (a.ndim - 2)), range(2, a.ndim + 1)


@composite(aten.native_group_norm.default)
def _group_norm(
    a: Proxy, weight: Any, bias: Any, batch: Size, channels: Size, area: Size, groups: int, eps: float
) -> Any:
    decline_if(not a.numel() or a.shape[:2] != (batch, channels))
    grouped, shape, dims = _grouped(a, groups)
    result, mean, rstd, _ = _normalize(grouped, weight, bias, eps, shape, dims)
    dtype = _statistics_type(a, weight, bias) if a.device.type == "cpu" else a.dtype
    statistics = [lang.reshape(lang.convert(x, dtype), (batch, groups)) for x in (mean, rstd)]
    return lang.reshape(result, a.shape), *statistics


@gradient(aten.native_group_norm.default, auxiliary_outputs=2)
def _group_norm_gradient(g: Proxy, outs: Any, a: Proxy, weight: Any, bias: Any, *_: Any) -> Any:
    batch, groups = outs[1].shape
    grouped, shape, dims = _grouped(a, groups)
    mean, rstd = (_shaped(x, (batch, groups, *(1,) * len(dims))) for x in outs[1:])
    g = lang.reshape(g, grouped.shape)
    for_a, *others = _norm_gradients(g, grouped, mean, rstd, weight, bias, shape, dims)
    return lang.reshape(for_a, a.shape), *others


# Batch norm


def _channel_dims(a: Proxy) -> tuple[Shape, list[int]]:
    return (1, a.shape[1], *(1,) * (a.ndim - 2)), [0, *range(2, a.ndim)]


@composite(aten._native_batch_norm_legit_functional.default)
def _batch_norm_functional(
    a: Proxy, weight: Any, bias: Any, means: Any, variances: Any, training: bool, momentum: float, eps: float
) -> Any:
    """The result, the batch's mean and inverse deviation, and the new running statistics."""
    decline_if(not a.numel())
    shape, dims = _channel_dims(a)
    dtype, known = _statistics_type(a, weight, bias, means), () if training else (means, variances)
    result, mean, rstd, variance = _normalize(a, weight, bias, eps, shape, dims, *known)
    if training or a.device.type != "cpu":
        saved = [lang.reshape(lang.convert(x, dtype), shape[1:2]) for x in (mean, rstd)]
    else:
        saved = [lang.full_like(a, 0, (0,), dtype)] * 2

    def updated(running: Proxy | None, batch: Proxy, factor: float) -> Proxy | None:
        if running is None or not training:
            return running
        batch = lang.reshape(batch, running.shape)
        return lang.convert((momentum * factor) * batch + (1 - momentum) * widen(running), running.dtype)

    size = count(a, dims)
    unbiased = size / (size - 1) if size > 1 else math.nan
    return result, *saved, updated(means, mean, 1), updated(variances, variance, unbiased)


@composite(aten.native_batch_norm.default)
def _batch_norm(*args: Any) -> Any:
    means, variances, training = args[3:6]
    decline_if(training and (means is not None or variances is not None))  # These calls write to them.
    return _batch_norm_functional(*args)[:3]


@Symbol.running(module="kernels")
def cudnn_scratch(a: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, eps: float) -> torch.Tensor:
    """What cuDNN's forward leaves for its backward. Ours does not read it, so it is nearly always dropped."""
    return aten.cudnn_batch_norm(a, weight, bias, None, None, True, 0.0, eps)[3]


def decompose_batch_norm(args: Sequence[Any], results: Sequence[torch.Tensor], running: Sequence[Any]) -> Any:
    """For a call in training that gave `results`: their proxies, and the new running statistics."""
    functional = symbol_for(aten._native_batch_norm_legit_functional.default)
    outs = functional.decompose(args, {}, (*results[:3], *running))
    if outs is NotImplemented:
        return None, None
    operands = (*map_proxies(prims.stop_gradient, tuple(args[:3])), args[7]) if results[3:] else ()
    scratch = [cudnn_scratch.emit(operands, {}, Proxy.describing(tensor)) for tensor in results[3:]]
    return (*outs[:3], *scratch), outs[3:]


@composite(aten.cudnn_batch_norm.default)
def _cudnn_batch_norm(*args: Any) -> Any:
    a, weight, training = args[0], args[1], args[5]
    decline_if(training)  # Only cuDNN knows the size of its scratch memory: see `decompose_batch_norm`.
    result = _batch_norm_functional(*args)[0]
    return result, *(lang.full_like(a, 0, (0,), dtype) for dtype in (weight.dtype, weight.dtype, torch.uint8))


@gradient(aten.cudnn_batch_norm.default, auxiliary_outputs=3)
@gradient(aten._native_batch_norm_legit_functional.default, auxiliary_outputs=4)
@gradient(aten.native_batch_norm.default, auxiliary_outputs=2)
def _batch_norm_gradient(
    g: Proxy, outs: Any, a: Proxy, weight: Any, bias: Any, means: Any, variances: Any, *options: Any
) -> Any:
    training, _, eps = options
    shape, dims = _channel_dims(a)
    if training:
        mean, rstd = (_shaped(x, shape) for x in outs[1:3])
        return _norm_gradients(g, a, mean, rstd, weight, bias, shape, dims)
    g, rstd = widen(g), prims.rsqrt(_shaped(variances, shape) + eps)
    weighted = lang.sum(g * (widen(a) - _shaped(means, shape)), dims) * rstd
    for_a = lang.convert(g * scaled(rstd, _shaped(weight, shape)), a.dtype)
    return for_a, _for_parameter(weight, weighted, shape), _for_parameter(bias, g, shape)


# Others


@composite(aten._fused_rms_norm.default)
def _rms_norm(a: Proxy, normalized: Sequence[Size], weight: Proxy | None, eps: float | None) -> Any:
    """What `rms_norm` calls on a GPU. On the CPU torch breaks it down itself."""
    decline_if(not a.numel())
    shape, dims = _layer_dims(a, normalized)
    wide = widen(a)
    rstd = prims.rsqrt(lang.mean(wide * wide, dims) + (torch.finfo(wide.dtype).eps if eps is None else eps))
    return lang.convert(scaled(wide * rstd, _shaped(weight, shape)), a.dtype), rstd


@gradient(aten._fused_rms_norm.default, auxiliary_outputs=1)
def _rms_norm_gradient(g: Proxy, outs: Any, a: Proxy, normalized: Sequence[Size], weight: Any, _: Any) -> Any:
    shape, dims = _layer_dims(a, normalized)
    g, normal = widen(g), widen(a) * outs[1]
    weighted = scaled(g, _shaped(weight, shape))
    for_a = (weighted - normal * lang.mean(weighted * normal, dims)) * outs[1]
    return lang.convert(for_a, a.dtype), None, _for_parameter(weight, g * normal, shape)


@composite(aten._weight_norm_interface.default)
def _weight_norm(direction: Proxy, length: Proxy, dim: int = 0) -> tuple[Proxy, Proxy]:
    wide = widen(direction)
    norm = prims.sqrt(lang.sum(wide * wide, [other for other in range(wide.ndim) if other != dim]))
    result = wide * (_shaped(length, norm.shape) / norm)
    return lang.convert(result, direction.dtype), lang.reshape(norm, length.shape)
