"""Dead-code elimination."""

from collections.abc import Iterable, Sequence

from tracecomp.ir import BoundSymbol, Proxy, Trace, map_proxies


def live_part(bsyms: Sequence[BoundSymbol], needed: Iterable[Proxy]) -> list[BoundSymbol]:
    live, kept = set(needed), []
    for bsym in reversed(bsyms):
        used = [proxy for proxy in bsym.outputs if proxy in live]
        if not used and not bsym.effects:
            continue
        if len(used) < len(bsym.outputs):
            output = map_proxies(lambda proxy: proxy if proxy in live else None, bsym.output)
            bsym = bsym.replace(output=output, all_output=bsym.all_output or bsym.output)
        live.update(bsym.inputs)
        kept.append(bsym)
    return kept[::-1]


def dce(trace: Trace) -> Trace:
    """Drops bound symbols with no effect and no used output. An unused output of any other becomes None."""
    return trace.replace(name="dce", bound_symbols=live_part(trace.bound_symbols, trace.outputs))
