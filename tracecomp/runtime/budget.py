"""Fits a call's saved activations into `memory_budget`, by recomputing it a stage at a time."""

import itertools
from collections.abc import Callable, Collection, Iterable

from tracecomp.ir import Proxy, Scope
from tracecomp.runtime.program import Part, Program
from tracecomp.tracer.recording.autograd_parts import checkpoint_scope
from tracecomp.transforms.segments import Dataflow, boundaries
from tracecomp.transforms.stages import BudgetError, activation_bytes, cuts_every

_MOST_STAGES = 64


def _saved_by(part: Part) -> list[Proxy]:
    if part.node is not None:
        return part.node.saved
    by_formula = part.segment.by_torch and not part.segment.bound_symbols[0].sym.aliases
    return [*part.inputs, *part.outputs] if by_formula else []  # At most, for all that we can tell.


def _stage_inputs(flow: Dataflow, cuts: Collection[int]) -> list[list[Proxy]]:
    bsyms, edges = flow.trace.bound_symbols, [0, *sorted(cuts), None]
    return [inputs for inputs, _ in boundaries([bsyms[a:b] for a, b in itertools.pairwise(edges)], ())]


def fit(
    program: Program, budget: float, weights: Collection[Proxy], replan: Callable[[Collection[int]], Program]
) -> tuple[Program, dict[int, Scope]]:
    """Gives the program to run and the stages to recompute. `weights` do not count as activations."""

    def size(groups: Iterable[list[Proxy]]) -> int:
        return sum(proxy.nbytes for proxy in set().union(*groups) if proxy not in weights)

    if size(map(_saved_by, program.parts)) <= budget:
        return program, {}
    flow = program.flow
    if (least := size(_stage_inputs(flow, ()))) > budget:
        raise BudgetError.below(budget, least)
    sizes = activation_bytes(flow, count_cheap=True)
    # More stages keep more boundaries, but hold less at once in backward. The square root balances the two.
    count = min(_MOST_STAGES, round(sum(map(bool, sizes)) ** 0.5) + 1)
    cuts: Collection[int] = ()
    for stages in range(count, 1, -1):
        attempt = cuts_every(flow.trace.bound_symbols, sizes, max(sum(sizes), 1) / stages)
        if size(_stage_inputs(flow, attempt)) <= budget:
            cuts = attempt
            break
    program, kept = replan(cuts), _stage_inputs(flow, cuts)
    recomputed = {stage: checkpoint_scope() for stage in range(len(kept))}
    for stage in reversed(range(len(kept))):  # What room is left spares the last stages their second run.
        saved = [proxy for part in program.parts if part.segment.stage == stage for proxy in _saved_by(part)]
        if size([*kept[:stage], saved, *kept[stage + 1 :]]) <= budget:
            kept[stage] = saved
            del recomputed[stage]
    return program, recomputed
