"""Torch functions that the recorder does not simply run as they were called."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tracecomp import torch_internals
from tracecomp.ir import Effect, InvalidTrace, Symbol, proxies_in
from tracecomp.ir.builder import no_builder
from tracecomp.ir.proxy import map_leaves, tensors_in
from tracecomp.ir.sizes import hint, hints, is_symbolic, map_symbolic, simplest
from tracecomp.ops import prims
from tracecomp.ops.dtypes import is_differentiable
from tracecomp.tracer.dynamic import pin_sizes
from tracecomp.tracer.errors import Untraceable
from tracecomp.tracer.knowledge import of_operators as facts
from tracecomp.tracer.knowledge.table import Replaced, know
from tracecomp.tracer.recording import data_sizes
from tracecomp.tracer.recording.handlers import TorchCall, handles
from tracecomp.tracer.recording.tensors import with_dummy_history
from tracecomp.tracer.watching.kinds import is_library
from tracecomp.tracer.watching.watcher import Watcher

if TYPE_CHECKING:
    from tracecomp.tracer.recording.recorder import Recorder

_HAND_OVER = torch.overrides.handle_torch_function.__code__
_MOST_NUMBERS = 512  # that one `tolist` makes variables of


@handles(F.multi_head_attention_forward)
def _look_inside(recorder: Recorder, call: TorchCall) -> Any:
    """It goes through other torch functions that users expect to see, and to be able to replace."""
    with recorder:
        return torch_internals.call_under_mode(call.fn, call.types, call.args, call.kwargs)


def _is_position(entry: Any) -> bool:
    if type(entry) is slice:
        return any(map(_is_position, (entry.start, entry.stop, entry.step)))
    return isinstance(entry, Tensor) and not entry.ndim and entry.dtype in (torch.int64, torch.int32)


def _as_number(entry: Any) -> Any:
    if type(entry) is slice:
        return slice(*map(_as_number, (entry.start, entry.stop, entry.step)))
    return entry.item() if _is_position(entry) else entry


def _width(entry: Any) -> int | None:
    """How many dimensions an entry of a subscript takes up, if that is easily told."""
    if isinstance(entry, Tensor):
        return entry.ndim if entry.dtype in (torch.bool, torch.uint8) else 1
    if entry is None or entry is Ellipsis or type(entry) is bool:
        return 0
    return 1 if isinstance(entry, (int, slice)) else None


@handles(Tensor.__getitem__, Tensor.__setitem__)
def _subscript(recorder: Recorder, call: TorchCall) -> Any:
    """Torch reads a 0-dim integer tensor as a number, and selects by each integer before anything else."""
    tensor, index, *value = call.args
    entries = list(index) if type(index) is tuple else [index]
    if any(map(_is_position, entries)):
        with recorder:
            return call.fn(tensor, tuple(map(_as_number, entries)), *value)
    place = next((at for at, entry in enumerate(entries) if is_symbolic(entry)), None)
    widths: list[Any] = [] if place is None else list(map(_width, entries))
    if place is None or None in widths or sum(widths) > tensor.ndim:
        return NotImplemented
    from_the_end = any(entry is Ellipsis for entry in entries[:place])
    dim = -sum(widths[place:]) if from_the_end else sum(widths[:place])
    with recorder:
        return call.fn(tensor.select(dim, entries.pop(place)), tuple(entries), *value)


@handles(torch.tensor, torch.as_tensor)
def _tensor_of_numbers(recorder: Recorder, call: TorchCall) -> Any:
    """Torch's own would pin them."""
    if not recorder.sizes.variables or len(call.args) != 1 or not {"dtype", "device"}.issuperset(call.kwargs):
        return NotImplemented
    items = call.args[0] if isinstance(call.args[0], (tuple, list)) else call.args
    kinds = set(map(type, hints(items)))  # Numpy's numbers would bring dtypes of their own.
    if not (kinds <= {bool, int, float} and any(map(is_symbolic, items))):
        return NotImplemented
    dtype = call.kwargs.get("dtype") or (torch.get_default_dtype() if float in kinds else torch.int64)
    with recorder:
        parts = [torch.full((), item, dtype=dtype, device=call.kwargs.get("device")) for item in items]
        return parts[0] if items is call.args else torch.stack(parts)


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
    numbers = data_sizes.read_numbers(recorder.snapshot.variables, proxy, values, recorder.operators.where)
    return NotImplemented if numbers is None else numbers if is_list else numbers[0]


