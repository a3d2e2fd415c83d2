"""The nvFuser executor: CUDA kernels, scheduled and built by NVIDIA's fusion compiler."""

import importlib
from typing import Any

__all__ = ["NvFuserExecutor", "nvfuser_executor"]


def __getattr__(name: str) -> Any:
    """Imports nvFuser on first use, so that the translator works without it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.executor"), name)
