"""The modes of torch under which a call is made. Each set of modes has its own traces."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed

from tracecomp import torch_internals as internals
from tracecomp.runtime.contexts import within
from tracecomp.tracer.modes import autocast_state


class CallMode(NamedTuple):
    grad: bool
    inference: bool
    default_dtype: torch.dtype
    autocast: tuple[torch.dtype | None, ...] | None
    default_device: torch.device | None
    saved_tensor_hooks: bool
    distributed: bool

    def adapt(self, run: Callable[..., Any], differentiable: bool) -> Callable[..., Any]:
        """Casts are already in the trace, and the function may have turned grad mode on for itself."""
        if self.autocast is not None:
            run = functools.partial(within, internals.autocast_disabled, run)
        return functools.partial(within, torch.enable_grad, run) if differentiable and not self.grad else run


_is_distributed = torch.distributed.is_initialized if torch.distributed.is_available() else bool


def current_mode() -> tuple[Any, ...] | str:
    """The fields of a CallMode, or else what is active that compiled code cannot serve."""
    if internals.functorch_active() or internals.forward_ad_active():
        return "a torch.func transform or forward-mode autograd"
    if internals.dispatch_mode_count() or internals.jit_tracing():
        return "a TorchDispatchMode or another tracer"
    device = None
    if internals.function_modes_enabled():
        if internals.foreign_function_modes():
            return "a TorchFunctionMode"
        device = torch.get_default_device()
    autocast = autocast_state() if internals.any_autocast_enabled() else None
    inference, dtype = torch.is_inference_mode_enabled(), torch.get_default_dtype()
    if torch.is_grad_enabled():
        hooks = internals.top_saved_tensor_hooks() is not None
        return True, inference, dtype, autocast, device, hooks, _is_distributed()
    return False, inference, dtype, autocast, device, False, False
