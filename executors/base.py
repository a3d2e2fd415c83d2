"""What every executor has in common."""

import logging
import weakref
from collections.abc import Callable, Collection, Iterable, MutableMapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tracecomp.ir import BoundSymbol, SourceLine, Trace

logger = logging.getLogger("tracecomp")


class Refusal(NamedTuple):
    executor: str
    symbol: str
    source: SourceLine | None
    reason: str


class Claim(NamedTuple):
    extension: str
    symbol: str
    source: SourceLine | None
    module_path: str


class Replacement(NamedTuple):
    executor: str
    fn: Callable[..., Any]  # takes the arguments of the call that it stands for
    name: str  # of the operator that does the work


@dataclass
class ClaimLog:
    """What executors did for one jitted function, kept for `explain`, `check` and `stats`."""

    refusals: dict[Refusal, None] = field(default_factory=dict)  # an ordered set
    claims: dict[Claim, None] = field(default_factory=dict)  # of users' executors and transforms
    applied: set[int] = field(default_factory=set)  # the ids of those that need no warning
    kernels_built: int = 0  # by a compiler; kernels found in a cache do not count
    replacements: dict[BoundSymbol, Replacement] = field(default_factory=dict)  # of calls, before autodiff
    observers: list[Any] = field(default_factory=list)  # while `check` or `profile` watches
    anticipated: dict[Any, Any] = field(default_factory=dict)  # builds that were started ahead of their claim
    graphed: MutableMapping[Any, None] = field(default_factory=weakref.WeakKeyDictionary)  # with cuda_graphs

    def refuse(self, executor: Any, bsym: BoundSymbol, reason: str) -> None:
        self.refusals[Refusal(executor.name, bsym.sym.name, bsym.source, reason)] = None

    def compare(self, extension: Any, before: Trace, after: Trace) -> None:
        """Notes what a pass of `extension` has replaced."""
        kept = set(after.bound_symbols)

        def note(bsyms: Iterable[BoundSymbol]) -> None:
            for bsym in bsyms:
                if bsym in kept:
                    continue
                if not kept.isdisjoint(bsym.subsymbols):  # It gave way to its parts.
                    note(bsym.subsymbols)
                else:
                    self.claims[Claim(extension.name, repr(bsym.sym), bsym.source, bsym.module_path)] = None

        note(before.bound_symbols)
        is_called = any(bsym.sym.executor is extension for bsym in kept)
        if is_called or list(before.bound_symbols) != list(after.bound_symbols):
            self.applied.add(id(extension))


class Executor:
    """Takes over bound symbols. A claimed one has its symbol's `executor` set, and no later one sees it."""

    targets: Collection[Any] = ()  # what it looks for, to be named if it finds nothing
    whole_calls: Collection[Any] = ()  # module classes and functions, each call of which is one bound symbol

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    def claim_calls(self, trace: Trace, log: ClaimLog) -> Trace:
        """Runs before the grad transform, while the calls that the user wrote are still whole."""
        return trace

    def choose_layouts(self, trace: Trace) -> Trace:
        """Runs before `claim` on the parts of a call with no backward. Results must keep their strides."""
        return trace

    def tune(self, trace: Trace) -> Trace:
        """Runs on forward and backward after every executor's `claim`, when the order of steps is final."""
        return trace

    def anticipate(self, trace: Trace, log: ClaimLog) -> None:
        """`claim` is likely to get this backward later, so work for it may start in the background."""

    def claim(self, trace: Trace, log: ClaimLog) -> Trace:
        """Runs on forward and backward, where what is unclaimed is a primitive or an opaque operator."""
        raise NotImplementedError
