"""The places in Python's state that a trace reads or stores to, so that a cached call can look at them."""

import collections
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from tracecomp.tracer.watching import kinds, objects
from tracecomp.tracer.watching.epilogue import Epilogue
from tracecomp.tracer.watching.objects import MISSING, DescriptorFields
from tracecomp.tracer.watching.snapshot import Snapshot
from tracecomp.tracer.watching.source import tuple_of

_Row = tuple[Any, ...]  # a path, the expression that fetches its owner, a getter and a setter


def _field(path: str, owner: str, fields: type[objects.Fields], key: Any) -> _Row:
    fast = operator.methodcaller("get", key, MISSING)
    get = fast if fields is objects.DictFields else lambda holder: fields(holder).get(key)
    return path, owner, get, lambda holder, value: fields(holder).set(key, value)


class Places:
    """Its methods take `objects`, which the prologue has fetched."""

    def __init__(self, snapshot: Snapshot, epilogue: Epilogue) -> None:
        rows: list[_Row] = []
        for node in snapshot.nodes.values():
            is_idle = node.is_module_table and type(node.value) in (collections.OrderedDict, set)  # of hooks
            if node.items is not None and not is_idle and (node.appends or not node.is_unread):
                path = None if node.is_unread else node.path  # None for a list that the trace only appends to
                rows.append((path, node.expression, objects.items_of, objects.refill))
            if node.uses_grad:
                rows.append(_field(f"{node.path}.grad", node.expression, DescriptorFields, Tensor.grad))
            if type(node.value) is not dict or not kinds.is_library(node.value):
                for store in node.stores:
                    for key in store.read | store.changes().keys():
                        name = getattr(key, "__name__", key)
                        path = node.path if name in (None, "cell_contents") else f"{node.path}.{name}"
                        rows.append(_field(path, store.expression, type(store.fields), key))
        self.paths, owners, self._getters, self._setters = ([row[at] for row in rows] for at in range(4))
        self._place = epilogue.place_of(tuple_of(owners))

    def read(self, fetched: Sequence[Any]) -> list[Any]:
        return list(map(operator.call, self._getters, fetched[self._place]))

    def stores(
        self, fetched: Sequence[Any], now: list[Any], wanted: list[Any]
    ) -> dict[int, Callable[[], None]]:
        """Those that would turn one reading into the other, by the number of their place."""
        pairs, owners = enumerate(zip(now, wanted)), fetched[self._place]
        changed = [at for at, (old, new) in pairs if old is not new and not objects.same(old, new)]
        return {at: functools.partial(self._setters[at], owners[at], wanted[at]) for at in changed}
