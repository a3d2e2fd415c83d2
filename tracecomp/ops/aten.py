"""Torch's operators as symbols.

Every operator overload has a symbol. With a `composite` it fuses. Without one it is opaque: torch runs it,
and its backward comes from a `gradient` rule or else from torch's own formula.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from tracecomp import torch_internals
from tracecomp.ir import BoundSymbol, Effect, Proxy, Symbol, current_builder, layout, map_proxies, proxies_in
from tracecomp.ir.proxy import map_leaves, tensors_in
from tracecomp.ir.sizes import hints, map_symbolic, pin
from tracecomp.ops import lang, prims
from tracecomp.ops.dtypes import HALVES, STORED, result_type

aten = torch.ops.aten
Rule = TypeVar("Rule", bound=Callable[..., Any])

# The proxies whose gradient is wanted, while the grad transform runs rules.
ACTIVE: ContextVar[set[Proxy]] = ContextVar("tracecomp_active")

# Every symbol that was given a composite, a shape rule or a gradient rule, in order of definition.
REGISTRY: dict[Symbol, None] = {}


class ShapeRuleMismatch(Exception):
    """A decomposition disagrees with what the operator really returned. This is a bug of ours."""


class _Declined(Exception):
    pass


def decline_if(condition: object) -> None:
    """For a decomposition that does not handle its arguments. What it has emitted is dropped."""
    if condition:
        raise _Declined


class HostNumbers(enum.Enum):
    """What an operator on CUDA tensors does with a 0-dim CPU tensor among its operands."""

    PROMOTED = enum.auto()  # the same as with one on the device
    EXACT = enum.auto()  # it does not round it to half precision
    AS_GIVEN = enum.auto()  # its composite deals with operands on any devices


@dataclass(eq=False, repr=False)
class AtenSymbol(Symbol):
    overload: Any = None
    host_numbers: HostNumbers = HostNumbers.PROMOTED
    has_derivative: bool = True  # If torch's backward raises, only torch may run it where there can be one.
    draws: Callable[[Sequence[Any]], bool] | None = None  # whether these arguments make it random

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        output = self.decompose(args, kwargs)
        if output is NotImplemented:
            meta = self.meta or functools.partial(_meta_from_torch, self.overload)
            output = self.emit(args, kwargs, meta(*args, **kwargs))
        return output

    def emit(
        self,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        output: Any,
        subsymbols: Sequence[BoundSymbol] = (),
        effects: Effect = Effect.NONE,
    ) -> Any:
        """Leaves the backward to torch for complex operands, and where a composite did not apply."""
        uncovered = not subsymbols and (
            self.decomposition is not None or any(p.dtype.is_complex for p in proxies_in((args, output)))
        )
        effects |= Effect.RANDOM if self.draws and self.draws(args) else Effect.NONE
        sym = self._without_rule if uncovered and self.has_gradient_rule else self
        return Symbol.emit(sym, args, kwargs, output, subsymbols, effects)

    @functools.cached_property
    def _without_rule(self) -> "AtenSymbol":
        return dataclasses.replace(self, vjp=None, augmented_forward=None, backward=None)

    def decompose(self, args: Sequence[Any], kwargs: dict[str, Any], observed: Any = None) -> Any:
        """Emits this operator with its subsymbols, or returns NotImplemented if it has to stay opaque.

        `observed` is what the operator really returned; the outputs take its strides.
        """
        try:
            return self.expand(args, kwargs, observed) if self.decomposition else NotImplemented
        except _Declined:
            return NotImplemented

    def expand(self, args: Sequence[Any], kwargs: dict[str, Any], observed: Any = None) -> Any:
        """As `decompose`, inside another decomposition, which is declined if this one is."""
        assert self.decomposition is not None
        operands = proxies_in((args, kwargs))
        decline_if(not _primitives_can_hold(operands, (*args, *kwargs.values())))
        is_mixed = any(p.device != operands[0].device for p in operands)
        if is_mixed and self.host_numbers is not HostNumbers.AS_GIVEN:
            return self._expand_with_host_numbers(args, kwargs, observed)
        # A decomposition may leave an empty operand out, and so its gradient.
        takes_empty = observed is None or self.has_gradient_rule or self.aliases
        for proxy in operands:
            decline_if(proxy.requires_grad and not (self.has_derivative and (takes_empty or proxy.numel())))
        with current_builder().nested() as subsymbols:
            output = self.decomposition(*args, **kwargs)
            if observed is not None:
                output = self._match(output, observed)
            taken = set(operands)

            def own(proxy: Proxy) -> Proxy:
                proxy = prims.alias(proxy) if proxy in taken else proxy
                taken.add(proxy)
                return proxy

            output = map_proxies(own, output)
        return self.emit(args, kwargs, output, subsymbols) if subsymbols else output

    def _expand_with_host_numbers(self, args: Sequence[Any], kwargs: dict[str, Any], observed: Any) -> Any:
        """Moves the 0-dim CPU operands first, so that composites and gradient rules see one device."""
        on_device = [p for p in proxies_in((args, kwargs)) if p.shape or p.device.type != "cpu"]
        device = on_device[0].device
        devices = {p.device for p in on_device} | {tensor.device for tensor in tensors_in(observed)}
        decline_if(device.type != "cuda" or len(devices) > 1)
        dtype = result_type(*args[:2]) if self.host_numbers is HostNumbers.EXACT else None

        def moved(proxy: Proxy) -> Proxy:
            value = lang.moved(proxy, device)
            value = lang.convert(value, torch.float32) if dtype in HALVES else value
            value.requires_grad = proxy.requires_grad
            return value

        with current_builder().nested() as emitted:
            args, kwargs = map_proxies(moved, (args, kwargs))
            output = self.expand(args, kwargs, None if dtype in HALVES else observed)
            if dtype in HALVES:
                output = lang.convert(output, dtype)
                output = output if observed is None else self._match(output, observed)
        current_builder().bound_symbols += emitted
        return output

    def _match(self, output: Any, observed: Any) -> Any:
        if isinstance(observed, (tuple, list)):
            return tuple(self._match(*pair) for pair in zip(output, observed, strict=True))
        if observed is None:
            return None
        declared = hints(output.shape), output.dtype, output.device
        if declared != (observed.shape, observed.dtype, observed.device):
            raise ShapeRuleMismatch(f"{self} gave {observed.dtype}{list(observed.shape)}, not {output!r}")
        if layout.same_layout(observed.shape, hints(output.strides), observed.stride()):
            return output
        strides = layout.generalize_strides(output.shape, observed.stride())
        if strides is None:
            map_symbolic(pin, output.shape)
            strides = observed.stride()
        return lang.with_strides(output, strides)


def _primitives_can_hold(operands: Sequence[Proxy], arguments: Sequence[Any]) -> bool:
    dtypes = [*(proxy.dtype for proxy in operands), *(x for x in arguments if isinstance(x, torch.dtype))]
    return STORED.issuperset(dtypes) and not any(isinstance(value, complex) for value in arguments)


def _meta_tensor(proxy: Proxy) -> torch.Tensor:
    shape, strides = map_symbolic(pin, (proxy.shape, proxy.strides))
    return torch.empty_strided(shape, strides, dtype=proxy.dtype, device="meta")


def _meta_from_torch(overload: Any, *args: Any, **kwargs: Any) -> Any:
    """Slow the first time, since many of torch's meta kernels import its whole compiler."""
    operands = proxies_in((args, kwargs))
    device = kwargs.get("device") or (operands[0].device if operands else torch.device("cpu"))
    kwargs = {**kwargs, "device": torch.device("meta")} if "device" in kwargs else kwargs
    args, kwargs = map_proxies(_meta_tensor, map_symbolic(pin, (args, kwargs)))
    result = overload(*args, **kwargs)
    return map_leaves(torch.Tensor, lambda t: Proxy(t.shape, t.dtype, device, t.stride()), result)


