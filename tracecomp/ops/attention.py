"""Torch's fused attention kernels. The rules for CUDA follow torch's schemas, but have not run on a GPU."""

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


@gradient(aten._scaled_dot_product_flash_attention.default, auxiliary_outputs=8)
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
    return flash_backward(g, q, k, v, *outs[:6], dropout, causal, *outs[6:8], **options)


@gradient(aten._scaled_dot_product_efficient_attention.default, auxiliary_outputs=3)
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


@gradient(aten._scaled_dot_product_cudnn_attention.default, auxiliary_outputs=8)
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
    return cudnn_backward(g, q, k, v, *outs[:2], *outs[6:8], bias, *outs[2:6], dropout, causal, **options)
