"""Autograd features that neither mode can see, caught by their frames: Functions, checkpoints and hooks."""

import contextlib
import functools
import inspect
import types
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
import torch.utils.checkpoint as torch_checkpoint
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks

from tracecomp import torch_internals
from tracecomp.ir import Effect, Proxy, Scope, Symbol, proxies_in
from tracecomp.ir.proxy import map_leaves, tensors_in
from tracecomp.ir.sizes import map_symbolic, pin
from tracecomp.ops.dtypes import is_differentiable
from tracecomp.ops.prims import GuardFailed
from tracecomp.ops.whole_calls import autocast_now
from tracecomp.torch_internals import storage_id
from tracecomp.tracer.dynamic import pin_sizes
from tracecomp.tracer.errors import Untraceable
from tracecomp.tracer.knowledge.of_operators import written_tensors
from tracecomp.tracer.knowledge.origins import is_importable
from tracecomp.tracer.recording.memory import Input, Ref
from tracecomp.tracer.recording.operators import is_among
from tracecomp.tracer.recording.recorder import Recorder
from tracecomp.tracer.recording.tensors import check_supported
from tracecomp.tracer.watching.objects import is_atom, same
from tracecomp.tracer.watching.watcher import OnReturn


def checkpoint_scope(preserve_rng_state: bool = True, use_reentrant: bool = False) -> Scope:
    options: dict[str, Any] = {"use_reentrant": use_reentrant, "preserve_rng_state": preserve_rng_state}
    return Scope("checkpoint", functools.partial(torch_checkpoint.checkpoint, **options))


def _run_saving_on_cpu(hooks: save_on_cpu, block: Callable[..., Any], *inputs: Tensor) -> Any:
    with hooks:
        return block(*inputs)


