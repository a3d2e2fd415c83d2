"""Replaces bound symbols by their subsymbols."""

from collections.abc import Callable, Iterable

from tracecomp.ir import BoundSymbol


def flatten(bsyms: Iterable[BoundSymbol], keep_whole: Callable[[BoundSymbol], bool]) -> list[BoundSymbol]:
    flat: list[BoundSymbol] = []
    for bsym in bsyms:
        if bsym.subsymbols and not keep_whole(bsym):
            flat += flatten(bsym.subsymbols, keep_whole)
        else:
            flat.append(bsym)
    return flat


def is_claimed(bsym: BoundSymbol) -> bool:
    return bsym.sym.executor is not None


def to_primitives(bsyms: Iterable[BoundSymbol]) -> list[BoundSymbol]:
    """Primitives and opaque operators, and whatever an executor has claimed whole."""
    return flatten(bsyms, is_claimed)
