"""Weight-only int8 quantization of linear layers."""

import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tracecomp import torch_internals
from tracecomp.ir import BoundSymbol, Proxy, Symbol, Trace
from tracecomp.ir.sizes import is_symbolic
from tracecomp.ops import lang, linalg, prims
from tracecomp.ops.aten import aten, symbol_for
from tracecomp.transforms.base import Transform
from tracecomp.transforms.flatten import emit_again

_FEW_ROWS_ON_GPU = 4  # Up to here a fused loop over the codes serves. With more, cuBLAS gets them as floats.
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)

# For each storage and each weight in it: the weight's version, and its codes and scales.
_known = weakref.WeakKeyDictionary[Any, dict[Any, tuple[int, tuple[Tensor, Tensor]]]]()


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Codes from -127 to 127, and a scale for each row, such that `codes * scales` is close to `weight`."""
    wide = weight.detach().float()
    scales = (wide.abs().amax(1, keepdim=True) / 127).clamp(min=torch.finfo(torch.float32).tiny)
    return (wide / scales).round_().to(torch.int8).contiguous(), scales


def _quantized_shapes(weight: Proxy) -> tuple[Proxy, Proxy]:
    return weight.like(weight.shape, torch.int8), weight.like((weight.shape[0], 1), torch.float32)


@Symbol.running(_quantized_shapes, "int8", exact_strides=True)
def quantized(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Rounds each version of a weight once. An export stores the results in place of the weight."""
    known = _known.setdefault(weight.untyped_storage(), {})
    key = weight.storage_offset(), weight.shape, weight.stride(), weight.dtype
    found, version = known.get(key), torch_internals.version_of(weight)
    if found is None or found[0] != version:
        with torch.inference_mode(False):  # A later call may have to save them for backward.
            found = known[key] = version, quantize(weight)
    return found[1]


class Int8Weights(Transform):
    """Runs `F.linear` with its weight rounded to int8. The rounding is redone when the weight changes.

    `include` picks layers by the path of their weight, such as `self.blocks.0.fc.weight`. An embedding that
    is tied to one of them is rounded too. A weight that requires grad gets its rounded value's gradient.
    """

    targets = (F.linear,)

    def __init__(self, include: Callable[[str], bool] | None = None) -> None:
        self.include = include

    def transform_trace(self, trace: Trace) -> Trace:
        eligible = {
            arg: arg
            for arg in trace.args
            if (self.include is None or self.include(trace.labels.get(arg, ""))) and _can_be_rounded(arg)
        }
        for step in (leaf for bsym in trace.bound_symbols for leaf in bsym.leaves()):
            if step.sym is prims.stop_gradient and step.args[0] in eligible:
                eligible[step.output] = eligible[step.args[0]]
        rounded: set[Proxy] = set()

        def linear(bsym: BoundSymbol) -> Proxy | None:
            named = dict(zip(("input", "weight", "bias"), bsym.args)) | bsym.kwargs
            if bsym.sym.fn is not F.linear or named["weight"] not in eligible:
                return None
            rounded.add(eligible[named["weight"]])
            return _replaced(bsym, named["weight"], _linear, named["input"], named.get("bias"))

        def lookup(bsym: BoundSymbol) -> Proxy | None:
            is_tied = bsym.sym is symbol_for(aten.embedding.default) and eligible.get(bsym.args[0]) in rounded
            return _replaced(bsym, bsym.args[0], _lookup, bsym.args[1]) if is_tied else None

        return trace.rewrite(linear, nested=True).rewrite(lookup, nested=True)


def _can_be_rounded(weight: Proxy) -> bool:
    return weight.dtype in _FLOATS and weight.ndim == 2 and bool(weight.numel()) and 0 not in weight.strides


def _replaced(bsym: BoundSymbol, weight: Proxy, compute: Callable[..., Proxy], *operands: Any) -> Proxy:
    """The values come from the codes. Only the weight's own gradient needs it as floats again."""
    codes, scales = quantized(prims.stop_gradient(weight))
    if not weight.requires_grad:
        return lang.convert(compute(codes, scales, *operands), weight.dtype)
    constants = [None if operand is None else prims.stop_gradient(operand) for operand in operands]
    result = lang.convert(compute(codes, scales, *constants), weight.dtype)
    floats = prims.copy(lang.convert(codes * scales, weight.dtype), weight.strides)
    history = emit_again(bsym.substitute({weight: prims.with_history(floats, weight)}))
    return prims.with_history(result, history)


def _linear(codes: Proxy, scales: Proxy, x: Proxy, bias: Proxy | None) -> Proxy:
    """Executors fuse the conversion of the codes into the product."""
    rows, (outputs, inputs) = math.prod(x.shape[:-1]), codes.shape
    wide, flat = lang.convert(codes, torch.float32), lang.reshape(lang.widen(x), (rows, inputs))
    if x.device.type != "cpu" and not is_symbolic(rows) and rows <= _FEW_ROWS_ON_GPU:
        product = lang.sum(lang.unsqueeze(flat, 1) * wide, [2])
    else:
        product = linalg.mm(flat, lang.transpose(wide))
    result = lang.reshape(product, (*x.shape[:-1], outputs)) * lang.reshape(scales, (outputs,))
    return result if bias is None else result + lang.widen(bias)


def _lookup(codes: Proxy, scales: Proxy, index: Proxy) -> Proxy:
    embedding = symbol_for(aten.embedding.default)
    return embedding(codes, index) * embedding(scales, index)
