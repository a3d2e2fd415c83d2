"""How a user hears that a function gains less from `jit` than they expect."""

import inspect
import re
import reprlib
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tracecomp.ir import SourceLine

RETRACES_TO_WARN = 8  # for one and the same cause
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


class Retrace(NamedTuple):
    """Why a call was recorded again."""

    subject: str  # what failed its guard
    text: str
    values: Sequence[Any] = ()  # the old one and the new one, if they are known

    def advice(self, fn: Callable[..., Any]) -> str:
        text = with_parameter_names(self.text, fn)
        change = ", as from {} to {}".format(*map(reprlib.repr, self.values)) if self.values else ""
        if self.values and all(type(value) in (int, float, tuple) for value in self.values):
            remedy = "See explain() for the line that needs its exact value"
        else:
            remedy = "Use it outside the jitted function, or in a part marked with tracecomp.disable"
        return f"{text}{change}. {remedy}."


def with_parameter_names(text: str, fn: Callable[..., Any]) -> str:
    """Writes `label` for `args[1]` and for `kwargs['label']`."""
    try:
        parameters = inspect.signature(fn).parameters.values()
    except ValueError:  # It is written in C.
        return text
    names = {str(at): p.name for at, p in enumerate(parameters) if p.kind < p.VAR_POSITIONAL}
    text = re.sub(r"\bargs\[(\d+)\]", lambda found: names.get(found[1], found[0]), text)
    return re.sub(r"\bkwargs\['(\w+)'\]", r"\1", text)


def warn(message: str, category: type[Warning]) -> None:
    """At the line that made the call."""
    level, frame = 1, sys._getframe()
    while frame.f_back is not None and frame.f_globals.get("__package__") in _CALLING_PACKAGES:
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)
