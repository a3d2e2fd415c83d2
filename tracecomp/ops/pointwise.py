"""Arithmetic and elementary functions."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from tracecomp.ir import Proxy, Symbol
from tracecomp.ir.sizes import is_symbolic
from tracecomp.ops import lang, prims
from tracecomp.ops.aten import HostNumbers, Rule, aten, composite, decline_if, gradient, needs_grad, register
from tracecomp.ops.dtypes import HALVES, Number, Operand, as_number, float_type, result_type
from tracecomp.ops.lang import gradient_for, scaled, where


def promoted(*operands: Any, to_float: bool = False) -> tuple[torch.dtype, list[Any]]:
    """The common dtype, and the operands as eager's kernel sees them: rounded to it, and then widened."""
    decline_if(not any(isinstance(operand, Proxy) for operand in operands))
    dtype = result_type(*[operand for operand in operands if operand is not None])
    dtype = float_type(dtype) if to_float else dtype

    def prepare(operand: Any) -> Any:
        if isinstance(operand, Proxy):
            return lang.widen(lang.convert(operand, dtype))
        if dtype in HALVES and is_symbolic(operand):
            like = next(other for other in operands if isinstance(other, Proxy))
            return lang.widen(lang.full_like(like, operand, (), dtype))
        return None if operand is None else lang.stored(operand, dtype)

    return dtype, [prepare(operand) for operand in operands]


def elementwise(*overloads: Any, arity: int = 1, to_float: bool = False) -> Callable[[Rule], Rule]:
    """Registers a composite whose first `arity` arguments come promoted, and which rounds once."""

    def decorate(formula: Rule) -> Rule:
        def decomposition(*args: Any, **kwargs: Any) -> Any:
            dtype, operands = promoted(*args[:arity], to_float=to_float)
            result = formula(*operands, *args[arity:], **kwargs)
            return result if result.dtype is torch.bool else lang.convert(result, dtype)

        composite(*overloads)(decomposition)
        return formula

    return decorate


def slope(*overloads: Any, of_output: bool = False) -> Callable[[Rule], Rule]:
    """Registers `formula(g, a, *args)` as the gradient of a function of one tensor, rounded once.

    With `of_output` the formula gets the function's result in place of `a`.
    """

    def decorate(formula: Rule) -> Rule:
        def vjp(g: Proxy, out: Proxy, a: Proxy, *args: Any, **kwargs: Any) -> Proxy:
            value = lang.widen(out if of_output else a)
            return lang.convert(formula(lang.widen(g), value, *args, **kwargs), a.dtype)

        gradient(*overloads)(vjp)
        return formula

    return decorate


def both(name: str) -> tuple[Any, Any]:
    return getattr(aten, name).Tensor, getattr(aten, name).Scalar


# Functions of one tensor

