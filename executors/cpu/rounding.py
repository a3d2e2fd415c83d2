"""Chooses the shortest exact way to round a value to half precision. In bfloat16 that is most of the work."""

import functools
import math
import operator
from array import array

import torch

from tracecomp.executors.fusion.loop_ir import Value

# In vector.h these pass a NaN operand on, or else give the processor's own.
_KEEP_NANS = ("add", "sub", "mul", "div", "neg", "abs", "sqrt", "exp", "log", "erf", "tanh", "sigmoid")
_SCALINGS = {"mul": operator.mul, "div": operator.truediv}
_INFINITY_BITS, _HALF_UNIT = 0x7F800000, 0x8000


def rounded(text: str, value: Value, dtype: torch.dtype) -> str:
    """C for `value` rounded to `dtype`, where `text` computes it."""
    if dtype is not torch.bfloat16:
        return f"round_f16({text})" if dtype is torch.float16 else text
    if not _has_plain_nans(value):
        return f"round_bf16({text})"
    if any(map(_is_widened, value.operands)):
        if _is_exact(value):
            return text
        if _is_never_a_tie(value):
            return f"round_untied_bf16({text})"
    return f"round_plain_bf16({text})"


def _is_widened(value: Value) -> bool:
    return value.op == "convert" and value.operands[0].dtype is torch.bfloat16


def _has_plain_nans(value: Value, depth: int = 4) -> bool:
    """Whether any NaN is a bfloat16's or the processor's own, and so has no low bits to carry from."""
    if value.dtype is not torch.float32:
        return False
    if value.op == "constant" or _is_widened(value):
        return True
    return depth > 0 and value.op in _KEEP_NANS and all(_has_plain_nans(v, depth - 1) for v in value.operands)


def _is_exact(value: Value) -> bool:
    """Whether the result needs no more bits than its one operand of bfloat16."""
    numbers = [abs(operand.number) for operand in value.operands if operand.op == "constant"]
    if value.op == "mul":
        return any(math.frexp(number)[0] == 0.5 and number >= 1 for number in numbers)
    return value.op in ("neg", "abs") or (value.op == "add" and 0 in numbers)


def _is_never_a_tie(value: Value) -> bool:
    """A square root is none: the square of a tie has twice a bfloat16's bits."""
    last = value.operands[-1]
    is_scaling = value.op in _SCALINGS and last.op == "constant" and last.number != 0
    return value.op == "sqrt" or (is_scaling and not _scales_some_to_a_tie(value.op, last.number))


@functools.lru_cache(maxsize=256)
def _scales_some_to_a_tie(op: str, number: float) -> bool:
    """Tries every positive bfloat16. Rounding a double's product or quotient gives float32's own."""
    every = array("f", array("I", range(0, _INFINITY_BITS, 1 << 16)).tobytes())
    results = array("f", map(_SCALINGS[op], every, [number] * len(every)))
    return _HALF_UNIT in array("H", results.tobytes())[::2]