@functools.cache
def symbol_for(overload: Any) -> AtenSymbol:
    namespace, name, variant = torch_internals.operator_name(overload)
    return AtenSymbol(
        name if variant == "default" else f"{name}_{variant}",
        overload,
        module=namespace,
        effects=Effect.RANDOM if torch.Tag.nondeterministic_seeded in overload.tags else Effect.NONE,
        aliases=overload.is_view,
        overload=overload,
    )


def register(*targets: Any, **fields: Any) -> None:
    """Sets fields of symbols, or of the symbols of operator overloads."""
    for target in targets:
        sym = target if isinstance(target, Symbol) else symbol_for(target)
        vars(sym).update(fields)
        REGISTRY[sym] = None


def composite(*overloads: Any, **traits: Any) -> Callable[[Rule], Rule]:
    """Registers a decomposition, which calls `decline_if` for arguments that it does not handle.

    It gets the arguments as torch's dispatcher passes them, already validated, and need not match strides.
    """

    def decorate(decomposition: Rule) -> Rule:
        register(*overloads, decomposition=decomposition, **traits)
        return decomposition

    return decorate


def library(overload: Any, fn: Any = None, **traits: Any) -> Callable[[Rule], AtenSymbol]:
    """Gives an opaque operator a shape rule, and declares that it cannot raise on data."""

    def decorate(meta: Rule) -> AtenSymbol:
        register(overload, meta=meta, fn=fn or overload, **traits)
        return symbol_for(overload)

    return decorate


def gradient(*targets: Any, auxiliary_outputs: int = 0) -> Callable[[Rule], Rule]:
    """Registers `vjp(cotangent, output, *args, **kwargs)` for primitives or operator overloads.

    It returns a gradient, or None, for each leading positional argument, in that argument's shape; a list
    for a list. With several covered outputs `cotangent` is a tuple, where a missing one is None. What the
    rule reads of `output` and `args` becomes a residual, so it should read what torch's own formula saves.
    The rule of a composite serves only where its decomposition applied.
    """

    def decorate(vjp: Rule) -> Rule:
        register(*targets, vjp=vjp, auxiliary_outputs=auxiliary_outputs)
        return vjp

    return decorate


def completed(given: Sequence[Any], *defaults: Any) -> tuple[Any, ...]:
    """The dispatcher leaves out trailing arguments that have their default values."""
    return (*given, *defaults[len(given) :])


def needs_grad(value: Any) -> bool:
    """For rules that get several gradients from one call. Other unwanted gradients are simply dropped."""
    return isinstance(value, Proxy) and value in ACTIVE.get()
