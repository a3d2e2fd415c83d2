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
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from tracecomp import torch_internals
from tracecomp.collector import collector_paused
from tracecomp.executors.base import ClaimLog, logger
from tracecomp.executors.foreign import is_users_mistake
from tracecomp.ir import Effect, InvalidTrace, SourceLine
from tracecomp.ops.prims import GuardFailed
from tracecomp.runtime import islands, progress, switch
from tracecomp.runtime.call_mode import CallMode, current_mode
from tracecomp.runtime.descent import Descent
from tracecomp.runtime.extensions import wanted_whole, warn_of_unmatched
from tracecomp.runtime.net import Net, Spots
from tracecomp.runtime.options import Options
from tracecomp.runtime.pipeline import Entry, compile_recording
from tracecomp.runtime.settling import unsettled
from tracecomp.runtime.shortfalls import (
    RETRACES_TO_WARN,
    CompileError,
    Fallback,
    FallbackWarning,
    Retrace,
    RetraceWarning,
    warn,
)
from tracecomp.tracer import Raised, Recording, Untraceable, is_recording, record
from tracecomp.tracer.dynamic import SizeHistory
from tracecomp.tracer.errors import MeetsIsland
from tracecomp.tracer.modes import RandomState
from tracecomp.transforms.stages import BudgetError

MAX_TRACES = 64
MAX_TRACES_FOR_VALUES = 12  # with equal guards on everything but the values in tensors
MAX_FAILED_REHEARSALS = 16

_MISS: Any = object()
_TO_LEARN = Fallback("its islands have to show what they return", "")  # The user need not hear of it.
_thread = threading.local()


@dataclass
class Stats:
    calls: int = 0
    cache_hits: int = 0
    cache_misses: int = 0  # calls that were recorded
    eager_calls: int = 0
    kernels_built: int = 0


@dataclass
class Variants:
    """All that is known about calls in one mode. Lists are replaced, never changed, as threads share them."""

    entries: list[Entry] = field(default_factory=list)  # most recently used first
    dead_ends: list[tuple[Callable[..., Any], Fallback]] = field(default_factory=list)  # with their prologues


class _Miss(NamedTuple):
    entry: Entry
    subject: str
    by_value: bool  # It passed the prologue, and then a guard on data failed.


