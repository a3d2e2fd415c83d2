"""While a call runs eagerly, the modules that it calls are compiled one by one, at any depth."""

import collections
import functools
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from tracecomp import torch_internals
from tracecomp.executors.base import ClaimLog
from tracecomp.runtime.contexts import assigned
from tracecomp.runtime.settling import CALLS_BEFORE_JUDGING
from tracecomp.tracer import is_recording

_thread = threading.local()
suspended = functools.partial(assigned, _thread, "active", None)  # Inside, modules run eagerly.


@dataclass(slots=True)
class Seconds:
    """Where the calls of a function, and of the modules under it, have spent their time."""

    compiled: float = 0.0
    eager: float = 0.0
    compiling: float = 0.0

    @property
    def total(self) -> float:
        return self.compiled + self.eager + self.compiling


class Descent:
    """The compiled children of one jitted function. The modules themselves are left as they are."""

    def __init__(self, compile_child: Callable[..., Any], root: Any) -> None:
        self.seconds, self.log, self.heard = Seconds(), ClaimLog(), set[Any]()  # shared with the children
        self.children: dict[int, Any] = {}  # by the id of a module that is alive
        self._compile_child, self._root = compile_child, root
        self._made_for_one_call: set[type] = set()

    def run(self, fn: Callable[..., Any], args: Any, kwargs: Any, descends: bool = True) -> Any:
        """Calls `fn` eagerly."""
        seconds, outer = self.seconds, getattr(_thread, "active", None)
        start = time.perf_counter() - seconds.total  # What the children add meanwhile is theirs.
        _thread.active = (self, torch_internals.top_saved_tensor_hooks()) if descends else None
        if redirects := descends and outer is None:
            _REDIRECT.count(1)
        try:
            return fn(*args, **kwargs)
        finally:
            if redirects:
                _REDIRECT.count(-1)
            _thread.active = outer
            seconds.eager += time.perf_counter() - seconds.total - start

    def call_of(self, module: nn.Module) -> Any:
        child = self.children.get(id(module))
        if child is None and type(module) not in self._made_for_one_call:
            forget = functools.partial(_forget, weakref.ref(self), id(module), type(module))
            call = functools.partial(_call_with_hooks, weakref.ref(module, forget))
            child = self.children[id(module)] = self._compile_child(self, call, self._name_of(module))
        if child is None or child.counts.calls < CALLS_BEFORE_JUDGING:
            return child
        # A checkpoint must find its block run in the same way both times.
        is_direct = child.settling.is_trivial and torch_internals.top_saved_tensor_hooks() is None
        return functools.partial(_call_directly, module) if is_direct else child

    def summary(self) -> str:
        """What runs compiled, for a warning."""
        names = [child.name for child in list(self.children.values()) if child.last_entry is not None]
        kinds = collections.Counter(name.rpartition("(")[2].rstrip(")") for name in names)
        listed = names if len(names) <= 4 else [f"{count} {kind}" for kind, count in kinds.most_common(6)]
        return f" These modules still run compiled: {', '.join(listed)}." if names else ""

    def _name_of(self, module: nn.Module) -> str:
        named = self._root.named_modules() if isinstance(self._root, nn.Module) else ()
        path = next((name for name, child in named if child is module), "")
        return f"{path} ({type(module).__name__})" if path else type(module).__name__


def _call_with_hooks(module: Callable[[], Any], /, *args: Any, **kwargs: Any) -> Any:
    return torch_internals.call_module(module(), *args, **kwargs)


def _call_directly(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    with suspended():
        return torch_internals.call_module(module, *args, **kwargs)


def _forget(owner: Callable[[], Descent | None], key: int, kind: type, _module: Any) -> None:
    """A class whose instances die young, as in `nn.ReLU()(x)`, would be compiled anew for every call."""
    descent = owner()
    if descent is not None and (child := descent.children.pop(key, None)) and child.counts.calls <= 2:
        descent._made_for_one_call.add(kind)


class _Redirect:
    """Stands where torch looks for a module's compiled call, while any thread descends."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0

    def __get__(self, module: Any, _cls: type) -> Any:
        active = None if module is None or is_recording() else getattr(_thread, "active", None)
        if active is None or hasattr(type(module), "_tracecomp"):  # A jitted module looks after itself.
            return None
        # A checkpoint that began inside the call runs its block again in backward, with no descent.
        descent, hooks = active
        same_way = torch_internals.top_saved_tensor_hooks() == hooks and not torch_internals.in_a_function()
        return descent.call_of(module) if same_way else None

    def count(self, change: int) -> None:
        with self._lock:
            self._users += change
            torch_internals.redirect_module_calls(self if self._users else None)


_REDIRECT = _Redirect()
