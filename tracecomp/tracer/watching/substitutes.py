"""Substitutes for functions written in C, whose calls give no event or hide their arguments.

The snapshot puts one wherever the call can find such a function, and takes it out again afterwards. To other
threads, and to our own code, a substitute only passes the call on.
"""

import functools
import operator
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

from tracecomp.tracer.errors import Untraceable
from tracecomp.tracer.knowledge.table import InstancesReplaced, Replaced, known
from tracecomp.tracer.watching import kinds

this_thread = threading.local()  # has `watcher` while it rehearses
_PLAIN = {type(None), bool, int, float, str, tuple, list, dict, set, types.ModuleType}


def watching() -> Any:
    """The watcher, if the code that is running is a part of the program that it follows."""
    watcher = getattr(this_thread, "watcher", None)
    return watcher if watcher and watcher.follows_the_program and sys.getprofile() is not None else None


class Substitute:
    __slots__ = ("_by", "_original")
    _by: Callable[..., Any]
    _original: Any

    def __init__(self, original: Any, by: Callable[..., Any] | None) -> None:
        object.__setattr__(self, "_original", original)
        object.__setattr__(self, "_by", by or refuse)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (watcher := watching()) is None:
            return self._original(*args, **kwargs)
        return self._by(watcher, self._original, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return substitute_for(getattr(self._original, name))

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._original, name, value)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        binds = instance is not None and hasattr(type(self._original), "__get__")
        return types.MethodType(self, instance) if binds and not hasattr(self._original, "__self__") else self

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._original)

    def __instancecheck__(self, value: Any) -> bool:
        return isinstance(value, self._original)

    def __subclasscheck__(self, kind: type) -> bool:
        return issubclass(kind, self._original)

    def __eq__(self, other: object) -> bool:
        return bool(self._original == original_of(other))

    def __hash__(self) -> int:
        return hash(self._original)

    def __repr__(self) -> str:
        return repr(self._original)


def substitute_for(value: Any) -> Any:
    """`value` itself, if it needs none."""
    kind = type(value)
    if kind in _PLAIN or kind is Substitute:
        return value
    if row := known(InstancesReplaced, type(value.__func__) if kind is types.MethodType else kind):
        return Substitute(value, row.by)
    if replaced := known(Replaced, value):
        return Substitute(value, replaced.by)
    if kind in (property, staticmethod, classmethod, functools.partial):
        return _rewrapped(value)
    return Substitute(value, refuse) if kinds.is_unknown_callable(value) else value


def _rewrapped(wrapper: Any) -> Any:
    kind = type(wrapper)
    first = getattr(wrapper, kinds.PARTS[kind][0])
    parts = (first, *wrapper.args) if kind is functools.partial else (first,)
    shown = [substitute_for(part) for part in parts]
    if all(map(operator.is_, shown, parts)):
        return wrapper
    return wrapper.getter(*shown) if kind is property else kind(*shown, **getattr(wrapper, "keywords", {}))


def original_of(value: Any) -> Any:
    return value._original if type(value) is Substitute else value


def differs(found: Any, original: Any) -> bool:
    """For guards. Another thread may be rehearsing, and a method is a new object each time it is bound."""
    found = original_of(found)
    is_method = type(found) in (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
    return found is not original and not (is_method and found == original)


def shadows(namespace: dict[str, Any], names: set[str]) -> bool:
    """For guards: whether the program, and not a rehearsal, has given one of these names a value."""
    return any(type(namespace[name]) is not Substitute for name in names if name in namespace)


def refuse(watcher: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    if watcher.trusts_caller():
        return original(*args, **kwargs)
    with watcher.paused():
        raise cannot_repeat(original)


def cannot_repeat(fn: Any) -> Untraceable:
    remedy = "Move it out of the jitted function, or into one marked with tracecomp.disable"
    return Untraceable(f"it calls {kinds.name_of(fn)}, which a trace cannot repeat", remedy)
