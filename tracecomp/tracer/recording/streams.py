"""Records a call's use of CUDA streams and events, which are constants of its trace.

There are many ways to switch streams, so the recorder looks at the current ones whenever it is entered.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch.cuda import Event, Stream

from tracecomp import torch_internals
from tracecomp.ir import Symbol
from tracecomp.ops import streams
from tracecomp.torch_internals import catalogue
from tracecomp.tracer.errors import Untraceable
from tracecomp.tracer.knowledge.table import Instances, Reads, know, present
from tracecomp.tracer.recording.handlers import TorchCall, handles

if TYPE_CHECKING:
    from tracecomp.tracer.recording.recorder import Recorder


def current_streams() -> tuple[int, ...]:
    """The handle of each device's stream, up to the last that is not the default one."""
    if not torch.cuda.is_initialized():
        return ()
    found = list(map(torch_internals.current_cuda_stream, range(torch.cuda.device_count())))
    while found and not found[-1]:
        found.pop()
    return tuple(found)


know(Instances.FIXED, Stream, torch.cuda.ExternalStream, Event)
know(Reads(current_streams), *present(torch.Stream, "__enter__", "__exit__"), *catalogue.STREAM_SETTERS)

_STEPS = {sym.fn: sym for sym in (streams.record, streams.wait, streams.wait_stream)} | streams.SYNCHRONIZERS
_DEPEND_ON_CURRENT = (torch.cuda.current_stream, torch.cuda.set_stream)
_HARMLESS = (torch.cuda.default_stream, Stream.__new__, Stream.__eq__, Stream.__hash__, Event.__new__)


class Streams:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._handles = recorder, current_streams()
        self._callers = {index: torch.cuda.current_stream(index) for index in range(len(self._handles))}
        self._current = dict(self._callers)
        self._used: dict[Stream, None] = {}
        self._after_writes: list[tuple[Symbol, tuple[Any, ...]]] = []
        recorder.watcher.intercept(mute := recorder.watcher.mute, *_HARMLESS)
        recorder.watcher.intercept(functools.partial(mute, reads=current_streams), *_DEPEND_ON_CURRENT)
        for fn, sym in _STEPS.items():
            recorder.watcher.intercept(functools.partial(self._on_step, sym), fn)

    def _on_step(self, sym: Symbol, frame: FrameType) -> None:
        if not self._recorder.unrecorded:
            args = [frame.f_locals[name] for name in frame.f_code.co_varnames[: frame.f_code.co_argcount]]
            with self._recorder.emitting():
                if args[-1] is None:
                    is_device = sym.fn is torch.cuda.synchronize
                    args[-1] = torch.cuda.current_device() if is_device else torch.cuda.current_stream()
                self.emit(sym, *args)
        self._recorder.watcher.mute(frame)

    def emit(self, sym: Symbol, *args: Any) -> None:
        recorder = self._recorder
        if recorder.builder.scope is not None:
            raise Untraceable(f"it uses a CUDA stream or event inside a {recorder.builder.scope.name} block")
        recorder.watcher.settings_read |= {current_streams: None, torch.cuda.current_device: None}
        self._used.update((arg, None) for arg in args if isinstance(arg, Stream))
        is_seen_outside = sym is streams.record and recorder.snapshot.node_of(args[0])
        if (is_seen_outside or sym.fn in streams.SYNCHRONIZERS) and self._has_written():
            self._after_writes.append((sym, args))
        sym.emit(args, {}, None)

    def _has_written(self) -> bool:
        return any(found.write_modes for found in self._recorder.tensors.all_inputs())

    def follow(self) -> None:
        """Emits a switch for each device whose stream has changed."""
        if (handles := current_streams()) == self._handles:
            return
        for index in range(max(len(handles), len(self._handles))):
            caller = self._callers.setdefault(index, torch.cuda.default_stream(index))
            before, now = self._current.get(index, caller), torch.cuda.current_stream(index)
            self._current[index] = now
            if now != before:
                self.emit(streams.switch, before, now)
        self._handles = handles

    @contextlib.contextmanager
    def around_writes(self) -> Iterator[None]:
        """Writes to inputs come last, on the caller's stream. They keep their order with the others."""
        self.follow()
        if any(stream != self._callers[index] for index, stream in self._current.items()):
            raise Untraceable("it leaves another CUDA stream current", "Use a `with` block")
        if sum(sym is streams.record for sym, _ in self._after_writes) > 1:
            reason = "it records several events after writing to an input, but writes come last"
            raise Untraceable(reason, "Record them outside the function")
        pairs = [(torch.cuda.current_stream(each.device), each) for each in self._used if self._has_written()]
        pairs = [(caller, other) for caller, other in pairs if caller != other]
        for caller, other in pairs:
            streams.wait_stream.emit((caller, other), {}, None)
        yield
        for caller, other in pairs:
            streams.wait_stream.emit((other, caller), {}, None)
        for sym, args in self._after_writes:
            sym.emit(args, {}, None)

    def settle(self) -> None:
        """Back on the caller's streams, with nothing of the rehearsal still running on the others."""
        for index in range(max(len(self._handles), len(current_streams()))):
            streams.switch.fn(None, self._callers.get(index) or torch.cuda.default_stream(index))
        for device in {stream.device for stream in self._used}:
            if not catalogue.is_capturing():
                torch.cuda.synchronize(device)


@handles(torch.Tensor.record_stream)
def _record_stream(recorder: Recorder, call: TorchCall) -> None:
    stream = call.args[1] if call.args[1:] else call.kwargs["s"]
    with torch_internals.dispatch_modes_disabled():
        call.run()
    recorder.streams.emit(streams.record_stream, recorder.tensors.read(call.tensors[0]), stream)
