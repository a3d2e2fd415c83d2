"""The last passes before a trace runs."""

from tracecomp.ir import BoundSymbol, Proxy, Symbol, Trace, Uses, proxies_in, substitute
from tracecomp.ops import differentiation, prims
from tracecomp.transforms.dce import live_part
from tracecomp.transforms.flatten import to_primitives

_MARKS = (prims.alias, prims.stop_gradient, prims.with_history, differentiation.edge)
DELETE = Symbol("del", statement=lambda bsym: "del " + ", ".join(proxy.name for proxy in bsym.inputs))


def drop_gradient_marks(trace: Trace) -> Trace:
    """Flattens the trace, and removes what only told the grad transform where gradients go."""
    outputs, kept = set(trace.outputs), []
    replacements: dict[Proxy, Proxy] = {}
    for original in to_primitives(trace.bound_symbols):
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
    uses = Uses(trace.bound_symbols, [*trace.outputs, *(() if trace.boxed else trace.args)])
    dying: dict[int, list[Proxy]] = {}
    for proxy in dict.fromkeys([*trace.args, *uses.made_at]):
        dying.setdefault(uses.last(proxy), []).append(proxy)
    bsyms = []
    for place, bsym in enumerate(trace.bound_symbols):  # Returning frees what the last one used.
        bsyms += [BoundSymbol(DELETE, dying[place - 1], {}, None), bsym] if place - 1 in dying else [bsym]
    return trace.replace(name="free after last use", bound_symbols=bsyms)
