"""Built-in functions that read Python state by their arguments, where the watcher sees only names in code."""

import functools
import gc
import sys
import threading
import types
import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from tracecomp.ir.proxy import tensors_in
from tracecomp.ir.sizes import is_symbolic, map_symbolic, pin, varies
from tracecomp.tracer.errors import Raised, Untraceable
from tracecomp.tracer.knowledge.of_python import LRU_CACHE
from tracecomp.tracer.knowledge.origins import Origin, origin_of_namespace
from tracecomp.tracer.knowledge.table import InstancesReplaced, Replaced, know
from tracecomp.tracer.watching import objects
from tracecomp.tracer.watching.snapshot import Snapshot
from tracecomp.tracer.watching.substitutes import original_of
from tracecomp.tracer.watching.watcher import OnReturn, Watcher


def _by_name(watcher: Watcher, access: Any, owner: Any, name: Any, /, *more: Any) -> Any:
    if watcher.muted is None and type(name) is str:
        watcher.note_attribute(owner, name)
    return access(owner, name, *more)


def _identity(watcher: Watcher, _id: Any, value: Any) -> int:
    """The number may be kept, or looked up. `copy`, and torch for its tensors, use it only in the call."""
    node = watcher.snapshot.node_of(value)
    if node is not None and watcher.muted is None:
        with watcher.paused():
            origin = origin_of_namespace(sys._getframe(2).f_globals)
            if origin is Origin.USER or (origin is Origin.TORCH and not objects.is_a(value, Tensor)):
                watcher.snapshot.pin(node)
    return id(original_of(value))


def _fetch_again(watcher: Watcher, fetch: Any) -> Any:
    """It hands out an object from the globals of the standard library, which the snapshot does not follow."""
    with watcher.paused():
        return watcher.snapshot.add_result_of(fetch)


def _through_cache(watcher: Watcher, cached: Any, /, *args: Any, **kwargs: Any) -> Any:
    """What an `lru_cache` gives is older than the call, or outlives it."""
    if watcher.muted is not None:
        return cached(*args, **kwargs)
    cache, snapshot = getattr(cached, "__func__", cached), watcher.snapshot
    if snapshot.variables.sizes.variables and _may_skip(watcher, cached, sys._getframe(2), (args, kwargs)):
        result = cached.__wrapped__(*args, **kwargs)
        with watcher.paused():
            if tensors_in(result):
                raise Untraceable(f"{cache.__qualname__} keeps a tensor for each size")
        return result
    with watcher.paused():
        args, values = map_symbolic(pin, (args, tuple(kwargs.values())))
        kwargs, misses = dict(zip(kwargs, values)), cache.cache_info().misses
        if code := getattr(cache.__wrapped__, "__code__", None):
            snapshot.add_closure(cache.__wrapped__)
            watcher.interceptors[code] = functools.partial(_on_miss, watcher, cache)
    watcher.open_caches += 1
    try:
        result = cached(*args, **kwargs)
    finally:
        watcher.open_caches -= 1
    with watcher.paused():
        if objects.is_atom(result):
            lasting = (objects.is_atom(value) or snapshot.node_of(value) for value in (*args, *values))
            if all(lasting) and not tensors_in((args, values)):  # The cache may yet lose the entry.
                ask = functools.partial(cached, *args, **kwargs)
                snapshot.guard_call(ask, result, f"{cache.__qualname__}()")
        elif _holds(cache, result):
            is_new = watcher.filled_cache or cache.cache_info().misses != misses
            if is_new and any(objects.is_a(part, Tensor) for part in _new_parts(snapshot, result)):
                watcher.filled_cache = cache.__qualname__
            elif snapshot.node_of(result) is None:
                _adopt(snapshot, cache, result)
    return result


def _may_skip(watcher: Watcher, cached: Any, caller: types.FrameType, arguments: Any) -> bool:
    """Torch's symbolic sizes cannot be hashed, so code such as einops falls back on the function itself."""
    with watcher.paused():
        names, function = caller.f_code.co_names, cached.__wrapped__
        has_it = "__wrapped__" in names or any(caller.f_globals.get(name) is function for name in names)
        if not (type(cached) is LRU_CACHE and "TypeError" in names and has_it and varies(arguments)):
            return False
        watcher.snapshot.add_closure(function)
        return True


def _on_miss(watcher: Watcher, cache: Any, frame: types.FrameType) -> OnReturn | None:
    """What is raised as the function returns leaves the cache as it was."""
    if frame.f_back is None or frame.f_back.f_code is not _through_cache.__code__:
        return None
    snapshot, before = watcher.snapshot, watcher.snapshot.changes_so_far()

    def check(result: Any) -> None:
        if any(map(is_symbolic, _new_parts(snapshot, result))):
            raise Untraceable(f"it puts a changing number into the cache of {cache.__qualname__}")
        if not objects.same(before, snapshot.changes_so_far()):  # Later calls would not repeat the change.
            reason = f"{cache.__qualname__} changes Python state as it fills its cache"
            raise Raised(reason, "Call it beforehand")

    return check


def _new_parts(snapshot: Snapshot, result: Any) -> Iterator[Any]:
    pending, seen = [result], set()
    for part in pending:
        if id(part) not in seen and not snapshot.node_of(part):
            seen.add(id(part))
            yield part
            if objects.is_plain(type(part)) and not is_symbolic(part):
                pending += gc.get_referents(part)


def _adopt(snapshot: Snapshot, cache: Any, result: Any) -> None:
    source, name = snapshot.source, cache.__qualname__
    fetch = source.call(weakref.ref(result)) if objects.is_a(result, Tensor) else source.constant(result)
    snapshot.guard(f"not {source.call(_holds, source.constant(cache), fetch)}", f"the cache of {name}")
    snapshot.add_root(result, f"{name}()", fetch)


def _holds(cache: Any, result: Any) -> bool:
    """Only the collector's view of a cache shows its results. One with no limit keeps them in a dict."""
    parts = gc.get_referents(cache)
    if cache.cache_parameters()["maxsize"] is None:
        parts = gc.get_referents(*(part for part in parts if type(part) is dict and part is not vars(cache)))
    return id(result) in map(id, parts)


know(Replaced(_by_name), getattr, hasattr, setattr, delattr)
know(Replaced(_identity), id)
know(Replaced(_fetch_again), threading.current_thread, threading.main_thread)
know(InstancesReplaced(_through_cache), LRU_CACHE)
