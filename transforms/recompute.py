"""Decides which activations wait for a backward inside the trace, and has it compute the others again.

The same minimum cut chooses as for an autograd node. Checkpointed blocks and `memory_budget` keep less still.
"""

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tracecomp.ir import BoundSymbol, Effect, Kind, Proxy, Trace, Uses, current_builder, substitute
from tracecomp.ops.differentiation import edge, kept
from tracecomp.transforms.dce import live_part
from tracecomp.transforms.ownership import Bases
from tracecomp.transforms.rematerialize import choose_saved, computing, next_to_producers
from tracecomp.transforms.stages import BudgetError, cuts_every

_MOST_STAGES = 16

Blocks = Mapping[BoundSymbol, Hashable]  # What is made inside one is not kept, unless it is read outside.


class _Plan(NamedTuple):
    forward: list[BoundSymbol]
    backward: list[BoundSymbol]  # with the forward's steps that it repeats
    held_bytes: int


def recompute_activations(trace: Trace, budget: float | None) -> Trace:
    """For a simplified trace, in which a backward still shares all the values that it can."""
    bsyms, result, done = trace.bound_symbols, [], 0
    if not (spans := list(_backward_spans(bsyms))):
        return trace
    uses = Uses(bsyms, trace.outputs)
    with trace.builder():
        for start, stop in spans:
            alive = {p for bsym in bsyms[done:stop] for p in bsym.outputs if uses.last(p) >= stop}
            plan = _Planner(bsyms[done:start], bsyms[start:stop], alive).within(budget)
            result += plan.forward + _with_new_names(plan)
            done = stop
    return trace.replace(bound_symbols=live_part([*result, *bsyms[done:]], trace.outputs))


def _backward_spans(bsyms: Sequence[BoundSymbol]) -> Iterator[tuple[int, int]]:
    """Each starts after its cotangents. It ends with its last gradient, or where data may decide a size."""
    edges = [(place, *bsym.args[1:]) for place, bsym in enumerate(bsyms) if bsym.sym is edge]
    for _, run in itertools.groupby(edges, lambda each: each[2]):
        places = {side: place for place, side, _ in run}
        if (start := places.get("cotangent", len(bsyms)) + 1) <= (stop := places.get("gradient", 0)):
            guards = (place for place in range(start, stop) if Effect.GUARDS in bsyms[place].effects)
            yield start, next(guards, stop + 1)


class _Planner:
    def __init__(
        self, forward: Sequence[BoundSymbol], backward: Sequence[BoundSymbol], alive: set[Proxy]
    ) -> None:
        self.forward, self.steps = forward, [*forward, *backward]
        self.producers = {proxy: bsym for bsym in self.steps for proxy in bsym.outputs}
        self.base = Bases(self.steps)
        self.earlier = {p for bsym in self.steps for p in bsym.inputs if p not in self.producers}
        self.alive = self.earlier | {p for bsym in forward for p in bsym.outputs if p in alive}
        self.seeds = [bsym.output for bsym in forward if bsym.sym is edge and bsym.args[1] == "cotangent"]
        results = [proxy for bsym in backward for proxy in bsym.outputs if proxy in alive]
        self.backward = Trace(self.seeds, backward, tuple(results))
        late, self.dependent = set(self.seeds), []
        for bsym in backward:
            if bsym.effects or not late.isdisjoint(bsym.inputs):
                self.dependent.append(bsym)
                late.update(bsym.outputs)

    def within(self, budget: float | None) -> _Plan:
        given = {bsym: bsym.scope for bsym in self.forward if bsym.scope and bsym.scope.name == "checkpoint"}
        plan = self._plan(given)
        if budget is None or plan.held_bytes <= budget:
            return plan
        sizes = [0 if b.sym.aliases else sum(proxy.nbytes for proxy in b.outputs) for b in self.forward]
        # More stages keep more boundaries, but hold less at once in backward.
        for count in range(min(_MOST_STAGES, round(sum(map(bool, sizes)) ** 0.5)), 0, -1):
            cuts = cuts_every(self.forward, sizes, max(sum(sizes), 1) / count)
            stages = dict(zip(self.forward, itertools.accumulate(at in cuts for at in range(len(sizes)))))
            plan = self._plan({**stages, **given})
            if plan.held_bytes <= budget:
                break
        else:
            raise BudgetError.below(budget, plan.held_bytes)
        for last in range(len(cuts), 0, -1):  # What room is left spares the last ones their second run.
            trial = self._plan({**{bsym: at for bsym, at in stages.items() if at < last}, **given})
            if trial.held_bytes > budget:
                break
            plan = trial
        return plan

    def _plan(self, blocks: Blocks) -> _Plan:
        crossing = {
            proxy
            for bsym in self.forward
            for proxy in bsym.inputs
            if proxy in self.producers and blocks.get(self.producers[proxy]) != blocks.get(bsym)
        }
        fixed = {p for bsym in self.forward if bsym.effects and bsym in blocks for p in bsym.outputs}
        fixed |= self.alive | crossing
        inner = {proxy for bsym in blocks for proxy in bsym.outputs} - fixed
        for bsym in self.backward.bound_symbols:  # Masks, which the cut may want made in the forward.
            inner.update(() if inner.isdisjoint(bsym.inputs) else bsym.outputs)
        saved = [p for p in choose_saved(self.backward, self.producers, fixed) if p not in inner]
        forward = computing(self.forward, saved, self.earlier, self.producers)
        given = {*saved, *fixed, *self.seeds}
        backward = computing(self.dependent, self.backward.outputs, given, self.producers)
        held = {self.base(p) for bsym in backward for p in bsym.inputs if p in given}
        held.difference_update(map(self.base, (*self.alive, *self.seeds)))
        return _Plan(next_to_producers(forward, len(self.forward)), backward, sum(p.nbytes for p in held))


def _with_new_names(plan: _Plan) -> list[BoundSymbol]:
    """The backward, in which the steps that repeat the forward's have results of their own."""
    uses = Uses(plan.forward)
    renamed: dict[Proxy, Proxy] = {}
    last_call = max((at for at, bsym in enumerate(plan.forward) if bsym.sym.kind is Kind.CALL), default=-1)
    with current_builder().nested() as steps:
        for bsym in plan.backward:
            current_builder().follow(bsym)
            if uses.made_at.keys().isdisjoint(bsym.outputs):
                bsym.substitute(renamed).emit()
                continue
            for proxy in bsym.inputs:  # What follows the last library call may share the forward's kernels.
                if proxy not in renamed and uses.made_at.get(proxy, last_call) < last_call:
                    renamed[proxy] = kept(proxy)
            repeated = bsym.substitute(renamed)
            renamed.update({proxy: proxy.twin() for proxy in bsym.outputs})
            repeated.replace(output=substitute(bsym.output, renamed), subsymbols=()).emit()
    return steps
