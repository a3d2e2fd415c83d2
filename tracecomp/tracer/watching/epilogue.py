"""Writes the Python that rebuilds a call's result, and repeats its stores, from the trace's outputs."""

import collections
import enum
import functools
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Size, Tensor

from tracecomp.ir import SourceLine, Trace
from tracecomp.ir.sizes import FUNCTIONS, is_symbolic
from tracecomp.tracer.errors import Untraceable
from tracecomp.tracer.modes import as_made_in
from tracecomp.tracer.watching import kinds, objects
from tracecomp.tracer.watching.objects import MISSING, DictFields
from tracecomp.tracer.watching.snapshot import Snapshot
from tracecomp.tracer.watching.source import Source
from tracecomp.tracer.watching.substitutes import Substitute, original_of


class Replay(NamedTuple):
    """A call that the epilogue repeats on the real objects."""

    fn: Callable[..., Any]
    args: tuple[Any, ...]
    result: Any = None  # what it returned in the rehearsal
    only_if_seen: bool = False  # has no effect unless the caller can reach its first argument


def _outlives_calls(value: Any) -> bool:
    """Whether it is code or a constant that the rehearsal cannot have made for itself."""
    if isinstance(value, types.BuiltinFunctionType):
        return value.__self__ is None or isinstance(value.__self__, (types.ModuleType, type))
    if isinstance(value, type):
        return objects.is_importable(value)
    if isinstance(value, types.FunctionType):
        return "<locals>" not in value.__code__.co_qualname or (
            "<locals>" not in value.__qualname__ and objects.is_importable(value)
        )
    return isinstance(value, (types.ModuleType, enum.Enum))


_FUNCTION_SLOTS = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__")
_BUILT_IN_SLOTS: dict[type, list[Any]] = {
    types.CellType: [vars(types.CellType)["cell_contents"]],
    types.FunctionType: [vars(types.FunctionType)[name] for name in _FUNCTION_SLOTS],
}


