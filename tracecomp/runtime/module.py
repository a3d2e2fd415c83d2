"""A jitted module: the same module, down to its `__dict__`, with a compiled `forward`."""

import copy
import functools
import types
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tracecomp.runtime.function import JittedFunction
from tracecomp.runtime.options import Options

PICKLE_FORMAT = 1


class _Forward:
    """A jitted module's compiled forward. On its class, the plain one, whose signature libraries read."""

    def __get__(self, module: Any, cls: Any) -> Any:
        return cls.__bases__[-1].forward if module is None else module._tracecomp[2][-1]

    def __set__(self, module: Any, replacement: Any) -> None:
        """Libraries wrap `forward` in this way. In the shared `__dict__`, the wrapper would call itself."""
        module._tracecomp[2][1:] = [replacement]

    def __delete__(self, module: Any) -> None:
        del module._tracecomp[2][1:]


class JittedModule:
    """Mixed into a subclass of the module's own class, so that `generate` and the like call the fast forward.

    It shares the original's attributes, so a change to either shows in both; the original stays eager.
    """

    __slots__ = ()
    _tracecomp: tuple[nn.Module, JittedFunction, list[Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.__bases__[1](*args, **kwargs)  # Modules make others of their kind, as in slicing.

    @property
    def __wrapped__(self) -> nn.Module:
        return self._tracecomp[0]

    forward = _Forward()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "__class__" and not issubclass(
            value, JittedModule
        ):  # As lazy modules do, once they have sizes.
            self.__wrapped__.__class__ = value
        else:
            super().__setattr__(name, value)

    def __reduce_ex__(self, _protocol: Any) -> Any:
        module, function, _ = self._tracecomp
        return restore_module, (PICKLE_FORMAT, module, vars(function.options))

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        module, function, _ = self._tracecomp
        return jit_module(copy.deepcopy(module, memo), function.options)


@functools.cache
def _jitted_class(cls: type) -> type:
    members = {"__slots__": ("_tracecomp",), "__module__": cls.__module__, "__qualname__": cls.__qualname__}
    if issubclass(cls, DistributedDataParallel):
        members["__slots__"] = ("_tracecomp", "module")  # The slot hides the plain one among its children.
    return type(cls)(cls.__name__, (JittedModule, cls), members | {"__doc__": cls.__doc__})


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
        function, run = jitted.module._tracecomp[1], types.MethodType(type(self).forward, jitted)
    else:
        run = function = JittedFunction(functools.update_wrapper(forward, self.forward, updated=()), options)
    object.__setattr__(jitted, "_tracecomp", (self, function, [run]))
    return jitted


def restore_module(format_version: int, module: nn.Module, options: dict[str, Any]) -> nn.Module:
    """Pickles name this function, so it stays here under this name."""
    if format_version > PICKLE_FORMAT:
        raise RuntimeError("this module was saved by a newer tracecomp; upgrade to load it")
    return jit_module(module, Options(**options))
