"""Gradient rules of the primitives. Each follows torch's formula, so special values come out the same."""

import math
from typing import Any

import torch

from tracecomp.ir import Proxy, Size, Symbol
from tracecomp.ops import lang, prims
from tracecomp.ops.aten import gradient, needs_grad
from tracecomp.ops.dtypes import Operand
from tracecomp.ops.lang import as_tensor, sign, where

_ERF_SLOPE = 2 / math.sqrt(math.pi)

_RULES: dict[Any, Any] = {
    prims.reshape: lambda g, out, a, shape: lang.reshape(g, a.shape),
    prims.permute: lambda g, out, a, dims: lang.permute(g, map(dims.index, range(a.ndim))),
    prims.expand: lambda g, out, a, shape: lang.sum_to(g, a.shape),
    prims.alias: lambda g, out, a: g,
    prims.with_history: lambda g, out, value, history: (None, g),
    prims.copy: lambda g, out, a, strides: g,
    prims.convert: lambda g, out, a, dtype: lang.convert(g, a.dtype),
    prims.where: lambda g, out, mask, a, b: (None, where(mask, g, 0), where(mask, 0, g)),
    prims.sum: lambda g, out, a, dims: lang.expand(g, a.shape),
    prims.cat: lambda g, out, tensors, dim: (lang.pieces(g, dim, [x.shape[dim] for x in tensors]),),
    **dict.fromkeys((prims.from_host, prims.transfer), lambda g, out, a, device: lang.moved(g, a.device)),
    **dict.fromkeys((prims.floor, prims.ceil, prims.trunc, prims.round), lambda g, *_: lang.full_like(g, 0)),
    prims.neg: lambda g, out, a: -g,
    prims.abs: lambda g, out, a: g * sign(a),
    prims.sqrt: lambda g, out, a: g / (2 * out),
    prims.rsqrt: lambda g, out, a: -0.5 * g * (out * out * out),
    prims.reciprocal: lambda g, out, a: -g * (out * out),
    prims.exp: lambda g, out, a: g * out,
    prims.exp2: lambda g, out, a: g * out * math.log(2),
    prims.expm1: lambda g, out, a: g * (out + 1),
    prims.log: lambda g, out, a: g / a,
    prims.log2: lambda g, out, a: g / (a * math.log(2)),
    prims.log10: lambda g, out, a: g / (a * math.log(10)),
    prims.log1p: lambda g, out, a: g / (a + 1),
    prims.sin: lambda g, out, a: g * prims.cos(a),
    prims.cos: lambda g, out, a: g * -prims.sin(a),
    prims.tan: lambda g, out, a: g * (1 + out * out),
    prims.asin: lambda g, out, a: g * prims.rsqrt(1 - a * a),
    prims.acos: lambda g, out, a: g * -prims.rsqrt(1 - a * a),
    prims.atan: lambda g, out, a: g / (a * a + 1),
    prims.sinh: lambda g, out, a: g * prims.cosh(a),
    prims.cosh: lambda g, out, a: g * prims.sinh(a),
    prims.tanh: lambda g, out, a: g * ((1 - out) * (1 + out)),  # 1 - out * out would cancel.
    prims.asinh: lambda g, out, a: g * prims.rsqrt(a * a + 1),
    prims.acosh: lambda g, out, a: g * prims.rsqrt(a * a - 1),
    prims.atanh: lambda g, out, a: g / (1 - a * a),
    prims.sigmoid: lambda g, out, a: g * (1 - out) * out,
    prims.erf: lambda g, out, a: _ERF_SLOPE * prims.exp(-(a * a)) * g,
    prims.erfc: lambda g, out, a: -_ERF_SLOPE * prims.exp(-(a * a)) * g,
    prims.add: lambda g, out, a, b: (g, g),
    prims.sub: lambda g, out, a, b: (g, -g if needs_grad(b) else None),
    prims.mul: lambda g, out, a, b: (g * b if needs_grad(a) else None, g * a if needs_grad(b) else None),
    prims.div: lambda g, out, a, b: (g / b, -g * (a / b / b) if needs_grad(b) else None),
    prims.fmod: lambda g, out, a, b: (g, -g * lang.trunc(a / b)),
    prims.hypot: lambda g, out, a, b: (g * a / out, g * b / out),
    prims.copysign: lambda g, out, a, b: (g * where(as_tensor(a, g) == 0, 0, out / a), lang.full_like(g, 0)),
}
for _prim, _rule in _RULES.items():
    gradient(_prim)(_rule)


