"""An executor that puts your own functions in the place of torch's, one call at a time."""

import functools
from collections.abc import Container
from typing import Any

from tracecomp import torch_internals
from tracecomp.executors.base import ClaimLog, Executor, Replacement
from tracecomp.executors.custom_operator import Fn, Operator
from tracecomp.executors.foreign import blaming
from tracecomp.ir import BoundSymbol, Effect, Proxy, Symbol, Trace, current_builder, map_proxies, proxies_in
from tracecomp.ops import prims
from tracecomp.ops.aten import AtenSymbol, symbol_for
from tracecomp.ops.dtypes import is_differentiable
from tracecomp.ops.whole_calls import WholeCall, as_outputs, function_of
from tracecomp.transforms.flatten import emit_again, is_claimed, to_primitives
from tracecomp.transforms.grad import active_values


class OperatorExecutor(Executor):
    runs_user_code = True

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._implementations: dict[Any, list[tuple[Fn, Fn | None]]] = {}
        self.targets: list[Any] = []
        self.whole_calls: list[Any] = []

    def register_operator(
        self, name: str, *, fn: Fn, meta: Fn | None = None, like: Fn | None = None, random: bool = False
    ) -> Symbol:
        """Defines a symbol that runs `fn`, which returns tensors and writes to none of its arguments.

        Give one of `meta`, which maps argument proxies to new ones (see `Proxy.like`), and `like`, a function
        of torch operators that means the same. `like` also gives the gradient, unless a rule is registered.
        Calls of a `random` operator keep their order, and are never merged, dropped or repeated.
        """
        if (meta is None) == (like is None):
            raise TypeError(f"the operator {name!r} needs either meta= or like=")
        if not isinstance(name, str) or not callable(fn) or not callable(meta or like):
            raise TypeError(f"register_operator takes a name and functions, not {(name, fn, meta or like)}")
        return Operator(self, name, fn, meta, like, random)

    def register_implementation(self, target: Any, replacement: Fn, *, checker: Fn | None = None) -> None:
        """Replaces calls of `target`: a torch function, an operator from `torch.ops`, a primitive, a module
        class or a Python function.

        `replacement` is a symbol, or a function that calls symbols. It and `checker` get the call's
        arguments, with proxies for tensors. Where `checker` returns False, the next executor gets the call.
        For a module class, their first argument stands for the module.
        """
        if not callable(replacement) or not (checker is None or callable(checker)):
            raise TypeError(f"the replacement and the checker must be functions, not {replacement, checker}")
        overloads = torch_internals.overloads_of(target)
        if not overloads and not isinstance(target, Symbol) and not torch_internals.is_torch_function(target):
            if function_of(target) is None:
                raise TypeError(
                    f"{target!r} never appears in a trace; the target must be a function of torch such as "
                    "F.gelu, an operator from torch.ops, a primitive, a module class or a Python function"
                )
            self.whole_calls.append(target)
        self.targets.append(target)
        for key in [symbol_for(overload) for overload in overloads] or [target]:
            self._implementations.setdefault(key, []).append((replacement, checker))

    def claim_calls(self, trace: Trace, log: ClaimLog) -> Trace:
        for claim in [self._claim_whole_call] * bool(self.whole_calls) + [self._claim_call]:
            wrt = [arg for arg in trace.args if arg.requires_grad]
            active = active_values(to_primitives(trace.bound_symbols), wrt)
            trace = trace.rewrite(functools.partial(claim, active=active, log=log), nested=True)
        return trace

    def claim(self, trace: Trace, log: ClaimLog) -> Trace:
        return trace.rewrite(lambda bsym: self._claim_step(bsym, log))

    def _choose(self, key: Any, bsym: BoundSymbol, log: ClaimLog) -> Fn | None:
        for replacement, checker in self._implementations.get(key, ()):
            with blaming(f"the checker for {bsym.sym}"), current_builder().nested():
                if checker is not None and isinstance(bsym.sym, WholeCall):
                    checker = bsym.sym.adapt(checker)
                if checker is None or checker(*bsym.args, **bsym.kwargs):
                    return replacement
            log.refuse(self, bsym, "its checker returned False")
        return None

    def _claim_whole_call(self, bsym: BoundSymbol, active: Container[Proxy], log: ClaimLog) -> Any:
        """An operator with `like` is left for `_claim_call`, which gives it that gradient."""
        if not isinstance(bsym.sym, WholeCall) or not (chosen := self._choose(bsym.sym.target, bsym, log)):
            return None
        adapted = bsym.sym.adapt(chosen)
        return self._replace(bsym, lambda *operands: as_outputs(bsym, adapted(*operands)), active, log)

    def _claim_call(self, bsym: BoundSymbol, active: Container[Proxy], log: ClaimLog) -> Any:
        """Before autodiff only whole calls are claimed. Primitives and library calls come after it."""
        sym, needs_gradient = bsym.sym, any(proxy in active for proxy in bsym.outputs)
        if isinstance(sym, Operator) and sym.executor is self:
            if not needs_gradient or sym.has_gradient_rule or sym.reference is None or sym.effects:
                return None
            return _with_gradient_of(sym.emit_reference(*bsym.args, **bsym.kwargs), sym, bsym)
        # Torch's autograd runs an operator that has no rule of ours, and no executor sees it later.
        waits = not bsym.subsymbols and (sym.has_gradient_rule or not needs_gradient)
        if is_claimed(bsym) or waits or isinstance(sym, WholeCall):
            return None
        is_call = not isinstance(sym, AtenSymbol) and sym not in self._implementations
        replacement = self._choose(sym.fn if is_call else sym, bsym, log)
        return replacement and self._replace(bsym, replacement, active, log)

    def _replace(self, bsym: BoundSymbol, replacement: Any, active: Container[Proxy], log: ClaimLog) -> Any:
        """The original gives the gradient, unless each operator in the replacement has its own."""
        output, steps = _attempt(replacement, bsym, bsym.args, bsym.kwargs)
        operators = [step.sym for step in to_primitives(steps) if is_claimed(step)]
        log.replacements[bsym] = Replacement(self.name, replacement, [*operators, bsym.sym][0].name)
        like_serves = isinstance(bsym.sym, WholeCall)
        has_rules = all(sym.has_gradient_rule or (like_serves and sym.reference) for sym in operators)
        needs_gradient = any(proxy in active for proxy in bsym.outputs)
        if needs_gradient and not (has_rules or Effect.RANDOM in bsym.effects):
            return _with_gradient_of(emit_again(bsym), replacement, bsym)
        current_builder().bound_symbols += steps
        return output

    def _claim_step(self, bsym: BoundSymbol, log: ClaimLog) -> Any:
        replacement = None if is_claimed(bsym) else self._choose(bsym.sym, bsym, log)
        if replacement is None:
            return None
        output, steps = _attempt(replacement, bsym, bsym.args, bsym.kwargs)
        names = [step.sym.name for step in steps if is_claimed(step)]
        if not names:
            current_builder().bound_symbols += steps
            return output
        # As one step with the arguments of the original, it can be checked against that.
        whole = Symbol(names[0], replacement, module=self.name, executor=self, reference=bsym.sym.fn)
        output = map_proxies(Proxy.like, output)
        return whole.emit(bsym.args, bsym.kwargs, output, effects=bsym.effects)


