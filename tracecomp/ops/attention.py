"""Torch's fused attention kernels."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from tracecomp.ir import Effect, Proxy, layout
from tracecomp.ops.aten import aten, gradient, library, needs_grad
from tracecomp.ops.dtypes import computed_in


def _heads_inside(like: Proxy, shape: Any = None, dtype: torch.dtype | None = None) -> Proxy:
    """Indexed as [batch, head, position, ...], and laid out with the heads inside the positions."""
    shape = like.shape if shape is None else shape
    return like.like(shape, dtype, layout.strides_in_order(shape, [0, 2, 1, *range(3, len(shape))]))


@library(aten._scaled_dot_product_flash_attention_for_cpu.default)
def cpu_attention(query: Proxy, key: Proxy, value: Proxy, *_: Any, **options: Any) -> tuple[Proxy, Proxy]:
    return query.like(), _heads_inside(query, query.shape[:3], computed_in(query.dtype))


def _result(query: Proxy, value: Proxy, as_query: bool) -> Proxy:
    shape = (*query.shape[:3], value.shape[3])
    return query.like() if as_query and shape == query.shape else _heads_inside(query, shape)


def _counters(query: Proxy) -> tuple[Proxy, Proxy]:
    """The generator's seed and offset, with which the backward draws the same mask."""
    return query.like((), torch.int64), query.like((), torch.int64)


@library(aten._scaled_dot_product_flash_attention.default)
def flash(query: Proxy, key: Proxy, value: Proxy, *_: Any, **options: Any) -> Any:
    outs = _result(query, value, as_query=True), query.like(query.shape[:3], torch.float32)
    state = query.like((2,), torch.uint64), query.like((), torch.uint64)
    return *outs, None, None, query.shape[2], key.shape[2], *state, query.like((0,))


@library(aten._scaled_dot_product_efficient_attention.default)
def efficient(
    query: Proxy, key: Proxy, value: Proxy, bias: Any, keeps_logsumexp: bool, *_: Any, **options: Any
) -> Any:
    padded = (query.shape[2] + 31) // 32 * 32 if keeps_logsumexp else 0
    logsumexp = query.like((*query.shape[:2], padded), torch.float32)
    return _result(query, value, as_query=False), logsumexp, *_counters(query)


@library(aten._scaled_dot_product_cudnn_attention.default)
def cudnn(
    query: Proxy, key: Proxy, value: Proxy, bias: Any, keeps_logsumexp: bool, *_: Any, **options: Any
) -> Any:
    logsumexp = query.like((*query.shape[:3], 1), torch.float32) if keeps_logsumexp else None
    lengths = query.shape[2], key.shape[2]
    return _result(query, value, as_query=True), logsumexp, None, None, *lengths, *_counters(query), None


def _backward_shapes(g: Proxy, query: Proxy, key: Proxy, value: Proxy, *_: Any, **options: Any) -> Any:
    return _heads_inside(query), _heads_inside(key), _heads_inside(value)


def _backward_shapes_as_given(
    g: Proxy, query: Proxy, key: Proxy, value: Proxy, *_: Any, **options: Any
) -> Any:
    return query.like(), key.like(), value.like()


cpu_attention_backward = library(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)(
    _backward_shapes
)
flash_backward = library(aten._scaled_dot_product_flash_attention_backward.default)(_backward_shapes_as_given)
cudnn_backward = library(aten._scaled_dot_product_cudnn_attention_backward.default)(_backward_shapes_as_given)


@library(aten._scaled_dot_product_efficient_attention_backward.default)
def efficient_backward(
    g: Proxy, query: Proxy, key: Proxy, value: Proxy, bias: Any, *rest: Any, **_: Any
) -> Any:
    wanted = rest[5]
    return *_backward_shapes(g, query, key, value), bias.like(bias.shape) if wanted[3] else None


# Torch tags these as random, but the CPU kernel has no dropout and the others replay a saved seed.
for _sym in (cpu_attention, cpu_attention_backward, flash_backward, cudnn_backward, efficient_backward):
    _sym.effects = Effect.NONE


def _has_dropout(place: int, args: Sequence[Any]) -> bool:
    return len(args) > place and args[place] > 0


for _sym, _place in ((flash, 3), (efficient, 5), (cudnn, 5)):
    _sym.effects, _sym.draws = Effect.NONE, functools.partial(_has_dropout, _place)


@gradient(cpu_attention, auxiliary_outputs=1)
def _cpu_gradient(
    g: Proxy,
    outs: Any,
    q: Proxy,
    k: Proxy,
    v: Proxy,
    dropout: float = 0.0,
    causal: bool = False,
    **options: Any,
) -> Any:
    return cpu_attention_backward(g, q, k, v, *outs, dropout, causal, **options)


@gradient(flash, auxiliary_outputs=8)
def _flash_gradient(
    g: Proxy,
    outs: Any,
    q: Proxy,
    k: Proxy,
    v: Proxy,
    dropout: float = 0.0,
    causal: bool = False,
    debug: bool = False,
    **options: Any,
) -> Any:
    return flash_backward(
        g, q, k, v, *outs[:4], q.shape[2], k.shape[2], dropout, causal, *outs[6:8], **options
    )


@gradient(efficient, auxiliary_outputs=3)
def _efficient_gradient(
    g: Proxy,
    outs: Any,
    q: Proxy,
    k: Proxy,
    v: Proxy,
    bias: Proxy | None,
    keeps_logsumexp: bool,
    dropout: float = 0.0,
    causal: bool = False,
    **options: Any,
) -> Any:
    wanted = [True, True, True, needs_grad(bias)]
    return efficient_backward(g, q, k, v, bias, *outs, dropout, wanted, causal, **options)


@gradient(cudnn, auxiliary_outputs=8)
def _cudnn_gradient(
    g: Proxy,
    outs: Any,
    q: Proxy,
    k: Proxy,
    v: Proxy,
    bias: Proxy | None,
    keeps_logsumexp: bool,
    dropout: float = 0.0,
    causal: bool = False,
    debug: bool = False,
    **options: Any,
) -> Any:
    saved = *outs[:2], *outs[6:8], bias, *outs[2:4]
    return cudnn_backward(g, q, k, v, *saved, q.shape[2], k.shape[2], dropout, causal, **options)
