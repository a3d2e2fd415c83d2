"""What the recorder knows about particular torch functions, by name."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tracecomp import torch_internals
from tracecomp.ir import InvalidTrace, Proxy, Symbol, proxies_in
from tracecomp.ir.sizes import hints, is_symbolic
from tracecomp.tracer.recording import data_sizes
from tracecomp.tracer.recording.handlers import TorchCall, handles
from tracecomp.tracer.recording.size_calls import RESTATED

if TYPE_CHECKING:
    from tracecomp.tracer.recording.recorder import Recorder

# They take Python sequences, and read the numbers out of any tensor inside one without an operator.
CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor", "new"}
NUMBER_READERS = {"tolist", "__float__", "__int__", "__index__", "__complex__"}


@handles(torch.nn.functional.multi_head_attention_forward)
def _look_inside(recorder: Recorder, call: TorchCall) -> Any:
    """It goes through other torch functions that users expect to see, and to be able to replace."""
    with recorder.function_mode:
        return torch_internals.call_under_mode(call.fn, call.types, call.args, call.kwargs)


@handles(*RESTATED)
def _restate(recorder: Recorder, call: TorchCall) -> Any:
    if not recorder.has_symbolic_sizes(call.args, call.kwargs, call.tensors):
        return NotImplemented
    with recorder.function_mode:
        return RESTATED[call.fn](*call.args, **call.kwargs)


@handles(Tensor.item)
def _read_number(recorder: Recorder, call: TorchCall) -> Any:
    tensors = recorder.tensors
    with torch_internals.dispatch_modes_disabled():
        value = call.args[0].item()
    number = tensors.snapshot.variables.number_from_data(value, recorder.operators.where)
    if not is_symbolic(number):
        return NotImplemented
    data_sizes.reading(number).emit((tensors.operand(call.args[0], grad_enabled=False),), {}, None)
    return number


def reads_only_metadata_of_others(name: str) -> bool:
    return (
        name.endswith(("_as", "_like"))
        or name.startswith("new")
        or name in ("to", "type", "broadcast_tensors")
    )


def obeys_cudnn_flags(op: Any, operands: list[Tensor]) -> bool:
    """Whether its kernel, or that kernel's precision, is chosen by those flags each time that it runs."""
    affected = any(part in op.__name__ for part in ("conv", "cudnn", "mm", "attention"))
    return affected and any(tensor.is_cuda for tensor in operands)


def _truth(tensor: Tensor) -> bool:
    return bool(tensor if tensor.dtype is torch.bool else tensor != 0)


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes < 1 or tensor.dtype is not torch.int64:
        return torch.nn.functional.one_hot(tensor, num_classes)
    if not ((tensor >= 0) & (tensor < num_classes)).all():
        raise RuntimeError("a class is out of range")
    return (tensor.unsqueeze(-1) == torch.arange(num_classes, device=tensor.device)).long().contiguous()


# The same results from a weaker guard: torch's own would pin a tensor's exact value, or its range.
EQUIVALENTS: dict[Any, Callable[..., Any]] = {Tensor.__bool__: _truth, torch.nn.functional.one_hot: _one_hot}


def check_custom_result(sym: Symbol, output: Any, results: list[Tensor]) -> list[Proxy]:
    proxies = proxies_in(output)
    promised, got = ([(hints(x.shape), x.dtype) for x in side] for side in (proxies, results))
    if promised != got:
        raise InvalidTrace(f"the shape rule of {sym} promises {promised}, but its function returns {got}")
    return proxies
