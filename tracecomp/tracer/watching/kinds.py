"""Sorts Python objects by how they can be guarded."""

import enum
import functools
import gc
import logging
import sys
import types
import weakref
from typing import Any

import torch

from tracecomp.tracer.watching import objects
from tracecomp.tracer.watching.objects import MISSING

PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
}
FIXED_PACKAGES = ("tracecomp.", "torch._ops", "torch._library", "torch.backends", "typing", "re.", "abc")
LRU_CACHE = type(functools.cache(len))
MODULE_TABLES = {name for name, value in vars(torch.nn.Module()).items() if isinstance(value, (dict, set))}
_BOOKKEEPING = {name for name in vars(torch.nn.Module()) if "hook" in name or "persistent" in name}


def is_library(module: Any) -> bool:
    package = str(module).partition(".")[0]
    return package in ("torch", "tracecomp", "numpy") or package in sys.stdlib_module_names


def is_read_only_by_name(owner: Any, key: Any, value: Any) -> bool:
    """What code that takes all of an object's attributes has no use for: methods, and tables of hooks.

    A method that does get called is guarded when its code is entered.
    """
    if isinstance(owner, type):
        return type(value) in (types.FunctionType, staticmethod, classmethod, property)
    return key in _BOOKKEEPING and isinstance(owner, torch.nn.Module)


def is_wrapper(value: Any) -> bool:
    """One of our jitted functions: inside a rehearsal it only calls what it wraps."""
    return type(value).__module__.startswith("tracecomp.") and "__wrapped__" in (
        objects.instance_dict(value) or ()
    )


def has_structure(value: Any) -> bool:
    """Whether another object with the same contents would do as well."""
    kind = type(value)
    if kind in PARTS or kind in (types.CellType, weakref.ref, types.MappingProxyType) or is_wrapper(value):
        return True
    if issubclass(kind, (torch.Tensor, tuple)) or (
        objects.is_numpy(value, "ndarray") and not value.dtype.hasobject
    ):
        return True
    fixed = (
        kind is object
        or value is MISSING
        or value is sys.modules
        or issubclass(kind, (enum.Enum, logging.Logger))
    )
    return (
        not fixed
        and objects.is_plain(kind)
        and not kind.__module__.startswith(FIXED_PACKAGES)
        and (not objects.is_immutable_type(kind) or objects.native_base(kind) is not object)
    )


def hides_changes(value: Any) -> bool:
    """Iterators, buffers and numpy's generators change with no call that the watcher could see."""
    if value is sys.modules:
        return False
    owner = getattr(value, "__self__", value) if callable(value) else value
    random = type(owner).__module__.startswith("numpy.random")
    return random or hasattr(type(owner), "__next__") or hasattr(type(value), "__setitem__")


def cached_tensors(cache: Any) -> list[torch.Tensor]:
    """The tensors among an `lru_cache`'s entries, which only the collector's view of it shows."""
    found, pending = [], [part for part in gc.get_referents(cache) if part is not vars(cache)]
    seen = set(map(id, pending))
    for part in pending:
        if isinstance(part, torch.Tensor):
            found.append(part)
        elif isinstance(part, (tuple, list, dict)):
            inner = [item for item in gc.get_referents(part) if id(item) not in seen]
            seen.update(map(id, inner))
            pending += inner
    return found
