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
from tracecomp.ir import BoundSymbol, Effect, InvalidTrace, Proxy, Trace
from tracecomp.ir.builder import ACTIVE_BUILDER
from tracecomp.ir.printer import as_written
from tracecomp.ir.sizes import Sizes
from tracecomp.ops import differentiation
from tracecomp.spilling import trim_heap
from tracecomp.tracer import errors
from tracecomp.tracer.dynamic import SizeHistory, Variables
from tracecomp.tracer.errors import NeedsAutograd, Raised, Untraceable
from tracecomp.tracer.islands import IslandRecorder, Places
from tracecomp.tracer.modes import RandomState
from tracecomp.tracer.recording import func_transforms, triton_launches
from tracecomp.tracer.recording.autograd_parts import AutogradParts
from tracecomp.tracer.recording.captured import without_launching
from tracecomp.tracer.recording.memory import commit
from tracecomp.tracer.recording.module_calls import ModuleCalls, group_calls
from tracecomp.tracer.recording.operators import BORROWED
from tracecomp.tracer.recording.recorder import Recorder
from tracecomp.tracer.recording.tensors import InputsOverlap, Span, TensorTable
from tracecomp.tracer.watching import messages
from tracecomp.tracer.watching.epilogue import Epilogue
from tracecomp.tracer.watching.prologue import add_size_guards, finish_prologue
from tracecomp.tracer.watching.snapshot import Snapshot
from tracecomp.tracer.watching.substitutes import this_thread
from tracecomp.tracer.watching.watcher import Watcher

# Sees the result, and the tensors that the trace will return, before anything is put back.
OnResult = Callable[[Snapshot, TensorTable, Any, list[Tensor]], None]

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
    return getattr(this_thread, "watcher", None) is not None


def record(
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    history: SizeHistory,
    wanted_whole: Collection[Any] = (),
    on_result: OnResult | None = None,
) -> Recording:
    """Raises Untraceable if the call has to run eagerly."""
    spans: dict[int, Span] = {}
    learnt: set[type] = set()  # Each thing that is learnt too late costs one more rehearsal.
    with _one_at_a_time, without_launching():
        while True:
            try:
                rehearsal = _Rehearsal(Variables(history), NeedsAutograd in learnt, spans, wanted_whole)
                return contextvars.copy_context().run(rehearsal.run, fn, args, kwargs, on_result)
            except errors.NeedsText:
                pass
            except (NeedsAutograd, errors.FilledCache, InputsOverlap) as lesson:
                if type(lesson) in learnt or (isinstance(lesson, InputsOverlap) and not lesson.spans):
                    raise
                learnt.add(type(lesson))
                if isinstance(lesson, InputsOverlap):
                    spans, history = lesson.spans, SizeHistory(dynamic=False)
                elif isinstance(lesson, NeedsAutograd):
                    trim_heap()


def _line_being_compiled() -> str:
    builder = ACTIVE_BUILDER.get()
    return str(builder.source) if builder and builder.source else "a compiler pass"


