"""The intermediate representation: immutable, single-assignment, and printable as Python."""

# ruff: noqa: F401

from tracecomp.ir.builder import Builder, Scope, SourceLine, current_builder
from tracecomp.ir.layout import Shape, Size
from tracecomp.ir.proxy import Proxy, map_proxies, proxies_in, substitute
from tracecomp.ir.symbol import BoundSymbol, Effect, Kind, Symbol
from tracecomp.ir.trace import InvalidTrace, Trace
from tracecomp.ir.uses import Uses
from tracecomp.ir.verifier import verify
