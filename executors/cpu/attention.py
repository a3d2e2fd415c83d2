"""Stand-ins for torch's attention on the CPU, which suits long sequences better than short ones."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tracecomp.executors.cpu import buffers
from tracecomp.executors.cpu.handwritten import Handwritten
from tracecomp.ir.sizes import hints
from tracecomp.ops.attention import cpu_attention, cpu_attention_backward

kernel = Handwritten("attention.h")

_LEAST_PRODUCTS = 1 << 17  # Less work than this does not repay the build.
_LEAST_QUERIES = 16  # They lie side by side in the kernel's vectors.
_MOST_KEYS = 1024  # With more, a block of scores leaves the cache.


def suits(
    query: Any, key: Any, value: Any, dropout: float = 0.0, causal: bool = False, **options: Any
) -> bool:
    mask = options.get("attn_mask")
    if dropout or query.dtype is not torch.float32 or (mask is not None and mask.dtype is not torch.float32):
        return False
    shape, keys = hints(query.shape), hints(key.shape)[2]
    return math.prod(shape) * keys >= _LEAST_PRODUCTS and shape[2] >= _LEAST_QUERIES and keys <= _MOST_KEYS


def _succeeds(
    operands: Sequence[Tensor],
    results: Sequence[Tensor | None],
    _dropout: float = 0.0,
    causal: bool = False,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> bool:
    query, key, value = operands
    (batch, heads, queries, features), shape = query.shape, key.shape
    fits = shape == value.shape and shape[::3] == (batch, features) and 0 < shape[2] <= _MOST_KEYS
    scale = features**-0.5 if scale is None else float(scale)
    if not fits or heads % shape[1] or not scale > 0:
        return False
    mask = attn_mask if attn_mask is None else attn_mask.expand(batch, heads, queries, shape[2])
    return kernel.succeeds([*operands, *results, mask], 0, int(causal), scale)


def _heads_inside(shape: Sequence[int]) -> Tensor:
    return buffers.empty(shape, torch.float32, order=(0, 2, 1, 3)[: len(shape)])


def forward(*args: Any, **options: Any) -> Any:
    query = args[0]
    outer = sorted(range(3), key=lambda dim: -query.stride(dim))
    results = buffers.empty(query.shape, query.dtype, order=(*outer, 3)), _heads_inside(query.shape[:3])
    if _succeeds(args[:3], (*results, None, None, None, None), *args[3:], **options):
        return results
    return cpu_attention.fn(*args, **options)


def backward(cotangent: Tensor, *args: Any, **options: Any) -> Any:
    gradients = tuple(_heads_inside(operand.shape) for operand in args[:3])
    if _succeeds(args[:3], (*args[3:5], cotangent, *gradients), *args[5:], **options):
        return gradients
    return cpu_attention_backward.fn(cotangent, *args, **options)
