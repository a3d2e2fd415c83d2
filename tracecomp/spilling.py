"""Keeps a tensor's values out of its device's memory: a GPU's on the host, and the CPU's in a file."""

import ctypes
import os
import platform
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor


def spill(tensor: Tensor, directory: str | os.PathLike[str] | None = None) -> Callable[[], Tensor]:
    """The function returned gives a new tensor with the values and strides that `tensor` has now."""
    shape, strides, dtype, device = tensor.shape, tensor.stride(), tensor.dtype, tensor.device
    length = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))
    flat = tensor.detach().as_strided((length,), (1,)).resolve_conj().resolve_neg()
    if not tensor.is_cpu:
        host = torch.empty_like(flat, device="cpu", pin_memory=tensor.is_cuda).copy_(flat)
        return lambda: host.to(device, non_blocking=True).as_strided(shape, strides)
    descriptor, path = tempfile.mkstemp(prefix="tracecomp-saved-", dir=directory)

    def fetch() -> Tensor:
        memory = torch.empty(length, dtype=dtype, device=device)
        with open(path, "rb") as file:
            if file.readinto(_bytes_of(memory)) != memory.nbytes:
                raise OSError(f"{path}, which holds a saved tensor, has been cut short")
        return memory.as_strided(shape, strides)

    weakref.finalize(fetch, _delete, path, os.getpid())
    with open(descriptor, "wb") as file:
        file.write(_bytes_of(flat))
    return fetch


def trim_heap() -> None:
    """Hands back what glibc keeps of freed memory. A rehearsal leaves holes that later blocks do not fit."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _bytes_of(flat: Tensor) -> Any:
    return (ctypes.c_char * flat.nbytes).from_address(flat.data_ptr())


def _delete(path: str, owner: int) -> None:
    if os.getpid() == owner:  # A forked data loader must not delete its parent's files.
        Path(path).unlink(missing_ok=True)
