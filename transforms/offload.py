"""Keeps the tensors that are saved for backward out of the device's memory."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tracecomp import torch_internals
from tracecomp.ir import BoundSymbol, Effect, Kind, Scope, Trace, layout
from tracecomp.spilling import spill
from tracecomp.transforms.base import Transform


class Offload(Transform):
    """Moves each saved tensor of `min_bytes` or more: from a GPU to the host, and from the CPU to a file.

    The call is cut into about `stages` parts, and backward fetches the tensors of one part at a time.
    Files go into `directory`, or else the system's temporary folder.
    """

    def __init__(
        self, directory: str | os.PathLike[str] | None = None, min_bytes: int = 1 << 20, stages: int = 12
    ) -> None:
        if directory is not None and not os.path.isdir(directory):
            raise ValueError(f"Offload needs an existing folder, and {directory!r} is none")
        if stages < 1:
            raise ValueError(f"stages must be at least 1, not {stages!r}")
        self.directory, self.min_bytes, self.stages = directory, min_bytes, stages

    def transform_trace(self, trace: Trace) -> Trace:
        sizes = [_library_bytes(bsym) for bsym in trace.bound_symbols]
        step = max(sum(sizes) / self.stages, self.min_bytes)
        scope, filled, bsyms = Scope("offload", self._run), 0, []
        for bsym, size in zip(trace.bound_symbols, sizes):
            if size and filled >= step:  # No fused kernel is cut in two before a library call.
                scope, filled = Scope("offload", self._run), 0
            filled += size
            bsyms.append(bsym if Effect.WRITES in bsym.effects else bsym.within(scope))
        return trace.replace(bound_symbols=bsyms)

    def _run(self, block: Callable[..., Any], *inputs: Tensor) -> Any:
        with torch.autograd.graph.saved_tensors_hooks(self._pack, lambda fetch: fetch()):
            return block(*inputs)

    def _pack(self, tensor: Tensor) -> Callable[[], Tensor]:
        is_parameter = isinstance(tensor, torch.nn.Parameter)  # It stays in memory anyway.
        if is_parameter or tensor.nbytes < max(self.min_bytes, 1) or 0 in tensor.stride():
            return _keep(tensor)
        has_gaps = not layout.is_dense(tensor.shape, tensor.stride())
        return spill(tensor.detach().clone() if has_gaps else tensor, self.directory)


def _library_bytes(bsym: BoundSymbol) -> int:
    return sum(p.nbytes for leaf in bsym.leaves() if leaf.sym.kind is Kind.CALL for p in leaf.outputs)


def _keep(tensor: Tensor) -> Callable[[], Tensor]:
    kept, version = tensor.detach(), torch_internals.version_of(tensor)

    def fetch() -> Tensor:
        if torch_internals.version_of(kept) != version:  # Under hooks, autograd does not check this itself.
            raise RuntimeError("a tensor saved for backward has been modified by an inplace operation")
        return kept

    return fetch
