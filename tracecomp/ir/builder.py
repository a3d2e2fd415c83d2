"""The one place where bound symbols are appended, whoever emits them."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from contextvars import ContextVar, Token
from dataclasses import dataclass
from typing import Any, NamedTuple

ACTIVE_BUILDER: ContextVar[Builder | None] = ContextVar("tracecomp_builder", default=None)


class SourceLine(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True, eq=False)
class Scope:
    """Marks bound symbols whose saved tensors are treated together, such as a checkpointed block."""

    name: str
    run: Callable[..., Any]  # run(block, *inputs) returns block(*inputs)


class Builder:
    """Inside `with builder:`, calling a symbol on proxies appends to `builder.bound_symbols`."""

    def __init__(self, names: Iterator[int] | None = None) -> None:
        self.names = itertools.count() if names is None else names
        self.bound_symbols: list[Any] = []  # Their class stands on this module.
        self.source: SourceLine | None = None
        self.scope: Scope | None = None
        self.module_path = ""  # of the innermost `nn.Module` that is running
        self._tokens: list[Token[Builder | None]] = []

    def __enter__(self) -> Builder:
        self._tokens.append(ACTIVE_BUILDER.set(self))
        return self

    def __exit__(self, *_: object) -> None:
        ACTIVE_BUILDER.reset(self._tokens.pop())

    def follow(self, origin: Any) -> None:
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
def setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def no_builder() -> contextlib.AbstractContextManager[None]:
    """Inside, symbols run on tensors again."""
    return setting(ACTIVE_BUILDER, None)
