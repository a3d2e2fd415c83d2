"""`explain`: what the compiler did with a function, and why."""

import collections
from typing import Any

from tracecomp.ir import BoundSymbol, Proxy, Trace
from tracecomp.ir.printer import as_written
from tracecomp.report import steps
from tracecomp.report.markup import Report, Table, grouped, plural, size_text
from tracecomp.runtime.api import jitted_function, stats
from tracecomp.runtime.function import JittedFunction
from tracecomp.runtime.observe import does_work
from tracecomp.runtime.pipeline import Entry
from tracecomp.transforms.ownership import Bases


def explain(fn: Any) -> Report:
    """Why calls ran eagerly or were traced again and, for the latest compiled call, what it was made into."""
    function = jitted_function(fn)
    name, entry, tables = function.name, function.last_entry, _shortfalls(function)
    if entry is not None:
        traces = steps.final_traces(fn)
        work = [(way, bsym) for way in traces for bsym in traces[way].bound_symbols if does_work(bsym)]
        tables += [_symbolic_sizes(entry), _fused(work), _unfused(work), _claimed(function)]
        tables += [_declined(function), _cuda_graphs(function, entry), _saved(traces["forward"], entry)]
        tables += [_compile_time(entry)]
    counts = stats(fn)
    summary = (
        f"{plural(counts.calls, 'call')}, {counts.cache_hits} from the cache, {counts.cache_misses} "
        f"recorded, {counts.eager_calls} eager; {plural(counts.kernels_built, 'kernel')} built"
    )
    seconds = function.descent.seconds
    if ran := seconds.compiled + seconds.eager:
        summary += f"; {seconds.compiled / ran:.0%} of the time in its calls ran compiled"
    return Report(f"explain({name})", [Table(name, (), (), summary), *(t for t in tables if t.rows)])


def _shortfalls(function: JittedFunction) -> list[Table]:
    eager = [(n, why.source or "", why.reason, why.remedy) for why, n in function.fallbacks.calls.items()]
    children = [
        (c.name, c.counts.calls, c.counts.eager_calls, "; ".join(why.reason for why in c.fallbacks.calls))
        for c in function.descent.children.values()
    ]
    retraces = [(at, as_written(retrace.text)) for at, retrace in enumerate(function.settling.retraces, 2)]
    return [
        Table("Ran eagerly", ("calls", "line", "because", "remedy"), eager),
        Table("Modules compiled on their own", ("module", "calls", "eager", "because"), children),
        Table("Traced again", ("trace", "because"), retraces),
    ]


def _symbolic_sizes(entry: Entry) -> Table:
    sizes, rows = entry.recording.sizes, []
    for place, variable in enumerate(sizes.variables):
        guards = {text: guard for text, guard in sizes.call_guards.items() if place in guard.variables}
        pinned = [text for text, guard in guards.items() if guard.pins]
        described = variable.name, as_written(variable.origin), "pinned" if pinned else "symbolic"
        conditions = [(text, guards[text].where) for text in pinned[:1] or guards]
        rows += [(*described, *condition) for condition in conditions or [("any value", "")]]
    return Table("Sizes", ("variable", "from", "is", "holds for", "line"), rows)


def _fused(work: list[tuple[str, BoundSymbol]]) -> Table:
    rows = collections.Counter(
        (direction, repr(bsym.sym), len(steps.operations(bsym)), steps.places(bsym.subsymbols))
        for direction, bsym in work
        if bsym.sym.is_fusion
    )
    operations = sum(row[2] * calls for row, calls in rows.items())
    note = f"{plural(operations, 'operation')} in {plural(rows.total(), 'kernel')}"
    columns = ("in", "kernel", "operations", "lines", "calls")
    return Table("Fused", columns, [(*row, calls) for row, calls in rows.items()], note)


