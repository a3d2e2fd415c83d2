"""Loss functions."""

import math
from collections.abc import Callable
from typing import Any

import torch

from tracecomp.ir import Proxy, Size
from tracecomp.ops import lang, prims
from tracecomp.ops.activations import log_sigmoid
from tracecomp.ops.aten import aten, completed, composite, decline_if, gradient
from tracecomp.ops.lang import scaled, where, widen
from tracecomp.ops.pointwise import promoted

_NONE, _MEAN, _SUM = range(3)  # torch's codes for `reduction`

# Negative log-likelihood

_NLL_LOSSES = (aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)


def _labels(a: Proxy, target: Proxy) -> tuple[int, Proxy]:
    """The class dimension, and the labels shaped to broadcast along it."""
    dim = int(a.ndim > 1)
    return dim, lang.reshape(lang.convert(target, torch.int64), lang.resized(a.shape, dim, 1))


def _class_weights(weight: Proxy | None, labels: Proxy) -> Proxy | None:
    return None if weight is None else widen(lang.take(lang.reshape(weight, (weight.numel(),)), 0, labels))


@composite(*_NLL_LOSSES)
def _nll_loss(a: Proxy, target: Proxy, weight: Proxy | None, reduction: int, ignored: Size) -> Any:
    decline_if(not a.numel())
    dim, labels = _labels(a, target)
    counted = labels != ignored
    valid = ~counted | ((labels >= 0) & (labels < a.shape[dim]))
    prims.require(valid, IndexError, f"Target is out of bounds for {a.shape[dim]} classes.")
    weights = _class_weights(weight, labels)
    losses = where(counted, -scaled(widen(prims.gather(a, dim, labels)), weights), 0)
    if reduction == _NONE and a.ndim > 1:
        return lang.squeeze(lang.convert(losses, a.dtype), [dim]), lang.full_like(a, 0, ())
    weights = lang.convert(counted, losses.dtype) if weights is None else where(counted, weights, 0)
    total, total_weight = (lang.sum_to(x, ()) for x in (losses, weights))
    loss = total / total_weight if reduction == _MEAN else total
    return lang.convert(loss, a.dtype), lang.convert(total_weight, a.dtype)


