"""Picks places to cut a long forward into stages, each where little is alive."""

import itertools
from collections.abc import Sequence

from tracecomp.ir import BoundSymbol, Kind, Uses
from tracecomp.transforms.segments import Dataflow

_OFFLOAD_STAGES = 12
_LEAST_OFFLOAD_STAGE_BYTES = 2 << 20
_GRADIENT_BUCKET_BYTES = 25 << 20  # DistributedDataParallel's default


class BudgetError(ValueError):
    """No amount of recomputation fits `memory_budget`."""

    @classmethod
    def below(cls, budget: float, least: int) -> "BudgetError":
        return cls(f"memory_budget={budget} is too small: the least possible for this call is {least} bytes")


def activation_bytes(flow: Dataflow, count_cheap: bool = False) -> list[int]:
    """Roughly what each bound symbol adds to the saved tensors."""
    return [
        sum(proxy.nbytes for proxy in bsym.outputs if proxy in flow.reaches)
        if any(leaf.sym.kind is Kind.CALL for leaf in bsym.leaves()) or (count_cheap and not bsym.sym.aliases)
        else 0
        for bsym in flow.trace.bound_symbols
    ]


def _gradient_bytes(flow: Dataflow) -> list[int]:
    """The gradients of arguments that are complete once backward has passed each bound symbol."""
    waiting, sizes = {arg for arg in flow.trace.args if arg in flow.reaches}, []
    for bsym in flow.trace.bound_symbols:
        sizes.append(sum(proxy.nbytes for proxy in waiting.intersection(bsym.inputs)))
        waiting.difference_update(bsym.inputs)
    return sizes


def _live_bytes(bsyms: Sequence[BoundSymbol]) -> list[int]:
    """For each position, the size of the intermediates that would cross a cut made just before it."""
    uses = Uses(bsyms)
    changes = [0] * (len(bsyms) + 1)
    for at, bsym in enumerate(bsyms):
        for proxy in bsym.outputs:
            # Autograd would add up a view's gradient apart from its base's, so views count double.
            size = proxy.nbytes * (2 if bsym.sym.aliases else 1)
            changes[at + 1] += size
            changes[uses.last(proxy) + 1] -= size
    return list(itertools.accumulate(changes))


def cuts_every(bsyms: Sequence[BoundSymbol], weights: Sequence[int], step: float) -> set[int]:
    """A cut near each multiple of `step` in the running total of `weights`."""
    live, total = _live_bytes(bsyms), sum(weights)
    best: dict[int, tuple[int, float, int]] = {}
    for position, before in enumerate(itertools.accumulate(weights, initial=0)):
        multiple = round(before / step)
        if 0 < multiple < round(total / step) and position < len(weights):
            rank = (live[position], abs(before - multiple * step), -position)
            best[multiple] = min(best.get(multiple, rank), rank)
    return {-rank[2] for rank in best.values()}


def cuts_for_offloading(flow: Dataflow) -> set[int]:
    """A node unpacks all of its saved tensors at once."""
    weights = activation_bytes(flow)
    step = max(sum(weights) / _OFFLOAD_STAGES, _LEAST_OFFLOAD_STAGE_BYTES)
    return cuts_every(flow.trace.bound_symbols, weights, step)


def cuts_for_overlap(flow: Dataflow) -> set[int]:
    """A node hands over all of its gradients at once, and only then can they be sent."""
    return cuts_every(flow.trace.bound_symbols, _gradient_bytes(flow), _GRADIENT_BUCKET_BYTES)
