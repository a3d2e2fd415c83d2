"""Torch functions that would compare or compute with a symbolic size in C++, restated where it shows."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tracecomp.ir import Proxy, layout
from tracecomp.ir.sizes import is_symbolic, pin
from tracecomp.ops.aten import aten

_PINNING_METADATA = ("stride", "storage_offset", "is_same_size", "dim_order")
LAYOUT_METADATA = (
    "shape",
    "size",
    "numel",
    "nelement",
    "nbytes",
    "__len__",
    "is_contiguous",
    *_PINNING_METADATA,
)
_VIEW_OR_COPY = ("reshape", "reshape_as", "flatten", "ravel", "contiguous")


def _size(proxy: Proxy, dim: int | None = None) -> Any:
    return torch.Size(proxy.shape) if dim is None else proxy.shape[dim]


def read_metadata(name: str, proxy: Proxy, result: Any, args: Any, kwargs: Any) -> Any:
    """The symbolic form of `result`, which torch gave for the tensor that `proxy` stands for."""
    if name in ("shape", "size"):
        return _size(proxy, *args[1:], **kwargs)
    if name in ("numel", "nelement", "nbytes"):
        return proxy.numel() * (proxy.dtype.itemsize if name == "nbytes" else 1)
    if name == "__len__":  # Python insists on a real int here.
        return pin(proxy.shape[0])
    if name == "is_contiguous":
        layout.same_layout(proxy.shape, proxy.strides, layout.contiguous_strides(proxy.shape))  # Guards it.
    if name in _PINNING_METADATA:
        for size in (*proxy.shape, *proxy.strides):
            pin(size)
    return result


def views_or_copies(name: str, kwargs: dict[str, Any]) -> bool:
    return name in _VIEW_OR_COPY or (name == "to" and "memory_format" in kwargs)


def guard_copying(operand: Proxy, result: Proxy) -> None:
    """Torch chose between a view and a copy by the hints. Asking the same of the sizes guards that choice."""
    if operand.dtype is result.dtype and operand.device == result.device:
        strides = layout.view_strides(operand.shape, operand.strides, result.shape)
        if strides is not None:
            layout.same_layout(result.shape, strides, result.strides)


def _apply_basic_index(tensor: Tensor, index: Any) -> tuple[Tensor, tuple[Any, ...]] | None:
    """Takes the integers, slices and Nones of `index`, as torch does first, and returns the rest."""
    entries = index if isinstance(index, tuple) else (index,)
    for entry in entries:
        is_basic = entry is None or entry is Ellipsis or (isinstance(entry, int) and type(entry) is not bool)
        if isinstance(entry, slice):
            is_basic = all(
                part is None or isinstance(part, int) for part in (entry.start, entry.stop, entry.step)
            )
        is_advanced = isinstance(entry, Tensor) and entry.ndim > 0 and entry.dtype is not torch.uint8
        if not is_basic and not is_advanced:
            return None

    def width(entry: Any) -> int:
        is_mask = isinstance(entry, Tensor) and entry.dtype is torch.bool
        return entry.ndim if is_mask else int(entry is not None and entry is not Ellipsis)

    skipped, dim = tensor.ndim - sum(map(width, entries)), 0
    rest: list[Any] = []
    if skipped < 0 or sum(entry is Ellipsis for entry in entries) > 1:
        return None
    for entry in entries:
        if isinstance(entry, int):
            tensor = aten.select.int(tensor, dim, entry)
            continue
        if entry is None:
            tensor = tensor.unsqueeze(dim)
        elif isinstance(entry, slice) and any(x is not None for x in (entry.start, entry.stop, entry.step)):
            step = 1 if entry.step is None else pin(entry.step)
            tensor = aten.slice.Tensor(tensor, dim, entry.start, entry.stop, step)
        kept = skipped if entry is Ellipsis else 1
        rest += [entry] if isinstance(entry, Tensor) else [slice(None)] * kept
        dim += width(entry) if isinstance(entry, Tensor) else kept
    return tensor, tuple(rest) if any(isinstance(entry, Tensor) for entry in rest) else ()


def _needs_no_restating(index: Any) -> bool:
    entries = index if isinstance(index, tuple) else (index,)
    whole = (
        e for e in entries if isinstance(e, slice) and e.start is None and e.stop is None and e.step is None
    )
    return len(list(whole)) + sum(isinstance(e, Tensor) and e.ndim > 0 for e in entries) == len(entries)


def _getitem(tensor: Tensor, index: Any) -> Any:
    if _needs_no_restating(index):
        return NotImplemented
    applied = _apply_basic_index(tensor, index)
    if applied is None:
        return _with_pinned_sizes(tensor)
    view, rest = applied
    return view[rest] if rest else aten.alias.default(view) if view is tensor else view


def _setitem(tensor: Tensor, index: Any, value: Any) -> Any:
    if _needs_no_restating(index) and not is_symbolic(value):
        return NotImplemented
    applied = _apply_basic_index(tensor, index)
    if applied is None:
        return _with_pinned_sizes(tensor)
    view, rest = applied
    if rest:
        view[rest] = pin(value)
    elif not isinstance(value, Tensor):
        view.fill_(value)
    else:
        while value.ndim > view.ndim and value.shape[0] == 1:
            value = value.squeeze(0)
        view.copy_(value)
    return None


def _with_pinned_sizes(tensor: Tensor) -> Any:
    for size in tensor.shape:
        pin(size)
    return NotImplemented


def _narrow(input: Tensor, dim: int, start: Any, length: Any) -> Any:
    if isinstance(start, Tensor):
        return NotImplemented
    size = input.shape[dim]
    first = start + size if start < 0 else start
    if length < 0 or first < 0 or first + length > size:
        return NotImplemented
    return aten.slice.Tensor(input, dim, first, first + length, 1)


def _diff(
    input: Tensor, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None, **out: Any
) -> Any:
    if out or n != 1 or not input.ndim:
        return NotImplemented
    parts = [part for part in (prepend, input, append) if part is not None]
    whole = torch.cat(parts, dim) if len(parts) > 1 else input
    later, earlier = aten.slice.Tensor(whole, dim, 1), aten.slice.Tensor(whole, dim, 0, -1)
    return later ^ earlier if whole.dtype is torch.bool else later - earlier


def _tensor(data: Any, **options: Any) -> Any:
    if not is_symbolic(data) or not {"dtype", "device"}.issuperset(options):
        return NotImplemented
    return torch.full((), data, **options)


# Each returns NotImplemented to let torch's own function run. They run with the function mode on.
RESTATED: dict[Any, Callable[..., Any]] = {
    Tensor.__getitem__: _getitem,
    Tensor.__setitem__: _setitem,
    Tensor.narrow: _narrow,
    torch.narrow: _narrow,
    Tensor.diff: _diff,
    torch.diff: _diff,
    torch.tensor: _tensor,
    torch.as_tensor: _tensor,
}
