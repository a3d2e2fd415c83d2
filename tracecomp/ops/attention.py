"""Torch's fused attention kernels."""

from collections.abc import Callable
from typing import Any

import torch

from tracecomp.ir import Effect, Proxy, layout
from tracecomp.ops.aten import AtenSymbol, aten, gradient, library, needs_grad
from tracecomp.ops.dtypes import computed_in


def _heads_inside(like: Proxy, shape: Any = None, dtype: torch.dtype | None = None) -> Proxy:
    """Indexed as [batch, head, position, ...], and laid out with the heads inside the positions."""
    shape = like.shape if shape is None else shape
    return like.like(shape, dtype, layout.strides_in_order(shape, [0, 2, 1, *range(3, len(shape))]))


def _seeds(q: Proxy) -> tuple[Proxy, Proxy]:
    """The generator's seed and offset, with which the backward draws the same mask."""
    return q.like((), torch.int64), q.like((), torch.int64)


def _flags(dropout: float = 0.0, causal: bool = False, _debug: bool = False) -> tuple[float, bool]:
    return dropout, causal


def _kernel(packet: Any, flags_at: int | None = None) -> Callable[[Any], AtenSymbol]:
    """Torch tags all as random. But the CPU kernel has no dropout, and a backward replays a saved seed."""
    draws = None if flags_at is None else lambda args: _flags(*args[flags_at:])[0] > 0
    return library(packet.default, effects=Effect.NONE, draws=draws)


@_kernel(aten._scaled_dot_product_flash_attention_for_cpu)
def cpu_attention(q: Proxy, *_: Any, **options: Any) -> tuple[Proxy, Proxy]:
    return q.like(), _heads_inside(q, q.shape[:3], computed_in(q.dtype))


@_kernel(aten._scaled_dot_product_flash_attention_for_cpu_backward)
def cpu_attention_backward(g: Proxy, q: Proxy, k: Proxy, v: Proxy, *_: Any, **options: Any) -> Any:
    return _heads_inside(q), _heads_inside(k), _heads_inside(v)


@gradient(cpu_attention, auxiliary_outputs=1)
def _cpu_gradient(g: Proxy, outs: Any, q: Proxy, k: Proxy, v: Proxy, *flags: Any, **options: Any) -> Any:
    return cpu_attention_backward(g, q, k, v, *outs, *_flags(*flags), **options)


@_kernel(aten._scaled_dot_product_flash_attention, flags_at=3)
def flash(q: Proxy, k: Proxy, *_: Any, **options: Any) -> Any:
    logsumexp = q.like(q.shape[:3], torch.float32)
    state = q.like((2,), torch.uint64), q.like((), torch.uint64)
    return q.like(), logsumexp, None, None, q.shape[2], k.shape[2], *state, q.like((0,))


@_kernel(aten._scaled_dot_product_flash_attention_backward)
def flash_backward(g: Proxy, q: Proxy, k: Proxy, v: Proxy, *_: Any, **options: Any) -> Any:
    return q.like(), k.like(), v.like()


@gradient(flash, auxiliary_outputs=8)
def _flash_gradient(g: Proxy, outs: Any, q: Proxy, k: Proxy, v: Proxy, *flags: Any, **options: Any) -> Any:
    saved = *outs[:4], q.shape[2], k.shape[2]
    return flash_backward(g, q, k, v, *saved, *_flags(*flags), *outs[6:8], **options)


@_kernel(aten._scaled_dot_product_efficient_attention, flags_at=5)
def efficient(q: Proxy, k: Proxy, v: Proxy, bias: Any, for_backward: bool, *_: Any, **options: Any) -> Any:
    padded = (q.shape[2] + 31) // 32 * 32 if for_backward else 0
    logsumexp = q.like((*q.shape[:2], padded), torch.float32)
    return _heads_inside(q, (*q.shape[:3], v.shape[3])), logsumexp, *_seeds(q)


@_kernel(aten._scaled_dot_product_efficient_attention_backward)
def efficient_backward(g: Proxy, q: Proxy, k: Proxy, v: Proxy, bias: Any, *rest: Any, **_: Any) -> Any:
    wanted = rest[5]
    return *map(_heads_inside, (q, k, v)), bias.like(bias.shape) if wanted[3] else None


@gradient(efficient, auxiliary_outputs=3)
def _efficient_gradient(g: Proxy, outs: Any, *args: Any, **options: Any) -> Any:
    q, k, v, bias, _, *flags = args
    (dropout, causal), wanted = _flags(*flags), [True, True, True, needs_grad(bias)]
    return efficient_backward(g, q, k, v, bias, *outs, dropout, wanted, causal, **options)


@_kernel(aten._scaled_dot_product_cudnn_attention, flags_at=5)
def cudnn(q: Proxy, k: Proxy, v: Proxy, bias: Any, for_backward: bool, *_: Any, **options: Any) -> Any:
    result = q.like() if q.shape[3] == v.shape[3] else _heads_inside(q, (*q.shape[:3], v.shape[3]))
    logsumexp = q.like((*q.shape[:3], 1), torch.float32) if for_backward else None
    return result, logsumexp, None, None, q.shape[2], k.shape[2], *_seeds(q), None


cudnn_backward = _kernel(aten._scaled_dot_product_cudnn_attention_backward)(flash_backward.meta)


@gradient(cudnn, auxiliary_outputs=8)
def _cudnn_gradient(g: Proxy, outs: Any, *args: Any, **options: Any) -> Any:
    q, k, v, bias, _, *flags = args
    saved = *outs[:2], *outs[6:8], bias, *outs[2:4], q.shape[2], k.shape[2]
    return cudnn_backward(g, q, k, v, *saved, *_flags(*flags), **options)