class Epilogue:
    """Generates `epilogue(tensors, objects)`. The prologue fetches `objects`, which predate the call."""

    def __init__(
        self, snapshot: Snapshot, original: Callable[[Tensor], Tensor], fetched: dict[str, int] | None = None
    ) -> None:
        self.snapshot, self.original = snapshot, original
        self.source = Source()
        self._place = "returns"
        self.effects: list[str] = []  # what it does besides building the result, in words
        self.tensors: list[Tensor] = []
        self.fetched = {} if fetched is None else fetched  # the prologue's expressions, with their places
        self._built: dict[int, tuple[Any, str]] = {}
        self._unfilled: collections.deque[tuple[Any, str]] = collections.deque()

    def write(self, result: Any, replays: list[Replay]) -> Trace:
        return self._as_trace(self._write(result, replays), "objects[-1]")

    def write_so_far(self, values: tuple[Any, ...], replays: list[Replay]) -> Trace:
        """For the middle of a call. After `values`, it gives all the objects that it has made."""
        returned = self._write(values, replays)
        made = "".join(f"{name}, " for _, name in self._built.values() if name.isidentifier())
        self.snapshot.note_stored()
        return self._as_trace(
            f"*{returned}, ({made})", f"objects[-1][:{len(self.snapshot.variables.sizes.variables)}]"
        )

    def _write(self, result: Any, replays: list[Replay]) -> str:
        for node, before in self.snapshot.arrays:
            if node.value.tobytes() != before.tobytes():
                raise Untraceable(f"it writes to the numpy array {node.path}")
        for replay in replays:
            if not replay.only_if_seen:
                self._replay(replay)
        self._place = "returns"
        returned = self._value(result)
        self._fill_all()
        for node, items in self.snapshot.changed_containers():
            self._place = f"stores in {node.path}"
            self.effects.append(self._place)
            if node.is_unread:
                added = self._items(node.appended_items(items))
                self.source.statements.append(f"{self._fetch(node.expression)}.extend({added})")
            else:
                self._refill(self._fetch(node.expression), items)
            self._fill_all()
        for store, changes in self.snapshot.changed_fields():
            for key, value in changes.items():
                self._place = f"stores in {store.node.path}" + (f".{key}" if type(key) is str else "")
                self.effects.append(self._place)
                self._store(type(store.fields), self._fetch(store.expression), key, value)
                self._fill_all()
        for replay in replays:
            owner = self.original(replay.args[0]) if replay.only_if_seen else None
            if owner is not None and (id(owner) in self._built or self.snapshot.node_of(owner)):
                self._replay(replay)
        return returned

    def _as_trace(self, returned: str, size_values: str) -> Trace:
        if (sizes := self.snapshot.variables.sizes).variables:
            self.source.statements.insert(0, sizes.unpacking(size_values))
            self.source.constants.update(FUNCTIONS)
        return self.source.as_trace("epilogue", "tensors, objects", returned)

    def repeat_messages(self, messages: Iterable[tuple[Replay, SourceLine | None]]) -> None:
        for message, line in messages:
            self._replay(message, f"writes a message ({line}) with")

    def _replay(self, replay: Replay, place: str = "gives autograd") -> None:
        self._place = place
        self.effects.append(f"{place} {getattr(replay.fn, '__name__', 'a function')}")
        call = f"{self.source.constant(replay.fn)}{self._items(replay.args)}"
        if replay.result is None:
            self._fill_all()
            self.source.statements.append(call)
        else:  # A hook may refer to its own handle, so its closure is filled later.
            self._built[id(replay.result)] = replay.result, self.source.assign(call)

    def _fill_all(self) -> None:
        while self._unfilled:
            self._fill(*self._unfilled.popleft())

    def _fetch(self, expression: str) -> str:
        return f"objects[{self.place_of(expression)}]"

    def place_of(self, expression: str) -> int:
        return self.fetched.setdefault(expression, len(self.fetched))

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
        if type(value) is Replay:  # Its result stands for a part of a message.
            return f"{self.source.constant(value.fn)}{self._items(value.args)}"
        if type(value) is Substitute:
            return self.source.constant(original_of(value))
        if isinstance(value, Tensor):
            value = self.original(value)
        if is_symbolic(value):
            return value.text if value.sizes is self.snapshot.variables.sizes else repr(value.hint)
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
            made = self._in_its_mode(value, made)
        elif _outlives_calls(value):
            return constant(value)
        elif kind is types.BuiltinFunctionType:
            return self.source.assign(f"getattr{self._items((value.__self__, value.__name__))}")
        elif kinds.is_wrapper(value):  # Jitted during the call, so it has no traces yet.
            return self.source.assign(
                f"{constant(kind)}({self._value(value.__wrapped__)}, {constant(value.options)})"
            )
        elif kind is functools.partial:
            keywords = "".join(f"{key!r}: {self._value(item)}, " for key, item in value.keywords.items())
            made = self.source.assign(
                f"{constant(kind)}(*{self._items((value.func, *value.args))}, **{{{keywords}}})"
            )
        elif kind is types.FunctionType:
            made = self._function(value)
        elif kind is tuple:
            return self.source.assign(self._items(value))
        elif kind is Size or kind is vars(torch.return_types).get(kind.__name__):
            return self.source.assign(f"{constant(kind)}({self._items(value)})")
        elif kind is types.MethodType:
            return self.source.assign(f"{constant(kind)}{self._items((value.__func__, value.__self__))}")
        else:
            made = self.source.assign(self._empty_instance(value))
        self._unfilled.append((value, made))
        return made

    def _in_its_mode(self, tensor: Tensor, made: str) -> str:
        """The trace runs in the caller's inference mode, whatever blocks the function has."""
        if torch.is_inference_mode_enabled() and tensor.grad_fn is not None:
            raise Untraceable(f"it leaves inference mode and {self._place} a tensor that has a history")
        if tensor.is_inference() == torch.is_inference_mode_enabled():
            return made
        return self.source.assign(f"{self.source.constant(as_made_in)}({tensor.is_inference()}, {made})")

    def _function(self, function: types.FunctionType) -> str:
        """A closure made during the call gets this call's values."""
        fixed = map(self.source.constant, (function.__code__, function.__globals__))
        cells = self._value(function.__closure__)
        return self.source.assign(
            f"{self.source.constant(types.FunctionType)}({', '.join(fixed)}, closure={cells})"
        )

    def _empty_instance(self, value: Any) -> str:
        kind, constant = type(value), self.source.constant
        base = objects.native_base(kind)
        if kind in (list, dict):
            return repr(kind())
        if kind is types.CellType:
            return f"{constant(kind)}()"
        if base in (tuple, frozenset):
            return f"{base.__name__}.__new__({constant(kind)}, {self._items(base.__iter__(value))})"
        if kind is collections.deque:
            return f"{constant(kind)}(maxlen={value.maxlen})"
        if kind is collections.defaultdict:
            return f"{constant(kind)}()"
        has_fields = objects.instance_dict(value) is not None or objects.slots_of(kind)
        is_plain = base in (dict, list, set, types.SimpleNamespace) or (base is object and has_fields)
        if not is_plain or hasattr(kind, "__del__"):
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
        for slot in _BUILT_IN_SLOTS.get(kind) or objects.slots_of(kind).values():
            self._store(objects.DescriptorFields, target, slot, objects.DescriptorFields(value).get(slot))
