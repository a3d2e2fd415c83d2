"""The symbols that users define. They also work on plain tensors, with the same gradients as in a trace."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from tracecomp.executors.base import Executor
from tracecomp.executors.foreign import blaming
from tracecomp.ir import Effect, InvalidTrace, Proxy, Symbol, current_builder, map_proxies, proxies_in
from tracecomp.ir.builder import ACTIVE_BUILDER
from tracecomp.ir.proxy import leaves_in, map_leaves, tensors_in
from tracecomp.ops.calls import AUTOCAST, Autocast, call
from tracecomp.ops.dtypes import is_differentiable
from tracecomp.ops.whole_calls import autocast_now, under
from tracecomp.transforms.grad import paired

Fn = Callable[..., Any]


class Operator(Symbol):
    """`kernel` is the user's function. `reference` is what was given as `like`."""

    def __init__(
        self, executor: Executor, name: str, kernel: Fn, meta: Fn | None, like: Fn | None, random: bool
    ) -> None:
        effects = Effect.RANDOM if random else Effect.NONE
        super().__init__(name, self._run, self._shapes, executor.name, effects=effects, executor=executor)
        self.kernel, self.reference, self._meta = kernel, like, meta
        self.autocast: Autocast = ()
        self._variants: dict[Autocast, Operator] = {}
        self._signature = None
        with contextlib.suppress(TypeError, ValueError):  # Built-in functions have none.
            self._signature = inspect.signature(kernel)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs and self._signature is not None:  # Gradient rules go by position.
            bound = self._signature.bind(*args, **kwargs)
            args, kwargs = bound.args, bound.kwargs
        autocast = autocast_now() if ACTIVE_BUILDER.get() is None else AUTOCAST.get()
        return Symbol.__call__(self._under(autocast) if autocast else self, *args, **kwargs)

    def _under(self, autocast: Autocast) -> "Operator":
        """Compiled code runs with autocast off, so the operator takes it along."""
        if autocast not in self._variants:
            variant = self._variants[autocast] = copy.copy(self)
            variant.fn, variant.meta, variant.autocast = variant._run, variant._shapes, autocast
            for name in ("kernel", "reference", "augmented_forward", "backward"):
                if (function := getattr(self, name)) is not None:
                    setattr(variant, name, under(autocast)(function))
        return self._variants[autocast]

    def emit_reference(self, *args: Any, **kwargs: Any) -> Any:
        assert self.reference is not None
        with under(self.autocast):
            return call(self.reference, *args, **kwargs)

    def _shapes(self, *args: Any, **kwargs: Any) -> Any:
        with blaming(f"the shape rule of {self}"), current_builder().nested() as steps:
            if self._meta is not None:
                output = self._meta(*args, **kwargs)
            else:
                output = self.emit_reference(*args, **kwargs)
            if not proxies_in(output) or tensors_in(output):
                raise InvalidTrace(f"it must return proxies, such as x.like(), not {output!r:.80}")
            if any(Effect.RANDOM in step.effects for step in steps):
                self.effects |= Effect.RANDOM
            return map_proxies(Proxy.like, output)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or not any(t.requires_grad for t in tensors_in((args, kwargs))):
            return self.kernel(*args, **kwargs)
        result = None
        if self.backward is None and (self.reference is None or self.effects):
            result = self.kernel(*args, **kwargs)  # If it is torch code, then autograd has followed it.
            if any(t.requires_grad for t in tensors_in(result)):
                return result
        results = [result]
        outputs = _EagerCall.apply(self, (args, kwargs), results, *tensors_in((args, kwargs)))
        return _with_tensors(results[0], outputs)


def _with_tensors(tree: Any, tensors: Any) -> Any:
    """Fills the slots that tensors have left."""
    remaining = iter(tensors)
    return map_leaves(_Slot, lambda _: next(remaining), tree)


class _Slot:
    pass


class _EagerCall(torch.autograd.Function):
    """One use of an operator outside a trace. `results` gets its result, unless it has that already."""

    @staticmethod
    def forward(ctx: Any, op: Operator, given: Any, results: list[Any], *_: Tensor) -> tuple[Tensor, ...]:
        (args, kwargs), result, residuals = given, results[0], given
        if op.backward is not None and op.augmented_forward is not None:
            result, values = op.augmented_forward(*args, **kwargs)
            residuals = values, {}
        elif result is None:
            result = op.kernel(*args, **kwargs)
        ctx.op, held = op, (given, result, residuals)
        ctx.given, results[0], ctx.residuals = map_leaves(Tensor, lambda _: _Slot(), held)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors_in(residuals))
        return tuple(tensors_in(result))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        op, saved = ctx.op, ctx.saved_tensors
        if op.backward is not None:
            values, options = _with_tensors(ctx.residuals, saved)
            return None, None, None, *_by_tensor(op, ctx.given, op.backward(*values, *cotangents, **options))
        if op.reference is None or op.effects:
            raise InvalidTrace(f"{op} has no gradient; give it one with register_backward")
        with torch.enable_grad():
            leaves = [t.detach().requires_grad_(is_differentiable(t.dtype)) for t in saved]
            args, kwargs = _with_tensors(ctx.residuals, leaves)
            outputs = tensors_in(op.reference(*args, **kwargs))
        pairs = [(y, g) for y, g in zip(outputs, cotangents) if y.requires_grad and g is not None]
        ends, wrt = [y for y, _ in pairs], [leaf for leaf in leaves if leaf.requires_grad]
        found = iter(torch.autograd.grad(ends, wrt, [g for _, g in pairs], allow_unused=True))
        return None, None, None, *[next(found) if leaf.requires_grad else None for leaf in leaves]


def _by_tensor(op: Operator, given: Any, gradients: Any) -> Iterator[Tensor | None]:
    args, kwargs = given
    if leaves_in(_Slot, kwargs):
        raise InvalidTrace(f"{op} has a gradient rule, so it must get its tensors by position")
    for arg, found in zip(*paired(op, args, [arg for arg in args if leaves_in(_Slot, arg)], gradients)):
        yield from found if isinstance(found, (tuple, list)) else [found] * len(leaves_in(_Slot, arg))
