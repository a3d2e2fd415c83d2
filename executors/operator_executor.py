"""An executor that puts your own functions in the place of torch's, one call at a time."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tracecomp import torch_internals
from tracecomp.executors.base import ClaimLog, Executor
from tracecomp.ir import (
    BoundSymbol,
    Builder,
    Effect,
    Proxy,
    Symbol,
    Trace,
    current_builder,
    map_proxies,
    proxies_in,
)
from tracecomp.ir.trace import rebind
from tracecomp.ops import prims
from tracecomp.ops.aten import symbol_for
from tracecomp.ops.calls import call
from tracecomp.ops.dtypes import is_differentiable


class _Implementation(NamedTuple):
    replacement: Callable[..., Any]
    checker: Callable[..., Any] | None


class OperatorExecutor(Executor):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._implementations: dict[Any, list[_Implementation]] = {}
        self._likes: dict[Symbol, Callable[..., Any]] = {}

    def register_operator(
        self,
        name: str,
        *,
        fn: Callable[..., Any],
        meta: Callable[..., Any] | None = None,
        like: Callable[..., Any] | None = None,
    ) -> Symbol:
        """Defines a symbol that runs `fn`, which must return new tensors and write to none.

        Give one of `meta`, which maps argument proxies to new ones (see `Proxy.like`), and `like`, a function
        of torch operators that means the same. `like` also gives the gradient, unless a rule is registered.
        """
        if (meta is None) == (like is None):
            raise TypeError(f"the operator {name!r} needs either meta= or like=")

        def meta_from_like(*args: Any, **kwargs: Any) -> Any:
            assert like is not None
            with current_builder().nested():
                return map_proxies(Proxy.like, call(like, *args, **kwargs))

        sym = Symbol(name, fn, meta or meta_from_like, module=self.name, executor=self, reference=like)
        if like is not None:
            self._likes[sym] = like
        return sym

    def register_implementation(
        self, target: Any, replacement: Callable[..., Any], *, checker: Callable[..., Any] | None = None
    ) -> None:
        """Replaces calls of `target`: a torch function, an operator overload or a primitive.

        `replacement` is a symbol, or a function that calls symbols. It and `checker` get the call's arguments,
        with proxies for tensors. Where `checker` returns False, the call is left to the next executor.
        """
        if not callable(target) or not callable(replacement):
            raise TypeError(
                f"register_implementation takes two callables, not {target!r} and {replacement!r}"
            )
        key = symbol_for(target) if torch_internals.is_overload(target) else target
        self._implementations.setdefault(key, []).append(_Implementation(replacement, checker))

    def claim_calls(self, trace: Trace, log: ClaimLog) -> Trace:
        return self._rewrite(trace, log, before_grad=True)

    def claim(self, trace: Trace, log: ClaimLog) -> Trace:
        return self._rewrite(trace, log, before_grad=False)

    def _rewrite(self, trace: Trace, log: ClaimLog, before_grad: bool) -> Trace:
        with trace.builder() as builder:
            changed = self._offer(trace.bound_symbols, builder, log, before_grad)
        return trace.replace(bound_symbols=builder.bound_symbols) if changed else trace

    def _offer(
        self, bsyms: Sequence[BoundSymbol], builder: Builder, log: ClaimLog, before_grad: bool
    ) -> bool:
        """What is not claimed whole is offered again as its subsymbols. Returns whether anything was claimed."""
        changed = False
        for bsym in bsyms:
            builder.follow(bsym)
            with builder.nested() as emitted:
                claimed = self._claim(bsym, log, before_grad)
                if not claimed and bsym.subsymbols and bsym.sym.executor is None:
                    claimed = self._offer(bsym.subsymbols, builder, log, before_grad)
            builder.bound_symbols += emitted if claimed else [bsym]
            changed |= claimed
        return changed

    def _claim(self, bsym: BoundSymbol, log: ClaimLog, before_grad: bool) -> bool:
        sym, args, kwargs = bsym.sym, bsym.args, bsym.kwargs
        if before_grad and sym in self._likes and not sym.has_gradient_rule:
            rebind(bsym, _with_gradient_of(call(self._likes[sym], *args, **kwargs), sym, bsym))
            return True
        # Before autodiff only whole calls are claimed. Operators and primitives wait for what it adds.
        key = sym.fn if before_grad else sym
        if sym.executor is not None or (before_grad and sym.module == "aten" and not bsym.subsymbols):
            return False
        found = self._implementations.get(key) or (
            self._implementations.get(sym, ()) if bsym.subsymbols else ()
        )
        for replacement, checker in found:
            if checker is not None and not checker(*args, **kwargs):
                log.refuse(self, bsym, "its checker returned False")
                continue
            with current_builder().nested() as trial:
                output = replacement(*args, **kwargs)
            has_rules = all(step.sym.executor is None or step.sym.has_gradient_rule for step in trial)
            if before_grad and not has_rules and Effect.RANDOM not in bsym.effects:
                rebind(bsym, _with_gradient_of(_repeat(bsym), replacement, bsym))
            else:
                current_builder().bound_symbols += _with_reference(trial, bsym)
                rebind(bsym, output)
            return True
        return False


def _with_reference(steps: list[BoundSymbol], original: BoundSymbol) -> list[BoundSymbol]:
    """A lone symbol that stands for a call can be checked against that call."""
    if len(steps) == 1 and steps[0].sym.executor is not None and steps[0].sym.reference is None:
        steps[0].sym.reference = original.sym.fn
    return steps


def _repeat(bsym: BoundSymbol) -> Any:
    """Emits `bsym` again with new outputs, and returns them."""
    renamed: dict[Proxy, Proxy] = {}

    def again(step: BoundSymbol) -> BoundSymbol:
        inner = [again(part) for part in step.subsymbols]
        whole = step.all_output or step.output
        renamed.update({p: p.like(strides=p.strides) for p in proxies_in(whole) if p not in renamed})
        output = map_proxies(renamed.__getitem__, whole)
        return step.substitute(renamed).replace(output=output, subsymbols=inner, all_output=None)

    repeated = again(bsym)
    current_builder().bound_symbols.append(repeated)
    return repeated.output


def _with_gradient_of(differentiable: Any, replacement: Callable[..., Any], bsym: BoundSymbol) -> Any:
    """The values of `replacement`, with the gradients of `differentiable`. DCE keeps only what backward reads."""
    args, kwargs = map_proxies(prims.stop_gradient, (bsym.args, bsym.kwargs))
    with current_builder().nested() as steps:
        output = replacement(*args, **kwargs)
    current_builder().bound_symbols += _with_reference(steps, bsym)
    histories = iter(proxies_in(differentiable))

    def join(value: Proxy) -> Proxy:
        history = next(histories, value)
        same_type = value.type_text() == history.type_text()  # If not, `rebind` has the better message.
        return prims.with_history(value, history) if same_type and is_differentiable(value.dtype) else value

    return map_proxies(join, output)
