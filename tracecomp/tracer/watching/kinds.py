"""Sorts Python objects by how they can be guarded."""

import enum
import functools
import io
import sys
import types
import weakref
from typing import Any

import torch

from tracecomp.tracer.knowledge import origins
from tracecomp.tracer.knowledge.of_python import LRU_CACHE
from tracecomp.tracer.knowledge.origins import Origin
from tracecomp.tracer.knowledge.table import Call, Code, Instances, is_bound_by_pybind, known
from tracecomp.tracer.watching import objects
from tracecomp.tracer.watching.objects import MISSING

PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset", "fdel"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
}
MODULE_TABLES = {name for name, value in vars(torch.nn.Module()).items() if isinstance(value, (dict, set))}
_BOOKKEEPING = {name for name in vars(torch.nn.Module()) if "hook" in name or "persistent" in name}
_BARE = {"__new__", "__init__", "__doc__", "__module__"}  # all that the base of pybind11's classes has
_METHODS = (types.MethodDescriptorType, types.ClassMethodDescriptorType)
_SLOTS = (types.WrapperDescriptorType, types.MethodWrapperType)


def is_library(namespace: dict[str, Any]) -> bool:
    """Whether these are the globals of a module that the table knows."""
    return origins.origin_of_namespace(namespace) is not Origin.USER


def is_plumbing(cls: type) -> bool:
    return cls is torch.Tensor or origins.trust_in(origins.home_of(cls)) >= Code.PLUMBING


def has_fixed_members(cls: type) -> bool:
    """Torch's other classes do keep switches, such as whether distributions check their arguments."""
    watched = origins.origin_of_class(cls) in (Origin.USER, Origin.TORCH)
    return not watched or origins.is_written_in_c(cls) or is_plumbing(cls)


def is_patch(member: Any) -> bool:
    """Whether the program, or a library that the table does not hold, has put it into another's class."""
    function = member.__wrapped__ if type(member) is LRU_CACHE else member
    return type(function) is types.FunctionType and not is_library(function.__globals__)


def is_read_only_by_name(owner: Any, key: Any, value: Any) -> bool:
    """What code that takes all of an object's attributes has no use for: methods, and tables of hooks.

    A method that does get called is guarded when its code is entered.
    """
    if objects.is_a(owner, type):
        return type(value) in (types.FunctionType, staticmethod, classmethod, property)
    return key in _BOOKKEEPING and objects.is_a(owner, torch.nn.Module)


def is_wrapper(value: Any) -> bool:
    """One of our jitted functions: inside a rehearsal it only calls what it wraps."""
    wraps = "__wrapped__" in (objects.instance_dict(value) or ())
    return wraps and origins.origin_of_class(type(value)) is Origin.OURS


def has_structure(value: Any) -> bool:
    """Whether another object with the same contents would do as well."""
    kind = type(value)
    if kind in PARTS or kind in (types.CellType, weakref.ref, types.MappingProxyType) or is_wrapper(value):
        return True
    if objects.is_numpy(value, "ndarray"):
        return not value.dtype.hasobject
    if issubclass(kind, (torch.Tensor, tuple)):
        return True
    fixed = kind is object or value is MISSING or value is sys.modules or issubclass(kind, enum.Enum)
    if fixed or not objects.is_plain(kind):
        return False
    if origins.is_immutable_type(kind):
        return objects.native_base(kind) is not object
    return origins.about_instances(kind) is not Instances.FIXED


def is_foreign(cls: type) -> bool:
    """Whether it is, or extends, a class of a compiled extension that the table does not hold."""
    bases = (base for base in cls.__mro__[:-1] if origins.is_written_in_c(base) and vars(base).keys() - _BARE)
    return any(origins.origin_of_class(base) is Origin.USER for base in bases)


def hides_changes(value: Any) -> bool:
    """Iterators, buffers and the objects of extensions change with no call that the watcher could see."""
    kind = type(value)
    if about := origins.about_instances(kind):
        return about is Instances.HIDDEN
    return is_foreign(kind) or hasattr(kind, "__next__") or hasattr(kind, "__setitem__")


def is_output(value: Any) -> bool:
    """A file that is there to be printed to."""
    if value is sys.stdout or value is sys.stderr or type(value) is io.StringIO:
        return True
    return type(value) is io.TextIOWrapper and (value.closed or not value.readable())


def is_unknown_callable(value: Any) -> bool:
    """Whether it is written in C, and the table does not hold it. Most such give no event when called."""
    kind = type(value)
    if kind is types.MethodType:
        return is_unknown_callable(value.__func__)
    if kind is types.FunctionType or issubclass(kind, type) or not callable(value):
        return False
    if kind in _SLOTS:
        return is_foreign(value.__objclass__) or value.__name__ == "__next__"
    if kind is types.BuiltinFunctionType or kind in _METHODS:
        return known(Call, value) is None and _origin_of_builtin(value) is not Origin.TORCH
    call = next(vars(base)["__call__"] for base in kind.__mro__ if "__call__" in vars(base))
    in_c = type(call) is types.WrapperDescriptorType or is_bound_by_pybind(call)
    return in_c and origins.about_instances(kind) in (None, Instances.HIDDEN)


def _origin_of_builtin(fn: Any) -> Origin:
    if type(fn) in _METHODS:
        return origins.origin_of_class(fn.__objclass__)
    return origins.origin_of_namespace(getattr(sys.modules.get(fn.__module__), "__dict__", {}))


def name_of(fn: Any) -> str:
    owner, name = getattr(fn, "__self__", None), getattr(fn, "__name__", None) or getattr(fn, "name", None)
    if isinstance(owner, types.ModuleType) and owner.__name__ != "builtins":
        return f"{owner.__name__.lstrip('_')}.{name}"
    if type(fn) not in (types.BuiltinFunctionType, types.MethodType, *_METHODS, *_SLOTS):
        return f"{name or 'a function'} (a {type(fn).__name__})"
    return f"{fn.__module__}.{name}" if "pybind11" in fn.__qualname__ else fn.__qualname__