class _Kept:
    """Carries a list or a dict of the caller's through a trace, which would otherwise copy it."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _summary(result: Any) -> Any:
    is_plain = torch_internals.has_plain_memory
    return map_leaves(Tensor, lambda tensor: (tuple(tensor.shape), tensor.dtype, is_plain(tensor)), result)


@contextlib.contextmanager
def _lending(tensor: Tensor, value: Tensor, is_new: bool) -> Iterator[Tensor]:
    """Inside, the caller's `tensor` holds `value`. It really changes only when the call's writes are made."""
    before = tensor.clone()
    try:
        (tensor if is_new else tensor.data).copy_(value)
        yield tensor
    finally:
        tensor.data.copy_(before)


def _function_symbol(
    function: Any, dirty: list[int], lent: dict[int, bool], result: Any, random: bool, aliases: bool
) -> Symbol:
    """Calls the user's Function for real, so its ctx and its backward work exactly as in eager mode.

    After its arguments come the caller's own tensors for the places in `lent`: its ctx may keep them.
    `lent` tells whether other code has written to each since it was last lent.
    """
    expected, autocast = _summary(result), autocast_now()

    def run(*given: Any, **kwargs: Any) -> Any:
        count = len(given) - len(lent)
        args = [argument.value if type(argument) is _Kept else argument for argument in given[:count]]
        with contextlib.ExitStack() as stack:
            for place, owner in zip(lent, given[count:]):
                args[place] = stack.enter_context(_lending(owner, args[place], lent[place]))
            args = [a.clone() if at in dirty and at not in lent else a for at, a in enumerate(args)]
            for device, dtype in autocast:
                stack.enter_context(torch.autocast(device, dtype))
            result = torch_internals.torch_apply(function, *args, **kwargs)
            if _summary(result) != expected:
                raise GuardFailed(f"{function.__name__} returns other shapes or numbers than it did")
            return result, [args[place].clone() if place in lent else args[place] for place in dirty]

    effects = Effect.RAISES | Effect.RANDOM if random else Effect.RAISES
    return Symbol(function.__name__, run, module="autograd", effects=effects, aliases=aliases)


class AutogradParts:
    def __init__(self, recorder: Recorder, apply_code: types.CodeType) -> None:
        self.recorder, self.tensors, self.watcher = recorder, recorder.tensors, recorder.watcher
        self.builder, self.snapshot = recorder.builder, recorder.snapshot
        self._scope_owner: Any = None
        self._is_reentrant = False  # the checkpoint that is about to start
        self._saving = saved_tensors_hooks(*torch_internals.top_saved_tensor_hooks())
        self._state_before_checkpoint: tuple[Any, ...] = ()
        self.watcher.interceptors |= {
            apply_code: self._on_function,
            torch_internals.checkpoint_generator_code(): self._on_checkpoint,
            inspect.unwrap(torch_checkpoint.checkpoint).__code__: self._on_any_checkpoint,
            torch.autograd.backward.__code__: self._on_backward,
            saved_tensors_hooks.__enter__.__code__: self._on_hooks_entered,
            saved_tensors_hooks.__exit__.__code__: self._on_hooks_left,
        }

    def _open_scope(self, owner: Any, scope: Scope) -> None:
        """The outermost scope decides, since all that is saved inside it passes through it."""
        if self._scope_owner is None and self.recorder.observer is None:
            self._scope_owner, self.builder.scope = owner, scope

    def _close_scope(self, owner: Any) -> bool:
        if self._scope_owner is not owner:
            return False
        self._scope_owner = self.builder.scope = None
        return True

    def _on_any_checkpoint(self, frame: FrameType) -> OnReturn | None:
        """A reentrant block is recorded like the other kind. Where they would differ, it stays a Function."""
        options = frame.f_locals
        with torch_internals.function_modes_disabled():
            tracked = any(isinstance(arg, Tensor) and arg.requires_grad for arg in options["args"])
        plain = options["kwargs"].keys() <= {"preserve_rng_state"} and not options["debug"]
        if options["use_reentrant"] is not True or not (tracked and plain) or self.recorder.unrecorded:
            return None
        options["use_reentrant"] = False
        if not torch.is_grad_enabled():
            return None
        self._is_reentrant = self.recorder.edits.has_reentrant_checkpoint = True
        was_read = self.watcher.settings_read.pop(torch.is_grad_enabled, False) is None
        return functools.partial(self._check_reentrant_block, was_read)

    def _check_reentrant_block(self, was_read: bool, result: Any) -> None:
        """Eager mode takes its values from a run with no gradients, and then gives all of them a history."""
        parts = [item for item in (result if type(result) is tuple else [result]) if tensors_in(item)]
        with torch_internals.function_modes_disabled():
            usual = all(
                isinstance(t, Tensor) and t.requires_grad == is_differentiable(t.dtype) for t in parts
            )
        if not usual or torch.is_grad_enabled in self.watcher.settings_read:
            doing = "looks at the grad mode, or returns constants or containers"
            raise Untraceable(f"a reentrant checkpoint's block {doing}", "Set use_reentrant=False")
        self.watcher.settings_read.update({torch.is_grad_enabled: None} if was_read else {})

    def _on_checkpoint(self, frame: FrameType) -> OnReturn | None:
        """The generator behind checkpoint runs once before the user's function and once after it."""
        self.watcher.muted = frame
        options = frame.f_locals
        if "new_frame" in options:
            if self.recorder.keeps_saved:
                self._saving.__exit__()
            runs_again = self._close_scope(frame) and torch.is_grad_enabled()
            if runs_again and not same(self._state_before_checkpoint, self.snapshot.changes_so_far()):
                reason = "a checkpointed block changes Python state, and would do so again in backward"
                raise Untraceable(reason)
            return None
        if options["context_fn"] is not torch_checkpoint.noop_context_fn:
            raise Untraceable("it calls checkpoint with a context_fn", "Use memory_budget= instead")
        if self._scope_owner is None:
            self._state_before_checkpoint = self.snapshot.changes_so_far()
        self._open_scope(frame, checkpoint_scope(options["preserve_rng_state"], self._is_reentrant))
        self._is_reentrant = False
        # An inner backward must not run the block again, so the rehearsal keeps what the block saves.
        return (lambda _: self._saving.__enter__()) if self.recorder.keeps_saved else None

    def _on_backward(self, frame: FrameType) -> None:
        if self.recorder.observer is None and not torch_internals.backward_reaches_modes():
            raise Untraceable("it calls torch.autograd.backward", "Call the tensor's backward method")

    def _on_hooks_entered(self, frame: FrameType) -> None:
        hooks = frame.f_locals["self"]
        if type(hooks) is not save_on_cpu:
            raise Untraceable("it opens saved-tensor hooks", "Open them around the jitted call")
        self.recorder.edits.obstacle = "save_on_cpu"
        self._open_scope(hooks, Scope("save_on_cpu", functools.partial(_run_saving_on_cpu, hooks)))

    def _on_hooks_left(self, frame: FrameType) -> None:
        self._close_scope(frame.f_locals["self"])

    def _on_function(self, frame: FrameType) -> OnReturn | None:
        if self.recorder.observer is not None:
            return None
        variables = frame.f_locals
        function = variables["cls"]
        with self.recorder.emitting():
            args, kwargs = variables["args"], variables["kwargs"]
            args = tuple(self.tensors.stand_in(arg) if isinstance(arg, Tensor) else arg for arg in args)
            variables["args"] = args = map_symbolic(pin, args)  # A profile hook's writes reach the frame.
            call = _FunctionCall(self.recorder, function, args, kwargs)
            for argument in (function, *args, *kwargs.values()):
                if not tensors_in(argument):
                    self._pin(argument)
        self.recorder.observer, self.watcher.names_seen = call.observe, set()
        if function.__module__.startswith("torch.nn.modules"):
            return functools.partial(self._on_module_hooks, call, frame.f_back)
        return call.finish

    def _on_module_hooks(self, call: "_FunctionCall", caller: Any, results: Any) -> None:
        """A module's backward hooks go on the node of an identity Function, by a callback of its caller's."""
        call.finish(results, watch_backward=False)
        if self.watcher.failure is None:
            self.watcher.muted = caller
            with self.recorder.emitting():
                carrier = next(tensor for tensor in results if tensor.requires_grad)
                self.recorder.edits.add_node_hooks(caller.f_locals["fn"], carrier)
                values = self.tensors.operands(list(results), grad_enabled=True)
                run = self.recorder.edits.current_run
                carrier.grad_fn.register_prehook(lambda gradients: run().enter_node(values, gradients))

    def _pin(self, value: Any) -> None:
        """`value` is kept in the trace, so later calls must mean the same object by it."""
        if is_atom(value) or isinstance(value, types.BuiltinFunctionType):
            return
        if node := self.snapshot.node_of(value):
            return None if isinstance(value, type) else self.snapshot.pin(node)
        parts: list[Any]
        if isinstance(value, type):  # If the call has defined it, its methods may close over its values.
            members = () if is_importable(value) else vars(value).values()
            parts = [m.__func__ for m in members if isinstance(m, staticmethod)]
            parts += [m for m in members if isinstance(m, Tensor)]
        elif isinstance(value, types.MethodType):
            parts = [value.__self__]
        elif isinstance(value, functools.partial):
            parts = [value.func, *value.args, *value.keywords.values()]
        elif isinstance(value, types.FunctionType):
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            parts = [part for part in (*cells, *(value.__defaults__ or ())) if not isinstance(part, type)]
        elif type(value) in (list, tuple):
            parts = list(value)
        else:
            raise Untraceable(f"an autograd.Function gets a {type(value).__name__} made during the call")
        for part in parts:
            self._pin(part)


