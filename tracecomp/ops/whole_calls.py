"""A call of a module, or of a plain Python function, as one bound symbol that an extension can replace."""

import contextlib
import inspect
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from tracecomp.ir import BoundSymbol, InvalidTrace, Proxy, Symbol, proxies_in
from tracecomp.ir.proxy import leaves_in, map_leaves
from tracecomp.ops import lang, prims
from tracecomp.ops.calls import AUTOCAST, Autocast


def function_of(target: Any) -> types.FunctionType | None:
    """What runs when `target` is called, behind any decorators. None if it cannot be taken whole."""
    is_module = isinstance(target, type) and issubclass(target, nn.Module)
    if not is_module and not inspect.isfunction(target):
        return None
    function = inspect.unwrap(target.forward if is_module else target)
    returns_at_once = not (inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function))
    return function if type(function) is types.FunctionType and returns_at_once else None


def autocast_now() -> Autocast:
    enabled = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
    return tuple((device_type, torch.get_autocast_dtype(device_type)) for device_type in enabled)


@contextlib.contextmanager
def under(autocast: Autocast) -> Iterator[None]:
    """For tensors and for proxies."""
    with contextlib.ExitStack() as stack:
        for device_type, dtype in autocast:
            stack.enter_context(torch.autocast(device_type, dtype, cache_enabled=False))
        stack.callback(AUTOCAST.reset, AUTOCAST.set(autocast))
        yield


@dataclass
class Operand:
    """Stands for a tensor, by its place among the bound symbol's arguments."""

    place: int


@dataclass(eq=False)
class Frozen:
    """An object's attributes when the call began."""

    cls: type
    has_hooks: bool = False
    attributes: dict[str, Any] = field(default_factory=dict)


def _filled(tree: Any, operands: Sequence[Any]) -> Any:
    def fill(leaf: Operand | Frozen) -> Any:
        return operands[leaf.place] if isinstance(leaf, Operand) else _StandIn(leaf, operands)

    return map_leaves((Operand, Frozen), fill, tree)


class _StandIn:
    """A module as a replacement sees it: its attributes, methods and children, with proxies for tensors."""

    __slots__ = ("_frozen", "_operands")

    def __init__(self, frozen: Frozen, operands: Sequence[Any]) -> None:
        self._frozen, self._operands = frozen, operands

    __class__ = property(lambda self: self._frozen.cls)  # For `isinstance`.

    def __getattr__(self, name: str) -> Any:
        cls, attributes = self._frozen.cls, self._frozen.attributes
        if name in attributes:
            return _filled(attributes[name], self._operands)
        member = inspect.getattr_static(cls, name)
        return member.__get__(self, cls) if hasattr(type(member), "__get__") else member

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._frozen.has_hooks:
            raise TypeError(f"this {self._frozen.cls.__name__} has hooks, which cannot run on proxies")
        return self.forward(*args, **kwargs)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._modules.values())

    def __len__(self) -> int:
        return len(self._modules)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, key: Any) -> Any:
        return self._modules[key] if isinstance(key, str) else list(self)[key]


@dataclass(eq=False, repr=False)
class WholeCall(Symbol):
    """One call. Its bound symbol takes every tensor that the call can reach, and gives those it returns."""

    target: Any = None  # a module class or a function
    arguments: Any = None  # (args, kwargs), made of Operand and Frozen
    autocast: Autocast = ()

    def adapt(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """`fn`, which has the target's parameters, as a function of the bound symbol's arguments."""

        def run(*operands: Any) -> Any:
            args, kwargs = _filled(self.arguments, operands)
            with under(self.autocast):
                return fn(*args, **kwargs)

        return run


def as_outputs(bsym: BoundSymbol, result: Any) -> tuple[Any, ...]:
    """What a replacement has returned, in the form of the call's own output."""
    new, old = leaves_in((Proxy, torch.Tensor), result), proxies_in(bsym.all_output or bsym.output)
    if len(new) != len(old):
        raise InvalidTrace(f"{bsym.sym.name} returns {len(old)} tensors, but its replacement {result!r:.80}")
    assert isinstance(bsym.sym, WholeCall)
    for place, (value, original) in enumerate(zip(new, old)):
        is_proxy = isinstance(value, Proxy)
        if bsym.sym.autocast and value.dtype.is_floating_point and original.dtype.is_floating_point:
            # Autocast picks dtypes operator by operator, so other operators may end in another.
            value = lang.convert(value, original.dtype) if is_proxy else value.to(original.dtype)
        if not original.requires_grad:
            value = prims.stop_gradient(value) if is_proxy else value.detach()
        new[place] = value
    return tuple(new)
