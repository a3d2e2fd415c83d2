"""The symbols that users define. They also work on plain tensors, with the same gradients as in a trace."""

import contextlib
import copy
import inspect
from collections.abc import Callable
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


class Operator(Symbol):
    """`kernel` is the user's function. `reference` is what was given as `like`."""

    def __init__(
        self,
        executor: Executor,
        name: str,
        kernel: Callable[..., Any],
        meta: Callable[..., Any] | None,
        like: Callable[..., Any] | None,
        random: bool,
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
        if self.backward is None and (self.reference is None or self.effects):
            result = self.kernel(*args, **kwargs)  # If it is torch code, then autograd has followed it.
            if any(t.requires_grad for t in tensors_in(result)):
                return result
            return _EagerCall(self, args, kwargs, result).apply()
        return _EagerCall(self, args, kwargs).apply()


def _with_tensors(tree: Any, tensors: Any) -> Any:
    """Fills the places of tensors, and the slots that they have left."""
    remaining = iter(tensors)
    return map_leaves((Tensor, _Slot), lambda _: next(remaining), tree)


class _Slot:
    pass


class _EagerCall:
    """One use of an operator outside a trace, as a node of torch's autograd graph."""

    def __init__(self, op: Operator, args: Any, kwargs: Any, result: Any = None) -> None:
        self.op, self.given, self.result = op, (args, kwargs), result
        self.residuals: Any = None

    def apply(self) -> Any:
        outputs = _Differentiable.apply(self, *tensors_in(self.given))
        return _with_tensors(self.result, outputs)

    def forward(self) -> tuple[list[Tensor], list[Tensor]]:
        """The outputs, and what to save. From here on this object holds no tensor."""
        op, (args, kwargs) = self.op, self.given
        result, residuals = self.result, self.given
        if op.backward is not None and op.augmented_forward is not None:
            result, values = op.augmented_forward(*args, **kwargs)
            residuals = values, {}
        elif result is None:
            result = op.kernel(*args, **kwargs)
        held = self.given, result, residuals
        self.given, self.result, self.residuals = map_leaves(Tensor, lambda _: _Slot(), held)
        return tensors_in(result), tensors_in(residuals)

    def backward(self, saved: Any, cotangents: Any) -> list[Tensor | None]:
        op = self.op
        if op.backward is not None:
            values, options = _with_tensors(self.residuals, saved)
            return self._by_tensor(op.backward(*values, *cotangents, **options))
        if op.reference is None or op.effects:
            raise InvalidTrace(f"{op} has no gradient; give it one with register_backward")
        with torch.enable_grad():
            leaves = [t.detach().requires_grad_(is_differentiable(t.dtype)) for t in saved]
            args, kwargs = _with_tensors(self.residuals, leaves)
            outputs = tensors_in(op.reference(*args, **kwargs))
        pairs = [pair for pair in zip(outputs, cotangents) if pair[0].requires_grad and pair[1] is not None]
        ends, wrt = [y for y, _ in pairs], [leaf for leaf in leaves if leaf.requires_grad]
        found = iter(torch.autograd.grad(ends, wrt, [g for _, g in pairs], allow_unused=True))
        return [next(found) if leaf.requires_grad else None for leaf in leaves]

    def _by_tensor(self, gradients: Any) -> list[Tensor | None]:
        args, kwargs = self.given
        if _count(kwargs):
            raise InvalidTrace(f"{self.op} has a gradient rule, so it must get its tensors by position")
        flat: list[Tensor | None] = []
        for arg, gradient in zip(*paired(self.op, args, list(filter(_count, args)), gradients)):
            flat += gradient if isinstance(gradient, (tuple, list)) else [gradient] * _count(arg)
        return flat


def _count(hollow: Any) -> int:
    return len(leaves_in(_Slot, hollow))


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, use: _EagerCall, *_tensors: Tensor) -> tuple[Tensor, ...]:
        outputs, saved = use.forward()
        ctx.use = use
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.use.backward(ctx.saved_tensors, cotangents)
