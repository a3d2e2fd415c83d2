"""Writes the Python that rebuilds a call's result, and repeats its stores, from the trace's outputs."""

import collections
import enum
import types
from collections.abc import Callable
from typing import Any

from torch import Tensor

from tracecomp.ir import Trace
from tracecomp.tracer import objects
from tracecomp.tracer.errors import Untraceable
from tracecomp.tracer.objects import MISSING, DictFields
from tracecomp.tracer.snapshot import Snapshot
from tracecomp.tracer.source import Source

_SHARED = (type, types.ModuleType, types.BuiltinFunctionType, enum.Enum)


class Epilogue:
    """Generates `epilogue(tensors, objects)`. The prologue fetches `objects`, which existed before the call."""

    def __init__(self, snapshot: Snapshot, original: Callable[[Tensor], Tensor]) -> None:
        self.snapshot, self.original = snapshot, original
        self.source = Source()
        self._place = "returns"
        self.tensors: list[Tensor] = []
        self.fetched: dict[str, str] = {}  # the prologue's expression, and ours
        self._built: dict[int, tuple[Any, str]] = {}
        self._unfilled: collections.deque[tuple[Any, str]] = collections.deque()

    def write(self, result: Any) -> Trace:
        for node, before in self.snapshot.arrays:
            if node.value.tobytes() != before.tobytes():
                raise Untraceable(f"it writes to the numpy array {node.path}")
        returned = self._value(result)
        self._fill_all()
        for node, items in self.snapshot.changed_containers():
            self._place = f"stores in {node.path}"
            self._refill(self._fetch(node.expression), items)
            self._fill_all()
        for store, changes in self.snapshot.changed_fields():
            for key, value in changes.items():
                self._place = f"stores in {store.node.path}" + (f".{key}" if type(key) is str else "")
                self._store(type(store.fields), self._fetch(store.expression), key, value)
                self._fill_all()
        return self.source.as_trace("epilogue", "tensors, objects", returned)

    def _fill_all(self) -> None:
        while self._unfilled:
            self._fill(*self._unfilled.popleft())

    def _fetch(self, expression: str) -> str:
        return self.fetched.setdefault(expression, f"objects[{len(self.fetched)}]")

    def _items(self, items: Any) -> str:
        return f"({''.join(f'{self._value(item)}, ' for item in items)})"

    def _refill(self, target: str, items: tuple[Any, ...]) -> None:
        self.source.statements.append(
            f"{self.source.constant(objects.refill)}({target}, {self._items(items)})"
        )

    def _store(self, fields: type[objects.Fields], owner: str, key: Any, value: Any) -> None:
        key, item = self._value(key) if type(key) is str else self.source.constant(key), self._value(value)
        if fields is DictFields and value is not MISSING:
            self.source.statements.append(f"{owner}[{key}] = {item}")
        else:
            self.source.statements.append(f"{self.source.constant(fields)}({owner}).set({key}, {item})")

    def _value(self, value: Any) -> str:
        if isinstance(value, Tensor):
            value = self.original(value)
        if type(value) in (str, int):
            return repr(value)
        if objects.is_atom(value) or value is MISSING:
            return self.source.constant(value)
        if node := self.snapshot.node_of(value):
            return self._fetch(node.expression)
        if id(value) not in self._built:
            self._built[id(value)] = value, self._create(value)
        return self._built[id(value)][1]

    def _create(self, value: Any) -> str:
        """Mutable objects start empty and are filled later, so that they may refer to each other."""
        kind, constant = type(value), self.source.constant
        if isinstance(value, Tensor):
            self.tensors.append(value)
            made = f"tensors[{len(self.tensors) - 1}]"
            if kind is not Tensor:
                raise Untraceable(f"it {self._place} a new {kind.__name__}", "Make it beforehand")
        elif issubclass(kind, _SHARED) or (
            kind is types.FunctionType and "<locals>" not in value.__qualname__
        ):
            return constant(value)
        elif kind is tuple:
            return self.source.assign(self._items(value))
        elif kind.__module__ == "torch.return_types":
            return self.source.assign(f"{constant(kind)}({self._items(value)})")
        elif kind is types.MethodType:
            return self.source.assign(f"{constant(kind)}{self._items((value.__func__, value.__self__))}")
        else:
            made = self.source.assign(self._empty_instance(value))
        self._unfilled.append((value, made))
        return made

    def _empty_instance(self, value: Any) -> str:
        kind, constant = type(value), self.source.constant
        base = objects.native_base(kind)
        if kind in (list, dict):
            return repr(kind())
        if base in (tuple, frozenset):
            return f"{base.__name__}.__new__({constant(kind)}, {self._items(base.__iter__(value))})"
        if kind is collections.deque:
            return f"{constant(kind)}(maxlen={value.maxlen})"
        if kind is collections.defaultdict:
            return f"{constant(kind)}({self._value(value.default_factory)})"
        written_in_python = base is object and bool(
            objects.instance_dict(value) is not None or objects.slots_of(kind)
        )
        if not (written_in_python or base in (dict, list, set, types.SimpleNamespace)) or hasattr(
            kind, "__del__"
        ):
            raise Untraceable(f"it {self._place} a new {kind.__name__}, which cannot be rebuilt")
        return f"{constant(base)}.__new__({constant(kind)})"

    def _fill(self, value: Any, target: str) -> None:
        kind = type(value)
        if objects.container_base(kind) and (items := objects.items_of(value)):
            if kind is dict:
                pairs = zip(items[::2], items[1::2])
                self.source.statements += [f"{target}[{self._value(k)}] = {self._value(v)}" for k, v in pairs]
            elif kind is list:
                self.source.statements.append(f"{target} += {self._items(items)}")
            else:
                self._refill(target, items)
        if members := objects.instance_dict(value):
            owner = self.source.assign(f"object.__getattribute__({target}, '__dict__')")
            for key, member in members.items():
                self._store(DictFields, owner, key, member)
        for slot in objects.slots_of(kind).values():
            self._store(objects.DescriptorFields, target, slot, objects.DescriptorFields(value).get(slot))
