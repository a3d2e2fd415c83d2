"""Stand-ins for torch's 3 x 3 convolution and its backward, with under half the products."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tracecomp.executors.cpu import buffers
from tracecomp.executors.cpu.handwritten import Handwritten
from tracecomp.ir import Proxy
from tracecomp.ir.sizes import hints
from tracecomp.ops.convolution import convolution, convolution_backward, per_dimension

kernel = Handwritten("winograd.h")
_PLAIN, _FLIPPED, _FOR_WEIGHT = range(3)

# With fewer, transforming the images or the filters costs more than it saves.
_LEAST_CHANNELS = 32
_LEAST_PIXELS = 96
_LEAST_SIDE = 4
_LEAST_PRODUCTS = 1 << 25  # Less work than this does not repay the build.


def suits(image: Proxy, weight: Proxy, *geometry: Any) -> bool:
    stride, padding, dilation, transposed, _, groups = geometry
    if image.ndim != 4 or image.dtype is not torch.float32 or image.device.type != "cpu":
        return False
    steps = [*per_dimension(stride, 2), *per_dimension(dilation, 2), groups]
    is_plain = not transposed and set(steps) == {1} and weight.shape[2:] == (3, 3)
    (batch, _, height, width), filters = hints(image.shape), hints(weight.shape)
    pixels = batch * height * width
    is_large = pixels >= _LEAST_PIXELS and pixels * math.prod(filters) >= _LEAST_PRODUCTS
    is_large = is_large and min(filters[:2]) >= _LEAST_CHANNELS and min(height, width) >= _LEAST_SIDE
    return is_plain and is_large and max(per_dimension(padding, 2)) < 3


def _like(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    return buffers.empty(shape, tensor.dtype, (0, 2, 3, 1) if tensor.stride(1) == 1 else None)


def forward(image: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    padding = per_dimension(geometry[1], 2)
    sizes = [size + 2 * pad - 2 for size, pad in zip(image.shape[2:], padding)]
    if min(sizes) > 0:
        out = _like(image, (image.shape[0], weight.shape[0], *sizes))
        if kernel.succeeds([image, weight, bias, out], *padding, _PLAIN):
            return out
    return convolution.fn(image, weight, bias, *geometry)


def backward(cotangent: Tensor, image: Tensor, weight: Tensor, *rest: Any) -> Any:
    padding, wanted, succeeds = per_dimension(rest[2], 2), rest[-1], not rest[-1][2]
    for_image, for_weight = (_like(t, t.shape) if flag else None for t, flag in zip((image, weight), wanted))
    if succeeds and for_image is not None:
        tensors = [cotangent, weight.transpose(0, 1), None, for_image]
        succeeds = kernel.succeeds(tensors, *[2 - pad for pad in padding], _FLIPPED)
    if succeeds and for_weight is not None:
        succeeds = kernel.succeeds([image, for_weight, None, cotangent], *padding, _FOR_WEIGHT)
    return (
        (for_image, for_weight, None)
        if succeeds
        else convolution_backward.fn(cotangent, image, weight, *rest)
    )
