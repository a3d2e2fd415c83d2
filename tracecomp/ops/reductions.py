"""Sums, extremes, moments, norms and sorting."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from tracecomp.ir import Proxy, Size, Symbol
from tracecomp.ops import lang, prims
from tracecomp.ops.aten import aten, composite, decline_if, gradient, library, symbol_for
from tracecomp.ops.dtypes import HALVES, Number, computed_in, float_type
from tracecomp.ops.indexing import scatter
from tracecomp.ops.lang import where
from tracecomp.ops.pointwise import power
from tracecomp.ops.rearranging import flip

Dims = int | Sequence[int] | None


def reduced_dims(a: Proxy, dims: Dims) -> list[int]:
    """To torch, None and an empty list both mean every dimension."""
    dims = [dims] if isinstance(dims, int) else dims
    return sorted(dim % a.ndim for dim in dims) if dims and a.ndim else list(range(a.ndim))


def count(a: Proxy, dims: Sequence[int]) -> Size:
    return math.prod(a.shape[dim] for dim in dims)


def _finish(result: Proxy, dims: Sequence[int], keepdim: bool, dtype: torch.dtype) -> Proxy:
    result = lang.convert(result, dtype)
    return result if keepdim else lang.squeeze(result, dims)


def _kept(result: Proxy, a: Proxy, dims: Sequence[int]) -> Proxy:
    """A reduction's result or cotangent, widened and shaped to broadcast against its operand."""
    return lang.widen(lang.reshape(result, [1 if dim in dims else size for dim, size in enumerate(a.shape)]))


