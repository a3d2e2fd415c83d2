"""Matrix products, which torch's libraries compute."""

from typing import Any

import torch

from tracecomp.ir import Proxy
from tracecomp.ops import lang
from tracecomp.ops.aten import aten, composite, decline_if, gradient, library, needs_grad
from tracecomp.ops.dtypes import Number
from tracecomp.ops.lang import scaled, transpose
from tracecomp.ops.pointwise import promoted


def _product_shape(*operands: Proxy, beta: Number = 1, alpha: Number = 1) -> Proxy:
    a, b = operands[-2:]  # An addend may come first.
    if a.shape[-1] != b.shape[-2]:  # Where sizes are symbolic, this guards them.
        raise ValueError(f"{a!r} and {b!r} cannot be multiplied")
    return a.like((*a.shape[:-1], b.shape[-1]))


mm = library(aten.mm.default, torch.mm, exact_strides=True)(_product_shape)
bmm = library(aten.bmm.default, torch.bmm, exact_strides=True)(_product_shape)
addmm = library(aten.addmm.default, torch.addmm, exact_strides=True)(_product_shape)
baddbmm = library(aten.baddbmm.default, torch.baddbmm, exact_strides=True)(_product_shape)
mv = library(aten.mv.default, torch.mv, exact_strides=True)(lambda matrix, _: matrix.like(matrix.shape[:1]))
dot = library(aten.dot.default, torch.dot, exact_strides=True)(lambda a, _: a.like(()))

gradient(mv)(lambda g, out, matrix, vector: (lang.unsqueeze(g, 1) * vector, mv(transpose(matrix), g)))
gradient(dot)(lambda g, out, a, b: (g * b, g * a))


def _product_like(operand: Proxy, left: Proxy, right: Proxy) -> Proxy:
    """`left @ right` in the layout of `operand`, so that autograd can keep it as `.grad` with no copy."""
    product = mm if operand.ndim == 2 else bmm
    if operand.strides[-2] == 1 and operand.strides[-1] >= operand.shape[-2] > 1:
        return transpose(product(transpose(right), transpose(left)))
    return product(left, right)


@gradient(aten.mm.default, aten.bmm.default)
def _product_gradient(g: Proxy, out: Proxy, a: Proxy, b: Proxy) -> tuple[Proxy | None, Proxy | None]:
    if 0 in g.strides:
        g = lang.contiguous(g)  # Otherwise each product would make its own copy.
    for_a = _product_like(a, g, transpose(b)) if needs_grad(a) else None
    return for_a, _product_like(b, transpose(a), g) if needs_grad(b) else None


@gradient(aten.addmm.default, aten.baddbmm.default)
def _sum_and_product_gradient(
    g: Proxy, out: Proxy, addend: Proxy, a: Proxy, b: Proxy, *, beta: Number = 1, alpha: Number = 1
) -> Any:
    for_addend = scaled(lang.sum_to(g, addend.shape), beta) if needs_grad(addend) else None
    return for_addend, *(None if x is None else scaled(x, alpha) for x in _product_gradient(g, out, a, b))


# Small products that fuse


@composite(aten.addr.default)
def _addr(a: Proxy, left: Proxy, right: Proxy, *, beta: Number = 1, alpha: Number = 1) -> Proxy:
    dtype, (a, left, right) = promoted(a, left, right)
    decline_if(beta == 0 or not dtype.is_floating_point)
    return lang.convert(scaled(a, beta) + scaled(lang.unsqueeze(left, 1), alpha) * right, dtype)


@composite(aten.linalg_cross.default)
def _cross(a: Proxy, b: Proxy, *, dim: int = -1) -> Proxy:
    dim %= a.ndim
    left, right = ([lang.narrow(x, dim, axis, 1) for axis in range(3)] for x in (a, b))
    return lang.cat([left[i] * right[j] - left[j] * right[i] for i, j in ((1, 2), (2, 0), (0, 1))], dim)