def _check_uses_no_changed_state(recorder: Recorder, function: str, names: set[str]) -> None:
    """A Function runs again on every call, and finds Python's state as it was before that call."""
    snapshot = recorder.snapshot
    changed = [node.key for node, _ in snapshot.changed_containers()]
    for store, keys in snapshot.changed_fields():
        changed += [key if isinstance(key, str) else store.node.key for key in keys]
    if shared := names.intersection(changed):
        raise Untraceable(f"{function} uses `{shared.pop()}`, which the call changes")


class _FunctionBackward:
    """Watches a Function's backward when an inner backward runs it. It may do nothing but compute."""

    def __init__(self, recorder: Recorder, function: str, node: Any) -> None:
        self.recorder, self.name, self.node = recorder, f"the backward of {function}", weakref.ref(node)
        self.kept: set[int] = set()  # storages
        node.register_prehook(self._enter)
        node.register_hook(self._leave)

    def _enter(self, _gradients: Any) -> None:
        recorder, run = self.recorder, self.recorder.edits.current_run()
        saved = tensors_in(getattr(self.node(), "saved_tensors", ()))
        inputs = [found.stand_in for found in recorder.tensors.all_inputs()]
        self.kept = set(map(storage_id, (*saved, *inputs)))
        recorder.watcher.names_seen = set()
        run.turn.enter_context(run.users_turn(self._observe))

    def _observe(self, op: Any, args: Any, kwargs: Any) -> None:
        targets = written_tensors(op, args, kwargs)
        refs = filter(None, map(self.recorder.tensors.find, tensors_in((args, kwargs))))
        inputs = [ref.buffer.input for ref in refs if ref.buffer.input is not None]
        self.kept.update(storage_id(found.stand_in) for found in inputs)
        if not self.kept.isdisjoint(map(storage_id, targets)):
            raise Untraceable(f"{self.name} writes to a tensor that is older than it", "Write to a clone")
        if any(found.buffer.version for found in inputs):
            raise Untraceable(f"{self.name} reads a tensor that the call has changed")

    def _leave(self, *_gradients: Any) -> None:
        self.recorder.edits.current_run().turn.close()
        names, self.recorder.watcher.names_seen = self.recorder.watcher.names_seen, None
        _check_uses_no_changed_state(self.recorder, self.name, names or set())