class _Rehearsal:
    def __init__(
        self, variables: Variables, full_autograd: bool, spans: dict[int, Span], wanted_whole: Collection[Any]
    ) -> None:
        self.snapshot, self.sizes = Snapshot(variables), variables.sizes
        self.tensors = TensorTable(self.snapshot, full_autograd, spans)
        self.recorder = Recorder(Watcher(self.snapshot), self.tensors, keeps_saved=full_autograd)
        self.builder, self.watcher = self.recorder.builder, self.recorder.watcher
        self.epilogue = Epilogue(self.snapshot, self.tensors.original)
        self.islands = IslandRecorder(self.recorder, self.epilogue)
        self.watcher.recorder, self.watcher.islands = self.recorder, self.islands
        func_transforms.intercept(self.recorder)
        triton_launches.intercept(self.recorder)
        self.modules = ModuleCalls(self.recorder, wanted_whole)

    def run(self, fn: Callable[..., Any], args: Any, kwargs: Any, on_result: OnResult | None) -> Recording:
        snapshot, watcher, epilogue = self.snapshot, self.watcher, self.epilogue
        with self._leaving_no_mark():
            messages.listen(watcher)
            args, kwargs = snapshot.add_arguments(args, kwargs)
            fn = snapshot.add_root(fn, "self" if hasattr(fn, "__self__") else "function")
            result = self._call(fn, args, kwargs)
            epilogue_trace = epilogue.write(result, [*watcher.messages, *self.recorder.edits.finish()])
            if on_result is not None:
                on_result(snapshot, self.tensors, result, epilogue.tensors)
            with self.builder:
                trace, views, unsaved = self._finish_trace(epilogue.tensors)
            inputs = self.tensors.all_inputs()
            places = Places(snapshot, epilogue) if self.islands.keys else None
            if len(watcher.locks) + (places is not None) > 1:
                reason = "it takes a lock, and another lock or a disabled function may wait for that"
                raise Untraceable(reason)
            results = zip(trace.outputs, epilogue.tensors)
            return Recording(
                finish_prologue(snapshot, inputs, epilogue.fetched, epilogue.written, watcher.settings_read),
                trace,
                epilogue_trace,
                views,
                unsaved,
                {found.proxy for found in inputs if isinstance(found.node.value, torch.nn.Parameter)},
                {proxy for proxy, tensor in results if proxy.requires_grad and tensor.requires_grad},
                list(self.recorder.operators.generators),
                next(iter(watcher.locks), None),
                places,
                self.sizes,
                bool(self.recorder.edits.differentiated),
                self.modules.refused,
                snapshot.seen,
                epilogue.effects,
            )

    @contextlib.contextmanager
    def _leaving_no_mark(self) -> Iterator[None]:
        recorder, random_state = self.recorder, RandomState()
        torch.clear_autocast_cache()  # A cached cast would hide the weight that it came from.
        try:
            yield
        except Untraceable as failure:
            failure.had_variables = bool(self.sizes.variables) and not isinstance(failure, errors.MeetsIsland)
            by_data = any(Effect.GUARDS in bsym.effects for bsym in self.builder.bound_symbols)
            may_not_recur = by_data or isinstance(failure, (Raised, NeedsAutograd))
            if isinstance(failure, errors.Unsupported) or not may_not_recur:
                inputs, settings = self.tensors.all_inputs(), self.watcher.settings_read
                prologue = finish_prologue(self.snapshot, inputs, (), None, settings)
                failure.prologue = add_size_guards(prologue, self.sizes)
            raise
        finally:
            recorder.streams.settle()
            self.tensors.restore()
            recorder.streams.settle()  # Other streams must not overtake that.
            self.snapshot.restore()
            if recorder.drew:  # Otherwise it would only undo other threads' draws.
                random_state.restore()
            for generator, state in recorder.operators.generators.items():
                generator.set_state(state)
            self.watcher.switch_back()
            torch.clear_autocast_cache()
            self._release()

    def _release(self) -> None:
        """Breaks our cycles, so that the caller's objects do not wait for the collector."""
        self.watcher.release()
        for node in self.snapshot.nodes.values():
            node.stores.clear()
        parts = self.tensors, self.snapshot, self.recorder, self.recorder.edits
        for part in (*self.tensors.all_inputs(), *parts):
            vars(part).clear()

    def _call(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result, watcher = None, self.watcher
        self.sizes.recording = True
        self.sizes.where = lambda: str(watcher.user_line() or self.builder.source)
        try:
            with torch_internals.apply_with_a_frame() as apply_code, self.recorder.recording():
                AutogradParts(self.recorder, apply_code)
                result = watcher.run(fn, args, kwargs)
        except InvalidTrace:
            raise
        except RecursionError:
            too_deep = Raised("its calls nest too deeply to be recorded", "Raise sys.setrecursionlimit")
            watcher.failure = watcher.failure or too_deep
        except Exception as error:
            if watcher.failure is None:
                reason = f"recording it raised {type(error).__name__}: {error}"
                raise Raised(reason, "Please report this") from error
        except Untraceable as failure:
            watcher.failure = watcher.failure or failure
        finally:
            self.sizes.recording = False
            self.sizes.where = _line_being_compiled
            if watcher.texts.learn():
                raise errors.NeedsText("it makes text of a changing value")
        if watcher.failure is not None:
            raise watcher.failure
        if cache := watcher.filled_cache:
            raise errors.FilledCache(f"it puts a new tensor into the cache of {cache} on every call")
        self.recorder.collectives.finish()
        if self.snapshot.variables.exact_types_matter and self.sizes.variables:
            raise Untraceable("it may ask for the exact type of a changing number")
        if watcher.left_switched() or self.builder.scope is not None:
            raise Untraceable("it leaves one of torch's modes changed", "Use a `with` block")
        return result

    def _finish_trace(self, results: list[Tensor]) -> tuple[Trace, set[Proxy], set[Proxy]]:
        """Also gives the `views` and the `unsaved` of the recording."""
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
            views = commit(inputs, self.tensors.packs)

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
                views.add(proxy)
            views.update(step.read() for step in ref.chain()[:-1] if step.take is not None)
            outputs.append(proxy)
        returned = set(outputs)
        outputs += [proxy for proxy in bases | dict.fromkeys(self.islands.outputs) if proxy not in returned]

        unsaved = {ref.buffer.value for ref in refs if not ref.buffer.saved and ref.buffer.input is None}
        for found in inputs:
            is_parameter = found.node.value.requires_grad and found.node.value.is_leaf
            if found.write_modes or found.gets_new_data or not (found.buffer.saved or is_parameter):
                unsaved.add(found.proxy)
        bsyms = group_calls(self.builder.bound_symbols, self.recorder.calls, outputs)
        bsyms = self.modules.fold(bsyms, outputs)
        labels = {found.proxy: as_written(found.node.path) for found in inputs}
        trace = Trace(list(labels), bsyms, tuple(outputs), "record", names=self.builder.names, labels=labels)
        return trace, views, unsaved
