"""Runs each island once in each call, however often the call starts again.

A call keeps a log of the islands that it has run. When a guard after one fails, Python's state is put back,
and the next trace, or else eager mode, takes each island's result and effects from the log.
"""

import builtins
import contextlib
import functools
import inspect
import logging
import threading
import types
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tracecomp import torch_internals
from tracecomp.ir.proxy import map_leaves, tensors_in
from tracecomp.ops.prims import GuardFailed
from tracecomp.runtime import descent
from tracecomp.runtime.contexts import assigned
from tracecomp.runtime.pipeline import Entry
from tracecomp.torch_internals import catalogue
from tracecomp.tracer import is_recording
from tracecomp.tracer.islands import Example, Island, form_of, this_thread
from tracecomp.tracer.knowledge import Prepared, know, once_loaded
from tracecomp.tracer.modes import RandomState
from tracecomp.tracer.watching import kinds, objects, substitutes

_log_is = functools.partial(assigned, this_thread, "log")


def disable(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a function that Python runs once for each call, while the code around it is compiled."""
    if isinstance(fn, type) or not callable(fn):
        raise TypeError(f"disable takes a function or a method, such as a module's forward, not {fn!r}")
    name = getattr(fn, "__name__", type(fn).__name__)

    @functools.wraps(fn, updated=())
    def island(*args: Any, **kwargs: Any) -> Any:
        watcher, log = substitutes.watching(), getattr(this_thread, "log", None)
        if watcher is not None:
            with watcher.paused():
                key = _key_of(substitutes.original_of(fn))
            return watcher.islands.record(key, name, fn, args, kwargs)
        if log is not None and log.is_eager and not is_recording():
            return log.run_eagerly(fn, args, kwargs)
        with descent.suspended():
            return fn(*args, **kwargs)

    return island


def _key_of(fn: Any) -> Any:
    return getattr(inspect.unwrap(fn), "__code__", type(fn))


def _adopt(wrapper: types.FunctionType) -> None:
    """Puts our mark inside that of `torch.compiler.disable`, unless torch has marked its own function."""
    cell = dict(zip(wrapper.__code__.co_freevars, wrapper.__closure__ or ()))["fn"]
    fn = cell.cell_contents
    if not kinds.is_library(getattr(fn, "__globals__", {})):
        cell.cell_contents = disable(fn)


@once_loaded(catalogue.DYNAMO)
def _know_torchs_mark(dynamo: Any) -> None:
    know(Prepared(_adopt), *(dynamo.disable(lambda: None, recursive).__code__ for recursive in (True, False)))


class Disturbed(Exception):
    """An island has changed something that the trace relies on, so eager mode has to finish the call."""


class CannotRestart(RuntimeError):
    """Starting the call again would read a tensor that an island has written to since."""


@dataclass
class _Visit:
    """One run of an island."""

    key: Any
    fn: Any
    arguments: Any
    result: Any = None
    error: Exception | None = None
    stores: list[Callable[[], None]] = field(default_factory=list)  # They repeat what a restart has undone.
    changed: set[int] = field(default_factory=set)  # the ids of the call's own objects that it has changed


class Islands:
    """What one jitted function has learnt about its islands."""

    def __init__(self) -> None:
        self.examples = defaultdict[Any, list[Example]](list)  # for each time that a call comes to the island
        self.writes = defaultdict[Any, set[int]](set)  # the ids of the tensors that it writes to
        self.reachable: list[Callable[[], Any]] = []  # the tensors that it might

    def has_log(self) -> bool:
        log = getattr(this_thread, "log", None)
        return log is not None and log.owner is self and not log.is_eager

    def call_with_log(self, jitted: Any, args: Any, kwargs: Any) -> Any:
        if getattr(this_thread, "log", None) is not None:  # It is a part of a call that keeps one.
            return jitted.__wrapped__(*args, **kwargs)
        with _log_is(_Log(self)):
            return jitted(*args, **kwargs)

    def call_eagerly(self, fn: Callable[..., Any], learns: bool, /, *args: Any, **kwargs: Any) -> Any:
        log = getattr(this_thread, "log", None) or _Log(self)
        if log.is_eager:
            return fn(*args, **kwargs)
        log.is_eager = True
        with _log_is(log if learns or log.visits else None), log.from_the_start():
            return fn(*args, **kwargs)


def connect(entry: Entry) -> None:
    """Lets the islands of a new trace reach their call's log, and the objects that its prologue fetches."""
    prologue, run, places, generators = entry.prologue, entry.run, entry.recording.places, entry.rewinds

    def fetch(args: Any, kwargs: Any) -> Any:
        found = prologue(args, kwargs)
        if type(found) is not str and (log := getattr(this_thread, "log", None)):
            log.fetched = found[1]
        return found

    entry.prologue = fetch
    entry.run = lambda *tensors: this_thread.log.run_trace(places, generators, run, tensors)


class _Log:
    def __init__(self, owner: Islands) -> None:
        self.owner, self.is_eager = owner, False
        self.visits: list[_Visit] = []
        self.fetched: Any = ()
        self._position, self._has_spoken, self._writer = 0, False, ""
        self._silence = contextlib.ExitStack()

    def example_for(self, key: Any, position: int, turn: int) -> Example | None:
        if self.is_eager:  # The rehearsal is that of a function which this call uses.
            return None
        if visit := self._visit_at(position, key):
            with torch_internals.dispatch_modes_disabled():
                return Example(visit.result, tensors_in(visit.arguments), is_exact=True)
        examples = self.owner.examples[key]
        return examples[min(turn, len(examples) - 1)] if examples else None

    def _visit_at(self, position: int, key: Any) -> _Visit | None:
        return next((visit for visit in self.visits[position : position + 1] if visit.key is key), None)

    @contextlib.contextmanager
    def from_the_start(self) -> Iterator[None]:
        """The messages before the last island that has run have been given."""
        self._position = 0
        with self._silence:
            if self._has_spoken:
                self._silence.enter_context(_silenced())
            yield

    def _take(self, fn: Any, arguments: Any) -> _Visit | None:
        """The next visit, if the island has run already. Then its effects are put in place again."""
        visit = self._visit_at(self._position, _key_of(fn))
        self._position += 1
        if visit is None or self._position == len(self.visits):
            self._silence.close()
        if visit is not None and visit.changed:
            _carry_over((visit.fn, visit.arguments), (fn, arguments), visit.changed)
        for store in () if visit is None else visit.stores:
            store()
        return visit

    def _run(self, fn: Any, args: Any, kwargs: Any) -> _Visit:
        visit = _Visit(_key_of(fn), fn, (args, kwargs))
        self.visits[self._position - 1 :] = [visit]
        try:
            with _log_is(None), descent.suspended():
                visit.result = fn(*args, **kwargs)
        except Exception as error:
            visit.error = error
        return visit

    def run_eagerly(self, fn: Any, args: Any, kwargs: Any) -> Any:
        visit, given = self._take(fn, (args, kwargs)), tensors_in((args, kwargs))
        if visit is None:
            written = _watching_writes([t for ref in self.owner.reachable if (t := ref()) is not None])
            visit = self._run(fn, args, kwargs)
            self.owner.writes[visit.key] |= written()
        if visit.error is not None:
            raise visit.error
        turn = sum(earlier.key is visit.key for earlier in self.visits[: self._position - 1])
        example = Example(visit.result, tensors_in(visit.arguments), is_exact=False)
        self.owner.examples[visit.key][turn : turn + 1] = [example]
        twins = {id(old): new for old, new in zip(tensors_in(visit.arguments), given) if old is not new}
        if any(id(tensor) in twins for tensor in tensors_in(visit.result)):
            return map_leaves(Tensor, lambda tensor: twins.get(id(tensor), tensor), visit.result)
        return visit.result

    def run_trace(self, places: Any, generators: Any, run: Callable[..., Any], tensors: Sequence[Any]) -> Any:
        fetched = self.fetched
        self._running = places, fetched, generators
        self._at_start = places.read(fetched)
        try:
            with self.from_the_start():
                return run(*tensors)
        except Exception as error:
            if self._writer:
                reason = f"the disabled {self._writer} has written to a tensor that the call had used"
                raise CannotRestart(f"the call has to start again ({error}), but {reason}") from error
            for store in places.stores(fetched, places.read(fetched), self._at_start).values():
                store()
            raise

    def run_step(self, island: Island, tensors: Sequence[Tensor]) -> list[Any]:
        """Returns the tensors and numbers in the island's result."""
        places, fetched, generators = self._running
        fn, args, kwargs, made = island.prepare(tensors[: island.tensors], fetched)
        self._has_spoken |= island.has_messages
        visit = self._take(fn, (args, kwargs))
        if visit is None:
            made, before = [*made, *tensors[: island.tensors]], places.read(fetched)
            contents, written = list(map(_content, made)), _watching_writes([fetched[n] for n in island.read])
            new_values = zip((fetched[place] for place in island.written), tensors[island.tensors :])
            with _as_in_the_call(island, new_values):
                visit = self._run(fn, args, kwargs)
            after = places.read(fetched)
            changed = places.stores(fetched, before, after)
            self._writer = island.name if written() else self._writer
            visit.changed = {id(x) for x, old in zip(made, contents) if not objects.same(old, _content(x))}
            if visit.changed:  # It may have reached them through what the call has stored.
                changed = places.stores(fetched, self._at_start, after) | changed
            visit.stores = [*changed.values(), RandomState(generators).restore]
            paths = (places.paths[place] for place in changed)
            subject = "its arguments" if visit.changed else next(filter(None, paths), None)
            if subject and visit.error is None:
                raise Disturbed(f"the disabled {island.name} changes {subject}, which it uses as well")
        if visit.error is not None:
            raise RuntimeError(f"{island.name} raised {visit.error!r}")
        leaves: list[Any] = []
        if form_of(visit.result, tensors_in(visit.arguments), leaves) != island.form:
            raise GuardFailed(f"the result of {island.name} no longer has the form that it had")
        return leaves


def _watching_writes(tensors: Sequence[Tensor]) -> Callable[[], set[int]]:
    """The function returned gives the ids of those that have been written to since."""
    versions = [(tensor, torch_internals.version_of(tensor)) for tensor in tensors]
    return lambda: {id(tensor) for tensor, old in versions if torch_internals.version_of(tensor) != old}


def _content(value: Any) -> tuple[Any, ...]:
    if isinstance(value, Tensor):
        return (torch_internals.version_of(value),)
    if isinstance(value, tuple):
        return tuple(value)
    items = objects.items_of(value) if objects.container_base(type(value)) else ()
    slots = map(objects.DescriptorFields(value).get, objects.slots_of(type(value)).values())
    closure = value.__closure__ if type(value) is types.FunctionType else None
    return items, objects.items_of(objects.instance_dict(value) or {}), tuple(slots), closure


def _carry_over(logged: Any, fresh: Any, changed: set[int]) -> None:
    """Changes the objects that the call has made again, as the island has changed those that it was given."""
    pairs, seen = [(logged, fresh)], set()
    for old, new in pairs:
        if old is new or type(old) is not type(new) or id(old) in seen or objects.is_atom(old):
            continue
        seen.add(id(old))
        pairs += zip(content := _content(old), _content(new))
        if id(old) in changed and isinstance(old, Tensor):
            new.copy_(old)
        elif id(old) in changed:
            for target, items in zip((new, objects.instance_dict(new)), content):
                if objects.container_base(type(target)):
                    objects.refill(target, items)
            for slot, value in zip(objects.slots_of(type(new)).values(), content[2]):
                objects.DescriptorFields(new).set(slot, value)


@contextlib.contextmanager
def _as_in_the_call(island: Island, new_values: Any) -> Iterator[None]:
    """A trace runs in its own modes, and makes its writes last."""
    with contextlib.ExitStack() as stack:
        for tensor, value in new_values:
            stack.enter_context(assigned(tensor, "data", value))
        if island.inference_mode != torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(island.inference_mode))
        for switch, value in island.modes.items():
            if (before := switch.get()) != value:
                stack.callback(torch.clear_autocast_cache)
                stack.callback(switch.put, before)
                switch.put(value)
        yield


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """For this thread only."""
    silent = [threading.get_ident()]

    def unless_silent(speak: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: None if threading.get_ident() in silent else speak(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        stack.callback(silent.clear)
        for owner, name in ((builtins, "print"), (logging.Logger, "handle"), (warnings, "showwarning")):
            stack.enter_context(assigned(owner, name, unless_silent(getattr(owner, name))))
        yield
