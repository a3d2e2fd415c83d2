"""Takes bound symbols apart, into their subsymbols."""

from collections.abc import Callable, Iterable
from typing import Any

from tracecomp.ir import BoundSymbol, Proxy, map_proxies, proxies_in


def flatten(bsyms: Iterable[BoundSymbol], keep_whole: Callable[[BoundSymbol], bool]) -> list[BoundSymbol]:
    flat: list[BoundSymbol] = []
    for bsym in bsyms:
        flat += flatten(bsym.subsymbols, keep_whole) if bsym.subsymbols and not keep_whole(bsym) else [bsym]
    return flat


def is_claimed(bsym: BoundSymbol) -> bool:
    return bsym.sym.executor is not None


def to_primitives(bsyms: Iterable[BoundSymbol]) -> list[BoundSymbol]:
    """Primitives and opaque operators, and whatever an executor has claimed whole."""
    return flatten(bsyms, is_claimed)


def emit_again(bsym: BoundSymbol) -> Any:
    """Emits `bsym` again with new outputs, and returns them."""
    renamed: dict[Proxy, Proxy] = {}

    def again(step: BoundSymbol) -> BoundSymbol:
        inner = [again(part) for part in step.subsymbols]
        whole = step.all_output or step.output
        renamed.update({p: p.twin() for p in proxies_in(whole) if p not in renamed})
        output = map_proxies(renamed.__getitem__, whole)
        return step.substitute(renamed).replace(output=output, subsymbols=inner, all_output=None)

    return again(bsym).emit()
