"""Convolution, which torch's libraries compute."""

from collections.abc import Sequence
from typing import Any

import torch

from tracecomp.ir import Proxy, Shape, Size, layout
from tracecomp.ops import lang
from tracecomp.ops.aten import aten, gradient, library, needs_grad


def is_channels_last(a: Proxy) -> bool:
    order = [0, *range(2, a.ndim), 1]
    if a.ndim not in (4, 5) or a.shape[1] == 1 or all(size == 1 for size in a.shape[2:]):
        return False
    strides = [a.strides[dim] for dim in order if a.shape[dim] != 1]
    return 0 not in strides and strides == sorted(strides, reverse=True)


def image_like(shape: Shape, *operands: Proxy, dtype: torch.dtype | None = None) -> Proxy:
    """The result of an image kernel: channels-last if any operand is, and otherwise contiguous."""
    if any(map(is_channels_last, operands)):
        return operands[0].like(shape, dtype, layout.strides_in_order(shape, [0, *range(2, len(shape)), 1]))
    return operands[0].like(shape, dtype)


def per_dimension(values: int | Sequence[int], count: int) -> list[int]:
    values = [values] if isinstance(values, int) else list(values)
    return values * count if len(values) == 1 else values


@library(aten.convolution.default, torch.convolution)
def convolution(a: Proxy, weight: Proxy, bias: Proxy | None, *geometry: Any) -> Proxy:
    stride, padding, dilation, transposed, extra, groups = geometry
    columns = [per_dimension(values, a.ndim - 2) for values in (stride, padding, dilation, extra)]
    sizes: list[Size] = []
    for size, kernel, step, pad, spacing, more in zip(a.shape[2:], weight.shape[2:], *columns):
        reach = spacing * (kernel - 1) + 1 - 2 * pad
        sizes.append((size - 1) * step + reach + more if transposed else (size - reach) // step + 1)
    channels = weight.shape[1] * groups if transposed else weight.shape[0]
    return image_like((a.shape[0], channels, *sizes), a, weight)


@library(aten.convolution_backward.default)
def convolution_backward(g: Proxy, a: Proxy, weight: Proxy, bias_shape: Any, *rest: Any) -> Any:
    wanted = rest[-1]
    return (
        image_like(a.shape, a, weight) if wanted[0] else None,
        image_like(weight.shape, weight, a) if wanted[1] else None,
        g.like(g.shape[1:2]) if wanted[2] else None,
    )


@gradient(convolution)
def _convolution_gradient(g: Proxy, out: Proxy, a: Proxy, weight: Proxy, bias: Any, *geometry: Any) -> Any:
    wanted = [needs_grad(a), needs_grad(weight), False]
    grads = convolution_backward(g, a, weight, None, *geometry, wanted) if any(wanted) else (None, None)
    # As a plain sum, the bias's gradient fuses with whatever made the cotangent.
    for_bias = lang.reshape(lang.sum(g, [0, *range(2, g.ndim)]), bias.shape) if needs_grad(bias) else None
    return grads[0], grads[1], for_bias


@gradient(convolution_backward)
def _convolution_backward_gradient(
    gs: Any, outs: Any, g: Proxy, a: Proxy, weight: Proxy, bias_shape: Any, *rest: Any
) -> Any:
    """Convolution is linear in each operand, so its second derivatives are convolutions again."""
    geometry, (along_a, along_weight, along_bias) = rest[:-1], gs
    terms, for_a, for_weight = [], None, None
    if along_a is not None:
        terms.append(convolution(along_a, weight, None, *geometry))
        for_weight = convolution_backward(g, along_a, weight, None, *geometry, [False, True, False])[1]
    if along_weight is not None:
        terms.append(convolution(a, along_weight, None, *geometry))
        for_a = convolution_backward(g, a, along_weight, None, *geometry, [True, False, False])[0]
    if along_bias is not None:
        terms.append(lang.expand(lang.along(along_bias, 1, g.ndim), g.shape))
    return lang.total(terms), for_a, for_weight