@handles(*facts.POINTER_WRITERS)
def _record_as_it_is(recorder: Recorder, call: TorchCall) -> Any:
    op, (args, kwargs) = facts.POINTER_WRITERS[call.fn], map_symbolic(simplest, (call.args, call.kwargs))
    recorder.operators.exact = op, args, kwargs
    with torch_internals.dispatch_modes_disabled():
        return recorder.operators.record(op, args, kwargs, grad_enabled=False)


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


def call_custom_symbol(recorder: Recorder, sym: Symbol, args: Any, kwargs: Any) -> Any:
    """One that an executor registered. Its kernel runs unseen, and its shape rule is checked."""
    grad_enabled = torch.is_grad_enabled()
    operands, options = recorder.tensors.operands((args, kwargs), grad_enabled)
    with torch_internals.dispatch_modes_disabled():  # Its shape rule may run torch on meta tensors.
        proxies = proxies_in(sym(*operands, **options))
    args, kwargs = map_symbolic(hint, (args, kwargs))
    recorder.drew |= Effect.RANDOM in sym.effects
    carries = any(proxy.requires_grad for proxy in proxies_in((operands, options)))

    def adopt(tensor: Tensor) -> Tensor:
        proxy = proxies.pop(0)
        proxy.requires_grad = carries and is_differentiable(proxy.dtype)
        tensor = prims.run_copy(tensor, hints(proxy.strides))
        tensor = with_dummy_history(tensor) if proxy.requires_grad > tensor.requires_grad else tensor
        recorder.tensors.add(tensor, proxy)
        return tensor

    follows = torch.set_grad_enabled(grad_enabled and recorder.keeps_saved)  # An inner backward will run it.
    with follows, torch_internals.dispatch_modes_disabled(), no_builder():
        with recorder.collectives.forbidden_in(sym):
            result = sym.fn(*args, **kwargs)
        promised, got = ([(hints(x.shape), x.dtype) for x in side] for side in (proxies, tensors_in(result)))
        if promised != got:
            raise InvalidTrace(f"the shape rule of {sym} promises {promised}, but its function returns {got}")
        return map_leaves(Tensor, adopt, result)


# In eager mode `torch.cond` calls Dynamo. A rehearsal takes one branch, and guards the predicate.


def _has_only_its_operands(branch: Any) -> bool:
    if type(branch) is not FunctionType or branch.__closure__ or branch.__defaults__:
        return False
    code, namespace = branch.__code__, branch.__globals__
    reached = [namespace[name] for name in code.co_names if name in namespace]
    is_flat = not any(type(constant) is CodeType for constant in code.co_consts)
    return is_flat and all(type(value) is ModuleType and is_library(vars(value)) for value in reached)


def _cond(watcher: Watcher, _cond: Any, pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
    """Torch gives zeros, and not None, as the gradient of what only the other branch uses."""
    taken, other = (true_fn, false_fn) if pred else (false_fn, true_fn)
    if not (isinstance(pred, Tensor) and torch.is_grad_enabled()):
        return taken(*operands)
    with watcher.paused():
        if not _has_only_its_operands(other):
            reason = "a branch of its torch.cond may use tensors that are not among the operands"
            raise Untraceable(reason, "Pass them as operands, or write an `if`")
    result = taken(*operands)
    for operand in tensors_in(operands):
        if operand.requires_grad:
            zero = operand.unsqueeze(0)[:0].sum()
            result = map_leaves(Tensor, lambda t: t + zero.to(t) if t.is_floating_point() else t, result)  # noqa: B023
    return result


know(Replaced(_cond), torch.cond)
