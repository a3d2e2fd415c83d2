"""Rows for the standard library and numpy."""

import abc
import builtins
import collections
import contextlib
import contextvars
import functools
import importlib
import itertools
import logging
import math
import operator
import os
import re
import sys
import threading
import types
import typing
import weakref
from typing import Any

from tracecomp.tracer.knowledge.origins import Origin
from tracecomp.tracer.knowledge.table import Call, Code, Instances, c_functions, know, once_loaded, present

LOCKS = (type(threading.Lock()), type(threading.RLock()))
VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))
LRU_CACHE = type(functools.cache(len))

# Functions

know(Call.SEEN, *c_functions(builtins) - {print, input, open, breakpoint, globals})
know(Call.SEEN, *c_functions(math, itertools, itertools.chain))
know(Call.SEEN, *present(sys, "_getframe", "_getframemodulename", "intern", "exc_info", "getrecursionlimit"))
know(Call.SEEN, threading.get_ident, threading.Lock, os.fspath, contextvars.copy_context)

# Methods

know(Call.SEEN, *c_functions(object, type, str, bytes, int, bool, float, complex, tuple, range, slice))
know(Call.SEEN, *c_functions(property, list, dict, set, frozenset, *VIEWS))
know(Call.SEEN, *c_functions(collections.deque, collections.OrderedDict, collections.defaultdict))
know(Call.SEEN, *c_functions(types.GeneratorType, types.MappingProxyType, types.CodeType, types.FunctionType))
know(Call.SEEN, *c_functions(types.SimpleNamespace, types.ModuleType, types.MethodType, types.GenericAlias))
know(Call.SEEN, *c_functions(BaseException, re.Pattern, re.Match, contextvars.ContextVar, weakref.ref))
know(Call.SEEN, *c_functions(types.GetSetDescriptorType, types.MemberDescriptorType, functools.partial))
know(Call.SEEN, *(fn for lock in LOCKS for fn in present(lock, "__enter__", "_is_owned")))
know(Call.UNLOCKS, *(lock.__exit__ for lock in LOCKS))
know(Call.FETCHES, vars(type)["__subclasses__"])
know(Call.APPENDS, list.append, collections.deque.append)
know(Call.REFLECTS, getattr, hasattr, setattr, delattr, vars, dir, object.__reduce_ex__, object.__reduce__)

# Objects

know(Instances.FIXED, typing, re, abc, logging.Logger)
know(Instances.FORWARD_CALLS, functools.partial, LRU_CACHE, weakref.ref, staticmethod, types.GenericAlias)
know(Instances.FORWARD_CALLS, operator.attrgetter, operator.itemgetter, operator.methodcaller)

# Modules

know(Code.WATCHED, os)  # for `os.environ`
know(Code.MUTED, importlib, logging)
# The recorder makes one of these for every operator.
know(Code.PLUMBING, contextlib._GeneratorContextManager.__init__.__code__)


@once_loaded("_abc", "_bisect", "_codecs", "_collections", "_functools", "_heapq", "_json", "_operator")
@once_loaded("_sre", "_string", "_struct", "_typing", "_weakref", "cmath", "unicodedata")
def _computes_on_arguments(module: Any) -> None:
    know(Call.SEEN, *c_functions(module))


@once_loaded("numpy")
def _numpy(numpy: Any) -> None:
    know(Origin.NUMPY, numpy)
    compiled = [module for name, module in sys.modules.items() if name.endswith("core._multiarray_umath")]
    functions = c_functions(*compiled, numpy.ndarray, numpy.ufunc, numpy.dtype)
    functions |= c_functions(*{base for kind in numpy.sctypeDict.values() for base in kind.__mro__[:-1]})
    know(Call.SEEN, *functions - {numpy.fromfile, numpy.ndarray.tofile, numpy.ndarray.dump})
    know(Instances.FORWARD_CALLS, numpy.ufunc, type(numpy.sum))


@once_loaded("numpy.random")
def _numpy_random(module: Any) -> None:
    know(Origin.USER, module)  # It is written in Cython, and keeps state.