class JittedFunction:
    def __init__(self, fn: Callable[..., Any], options: Options, root: Any = None) -> None:
        """`root` is the module whose forward `fn` is."""
        functools.update_wrapper(self, fn, updated=())
        self.__wrapped__, self.options = fn, options
        self.name: str = getattr(fn, "__qualname__", type(fn).__name__)
        self.reduce: Callable[[], Any] | None = None  # for pickle, if something else owns this function
        # The modules that it descends into share these three.
        self.log, self._warned = ClaimLog(), set[Any]()
        self.descent = Descent(functools.partial(_child, options, self.log, self._warned), root)
        self.counts = Stats()
        self.variants: dict[Any, Variants] = {}
        self.last_entry: Entry | None = None
        self.retraces: list[Retrace] = []  # one for each trace after the first
        self.fallbacks: dict[Fallback, int] = {}  # with the number of calls
        self._traces = self._failures = 0
        self._islands: islands.Islands | None = None  # once it has met one
        # A budget is a promise about bytes, which only static sizes can keep.
        self._sizes_seen = SizeHistory(options.dynamic if options.memory_budget is None else False)
        self._lock = threading.RLock()

    @property
    def _is_child(self) -> bool:
        return type(self.descent) is weakref.ProxyType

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
            holder = functools.reduce(
                lambda o, n: getattr(o, n, None),
                fn.__qualname__.split(".")[1:],
                fn.__globals__.get(fn.__qualname__.split(".")[0]),
            )
            if holder is self:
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
                misses.append(_Miss(entry, found, False))
                continue
            result = self._run(entry, found, misses, args, kwargs)
            if type(result) is Fallback:
                return self._run_eagerly(result, args, kwargs)
            if result is not _MISS:
                self.counts.cache_hits += 1
                self.descent.seconds.compiled += time.perf_counter() - start
                if misses:
                    variants.entries = [entry, *(other for other in variants.entries if other is not entry)]
                return result
        if switch.is_off():  # The environment is too slow to read on a hit.
            self.counts.calls -= 1
            return self.__wrapped__(*args, **kwargs)
        outcome = self._on_miss(variants, entries, CallMode(*mode), misses, args, kwargs)
        if type(outcome) is Fallback:
            return self._run_eagerly(outcome, args, kwargs)
        return outcome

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
            misses.append(_Miss(entry, found, False))
            return _MISS
        net = entry.net
        witness = net and net.rehearse(functools.partial(self._record, SizeHistory(False), args, kwargs))
        random_state = None if entry.rewinds is None else RandomState(entry.rewinds)
        started = entry.progress and entry.progress(found[0])
        try:
            tensors = entry.run(*found[0])
        except GuardFailed as failure:
            if entry.progress and entry.progress(found[0]) != started:
                raise RuntimeError(f"{self.name} cannot restart after a collective, but {failure}") from None
            misses.append(_Miss(entry, str(failure), True))
            outcome = _MISS
        except islands.CannotRestart:
            raise
        except islands.Disturbed as failure:
            self._retire(entry, outcome := Fallback(str(failure), "Return the new value from it"))
        except Exception as error:
            too_late = entry.progress and entry.progress(found[0]) != started
            if too_late or is_users_mistake(error) or _may_come_from_pack_hook(error):
                raise
            logger.debug("a compiled call raised", exc_info=True)
            outcome = Fallback(
                f"its trace raised {type(error).__name__}: {error}", "Check the inputs", None, True
            )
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

    def _retire(self, entry: Entry, why: Fallback) -> None:
        for variants in self.variants.values():
            if any(entry is other for other in variants.entries):
                variants.entries = [other for other in variants.entries if other is not entry]
                variants.dead_ends = [*variants.dead_ends, (entry.prologue, why)]

    def _reject(self, entry: Entry, why: Fallback) -> bool:
        """Retires a trace that the net has caught. True if its writes make it too late for this call."""
        self._retire(entry, why)
        wrote = any(Effect.WRITES in bsym.effects for bsym in entry.history[-1].bound_symbols)
        if wrote and self._count(why):
            warn(f"this call of {self.name} may be wrong, and later ones run eagerly: {why}", FallbackWarning)
        return wrote

    def _on_miss(
        self,
        variants: Variants,
        tried: list[Entry],
        mode: CallMode,
        misses: list[Any],
        args: Any,
        kwargs: Any,
    ) -> Any:
        for prologue, fallback in variants.dead_ends:
            if _passes(prologue, args, kwargs):
                return fallback
        with self._lock:  # Also for the run, whose writes another thread's rehearsal would undo.
            known = set(map(id, tried))
            made_meanwhile = [entry for entry in variants.entries if id(entry) not in known]
            fitting = next((entry for entry in made_meanwhile if _passes(entry.prologue, args, kwargs)), None)
            start = time.perf_counter()
            entry = fitting or self._compile(variants, mode, misses, args, kwargs)
            self.descent.seconds.compiling += (ready := time.perf_counter()) - start
            if isinstance(entry, Fallback):
                return entry
            self.counts.cache_hits += fitting is not None
            found = entry.prologue(args, kwargs)
            result = _MISS if type(found) is str else self._run(entry, found, misses, args, kwargs)
            self.descent.seconds.compiled += time.perf_counter() - ready
        if result is _MISS and entry.recording.places is not None:
            return _TO_LEARN
        if result is _MISS:
            changed = found if type(found) is str else misses[-1].subject
            return Fallback(
                f"its new trace did not fit the very call that made it ({changed})", "Avoid that dependence"
            )
        return result

    def _compile(
        self, variants: Variants, mode: CallMode, misses: list[Any], args: Any, kwargs: Any
    ) -> Entry | Fallback:
        by_value = [miss.entry for miss in misses if miss.by_value]
        nearest = max(misses, key=lambda miss: miss.by_value, default=None)
        if nearest and len(by_value) >= MAX_TRACES_FOR_VALUES:
            reason = f"it keeps reading new values out of tensors: {nearest.subject}"
            fallback = Fallback(reason, "Keep them in tensors")
            variants.entries = [entry for entry in variants.entries if all(entry is not e for e in by_value)]
            variants.dead_ends = [*variants.dead_ends, (by_value[0].prologue, fallback)]
            return fallback
        if self._traces >= MAX_TRACES:
            return Fallback(
                f"it has {MAX_TRACES} traces already, and none fits", "See explain() for what keeps changing"
            )
        # A checkpoint must find its block run in the same way both times.
        if not mode.saved_tensor_hooks and (waiting := unsettled(self, self._is_child)):
            return waiting
        if self._failures >= MAX_FAILED_REHEARSALS:
            return next(reversed(self.fallbacks), Fallback("recording it keeps failing", "See explain()"))
        self.counts.cache_misses += 1
        try:
            with progress.showing(f"compiling {self.name}"):
                entry = self._record_and_compile(mode, args, kwargs)
        except MeetsIsland as failure:
            self._islands = self._islands or islands.Islands()
            self._islands.expect_writes_to(failure.reachable)
            self.counts.cache_misses, self._failures = self.counts.cache_misses - 1, self._failures + 1
            _forget_frames(failure)
            return _TO_LEARN
        except Untraceable as failure:
            fallback = Fallback(failure.reason, failure.remedy, failure.source, isinstance(failure, Raised))
            if failure.prologue is not None:
                variants.dead_ends = [*variants.dead_ends, (failure.prologue.python_callable(), fallback)]
            self._failures += not fallback.tentative
            _forget_frames(failure)
            return fallback
        self._traces += 1
        variants.entries = [entry, *variants.entries]
        warn_of_unmatched(self.name, entry, not self._is_child)
        if self._traces > 1:
            self._note_retrace(_retrace(nearest, entry))
        return entry

    def compile_for(self, args: Any, kwargs: Any) -> Entry:
        """A new trace for this call, which is neither run nor cached. Raises Untraceable."""
        if type(mode := current_mode()) is str:
            raise Untraceable(f"it is called under {mode}")
        with self._lock:
            entry = self._record_and_compile(CallMode(*mode), args, kwargs)
        warn_of_unmatched(self.name, entry, is_whole_call=True)
        return entry

    def _note_retrace(self, retrace: Retrace) -> None:
        self.retraces.append(retrace)
        if sum(each.subject == retrace.subject for each in self.retraces) == RETRACES_TO_WARN:
            advice = retrace.advice(self.__wrapped__)
            warn(f"{self.name} has been compiled {self._traces} times, since {advice}", RetraceWarning)

    def _warn_of_lost_options(self, nested: list["JittedFunction"]) -> None:
        for inner in dict.fromkeys(nested):
            lost = inner.options.lost_under(self.options)
            if lost and (key := (inner.name, *lost)) not in self._warned:
                self._warned.add(key)
                what = f"{inner.name} becomes a part of {self.name}, without its own {' and '.join(lost)}"
                warn(f"{what}. Give them to {self.name}, or mark it with tracecomp.disable.", FallbackWarning)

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

    @collector_paused()
    def _compile_with(self, history: SizeHistory, mode: CallMode, args: Any, kwargs: Any) -> Entry:
        recording, spots = None, Spots()
        try:
            start = time.perf_counter()
            recording = self._record(history, args, kwargs, spots.note)
            seconds = time.perf_counter() - start
            entry = compile_recording(recording, mode, self.options, self.log)
        except (InvalidTrace, BudgetError):
            raise
        except Exception as error:
            logger.debug("compiling failed", exc_info=True)
            failure = Untraceable(
                f"compiling it raised {type(error).__name__}: {error}", "Please report this"
            )
            failure.had_variables = history.dynamic is not False and (
                not recording or bool(recording.sizes.variables)
            )
            raise failure from error
        entry.program.passes.seconds["record"] = seconds
        if recording.places is not None:  # Its rehearsal had only examples of their results.
            islands.connect(entry)
        else:  # A rehearsal would wait for the lock that its call holds.
            entry.net = Net(self.name, spots, self.options.verify if recording.lock is None else 0)
        return entry

    def _record(self, history: SizeHistory, args: Any, kwargs: Any, on_result: Any) -> Recording:
        nested = _thread.nested = []
        try:
            whole = wanted_whole(self.options)
            recording = record(self.__wrapped__, args, kwargs, history, whole, on_result)
        finally:
            _thread.nested = []
        self._warn_of_lost_options(nested)
        return recording

    def _run_eagerly(self, fallback: Fallback, args: Any, kwargs: Any) -> Any:
        fn = self.__wrapped__
        if self._islands is not None:
            fn = functools.partial(self._islands.call_eagerly, fn, fallback is _TO_LEARN)
        if fallback is _TO_LEARN:
            return self.descent.run(fn, args, kwargs, descends=False)
        if fallback.tentative:
            result = self.descent.run(fn, args, kwargs, descends=False)
            self._failures += 1
            is_news = self._count(fallback)
        else:
            is_news = self._count(fallback)
            try:
                result = self.descent.run(fn, args, kwargs, fallback.descends)
            except BaseException:
                self._warned -= {fallback[:3]} if is_news else set()
                raise
        if is_news:  # Only now is it known what the call has compiled.
            message = f"{self.name} runs eagerly: {self._placed(fallback)}{self.descent.summary()}"
            warn(message, FallbackWarning)
        return result

    def _placed(self, fallback: Fallback) -> Fallback:
        code = getattr(self, "__code__", None)
        source = fallback.source or (code and SourceLine(code.co_filename, code.co_firstlineno))
        return Fallback(fallback.reason, fallback.remedy, source)

    def _count(self, fallback: Fallback) -> bool:
        """Whether the user has yet to hear of it. A child that fails for its parent's reason is no news."""
        if self.options.fallback == "error":
            raise CompileError(f"{self.name} cannot be compiled: {self._placed(fallback)}")
        self.counts.eager_calls += 1
        placed = self._placed(fallback)
        self.fallbacks[placed] = self.fallbacks.get(placed, 0) + 1
        is_news = fallback[:3] not in self._warned
        self._warned.add(fallback[:3])
        return is_news


