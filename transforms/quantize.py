"""Weight-only int8 quantization of linear layers."""

import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tracecomp.extend import BoundSymbol, OperatorExecutor, Proxy, Trace, Transform, prims

_FEW_ROWS = 4  # Up to here a product is bound by reading the weight, so a fused loop over int8 wins.

# For each storage and each weight in it: the weight's version, its codes and its scales.
_quantized: weakref.WeakKeyDictionary[Any, dict[Any, tuple[int, Tensor, Tensor]]] = (
    weakref.WeakKeyDictionary()
)


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Codes from -127 to 127, and a scale for each row, such that `codes * scales` is close to `weight`."""
    wide = weight.detach().float()
    scales = (wide.abs().amax(1, keepdim=True) / 127).clamp(min=torch.finfo(torch.float32).tiny)
    return (wide / scales).round().to(torch.int8).contiguous(), scales


def _quantize_once(weight: Tensor) -> tuple[Tensor, Tensor]:
    known = _quantized.setdefault(weight.untyped_storage(), {})
    key = weight.storage_offset(), weight.shape, weight.stride(), weight.dtype
    version = 0 if weight.is_inference() else weight._version
    if key not in known or known[key][0] != version:
        with torch.inference_mode(False):  # A later call may have to save them for backward.
            known[key] = version, *quantize(weight)
    return known[key][1:]


_int8_weight = OperatorExecutor("int8").register_operator(
    "quantized",
    fn=_quantize_once,
    meta=lambda weight: (
        weight.like(weight.shape, torch.int8),
        weight.like((weight.shape[0], 1), torch.float32),
    ),
)


class Int8Weights(Transform):
    """Runs `F.linear` with its weight rounded to int8. The rounding is redone when the weight changes.

    `include` picks layers by the path of their weight, such as `self.blocks.0.fc.weight`. A weight that
    requires grad gets the gradient of its rounded value.
    """

    def __init__(self, include: Callable[[str], bool] | None = None) -> None:
        self.include = include

    def transform_trace(self, trace: Trace) -> Trace:
        paths = {arg: trace.labels.get(arg, "") for arg in trace.args}
        weights = {arg for arg, path in paths.items() if self.include is None or self.include(path)}
        weights |= {
            b.output for b in trace.bound_symbols if b.sym is prims.stop_gradient and b.args[0] in weights
        }

        def replace(bsym: BoundSymbol) -> Proxy | None:
            return _linear(bsym, weights, *bsym.args, **bsym.kwargs) if bsym.sym.fn is F.linear else None

        return trace.rewrite(replace, nested=True)


def _linear(
    bsym: BoundSymbol, weights: set[Proxy], input: Proxy, weight: Proxy, bias: Proxy | None = None
) -> Proxy | None:
    supported = weight.dtype in (torch.float32, torch.bfloat16, torch.float16) and weight.ndim == 2
    if weight not in weights or not supported or not weight.numel() or 0 in weight.strides:
        return None
    codes, scales = _int8_weight(prims.stop_gradient(weight))
    if math.prod(input.shape[:-1]) <= _FEW_ROWS and not weight.requires_grad:
        result = (input.float().unsqueeze(-2) * codes).sum(-1) * scales.squeeze(1)
        return (result if bias is None else result + bias).to(input.dtype)
    rounded = prims.with_history(prims.copy((codes * scales).to(weight.dtype), weight.strides), weight)
    return bsym.substitute({weight: rounded}).emit()
