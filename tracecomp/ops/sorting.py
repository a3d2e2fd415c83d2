"""Sorting and running sums, which torch's kernels compute."""

from typing import Any

import torch

from tracecomp.ir import Proxy, Size
from tracecomp.ops import lang
from tracecomp.ops.aten import aten, gradient, library
from tracecomp.ops.indexing import scatter
from tracecomp.ops.rearranging import flip


@library(aten.cumsum.default, torch.cumsum)
def cumsum(a: Proxy, dim: int, *, dtype: torch.dtype | None = None) -> Proxy:
    exact = not (a.dtype.is_floating_point or a.dtype.is_complex)
    return a.like(a.shape, dtype or (torch.int64 if exact else a.dtype))


@gradient(cumsum)
def _cumsum_gradient(g: Proxy, out: Proxy, a: Proxy, dim: int, *, dtype: torch.dtype | None = None) -> Proxy:
    return flip(cumsum(flip(lang.convert(g, a.dtype), [dim]), dim), [dim])


def _sort_shapes(a: Proxy, *_: Any, **options: Any) -> tuple[Proxy, Proxy]:
    return a.like(), a.like(dtype=torch.int64)


library(aten.sort.default, torch.sort)(_sort_shapes)
library(aten.sort.stable, torch.sort)(_sort_shapes)


@library(aten.topk.default, torch.topk)
def topk(a: Proxy, count: Size, dim: int = -1, *_: bool) -> tuple[Proxy, Proxy]:
    shape = lang.resized(a.shape, dim % a.ndim, count) if a.ndim else ()
    return a.like(shape), a.like(shape, torch.int64)


@gradient(aten.sort.default, aten.sort.stable, auxiliary_outputs=1)
def _sort_gradient(g: Proxy, outs: Any, a: Proxy, dim: int = -1, *_: bool, **options: Any) -> Proxy:
    return scatter(lang.full_like(a, 0), dim % a.ndim, outs[1], g) if a.ndim else lang.reshape(g, ())


gradient(topk, auxiliary_outputs=1)(lambda g, outs, a, count, *rest: _sort_gradient(g, outs, a, *rest))
