"""A tensor that answers torch's questions about its sizes from a proxy, so that they can be symbolic."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tracecomp import torch_internals
from tracecomp.ir import Proxy, layout
from tracecomp.ops.aten import aten


class Shadow(Tensor):
    __torch_function__ = torch_internals.no_torch_function
    actual: Tensor
    proxy: Proxy

    @classmethod
    def __torch_dispatch__(cls, op: Any, *_: Any, **_options: Any) -> Any:  # type: ignore[override]
        raise TypeError(f"{op} was given a tensor with symbolic sizes outside the call that it was made for")

    # Torch's Python gets the numbers that the user's would, which count as instances of `int`.

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return torch.Size(self.proxy.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.proxy.shape[dim]

    def numel(self) -> int:
        return self.proxy.numel()


def is_contiguous(proxy: Proxy, memory_format: Any = torch.contiguous_format) -> bool:
    rank = {torch.channels_last: 4, torch.channels_last_3d: 5}.get(memory_format)
    if rank not in (None, proxy.ndim):
        return False
    order = [0, *range(2, rank), 1] if rank else range(proxy.ndim)
    return layout.same_layout(proxy.shape, proxy.strides, layout.strides_in_order(proxy.shape, order))


def _is_laid_out_like(proxy: Proxy, memory_format: Any) -> bool:
    """Torch's test for channels-last strides, which allows gaps."""
    shape, strides, least = proxy.shape, proxy.strides, 0
    if proxy.ndim != {torch.channels_last: 4, torch.channels_last_3d: 5}.get(memory_format) or not strides[1]:
        return False
    for dim in (1, *range(proxy.ndim - 1, 1, -1), 0):
        if not shape[dim] or strides[dim] < least or (dim == 0 and least == strides[1]):
            return False
        least = strides[dim] * shape[dim]
    return True


QUESTIONS: dict[Any, Callable[..., Any]] = {
    aten.dim: lambda proxy: proxy.ndim,
    aten.sym_size: lambda proxy: proxy.shape,
    aten.sym_stride: lambda proxy: proxy.strides,
    aten.sym_numel: Proxy.numel,
    aten.is_contiguous: is_contiguous,
    aten.sym_is_contiguous: is_contiguous,
    aten.is_strides_like_format: _is_laid_out_like,
    aten.is_non_overlapping_and_dense: lambda proxy: layout.is_dense(proxy.shape, proxy.strides),
}
PLAIN_QUESTIONS = {aten.size: aten.sym_size, aten.stride: aten.sym_stride, aten.numel: aten.sym_numel}
OFFSETS = (aten.storage_offset, aten.sym_storage_offset)
