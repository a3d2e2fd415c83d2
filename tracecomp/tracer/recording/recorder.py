"""The two modes of a rehearsal: one marks the user's calls, and one under it sees every operator."""

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tracecomp import torch_internals
from tracecomp.ir import BoundSymbol, Builder, Proxy, Symbol, layout
from tracecomp.ir.proxy import map_leaves, tensors_in
from tracecomp.ir.sizes import map_symbolic, pin, simplest, varies
from tracecomp.ops import prims
from tracecomp.ops.calls import call_symbol
from tracecomp.ops.dtypes import is_differentiable
from tracecomp.torch_internals import catalogue
from tracecomp.tracer.errors import Raised, Unsupported, Untraceable
from tracecomp.tracer.knowledge import of_operators as facts
from tracecomp.tracer.recording import call_rules, func_transforms
from tracecomp.tracer.recording.collectives import Collectives
from tracecomp.tracer.recording.graph_edits import GraphEdits
from tracecomp.tracer.recording.handlers import ALSO_UNRECORDED, HANDLERS, TorchCall, map_parts
from tracecomp.tracer.recording.operators import CURRENT_GPU, OperatorRecorder, is_among, run_operator
from tracecomp.tracer.recording.shadows import ShadowCall
from tracecomp.tracer.recording.streams import Streams
from tracecomp.tracer.recording.tensors import TensorTable, are_plain
from tracecomp.tracer.watching.watcher import Watcher

MAX_TRACE_LENGTH = 100_000

Observer = Callable[[Any, Any, Any], None]  # It takes an operator, its arguments and its keywords.


class Call(NamedTuple):
    """A call that the user wrote, and the span of bound symbols that it came down to."""

    bsym: BoundSymbol
    start: int
    stop: int


