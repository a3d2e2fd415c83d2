"""How a rehearsal gives up."""

from typing import Any

from tracecomp.ir import SourceLine, Trace

MOVE_IT_OUT = "Move it out of the jitted function"


class Untraceable(BaseException):
    """Ends a rehearsal before something takes effect. Not an Exception, so that user code lets it pass."""

    def __init__(
        self,
        reason: str,
        remedy: str = MOVE_IT_OUT,
        source: SourceLine | None = None,
        prologue: Trace | None = None,
    ) -> None:
        super().__init__(reason)
        self.reason, self.remedy, self.source = reason, remedy, source
        self.had_variables = False  # If so, it may work with static sizes.
        self.prologue = prologue  # passes for calls that are bound to fail in the same way


class Raised(Untraceable):
    """The function, or an operator in it, raised. That says nothing about the next call."""


class Unsupported(Untraceable):
    """Similar calls will meet the same obstacle whatever their data, so they are not rehearsed."""


class FilledCache(Raised):
    """The function put a tensor into an `lru_cache`. Rehearsed again, it finds that tensor as an input."""


class NeedsAutograd(Untraceable):
    """The function turns autograd on, or runs it, so it is rehearsed again with everything kept."""


class NeedsText(Raised):
    """Text that was taken for a part of a message is used otherwise, so the next rehearsal spells it out."""


class MeetsIsland(Raised):
    """The function calls an island that has not run yet. An eager call shows what it returns."""

    def __init__(self, reachable: list[Any]) -> None:
        super().__init__("it calls a disabled function whose result is not known")
        self.reachable = reachable  # the tensors that the call may have used
