"""Expands each `grad` step of a trace into the backward that it stands for, by the grad transform."""

from collections.abc import Iterable, Sequence

from tracecomp.ir import BoundSymbol, Effect, Proxy, Trace, current_builder
from tracecomp.ir.builder import setting
from tracecomp.ir.trace import rebind
from tracecomp.ops import differentiation, lang, prims
from tracecomp.ops.aten import ACTIVE
from tracecomp.ops.differentiation import CREATES_GRAPH, edge, taped
from tracecomp.ops.dtypes import is_differentiable
from tracecomp.transforms import grad
from tracecomp.transforms.dce import dce
from tracecomp.transforms.flatten import flatten, to_primitives
from tracecomp.transforms.segments import Dataflow


def expand_inner_gradients(trace: Trace) -> Trace:
    """Goes through the trace in order, so a later step may differentiate what an earlier one has become."""
    units = flatten(trace.bound_symbols, grad.is_unit)
    steps = [bsym for bsym in units if bsym.sym is differentiation.grad]
    if not steps:
        return trace
    wanted: dict[int, list[Proxy]] = {}
    for step in steps:
        _, inputs, _, hooked, _, run = step.args
        wanted.setdefault(run, []).extend([*inputs, *(value for value, _ in hooked)])
    leaves = [arg for arg in trace.args if arg.requires_grad]
    forward, backwards = _Forward(leaves), {}
    with trace.builder() as builder:
        for bsym in units:
            if bsym.sym is not differentiation.grad:
                forward.extend([bsym])
                continue
            with builder.nested() as emitted:
                run = bsym.args[-1]
                if run not in backwards:
                    backwards[run] = _Backward(forward, bsym, wanted[run])
                backwards[run].answer(bsym)
            forward.extend(emitted)
    expanded = dce(trace.replace(bound_symbols=_opened(forward.steps(range(len(forward.units))))))
    if forward.by_rule and not Dataflow.of(expanded, leaves, ()).reaches.keys().isdisjoint(forward.by_rule):
        raise NotImplementedError(
            "an operator with an augmented forward is differentiated inside and outside"
        )
    return expanded


def _opened(units: Sequence[BoundSymbol]) -> list[BoundSymbol]:
    """A second derivative may read values from inside an operator, which then gives way to its steps."""
    made = {proxy for unit in units for proxy in unit.outputs}
    hidden = {proxy for unit in units for proxy in unit.inputs} - made
    return flatten(units, lambda bsym: all(hidden.isdisjoint(leaf.outputs) for leaf in bsym.leaves()))


class _Forward:
    """All that has been computed so far, in the units that autodiff sees."""

    def __init__(self, leaves: Sequence[Proxy]) -> None:
        self.leaves = leaves
        self.units: list[BoundSymbol] = []
        self.residuals: dict[int, grad.Residuals] = {}  # of the units that a backward has gone through
        self.made_at: dict[Proxy, int] = {}
        self.by_rule: set[Proxy] = set()  # what registered augmented forwards give in their operators' place

    def extend(self, bsyms: Iterable[BoundSymbol]) -> None:
        for unit in flatten(bsyms, grad.is_unit):
            self.made_at.update(dict.fromkeys(grad.made_by(unit), len(self.units)))
            self.units.append(unit)

    def steps(self, places: Iterable[int]) -> list[BoundSymbol]:
        known = self.residuals
        return [step for at in places for step in (known[at].steps if at in known else [self.units[at]])]

    def origin(self, value: Proxy) -> Proxy:
        """A write that autograd does not see gives a tensor a new value, but its gradient stays one."""
        while value in self.made_at and (unit := self.units[self.made_at[value]]).sym is prims.with_history:
            value = unit.args[1]
        return value

    def ancestors(self, values: Iterable[Proxy]) -> list[int]:
        pending, found = list(values), set()
        for value in pending:
            if (place := self.made_at.get(value)) is not None and place not in found:
                found.add(place)
                pending += [p for p in grad.gradient_inputs(self.units[place]) if is_differentiable(p.dtype)]
        return sorted(found)

    def augment(self, place: int, requiring_grad: set[Proxy]) -> None:
        if place in self.residuals:
            return
        unit = self.units[place].with_all_outputs()
        current_builder().follow(unit)
        if Effect.WRITES in unit.effects:
            raise NotImplementedError(f"an inner backward goes through {unit.sym}")
        unit = self.units[place] = unit if unit.sym.has_gradient_rule else taped(unit, requiring_grad)
        record = self.residuals[place] = grad.augment(unit)
        for step in to_primitives(record.steps):
            self.made_at.update(dict.fromkeys(grad.made_by(step), place))
        if record.rule_output is not None:
            self.by_rule.update(grad.made_by(unit))


class _Backward:
    """One backward, written as far as the gradients that have been asked for need it.

    It goes through the forward in reverse, as torch's engine does, so it meets hooks in the same order.
    """

    def __init__(self, forward: _Forward, step: BoundSymbol, wanted: Sequence[Proxy]) -> None:
        outputs, _, cotangents, _, self.create_graph, self.run = step.args
        self.forward, self.hooks_seen = forward, 0
        ancestors, active = forward.ancestors(outputs), set(map(forward.origin, wanted))
        requiring_grad = grad.active_values(forward.steps(ancestors), [*forward.leaves, *active])
        self.pending: list[int] = []  # the units on the way from the inputs to the outputs
        self.first_use: dict[Proxy, int] = {}
        for place in ancestors:
            if sources := active.intersection(grad.gradient_inputs(forward.units[place])):
                forward.augment(place, requiring_grad)
                steps = forward.steps([place])
                grad.spread([forward.units[place], *steps, *to_primitives(steps)], active)
                self.first_use.update(dict.fromkeys(sources - self.first_use.keys(), place))
                self.pending.append(place)
        current_builder().follow(step)
        self.on_the_way = set(self.pending)
        self.gradients = grad.Gradients(active, {})
        seeds = [lang.convert(cotangent, output.dtype) for output, cotangent in zip(outputs, cotangents)]
        for output, seed in zip(outputs, [edge(seed, "cotangent", self.run) for seed in seeds]):
            self.gradients.add(output, seed)

    def answer(self, step: BoundSymbol) -> None:
        _, inputs, _, hooked, _, _ = step.args
        for value, gradient in hooked[self.hooks_seen :]:
            self._complete([value := self.forward.origin(value)])
            place = self.forward.made_at.get(value)
            if place in self.on_the_way and not (self.pending and self.pending[-1] >= place):
                raise NotImplementedError("hooks run in another order than the values were made in")
            self.gradients.totals[value] = gradient
        self.hooks_seen = len(hooked)
        inputs = list(map(self.forward.origin, inputs))
        self._complete(inputs)
        current_builder().follow(step)
        found = list(map(self.gradients.of, inputs))
        found = [lang.full_like(p, 0) if total is None else total for p, total in zip(inputs, found)]
        rebind(step, [edge(gradient, "gradient", self.run) for gradient in found])

    def _complete(self, values: Sequence[Proxy]) -> None:
        """Pulls back through every unit that reads one of `values`."""
        stop = min(self.first_use.get(value, len(self.forward.units)) for value in values)
        builder = current_builder()
        with setting(CREATES_GRAPH, self.create_graph), setting(ACTIVE, self.gradients.active):
            while self.pending and self.pending[-1] >= stop:
                record = self.forward.residuals[self.pending.pop()]
                builder.follow(record.bsym)
                builder.scope = None  # What a block saves is its forward's matter.
                grad.pull_back(record, self.gradients)
