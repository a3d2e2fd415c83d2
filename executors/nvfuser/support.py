"""What nvFuser calls our dtypes and primitives, and what it cannot compute as eager mode does."""

import torch

from tracecomp.ir import BoundSymbol, Kind, Proxy, Symbol, layout
from tracecomp.ops import prims

MAX_RANK = 8
MAX_CAT_INPUTS = 32

DTYPES = {
    torch.float64: "Double",
    torch.float32: "Float",
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
    torch.int64: "Int",
    torch.int32: "Int32",
    torch.bool: "Bool",
}

_SAME_NAME = """
    neg abs sqrt rsqrt reciprocal floor ceil trunc round exp exp2 expm1 log log2 log10 log1p sin cos tan asin
    acos atan sinh cosh tanh asinh acosh atanh sigmoid erf erfc signbit add sub mul div fmod pow maximum
    minimum atan2 bitwise_not bitwise_and bitwise_or bitwise_xor eq ne lt le gt ge where
"""
POINTWISE: dict[Symbol, str] = {prims.PRIMITIVES[name]: name for name in _SAME_NAME.split()}
POINTWISE |= {prims.shift_left: "bitwise_left_shift", prims.shift_right: "bitwise_right_shift"}
REDUCTIONS = {prims.sum: "sum", prims.prod: "prod", prims.amax: "max", prims.amin: "min"}
_OTHERS = (
    *(prims.reshape, prims.permute, prims.expand, prims.narrow, prims.alias),
    *(prims.full, prims.iota, prims.convert, prims.copy, prims.cat, prims.gather),
)
TRANSLATED = frozenset((*POINTWISE, *REDUCTIONS, *_OTHERS))


def why_not(bsym: BoundSymbol, device_type: str) -> str | None:
    for proxy in (*bsym.inputs, *bsym.outputs):
        if proxy.device.type != device_type:
            return f"a tensor is on {proxy.device.type}, not {device_type}"
        if proxy.dtype not in DTYPES:
            return f"nvFuser has no {proxy.dtype}"
        if 0 in proxy.shape:
            return "a tensor is empty"
        if proxy.ndim > MAX_RANK:
            return f"a tensor has more than {MAX_RANK} dimensions"
    sym = bsym.sym
    if sym.kind is Kind.CHECK:
        return "an nvFuser kernel cannot raise an error"
    if sym.kind is Kind.STORE:
        return "nvFuser does not order a write after the reads of the same memory"
    if sym not in TRANSLATED or bsym.kwargs:
        return f"nvFuser has no {sym.name}"
    if sym in (prims.div, prims.fmod) and not bsym.output.dtype.is_floating_point:
        return "nvFuser leaves integer division by zero undefined"
    if sym in (prims.shift_left, prims.shift_right):
        count = bsym.args[1]
        if isinstance(count, Proxy) or not 0 <= count < 8 * bsym.output.dtype.itemsize:
            return "nvFuser leaves a shift past an integer's width undefined"
    if sym is prims.narrow and bsym.args[4] != 1:
        return "nvFuser's slices have no step"
    if sym is prims.cat and len(bsym.inputs) > MAX_CAT_INPUTS:
        return f"it joins more than {MAX_CAT_INPUTS} tensors"
    if sym is prims.copy and not layout.is_dense(bsym.output.shape, bsym.output.strides):
        return "nvFuser's results have neither gaps nor overlap"
    return None
