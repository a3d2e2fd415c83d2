"""Chooses what forward saves: the fewest bytes from which cheap work can give all that backward reads."""

import functools
import graphlib
from collections.abc import Collection, Iterable, Sequence

import torch

from tracecomp.ir import BoundSymbol, Kind, Proxy, Trace
from tracecomp.ops import prims
from tracecomp.transforms.dce import live_part
from tracecomp.transforms.flatten import to_primitives
from tracecomp.transforms.simplify import Producers

Operands = dict[Proxy, list[Proxy] | None]  # None: it cannot be recomputed

_CHEAP = (Kind.POINTWISE, Kind.VIEW, Kind.INDEXING, Kind.FACTORY)
_SMALLEST_SAVED_REDUCTION = 4  # A result this many times smaller than its operand is worth keeping.
_LONGEST_CHAIN = 2  # of calls' operands that are recomputed one from another


def _is_cheap(bsym: BoundSymbol | None) -> bool:
    if bsym is None or bsym.effects or bsym.sym is prims.with_history:
        return False
    if bsym.sym.kind is Kind.REDUCTION:
        return bsym.inputs[0].nbytes < _SMALLEST_SAVED_REDUCTION * bsym.outputs[0].nbytes
    return bsym.sym.kind in _CHEAP


def _thins_out(bsym: BoundSymbol, free: Collection[Proxy]) -> bool:
    """As a pooling window's reads do. To repeat them, all of the larger value is made again."""
    return bsym.sym is prims.gather and bsym.args[0] not in free and bsym.output.nbytes < bsym.args[0].nbytes


def _saveable(proxies: Iterable[Proxy], producers: Producers, through: Collection[Proxy] = ()) -> list[Proxy]:
    """What would be saved for `proxies`: it looks through views, and through the values in `through`."""
    pending = list(dict.fromkeys(proxies))
    found, seen = [], set(pending)
    for proxy in pending:
        bsym = producers.get(proxy)
        if bsym is not None and (proxy in through or (bsym.sym.kind is Kind.VIEW and _is_cheap(bsym))):
            pending += [source for source in dict.fromkeys(bsym.inputs) if source not in seen]
            seen.update(bsym.inputs)
        else:
            found.append(proxy)
    return found


def _values_read(backward: Trace) -> tuple[list[Proxy], set[Proxy]]:
    """The forward's values and the masks that `backward` reads, and the other values that need no cotangent.

    Those others are never saved, since a second derivative could not see through them. A mask has none.
    """
    late, producers, needed = set(backward.args), {}, []
    for bsym in live_part(to_primitives(backward.bound_symbols), backward.outputs):
        if late.isdisjoint(bsym.inputs) and (_is_cheap(bsym) or bsym.sym.kind is Kind.REDUCTION):
            producers.update(dict.fromkeys(bsym.outputs, bsym))
        else:
            needed += [proxy for proxy in bsym.inputs if proxy not in late]
            late.update(bsym.outputs)
    needed += [proxy for proxy in backward.outputs if proxy not in late]
    early = {proxy for proxy in producers if proxy.dtype is not torch.bool}
    return _saveable(needed, producers, early), early


def residuals_of(backward: Trace) -> list[Proxy]:
    return [proxy for proxy in _values_read(backward)[0] if proxy.dtype is not torch.bool]


def choose_saved(
    backward: Trace,
    producers: Producers,
    free: Collection[Proxy],
    must_copy: Collection[Proxy] = (),
    in_reach: Sequence[Proxy] = (),
) -> list[Proxy]:
    """`free` values are alive anyway. Saving one of `must_copy` takes a copy, which the cut tries to avoid.

    The values `in_reach` can be computed from what is saved, whether or not `backward` reads them.
    """
    read, early = _values_read(backward)
    sinks = _saveable([*read, *in_reach], producers, early)
    operands: Operands = {}
    pending = list(sinks)
    for proxy in pending:
        if proxy not in operands:
            cheap = _is_cheap(producers.get(proxy)) and proxy not in free
            cheap = cheap and not _thins_out(producers[proxy], free)
            operands[proxy] = _saveable(producers[proxy].inputs, producers, early) if cheap else None
            pending += operands[proxy] or ()
    costs = {proxy: proxy.nbytes * (2 if proxy in must_copy else 1) + 1 for proxy in operands}

    def solve() -> set[Proxy]:
        certain = {proxy for proxy in sinks if operands[proxy] is None} | (operands.keys() & set(free))
        return certain | _minimum_cut(_without_known(operands, certain), costs, set(sinks))

    cut = solve()
    for_calls = [p for bsym in backward.bound_symbols if bsym.sym.kind is Kind.CALL for p in bsym.inputs]
    if chained := _deep_in_chains(operands, cut, set(_saveable(for_calls, producers, early)) & set(sinks)):
        operands |= dict.fromkeys(chained)
        cut = solve()
    return _reached(sinks, operands, cut)


def _deep_in_chains(operands: Operands, cut: set[Proxy], links: set[Proxy]) -> list[Proxy]:
    """As a recurrent state is. Backward wants the last link first, so it would hold them all anyway."""
    graph = {proxy: () if proxy in cut else sources or () for proxy, sources in operands.items()}
    depths: dict[Proxy, int] = {}
    for proxy in graphlib.TopologicalSorter(graph).static_order():
        is_recomputed_link = proxy in links and proxy not in cut
        depths[proxy] = max((depths[source] for source in graph[proxy]), default=0) + is_recomputed_link
    return [proxy for proxy in links - cut if depths[proxy] > _LONGEST_CHAIN]


