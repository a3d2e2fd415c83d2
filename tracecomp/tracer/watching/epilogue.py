"""Writes the Python that rebuilds a call's result, and repeats its stores, from the trace's outputs."""

import collections
import enum
import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Size, Tensor

from tracecomp.ir import Trace
from tracecomp.ir.sizes import FUNCTIONS, is_symbolic
from tracecomp.tracer.errors import Untraceable
from tracecomp.tracer.knowledge.origins import is_importable
from tracecomp.tracer.modes import as_made_in
from tracecomp.tracer.watching import kinds, objects
from tracecomp.tracer.watching.found import Found
from tracecomp.tracer.watching.objects import MISSING, DictFields, is_a
from tracecomp.tracer.watching.snapshot import Snapshot
from tracecomp.tracer.watching.source import Source, tuple_of
from tracecomp.tracer.watching.substitutes import Substitute, original_of


class Replay(NamedTuple):
    """A call that the epilogue repeats on the real objects."""

    fn: Callable[..., Any]
    args: tuple[Any, ...]
    result: Any = None  # what it returned in the rehearsal
    only_if_seen: bool = False  # has no effect unless the caller can reach its first argument
    doing: str = "gives autograd"


def _outlives_calls(value: Any) -> bool:
    """Whether it is code or a constant that the rehearsal cannot have made for itself."""
    if is_a(value, types.BuiltinFunctionType):
        return value.__self__ is None or is_a(value.__self__, (types.ModuleType, type))
    if is_a(value, types.FunctionType) and "<locals>" not in value.__code__.co_qualname:
        return True
    if is_a(value, (type, types.FunctionType)):
        return is_importable(value)
    return is_a(value, (types.ModuleType, enum.Enum))


_FUNCTION_SLOTS = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__")


