"""The intermediate representation: immutable, single-assignment, and printable as Python."""

from tracecomp.ir.builder import Builder, current_builder
from tracecomp.ir.origin import Scope, SourceLine
from tracecomp.ir.proxy import Proxy, Shape, Size, map_proxies, proxies_in, substitute
from tracecomp.ir.symbol import BoundSymbol, Effect, Kind, Symbol
from tracecomp.ir.trace import InvalidTrace, Trace
from tracecomp.ir.uses import Uses
from tracecomp.ir.verifier import verify

__all__ = [
    "BoundSymbol",
    "Builder",
    "Effect",
    "InvalidTrace",
    "Kind",
    "Proxy",
    "Scope",
    "Shape",
    "Size",
    "SourceLine",
    "Symbol",
    "Trace",
    "Uses",
    "current_builder",
    "map_proxies",
    "proxies_in",
    "substitute",
    "verify",
]