def _child(
    options: Options, log: ClaimLog, warned: set[Any], descent: Descent, call: Callable[..., Any], name: str
) -> JittedFunction:
    child = JittedFunction(call, dataclasses.replace(options, fallback="warn"))
    child.name, child.log, child._warned, child.descent = name, log, warned, weakref.proxy(descent)
    return child


def _unbound(jitted: JittedFunction, method: types.MethodType) -> Callable[..., Any]:
    """Schedulers take `optimizer.step` apart, and bind it again on each call."""

    @functools.wraps(method.__func__)
    def function(instance: Any, /, *args: Any, **kwargs: Any) -> Any:
        if instance is method.__self__:
            return jitted(*args, **kwargs)
        return method.__func__(instance, *args, **kwargs)

    return function


def _retrace(miss: _Miss | None, new: Entry) -> Retrace:
    if miss is None:
        return Retrace("modes", "torch's modes changed")
    if miss.by_value:  # The text ends with the value, which is another each time.
        return Retrace(miss.subject.partition(" no longer ")[0], miss.subject)
    values = [e.recording.seen.get(miss.subject, _MISS) for e in (miss.entry, new)]
    known = all(value is not _MISS for value in values)
    return Retrace(miss.subject.rpartition(", for ")[2], f"{miss.subject} changed", values if known else ())


def _passes(prologue: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    try:
        return type(prologue(args, kwargs)) is not str
    except Exception:
        return False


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