@composite(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def _nll_loss_backward(g: Proxy, a: Proxy, target: Proxy, *options: Any) -> Proxy:
    weight, reduction, ignored, total_weight = options
    dim, labels = _labels(a, target)
    g = widen(lang.reshape(g, labels.shape) if reduction == _NONE else g)
    g = -(g / widen(total_weight) if reduction == _MEAN else g)
    each = where(labels != ignored, scaled(g, _class_weights(weight, labels)), 0)
    return where(lang.positions(a, dim) == labels, lang.convert(each, a.dtype), 0)


gradient(*_NLL_LOSSES, auxiliary_outputs=1)(lambda g, outs, *args: _nll_loss_backward(g, *args, outs[1]))


# Losses that compare two tensors element by element


def _reduced(losses: Proxy, reduction: int, dtype: torch.dtype) -> Proxy:
    if reduction != _NONE:
        total = lang.sum_to(losses, ())
        losses = total / losses.numel() if reduction == _MEAN else total
    return lang.convert(losses, dtype)


def _spread(g: Proxy, reduction: int, a: Proxy, target: Proxy) -> Proxy:
    """The cotangent of each element's loss."""
    count = math.prod(lang.broadcast_shapes(a.shape, target.shape))
    return widen(g) / count if reduction == _MEAN else widen(g)


def _distance_loss(overload: Any, loss: Callable[..., Proxy], slope: Callable[..., Proxy]) -> None:
    """Registers a loss that is a function of `a - target`."""

    @composite(overload)
    def decomposition(a: Proxy, target: Proxy, reduction: int = _MEAN, *parameters: float) -> Proxy:
        dtype, (a, target) = promoted(a, target)
        return _reduced(loss(a - target, *parameters), reduction, dtype)

    @gradient(overload)
    def vjp(g: Proxy, out: Proxy, a: Proxy, target: Proxy, reduction: int = _MEAN, *parameters: float) -> Any:
        result = slope(widen(a) - widen(target), *parameters) * _spread(g, reduction, a, target)
        return lang.gradient_for(a, result), lang.gradient_for(target, -result)


def _smooth_l1(gap: Proxy, beta: float = 1.0) -> Proxy:
    return where(abs(gap) < beta, 0.5 * gap * gap / beta, abs(gap) - 0.5 * beta)


def _huber(gap: Proxy, delta: float = 1.0) -> Proxy:
    return where(abs(gap) < delta, 0.5 * gap * gap, delta * (abs(gap) - 0.5 * delta))


_distance_loss(aten.mse_loss.default, lambda gap: gap * gap, lambda gap: 2 * gap)
_distance_loss(aten.smooth_l1_loss.default, _smooth_l1, lambda gap, beta=1.0: lang.clamp(gap / beta, -1, 1))
_distance_loss(aten.huber_loss.default, _huber, lambda gap, delta=1.0: lang.clamp(gap, -delta, delta))


@composite(aten.mse_loss_backward.default)
def _mse_loss_backward(g: Proxy, a: Proxy, target: Proxy, reduction: int) -> Proxy:
    return lang.convert(2 * (widen(a) - widen(target)) * _spread(g, reduction, a, target), a.dtype)


@composite(aten.soft_margin_loss.default)
def _soft_margin_loss(a: Proxy, target: Proxy, reduction: int = _MEAN) -> Proxy:
    decline_if(a.shape != target.shape or a.dtype is not target.dtype)
    return _reduced(prims.log1p(prims.exp(-widen(a) * widen(target))), reduction, a.dtype)


@composite(aten.binary_cross_entropy.default)
def _binary_cross_entropy(
    a: Proxy, target: Proxy, weight: Proxy | None = None, reduction: int = _MEAN
) -> Proxy:
    decline_if(a.shape != target.shape)
    p, target = widen(a), widen(target)
    for name, values in (("input", p), ("target", target)):
        message = f"all elements of {name} should be between 0 and 1"
        prims.require((values >= 0) & (values <= 1), RuntimeError, message)
    losses = (target - 1) * lang.maximum(prims.log1p(-p), -100) - target * lang.maximum(prims.log(p), -100)
    return _reduced(scaled(losses, weight), reduction, a.dtype)


@gradient(aten.binary_cross_entropy.default)
def _binary_cross_entropy_gradient(
    g: Proxy, out: Proxy, a: Proxy, target: Proxy, weight: Proxy | None = None, reduction: int = _MEAN
) -> Any:
    p, g = widen(a), scaled(_spread(g, reduction, a, target), weight)
    for_a = g * (p - widen(target)) / lang.maximum((1 - p) * p, 1e-12)
    return lang.gradient_for(a, for_a), lang.gradient_for(target, -prims.log(p / (1 - p)) * g)


@composite(aten.binary_cross_entropy_with_logits.default)
def _cross_entropy_of_logits(
    a: Proxy, target: Proxy, weight: Any = None, positive: Any = None, reduction: int = _MEAN
) -> Proxy:
    decline_if(any(other is not None and other.dtype is not a.dtype for other in (target, weight, positive)))
    emphasis = None if positive is None else (positive - 1) * target + 1
    losses = (1 - target) * a - scaled(lang.convert(log_sigmoid(widen(a)), a.dtype), emphasis)
    return _reduced(widen(scaled(losses, weight)), reduction, a.dtype)


@gradient(aten.binary_cross_entropy_with_logits.default)
def _cross_entropy_of_logits_gradient(g: Proxy, out: Proxy, a: Proxy, target: Proxy, *options: Any) -> Any:
    weight, positive, reduction = completed(options, None, None, _MEAN)
    logits, wanted, g = widen(a), widen(target), scaled(_spread(g, reduction, a, target), weight)
    if positive is None:
        for_a, for_target = prims.sigmoid(logits) - wanted, -logits
    else:
        stressed = widen(positive) * wanted
        for_a = (stressed + 1 - wanted) * prims.sigmoid(logits) - stressed
        for_target = log_sigmoid(-logits) - widen(positive) * log_sigmoid(logits)
    return lang.gradient_for(a, for_a * g), lang.gradient_for(target, for_target * g)
