"""The grad transform: an augmented forward that attaches residuals, and a backward that finds them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tracecomp.ir import BoundSymbol, InvalidTrace, Proxy, Symbol, Trace, map_proxies, proxies_in
from tracecomp.ir.builder import current_builder, setting
from tracecomp.ir.trace import rebind
from tracecomp.ops import boundary, lang, prims
from tracecomp.ops.aten import ACTIVE
from tracecomp.ops.dtypes import is_differentiable
from tracecomp.transforms.flatten import flatten, is_claimed, to_primitives

_BLOCKS_GRADIENT = (prims.stop_gradient, boundary.detached, boundary.data_of)


def is_unit(bsym: BoundSymbol) -> bool:
    """Whether autodiff treats `bsym` as a whole."""
    return bsym.sym.has_gradient_rule or is_claimed(bsym)


def gradient_inputs(bsym: BoundSymbol) -> Sequence[Proxy]:
    if bsym.sym in _BLOCKS_GRADIENT:
        return ()
    return bsym.inputs[1:] if bsym.sym is prims.with_history else bsym.inputs


def active_values(bsyms: Iterable[BoundSymbol], wrt: Iterable[Proxy]) -> set[Proxy]:
    """The values that vary, differentiably, with `wrt`."""
    bsyms = list(bsyms)
    return spread(bsyms, {*wrt, *(bsym.output for bsym in bsyms if bsym.sym in boundary.LEAF_MAKERS)})


def spread(bsyms: Iterable[BoundSymbol], active: set[Proxy]) -> set[Proxy]:
    """Adds to `active` what `bsyms` compute from it."""
    for bsym in bsyms:
        if not active.isdisjoint(gradient_inputs(bsym)):
            active.update(proxy for proxy in bsym.outputs if is_differentiable(proxy.dtype))
    return active


@dataclass(eq=False)
class Residuals:
    """What the backward of one bound symbol needs."""

    bsym: BoundSymbol
    values: Any
    steps: Sequence[BoundSymbol]  # its forward
    rule_output: Any = None  # what a registered augmented forward returned

    @staticmethod
    def plain(bsym: BoundSymbol) -> "Residuals":
        return Residuals(bsym, bsym.args if bsym.sym.vjp is None else (bsym.output, *bsym.args), [bsym])


@dataclass
class AugmentedForward:
    trace: Trace
    residuals: dict[Proxy, Residuals]  # under every proxy output, since DCE may remove any of them
    active: set[Proxy]


def augmented_forward(trace: Trace, wrt: Iterable[Proxy]) -> AugmentedForward:
    units = flatten(trace.bound_symbols, is_unit)
    active, residuals = active_values(units, wrt), {}
    with trace.builder() as builder:
        for bsym in units:
            builder.follow(bsym)
            if active.isdisjoint(bsym.outputs):  # So is one whose outputs are all literals.
                builder.bound_symbols.append(bsym)
                continue
            record = augment(bsym)
            builder.bound_symbols += record.steps
            residuals.update(dict.fromkeys(made_by(record.bsym), record))
    trace = trace.replace(name="grad", bound_symbols=builder.bound_symbols)
    return AugmentedForward(trace, residuals, active_values(to_primitives(trace.bound_symbols), active))


def made_by(bsym: BoundSymbol) -> list[Proxy]:
    """Its outputs, without the inputs that it passes through: their gradient needs no rule."""
    inputs = set(bsym.inputs)
    return [proxy for proxy in bsym.outputs if proxy not in inputs]


def augment(bsym: BoundSymbol) -> Residuals:
    sym = bsym.sym
    if sym.augmented_forward is None:
        return Residuals.plain(bsym.with_all_outputs())  # The rule may read an output that nothing else does.
    with current_builder().nested() as steps:
        result = sym.augmented_forward(*bsym.args, **bsym.kwargs)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], (tuple, list))):
            raise InvalidTrace(f"the augmented forward of {sym} must return (outputs, a tuple of residuals)")
        rebind(bsym, result[0])
    return Residuals(bsym, result[1], steps, result[0])


def backward(forward: AugmentedForward, cotangents: dict[Proxy, Proxy]) -> dict[Proxy, Proxy]:
    """Emits the backward, and returns the gradients of the forward's arguments. A missing one is absent."""
    gradients, done = Gradients(forward.active, cotangents), set()
    with setting(ACTIVE, forward.active):
        for bsym in reversed(forward.trace.bound_symbols):
            record = next((forward.residuals[p] for p in made_by(bsym) if p in forward.residuals), None)
            if record is not None and record not in done:
                done.add(record)
                current_builder().follow(bsym)
                pull_back(record, gradients)
    return {arg: total for arg in forward.trace.args if (total := gradients.take(arg)) is not None}


