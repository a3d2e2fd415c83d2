"""The one place where bound symbols are appended, whoever emits them."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from contextvars import ContextVar, Token
from typing import Any

from tracecomp.ir.origin import Origin, Scope, SourceLine

ACTIVE_BUILDER: ContextVar[Builder | None] = ContextVar("tracecomp_builder", default=None)


class Builder:
    """Inside `with builder:`, calling a symbol on proxies appends to `builder.bound_symbols`."""

    def __init__(self, names: Iterator[int] | None = None) -> None:
        self.names = itertools.count() if names is None else names
        self.bound_symbols: list[Any] = []  # Their class stands on this module.
        self.source: SourceLine | None = None
        self.scope: Scope | None = None
        self.module_path = ""
        self._tokens: list[Token[Builder | None]] = []

    def __enter__(self) -> Builder:
        self._tokens.append(ACTIVE_BUILDER.set(self))
        return self

    def __exit__(self, *_: object) -> None:
        ACTIVE_BUILDER.reset(self._tokens.pop())

    def follow(self, origin: Origin) -> None:
        """What is emitted from now on stands for the bound symbol `origin`, and comes from where that did."""
        self.source, self.scope, self.module_path = origin.source, origin.scope, origin.module_path

    @contextlib.contextmanager
    def nested(self) -> Iterator[list[Any]]:
        """Collects what is emitted inside, in place of appending it."""
        outer, self.bound_symbols = self.bound_symbols, []
        try:
            yield self.bound_symbols
        finally:
            self.bound_symbols = outer


def current_builder() -> Builder:
    builder = ACTIVE_BUILDER.get()
    if builder is None:
        raise RuntimeError("proxies can only be used while a trace is built: in a rule or in trace.rewrite")
    return builder


@contextlib.contextmanager
def no_builder() -> Iterator[None]:
    """Inside, symbols run on tensors again."""
    token = ACTIVE_BUILDER.set(None)
    try:
        yield
    finally:
        ACTIVE_BUILDER.reset(token)
