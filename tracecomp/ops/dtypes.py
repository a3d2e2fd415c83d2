"""Torch's type promotion, on proxies."""

import math
from typing import TypeAlias

import torch

from tracecomp.ir import Proxy
from tracecomp.ir.sizes import is_symbolic

Number: TypeAlias = bool | int | float
Operand: TypeAlias = Proxy | Number

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (torch.float32, torch.float64)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
COMPUTED = frozenset((*FLOATS, *INTEGERS, torch.bool))  # what primitives do arithmetic in
STORED = COMPUTED | frozenset(HALVES)  # what primitives can hold, move and convert

_LARGEST_FLOAT32 = torch.finfo(torch.float32).max


def is_differentiable(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def computed_in(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALVES else dtype


def _category(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else int(dtype is not torch.bool)


def _rank_and_dtype(operand: Operand) -> tuple[int, torch.dtype]:
    if isinstance(operand, Proxy):
        return (0 if operand.shape else 1), operand.dtype
    if isinstance(operand, float):
        return 2, torch.get_default_dtype()
    return 2, torch.bool if isinstance(operand, bool) else torch.int64


def result_type(*operands: Operand) -> torch.dtype:
    """Tensors outrank 0-dim tensors, which outrank numbers, unless the lower is of a higher category."""
    by_rank: dict[int, torch.dtype] = {}
    for rank, dtype in map(_rank_and_dtype, operands):
        known = by_rank.setdefault(rank, dtype)
        if known is not dtype:
            by_rank[rank] = torch.promote_types(known, dtype)
    return max((by_rank[rank] for rank in sorted(by_rank)), key=_category)


def as_number(value: Number, dtype: torch.dtype) -> Number:
    """`value` as the kind of Python number that `dtype` holds. Integers wrap around."""
    if is_symbolic(value) and (dtype.is_floating_point or (dtype is torch.int64 and isinstance(value, int))):
        return value
    if dtype.is_floating_point:
        overflows = dtype is not torch.float64 and abs(value) > _LARGEST_FLOAT32
        return rounded(value, dtype) if overflows else float(value)
    if dtype is torch.bool:
        return bool(value)
    limits = torch.iinfo(dtype)
    if is_symbolic(value) and isinstance(value, int) and limits.min <= value <= limits.max:
        return value
    return (int(value) - limits.min) % 2**limits.bits + limits.min


def rounded(value: Number, dtype: torch.dtype) -> Number:
    """What a tensor of `dtype` holds once `value` is stored in it."""
    if not dtype.is_floating_point:
        return as_number(value, dtype)
    if dtype is torch.float64 or value == 0 or not math.isfinite(value):
        return float(value)
    if dtype in HALVES:
        value = rounded(value, torch.float32)  # Torch also rounds twice.
        if value == 0 or math.isinf(value):
            return value
    limits = torch.finfo(dtype)
    spacing = max(math.ldexp(0.5, math.frexp(value)[1]), limits.smallest_normal) * limits.eps
    nearest = round(abs(value) / spacing) * spacing
    return math.copysign(nearest if nearest <= limits.max else math.inf, value)


def float_type(dtype: torch.dtype) -> torch.dtype:
    """The result of a function such as `exp` on `dtype`."""
    return dtype if dtype.is_floating_point else torch.get_default_dtype()
