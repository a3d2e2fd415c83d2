"""How a user hears that a function gains less from `jit` than they expect."""

import collections
import inspect
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from tracecomp.ir import SourceLine

_CALLING_PACKAGES = (__package__, "torch.nn.modules")


class CompileError(RuntimeError):
    """A call would have run eagerly, and `fallback="error"` forbids that."""


class FallbackWarning(UserWarning):
    """A call ran eagerly, or without the options that it was given."""


class RetraceWarning(UserWarning):
    """A function is compiled again and again, because one value keeps changing."""


class Fallback(NamedTuple):
    """Why a call ran eagerly."""

    reason: str
    remedy: str
    source: SourceLine | None = None
    tentative: bool = False  # If eager mode raises as well, that is simply the call's outcome.
    descends: bool = True  # The modules that it calls may still be compiled.

    def __str__(self) -> str:
        return f"{self.reason}{f' ({self.source})' if self.source else ''}. {self.remedy}."


class FallbackLog:
    """Why one function's calls ran eagerly. Children share `heard`, so a parent's reason is no news."""

    def __init__(self, name: str, fn: Callable[..., Any], is_forbidden: bool, heard: set[Any]) -> None:
        self._name, self._fn, self._is_forbidden, self.heard = name, fn, is_forbidden, heard
        self.calls = collections.Counter[Fallback]()

    def placed(self, why: Fallback) -> Fallback:
        """At the function's first line, if no other is known."""
        code = getattr(inspect.unwrap(self._fn), "__code__", None)
        source = why.source or (code and SourceLine(code.co_filename, code.co_firstlineno))
        return Fallback(why.reason, why.remedy, source)

    def add(self, why: Fallback) -> bool:
        """Whether the user has yet to hear of it."""
        if self._is_forbidden:
            raise CompileError(f"{self._name} cannot be compiled: {self.placed(why)}")
        self.calls[self.placed(why)] += 1
        return self.is_news(why[:3])

    def is_news(self, key: Any) -> bool:
        is_new = key not in self.heard
        self.heard.add(key)
        return is_new


def warn(message: str, category: type[Warning]) -> None:
    """At the line that made the call."""
    level, frame = 1, sys._getframe()
    while frame.f_back is not None and frame.f_globals.get("__package__") in _CALLING_PACKAGES:
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)
