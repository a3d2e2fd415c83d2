"""The compiled variants of one function, and the calls that are known to have none."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tracecomp.runtime.pipeline import Entry
from tracecomp.runtime.shortfalls import Fallback


@dataclass
class Stats:
    calls: int = 0
    cache_hits: int = 0
    cache_misses: int = 0  # calls that were recorded
    eager_calls: int = 0
    kernels_built: int = 0


class Miss(NamedTuple):
    entry: Entry
    subject: str
    by_value: bool = False  # It passed the prologue, and then a guard on data failed.


@dataclass
class Variants:
    """All that is known about calls in one mode. Lists are replaced, never changed, as threads share them."""

    entries: list[Entry] = field(default_factory=list)  # most recently used first
    dead_ends: list[tuple[Callable[..., Any], Fallback]] = field(default_factory=list)  # with their prologues

    def retire(self, entries: Sequence[Entry], prologue: Callable[..., Any], why: Fallback) -> None:
        """From now on, a call that fits no other entry and passes `prologue` runs eagerly."""
        self.entries = [entry for entry in self.entries if entry not in entries]
        self.dead_ends = [*self.dead_ends, (prologue, why)]


def fits(prologue: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    try:
        return type(prologue(args, kwargs)) is not str
    except Exception:
        return False
