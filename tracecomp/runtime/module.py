"""A jitted module: the same module, down to its `__dict__`, with a compiled `forward`."""

import copy
import functools
import types
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tracecomp.runtime.function import JittedFunction
from tracecomp.runtime.options import Options

PICKLE_FORMAT = 2
_set_class = vars(object)["__class__"].__set__


class _State(NamedTuple):
    module: nn.Module  # the original
    function: JittedFunction
    forwards: list[Callable[..., Any]]  # the compiled one, and then any that was assigned


class _Forward:
    """A jitted module's compiled forward. On its class, the plain one, whose signature libraries read."""

    def __get__(self, jitted: Any, cls: Any) -> Any:
        if jitted is None:
            return cls.__bases__[-1].forward
        module, _, forwards = jitted._tracecomp
        return module.forward if torch.compiler.is_compiling() and len(forwards) == 1 else forwards[-1]

    def __set__(self, jitted: Any, replacement: Any) -> None:
        """Libraries wrap `forward` in this way. In the shared `__dict__`, the wrapper would call itself."""
        jitted._tracecomp.forwards[1:] = [replacement]

    def __delete__(self, jitted: Any) -> None:
        del jitted._tracecomp.forwards[1:]


class _Method:
    """A method of the module's own, such as `generate`. It may call children, and never reach `forward`."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, jitted: Any, cls: Any) -> Any:
        plain = getattr(cls.__bases__[-1], self.name)
        if jitted is None:
            return plain

        @functools.wraps(plain)
        def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not isinstance(self, JittedModule):
                return plain(self, *args, **kwargs)
            return self._tracecomp.function.run_around(plain, (self, *args), kwargs)

        return types.MethodType(method, jitted)


class JittedModule:
    """Mixed into a subclass of the module's own class, so that `generate` and the like call the fast forward.

    It shares the original's attributes, so a change to either shows in both; the original stays eager.
    """

    __slots__ = ()
    _tracecomp: _State

    def __init_subclass__(cls) -> None:
        """Does not tell the module's class, which might register the subclass or wrap its `forward`."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.__bases__[-1](*args, **kwargs)  # Modules make others of their kind.

    @property
    def __wrapped__(self) -> nn.Module:
        return self._tracecomp.module

    @property
    def __class__(self) -> Any:
        """The original's. Parametrizations, lazy modules and FSDP all edit it, or swap it for another."""
        return type(self.__wrapped__)

    @__class__.setter
    def __class__(self, cls: type) -> None:
        self.__wrapped__.__class__ = cls.__bases__[-1] if issubclass(cls, JittedModule) else cls
        _set_class(self, _jitted_class(self.__class__))

    def __getattr__(self, name: str) -> Any:
        if name == "_tracecomp" or type(self).__bases__[-1] is type(self._tracecomp.module):
            return super().__getattr__(name)  # type: ignore[misc]
        _set_class(self, _jitted_class(self.__class__))  # The class was swapped on the original.
        return getattr(self, name)

    def __reduce_ex__(self, _protocol: Any) -> Any:
        module, function, forwards = self._tracecomp
        arguments = PICKLE_FORMAT, module, vars(function.options)
        return restore_module, arguments, forwards[1:] or None, None, None, assign_forward

    def __copy__(self) -> nn.Module:
        module, function, forwards = self._tracecomp
        return assign_forward(jit_module(copy.copy(module), function.options), forwards[1:])

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        module, function, forwards = self._tracecomp
        module = copy.deepcopy(module, memo)
        if id(self) not in memo:  # It is there if the module's attributes lead back to this object.
            memo[id(self)] = twin = jit_module(module, function.options)
            assign_forward(twin, copy.deepcopy(forwards[1:], memo))
        return memo[id(self)]


@functools.cache
def _holder(base: type) -> type:
    """Has the slot. Python swaps the classes of an object only if they get their slots from one base."""
    return type(base)(base.__name__, (JittedModule, base), {"__slots__": ("_tracecomp",)})


@functools.cache
def _jitted_class(cls: type) -> type:
    members: dict[str, Any] = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    # The slot hides the plain one among its children.
    members["__slots__"] = ("module",) if issubclass(cls, DistributedDataParallel) else ()
    base = next((base for base in cls.__mro__ if vars(base).get("__slots__")), nn.Module)
    jitted = type(cls)(cls.__name__, (_holder(base), cls), members | {"__doc__": cls.__doc__})
    for name in _own_methods(cls):
        type.__setattr__(jitted, name, _Method(name))
    type.__setattr__(jitted, "forward", _Forward())
    return jitted


def _own_methods(cls: type) -> list[str]:
    """Its public methods that torch did not write, and do not override one of `nn.Module`'s."""
    found = {name: (base, member) for base in reversed(cls.__mro__) for name, member in vars(base).items()}
    return [
        name
        for name, (base, member) in found.items()
        if type(member) is types.FunctionType
        and base.__module__.partition(".")[0] != "torch"
        and (name == "__call__" or not (name.startswith("_") or hasattr(nn.Module, name)))
    ]


def jit_module(module: nn.Module, options: Options) -> nn.Module:
    def forward(*args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    self = module.__wrapped__ if isinstance(module, JittedModule) else module
    cls: type = type(self)
    jitted: Any = object.__new__(_jitted_class(cls))
    object.__setattr__(jitted, "__dict__", self.__dict__)
    run: Callable[..., Any]
    if isinstance(self, DistributedDataParallel):  # It drives its reducer natively, around a compiled module.
        object.__setattr__(jitted, "module", jit_module(self.module, options))
        function, run = jitted.module._tracecomp.function, types.MethodType(type(self).forward, jitted)
    else:
        functools.update_wrapper(forward, self.forward, updated=())
        run = function = JittedFunction(forward, options, root=self)
        function.reduce = functools.partial(_reduce_forward, weakref.ref(jitted), self, options)
    object.__setattr__(jitted, "_tracecomp", _State(self, function, [run]))
    return assign_forward(jitted, assigned_forward(module))


def assigned_forward(module: Any) -> list[Callable[..., Any]]:
    return module._tracecomp.forwards[1:] if isinstance(module, JittedModule) else []


def _reduce_forward(owner: Callable[[], Any], module: nn.Module, options: Options) -> Any:
    """As with a bound method, a copy belongs to the copy of its module."""
    jitted = owner()
    return compiled_forward, (jit_module(module, options) if jitted is None else jitted,)


# Pickles name the functions below, so they stay here under these names.


def restore_module(format_version: int, module: nn.Module, options: dict[str, Any]) -> nn.Module:
    if format_version > PICKLE_FORMAT:
        raise RuntimeError("this module was saved by a newer tracecomp; upgrade to load it")
    return jit_module(module, Options(**options))


def assign_forward(jitted: Any, assigned: list[Callable[..., Any]]) -> nn.Module:
    jitted._tracecomp.forwards[1:] = assigned
    return jitted


def compiled_forward(jitted: JittedModule) -> Callable[..., Any]:
    return jitted._tracecomp.forwards[0]
