"""`torch.func` inside the function. Its transforms run, and the operators under them are recorded.

There the tensors are plain ones, so the trace is like any other, and can be differentiated from outside.
"""

from __future__ import annotations

import functools
import inspect
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tracecomp import torch_internals
from tracecomp.ir.proxy import map_leaves, tensors_in
from tracecomp.ir.sizes import pin
from tracecomp.torch_internals import catalogue
from tracecomp.tracer.dynamic import pin_sizes
from tracecomp.tracer.knowledge.of_operators import packets, spellings
from tracecomp.tracer.knowledge.table import Code, know, once_loaded
from tracecomp.tracer.recording import attributes
from tracecomp.tracer.recording.handlers import TorchCall
from tracecomp.tracer.watching.watcher import OnReturn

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
_WITHOUT_VALUES = packets("_efficientzerotensor", "_has_same_storage_numel", "is_same_size")


def applies(tensors: list[Tensor]) -> bool:
    """Wrappers outlive their transform in the function that `vjp` returns."""
    return torch_internals.functorch_active() or any(map(torch_internals.is_wrapped, tensors))


def record_call(recorder: Recorder, call: TorchCall) -> Any:
    plain = [t for t in map(torch_internals.unwrapped, call.tensors) if not torch_internals.is_zero_tensor(t)]
    pin_sizes([recorder.tensors.read(tensor) for tensor in plain])  # A wrapper has plain sizes.
    if call.fn in _ON_THE_WRAPPER:
        return call.run_pinned()
    with torch.autograd.set_multithreading_enabled(False):
        return recorder.record_call(call._replace(tensors=plain), is_one_step=False)


def needs_no_step(op: Any, args: Any, kwargs: Any) -> bool:
    """Forward mode has zeros with no memory. Torch works out on meta tensors what operators make of them."""
    if not torch_internals.forward_ad_active():
        return False
    is_zero = torch_internals.is_zero_tensor
    is_hollow = any(first.is_meta or (op.is_view and is_zero(first)) for first in tensors_in(args)[:1])
    return is_hollow or op.overloadpacket in _WITHOUT_VALUES or kwargs.get("device") == torch.device("meta")


def intercept(recorder: Recorder) -> None:
    watcher, hidden_hooks = recorder.watcher, dict[FrameType, list[Any]]()

    def on_wrapping(frame: FrameType) -> None:
        """No mode sees a tensor being wrapped, so this is where it gives way to its stand-in."""
        variables, stand_in = frame.f_locals, recorder.tensors.stand_in
        with recorder.emitting():
            for name, value in variables.items():
                variables[name] = pin(map_leaves(Tensor, stand_in, value) if tensors_in(value) else value)

    def on_hooks_disabled(frame: FrameType) -> OnReturn | None:
        """A generator, which raises at its start if it finds hooks such as the recorder's."""
        if frame in hidden_hooks:
            return lambda _: torch_internals.swap_saved_tensor_hooks(hidden_hooks.pop(frame))  # type: ignore[return-value]
        hidden_hooks[frame] = torch_internals.swap_saved_tensor_hooks(())
        return None

    watcher.intercept(on_wrapping, *catalogue.FUNC_WRAPPERS)
    watcher.intercept(watcher.mute, *catalogue.FUNC_SETUP)
    watcher.intercept(on_hooks_disabled, inspect.unwrap(torch.autograd.graph.disable_saved_tensors_hooks))
