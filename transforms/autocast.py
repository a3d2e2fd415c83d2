"""Mixed precision as a transform."""

from typing import Any

import torch

from tracecomp.ir import BoundSymbol, Trace, map_proxies
from tracecomp.transforms.base import Transform

_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "convolution")


class Autocast(Transform):
    """Runs float32 matrix products, convolutions and attention in `dtype`, and so their gradients too.

    Unlike `torch.autocast`, it converts each result back: all other work and all outputs stay in float32.
    """

    def __init__(self, dtype: torch.dtype = torch.bfloat16) -> None:
        if dtype not in (torch.bfloat16, torch.float16):
            raise ValueError(f"Autocast takes torch.bfloat16 or torch.float16, not {dtype!r}")
        self.dtype = dtype

    def transform_trace(self, trace: Trace) -> Trace:
        return trace.rewrite(self._in_low_precision, nested=True)

    def _in_low_precision(self, bsym: BoundSymbol) -> Any:
        sym = bsym.sym
        wanted = sym.name in _PRODUCTS or sym.name.startswith("_scaled_dot_product")
        if sym.module != "aten" or not wanted or bsym.inputs[0].dtype is not torch.float32:
            return None
        args, kwargs = _converted((bsym.args, bsym.kwargs), torch.float32, self.dtype)
        return _converted(sym(*args, **kwargs), self.dtype, torch.float32)


def _converted(tree: Any, old: torch.dtype, new: torch.dtype) -> Any:
    return map_proxies(lambda proxy: proxy.to(new) if proxy.dtype is old else proxy, tree)