class Epilogue:
    """Generates `epilogue(tensors, objects)`. The prologue fetches `objects`, which predate the call."""

    def __init__(
        self, snapshot: Snapshot, original: Callable[[Tensor], Tensor], fetched: dict[str, int] | None = None
    ) -> None:
        self.snapshot, self.original = snapshot, original
        self.source = Source()
        self._place = "returns"
        self.effects: list[str] = []  # what it does besides building the result, in words
        self.written: set[Found] = set()  # the objects that it stores in
        self.tensors: list[Tensor] = []
        self.fetched = {} if fetched is None else fetched  # the prologue's expressions, with their places
        self._built: dict[int, tuple[Any, str]] = {}
        self._unfilled: collections.deque[tuple[Any, str]] = collections.deque()

    def write(self, result: Any, replays: list[Replay]) -> Trace:
        return self._as_trace(self._write(result, replays), "objects[-1]")

    def write_so_far(self, values: tuple[Any, ...], replays: list[Replay]) -> Trace:
        """For the middle of a call. After `values`, it gives all the objects that it has made."""
        returned, count = self._write(values, replays), len(self.snapshot.variables.sizes.variables)
        made = tuple_of(name for _, name in self._built.values() if name.isidentifier())
        self.snapshot.note_stored()
        return self._as_trace(f"*{returned}, {made}", f"objects[-1][:{count}]")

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
            self._note_store(node)
            if node.is_unread:
                count = node.appends - (node.stored_appends or 0)
                added = self._items(items[max(0, len(items) - count) :])
                self.source.statements.append(f"{self._fetch(node.expression)}.extend({added})")
            else:
                self._refill(self._fetch(node.expression), items)
            self._fill_all()
        for store, changes in self.snapshot.changed_fields():
            for key, value in changes.items():
                self._note_store(store.node, f".{key}" if type(key) is str else "")
                self._store(type(store.fields), self._fetch(store.expression), key, value)
                self._fill_all()
        for replay in replays:
            owner = self.original(replay.args[0]) if replay.only_if_seen else None
            if owner is not None and (id(owner) in self._built or self.snapshot.node_of(owner)):
                self._replay(replay)
        return returned

    def _note_store(self, node: Found, suffix: str = "") -> None:
        self._place = f"stores in {node.path}{suffix}"
        self.effects.append(self._place)
        self.written.add(node)

    def _as_trace(self, returned: str, size_values: str) -> Trace:
        if (sizes := self.snapshot.variables.sizes).variables:
            self.source.statements.insert(0, sizes.unpacking(size_values))
            self.source.constants.update(FUNCTIONS)
        return self.source.as_trace("epilogue", "tensors, objects", returned)

    def _replay(self, replay: Replay) -> None:
        self._place = replay.doing
        self.effects.append(f"{replay.doing} {getattr(replay.fn, '__name__', 'a function')}")
        call = self._call(replay.fn, *replay.args)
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
        return tuple_of(map(self._value, items))

    def _call(self, fn: Any, *args: Any) -> str:
        return self.source.call(fn, *map(self._value, args))

    def _refill(self, target: str, items: tuple[Any, ...]) -> None:
        self.source.statements.append(self.source.call(objects.refill, target, self._items(items)))

    def _store(self, fields: type[objects.Fields], owner: str, key: Any, value: Any) -> None:
        key, item = self.source.literal(key), self._value(value)
        if fields is DictFields and value is not MISSING:
            self.source.statements.append(f"{owner}[{key}] = {item}")
        else:
            self.source.statements.append(f"{self.source.call(fields, owner)}.set({key}, {item})")

    def _value(self, value: Any) -> str:
        if type(value) is Replay:  # Its result stands for a part of a message.
            return self._call(value.fn, *value.args)
        if type(value) is Substitute:
            return self.source.constant(original_of(value))
        if is_a(value, Tensor):
            value = self.original(value)
        if is_symbolic(value):
            return value.text if value.sizes is self.snapshot.variables.sizes else repr(value.hint)
        if objects.is_atom(value) or value is MISSING:
            return self.source.literal(value)
        if node := self.snapshot.node_of(value):
            return self._fetch(node.expression)
        if id(value) not in self._built:
            self._built[id(value)] = value, self._create(value)
        return self._built[id(value)][1]

    def _create(self, value: Any) -> str:
        """Mutable objects start empty and are filled later, so that they may refer to each other."""
        source = self.source
        if _outlives_calls(value):
            return source.constant(value)
        if kinds.is_wrapper(value):  # Jitted during the call, so it has no traces yet.
            wrapped = self._value(value.__wrapped__)
            return source.assign(source.call(type(value), wrapped, source.constant(value.options)))
        made = self._tensor(value) if is_a(value, Tensor) else source.assign(self._construct(value))
        self._unfilled.append((value, made))
        return made

    def _tensor(self, tensor: Tensor) -> str:
        if type(tensor) is not Tensor:
            raise Untraceable(f"it {self._place} a new {type(tensor).__name__}", "Make it beforehand")
        if torch.is_inference_mode_enabled() and tensor.grad_fn is not None:
            raise Untraceable(f"it leaves inference mode and {self._place} a tensor that has a history")
        made = f"tensors[{len(self.tensors)}]"
        self.tensors.append(tensor)
        if tensor.is_inference() == torch.is_inference_mode_enabled():
            return made
        # The trace runs in the caller's inference mode, whatever blocks the function has.
        return self.source.assign(self.source.call(as_made_in, tensor.is_inference(), made))

    def _construct(self, value: Any) -> str:
        kind, call, constant = type(value), self.source.call, self.source.constant
        if kind in (list, dict):
            return repr(kind())
        if kind is tuple:
            return self._items(value)
        if kind is Size or kind is vars(torch.return_types).get(kind.__name__):
            return call(kind, self._items(value))
        if kind is types.BuiltinFunctionType:
            return self._call(getattr, value.__self__, value.__name__)
        if kind is types.MethodType:
            return self._call(kind, value.__func__, value.__self__)
        if kind is types.FunctionType:  # A closure made during the call gets this call's values.
            cells = self._value(value.__closure__)
            return call(kind, constant(value.__code__), constant(value.__globals__), f"closure={cells}")
        if kind is functools.partial:
            keywords = "".join(f"{key!r}: {self._value(item)}, " for key, item in value.keywords.items())
            return call(kind, *map(self._value, (value.func, *value.args)), f"**{{{keywords}}}")
        if kind in (types.CellType, collections.defaultdict):
            return call(kind)
        if kind is collections.deque:
            return call(kind, f"maxlen={value.maxlen}")
        if (base := objects.native_base(kind)) in (tuple, frozenset):
            return f"{base.__name__}.__new__({constant(kind)}, {self._items(base.__iter__(value))})"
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
        if (members := objects.instance_dict(value)) is value:  # A dict may serve as its own attributes.
            self.source.statements.append(f"object.__setattr__({target}, '__dict__', {target})")
        elif members:
            owner = self.source.assign(f"object.__getattribute__({target}, '__dict__')")
            for key, member in members.items():
                self._store(DictFields, owner, key, member)
        is_function = kind is types.FunctionType
        for slot in map(vars(kind).get, _FUNCTION_SLOTS) if is_function else objects.slots_of(kind).values():
            self._store(objects.DescriptorFields, target, slot, objects.DescriptorFields(value).get(slot))
