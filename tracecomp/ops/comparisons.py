"""Comparisons, logic and bitwise operators."""

from collections.abc import Callable
from typing import Any

import torch

from tracecomp.ir import Proxy
from tracecomp.ops import lang, prims
from tracecomp.ops.aten import aten, composite
from tracecomp.ops.dtypes import Operand, result_type
from tracecomp.ops.lang import where
from tracecomp.ops.pointwise import both, elementwise


def _ordering(compare: Callable[..., Proxy]) -> Callable[..., Proxy]:
    def as_integer(operand: Operand) -> Operand:
        return lang.convert(operand, torch.uint8) if isinstance(operand, Proxy) else int(operand)

    return lambda a, b: (
        compare(*map(as_integer, (a, b))) if result_type(a, b) is torch.bool else compare(a, b)
    )


for _name in ("eq", "ne"):
    elementwise(*both(_name), arity=2)(getattr(lang, _name))
for _name in ("lt", "le", "gt", "ge"):
    elementwise(*both(_name), arity=2)(_ordering(getattr(lang, _name)))


def _logical(combine: Callable[..., Proxy]) -> Callable[..., Proxy]:
    return lambda *operands: combine(*map(lang.truth, operands))


for _name in ("and", "or", "xor"):
    _combine, _packet = getattr(lang, f"bitwise_{_name}"), getattr(aten, f"bitwise_{_name}")
    elementwise(_packet.Tensor, _packet.Scalar, _packet.Scalar_Tensor, arity=2)(_combine)
    composite(getattr(aten, f"logical_{_name}").default)(_logical(_combine))
composite(aten.bitwise_not.default)(prims.bitwise_not)
composite(aten.logical_not.default)(_logical(prims.bitwise_not))


def _shift(packet: Any, operator: Any, shift: Callable[..., Proxy], overflow: Callable[[Any], Any]) -> None:
    @elementwise(packet.Tensor, packet.Tensor_Scalar, packet.Scalar_Tensor, *operator, arity=2)
    def decomposition(a: Any, b: Any) -> Proxy:
        """A count that is negative or too large shifts every bit out, where C leaves it undefined."""
        a = lang.as_tensor(a, b)
        bits = 8 * a.dtype.itemsize
        if not isinstance(b, Proxy):
            return shift(a, b) if 0 <= b < bits else lang.as_tensor(overflow(a), a)
        valid = (b >= 0) & (b < bits)
        return where(valid, shift(a, where(valid, b, 0)), overflow(a))


_shift(aten.bitwise_left_shift, both("__lshift__"), lang.shift_left, lambda a: 0)
_shift(
    aten.bitwise_right_shift, both("__rshift__"), lang.shift_right, lambda a: -lang.convert(a < 0, a.dtype)
)
