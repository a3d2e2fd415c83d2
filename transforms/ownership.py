"""Inside a trace, values have no identity. Those that leave it do, so some need memory of their own."""

from collections.abc import Callable, Collection, Iterable, Sequence

from tracecomp.ir import BoundSymbol, Proxy, Size, Trace, layout, substitute
from tracecomp.ops import boundary, prims


class Bases:
    """Maps each view to the value whose memory it shows."""

    def __init__(self, bsyms: Iterable[BoundSymbol]) -> None:
        self._bases: dict[Proxy, Proxy] = {}
        for bsym in bsyms:
            if bsym.sym.aliases:
                self._bases.update(dict.fromkeys(bsym.outputs, self(bsym.inputs[0])))

    def __call__(self, proxy: Proxy) -> Proxy:
        return self._bases.get(proxy, proxy)


def redefine(trace: Trace, chosen: Collection[Proxy], finish: Callable[[Proxy, Proxy], object]) -> Trace:
    """What made a `chosen` value makes a new one, from which `finish(new, old)` emits the old."""
    if not chosen:
        return trace
    with trace.builder() as builder:
        for bsym in trace.bound_symbols:
            if renamed := {proxy: proxy.twin() for proxy in bsym.outputs if proxy in chosen}:
                builder.follow(bsym)
                bsym = bsym.replace(output=substitute(bsym.output, renamed), subsymbols=())
            builder.bound_symbols.append(bsym)
            for old, new in renamed.items():
                finish(new, old)
    return trace.replace(bound_symbols=builder.bound_symbols)


def _emit_copy(value: Proxy, copy: Proxy) -> None:
    sym = boundary.copy_with_overlap if layout.overlaps_itself(copy.shape, copy.strides) else prims.copy
    sym.emit((value, copy.strides), {}, copy)


def _bytes(proxy: Proxy) -> Size:
    return proxy.numel() * proxy.dtype.itemsize


def give_own_memory(trace: Trace, owners: Sequence[Proxy], overwritten: Collection[Proxy]) -> Trace:
    """Copies each of `owners` that would share memory with an argument or with another of them.

    Also copies what still has to be read, through a view, when an argument in `overwritten` is written to.
    """
    base, taken, chosen = Bases(trace.bound_symbols), set(trace.args), set()
    owning = set(owners)
    # In the trace's order, so that none keeps memory that it reaches through an owner which is then copied.
    for owner in (proxy for bsym in trace.bound_symbols for proxy in bsym.outputs if proxy in owning):
        if base(owner) in taken or _bytes(base(owner)) != _bytes(owner):
            chosen.add(owner)
        taken.add(base(owner))
    destinations = {p for b in trace.bound_symbols if b.sym in boundary.WRITE_STEPS for p in b.outputs}
    chosen.update(p for p in trace.outputs if base(p) in overwritten and p not in destinations)
    trace = redefine(trace, chosen, _emit_copy)
    writes = [bsym for bsym in trace.bound_symbols if bsym.sym is prims.copy_]
    at_risk = [b.args[1] for b in writes if base(b.args[1]) in overwritten and b.args[1] not in chosen]
    if not writes:
        return trace
    with trace.builder() as builder:  # The writes go last, after every copy of what they overwrite.
        builder.bound_symbols += [bsym for bsym in trace.bound_symbols if bsym.sym is not prims.copy_]
        copies = {p: prims.copy(p, layout.dense_strides(p.shape, p.strides)) for p in dict.fromkeys(at_risk)}
        builder.bound_symbols += [b.replace(args=(b.args[0], substitute(b.args[1], copies))) for b in writes]
    return trace.replace(bound_symbols=builder.bound_symbols)


def detach_aliases(trace: Trace, outputs: Sequence[Proxy]) -> Trace:
    """Autograd forbids writing to a view that a Function returns, and gives one tensor only one history."""
    base = Bases(trace.bound_symbols)
    views = {proxy for proxy in outputs if base(proxy) is not proxy}
    return redefine(trace, views, lambda new, old: boundary.detached.emit((new,), {}, old))