class Recorder(TorchFunctionMode):
    """A handler runs with this mode off. Inside `with recorder:`, its own calls of torch are recorded."""

    def __init__(self, watcher: Watcher, tensors: TensorTable, keeps_saved: bool) -> None:
        self.builder, self.watcher, self.tensors = Builder(), watcher, tensors
        self.snapshot, self.sizes = tensors.snapshot, tensors.snapshot.variables.sizes
        self.keeps_saved, self.edits = keeps_saved, GraphEdits(tensors, self.builder)
        self.operators = OperatorRecorder(tensors)
        self.collectives, self.streams = Collectives(self), Streams(self)
        self.calls: list[Call] = []
        # While set, operators belong to something that is recorded whole, and are only shown to this.
        self.observer: Observer | None = None
        self.drew = False
        self._grad_enabled_at_call = True
        self._dispatch_mode = _DispatchMode(self)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        hooks = torch_internals.only_saved_tensor_hooks((self._pack, lambda fetch: fetch()))
        with hooks, self._dispatch_mode, self:
            yield

    @contextlib.contextmanager
    def emitting(self, modes: Any = torch_internals.function_modes_disabled) -> Iterator[None]:
        """For our own code, in the middle of the user's."""
        hook = sys.getprofile()
        sys.setprofile(None)  # `paused` would cost more events for each operator.
        try:
            if hook is not None:
                self.builder.source = self.watcher.user_line()
                self.operators.where = str(self.builder.source)
            with self.builder, modes():
                if hook is not None and not self.unrecorded:
                    self.streams.follow()
                yield
            self.collectives.check_nothing_is_read()
            if len(self.builder.bound_symbols) > MAX_TRACE_LENGTH:
                raise Unsupported(f"its trace has over {MAX_TRACE_LENGTH} steps", "Jit the body of its loop")
        except Untraceable as failure:
            self.watcher.give_up(failure)
        finally:
            sys.setprofile(hook)

    @contextlib.contextmanager
    def observed_by(self, observer: Observer | None) -> Iterator[None]:
        outer, self.observer = self.observer, observer
        try:
            yield
        finally:
            self.observer = outer

    def _pack(self, tensor: Tensor) -> Callable[[], Tensor] | None:
        with self.emitting():
            self.tensors.packs += 1
            ref, packed = self.tensors.find(tensor), None
            if self.keeps_saved:  # An input stays in memory anyway. A Function may write to what it saves.
                stays = ref is None or ref.buffer.input is not None or self.unrecorded
                packed = tensor.detach().detach if stays else self.tensors.put_aside(tensor)
            if ref is not None:
                ref.buffer.saved.add(ref.piece)
                ref.buffer.packed += [] if packed is None else [weakref.ref(packed)]
            return packed

    def on_operator(self, op: Any, args: Any, kwargs: Any) -> Any:
        namespace, on_cuda = op.namespace, any(tensor.is_cuda for tensor in tensors_in(args))
        if self.watcher.failure is not None:
            raise self.watcher.failure
        self.drew |= torch.Tag.nondeterministic_seeded in op.tags
        if kwargs.get("device") == CURRENT_GPU:
            self.watcher.settings_read[torch.cuda.current_device] = None
        if namespace == "profiler" or func_transforms.needs_no_step(op, args, kwargs):
            return op(*args, **kwargs)
        if on_cuda and self.watcher.cudnn_blocks and op.overloadpacket in facts.OBEY_CUDNN_FLAGS:
            raise Untraceable(f"it runs {op} under cudnn.flags", "Set the flags outside the function")
        if "c10d" in namespace:
            raise Untraceable(f"it calls {op}, a collective that cannot be recorded in this form")
        if self.unrecorded:
            if self.observer is not None:
                self.observer(op, args, kwargs)
            self.operators.note_generators((*args, *kwargs.values()))
            for target in facts.written_tensors(op, args, kwargs):
                if self.tensors.find(target) is not None:
                    self.tensors.prepare_write(target)
            return run_operator(op, args, kwargs)
        if expand := torch_internals.composite_kernel(op, on_cuda):
            with self._dispatch_mode, torch_internals.views_tracked(op):
                return run_operator(expand, args, kwargs)
        # A custom operator's autograd formula turns grad mode off on its way down.
        grad_enabled = torch.is_grad_enabled() or (namespace != "aten" and self._grad_enabled_at_call)
        return self.operators.record(op, args, kwargs, grad_enabled)

    @property
    def unrecorded(self) -> bool:
        return self.observer is not None or self.watcher.muted is not None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self.emitting(contextlib.nullcontext):  # A handler may turn this mode on again.
            return self._on_call(func, types, args, kwargs or {})

    def _on_call(self, fn: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if type(fn) is FunctionType:
            kwargs = call_rules.with_omitted_arguments(fn, args, kwargs)
        args, kwargs = _replace_tensors(self.tensors.stand_in, (args, kwargs))
        if self.collectives.takes(fn):
            return self.collectives.record(fn, args, kwargs)
        call = TorchCall(fn, types, args, kwargs, tensors_in((args, kwargs)))
        if self.unrecorded:  # A Function was given stand-ins, and has to get them back.
            return HANDLERS[fn](self, call) if fn in ALSO_UNRECORDED else call.run_pinned()
        if func_transforms.applies(call.tensors):
            result = func_transforms.record_call(self, call)
        elif isinstance(fn, Symbol):
            result = call_rules.call_custom_symbol(self, fn, args, kwargs)
        elif fn not in HANDLERS or (result := HANDLERS[fn](self, call)) is NotImplemented:
            result = self.record_call(call)
        return _replace_tensors(self.tensors.original, result)

    def record_call(self, call: TorchCall, is_one_step: bool = True) -> Any:
        """Runs the call and records its operators. If `is_one_step`, the trace shows them under it."""
        args, kwargs = map_symbolic(simplest if is_one_step else pin, (call.args, call.kwargs))
        fn, given, operators, emitted = call.fn, call.tensors, self.operators, self.builder.bound_symbols
        self._grad_enabled_at_call = grad_enabled = torch.is_grad_enabled()
        if fn in facts.CHOOSE_ATTENTION:
            self.watcher.settings_read[catalogue.attention_settings] = None
        # Reading brings stale views up to date, which is no part of this call.
        operands = {id(tensor): self.tensors.operand(tensor, grad_enabled) for tensor in given}
        operators.begin_call(fn, {} if grad_enabled else dict(operands))
        start, variables = len(emitted), len(self.sizes.variables)
        buffers = {buffer: buffer.version for buffer in (self.tensors.ref(tensor).buffer for tensor in given)}
        try:
            run = call_rules.EQUIVALENTS.get(fn, fn)
            needs_shadows = is_one_step and fn not in facts.CUTS and self._is_symbolic(args, kwargs, operands)
            result = ShadowCall(self).run(run, args, kwargs) if needs_shadows else run(*args, **kwargs)
            operators.keep_filled_blanks()
        except Exception as error:
            if len(emitted) > start:  # It may have depended on data that no guard covers.
                reason = f"{call.name} raised {type(error).__name__}"
                raise Raised(reason, "Check its arguments beforehand") from None
            raise
        finally:
            operators.end_call()
        results = tensors_in(result)
        self._guard_values_read_directly(call, result, operands)
        if fn in facts.DETACH_IN_PLACE:
            self.detach_in_place(args[0])
        if len(results) == 1 and is_one_step and self.tensors.ref(results[0]).buffer not in buffers:
            self._make_whole_buffer(results[0])
        unchanged = all(buffer.version == version for buffer, version in buffers.items())
        # An executor that claimed the call would not give a variable that data decides in it its value.
        decides = any(each.from_data for each in self.sizes.variables[variables:])
        visible = results and unchanged and not decides and not torch_internals.any_autocast_enabled()
        if visible and is_one_step and not any(is_among(tensor, given) for tensor in results):
            output = map_leaves(Tensor, self.tensors.read, result)
            given_as, options = map_leaves(Tensor, lambda tensor: operands[id(tensor)], (args, kwargs))
            bsym = BoundSymbol(call_symbol(fn), given_as, options, output, source=self.builder.source)
            self.calls.append(Call(bsym, start, len(emitted)))
        return result

    def _is_symbolic(self, args: Any, kwargs: Any, operands: dict[int, Proxy]) -> bool:
        if self.snapshot.variables.expects_measured_sizes(self.operators.where):
            return True
        layouts = ([proxy.shape, proxy.strides] for proxy in operands.values())
        return bool(self.sizes.variables) and varies([args, kwargs, *layouts])

    def _guard_values_read_directly(self, call: TorchCall, result: Any, operands: dict[int, Proxy]) -> None:
        """C++ can read a tensor's numbers with no operator: sizes, split points, the items of a list."""
        fn, operators, results = call.fn, self.operators, tensors_in(result)
        for tensor in call.tensors:
            if id(tensor) in operators.consumed or is_among(tensor, results):
                continue
            is_first = bool(call.args) and tensor is call.args[0]
            is_item = fn in facts.CONSTRUCTORS or (fn in facts.NEW_FROM_DATA and not is_first)
            may_be_read = tensor.is_cpu and fn not in facts.READ_ONLY_METADATA
            is_read = may_be_read and (operators.reads_pointers or not is_differentiable(tensor.dtype))
            silent = not results and not operators.consumed and result not in (NotImplemented, ())
            if fn in facts.NUMBER_READERS or is_item or is_read:
                operators.guard_value(operands[id(tensor)], tensor)
            elif silent and fn not in (Tensor.type, Tensor.__setitem__):
                raise Untraceable(f"it calls {call.name}, whose reading of a tensor cannot be guarded")

    def _make_whole_buffer(self, tensor: Tensor) -> None:
        """A view of memory that nothing else can reach, as `linear` returns, counts as owning it."""
        ref = self.tensors.ref(tensor)
        if ref.parent is None or ref.buffer.input is not None or ref.buffer.frozen:
            return
        proxy, whole = ref.read(), ref.buffer.value
        covers = proxy.dtype is whole.dtype and proxy.numel() == whole.numel()
        if covers and layout.is_dense(proxy.shape, proxy.strides) and are_plain([tensor]):
            self.tensors.add(tensor, proxy).buffer.saved = ref.buffer.saved

    def detach_in_place(self, tensor: Tensor) -> None:
        ref = self.tensors.ref(tensor)
        if id(tensor) in self.tensors.inputs:
            raise Untraceable("it calls detach_ on an input", "Use detach")
        if not ref.cut:
            self.tensors.add_view(tensor, ref, prims.stop_gradient, "detach")


def _replace_tensors(fn: Callable[[Tensor], Tensor], tree: Any) -> Any:
    """Leaves `tree` as it is, unless a tensor in it changes."""
    if all(fn(tensor) is tensor for tensor in tensors_in(tree)):
        return tree
    return map_parts(lambda part: fn(part) if isinstance(part, Tensor) else part, tree)


class _DispatchMode(torch_internals.DispatchMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self.recorder.emitting():
            if func.namespace == "aten":
                return self.recorder.on_operator(func, args, kwargs or {})
            with self.recorder.collectives.forbidden_in(func):
                return self.recorder.on_operator(func, args, kwargs or {})