def _without_known(operands: Operands, known: set[Proxy]) -> dict[Proxy, list[Proxy]]:
    """The part of the graph that depends on what might not be saved. Its sources have no operands."""
    users: dict[Proxy, list[Proxy]] = {proxy: [] for proxy in operands}
    for proxy, sources in operands.items():
        for source in sources or ():
            users[source].append(proxy)
    open_part: dict[Proxy, list[Proxy]] = {
        p: [] for p, sources in operands.items() if sources is None and p not in known
    }
    pending = list(open_part)
    for proxy in pending:
        for user in users[proxy]:
            if user not in open_part:
                pending.append(user)
            open_part.setdefault(user, []).append(proxy)
    return open_part


def _minimum_cut(graph: dict[Proxy, list[Proxy]], costs: dict[Proxy, int], sinks: set[Proxy]) -> set[Proxy]:
    """Solves each connected part alone, so that the layers of a model share one solution."""
    neighbours = {proxy: list(sources) for proxy, sources in graph.items()}
    for proxy, sources in graph.items():
        for source in sources:
            neighbours[source].append(proxy)
    cut: set[Proxy] = set()
    placed = set()
    for start in graph:
        if start in placed:
            continue
        part, number = [start], {start: 0}
        for proxy in part:
            for other in neighbours[proxy]:
                if other not in number:
                    number[other] = len(part)
                    part.append(other)
        placed.update(part)
        problem = tuple((costs[p], p in sinks, tuple(number[source] for source in graph[p])) for p in part)
        cut.update(part[place] for place in _solve(problem))
    return cut


@functools.lru_cache(maxsize=256)
def _solve(problem: tuple[tuple[int, bool, tuple[int, ...]], ...]) -> list[int]:
    """Each value is (cost, backward reads it, operands). Of equal cuts, the latest wins."""
    import networkx  # Takes a third of a second, which inference need not pay.

    flow: networkx.DiGraph[object] = networkx.DiGraph()
    flow.add_nodes_from(("forward", "backward"))
    for value, (cost, is_sink, sources) in enumerate(problem):
        flow.add_edge(2 * value, 2 * value + 1, capacity=cost)
        feeds: list[object] = [2 * source + 1 for source in sources] or ["forward"]
        flow.add_edges_from((feed, 2 * value) for feed in feeds)
        if is_sink:
            flow.add_edge(2 * value + 1, "backward")
    algorithm = networkx.algorithms.flow.boykov_kolmogorov
    _, (before, after) = networkx.minimum_cut(flow, "forward", "backward", flow_func=algorithm)
    return [value for value in range(len(problem)) if 2 * value in before and 2 * value + 1 in after]


def _reached(sinks: list[Proxy], operands: Operands, cut: set[Proxy]) -> list[Proxy]:
    saved, pending, seen = [], list(sinks), set(sinks)
    for proxy in pending:
        if proxy in cut:
            saved.append(proxy)
            continue
        sources = operands[proxy]
        assert sources is not None, f"the cut misses {proxy!r}"
        pending += [source for source in sources if source not in seen]
        seen.update(sources)
    return saved


def computing(
    bsyms: Sequence[BoundSymbol], results: Sequence[Proxy], given: Collection[Proxy], producers: Producers
) -> list[BoundSymbol]:
    """`bsyms` in order, each preceded by whatever gives those of its inputs that are not there yet."""
    known, ordered = set(given), []

    def provide(wanted: Sequence[Proxy]) -> None:
        stack = list(reversed(wanted))
        while stack:
            if stack[-1] in known:
                stack.pop()
                continue
            bsym = producers.get(stack[-1])
            if bsym is None or bsym.effects:
                raise NotImplementedError(f"this derivative needs {stack[-1]!r}, which forward did not save")
            if missing := [proxy for proxy in bsym.inputs if proxy not in known]:
                stack += reversed(missing)
            else:
                ordered.append(bsym)
                known.update(bsym.outputs)

    for bsym in bsyms:
        bsym = bsym.with_all_outputs()  # One that DCE dropped may be wanted, and must not cost a rerun.
        if not bsym.outputs or not known.issuperset(bsym.outputs):
            provide(bsym.inputs)
            ordered.append(bsym)
            known.update(bsym.outputs)
    provide(results)
    return ordered


def next_to_producers(bsyms: list[BoundSymbol], first_added: int) -> list[BoundSymbol]:
    """Moves what was added at the end up to its inputs, so that they die as early as they did."""
    place = {proxy: at for at, bsym in enumerate(bsyms[:first_added]) for proxy in bsym.outputs}
    ranks = list(range(first_added))
    for bsym in bsyms[first_added:]:
        ranks.append(max((place.get(proxy, -1) for proxy in bsym.inputs), default=-1))
        place.update(dict.fromkeys(bsym.outputs, ranks[-1]))
    return [bsyms[at] for at in sorted(range(len(bsyms)), key=ranks.__getitem__)]
