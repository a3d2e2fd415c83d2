"""Runs a jitted function forward and backward while an observer watches."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tracecomp.ir import Proxy, Trace
from tracecomp.ir.proxy import tensors_in
from tracecomp.runtime.api import jitted_function


def seeded_noise(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The same numbers from -1 to 1 each time, drawn without touching torch's generator."""
    generator = torch.Generator().manual_seed(0)
    draws = [torch.rand(tensor.shape, generator=generator, device="cpu") * 2 - 1 for tensor in tensors]
    return [torch.empty_like(tensor).copy_(draw) for tensor, draw in zip(tensors, draws)]


class Spectator:
    """An observer, for `observable`. A subclass defines `step`."""

    def __init__(self) -> None:
        self.given: dict[Proxy, Tensor] = {}  # the arguments of the outermost trace
        self._names: object = None

    def enter(self, trace: Trace, tensors: Sequence[Tensor]) -> None:
        if trace.names is not self._names:  # Another compilation: the first did not fit.
            self._names, self.given = trace.names, dict(zip(trace.args, tensors))
            self.started()

    def started(self) -> None:
        """The call's arguments are known, and it has not written to them yet."""

    def watch(self, fn: Any, args: Any, kwargs: Any) -> None:
        """Leaves every `.grad` alone."""
        function, self._names = jitted_function(fn), None
        eager_calls = function.counts.eager_calls
        function.log.observers.append(self)
        try:
            result = fn(*args, **kwargs)
            if function.counts.eager_calls > eager_calls:
                raise RuntimeError(f"{function.name} ran eagerly, so it has no kernels; see explain()")
            fields = vars(result) if dataclasses.is_dataclass(result) else ()
            outputs = list({id(t): t for t in tensors_in((result, fields)) if t.grad_fn is not None}.values())
            wrt = [tensor for tensor in self.given.values() if tensor.requires_grad]
            if outputs and wrt:
                # An argument's own history belongs to the caller, and must not be freed.
                keep = not all(tensor.is_leaf for tensor in wrt)
                torch.autograd.grad(outputs, wrt, seeded_noise(outputs), keep, allow_unused=True)
        finally:
            function.log.observers.remove(self)
