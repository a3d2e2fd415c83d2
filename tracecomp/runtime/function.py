"""A jitted function: finds the trace that fits a call, makes one, or runs the call eagerly."""

import dataclasses
import functools
import inspect
import threading
import time
import traceback
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch

from tracecomp import torch_internals
from tracecomp.collector import collector_paused
from tracecomp.executors.base import logger
from tracecomp.executors.cpu.buffers import release_buffers
from tracecomp.executors.foreign import is_users_mistake
from tracecomp.ir import Effect, InvalidTrace
from tracecomp.ops.prims import GuardFailed
from tracecomp.runtime import islands, progress, switch
from tracecomp.runtime.cache import Miss, Stats, Variants, fits
from tracecomp.runtime.call_mode import CallMode, current_mode
from tracecomp.runtime.contexts import assigned
from tracecomp.runtime.descent import Descent
from tracecomp.runtime.extensions import wanted_whole, warn_of_unmatched
from tracecomp.runtime.net import Net
from tracecomp.runtime.options import Options
from tracecomp.runtime.pipeline import Entry, compile_recording
from tracecomp.runtime.settling import Policy
from tracecomp.runtime.shortfalls import Fallback, FallbackLog, FallbackWarning, warn
from tracecomp.tracer import Raised, Recording, Untraceable, is_recording, record
from tracecomp.tracer.dynamic import SizeHistory
from tracecomp.tracer.errors import MeetsIsland
from tracecomp.tracer.modes import RandomState
from tracecomp.transforms.stages import BudgetError

_MISS: Any = object()
_TO_LEARN = Fallback("its islands have to show what they return", "")  # The user need not hear of it.
_thread = threading.local()


