"""One rehearsal, from stand-ins to a trace. It leaves no mark, whether it succeeds or not."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tracecomp import torch_internals
from tracecomp.ir import BoundSymbol, Builder, Effect, InvalidTrace, Proxy, Trace
from tracecomp.ir.builder import ACTIVE_BUILDER
from tracecomp.ir.printer import as_written
from tracecomp.ir.sizes import Sizes
from tracecomp.ops import differentiation
from tracecomp.spilling import trim_heap
from tracecomp.tracer.dynamic import SizeHistory, Variables
from tracecomp.tracer.errors import (
    FilledCache,
    MeetsIsland,
    NeedsAutograd,
    NeedsText,
    Raised,
    Unsupported,
    Untraceable,
)
from tracecomp.tracer.islands import IslandRecorder
from tracecomp.tracer.modes import RandomState
from tracecomp.tracer.recording import triton_launches
from tracecomp.tracer.recording.autograd_parts import AutogradParts
from tracecomp.tracer.recording.captured import without_launching
from tracecomp.tracer.recording.commit import commit
from tracecomp.tracer.recording.module_calls import ModuleCalls
from tracecomp.tracer.recording.operators import BORROWED
from tracecomp.tracer.recording.overlap import InputsOverlap, Span
from tracecomp.tracer.recording.recorder import Recorder, group_calls
from tracecomp.tracer.recording.tensors import TensorTable
from tracecomp.tracer.watching import messages
from tracecomp.tracer.watching.epilogue import Epilogue
from tracecomp.tracer.watching.places import Places
from tracecomp.tracer.watching.prologue import add_size_guards, finish_prologue
from tracecomp.tracer.watching.snapshot import Snapshot
from tracecomp.tracer.watching.watcher import Watcher

# Sees the result, and the tensors that the trace will return, before anything is put back.
OnResult = Callable[[Snapshot, TensorTable, Any, list[Tensor]], None]

_thread = threading.local()
_one_at_a_time = threading.RLock()  # Rehearsals wind back the generator that all threads share.


@dataclass
class Recording:
    prologue: Trace
    trace: Trace  # returns the epilogue's tensors, and then the bases of those that are views
    epilogue: Trace
    views: set[Proxy]  # must be torch's own views, since the caller gets them or views of them
    unsaved: set[Proxy]  # inputs and outputs that the caller may write to: eager mode does not save them
    parameters: set[Proxy]
    differentiable: set[Proxy]  # the outputs that require grad in eager mode
    generators: list[torch.Generator]
    lock: Any  # The call takes it, so a cached call holds it from its guards to its stores.
    places: Places | None  # if it has islands
    sizes: Sizes
    has_inner_gradients: bool
    not_whole: list[tuple[BoundSymbol, str]]  # calls that were wanted as one bound symbol, and why not
    seen: dict[str, Any]  # the atoms that guards expect, by the paths that the prologue returns
    effects: list[str]  # on Python's objects, in words


def is_recording() -> bool:
    return getattr(_thread, "recording", False)


def record(
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    history: SizeHistory,
    wanted_whole: Collection[Any] = (),
    on_result: OnResult | None = None,
) -> Recording:
    """Raises Untraceable if the call has to run eagerly."""
    full_autograd, caches_filled = False, False
    spans: dict[int, Span] = {}
    with _one_at_a_time, without_launching():
        while True:  # Each thing that is learnt too late costs one more rehearsal.
            try:
                rehearsal = _Rehearsal(history, full_autograd, spans, wanted_whole)
                return contextvars.copy_context().run(rehearsal.run, fn, args, kwargs, on_result)
            except NeedsAutograd:
                if full_autograd:
                    raise
                full_autograd = True
                trim_heap()
            except NeedsText:
                pass
            except FilledCache:
                if caches_filled:
                    raise
                caches_filled = True
            except InputsOverlap as overlap:
                if spans or not overlap.spans:
                    raise
                spans, history = overlap.spans, SizeHistory(dynamic=False)


def _line_being_compiled() -> str:
    builder = ACTIVE_BUILDER.get()
    return str(builder.source) if builder and builder.source else "a compiler pass"


class _Rehearsal:
    def __init__(
        self,
        history: SizeHistory,
        full_autograd: bool,
        spans: dict[int, Span],
        wanted_whole: Collection[Any],
    ) -> None:
        self.builder, self.snapshot = Builder(), Snapshot(Variables(history))
        self.watcher = Watcher(self.snapshot)
        self.tensors = TensorTable(self.snapshot, full_autograd or torch.is_grad_enabled(), spans)
        self.recorder = Recorder(self.builder, self.watcher, self.tensors, keeps_saved=full_autograd)
        self.islands = IslandRecorder(self.recorder, Epilogue(self.snapshot, self.tensors.original))
        self.watcher.recorder, self.watcher.islands = self.recorder, self.islands
        self.modules = ModuleCalls(self.recorder, wanted_whole)
        self.views: set[Proxy] = set()
        self.sizes = self.snapshot.variables.sizes

    def run(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        on_result: OnResult | None,
    ) -> Recording:
        with self._leaving_no_mark():
            messages.listen(self.watcher)
            args, kwargs = self.snapshot.add_arguments(args, kwargs)
            fn = self.snapshot.add_root(fn, "self" if hasattr(fn, "__self__") else "function")
            epilogue = self.islands.epilogue
            result = self._call(fn, args, kwargs)
            epilogue.repeat_messages(self.watcher.messages)
            epilogue_trace = epilogue.write(result, self.recorder.edits.finish())
            if on_result is not None:
                on_result(self.snapshot, self.tensors, result, epilogue.tensors)
            written = {node for node, _ in self.snapshot.changed_containers()}
            written |= {store.node for store, _ in self.snapshot.changed_fields()}
            with self.builder:
                trace, unsaved = self._finish_trace(epilogue.tensors)
            inputs, settings, places = (
                self.tensors.all_inputs(),
                self.watcher.settings_read,
                self.islands.places(),
            )
            if len(self.watcher.locks) + (places is not None) > 1:
                raise Untraceable(
                    "it takes a lock, and another lock or a disabled function may wait for that"
                )
            prologue = finish_prologue(self.snapshot, inputs, epilogue.fetched, written, settings)
            generators = list(self.recorder.operators.generators)
            parameters = {found.proxy for found in inputs if isinstance(found.node.value, torch.nn.Parameter)}
            differentiable = {
                p for p, t in zip(trace.outputs, epilogue.tensors) if p.requires_grad and t.requires_grad
            }
            return Recording(
                prologue,
                trace,
                epilogue_trace,
                self.views,
                unsaved,
                parameters,
                differentiable,
                generators,
                next(iter(self.watcher.locks), None),
                places,
                self.sizes,
                self.recorder.edits.has_inner_gradients,
                self.modules.refused,
                self.snapshot.seen,
                epilogue.effects,
            )

    @contextlib.contextmanager
    def _leaving_no_mark(self) -> Iterator[None]:
        random_state = RandomState()
        torch.clear_autocast_cache()  # A cached cast would hide the weight that it came from.
        try:
            yield
        except Untraceable as failure:
            failure.had_variables = bool(self.sizes.variables) and not isinstance(failure, MeetsIsland)
            by_data = any(Effect.GUARDS in bsym.effects for bsym in self.builder.bound_symbols)
            if isinstance(failure, Unsupported) or not (
                by_data or isinstance(failure, (Raised, NeedsAutograd))
            ):
                inputs, settings = self.tensors.all_inputs(), self.watcher.settings_read
                prologue = finish_prologue(self.snapshot, inputs, (), None, settings)
                failure.prologue = add_size_guards(prologue, self.sizes)
            raise
        finally:
            self.recorder.streams.settle()
            self.tensors.restore()
            self.recorder.streams.settle()  # Other streams must not overtake that.
            self.snapshot.restore()
            if self.recorder.drew:  # Otherwise it would only undo other threads' draws.
                random_state.restore()
            for generator, state in self.recorder.operators.generators.items():
                generator.set_state(state)
            self.watcher.switch_back()
            torch.clear_autocast_cache()
            self.watcher.release()
            self.recorder.edits.release()
            self.snapshot.release()
            self.tensors.release()

    def _call(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = None
        _thread.recording = self.sizes.recording = True
        self.sizes.where = lambda: str(self.watcher.user_line() or self.builder.source)
        try:
            with torch_internals.apply_with_a_frame() as apply_code, self.recorder.recording():
                AutogradParts(self.recorder, apply_code)
                self.watcher.interceptors |= self.recorder.collectives.interceptors(self.recorder)
                self.watcher.interceptors |= (
                    self.modules.interceptors() | self.recorder.streams.interceptors()
                )
                self.watcher.interceptors |= triton_launches.interceptors(self.recorder)
                result = self.watcher.run(fn, args, kwargs)
        except InvalidTrace:
            raise
        except RecursionError:
            too_deep = Raised("its calls nest too deeply to be recorded", "Raise sys.setrecursionlimit")
            self.watcher.failure = self.watcher.failure or too_deep
        except Exception as error:
            if self.watcher.failure is None:
                raise Raised(
                    f"recording it raised {type(error).__name__}: {error}", "Please report this"
                ) from error
        except Untraceable as failure:
            self.watcher.failure = self.watcher.failure or failure
        finally:
            _thread.recording = self.sizes.recording = False
            self.sizes.where = _line_being_compiled
            if self.watcher.texts.learn():
                raise NeedsText("it makes text of a changing value")
        if self.watcher.failure is not None:
            raise self.watcher.failure
        if self.watcher.filled_cache:
            raise FilledCache(
                f"it puts a new tensor into the cache of {self.watcher.filled_cache} on every call"
            )
        self.recorder.collectives.finish()
        if self.snapshot.variables.exact_types_matter and self.sizes.variables:
            raise Untraceable("it may ask for the exact type of a changing number")
        if self.watcher.left_switched() or self.builder.scope is not None:
            raise Untraceable("it leaves one of torch's modes changed", "Use a `with` block")
        return result

    def _finish_trace(self, results: list[Tensor]) -> tuple[Trace, set[Proxy]]:
        self.builder.source = None
        edits = self.recorder.edits
        results, used_up = edits.without_dead_history(results)
        refs = [self.tensors.ref(tensor) for tensor in results]
        inputs = self.tensors.all_inputs()
        if any(ref.buffer.frozen == BORROWED for ref in refs):
            raise Untraceable(f"it returns {BORROWED}", "Return a clone")
        new_data = {self.tensors.ref(found.stand_in).buffer for found in inputs if found.gets_new_data}
        if any(ref.buffer in new_data for ref in refs):
            raise Untraceable("it returns a view of a tensor whose .data it has replaced", "Return a clone")
        edits.check_checkpoints_see_no_write(also_finished=any(t.requires_grad for t in results))
        with self.recorder.streams.around_writes():
            self.views |= commit(inputs, self.tensors.packs)

        # Before `operand` renames one: the new name is a view, and it is the old one that owns the memory.
        bases = dict.fromkeys(ref.buffer.value for ref in refs if ref.buffer.input is None)
        outputs = []
        for tensor, ref, is_used_up in zip(results, refs, used_up):
            current = ref.read()
            # A view of a parameter, made under no_grad, says that it requires grad but has no history.
            proxy = self.tensors.operand(tensor, grad_enabled=torch.is_grad_enabled() or not tensor.is_leaf)
            is_new_leaf = tensor.is_leaf and proxy.requires_grad and ref.parent is None
            if is_new_leaf and proxy not in self.tensors.new_leaves:
                raise Untraceable("it changes a leaf that it has made, and hands it out", "Detach it")
            proxy = differentiation.used_up(proxy) if is_used_up else proxy
            if proxy is not current:
                self.views.add(proxy)
            self.views.update(step.read() for step in ref.chain()[:-1] if step.take is not None)
            outputs.append(proxy)
        returned = set(outputs)
        outputs += [proxy for proxy in bases | dict.fromkeys(self.islands.outputs) if proxy not in returned]

        unsaved = {ref.buffer.value for ref in refs if not ref.buffer.saved and ref.buffer.input is None}
        for found in inputs:
            is_parameter = found.node.value.requires_grad and found.node.value.is_leaf
            if found.write_modes or found.gets_new_data or not (found.buffer.saved or is_parameter):
                unsaved.add(found.proxy)
        bsyms = self.modules.fold(
            group_calls(self.builder.bound_symbols, self.recorder.calls, outputs), outputs
        )
        labels = {found.proxy: as_written(found.node.path) for found in inputs}
        return Trace(
            list(labels), bsyms, tuple(outputs), "record", names=self.builder.names, labels=labels
        ), unsaved
