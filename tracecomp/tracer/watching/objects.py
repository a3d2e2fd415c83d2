"""Looks inside Python objects without running any of their code."""

import collections
import contextvars
import functools
import itertools
import struct
import sys
import threading
import types
from operator import is_
from typing import Any

import torch

from tracecomp.tracer.knowledge import origins

MISSING: Any = type("Missing", (), {"__repr__": lambda self: "<missing>"})()

_ATOMS = {
    *(type(None), type(Ellipsis), type(NotImplemented), bool, int, float, complex, str, bytes, range),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size),
}
_CONTAINERS = (collections.OrderedDict, dict, list, set, collections.deque)
_PLAIN_BASES = {object, types.SimpleNamespace, threading.local, dict, list, tuple, set, frozenset}
_PLAIN_BASES |= {collections.deque, collections.defaultdict, functools.partial}


def is_a(value: Any, kinds: type | tuple[type, ...]) -> bool:
    """`isinstance` asks for `__class__`, and so would run a proxy's or a lazy object's code."""
    return issubclass(type(value), kinds)


def is_numpy(value: Any, kind: str) -> bool:
    return "numpy" in sys.modules and issubclass(type(value), getattr(sys.modules["numpy"], kind))


def is_atom(value: Any) -> bool:
    """Immutable all the way down, and compared by value."""
    kind = type(value)
    if kind in (tuple, frozenset, torch.Size):
        return all(map(is_atom, value))
    if kind is slice:
        return is_atom((value.start, value.stop, value.step))
    return kind in _ATOMS or (is_numpy(value, "generic") and not is_numpy(value, "void"))  # That is a view.


def same(left: Any, right: Any) -> bool:
    """Identical, or atoms that no program could tell apart: 1, 1.0 and True differ, as do 0.0 and -0.0."""
    if left is right:
        return True
    kind = type(left)
    if kind is not type(right):
        return False
    if kind is tuple:
        return len(left) == len(right) and (all(map(is_, left, right)) or all(map(same, left, right)))
    if kind in (int, str, bytes, torch.Size):
        return bool(left == right)
    if kind is float:  # `repr` drops the sign of a NaN.
        return struct.pack("d", left) == struct.pack("d", right)
    return is_atom(right) and repr(left) == repr(right)


def is_bare_tuple(value: Any) -> bool:
    """A tuple, a named tuple or a shape: it has nothing but its items, so one can be made from others."""
    kind = type(value)
    if kind is tuple or kind is torch.Size:
        return True
    return issubclass(kind, tuple) and native_base(kind) is tuple and instance_dict(value) is None


def native_base(cls: type) -> type:
    """The class written in C that gives instances of `cls` their memory layout."""
    return next(k for k in cls.__mro__ if isinstance(vars(k).get("__new__"), types.BuiltinFunctionType))


def is_plain(cls: type) -> bool:
    """All state of an instance is in its attributes and its items."""
    return native_base(cls) in _PLAIN_BASES


def instance_dict(value: Any) -> dict[str, Any] | None:
    base: Any = threading.local if is_a(value, threading.local) else object
    try:
        return base.__getattribute__(value, "__dict__")
    except AttributeError:
        return None


def slots_of(cls: type) -> dict[str, Any]:
    if cls is types.CellType:
        return {"cell_contents": vars(cls)["cell_contents"]}
    owners = (k for k in reversed(cls.__mro__) if "__slots__" in vars(k) or k is collections.defaultdict)
    return {n: d for k in owners for n, d in vars(k).items() if type(d) is types.MemberDescriptorType}


def getters_of(cls: type) -> dict[str, Any]:
    """The public attributes that C code computes for its instances."""
    kinds = (types.GetSetDescriptorType, types.MemberDescriptorType)
    members = (item for base in filter(origins.is_written_in_c, cls.__mro__) for item in vars(base).items())
    return {name: member for name, member in members if type(member) in kinds and not name.startswith("_")}


class Fields:
    """Presents one kind of an object's named storage as a mapping, where MISSING means absent."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner

    def get(self, key: Any) -> Any:
        raise NotImplementedError

    def set(self, key: Any, value: Any) -> None:
        raise NotImplementedError


class DictFields(Fields):
    """A module's globals, or the `__dict__` of an instance."""

    def get(self, key: Any) -> Any:
        return self.owner.get(key, MISSING)

    def set(self, key: Any, value: Any) -> None:
        if value is MISSING:
            self.owner.pop(key, None)
        else:
            self.owner[key] = value


class ClassFields(Fields):
    def get(self, key: Any) -> Any:
        return vars(self.owner).get(key, MISSING)

    def set(self, key: Any, value: Any) -> None:
        if value is not MISSING:
            type.__setattr__(self.owner, key, value)
        elif key in vars(self.owner):
            type.__delattr__(self.owner, key)


class DescriptorFields(Fields):
    """Slots, a cell's contents and a function's defaults. The key is the descriptor."""

    def get(self, key: Any) -> Any:
        try:
            return key.__get__(self.owner)
        except (AttributeError, ValueError):
            return MISSING

    def set(self, key: Any, value: Any) -> None:
        if value is not MISSING:
            key.__set__(self.owner, value)
        elif self.get(key) is not MISSING:
            key.__delete__(self.owner)


class ContextFields(Fields):
    def get(self, key: Any) -> Any:
        return contextvars.copy_context().get(self.owner, MISSING)

    def set(self, key: Any, value: Any) -> None:
        if value is not MISSING:  # A context variable cannot be unset without its token.
            self.owner.set(value)


def container_base(cls: type) -> Any:
    """The built-in mutable container that `cls` is or extends, or None."""
    return cls if cls in _CONTAINERS else next((base for base in _CONTAINERS if issubclass(cls, base)), None)


def items_of(container: Any) -> tuple[Any, ...]:
    """A mutable container's items. For a dict, keys and values take turns."""
    base = container_base(type(container))
    if issubclass(base, dict):
        return tuple(itertools.chain.from_iterable(base.items(container)))
    return tuple(base.__iter__(container))


def refill(container: Any, items: tuple[Any, ...]) -> None:
    """The inverse of `items_of`. It edits no more than it must, since the caller may be iterating."""
    base = container_base(type(container))
    if base is set or issubclass(base, dict):
        keys = items if base is set else items[::2]
        kept = 0  # the keys that `keys` begins with, in that order
        for key in list(base.__iter__(container)):
            if kept < len(keys) and same(key, keys[kept]):
                kept += 1
            elif base is set:
                base.discard(container, key)
            else:
                base.pop(container, key, None)
        if base.__len__(container) != kept:  # A symbolic key has another hash once the rehearsal is over.
            base.clear(container)
        if base is set:
            return base.update(container, items)
        for key, value in zip(keys, items[1::2]):
            base.__setitem__(container, key, value)
    elif base.__len__(container) == len(items):
        for place, item in enumerate(items):
            base.__setitem__(container, place, item)
    else:
        base.clear(container)
        base.extend(container, items)
