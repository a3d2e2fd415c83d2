"""Allocation of kernel outputs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch


def allocator(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, escapes: bool = True
) -> Callable[[], torch.Tensor]:
    """A function that returns a new uninitialised CPU tensor on each call."""
    return functools.partial(torch.empty_strided, tuple(shape), tuple(strides), dtype=dtype, device="cpu")


def release_buffers() -> None:
    """Give idle memory back to the system."""
