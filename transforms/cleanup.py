"""The last passes before a trace runs."""

from tracecomp.ir import BoundSymbol, Proxy, Symbol, Trace, proxies_in, substitute
from tracecomp.ops import prims
from tracecomp.transforms.dce import live_part

_MARKS = (prims.alias, prims.stop_gradient, prims.with_history)
DELETE = Symbol("del", statement=lambda bsym: "del " + ", ".join(proxy.name for proxy in bsym.inputs))


def drop_gradient_marks(trace: Trace) -> Trace:
    """Removes what only told the grad transform where gradients go."""
    outputs, kept = set(trace.outputs), []
    replacements: dict[Proxy, Proxy] = {}
    for original in trace.bound_symbols:
        bsym = original.substitute(replacements)
        if bsym.sym not in _MARKS:
            kept.append(bsym)
        elif bsym.output in outputs and not trace.boxed:  # Other traces know a forward's outputs by name.
            kept.append(bsym.replace(sym=prims.alias, args=bsym.args[:1]) if len(bsym.args) > 1 else bsym)
        else:
            replacements[bsym.output] = bsym.args[0]
    output = substitute(trace.output, replacements)
    return trace.replace(bound_symbols=live_part(kept, proxies_in(output)), output=output)


def free_after_last_use(trace: Trace) -> Trace:
    """The caller holds the arguments, unless they come boxed."""
    alive: set[Proxy] = {*trace.outputs, *(() if trace.boxed else trace.args)}
    bsyms = []
    for place, bsym in enumerate(reversed(trace.bound_symbols)):
        dying = [proxy for proxy in dict.fromkeys((*bsym.inputs, *bsym.outputs)) if proxy not in alive]
        if dying and place:  # Returning frees what the last one used.
            bsyms.append(BoundSymbol(DELETE, dying, {}, None))
        alive.update(dying)
        bsyms.append(bsym)
    unused = [arg for arg in trace.args if arg not in alive]
    bsyms += [BoundSymbol(DELETE, unused, {}, None)] if unused else []
    return trace.replace(name="free after last use", bound_symbols=bsyms[::-1])