class JittedFunction:
    def __init__(
        self, fn: Callable[..., Any], options: Options, root: Any = None, parent: Any = None, name: str = ""
    ) -> None:
        """`root` is the module whose forward `fn` is. `parent` is the Descent that has come upon it."""
        functools.update_wrapper(self, fn, updated=())
        self.__wrapped__, self.options = fn, options
        self.name: str = name or getattr(fn, "__qualname__", type(fn).__name__)
        self.reduce: Callable[[], Any] | None = None  # for pickle, if something else owns this function
        self.descent = weakref.proxy(parent) if parent else Descent(functools.partial(_child, options), root)
        self.log, self.counts = self.descent.log, Stats()
        self.variants: dict[Any, Variants] = {}  # by mode
        self.last_entry: Entry | None = None
        self.settling = Policy(fn, options, self.counts, self.variants, is_child=parent is not None)
        self.fallbacks = FallbackLog(self.name, fn, options.fallback == "error", self.descent.heard)
        self._islands: islands.Islands | None = None  # once it has met one
        # A budget is a promise about bytes, which only static sizes can keep.
        self._sizes_seen = SizeHistory(options.dynamic if options.memory_budget is None else False)
        self._lock = threading.RLock()

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        is_function = isinstance(self.__wrapped__, types.FunctionType)
        return types.MethodType(self, instance) if instance is not None and is_function else self

    def __getattr__(self, name: str) -> Any:
        """What libraries read off a function: their own marks, its code, and the two parts of a method."""
        fn = vars(self).get("__wrapped__")
        if name == "__func__" and isinstance(fn, types.MethodType):
            return _unbound(self, fn)
        if name == "__code__":
            return inspect.unwrap(self).__code__
        if name.startswith("__") and name != "__self__":
            raise AttributeError(f"a jitted function has no attribute {name!r}")
        return getattr(fn, name)

    def __reduce__(self) -> Any:
        """Traces are not kept. A decorated function goes by its name, as functions do."""
        if self.reduce is not None:
            return self.reduce()
        fn = self.__wrapped__
        if isinstance(fn, types.FunctionType):
            first, *rest = fn.__qualname__.split(".")
            if functools.reduce(lambda o, n: getattr(o, n, None), rest, fn.__globals__.get(first)) is self:
                return fn.__qualname__
        return JittedFunction, (fn, self.options)

    def __repr__(self) -> str:
        return f"<jitted {self.__wrapped__!r}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        start, mode = time.perf_counter(), current_mode()
        if type(mode) is str or switch.open_blocks:
            return self._bypass(mode, args, kwargs)
        if self._islands is not None and not self._islands.has_log():
            return self._islands.call_with_log(self, args, kwargs)
        self.counts.calls += 1
        variants = self.variants.get(mode) or self.variants.setdefault(mode, Variants())
        entries, misses = variants.entries, []
        for entry in entries:
            try:
                found = entry.prologue(args, kwargs)
            except Exception:
                found = "the structure of its inputs"
            if type(found) is str:
                misses.append(Miss(entry, found))
                continue
            result = self._run(entry, found, misses, args, kwargs)
            if type(result) is Fallback:
                return self._run_eagerly(result, args, kwargs)
            if result is not _MISS:
                self.counts.cache_hits += 1
                self.descent.seconds.compiled += time.perf_counter() - start
                if misses:
                    variants.entries = sorted(variants.entries, key=lambda other: other is not entry)
                return result
        if switch.is_off():  # The environment is too slow to read on a hit.
            self.counts.calls -= 1
            return self.__wrapped__(*args, **kwargs)
        outcome = self._on_miss(CallMode(*mode), entries, misses, args, kwargs)
        return self._run_eagerly(outcome, args, kwargs) if type(outcome) is Fallback else outcome

    def _bypass(self, mode: Any, args: Any, kwargs: Any) -> Any:
        if is_recording():  # Called by other jitted code, of whose trace it becomes a part.
            _thread.nested.append(self)
        elif not (switch.is_off() or torch.compiler.is_compiling()):
            self.counts.calls += 1
            fallback = Fallback(f"it is called under {mode}", "Call it outside", descends=False)
            return self._run_eagerly(fallback, args, kwargs)
        return self.__wrapped__(*args, **kwargs)

    def run_around(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Runs `fn` eagerly, as it was written to, with the modules that it calls compiled."""
        if type(current_mode()) is str or switch.is_off():
            return fn(*args, **kwargs)
        return self.descent.run(fn, args, kwargs)

    def _run(
        self, entry: Entry, found: Any, misses: list[Any], args: Any, kwargs: Any, locked: bool = False
    ) -> Any:
        """Nothing that the caller can see has happened when a guard fails or data turns out to be bad."""
        if entry.recording.lock is not None and not locked:
            with entry.recording.lock:  # Another thread may have changed what the guards saw.
                found = entry.prologue(args, kwargs)
                if type(found) is not str:
                    return self._run(entry, found, misses, args, kwargs, locked=True)
            misses.append(Miss(entry, found))
            return _MISS
        net = entry.net
        witness = net and net.rehearse(functools.partial(self.rehearse, args, kwargs))
        random_state = None if entry.rewinds is None else RandomState(entry.rewinds)
        started = entry.progress and entry.progress(found[0])
        try:
            tensors = entry.run(*found[0])
        except GuardFailed as failure:
            if entry.progress and entry.progress(found[0]) != started:
                raise RuntimeError(f"{self.name} cannot restart after a collective, but {failure}") from None
            misses.append(Miss(entry, str(failure), by_value=True))
            outcome = _MISS
        except islands.CannotRestart:
            raise
        except islands.Disturbed as failure:
            outcome = Fallback(str(failure), "Return the new value from it")
            self.variants[entry.mode].retire([entry], entry.prologue, outcome)
        except Exception as error:
            too_late = entry.progress and entry.progress(found[0]) != started
            if too_late or is_users_mistake(error) or _may_come_from_pack_hook(error):
                raise
            logger.debug("a compiled call raised", exc_info=True)
            reason = f"its trace raised {type(error).__name__}: {error}"
            outcome = Fallback(reason, "Check the inputs", tentative=True)
        else:
            outcome = net and net.check_outputs(entry, found[0], tensors, random_state)
            if outcome is None or self._reject(entry, outcome):
                self.last_entry = entry
                result = entry.epilogue(tensors, found[1])
                if net is not None:
                    net.check_call(entry, witness, result)
                return result
        if random_state is not None:
            random_state.restore()
        return outcome

    def _reject(self, entry: Entry, why: Fallback) -> bool:
        """Retires a trace that the net has caught. True if its writes make it too late for this call."""
        self.variants[entry.mode].retire([entry], entry.prologue, why)
        wrote = any(Effect.WRITES in bsym.effects for bsym in entry.history[-1].bound_symbols)
        if wrote and self._count(why):
            warn(f"this call of {self.name} may be wrong, and later ones run eagerly: {why}", FallbackWarning)
        return wrote

    def _on_miss(self, mode: CallMode, tried: list[Entry], misses: list[Any], args: Any, kwargs: Any) -> Any:
        for prologue, fallback in self.variants[mode].dead_ends:
            if fits(prologue, args, kwargs):
                return fallback
        with self._lock:  # Also for the run, whose writes another thread's rehearsal would undo.
            made_meanwhile = [entry for entry in self.variants[mode].entries if entry not in tried]
            fitting = next((entry for entry in made_meanwhile if fits(entry.prologue, args, kwargs)), None)
            start = time.perf_counter()
            entry = fitting or self._compile(mode, misses, args, kwargs)
            self.descent.seconds.compiling += (ready := time.perf_counter()) - start
            if isinstance(entry, Fallback):
                return entry
            self.counts.cache_hits += fitting is not None
            found = entry.prologue(args, kwargs)
            result = _MISS if type(found) is str else self._run(entry, found, misses, args, kwargs)
            self.descent.seconds.compiled += time.perf_counter() - ready
        if result is not _MISS:
            return result
        changed = found if type(found) is str else misses[-1].subject
        reason = f"its new trace did not fit the very call that made it ({changed})"
        return Fallback(reason, "Avoid that dependence") if entry.recording.places is None else _TO_LEARN

    def _compile(self, mode: CallMode, misses: list[Any], args: Any, kwargs: Any) -> Entry | Fallback:
        variants, settling = self.variants[mode], self.settling
        if objection := settling.objection(mode, misses, self.fallbacks):
            return objection
        self.counts.cache_misses += 1
        try:
            with progress.showing(f"compiling {self.name}"):
                entry = self._record_and_compile(mode, args, kwargs)
        except MeetsIsland as failure:
            self._islands = self._islands or islands.Islands()
            self._islands.reachable = list(map(weakref.ref, failure.reachable))
            self.counts.cache_misses, settling.failures = self.counts.cache_misses - 1, settling.failures + 1
            _forget_frames(failure)
            return _TO_LEARN
        except Untraceable as failure:
            fallback = Fallback(failure.reason, failure.remedy, failure.source, isinstance(failure, Raised))
            if failure.prologue is not None:
                variants.retire((), failure.prologue.python_callable(), fallback)
            settling.failures += not fallback.tentative
            _forget_frames(failure)
            return fallback
        variants.entries = [entry, *variants.entries]
        settling.note_trace(self.name, entry, misses)
        warn_of_unmatched(self.name, entry, is_whole_call=not settling.is_child)
        return entry

    def compile_for(self, args: Any, kwargs: Any) -> Entry:
        """A new trace for this call, which is neither run nor cached. Raises Untraceable."""
        if type(mode := current_mode()) is str:
            raise Untraceable(f"it is called under {mode}")
        with self._lock:
            entry = self._record_and_compile(CallMode(*mode), args, kwargs)
        warn_of_unmatched(self.name, entry, is_whole_call=True)
        return entry

    def _record_and_compile(self, mode: CallMode, args: Any, kwargs: Any) -> Entry:
        try:
            return self._compile_with(self._sizes_seen, mode, args, kwargs)
        except Untraceable as failure:
            if not failure.had_variables:
                raise
            logger.info("sizes stay static, since with symbolic ones %s", failure.reason)
            cause, any_size = (failure.reason, failure.source), failure.prologue
            _forget_frames(failure)
        try:
            return self._compile_with(SizeHistory(dynamic=False), mode, args, kwargs)
        except Untraceable as failure:
            if (failure.reason, failure.source) == cause:  # The sizes are not to blame, so others fail too.
                failure.prologue = any_size or failure.prologue
            raise

    def _compile_with(self, history: SizeHistory, mode: CallMode, args: Any, kwargs: Any) -> Entry:
        recording, net, start = None, Net(self.name), time.perf_counter()
        release_buffers()  # The rehearsal runs torch's operators, which cannot use them.
        try:
            with collector_paused():
                recording = self.rehearse(args, kwargs, net.note, history)
                seconds = time.perf_counter() - start
                entry = compile_recording(recording, mode, self.options, self.log)
        except (InvalidTrace, BudgetError, FallbackWarning):  # A filter can make an error of a warning.
            raise
        except Exception as error:
            logger.debug("compiling failed", exc_info=True)
            reason = f"compiling it raised {type(error).__name__}: {error}"
            failure = Untraceable(reason, "Please report this")
            may_vary = recording is None or bool(recording.sizes.variables)
            failure.had_variables = may_vary and history.dynamic is not False
            raise failure from error
        entry.program.passes.seconds["record"] = seconds
        if recording.places is not None:  # Its rehearsal had only examples of their results.
            islands.connect(entry)
        else:  # A rehearsal would wait for the lock that its call holds.
            entry.net, net.calls = net, self.options.verify if recording.lock is None else 0
        return entry

    def rehearse(self, args: Any, kwargs: Any, on_result: Any, sizes: SizeHistory | None = None) -> Recording:
        """With static sizes, unless their history is given."""
        history, whole = sizes or SizeHistory(dynamic=False), wanted_whole(self.options)
        with assigned(_thread, "nested", []) as nested:
            recording = record(self.__wrapped__, args, kwargs, history, whole, on_result)
        for inner in nested:
            lost = inner.options.lost_under(self.options)
            if lost and self.fallbacks.is_news((inner.name, *lost)):
                what = f"{inner.name} becomes a part of {self.name}, without its own {' and '.join(lost)}"
                warn(f"{what}. Give them to {self.name}, or mark it with tracecomp.disable.", FallbackWarning)
        return recording

    def _run_eagerly(self, why: Fallback, args: Any, kwargs: Any) -> Any:
        fn = self.__wrapped__
        if self._islands is not None:
            fn = functools.partial(self._islands.call_eagerly, fn, why is _TO_LEARN)
        if why is _TO_LEARN:
            return self.descent.run(fn, args, kwargs, descends=False)
        if why.tentative:
            result = self.descent.run(fn, args, kwargs, descends=False)
            self.settling.failures += 1
            is_news = self._count(why)
        else:
            is_news = self._count(why)
            try:
                result = self.descent.run(fn, args, kwargs, why.descends)
            except BaseException:
                self.fallbacks.heard -= {why[:3]} if is_news else set()
                raise
        if is_news:  # Only now is it known what the call has compiled.
            message = f"{self.name} runs eagerly: {self.fallbacks.placed(why)}{self.descent.summary()}"
            warn(message, FallbackWarning)
        return result

    def _count(self, why: Fallback) -> bool:
        is_news = self.fallbacks.add(why)
        self.counts.eager_calls += 1
        return is_news


def _child(options: Options, parent: Descent, call: Callable[..., Any], name: str) -> JittedFunction:
    return JittedFunction(call, dataclasses.replace(options, fallback="warn"), parent=parent, name=name)


def _unbound(jitted: JittedFunction, method: types.MethodType) -> Callable[..., Any]:
    """Schedulers take `optimizer.step` apart, and bind it again on each call."""

    @functools.wraps(method.__func__)
    def function(instance: Any, /, *args: Any, **kwargs: Any) -> Any:
        if instance is method.__self__:
            return jitted(*args, **kwargs)
        return method.__func__(instance, *args, **kwargs)

    return function


def _may_come_from_pack_hook(error: Exception) -> bool:
    """Such an error is the hook's answer, as is checkpoint's early stop, so the call is not tried again."""
    hooks = torch_internals.top_saved_tensor_hooks()
    if hooks is None:
        return False
    code = getattr(hooks[0], "__code__", None)
    return code is None or any(frame.f_code is code for frame, _ in traceback.walk_tb(error.__traceback__))


def _forget_frames(failure: BaseException) -> None:
    """A traceback would keep the rehearsal's frames, and so the caller's tensors, for the cycle collector."""
    logger.debug("the rehearsal gave up", exc_info=failure)
    link: BaseException | None = failure
    while link is not None:
        link.__traceback__, link = None, link.__cause__ or link.__context__
