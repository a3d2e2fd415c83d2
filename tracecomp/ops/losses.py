"""Loss functions."""

from typing import Any

import torch

from tracecomp.ir import Proxy, Size
from tracecomp.ops import lang, prims
from tracecomp.ops.aten import aten, composite, gradient
from tracecomp.ops.lang import scaled, where, widen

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
    if not a.numel():
        return NotImplemented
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
def _nll_loss_backward(
    g: Proxy,
    a: Proxy,
    target: Proxy,
    weight: Proxy | None,
    reduction: int,
    ignored: Size,
    total_weight: Proxy,
) -> Proxy:
    dim, labels = _labels(a, target)
    g = widen(lang.reshape(g, labels.shape) if reduction == _NONE else g)
    g = -(g / widen(total_weight) if reduction == _MEAN else g)
    each = where(labels != ignored, scaled(g, _class_weights(weight, labels)), 0)
    return where(lang.positions(a, dim) == labels, lang.convert(each, a.dtype), 0)


@gradient(*_NLL_LOSSES, auxiliary_outputs=1)
def _nll_loss_gradient(g: Proxy, outs: Any, *args: Any) -> Proxy:
    return _nll_loss_backward(g, *args, outs[1])  # type: ignore[call-arg]