class _FunctionCall:
    """Watches one `Function.apply`, and then emits it as one bound symbol."""

    def __init__(self, recorder: Recorder, function: Any, args: Any, kwargs: Any) -> None:
        self.recorder, self.tensors = recorder, recorder.tensors
        self.function, self.name = function, function.__name__
        self.args, self.given = args, [self.tensors.stand_in(tensor) for tensor in tensors_in((args, kwargs))]
        self.grad_enabled, self.source = torch.is_grad_enabled(), recorder.builder.source
        self.operands, self.options = self.tensors.operands((list(args), kwargs), self.grad_enabled)
        for place, arg in enumerate(args):
            if isinstance(arg, (list, dict)) and recorder.snapshot.node_of(arg) and not tensors_in(arg):
                self.operands[place] = _Kept(arg)
        pin_sizes((self.operands, self.options))  # Nothing tells how its results' shapes follow from them.
        self.written: set[int] = set()  # storages
        self.random = False

    def observe(self, op: Any, args: Any, kwargs: Any) -> None:
        self.random |= torch.Tag.nondeterministic_seeded in op.tags
        for tensor in tensors_in((args, kwargs)):
            ref = self.tensors.find(tensor)
            if ref is None or is_among(tensor, self.given):
                continue
            if ref.buffer.input is None or ref.buffer.version:
                raise Untraceable(f"{self.name} reads a tensor that is not its argument", "Pass it in")
            ref.buffer.frozen = f"a tensor that {self.name} reads without being given it"
        for storage in map(storage_id, written_tensors(op, args, kwargs)):
            self.written.add(storage)
            for tensor in (*self.given, *(found.stand_in for found in self.tensors.all_inputs())):
                if storage_id(tensor) == storage:
                    self.tensors.prepare_write(tensor)

    def finish(self, result: Any, watch_backward: bool = True) -> None:
        recorder, names = self.recorder, self.recorder.watcher.names_seen or set()
        recorder.observer = recorder.watcher.names_seen = None
        if recorder.watcher.failure is not None:
            return
        with recorder.emitting():
            recorder.builder.source = self.source
            _check_uses_no_changed_state(recorder, self.name, names)
            filled = [(a, b) for a, b in zip(self.args, self.operands) if type(b) in (list, dict)]
            if any(len(now) != len(before) for now, before in filled):
                raise Untraceable(f"{self.name} adds to a container that it is given")
            if result is None:
                raise Untraceable(f"{self.name} raised or returned nothing")
            self._emit(result)
            nodes = [tensor.grad_fn for tensor in tensors_in(result) if tensor.grad_fn is not None]
            if not (recorder.keeps_saved and watch_backward and nodes):
                return
            if all(isinstance(node, FunctionCtx) for node in nodes):
                _FunctionBackward(recorder, self.name, nodes[0])
            else:
                recorder.edits.obstacle = f"{self.name} has written to a view"

    def _lend(self, dirty: list[int], result: Any) -> dict[int, Input]:
        """The inputs, by their place, that the call changes and that the backward has to find as they are."""
        lent, returned = {}, set(map(storage_id, tensors_in(result)))
        for place, arg in enumerate(self.args):
            if not isinstance(arg, Tensor) or arg.requires_grad or storage_id(arg) in returned:
                continue
            ref = self.tensors.ref(arg)
            if (found := ref.buffer.input) is None or not (place in dirty or ref.buffer.version):
                continue
            if ref.parent is None and not ref.buffer.value.requires_grad:
                lent[place] = found
            elif place in dirty:
                reason = f"{self.name} writes to a view of {found.node.path}"
                raise Untraceable(reason, "Pass the whole tensor")
        return lent

    def _emit(self, result: Any) -> None:
        tensors = ((place, arg) for place, arg in enumerate(self.args) if isinstance(arg, Tensor))
        dirty = [place for place, tensor in tensors if storage_id(tensor) in self.written]
        if sum(storage_id(tensor) in self.written for tensor in self.given) != len(dirty):
            raise Untraceable(f"{self.name} writes to a tensor in a keyword or a list")
        fresh: dict[int, tuple[Tensor, Proxy]] = {}

        def describe(tensor: Tensor) -> Proxy | None:
            if id(tensor) in fresh or any(tensor is self.args[place] for place in dirty):
                return None
            check_supported(tensor, f"a result of {self.name}")
            if self.tensors.find(tensor) is not None:
                raise Untraceable(f"{self.name} returns a tensor that it did not make")
            return fresh.setdefault(id(tensor), (tensor, Proxy.describing(tensor)))[1]

        output = map_leaves(Tensor, describe, result), [Proxy.describing(self.args[place]) for place in dirty]
        owners: dict[int, Ref] = {storage_id(tensor): self.tensors.ref(tensor) for tensor in self.given}
        aliases = any(storage_id(tensor) in owners for tensor, _ in fresh.values())
        carries = any(proxy.requires_grad for proxy in proxies_in((self.operands, self.options)))
        lent = self._lend(dirty, result) if carries else {}
        is_new = {place: found.buffer.version != (found.lent_at or 0) for place, found in lent.items()}
        sym = _function_symbol(self.function, dirty, is_new, result, self.random, aliases)
        sym.emit((*self.operands, *(found.proxy for found in lent.values())), self.options, output)
        for place, value in zip(dirty, output[1]):
            value.requires_grad = carries and place not in lent and is_differentiable(value.dtype)
            self.tensors.ref(self.args[place]).write(value, self.grad_enabled)
        for found in lent.values():
            found.lent_at = found.buffer.version
        for tensor, proxy in fresh.values():
            proxy.requires_grad = carries and is_differentiable(proxy.dtype)
            ref = self.tensors.add(tensor, proxy)
            owner = owners.setdefault(storage_id(tensor), ref)
            if owner is not ref:
                owner.buffer.frozen = ref.buffer.frozen = f"memory that {self.name} returned a view of"
