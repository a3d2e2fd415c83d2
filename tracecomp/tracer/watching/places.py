"""The places in Python's state that a trace reads or stores to, so that a cached call can look at them."""

import collections
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from tracecomp.tracer.watching import kinds, objects
from tracecomp.tracer.watching.epilogue import Epilogue
from tracecomp.tracer.watching.objects import MISSING
from tracecomp.tracer.watching.snapshot import Snapshot


class Places:
    """Its methods take `objects`, which the prologue has fetched."""

    def __init__(self, snapshot: Snapshot, epilogue: Epilogue) -> None:
        self.paths: list[str | None] = []  # None for a list that the trace only appends to
        self._getters: list[Callable[[Any], Any]] = []
        self._setters: list[Callable[[Any, Any], None]] = []
        self._owners: list[str] = []
        for node in snapshot.nodes.values():
            is_idle = node.is_module_table and type(node.value) in (collections.OrderedDict, set)  # of hooks
            if node.items is not None and not is_idle and (node.appends or not node.is_unread):
                self._add(
                    None if node.is_unread else node.path, node.expression, objects.items_of, objects.refill
                )
            if node.uses_grad:
                self._add_field(f"{node.path}.grad", node.expression, objects.DescriptorFields, Tensor.grad)
            if type(node.value) is not dict or not kinds.is_library(node.value):
                for store in node.stores:
                    for key in store.read | store.changes().keys():
                        name = getattr(key, "__name__", key)
                        path = node.path if name in (None, "cell_contents") else f"{node.path}.{name}"
                        self._add_field(path, store.expression, type(store.fields), key)
        self._place = epilogue.place_of(f"({''.join(f'{owner}, ' for owner in self._owners)})")

    def _add(
        self, path: str | None, owner: str, get: Callable[[Any], Any], put: Callable[[Any, Any], None]
    ) -> None:
        self.paths.append(path)
        self._owners.append(owner)
        self._getters.append(get)
        self._setters.append(put)

    def _add_field(self, path: str, owner: str, fields: type[objects.Fields], key: Any) -> None:
        fast = operator.methodcaller("get", key, MISSING)
        get = fast if fields is objects.DictFields else lambda holder: fields(holder).get(key)
        self._add(path, owner, get, lambda holder, value: fields(holder).set(key, value))

    def read(self, fetched: Sequence[Any]) -> list[Any]:
        return list(map(operator.call, self._getters, fetched[self._place]))

    def stores(
        self, fetched: Sequence[Any], now: list[Any], wanted: list[Any]
    ) -> dict[int, Callable[[], None]]:
        """Those that would turn one reading into the other, by the number of their place."""
        pairs, owners = enumerate(zip(now, wanted)), fetched[self._place]
        changed = [at for at, (old, new) in pairs if old is not new and not objects.same(old, new)]
        return {at: functools.partial(self._setters[at], owners[at], wanted[at]) for at in changed}