_to_float = functools.partial(elementwise, to_float=True)
for _name in (
    *("sqrt", "reciprocal", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    *("sigmoid", "erf", "erfc"),
):
    _to_float(getattr(aten, _name).default)(prims.PRIMITIVES[_name])


def _on_floats(prim: Callable[[Proxy], Proxy]) -> Callable[[Proxy], Proxy]:
    return lambda a: prim(a) if a.dtype.is_floating_point else a


for _name in ("floor", "ceil", "trunc", "round"):
    elementwise(getattr(aten, _name).default)(_on_floats(prims.PRIMITIVES[_name]))

elementwise(aten.neg.default)(prims.neg)
elementwise(aten.abs.default)(lambda a: a if a.dtype is torch.bool else prims.abs(a))
elementwise(aten.sign.default, aten.sgn.default)(lambda a: a if a.dtype is torch.bool else lang.sign(a))
elementwise(aten.frac.default)(lambda a: a - prims.trunc(a))
_to_float(aten.deg2rad.default)(lambda a: a * (math.pi / 180))
_to_float(aten.rad2deg.default)(lambda a: a * (180 / math.pi))
_to_float(aten.angle.default)(lambda a: where(a != a, a, lang.convert(a < 0, a.dtype) * math.pi))
_to_float(aten.special_entr.default)(lambda a: where(a < 0, -math.inf, where(a == 0, 0, -a * prims.log(a))))
slope(aten.sign.default, aten.sgn.default, aten.angle.default)(lambda g, a: lang.full_like(g, 0))
slope(aten.frac.default)(lambda g, a: g)
slope(aten.special_entr.default)(lambda g, a: g * -(1 + prims.log(a)))


@elementwise(aten.round.decimals)
def _round_decimals(a: Proxy, *, decimals: int) -> Proxy:
    decline_if(not a.dtype.is_floating_point)
    factor = 10.0 ** abs(decimals)
    return prims.round(a / factor) * factor if decimals < 0 else prims.round(a * factor) / factor


@_to_float(aten.sinc.default)
def _sinc(a: Proxy) -> Proxy:
    angle = where(a == 0, 1, a * math.pi)
    # At zero, the start of the series gives the right first and second derivatives.
    return where(a == 0, 1 - a * a * (math.pi**2 / 6), prims.sin(angle) / angle)


@_to_float(aten.logit.default)
def _logit(a: Proxy, eps: float | None = None) -> Proxy:
    if eps is not None and eps >= 0:
        a = where(a < eps, eps, where(a > 1 - eps, 1 - eps, a))
    return prims.log(a / (1 - a))


@slope(aten.logit.default)
def _logit_slope(g: Proxy, a: Proxy, eps: float | None = None) -> Proxy:
    low, outside = (0, math.nan) if eps is None or eps < 0 else (eps, 0)
    return where((a < low) | (a > 1 - low), outside, g / abs(a * (1 - a)))


def _float_test(test: Callable[[Proxy], Proxy]) -> Callable[[Proxy], Proxy]:
    return lambda a: test(a) if a.dtype.is_floating_point else lang.full_like(a, False, dtype=torch.bool)


elementwise(aten.isnan.default)(_float_test(lambda a: a != a))
elementwise(aten.isinf.default)(_float_test(lambda a: abs(a) == math.inf))
elementwise(aten.isposinf.default)(_float_test(lambda a: a == math.inf))
elementwise(aten.isneginf.default)(_float_test(lambda a: a == -math.inf))
elementwise(aten.signbit.default)(lambda a: prims.signbit(a) if a.dtype.is_floating_point else a < 0)


@composite(aten.nan_to_num.default)
def _nan_to_num(a: Proxy, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Proxy:
    if not a.dtype.is_floating_point:
        return a
    largest = torch.finfo(a.dtype).max
    result = where(a != a, 0 if nan is None else nan, a)
    result = where(a == math.inf, largest if posinf is None else posinf, result)
    return where(a == -math.inf, -largest if neginf is None else neginf, result)


# Arithmetic


def _is_cpu(*operands: Operand) -> bool:
    return all(operand.device.type == "cpu" for operand in operands if isinstance(operand, Proxy))


def _with_exact_scalar(a: Operand, b: Operand, to_float: bool = False) -> tuple[torch.dtype, list[Any]]:
    """As `promoted`, for the kernels that do not round a scalar second operand to half precision."""
    dtype = result_type(a, b)
    has_tensor = isinstance(a, Proxy) or isinstance(b, Proxy)
    if dtype not in HALVES or not has_tensor or (isinstance(b, Proxy) and (b.numel() != 1 or not _is_cpu(b))):
        return promoted(a, b, to_float=to_float)
    first = lang.widen(lang.convert(a, dtype)) if isinstance(a, Proxy) else lang.stored(a, dtype)
    second = lang.convert(b, torch.float32) if isinstance(b, Proxy) else as_number(b, torch.float64)
    return dtype, [first, second]


def _linear(combine: Callable[..., Proxy], a: Operand, b: Operand, alpha: Number = 1) -> Proxy:
    dtype, (first, second) = promoted(a, b) if _is_cpu(a, b) else _with_exact_scalar(a, b)
    alpha = lang.stored(alpha, dtype) if _is_cpu(a, b) else as_number(alpha, dtype)
    second = scaled(second, alpha)
    second = second if isinstance(second, Proxy) else as_number(second, dtype)
    return lang.convert(combine(first, second), dtype)


composite(*both("add"))(functools.partial(_linear, lang.add))
composite(*both("sub"))(functools.partial(_linear, lang.sub))
composite(*both("rsub"))(lambda a, b, alpha=1: _linear(lang.sub, b, a, alpha))


@composite(*both("mul"))
def _mul(a: Operand, b: Operand) -> Proxy:
    dtype, operands = _with_exact_scalar(a, b)
    return lang.convert(lang.mul(*operands), dtype)


register(*[both(name)[0] for name in ("add", "sub", "rsub", "mul", "div")], host_numbers=HostNumbers.EXACT)


def _as_primitive(prim: Symbol, g: Proxy, out: Proxy, a: Operand, b: Operand) -> Any:
    """The rule of `prim` on the operands as they came, so that half precision rounds where eager does.

    That matters where a broadcast operand's gradient is a sum that cancels.
    """
    assert prim.vjp is not None
    pairs = zip((a, b), prim.vjp(g, out, a, b))
    return tuple(gradient_for(operand, result) if needs_grad(operand) else None for operand, result in pairs)


for _prim, _overloads in {
    prims.mul: both("mul"),
    prims.fmod: [aten.fmod.Tensor],
    prims.pow: [aten.pow.Tensor_Tensor],
    prims.atan2: [aten.atan2.default],
    prims.hypot: [aten.hypot.default],
}.items():
    gradient(*_overloads)(functools.partial(_as_primitive, _prim))


def _require_divisor(a: Operand, b: Operand) -> None:
    """On the CPU an integer division by zero raises, unless there is nothing to divide."""
    nonempty = all(operand.numel() for operand in (a, b) if isinstance(operand, Proxy))
    if nonempty and isinstance(b, Proxy) and not b.dtype.is_floating_point and _is_cpu(b):
        prims.require(b != 0, RuntimeError, "ZeroDivisionError")


def _signs_differ(rest: Proxy, b: Operand) -> Proxy:
    """Where truncating and flooring part: the remainder is not zero and its sign is not the divisor's."""
    if isinstance(b, Proxy):
        return (rest != 0) & ((rest < 0) != (b < 0))
    return rest > 0 if b < 0 else rest < 0


def _floor_divide(a: Operand, b: Operand) -> Proxy:
    rest = lang.fmod(a, b)
    lower = lang.convert(_signs_differ(rest, b), rest.dtype)
    if not rest.dtype.is_floating_point:
        return lang.quotient(a, b) - lower
    # Python's algorithm: `a - rest` is a multiple of `b`, so this quotient is within rounding of whole.
    nearly, plain = (a - rest) / b - lower, lang.div(a, b)
    whole = prims.floor(nearly)
    whole = where(nearly == 0, lang.copysign(0, plain), where(nearly - whole > 0.5, whole + 1, whole))
    if isinstance(b, Proxy):
        return where(b == 0, plain, whole)
    return plain if b == 0 else whole


@composite(*both("div"), aten.div.Tensor_mode, aten.div.Scalar_mode)
def _div(a: Operand, b: Operand, *, rounding_mode: str | None = None) -> Proxy:
    decline_if(rounding_mode and result_type(a, b) in HALVES)  # Where those kernels round depends on sizes.
    dtype, (a, b) = _with_exact_scalar(a, b, to_float=rounding_mode is None)
    if rounding_mode is None:
        return lang.convert(lang.div(a, b), dtype)
    _require_divisor(a, b)
    if rounding_mode == "floor":
        return _floor_divide(a, b)
    return _on_floats(prims.trunc)(lang.quotient(a, b))


@gradient(*both("div"), aten.div.Tensor_mode, aten.div.Scalar_mode)
def _div_gradient(g: Proxy, out: Proxy, a: Any, b: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode is not None:
        return tuple(lang.full_like(x, 0) if isinstance(x, Proxy) else None for x in (a, b))
    return _as_primitive(prims.div, g, out, a, b)


_FLOOR_DIVISIONS = (aten.floor_divide.default, aten.floor_divide.Scalar)
composite(*_FLOOR_DIVISIONS)(functools.partial(_div, rounding_mode="floor"))
register(*_FLOOR_DIVISIONS, aten.remainder.Scalar_Tensor, aten.heaviside.default, has_derivative=False)


@elementwise(*both("fmod"), arity=2)
def _fmod(a: Operand, b: Operand) -> Proxy:
    _require_divisor(a, b)
    return lang.fmod(a, b)


@elementwise(*both("remainder"), aten.remainder.Scalar_Tensor, arity=2)
def _remainder(a: Operand, b: Operand) -> Proxy:
    rest = _fmod(a, b)
    return where(_signs_differ(rest, b), rest + b, rest)


@gradient(aten.remainder.Tensor)
def _remainder_gradient(g: Proxy, out: Proxy, a: Operand, b: Operand) -> Any:
    if not needs_grad(b):
        return gradient_for(a, g)
    return gradient_for(a, g), gradient_for(b, -g * lang.convert(_floor_divide(*promoted(a, b)[1]), g.dtype))


_SMALL_POWERS: dict[float, Callable[[Proxy], Proxy]] = {
    1: lambda a: a,
    2: lambda a: a * a,
    3: lambda a: a * a * a,
    4: lambda a: _SMALL_POWERS[2](a * a),
    0.5: prims.sqrt,
    -0.5: prims.rsqrt,
    -1: prims.reciprocal,
    -2: lambda a: prims.reciprocal(a * a),
}


def power(a: Proxy, exponent: Number) -> Proxy:
    if exponent == 0:
        return lang.full_like(a, 1)
    if exponent in (0.5, -0.5):  # A root differs from `pow` at -inf, so a symbolic exponent needs this guard.
        exponent = float(exponent)
    if exponent in _SMALL_POWERS:
        return lang.convert(_SMALL_POWERS[exponent](lang.widen(a)), a.dtype)
    return lang.pow(a, exponent)


@composite(aten.pow.Tensor_Scalar)
def _pow_of_number(a: Proxy, exponent: Number) -> Proxy:
    if exponent in (3, -2) and a.dtype in HALVES and (a.dtype is torch.bfloat16 or not _is_cpu(a)):
        return a * a * a if exponent == 3 else 1 / (a * a)  # These kernels round after each step.
    dtype, (a, held) = promoted(a, exponent)
    decline_if(dtype is torch.bool)
    if exponent in (0, 0.5, -0.5) or exponent in _SMALL_POWERS:
        return lang.convert(power(a, exponent), dtype)
    return lang.convert(lang.pow(a, held) if isinstance(held, Proxy) else power(a, held), dtype)


@composite(aten.rsqrt.default)
def _rsqrt(a: Proxy) -> Proxy:
    dtype, (wide,) = promoted(a, to_float=True)
    if dtype in HALVES and _is_cpu(a) and a.nbytes < 64:  # Too short for vectors, torch rounds the root too.
        return 1 / lang.convert(prims.sqrt(wide), dtype)
    return lang.convert(prims.rsqrt(wide), dtype)


@gradient(aten.rsqrt.default)
def _rsqrt_gradient(g: Proxy, out: Proxy, a: Proxy) -> Proxy:
    """Rounded step by step, as torch's is: in a norm, this term nearly cancels another."""
    return -0.5 * g * _pow_of_number(out, 3)


@slope(aten.pow.Tensor_Scalar)
def _pow_slope(g: Proxy, a: Proxy, exponent: Number) -> Proxy:
    if exponent in (0, 1):
        return g if exponent else lang.full_like(g, 0)
    return g * (exponent * power(a, exponent - 1))


@elementwise(aten.pow.Tensor_Tensor, aten.pow.Scalar, arity=2)
def _pow(a: Operand, b: Operand) -> Proxy:
    decline_if(result_type(a, b) is torch.bool)
    return lang.pow(a, b)


@gradient(aten.pow.Scalar)
def _exponent_gradient(g: Proxy, out: Proxy, base: Number, exponent: Proxy) -> Any:
    slopes = lang.widen(out) * prims.log(lang.full_like(g, base, (), torch.float64))
    return None, lang.widen(g) * (where(exponent >= 0, 0, slopes) if base == 0 else slopes)


elementwise(aten.atan2.default, arity=2, to_float=True)(lang.atan2)
elementwise(aten.hypot.default, arity=2)(lang.hypot)
elementwise(*both("copysign"), arity=2, to_float=True)(lang.copysign)
elementwise(aten.heaviside.default, arity=2)(lambda a, b: where(a == 0, b, lang.convert(a > 0, a.dtype)))


def _log_of_sum(overload: Any, exp: Callable[[Proxy], Proxy], log_of_e: float) -> None:
    @elementwise(overload, arity=2)
    def decomposition(a: Proxy, b: Proxy) -> Proxy:
        finite = lang.maximum(a, b) + scaled(prims.log1p(exp(-abs(a - b))), log_of_e)
        return where((a == b) & (abs(a) == math.inf), a, finite)

    @gradient(overload)
    def vjp(g: Proxy, out: Proxy, a: Proxy, b: Proxy) -> Any:
        shares = (lang.convert(exp(lang.widen(gap)), gap.dtype) for gap in (b - a, a - b))
        return tuple(gradient_for(operand, g / (1 + share)) for operand, share in zip((a, b), shares))


_log_of_sum(aten.logaddexp.default, prims.exp, 1)
_log_of_sum(aten.logaddexp2.default, prims.exp2, math.log2(math.e))


def _times_log(packet: Any, overloads: tuple[str, ...], log: Callable[[Proxy], Proxy], pole: int) -> None:
    targets = [getattr(packet, name) for name in overloads]

    @elementwise(*targets, arity=2, to_float=True)
    def decomposition(a: Any, b: Any) -> Proxy:
        a, b = lang.as_tensor(a, b), lang.as_tensor(b, a)
        return where((a == 0) & (b == b), 0, a * log(b))

    @gradient(*targets)
    def vjp(g: Proxy, out: Proxy, a: Any, b: Any) -> Any:
        _, (x, y) = promoted(lang.as_tensor(a, g), lang.as_tensor(b, g), to_float=True)
        for_a = where((x == 0) & (y <= pole), 0, lang.convert(decomposition(lang.widen(g), y), g.dtype))
        return gradient_for(a, for_a), gradient_for(b, g * a / (b - pole))


_times_log(aten.xlogy, ("Tensor", "Scalar_Self", "Scalar_Other"), prims.log, 0)
_times_log(aten.special_xlog1py, ("default", "self_scalar", "other_scalar"), prims.log1p, -1)


_ternary = functools.partial(elementwise, arity=3)
_ternary(aten.addcmul.default)(lambda a, b, c, value=1: a + scaled(b, as_number(value, a.dtype)) * c)
_ternary(aten.addcdiv.default, to_float=True)(lambda a, b, c, value=1: a + scaled(b, value) / c)


@gradient(aten.addcmul.default)
def _addcmul_gradient(g: Proxy, out: Proxy, a: Proxy, b: Proxy, c: Proxy, *, value: Number = 1) -> Any:
    return gradient_for(a, g), gradient_for(b, g * scaled(c, value)), gradient_for(c, g * scaled(b, value))


@gradient(aten.addcdiv.default)
def _addcdiv_gradient(g: Proxy, out: Proxy, a: Proxy, b: Proxy, c: Proxy, *, value: Number = 1) -> Any:
    for_b, for_c = g * (lang.stored(value, g.dtype) / c), -g * (scaled(b, value) / (c * c))
    return gradient_for(a, g), gradient_for(b, for_b), gradient_for(c, for_c)


@elementwise(aten.lerp.Scalar, arity=2)
@_ternary(aten.lerp.Tensor)
def _lerp(start: Proxy, end: Proxy, weight: Any) -> Proxy:
    """Counts from the nearer end, so that weights of 0 and 1 are exact."""
    gap = end - start
    if is_symbolic(weight):  # Choosing the end here would take a guard.
        weight = lang.full_like(gap, weight, ())
    if isinstance(weight, Proxy):
        near = abs(weight) < 0.5
        return where(near, start, end) + where(near, weight, weight - 1) * gap
    return start + weight * gap if abs(weight) < 0.5 else end + (weight - 1) * gap
