"""Fits a call's saved activations into `memory_budget`, by recomputing it a stage at a time."""

import itertools
from collections.abc import Callable, Collection, Iterable

from tracecomp.ir import BoundSymbol, Proxy, Scope
from tracecomp.runtime.program import Part, Program
from tracecomp.tracer.recording.autograd_parts import checkpoint_scope
from tracecomp.transforms.segments import Dataflow, boundaries
from tracecomp.transforms.stages import BudgetError, activation_bytes, cuts_every

_MOST_STAGES = 64


def _size(proxies: Iterable[Proxy], weights: Collection[Proxy]) -> int:
    return sum(proxy.nbytes for proxy in set(proxies) if proxy not in weights)


def _saved_by(part: Part) -> list[Proxy]:
    if part.node is not None:
        return part.node.saved
    by_formula = part.segment.by_torch and not part.segment.bound_symbols[0].sym.aliases
    return [*part.inputs, *part.outputs] if by_formula else []  # At most, for all that we can tell.


def _stage_inputs(flow: Dataflow, cuts: Collection[int]) -> list[list[Proxy]]:
    bsyms, edges = flow.trace.bound_symbols, [0, *sorted(cuts), None]
    stages: list[list[BoundSymbol]] = [list(bsyms[start:stop]) for start, stop in itertools.pairwise(edges)]
    return [inputs for inputs, _ in boundaries(stages, ())]


def fit(
    program: Program, budget: float, weights: Collection[Proxy], replan: Callable[[Collection[int]], Program]
) -> tuple[Program, dict[int, Scope]]:
    """Gives the program to run and the stages to recompute. `weights` do not count as activations."""
    if _size((proxy for part in program.parts for proxy in _saved_by(part)), weights) <= budget:
        return program, {}
    flow = program.flow
    least = _size(_stage_inputs(flow, ())[0], weights)
    if least > budget:
        raise BudgetError.below(budget, least)
    sizes = activation_bytes(flow, count_cheap=True)
    # More stages keep more boundaries, but hold less at once in backward. The square root balances the two.
    count = min(_MOST_STAGES, round(sum(map(bool, sizes)) ** 0.5) + 1)
    cuts: Collection[int] = ()
    for stages in range(count, 1, -1):
        attempt = cuts_every(flow.trace.bound_symbols, sizes, max(sum(sizes), 1) / stages)
        if _size((proxy for inputs in _stage_inputs(flow, attempt) for proxy in inputs), weights) <= budget:
            cuts = attempt
            break
    program, kept = replan(cuts), _stage_inputs(flow, cuts)
    recomputed = {stage: checkpoint_scope() for stage in range(len(kept))}
    for stage in reversed(range(len(kept))):  # What room is left spares the last stages their second run.
        saved = [proxy for part in program.parts if part.segment.stage == stage for proxy in _saved_by(part)]
        trial = [*kept[:stage], saved, *kept[stage + 1 :]]
        if _size((proxy for group in trial for proxy in group), weights) <= budget:
            kept = trial
            del recomputed[stage]
    return program, recomputed
