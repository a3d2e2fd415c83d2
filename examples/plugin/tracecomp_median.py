"""Runs `torch.median(x)` through NumPy. Once installed: `tracecomp.jit(f, executors=["median", "cpu"])`."""

from typing import Any

import numpy as np
import torch

from tracecomp.extend import OperatorExecutor, Proxy, register_augmented_forward, register_backward

executor = OperatorExecutor("median")


def _kernel(x: torch.Tensor) -> torch.Tensor:
    values = x.detach().numpy().ravel()
    middle = (values.size - 1) // 2
    partly_sorted = np.partition(values, [middle, -1])  # A NaN goes last.
    return torch.tensor(partly_sorted[-1 if np.isnan(partly_sorted[-1]) else middle])


def _supported(x: Proxy, *args: Any, **kwargs: Any) -> bool:
    whole_tensor = not args and not kwargs and x.numel() > 0
    return whole_tensor and x.device.type == "cpu" and x.dtype in (torch.float32, torch.float64)


median = executor.register_operator("median", fn=_kernel, meta=lambda x: x.like(shape=()))
executor.register_implementation(torch.median, median, checker=_supported)
executor.register_implementation(torch.Tensor.median, median, checker=_supported)


@register_augmented_forward(median)
def _forward(x: Proxy) -> tuple[Proxy, tuple[Proxy, Proxy]]:
    result = median(x)
    return result, (x, result)


@register_backward(median)
def _backward(x: Proxy, result: Proxy, grad: Proxy) -> Proxy:
    """Elements that tie for the median share its gradient."""
    chosen = (x == result) | x.isnan()
    return chosen * (grad / chosen.sum())
