"""Comparisons, logic and bitwise operators, and selection by them."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from tracecomp.ir import Proxy
from tracecomp.ops import lang, prims
from tracecomp.ops.aten import aten, composite, gradient, needs_grad
from tracecomp.ops.dtypes import Operand, as_number, result_type
from tracecomp.ops.lang import gradient_for, where
from tracecomp.ops.pointwise import both, elementwise, promoted


def _ordered(compare: Callable[..., Proxy], *operands: Operand) -> Proxy:
    if result_type(*operands) is torch.bool:
        return compare(*(lang.convert(x, torch.uint8) if isinstance(x, Proxy) else int(x) for x in operands))
    return compare(*operands)


for _name in ("eq", "ne"):
    elementwise(*both(_name), arity=2)(getattr(lang, _name))
for _name in ("lt", "le", "gt", "ge"):
    elementwise(*both(_name), arity=2)(functools.partial(_ordered, getattr(lang, _name)))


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


# Operators that pick one of their operands at each position

# Torch 2.14 changed who gets the gradient where `clamp` meets a bound, or `fmax` a tie.
TIES_ARE_SHARED = torch.__version__ >= (2, 14)  # type: ignore[operator]

Share = Callable[[], Proxy]  # deferred, since a bound may be absent or need no gradient
_Binary = Callable[[Proxy, Proxy], Proxy]

composite(aten.where.self)(lambda mask, a, b: where(lang.truth(mask), a, b))
elementwise(aten.maximum.default, aten.clamp_min.default, aten.clamp_min.Tensor, arity=2)(lang.maximum)
elementwise(aten.minimum.default, aten.clamp_max.default, aten.clamp_max.Tensor, arity=2)(lang.minimum)
elementwise(aten.clamp.default, aten.clamp.Tensor, arity=3)(lang.clamp)


@composite(*both("masked_fill"))
def _masked_fill(a: Proxy, mask: Proxy, value: Operand) -> Proxy:
    value = lang.convert(value, a.dtype) if isinstance(value, Proxy) else as_number(value, a.dtype)
    return where(mask, value, a)


def _share(g: Proxy, tied: Proxy, lost: Proxy) -> Proxy:
    return where(lost, 0, where(tied, g / 2, g))


def _ignoring_nan(overload: Any, wins: _Binary, loses: _Binary, on_bool: _Binary) -> None:
    @elementwise(overload, arity=2)
    def decomposition(a: Proxy, b: Proxy) -> Proxy:
        return on_bool(a, b) if a.dtype is torch.bool else where(wins(a, b) | (b != b), a, b)

    @gradient(overload)
    def vjp(g: Proxy, out: Proxy, *operands: Proxy) -> Any:
        a, b = promoted(*operands)[1]
        if TIES_ARE_SHARED:
            shares = _share(g, a == b, loses(a, b)), _share(g, a == b, loses(b, a))
        else:
            first = wins(a, b) | (b != b)
            shares = where(first, g, 0), where(first, 0, g)
        return tuple(map(gradient_for, operands, shares))


_ignoring_nan(aten.fmax.default, lang.ge, lang.lt, lang.maximum)
_ignoring_nan(aten.fmin.default, lang.le, lang.gt, lang.minimum)


@gradient(aten.clamp.default, aten.clamp.Tensor, aten.clamp_min.default, aten.clamp_min.Tensor)
def _clamp_gradient(g: Proxy, out: Proxy, *operands: Any) -> Any:
    x, low, high = promoted(*(*operands, None, None)[:3])[1]
    is_shared = TIES_ARE_SHARED and (isinstance(low, Proxy) or isinstance(high, Proxy))
    pairs = zip(operands, (_shared if is_shared else _unshared)(g, x, low, high))
    return tuple(gradient_for(operand, share()) if needs_grad(operand) else None for operand, share in pairs)


@gradient(aten.clamp_max.default, aten.clamp_max.Tensor)
def _clamp_max_gradient(g: Proxy, out: Proxy, a: Proxy, high: Any) -> Any:
    return _clamp_gradient(g, out, a, None, high)[::2]


def _unshared(g: Proxy, x: Proxy, low: Any, high: Any) -> tuple[Share, Share, Share]:
    """The gradients of `x`, `low` and `high`, before they are summed to their shapes."""
    tests = (lang.gt, lang.lt) if TIES_ARE_SHARED else (lang.ge, lang.le)
    inside = [test(x, bound) for test, bound in zip(tests, (low, high)) if bound is not None]
    return (
        lambda: where(functools.reduce(lang.bitwise_and, inside), g, 0),
        lambda: where(x < low if high is None else (x < low) & (low < high), g, 0),
        lambda: where(x > high if low is None else (x > high) | (high < low), g, 0),
    )


def _shared(g: Proxy, x: Proxy, low: Any, high: Any) -> tuple[Share, Share, Share]:
    if low is None or high is None:
        bound, loses = (low, lang.lt) if high is None else (high, lang.gt)
        of_bound = functools.partial(_share, g, x == bound, loses(bound, x))
        return functools.partial(_share, g, x == bound, loses(x, bound)), of_bound, of_bound
    at_low, at_high = ((x == bound) & (low < high) for bound in (low, high))
    return (
        lambda: _share(g, at_low | at_high, (x < low) | (x > high)),
        lambda: where(at_low, g / 2, where((x < low) & (low <= high), g, 0)),
        lambda: where(at_high, g / 2, where(((x > high) & (low <= high)) | (high < low), g, 0)),
    )
