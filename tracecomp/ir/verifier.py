"""Checks that a trace is well formed."""

from collections.abc import Sequence

from tracecomp.ir.builder import Builder
from tracecomp.ir.proxy import Proxy, proxies_in
from tracecomp.ir.symbol import BoundSymbol, Kind
from tracecomp.ir.trace import InvalidTrace, Trace


def verify(trace: Trace) -> None:
    """Raises InvalidTrace, with the name of the pass that made `trace`, at its first mistake."""
    try:
        defined = _walk(trace.bound_symbols, set(trace.args))
        if len({proxy.name for proxy in defined}) != len(defined):
            raise InvalidTrace("two values have one name; make proxies with trace.builder()")
        _require_defined(trace.outputs, defined, "the trace's result")
    except InvalidTrace as error:
        raise InvalidTrace(f"after {trace.name}: {error}") from None


def _walk(bsyms: Sequence[BoundSymbol], defined: set[Proxy]) -> set[Proxy]:
    for bsym in bsyms:
        _require_defined(bsym.inputs, defined, bsym)
        arguments = set(bsym.inputs)
        for proxy in bsym.outputs:
            if proxy in defined and proxy not in arguments:
                raise InvalidTrace(f"{proxy!r} is assigned a second time by {_describe(bsym)}")
        if bsym.subsymbols:
            _require_defined(bsym.outputs, _walk(bsym.subsymbols, arguments), bsym)
        elif bsym.sym.kind is not Kind.CALL and bsym.sym.meta is not None:
            _check_shape_rule(bsym)
        defined.update(bsym.outputs)
    return defined


def _describe(user: BoundSymbol | str) -> str:
    if isinstance(user, str):
        return user
    return f"`{repr(user).split('  #')[0]}`" + (f" from {user.source}" if user.source else "")


def _require_defined(proxies: Sequence[Proxy], defined: set[Proxy], user: BoundSymbol | str) -> None:
    for proxy in proxies:
        if proxy not in defined:
            raise InvalidTrace(f"{proxy!r} has no value, but {_describe(user)} needs it")


def _check_shape_rule(bsym: BoundSymbol) -> None:
    assert bsym.sym.meta is not None
    try:
        with Builder():
            expected = proxies_in(bsym.sym.meta(*bsym.args, **bsym.kwargs))
    except (TypeError, ValueError) as error:
        raise InvalidTrace(f"{_describe(bsym)}: {error}") from None
    for want, got in zip(expected, bsym.outputs):
        if (want.shape, want.dtype, want.device) != (got.shape, got.dtype, got.device):
            raise InvalidTrace(f"{_describe(bsym)} gives {want.type_text()}, not {got.type_text()}")