def _attempt(replacement: Fn, bsym: BoundSymbol, args: Any, kwargs: Any) -> tuple[Any, list[BoundSymbol]]:
    """The output of `replacement`, and its steps, which are not yet in the trace."""
    with blaming(f"the replacement for {bsym.sym}"), current_builder().nested() as steps:
        output = replacement(*args, **kwargs)
        if output is None:
            raise TypeError("it returned None; use a checker to decline a call")
    random = bsym.effects & Effect.RANDOM
    steps = [step.replace(effects=step.effects | random) if is_claimed(step) else step for step in steps]
    return output, steps


def _with_gradient_of(differentiable: Any, replacement: Fn, bsym: BoundSymbol) -> Any:
    """The values of `replacement` with the gradients of `differentiable`, whose unread steps DCE drops."""
    output, steps = _attempt(replacement, bsym, *map_proxies(prims.stop_gradient, (bsym.args, bsym.kwargs)))
    current_builder().bound_symbols += steps
    histories = iter(proxies_in(differentiable))

    def join(value: Proxy) -> Proxy:
        history = next(histories, value)
        same_type = value.type_text() == history.type_text()  # If not, `rewrite` has the better message.
        return prims.with_history(value, history) if same_type and is_differentiable(value.dtype) else value

    return map_proxies(join, output)