def _accumulate(
    prim: Symbol, a: Proxy, dims: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Proxy:
    dtype, dims = dtype or (a.dtype if a.dtype.is_floating_point else torch.int64), reduced_dims(a, dims)
    a = lang.convert(a, dtype)
    wide = lang.widen(a) if dtype.is_floating_point else lang.convert(a, torch.int64)
    return _finish(lang.reduce(prim, wide, dims), dims, keepdim, dtype)


_sum = composite(aten.sum.default, aten.sum.dim_IntList)(partial(_accumulate, prims.sum))
composite(aten.prod.default, aten.prod.dim_int)(partial(_accumulate, prims.prod))
composite(aten.count_nonzero.default, aten.count_nonzero.dim_IntList)(lambda a, *by: _sum(lang.truth(a), *by))
composite(aten.trace.default)(lambda a: _sum(where(lang.positions(a, 0) == lang.positions(a, 1), a, False)))


@composite(aten.nansum.default)
def _nansum(a: Proxy, dims: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Proxy:
    return _sum(where(a != a, 0, a) if a.dtype.is_floating_point else a, dims, keepdim, dtype=dtype)


@composite(aten.mean.default, aten.mean.dim)
def _mean(a: Proxy, dims: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Proxy:
    dtype, dims = dtype or a.dtype, reduced_dims(a, dims)
    return _finish(lang.mean(lang.convert(a, computed_in(dtype)), dims), dims, keepdim, dtype)


# Extremes


def _extreme(prim: Symbol, a: Proxy, dims: Dims = None, keepdim: bool = False) -> Proxy:
    dims = reduced_dims(a, dims)
    return _finish(lang.reduce(prim, a, dims), dims, keepdim, a.dtype)


@composite(aten.aminmax.default)
def _aminmax(a: Proxy, *, dim: int | None = None, keepdim: bool = False) -> tuple[Proxy, Proxy]:
    return _extreme(prims.amin, a, dim, keepdim), _extreme(prims.amax, a, dim, keepdim)


def _winners(a: Proxy, best: Proxy) -> Proxy:
    """Where `a` holds its extreme. If any element is NaN, that is the extreme."""
    return (a == best) | (a != a) if a.dtype.is_floating_point else a == best


@gradient(aten.max.default, aten.min.default)
def _overall_extreme_gradient(g: Proxy, out: Proxy, a: Proxy) -> Proxy:
    winners = _winners(a, out)
    return where(winners, g / lang.sum(lang.convert(winners, torch.int64), range(a.ndim)), 0)


def _extreme_with_index(prim: Symbol, a: Proxy, dim: int, keepdim: bool = False) -> tuple[Proxy, Proxy]:
    if not a.ndim:
        return a, lang.full_like(a, 0, dtype=torch.int64)
    dim %= a.ndim
    best = lang.reduce(prim, a, [dim])
    first = lang.reduce(prims.amin, where(_winners(a, best), lang.positions(a, dim), a.shape[dim]), [dim])
    return _finish(best, [dim], keepdim, a.dtype), _finish(first, [dim], keepdim, torch.int64)


def _index_of_extreme(prim: Symbol, a: Proxy, dim: int | None = None, keepdim: bool = False) -> Proxy:
    if dim is not None:
        return _extreme_with_index(prim, a, dim, keepdim)[1]
    index = _extreme_with_index(prim, lang.reshape(a, (a.numel(),)), 0)[1]
    return lang.reshape(index, (1,) * a.ndim) if keepdim else index


@gradient(aten.max.dim, aten.min.dim, auxiliary_outputs=1)
def _indexed_extreme_gradient(g: Proxy, outs: Any, a: Proxy, dim: int, keepdim: bool = False) -> Proxy:
    if not a.ndim:
        return g
    dim %= a.ndim
    chosen = lang.positions(a, dim) == _kept(outs[1], a, [dim])
    return where(chosen, lang.reshape(g, lang.resized(a.shape, dim, 1)), 0)


def _quantifier(prim: Symbol, a: Proxy, dims: Dims = None, keepdim: bool = False) -> Proxy:
    dims = reduced_dims(a, dims) if dims is None or isinstance(dims, int) or dims else []
    dtype = torch.uint8 if a.dtype is torch.uint8 else torch.bool
    if count(a, dims):
        return _finish(lang.reduce(prim, lang.truth(a), dims), dims, keepdim, dtype)
    shape = [1 if dim in dims else size for dim, size in enumerate(a.shape)]
    return _finish(lang.full_like(a, prim is prims.amin, shape, dtype), dims, keepdim, dtype)


for _prim, _name, _logic in ((prims.amax, "max", aten.any), (prims.amin, "min", aten.all)):
    composite(getattr(aten, f"a{_name}").default, getattr(aten, _name).default)(partial(_extreme, _prim))
    composite(getattr(aten, _name).dim)(partial(_extreme_with_index, _prim))
    composite(getattr(aten, f"arg{_name}").default)(partial(_index_of_extreme, _prim))
    composite(_logic.default, _logic.dim, _logic.dims)(partial(_quantifier, _prim))


@composite(aten.logsumexp.default)
def _logsumexp(a: Proxy, dims: Dims, keepdim: bool = False) -> Proxy:
    decline_if(not a.numel())
    dtype, dims = float_type(a.dtype), reduced_dims(a, dims)
    a = lang.convert(a, computed_in(dtype))
    peak = lang.reduce(prims.amax, a, dims)
    peak = where(abs(peak) == math.inf, 0, peak)
    return _finish(prims.log(lang.sum(prims.exp(a - peak), dims)) + peak, dims, keepdim, dtype)


@gradient(aten.logsumexp.default)
def _logsumexp_gradient(g: Proxy, out: Proxy, a: Proxy, dims: Dims, keepdim: bool = False) -> Proxy:
    dims = reduced_dims(a, dims)
    return lang.convert(_kept(g, a, dims) * prims.exp(lang.widen(a) - _kept(out, a, dims)), a.dtype)


# Variance


def _freedom(a: Proxy, dims: Sequence[int], correction: Number | None = None, **_: Any) -> Any:
    return count(a, dims) - (1 if correction is None else correction)


def _spread(root: bool, with_mean: bool, a: Proxy, dims: Dims = None, **options: Any) -> Any:
    """The variance or its root."""
    dims = reduced_dims(a, dims)
    freedom = _freedom(a, dims, **options)
    decline_if(freedom <= 0 or not a.numel())  # Torch warns about these.
    # On the CPU torch accumulates float32 in float64, so that the squares neither overflow nor vanish.
    exact = a.dtype is torch.float32 and a.device.type == "cpu"
    wide = lang.convert(a, torch.float64) if exact else lang.widen(a)
    mean, keepdim = lang.mean(wide, dims), options.get("keepdim", False)
    variance = lang.sum(power(wide - mean, 2), dims) / freedom
    spread = _finish(prims.sqrt(variance) if root else variance, dims, keepdim, a.dtype)
    return (spread, _finish(mean, dims, keepdim, a.dtype)) if with_mean else spread


def _spread_gradient(
    root: bool, with_mean: bool, gs: Any, outs: Any, a: Proxy, dims: Dims = None, **options: Any
) -> Proxy:
    (g, for_mean), spread = (gs, outs[0]) if with_mean else ((gs, None), outs)
    dims, wide, terms = reduced_dims(a, dims), lang.widen(a), []
    if g is not None:
        g = _kept(g, a, dims)
        if root:
            deviation = _kept(spread, a, dims)
            g = where(deviation == 0, 0, g / (2 * deviation))
        terms.append(g * (2 / _freedom(a, dims, **options)) * (wide - lang.mean(wide, dims)))
    if for_mean is not None:
        terms.append(_kept(for_mean, a, dims) / count(a, dims))
    return lang.expand(lang.convert(lang.total(terms), a.dtype), a.shape)


for _name in ("var", "var_mean", "std", "std_mean"):
    _overload, _traits = getattr(aten, _name).correction, ("std" in _name, "mean" in _name)
    composite(_overload)(partial(_spread, *_traits))
    gradient(_overload)(partial(_spread_gradient, *_traits))


# Norms

_NORMS = (aten.linalg_vector_norm.default, aten.norm.Scalar, aten.norm.ScalarOpt_dim)
_SPECIAL_NORMS: dict[float, Callable[[Proxy, Sequence[int]], Proxy]] = {
    0: lambda a, dims: lang.sum(lang.convert(a != 0, a.dtype), dims),
    1: lambda a, dims: lang.sum(abs(a), dims),
    2: lambda a, dims: prims.sqrt(lang.sum(a * a, dims)),
    math.inf: lambda a, dims: lang.reduce(prims.amax, abs(a), dims),
    -math.inf: lambda a, dims: lang.reduce(prims.amin, abs(a), dims),
}


@composite(*_NORMS)
def _vector_norm(
    a: Proxy, order: Any = 2, dims: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Proxy:
    decline_if(not a.numel())
    order, dtype, dims = 2 if order is None else order, dtype or a.dtype, reduced_dims(a, dims)
    a = lang.convert(a, computed_in(dtype))
    if order != 0 and count(a, dims) == 1:
        norm = abs(a)
    elif order in _SPECIAL_NORMS:
        norm = _SPECIAL_NORMS[order](a, dims)
    else:
        norm = power(lang.sum(power(abs(a), order), dims), 1 / order)
    return _finish(norm, dims, keepdim, dtype)


@gradient(*_NORMS)
def _vector_norm_gradient(
    g: Proxy, out: Proxy, a: Proxy, order: Any = 2, dims: Dims = None, *_: Any, **options: Any
) -> Proxy | None:
    if order == 0:
        return None
    order, dims = 2 if order is None else order, reduced_dims(a, dims)
    g, norm = (lang.convert(_kept(result, a, dims), g.dtype) for result in (g, out))
    x = lang.convert(a, g.dtype)
    if order == 1:
        result = lang.sign(x) * g
    elif order == 2 and g.dtype in HALVES:  # Rounds as eager does: `normalize` subtracts this from its like.
        result = g * where(norm == 0, 0, x / norm)
    elif order == 2:
        result = x * where(norm == 0, 0, g / norm)
    elif math.isinf(order):
        winners = lang.convert(_winners(abs(x), norm), g.dtype)
        result = lang.sign(x) * (g / lang.sum(winners, dims) * winners)
    elif order < 1:
        result = where(x == 0, 0, lang.sign(x) * power(abs(x), order - 1)) * g * power(norm, 1 - order)
    else:
        scale = where(norm == 0, 0, g / power(norm, order - 1))
        result = lang.sign(x) * power(abs(x), order - 1) * scale
    return lang.convert(result, a.dtype)


@composite(aten.dist.default)
def _dist(a: Proxy, b: Proxy, order: Number = 2) -> Proxy:
    return symbol_for(aten.linalg_vector_norm.default).expand((a - b, order), {})


# Running sums and sorting, which torch's kernels compute


@library(aten.cumsum.default, torch.cumsum)
def cumsum(a: Proxy, dim: int, *, dtype: torch.dtype | None = None) -> Proxy:
    exact = not (a.dtype.is_floating_point or a.dtype.is_complex)
    return a.like(a.shape, dtype or (torch.int64 if exact else a.dtype))


@gradient(cumsum)
def _cumsum_gradient(g: Proxy, out: Proxy, a: Proxy, dim: int, *, dtype: torch.dtype | None = None) -> Proxy:
    return flip(cumsum(flip(lang.convert(g, a.dtype), [dim]), dim), [dim])


for _overload in (aten.sort.default, aten.sort.stable):
    library(_overload, torch.sort)(lambda a, *_, **options: (a.like(), a.like(dtype=torch.int64)))


@library(aten.topk.default, torch.topk)
def topk(a: Proxy, count: Size, dim: int = -1, *_: bool) -> tuple[Proxy, Proxy]:
    shape = lang.resized(a.shape, dim % a.ndim, count) if a.ndim else ()
    return a.like(shape), a.like(shape, torch.int64)


@gradient(aten.sort.default, aten.sort.stable, auxiliary_outputs=1)
def _sort_gradient(g: Proxy, outs: Any, a: Proxy, dim: int = -1, *_: bool, **options: Any) -> Proxy:
    return scatter(lang.full_like(a, 0), dim % a.ndim, outs[1], g) if a.ndim else lang.reshape(g, ())


gradient(topk, auxiliary_outputs=1)(lambda g, outs, a, count, *rest: _sort_gradient(g, outs, a, *rest))