@gradient(prims.atan2)
def _atan2(g: Proxy, out: Proxy, a: Any, b: Any) -> tuple[Proxy, Proxy]:
    norm = a * a + b * b
    inverse = where(norm == 0, 0, 1 / norm)
    return g * b * inverse, g * -a * inverse


@gradient(prims.pow)
def _pow(g: Proxy, out: Proxy, base: Operand, exponent: Operand) -> tuple[Proxy, Proxy]:
    base, exponent = as_tensor(base, g), as_tensor(exponent, g)
    for_base = where(exponent == 0, 0, g * (exponent * base ** (exponent - 1)))
    return for_base, g * where((base == 0) & (exponent >= 0), 0, out * lang.log(base))


@gradient(prims.maximum)
def _maximum(g: Proxy, out: Proxy, a: Any, b: Any) -> tuple[Proxy, Proxy]:
    shared = where(lang.eq(a, b), g / 2, g)
    return where(a < b, 0, shared), where(a > b, 0, shared)


gradient(prims.minimum)(lambda g, out, a, b: _maximum(g, out, b, a))


@gradient(prims.amax, prims.amin)
def _extreme(g: Proxy, out: Proxy, a: Proxy, dims: tuple[int, ...]) -> Proxy:
    winners = lang.convert(a == out, g.dtype)
    return g / lang.sum(winners, dims) * winners


@gradient(prims.prod)
def _prod(g: Proxy, out: Proxy, a: Proxy, dims: tuple[int, ...]) -> Proxy:
    """The product of all the other elements, without dividing by zero."""
    zero = a == 0
    nonzero, flags = where(zero, 1, a), lang.convert(zero, a.dtype)
    other_zeros = lang.sum(flags, dims) - flags
    # A lone other zero stays in the product as itself, so that the second derivative is right too.
    zeros = where(zero, a, 0)
    factor = where(other_zeros == 0, 1, where(other_zeros == 1, lang.sum(zeros, dims) - zeros, 0))
    return g * (prims.prod(nonzero, dims) / nonzero * factor)


@gradient(prims.narrow)
def _narrow(g: Proxy, out: Proxy, a: Proxy, dim: int, start: Size, length: Size, step: int) -> Proxy:
    if length == 0:
        return lang.full_like(a, 0)
    if step > 1:  # Padded to whole steps, which kernels can index without dividing.
        outer, inner, phase = g.shape[:dim], g.shape[dim + 1 :], start % step
        spaced = lang.pad(lang.reshape(g, (*outer, length, 1, *inner)), dim + 1, phase, step - 1 - phase)
        start -= phase
        g = lang.reshape(spaced, (*outer, length * step, *inner))
        g = lang.narrow(g, dim, 0, min(length * step, a.shape[dim] - start))
    return lang.pad(g, dim, start, a.shape[dim] - start - g.shape[dim])


scatter_add = Symbol("scatter_add", torch.scatter_add, lambda a, *_: a.like(), "kernels")


@gradient(prims.gather)
def _gather(g: Proxy, out: Proxy, a: Proxy, dim: int, index: Proxy) -> Proxy:
    index = lang.clamp(index, 0, a.shape[dim] - 1)
    if index.shape[dim] == 1:
        return where(lang.positions(a, dim) == index, g, 0)
    return scatter_add(lang.full_like(a, 0), dim, index, g)
