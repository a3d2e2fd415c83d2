"""Dropout's masks, drawn from torch's generator exactly as eager mode draws them."""

from typing import Any

import torch

from tracecomp.ir import Effect, Proxy, Shape, Symbol
from tracecomp.ops import lang
from tracecomp.ops.aten import aten, composite, decline_if, gradient, library


def _mask_shape(shape: Shape, strides: Shape, probability: float, device: torch.device) -> Proxy:
    return Proxy(shape, torch.bool, device, strides)


@Symbol.running(_mask_shape, effects=Effect.RANDOM, exact_strides=True)
def bernoulli_mask(shape: Shape, strides: Shape, probability: float, device: Any) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=torch.bool, device=device).bernoulli_(probability)


@composite(aten.bernoulli_.float)
def _bernoulli(a: Proxy, probability: float = 0.5, *, generator: Any = None) -> Proxy:
    """The draws do not depend on the dtype, but for float64 on CUDA. So the mask can be kept in one byte."""
    is_known = a.device.type == "cpu" or (a.device.type == "cuda" and a.dtype is not torch.float64)
    decline_if(generator is not None or not is_known)
    return lang.convert(bernoulli_mask(a.shape, a.strides, probability, a.device), a.dtype)


@composite(aten.native_dropout_backward.default)
def _dropout_backward(g: Proxy, mask: Proxy, scale: float) -> Proxy:
    decline_if(not g.dtype.is_floating_point)
    wide = lang.widen(g)
    return lang.convert(wide * lang.convert(mask, wide.dtype) * scale, g.dtype)


@library(aten.native_dropout.default)
def dropout(a: Proxy, probability: float, train: bool | None) -> tuple[Proxy, Proxy]:
    """This kernel stays whole, since its use of the generator depends on how it is launched."""
    return a.like(), a.like(dtype=torch.bool)


def dropped(a: Proxy, mask: Proxy, probability: float) -> Proxy:
    return _dropout_backward(a, mask, 0.0 if probability == 1 else 1 / (1 - probability))


@gradient(dropout, auxiliary_outputs=1)
def _dropout_gradient(g: Proxy, outs: Any, a: Proxy, probability: float, train: bool | None) -> Proxy:
    return dropped(g, outs[1], probability if train else 0)  # For None, only torch's forward scales.