def _unfused(work: list[tuple[str, BoundSymbol]]) -> Table:
    calls = [(direction, bsym) for direction, bsym in work if not bsym.sym.is_fusion]
    groups = grouped(calls, lambda c: (c[0], repr(c[1].sym), getattr(c[1].sym.executor, "name", "torch")))
    rows = [(*key, steps.places(bsym for _, bsym in same), len(same)) for key, same in groups.items()]
    columns = ("in", "operator", "executor", "lines", "calls")
    return Table("Not fused", columns, rows, plural(len(calls), "call"))


def _claimed(function: JittedFunction) -> Table:
    rows = []
    for key, claims in grouped(function.log.claims, lambda claim: (claim.extension, claim.symbol)).items():
        modules = list(dict.fromkeys(claim.module_path for claim in claims if claim.module_path))
        more = [f"and {len(modules) - 2} more"] if modules[2:] else []
        rows.append((*key, steps.places(claims), ", ".join(modules[:2] + more)))
    return Table("Claimed", ("by", "call", "lines", "modules"), rows)


def _declined(function: JittedFunction) -> Table:
    groups = grouped(function.log.refusals, lambda r: (r.executor, steps.place(r.source), r.reason))
    rows = [(by, ", ".join({r.symbol: None for r in same}), *rest) for (by, *rest), same in groups.items()]
    return Table("Declined", ("executor", "operators", "line", "because"), rows)


def _cuda_graphs(function: JittedFunction, entry: Entry) -> Table:
    runs = collections.Counter[tuple[str, ...]]()
    for part in function.log.graphed:
        runs.update({(part.name, "no" if why else "yes", why): count for why, count in part.outcomes.items()})
    rows: list[tuple[Any, ...]] = [(*row, count) for row, count in runs.items()]
    between = [part.segment.bound_symbols[0] for part in entry.program.parts if part.segment.by_torch]
    if function.options.cuda_graphs and (names := {repr(b.sym): None for b in between if does_work(b)}):
        rows.append(("between", "no", f"torch's own autograd must see {', '.join(names)}", "all"))
    graphs = [graph for part in function.log.graphed for graph in part.graphs]
    note = f"{plural(len(graphs), 'graph')}, in {size_text(sum(graph.bytes for graph in graphs))}"
    return Table("CUDA graphs", ("in", "replayed", "because", "runs"), rows, note)


def _saved(forward: Trace, entry: Entry) -> Table:
    base, arguments = Bases(forward.bound_symbols), set(entry.recording.trace.args)
    makers = {p: step for b in forward.bound_symbols for step in (b, *b.subsymbols) for p in step.outputs}
    groups: dict[tuple[str, ...], dict[Proxy, None]] = collections.defaultdict(dict)
    for part in entry.program.parts:
        for proxy in map(base, part.node.saved if part.node else ()):
            held = part.scope.name if part.scope else ""
            if proxy in arguments:
                groups["arguments and parameters", "", "", held][proxy] = None
            else:
                maker = makers[proxy]
                groups[maker.sym.name, steps.place(maker.source), proxy.type_text(), held][proxy] = None
    sizes = {key: sum(map(steps.footprint, proxies)) for key, proxies in groups.items()}
    order = sorted(groups, key=lambda key: (not key[2], -sizes[key]))
    rows = [(*key[:3], len(groups[key]), size_text(sizes[key]), key[3]) for key in order]
    note = f"{size_text(sum(size for key, size in sizes.items() if key[2]))} besides the arguments"
    width = 6 if any(key[3] for key in groups) else 5
    columns = ("result of", "line", "type", "tensors", "size", "handed to")
    return Table("Saved for backward", columns[:width], [row[:width] for row in rows], note)


def _compile_time(entry: Entry) -> Table:
    seconds = entry.program.passes.seconds
    total = sum(seconds.values())
    order = sorted(seconds, key=seconds.__getitem__, reverse=True)
    rows = [(name, f"{seconds[name]:.3f} s", f"{seconds[name] / total:.0%}") for name in order]
    return Table("Compile time", ("pass", "time", "share"), rows, f"{total:.2f} s")
