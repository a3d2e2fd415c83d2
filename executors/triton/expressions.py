"""Prints constants, conversions and pointwise primitives as Triton. `fn` is the module `functions`."""

import math

import torch

from tracecomp.executors.fusion.loop_ir import Buffer, Role
from tracecomp.ir.sizes import is_symbolic
from tracecomp.ops.dtypes import HALVES

_ANY_DTYPE = {
    **{"add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "abs": "tl.abs({})"},
    **{"eq": "{} == {}", "ne": "{} != {}", "lt": "{} < {}", "le": "{} <= {}"},
    **{"gt": "{} > {}", "ge": "{} >= {}", "where": "tl.where({}, {}, {})"},
    **{"maximum": "fn.maximum({}, {})", "minimum": "fn.minimum({}, {})"},
}
_INTEGER = {
    **{"bitwise_and": "{} & {}", "bitwise_or": "{} | {}", "bitwise_xor": "{} ^ {}", "bitwise_not": "~{}"},
    **{"neg": "-{}", "div": "fn.quotient({}, {})", "fmod": "fn.remainder({}, {})", "pow": "fn.power({}, {})"},
    **{"shift_left": "fn.shift_left({}, {})", "shift_right": "fn.shift_right({}, {})"},
    "random_bits": "fn.random_bits({}, {}, {})",
}
# Any other primitive on floats is the function of that name in libdevice, which eager mode also calls.
_FLOAT = {
    "neg": "{} * -1.0",  # Triton's minus subtracts from zero, which loses the sign of a zero.
    "div": "fn.divide({}, {})",
    "reciprocal": "fn.divide(1.0, {})",
    "sigmoid": "fn.sigmoid({})",
    "sqrt": "fn.sqrt({})",
    "round": "libdevice.rint({})",
    "signbit": "libdevice.signbit({}) != 0",
}
_BOOL = {"maximum": "{} | {}", "minimum": "{} & {}", "bitwise_not": "{} == 0"}


def type_name(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype is torch.bool else str(dtype).replace("torch.", "tl.")


def argument_type(buffer: Buffer) -> str:
    """As a kernel's signature spells it."""
    if buffer.role is Role.NUMBER:
        return "fp64" if buffer.dtype.is_floating_point else "i64"
    floats = type_name(buffer.dtype).removeprefix("tl.").replace("bfloat", "bf").replace("float", "fp")
    return "*" + floats.replace("uint", "u").replace("int", "i")


def by_value(buffer: Buffer) -> str:
    """The element of a NUMBER buffer."""
    wide = torch.float64 if buffer.dtype.is_floating_point else torch.int64
    return conversion(f"tl.full([], {buffer.name}, {type_name(wide)})", wide, buffer.dtype)


def constant(number: float, dtype: torch.dtype, shape: str = "[]") -> str:
    """Always typed, since Triton takes a bare literal for a float32 or an int32."""
    if dtype in HALVES:
        return conversion(constant(number, torch.float32, shape), torch.float32, dtype)
    if not dtype.is_floating_point:
        return f"tl.full({shape}, {number if is_symbolic(number) else int(number)}, {type_name(dtype)})"
    if number == 0 and math.copysign(1, number) < 0:  # Triton makes any zero literal positive.
        return f"({constant(0.0, dtype, shape)} * -1.0)"
    text = repr(float(number)) if math.isfinite(number) else f'float("{number}")'
    return f"tl.full({shape}, {text}, {type_name(dtype)})"


def conversion(name: str, source: torch.dtype, target: torch.dtype) -> str:
    """Takes the same steps as torch, so that rounding and wrapping agree."""
    steps = [target]
    if torch.float32 not in (source, target) and (source in HALVES or target in HALVES):
        steps.insert(0, torch.float32)
    if source.is_floating_point and target in (torch.uint8, torch.int8, torch.int16):
        steps.insert(-1, torch.int64 if target is torch.uint8 else torch.int32)
    for step in steps:
        name = f"{name} != 0" if step is torch.bool else f"{name}.to({type_name(step)})"
    return name


def operation(op: str, dtype: torch.dtype, *operands: str) -> str:
    """The pointwise primitive `op`, on operands of `dtype`."""
    table = _ANY_DTYPE | (_FLOAT if dtype.is_floating_point else _INTEGER)
    if dtype is torch.bool:
        table |= _BOOL
    if op in table:
        return table[op].format(*operands)
    return f"libdevice.{op}({', '.join(operands)})"


def identity(reduction: str, dtype: torch.dtype) -> float:
    """The term that leaves a reduction's result as it is."""
    if reduction in ("sum", "prod"):
        return int(reduction == "prod")
    if dtype.is_floating_point:
        low, high = -math.inf, math.inf
    else:
        low, high = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return low if reduction == "amax" else high
