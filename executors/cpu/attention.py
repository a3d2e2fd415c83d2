"""Stand-ins for torch's causal attention on the CPU, which skips hidden keys only 512 at a time."""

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

_LEAST_PRODUCTS = 1 << 23  # Less work than this does not repay the build.
_LEAST_QUERIES = 24  # The kernel takes them 32 at a time.
_MOST_KEYS = 1024  # With more, torch skips nearly as much.


def suits(
    query: Any, key: Any, value: Any, dropout: float = 0.0, causal: bool = False, **options: Any
) -> bool:
    """Takes tensors or proxies."""
    if dropout or not causal or options.get("attn_mask") is not None:
        return False
    shape, keys = hints(query.shape), hints(key.shape)[2]
    is_large = math.prod(shape) * keys >= _LEAST_PRODUCTS and shape[2] >= _LEAST_QUERIES
    return is_large and keys <= _MOST_KEYS and query.dtype is torch.float32


def _succeeds(operands: Sequence[Tensor], results: Sequence[Tensor | None], scale: float | None) -> bool:
    query, key, value = operands
    fits = key.shape == value.shape and key.shape[::3] == query.shape[::3]
    scale = query.shape[3] ** -0.5 if scale is None else float(scale)
    if not (fits and suits(query, key, value, causal=True)) or query.shape[1] % key.shape[1] or not scale > 0:
        return False
    return kernel.succeeds([*operands, *results], 0, scale)


def _heads_inside(shape: Sequence[int]) -> Tensor:
    return buffers.empty(shape, torch.float32, order=(0, 2, 1, 3)[: len(shape)])


def forward(*args: Any, **options: Any) -> Any:
    query = args[0]
    outer = sorted(range(3), key=lambda dim: -query.stride(dim))
    results = buffers.empty(query.shape, query.dtype, order=(*outer, 3)), _heads_inside(query.shape[:3])
    if _succeeds(args[:3], (*results, None, None, None, None), options.get("scale")):
        return results
    return cpu_attention.fn(*args, **options)


def backward(cotangent: Tensor, *args: Any, **options: Any) -> Any:
    gradients = tuple(_heads_inside(operand.shape) for operand in args[:3])
    if _succeeds(args[:3], (*args[3:5], cotangent, *gradients), options.get("scale")):
        return gradients
    return cpu_attention_backward.fn(cotangent, *args, **options)
