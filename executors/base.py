"""What every executor has in common."""

import logging
from dataclasses import dataclass, field
from typing import NamedTuple

from tracecomp.ir import BoundSymbol, SourceLine, Trace

logger = logging.getLogger("tracecomp")


class Refusal(NamedTuple):
    executor: str
    symbol: str
    source: SourceLine | None
    reason: str


@dataclass
class ClaimLog:
    """What executors did for one jitted function, kept for `explain` and `stats`."""

    refusals: dict[Refusal, None] = field(default_factory=dict)  # an ordered set
    kernels_built: int = 0  # by a compiler; kernels found in a cache do not count

    def refuse(self, executor: "Executor", bsym: BoundSymbol, reason: str) -> None:
        self.refusals[Refusal(executor.name, bsym.sym.name, bsym.source, reason)] = None


class Executor:
    """Takes over bound symbols. A claimed one has a symbol whose `executor` is set, and no later one sees it."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    def claim_calls(self, trace: Trace, log: ClaimLog) -> Trace:
        """Runs before the grad transform, while the calls that the user wrote are still whole."""
        return trace

    def claim(self, trace: Trace, log: ClaimLog) -> Trace:
        """Runs on forward and backward, where what is unclaimed is a primitive or an opaque operator."""
        raise NotImplementedError
