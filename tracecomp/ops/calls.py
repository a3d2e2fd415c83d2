"""Lets Python operators and torch functions be applied to proxies."""

import contextlib
import functools
import operator
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch

from tracecomp import torch_internals
from tracecomp.ir import BoundSymbol, Proxy, Symbol, current_builder, layout, map_proxies, proxies_in
from tracecomp.ir.proxy import OPERATORS, map_leaves
from tracecomp.ir.sizes import hints, map_symbolic, pin, varies
from tracecomp.ir.torch_numbers import from_torch
from tracecomp.ops import lang, prims
from tracecomp.ops.aten import symbol_for
from tracecomp.ops.dtypes import STORED
from tracecomp.ops.functional import call_out_of_place
from tracecomp.ops.shadow import OFFSETS, PLAIN_QUESTIONS, QUESTIONS, Shadow

_FROM_TORCH = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)

Autocast = tuple[tuple[str, torch.dtype], ...]  # the types of device on which it is on, with their dtypes
# Calls on proxies obey this, and not whatever autocast is around the compiler.
AUTOCAST: ContextVar[Autocast] = ContextVar("tracecomp_autocast", default=())


@functools.cache
def call_symbol(fn: Callable[..., Any]) -> Symbol:
    """The symbol for a call of the torch function `fn`, as the user wrote it."""
    name = getattr(fn, "__name__", type(fn).__name__)
    if name == "__get__":  # A property of Tensor, such as `.T`.
        return Symbol(fn.__self__.__name__, fn, module="Tensor")  # type: ignore[attr-defined]
    owners = {"torch": torch, "F": torch.nn.functional, "Tensor": torch.Tensor, "torch.linalg": torch.linalg}
    module = next((path for path, owner in owners.items() if getattr(owner, name, None) is fn), "torch")
    return Symbol(name.strip("_") if name.startswith("__") else name, fn, module=module)


class _ProxyMode(torch_internals.DispatchMode):
    """Runs a torch function on tensors with no data, and emits each operator that it comes down to."""

    def __init__(self, device: torch.device, keeps_sizes: bool) -> None:
        super().__init__()
        self.device, self.keeps_sizes = device, keeps_sizes
        self.known: dict[int, tuple[torch.Tensor, Proxy]] = {}

    def tensor(self, proxy: Proxy) -> torch.Tensor:
        device = proxy.device if AUTOCAST.get() else "meta"  # Autocast passes meta tensors by.
        shape, strides = hints(proxy.shape), hints(proxy.strides)
        tensor = torch.empty_strided(shape, strides, dtype=proxy.dtype, device=device)
        if self.keeps_sizes and varies((proxy.shape, proxy.strides)):
            tensor = torch_internals.with_sizes_in_python(Shadow, tensor)
            tensor.proxy = proxy
        else:
            map_symbolic(pin, (proxy.shape, proxy.strides))
        self.known[id(tensor)] = tensor, proxy
        return tensor

    def proxy(self, tensor: torch.Tensor) -> Proxy:
        if id(tensor) not in self.known:
            raise TypeError(
                "a real tensor cannot be mixed with proxies; wrap it in tracecomp.extend.constant"
            )
        return self.known[id(tensor)][1]

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        packet = op.overloadpacket
        if packet in QUESTIONS:
            return QUESTIONS[packet](self.proxy(args[0]), *args[1:])
        if packet in PLAIN_QUESTIONS:
            return map_symbolic(pin, QUESTIONS[PLAIN_QUESTIONS[packet]](self.proxy(args[0])))
        if packet in OFFSETS:
            return 0
        operands, options = map_leaves(_FROM_TORCH, self._operand, (args, kwargs or {}))
        if options.get("device") == torch.device("meta"):
            options["device"] = self.device
        if not torch_internals.written_arguments(op):
            return map_proxies(self.tensor, symbol_for(op)(*operands, **options))
        self.known[id(args[0])] = args[0], call_out_of_place(op, operands, options)
        return args[0]

    def _operand(self, value: Any) -> Any:
        return self.proxy(value) if isinstance(value, torch.Tensor) else from_torch(value)

    def run(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, list[BoundSymbol]]:
        tensors = {proxy: self.tensor(proxy) for proxy in proxies_in((args, kwargs))}
        given = (args, kwargs) if self.keeps_sizes else map_symbolic(pin, (args, kwargs))
        meta_args, meta_kwargs = map_proxies(tensors.__getitem__, given)
        with current_builder().nested() as subsymbols, torch.inference_mode(False), self:
            output = map_leaves(_FROM_TORCH, self._operand, fn(*meta_args, **meta_kwargs))
        if any(self.proxy(tensor) is not proxy for proxy, tensor in tensors.items()):
            raise TypeError(f"proxies are immutable, but {call_symbol(fn).name} writes to its argument")
        return output, subsymbols


def call(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Emits `fn(*args, **kwargs)` as one bound symbol, with its operators as subsymbols."""
    operands, found = proxies_in((args, kwargs)), None
    if varies((args, kwargs, [(proxy.shape, proxy.strides) for proxy in operands])):
        with contextlib.suppress(RuntimeError, TypeError):  # Some of torch's code needs plain sizes.
            found = _ProxyMode(operands[0].device, keeps_sizes=True).run(fn, args, kwargs)
    output, subsymbols = found or _ProxyMode(operands[0].device, keeps_sizes=False).run(fn, args, kwargs)
    return call_symbol(fn).emit(args, kwargs, output, subsymbols) if subsymbols else output


_GENERAL = (complex, torch.Tensor)  # operands that only torch's own functions know


def _operator(name: str) -> Callable[..., Proxy]:
    direct, general = getattr(lang, name), getattr(torch, name)

    def apply(*operands: Any) -> Proxy:
        if all(x.dtype in STORED if isinstance(x, Proxy) else not isinstance(x, _GENERAL) for x in operands):
            return direct(*operands)
        return call(general, *operands)

    return apply


def _bind(old: Proxy, new: Proxy) -> None:
    """Makes `old` a name for the value of `new`."""
    has_its_layout = layout.same_layout(old.shape, old.strides, new.strides)
    if has_its_layout or layout.overlaps_itself(old.shape, old.strides):
        prims.alias.emit((lang.with_strides(new, old.strides),), {}, old)
    else:
        prims.copy.emit((new, old.strides), {}, old)


_ARITHMETIC = ("neg", "abs", "add", "sub", "mul", "div", "pow", "eq", "ne", "lt", "le", "gt", "ge")
_BITWISE = ("bitwise_not", "bitwise_and", "bitwise_or", "bitwise_xor")
OPERATORS.update({name: _operator(name) for name in (*_ARITHMETIC, *_BITWISE)})
OPERATORS.update(call=call, bind=_bind, matmul=functools.partial(call, operator.matmul))
