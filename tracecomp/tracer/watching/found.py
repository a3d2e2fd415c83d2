"""What a snapshot keeps about each object that it has found."""

import collections
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from tracecomp.tracer.watching import kinds
from tracecomp.tracer.watching.objects import MISSING, Fields, items_of, refill, same
from tracecomp.tracer.watching.source import guard_line


@dataclass(eq=False)
class Found:
    """An object that existed before the call."""

    value: Any
    expression: str  # fetches it in the prologue
    path: str  # names it for people
    is_argument: bool
    key: Any = None  # the name under which it was found
    items: tuple[Any, ...] | None = None  # a mutable container's, as they were
    shown: tuple[Any, ...] | None = None  # `items`, if some of them have substitutes in the rehearsal
    stores: list["Namespace"] = field(default_factory=list)
    later_guards: list[str] = field(default_factory=list)
    is_unread: bool = False  # a list or deque that code has only appended to, so its items are not guarded
    appends: int = 0
    stored_appends: int | None = None  # those made before an island, if it has been changed for one
    uses_grad: bool = False

    @property
    def is_module_table(self) -> bool:
        """One of the many dicts and sets that every nn.Module keeps for itself."""
        return self.key in kinds.MODULE_TABLES and type(self.value) in (dict, collections.OrderedDict, set)

    def guard(self, failure: str, path: str) -> None:
        """Adds a guard at the place in the prologue where this object is fetched."""
        if (line := guard_line(failure, path)) not in self.later_guards:
            self.later_guards.append(line)


@dataclass(eq=False)
class Namespace:
    """One kind of named storage of a node, with what it held before the call."""

    node: Found
    fields: Fields
    expression: str  # fetches `fields.owner`
    before: dict[Any, Any]
    complete: bool = False  # `before` has every key, and not only those that code mentioned
    read: set[Any] = field(default_factory=set)
    stored: set[Any] = field(default_factory=set)  # changed for an island, so even their old values are news
    substitutes: dict[Any, Any] = field(default_factory=dict)  # what the rehearsal sees in place of `before`

    def changes(self) -> dict[Any, Any]:
        """What the call has stored. Any store is a change to a substitute, and else a guard makes it none."""
        shown = self.before | self.substitutes if self.substitutes else self.before
        keys: Iterable[Any] = shown
        if self.complete:
            owner = self.fields.owner
            now = owner if isinstance(owner, dict) else vars(owner)
            if not self.stored and same((*now.values(), *now), (*shown.values(), *shown)):
                return {}
            keys = {**shown, **now, **dict.fromkeys(self.stored)}
        after = ((key, self.fields.get(key)) for key in keys)
        return {k: new for k, new in after if k in self.stored or not same(new, shown.get(k, MISSING))}

    def restore(self) -> None:
        for key in self.changes() | self.substitutes:
            self.fields.set(key, self.before.get(key, MISSING))
        self.substitutes, owner = {}, self.fields.owner
        if self.complete and isinstance(owner, dict) and list(owner) != list(self.before):  # their order
            refill(owner, items_of(self.before))