class Gradients:
    def __init__(self, active: set[Proxy], cotangents: dict[Proxy, Proxy]) -> None:
        self.active, self.totals = active, dict(cotangents)
        self._passed_on: dict[Proxy, Proxy | None] = {}

    def take(self, value: Proxy) -> Proxy | None:
        total = self.totals.pop(value, None)
        self._passed_on.setdefault(value, total)
        return total

    def of(self, value: Proxy) -> Proxy | None:
        return self.totals.get(value, self._passed_on.get(value))

    def add(self, value: Proxy, gradient: Proxy) -> None:
        self.totals[value] = self.totals[value] + gradient if value in self.totals else gradient

    def distribute(self, bsym: BoundSymbol, args: Sequence[Any], gradients: Any) -> None:
        for arg, gradient in zip(args, gradients if isinstance(gradients, (tuple, list)) else (gradients,)):
            if gradient is None:
                continue
            if isinstance(arg, (tuple, list)):
                self.distribute(bsym, arg, gradient)
            elif isinstance(arg, Proxy) and arg in self.active:
                if not isinstance(gradient, Proxy) or gradient.shape != arg.shape:
                    raise InvalidTrace(
                        f"the backward of {bsym.sym} gives {gradient!r} as the gradient of {arg!r}"
                    )
                self.add(arg, lang.convert(gradient, arg.dtype))


def pull_back(record: Residuals, gradients: Gradients) -> None:
    bsym, sym = record.bsym, record.bsym.sym
    covered = bsym.output[: -sym.auxiliary_outputs] if sym.auxiliary_outputs else bsym.output
    covered = covered[0] if sym.auxiliary_outputs and len(covered) == 1 else covered
    if record.rule_output is not None:
        for output, given in zip(_flat(covered), _flat(record.rule_output)):
            if output is not None and (gradient := gradients.take(output)) is not None:
                gradients.add(given, gradient)
        covered = record.rule_output
    passed_through = set(bsym.inputs)
    cotangent = map_proxies(lambda proxy: None if proxy in passed_through else gradients.take(proxy), covered)
    if bsym.subsymbols or record.rule_output is not None:
        _pull_back_inner_values(record, gradients)
    elif not gradients.totals.keys().isdisjoint(made_by(bsym)):
        raise NotImplementedError(f"the gradient rule of {sym} does not cover all of its outputs")
    if not proxies_in(cotangent):
        return
    if sym.vjp is not None and sym.backward is None:
        return gradients.distribute(bsym, bsym.args, sym.vjp(cotangent, *record.values, **bsym.kwargs))
    if sym.backward is None:
        raise NotImplementedError(f"{sym} has no gradient rule")
    given = [c if isinstance(c, Proxy) else None for c in _flat(cotangent)]
    if not gradients.active.isdisjoint(proxies_in(bsym.kwargs)):
        raise InvalidTrace(f"{sym} has a gradient rule, so it must get its tensors by position")
    result = sym.backward(*record.values, *given, **({} if record.rule_output is not None else bsym.kwargs))
    gradients.distribute(bsym, *paired(sym, bsym.args, [arg for arg in bsym.args if proxies_in(arg)], result))


def paired(sym: Symbol, args: Sequence[Any], tensors: Sequence[Any], result: Any) -> tuple[Any, Any]:
    """A registered backward gives a gradient for each argument, or for each of those that hold tensors."""
    result = tuple(result) if isinstance(result, (tuple, list)) else (result,)
    if len(result) not in (len(tensors), len(args)):
        raise InvalidTrace(f"the backward of {sym} gives {len(result)} gradients for {len(tensors)} tensors")
    return args if len(result) == len(args) else tensors, result


def _pull_back_inner_values(record: Residuals, gradients: Gradients) -> None:
    """In a second derivative, cotangents also arrive at saved values from inside a rule's forward."""
    steps = record.steps if record.rule_output is not None else record.bsym.subsymbols
    for step in reversed(to_primitives(steps)):
        if gradient_inputs(step) and not gradients.totals.keys().isdisjoint(step.outputs):
            pull_back(Residuals.plain(step.replace(subsymbols=())), gradients)


def _flat(output: Any) -> list[Any]:
    is_nested = isinstance(output, (tuple, list))
    return [leaf for item in output for leaf in _flat(item)] if is_nested else [output]
