"""Which functions written in C a rehearsal may call: those whose every effect the tracer can see."""

import collections
import contextvars
import re
import threading
import types
from typing import Any

import torch

from tracecomp.tracer.watching.objects import is_numpy

_PURE_MODULES = {
    *(
        "builtins",
        "math",
        "cmath",
        "_operator",
        "itertools",
        "_functools",
        "_abc",
        "_weakref",
        "_collections",
    ),
    *("_heapq", "_bisect", "_struct", "_sre", "_typing", "_string", "_json", "_codecs", "unicodedata"),
}
_IMPURE_BUILTINS = {"print", "input", "open", "breakpoint", "globals"}
_PURE_FUNCTIONS = {
    *("sys._getframe", "sys._getframemodulename", "sys.intern", "sys.exc_info", "sys.getrecursionlimit"),
    *("_thread.get_ident", "_thread.allocate_lock", "posix.fspath", "_contextvars.copy_context"),
}
_PURE_OWNERS: tuple[type, ...] = (
    *(str, bytes, int, float, complex, tuple, list, dict, set, frozenset, range, slice, collections.deque),
    *(types.GeneratorType, types.MappingProxyType, types.CodeType, type({}.keys()), property, BaseException),
    *(re.Pattern, re.Match, contextvars.ContextVar, type(threading.Lock()), type(threading.RLock())),
    *(torch.Tensor, torch.dtype, torch.device),
)
_OBJECT_METHODS = {*dir(object), *dir(type), "__enter__", "__exit__"}
_TORCH_GETTER = re.compile(r"_?(cuda_|mps_|xpu_|accelerator_)?(is|get|has|are|len)(_|[A-Z])|.*_available$")
# Modes whose effect shows in the operators that are recorded. They have to end as they began.
_TORCH_MODES = re.compile(
    r".*(autocast|torch_function|sdp_use|sdp_priority|log_api|_set_grad_enabled|fwd_grad_enabled"
    r"|saved_tensors_default_hooks|unwrap_if_dead|_infer_size|_parse_to|_is_alias_of|_group_tensors)"
)


def qualified_name(builtin: Any) -> str:
    owner = builtin.__self__
    if isinstance(owner, types.ModuleType) and owner.__name__ != "builtins":
        return f"{owner.__name__.lstrip('_')}.{builtin.__name__}"
    if "pybind11" in builtin.__qualname__:
        return f"{builtin.__module__}.{builtin.__name__}"
    return builtin.__qualname__


def is_torch_getter(builtin: Any) -> bool:
    """Reads one of torch's settings."""
    return (
        isinstance(builtin.__self__, types.ModuleType)
        and _is_torch(builtin)
        and bool(_TORCH_GETTER.match(builtin.__name__))
    )


def _is_torch(builtin: Any) -> bool:
    return (builtin.__module__ or "").partition(".")[0] == "torch"


def is_pure(builtin: Any) -> bool:
    owner, name = builtin.__self__, builtin.__name__
    module = owner.__name__ if isinstance(owner, types.ModuleType) else builtin.__module__ or ""
    if _is_torch(builtin):
        operators = owner is None or module.endswith(
            ("._nn", "._linalg", "._special", "._fft", "._jit_internal")
        )
        known = operators or name in _OBJECT_METHODS or hasattr(torch.ops.aten, name)
        return known or bool(_TORCH_GETTER.match(name) or _TORCH_MODES.match(name))
    if isinstance(owner, types.ModuleType) or owner is None:
        if module == "builtins":
            return name not in _IMPURE_BUILTINS
        numeric = module.startswith("numpy") and "random" not in module
        return module in _PURE_MODULES or numeric or f"{module}.{name}" in _PURE_FUNCTIONS or not module
    if name == "acquire":  # Unlike a `with` block, it may leave the lock held.
        return False
    if isinstance(owner, torch.Generator) and name == "get_state":  # A trace cannot use the result.
        return True
    kind = owner if isinstance(owner, type) else type(owner)
    numeric = is_numpy(owner, "ndarray") or is_numpy(owner, "generic") or is_numpy(owner, "ufunc")
    return issubclass(kind, _PURE_OWNERS) or numeric or name in _OBJECT_METHODS
