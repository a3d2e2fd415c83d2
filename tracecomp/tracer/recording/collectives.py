"""Records calls of `torch.distributed` without making them, since other ranks may not be rehearsing."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from tracecomp import torch_internals
from tracecomp.ir import Effect, Proxy, layout, map_proxies, proxies_in
from tracecomp.ir.proxy import map_leaves, tensors_in
from tracecomp.ops import prims
from tracecomp.ops.collectives import collective
from tracecomp.tracer.errors import Raised, Unsupported
from tracecomp.tracer.knowledge.table import present
from tracecomp.tracer.recording.memory import Ref

if TYPE_CHECKING:
    from tracecomp.tracer.recording.recorder import Recorder

_functions = functools.partial(present, dist)  # Torch may be built without them, and versions differ.
_COLLECTIVES = _functions(
    *("all_reduce", "broadcast", "reduce", "all_to_all_single", "barrier"),
    *("all_gather", "all_gather_into_tensor", "all_gather_single"),
    *("reduce_scatter", "reduce_scatter_tensor", "reduce_scatter_single"),
)
_ENTRY_CODES = {fn.__code__ for fn in _COLLECTIVES}
# Torch may hand these to no mode: how many tensor arguments each has, and the options that it insists on.
_UNSEEN: dict[str, tuple[int, dict[str, Any]]] = {
    "barrier": (0, {}),
    "broadcast": (1, {"group_src": 0}),
    "reduce": (1, {"group_dst": 0}),
    "reduce_scatter": (2, {}),
}
_QUERIES = _functions("is_initialized", "get_rank", "get_world_size")


def _place_in_world() -> tuple[int, int] | None:
    exists = dist.is_available() and dist.is_initialized()
    return (dist.get_rank(), dist.get_world_size()) if exists else None


class _Work:
    """What `async_op=True` returns in a rehearsal. The trace finishes each collective where it starts."""

    def __init__(self, owner: "Collectives") -> None:
        self._owner = owner

    def wait(self, timeout: Any = None) -> bool:
        if timeout is not None:
            self._owner.refuse("it waits for a collective with a timeout")
        self._owner.pending.pop(self, None)
        return True

    def __getattr__(self, name: str) -> NoReturn:
        self._owner.refuse(f"it uses `{name}` of a collective's handle", "Use only its wait()")

    def __del__(self) -> None:
        """The epilogue refuses to rebuild an object that has this, so no handle leaves a compiled call."""


class _AbsentGroup:
    """Takes the place of the group in a collective that no mode can stop."""

    bound_device_id = torch.device("cpu")

    def __init__(self, work: _Work | None) -> None:
        self.work = work

    def barrier(self, *_: Any, **__: Any) -> _Work | None:
        return self.work

    broadcast = reduce = reduce_scatter = barrier


class Collectives:
    def __init__(self, recorder: "Recorder") -> None:
        self.recorder, self.builder = recorder, recorder.builder
        self.watcher, self.tensors = recorder.watcher, recorder.tensors
        self.pending: dict[_Work, Any] = {}  # not yet waited for, with their groups
        self._frame: int | None = None  # the id of the collective's, while it is muted
        self._checked: int | None = None  # how many bound symbols are known not to read a value too late
        # A group is guarded by identity, and its members never change.
        self.watcher.intercept(functools.partial(self.watcher.mute, reads=_place_in_world), *_QUERIES)
        self.watcher.intercept(self._on_data_parallel, DistributedDataParallel.forward)
        self.watcher.intercept(self._on_entry, *_COLLECTIVES)

    def refuse(self, reason: str, remedy: str = "Move the collective out of the jitted function") -> NoReturn:
        self.watcher.give_up(Unsupported(reason, remedy))

    def _on_data_parallel(self, frame: FrameType) -> None:
        self.refuse("it calls a DistributedDataParallel module", "Jit that module instead")

    def _on_entry(self, frame: FrameType) -> None:
        """The frame is that of a decorator, which all collectives share. They do not run beyond it."""
        variables = frame.f_locals
        inner = inspect.unwrap(variables["func"]) if "func" in variables else None
        fn = next((fn for fn in _COLLECTIVES if inspect.unwrap(fn) is inner), None)
        if fn is None or self.recorder.observer is not None:
            return
        with self.recorder.emitting():
            self.watcher.muted, self._frame = frame, id(frame)
            if fn.__name__ not in _UNSEEN or "has_torch_function" in inspect.unwrap(fn).__code__.co_names:
                return
            count, required = _UNSEEN[fn.__name__]
            options = dict(inspect.signature(fn).bind(*variables["args"], **variables["kwargs"]).arguments)
            given = tuple(options.pop(name) for name in list(options)[:count])
            work = self.record(fn, map_leaves(Tensor, self.tensors.stand_in, given), options)
        variables["args"] = given  # A profile hook's writes to f_locals reach the frame.
        variables["kwargs"] = {"group": _AbsentGroup(work), "async_op": True, **required}

    def takes(self, fn: Any) -> bool:
        return self._frame == id(self.watcher.muted) and fn in _COLLECTIVES

    def record(self, fn: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> _Work | None:
        """Tensors are positional, as torch hands them to a mode, and the first argument is written to."""
        self._check(fn, args, options)
        operands = self.tensors.operands(args, grad_enabled=False)
        output = map_proxies(Proxy.like, operands[0]) if args else None
        targets = tensors_in(args[:1])
        for target in targets:
            self.tensors.prepare_write(target)
        options = {name: value for name, value in options.items() if value is not None}
        is_async, self._frame = options.pop("async_op", False), None
        collective(fn).emit(operands, options, output)
        for target, value in zip(targets, proxies_in(output), strict=True):
            # Autograd sees nothing of the write, not even a new version, as with one through `.data`.
            ref = self.tensors.ref(target)
            Ref(ref.buffer, ref, prims.stop_gradient, "data", piece=ref.piece).write(value, False)
            if len(args) > 1:  # It may be uninitialized, and the rehearsal may go on to index with it.
                with torch_internals.dispatch_modes_disabled():
                    target.data.zero_()
        self._checked = self._checked or len(self.builder.bound_symbols)
        if not is_async:
            return None
        self.pending[work := _Work(self)] = options.get("group")
        return work

    def _check(self, fn: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> None:
        name, group = fn.__name__, options.get("group")
        if not dist.is_initialized() or not all(tensors_in(arg) for arg in args):
            raise Raised(f"{name} has no process group, or no tensor", "Check its arguments beforehand")
        if group is not None and not isinstance(group, dist.ProcessGroup):
            self.refuse(f"it calls {name} on a group that this rank is not in")
        if self.builder.scope is not None and self.builder.scope.name == "checkpoint":
            self.refuse(f"a checkpointed block calls {name}, and may do so again in backward")
        if any(other is not group for other in self.pending.values()):
            self.refuse("it has collectives under way in two groups at once", "Wait for one first")
        if any(isinstance(a, Tensor) and not layout.is_dense(tuple(a.shape), a.stride()) for a in args):
            self.refuse(f"it calls {name} on a tensor with gaps in its memory", "Make it contiguous")
        if len(args) > 1 and torch.is_grad_enabled() and any(t.requires_grad for t in tensors_in(args)):
            reason = f"it calls {name}, which has no gradient, on a tensor that requires grad"
            self.refuse(reason, "Detach it")

    @contextlib.contextmanager
    def forbidden_in(self, operator: object) -> Iterator[None]:
        """A custom operator's kernel really runs in the rehearsal, unseen by the modes and the watcher."""

        def on_event(frame: FrameType, event: str, arg: Any) -> None:
            functional = str(frame.f_globals.get("__name__")).endswith("._functional_collectives")
            if event == "call" and (functional or frame.f_code in _ENTRY_CODES):
                self.refuse(f"its custom operator {operator} calls a collective")

        hook = sys.getprofile()
        sys.setprofile(on_event if _place_in_world() else hook)
        try:
            yield
        finally:
            sys.setprofile(hook)

    def check_nothing_is_read(self) -> None:
        """After a collective the rehearsal's values are wrong, and a failed guard cannot restart."""
        if self._checked is None:
            return
        fresh = self.builder.bound_symbols[self._checked :]
        self._checked += len(fresh)
        if any(Effect.GUARDS in bsym.effects for bsym in fresh):
            remedy = "Return the tensor, and read it there"
            self.refuse("it reads a tensor's value after a collective", remedy)

    def finish(self) -> None:
        if self.pending:
            self.refuse("it does not wait for a collective that it has started", "Call the handle's wait()")
