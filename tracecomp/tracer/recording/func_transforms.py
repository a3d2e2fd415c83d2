"""`torch.func` inside the function. Its transforms run, and the operators under them are recorded.

There the tensors are plain ones, so the trace is like any other, and can be differentiated from outside.
"""

from __future__ import annotations

import functools
import inspect
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tracecomp import torch_internals
from tracecomp.ir.proxy import map_leaves, tensors_in
from tracecomp.ir.sizes import map_symbolic, pin
from tracecomp.ops.aten import aten
from tracecomp.torch_internals import catalogue
from tracecomp.tracer.dynamic import pin_sizes
from tracecomp.tracer.knowledge import Code, know
from tracecomp.tracer.knowledge.table import once_loaded
from tracecomp.tracer.recording import attributes
from tracecomp.tracer.recording.handlers import TorchCall, spellings
from tracecomp.tracer.watching.watcher import Interceptor, OnReturn

if TYPE_CHECKING:
    from tracecomp.tracer.recording.recorder import Recorder

know(Code.TRUSTED, *catalogue.FUNC_TRANSFORMS)
once_loaded(catalogue.EXPORT_HELPERS)(functools.partial(know, Code.MUTED))

_ON_THE_WRAPPER = {
    *attributes.FIXED_METADATA,
    *attributes.FROM_PROXY,
    *spellings("grad_fn", "requires_grad_"),
    *(Tensor.__hash__, Tensor.requires_grad.__set__),  # type: ignore[attr-defined]
}
# Forward mode calls these, on tensors whose layouts are pinned.
_WITHOUT_VALUES = (
    aten._efficientzerotensor.default,
    aten._has_same_storage_numel.default,
    aten.is_same_size.default,
)


def applies(tensors: list[Tensor]) -> bool:
    """Wrappers outlive their transform in the function that `vjp` returns."""
    return torch_internals.functorch_active() or any(map(torch_internals.is_wrapped, tensors))


def record_call(recorder: Recorder, call: TorchCall) -> Any:
    plain = [t for t in map(torch_internals.unwrapped, call.tensors) if not torch_internals.is_zero_tensor(t)]
    pin_sizes([recorder.tensors.ref(tensor).read() for tensor in plain])  # A wrapper has plain sizes.
    if call.fn in _ON_THE_WRAPPER:
        args, kwargs = map_symbolic(pin, (call.args, call.kwargs))
        return call.fn(*args, **kwargs)
    with torch.autograd.set_multithreading_enabled(False):
        return recorder.record_call(call._replace(tensors=plain), is_one_step=False)


def needs_no_step(op: Any, args: Any, kwargs: Any) -> bool:
    """Forward mode has zeros with no memory. Torch works out on meta tensors what operators make of them."""
    if not torch_internals.forward_ad_active():
        return False
    first = next(iter(tensors_in(args)), None)
    is_hollow = first is not None and (
        first.is_meta or (op.is_view and torch_internals.is_zero_tensor(first))
    )
    return is_hollow or op in _WITHOUT_VALUES or kwargs.get("device") == torch.device("meta")


class FuncTransforms:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._hidden_hooks: dict[FrameType, list[Any]] = {}

    def interceptors(self) -> dict[CodeType, Interceptor]:
        hiding = inspect.unwrap(torch.autograd.graph.disable_saved_tensors_hooks)
        found: dict[CodeType, Interceptor] = {
            fn.__code__: self._on_wrapping for fn in catalogue.FUNC_WRAPPERS
        }
        found |= {fn.__code__: self._mute for fn in catalogue.FUNC_SETUP}
        return found | {hiding.__code__: self._on_hooks_disabled}

    def _mute(self, frame: FrameType) -> None:
        self.recorder.watcher.muted = frame

    def _on_wrapping(self, frame: FrameType) -> None:
        """No mode sees a tensor being wrapped, so this is where it gives way to its stand-in."""
        variables, tensors = frame.f_locals, self.recorder.tensors
        with self.recorder.emitting(), torch_internals.function_modes_disabled():
            for name, value in variables.items():
                variables[name] = pin(
                    map_leaves(Tensor, tensors.stand_in, value) if tensors_in(value) else value
                )

    def _on_hooks_disabled(self, frame: FrameType) -> OnReturn | None:
        """A generator, which raises at its start if it finds hooks such as the recorder's."""
        if frame in self._hidden_hooks:
            return lambda _: torch_internals.swap_saved_tensor_hooks(self._hidden_hooks.pop(frame))  # type: ignore[return-value]
        self._hidden_hooks[frame] = torch_internals.swap_saved_tensor_hooks(())
        return None
