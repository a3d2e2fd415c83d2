"""Torch functions that the recorder does not simply run as they were called."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import FunctionType
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tracecomp import torch_internals
from tracecomp.ir import InvalidTrace, Proxy, Symbol, proxies_in
from tracecomp.ir.sizes import hints, map_symbolic, simplest
from tracecomp.tracer.dynamic import pin_sizes
from tracecomp.tracer.knowledge import of_operators as facts
from tracecomp.tracer.recording import data_sizes, size_calls
from tracecomp.tracer.recording.handlers import TorchCall, handles

if TYPE_CHECKING:
    from tracecomp.tracer.recording.recorder import Recorder

_HAND_OVER = torch.overrides.handle_torch_function.__code__
_MOST_NUMBERS = 512  # that one `tolist` makes variables of


@handles(F.multi_head_attention_forward)
def _look_inside(recorder: Recorder, call: TorchCall) -> Any:
    """It goes through other torch functions that users expect to see, and to be able to replace."""
    with recorder.function_mode:
        return torch_internals.call_under_mode(call.fn, call.types, call.args, call.kwargs)


@handles(Tensor.__getitem__, Tensor.__setitem__)
def _index_by_numbers(recorder: Recorder, call: TorchCall) -> Any:
    if size_calls.is_plain_subscript(call.args[1]):
        return NotImplemented
    with recorder.function_mode:
        return size_calls.subscript(call.fn, *call.args)


@handles(torch.tensor, torch.as_tensor)
def _tensor_of_numbers(recorder: Recorder, call: TorchCall) -> Any:
    if not recorder.sizes.variables or len(call.args) != 1:
        return NotImplemented
    with recorder.function_mode:
        return size_calls.tensor_of_numbers(*call.args, **call.kwargs)


@handles(Tensor.item, Tensor.tolist)
def _read_numbers(recorder: Recorder, call: TorchCall) -> Any:
    (tensor,), tensors = call.args, recorder.tensors
    is_list = call.fn is Tensor.tolist and tensor.ndim > 0
    if is_list and (tensor.ndim > 1 or tensor.numel() > _MOST_NUMBERS):
        return NotImplemented
    proxy = tensors.operand(tensor, grad_enabled=False)
    pin_sizes(proxy.shape)
    with torch_internals.dispatch_modes_disabled():
        values = call.run() if is_list else [call.run()]
    numbers = data_sizes.read_numbers(tensors.snapshot.variables, proxy, values, recorder.operators.where)
    return NotImplemented if numbers is None else numbers if is_list else numbers[0]


@handles(*facts.POINTER_WRITERS)
def _record_as_it_is(recorder: Recorder, call: TorchCall) -> Any:
    op, (args, kwargs) = facts.POINTER_WRITERS[call.fn], map_symbolic(simplest, (call.args, call.kwargs))
    recorder.operators.exact = op, args, kwargs
    with torch_internals.dispatch_modes_disabled():
        return recorder.operators.record(op, args, kwargs, grad_enabled=False)


def obeys_cudnn_flags(op: Any, operands: list[Tensor]) -> bool:
    return op.overloadpacket in facts.OBEY_CUDNN_FLAGS and any(tensor.is_cuda for tensor in operands)


def with_omitted_arguments(fn: FunctionType, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Some of torch's functions leave out an argument when they hand a call to a mode. The frame has it."""
    code = fn.__code__
    names = code.co_varnames[min(len(args), code.co_argcount) : code.co_argcount + code.co_kwonlyargcount]
    if not (omitted := [name for name in names if name not in kwargs]):
        return kwargs
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not _HAND_OVER:
        frame = frame.f_back
    if frame is None or frame.f_back is None or frame.f_back.f_code is not code:
        return kwargs
    return kwargs | {name: frame.f_back.f_locals[name] for name in omitted}


def _truth(tensor: Tensor) -> bool:
    return bool(tensor if tensor.dtype is torch.bool else tensor != 0)


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes < 1 or tensor.dtype is not torch.int64:
        return F.one_hot(tensor, num_classes)
    return tensor.new_zeros((*tensor.shape, num_classes)).scatter(-1, tensor.unsqueeze(-1), 1)


# The same results from a weaker guard: torch's own would pin a tensor's exact value, or its range.
EQUIVALENTS: dict[Any, Callable[..., Any]] = {Tensor.__bool__: _truth, F.one_hot: _one_hot}


def check_custom_result(sym: Symbol, output: Any, results: list[Tensor]) -> list[Proxy]:
    proxies = proxies_in(output)
    promised, got = ([(hints(x.shape), x.dtype) for x in side] for side in (proxies, results))
    if promised != got:
        raise InvalidTrace(f"the shape rule of {sym} promises {promised}, but its function returns {got}")
    return proxies
