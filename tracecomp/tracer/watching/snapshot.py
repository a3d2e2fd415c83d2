"""The Python state that a call can read: found just before it is read, guarded, and put back afterwards.

Nothing reports an attribute access. So an object's attribute counts as read once any running code mentions
its name, and a container counts as read whole. Each value found gets its line in the prologue at once.
"""

import collections
import contextvars
import enum
import functools
import operator
import re
import types
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any

import torch

from tracecomp import torch_internals
from tracecomp.ir.sizes import is_symbolic
from tracecomp.tracer.dynamic import Variables
from tracecomp.tracer.errors import FilledCache, Untraceable
from tracecomp.tracer.watching import kinds, objects
from tracecomp.tracer.watching.found import Found, Namespace
from tracecomp.tracer.watching.objects import MISSING, DescriptorFields, DictFields, Fields, is_atom, same
from tracecomp.tracer.watching.purity import is_pure
from tracecomp.tracer.watching.source import Source

MAX_OBJECTS = 500_000
_CELL_CONTENTS = vars(types.CellType)["cell_contents"]
_DEFAULTS = {name: vars(types.FunctionType)[name] for name in ("__defaults__", "__kwdefaults__")}


class Snapshot:
    def __init__(self, variables: Variables) -> None:
        self.variables = variables
        self.source = Source()
        self.nodes: dict[int, Found] = {}
        self.arrays: list[tuple[Found, Any]] = []
        self.function_codes: set[types.CodeType] = set()
        self._caches: list[Found] = []
        self._names: set[str] = set()
        self._consumed: set[str] = set()  # names that code uses for more than calling `append`
        self._unread: dict[str, list[Found]] = collections.defaultdict(list)  # by the names that lead to them
        self._waiting: dict[Any, list[Callable[[], None]]] = collections.defaultdict(list)  # by name or code
        self._entered: set[types.CodeType] = set()
        self._work: collections.deque[Callable[[], None]] = collections.deque()

    # What the watcher reports

    def add_root(self, value: Any, path: str, parameter: str | None = None) -> None:
        self._visit(value, parameter or self.source.constant(value), path, is_argument=bool(parameter))
        self._drain()

    def add_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """Returns them with variables in place of the numbers that vary."""

        def vary(value: Any, expression: str) -> Any:
            return self._variable(value, expression, expression, is_argument=True)

        args = tuple(vary(value, f"args[{place}]") for place, value in enumerate(args))
        kwargs = {key: vary(value, f"kwargs[{key!r}]") for key, value in kwargs.items()}
        self.add_root(args, "args", parameter="args")
        self.add_root(kwargs, "kwargs", parameter="kwargs")
        return args, kwargs

    def add_names(self, names: Sequence[str], consumed: Iterable[str] | None = None) -> None:
        """Code may read attributes with these names. Unless a name is `consumed`, it only appends to it."""
        for name in names if consumed is None else consumed:
            self._consumed.add(name)
            for node in self._unread.pop(name, ()):
                self._read_items(node)
        for name in names:
            if name not in self._names:
                self._names.add(name)
                self._work += self._waiting.pop(name, ())
        self._drain()

    def add_code(self, code: types.CodeType) -> None:
        self._entered.add(code)
        self._work += self._waiting.pop(code, ())
        self._drain()

    def add_globals(self, namespace: dict[str, Any], names: Iterable[str], attributes: Sequence[str]) -> None:
        """`attributes` are followed through modules, which hold too much to be searched for every name."""
        pending: list[tuple[dict[str, Any], Sequence[str]]] = [(namespace, list(names))]
        followed = set()
        for members, wanted in pending:
            store = self._namespace(members)
            missing = {name for name in wanted if name not in members and name not in store.before}
            if missing and not kinds.is_library(members.get("__name__")):
                failure = f"not {store.expression}.keys().isdisjoint({self.source.constant(missing)})"
                self.guard(failure, f"the names in {store.node.path}")
            for name in wanted:
                store.before.setdefault(name, members.get(name, MISSING))
                value = store.before[name]
                if value is not MISSING:
                    self._read(store, name)
                if isinstance(value, types.ModuleType) and id(value) not in followed:
                    if torch_internals.is_operator_namespace(value):
                        continue
                    followed.add(id(value))
                    pending.append((vars(value), attributes))
        self._drain()

    def open_whole(self, values: Iterable[Any], through: Container[str] | None) -> None:
        """Counts every attribute as read, on `values` and on all that their items and the names `through`
        lead to. None stands for every name."""
        pending = list(dict.fromkeys(filter(None, map(self.node_of, values))))
        seen = set(pending)
        for node in pending:
            self._read_items(node)
            children = list(node.value if type(node.value) is tuple else node.items or ())
            if node.key == "_modules" and type(node.value) is dict and through is not None:
                children = [child for name, child in node.value.items() if name in through]
            for store in list(node.stores):
                for key, value in list(store.before.items()):
                    if kinds.is_read_only_by_name(node.value, key, value):
                        continue
                    self._read(store, key)
                    if child := self.node_of(value):
                        self._read_items(child)
                    children += [value] if through is None or key in through or key == "_modules" else []
            self._drain()
            for child in filter(None, map(self.node_of, children)):
                if child not in seen and not isinstance(child.value, type):
                    seen.add(child)
                    pending.append(child)
            if isinstance(node.value, types.ModuleType) and not kinds.is_library(node.value.__name__):
                self.add_globals(vars(node.value), [k for k in vars(node.value) if k[:2] != "__"], [])
        self._drain()

    def note_append(self, container: Any) -> None:
        if node := self.node_of(container):
            node.appends += 1

    def add_grad(self, owner: Found) -> None:
        self._child(owner, owner.value.grad, f"{owner.expression}.grad", ".grad")
        self._drain()

    # What the rest of the tracer asks

    def node_of(self, value: Any) -> Found | None:
        return self.nodes.get(id(value))

    def guard(self, failure: str, path: str) -> None:
        self.source.statements.append(guard_line(failure, path))

    def pin(self, node: Found) -> None:
        """Requires this very object, where one just like it would have done."""
        node.later_guards.append(
            guard_line(f"{node.expression} is not {self.source.constant(node.value)}", node.path)
        )

    def check_caches(self) -> None:
        for cache in self._caches:
            if any(self.node_of(tensor) is None for tensor in kinds.cached_tensors(cache.value)):
                raise FilledCache(f"it puts a new tensor into {cache.path} on every call")

    def changed_containers(self) -> Iterator[tuple[Found, tuple[Any, ...]]]:
        for node in self.nodes.values():
            if node.items is not None:
                items = objects.items_of(node.value)
                if not same(items, node.items) or (node.is_unread and node.appends):
                    yield node, items

    def assignments(self) -> Iterator[Any]:
        """The values that the call has stored in fields, without the variables that stand for old ones."""
        for store, changes in self.changed_fields():
            for key, value in changes.items():
                if not (is_symbolic(value) and same(value.hint, store.before.get(key))):
                    yield value

    def changed_fields(self) -> Iterator[tuple[Namespace, dict[Any, Any]]]:
        for node in self.nodes.values():
            for store in node.stores:
                if changes := store.changes():
                    yield store, changes

    def restore(self) -> None:
        for node, _ in list(self.changed_containers()):
            objects.refill(node.value, node.items or ())
        for store, changes in list(self.changed_fields()):
            for key in changes:
                store.fields.set(key, store.before.get(key, MISSING))
        for node, before in self.arrays:
            if node.value.tobytes() != before.tobytes():
                node.value[...] = before

    def release(self) -> None:
        """Breaks our cycles, so that the caller's objects do not wait for the collector."""
        for node in self.nodes.values():
            node.stores.clear()
        for holder in (self.nodes, self.arrays, self._waiting, self._work, self._unread, self._caches):
            holder.clear()

    # The walk. A queue replaces recursion, since state can nest deeply.

    def _drain(self) -> None:
        while self._work:
            self._work.popleft()()

    def _when(self, trigger: str | types.CodeType, action: Callable[[], None]) -> None:
        ready = trigger in self._names or trigger in self._entered
        (self._work if ready else self._waiting[trigger]).append(action)

    def _child(self, parent: Found, value: Any, expression: str, suffix: str, key: Any = None) -> None:
        path = parent.path[-200:] + suffix
        if parent.is_module_table and suffix.startswith("['"):  # People write `.weight`.
            path = f"{parent.path[-200:].rpartition('.')[0]}.{suffix[2:-2]}"
        self._work.append(lambda: self._visit(value, expression, path, parent.is_argument, key or parent.key))

    def _namespace(self, members: dict[str, Any]) -> Namespace:
        node = self.nodes.get(id(members))
        if node is None:
            path = str(members.get("__name__", "globals"))
            node = self.nodes[id(members)] = Found(members, self.source.constant(members), path, False)
        if not node.stores:
            node.stores.append(Namespace(node, DictFields(members), node.expression, {}))
        return node.stores[0]

    def _read(self, store: Namespace, key: Any) -> None:
        if key in store.read:
            return
        store.read.add(key)
        name = key if isinstance(key, str) else getattr(key, "__name__", "value")
        if isinstance(store.fields, DictFields):
            expression = f"{store.expression}[{self._literal(key)}]"
        elif isinstance(store.fields, objects.ClassFields):
            expression = f"{self.source.constant(vars(store.fields.owner))}[{self._literal(key)}]"
        elif key is _CELL_CONTENTS and store.before[key] is not MISSING:
            expression, name = f"{store.expression}.cell_contents", ""
        elif key in _DEFAULTS.values():
            expression = f"{store.expression}.{name}"
        else:
            expression = (
                f"{self.source.constant(type(store.fields))}({store.expression}).get({self._literal(key)})"
            )
        value, suffix = store.before[key], f".{name}" if name else ""
        if type(value) in (int, float) and same(store.fields.get(key), value):
            number = self._variable(value, store.node.path + suffix, expression, is_argument=False)
            if number is not value:
                return store.fields.set(key, number)
        name = name or store.node.key
        if type(value) in (list, collections.deque) and key is not None and name not in self._consumed:
            self._visit_unread(value, expression, store.node, name)
        else:
            self._child(store.node, value, expression, suffix, name)

    def _visit_unread(self, value: Any, expression: str, parent: Found, name: str) -> None:
        """Guards which list it is, and leaves its items until some code may read them."""
        path, node = f"{parent.path}.{name}", self.node_of(value)
        if node is not None:
            self.guard(f"{expression} is not {node.expression}", path)
        else:
            node = Found(value, self.source.assign(expression), path, parent.is_argument, name, tuple(value))
            self.nodes[id(value)], node.is_unread = node, True
            self.guard(f"type({node.expression}) is not {self.source.constant(type(value))}", f"type({path})")
            if type(value) is collections.deque:
                self._guard_equal(f"{node.expression}.maxlen", value.maxlen, f"{path}.maxlen")
            self.source.statements.append(node.later_guards)
        self._unread[name].append(node)

    def _read_items(self, node: Found) -> None:
        if node.is_unread:
            node.is_unread = False
            self._visit_sequence(node)

    def _variable(self, value: Any, path: str, expression: str, is_argument: bool) -> Any:
        """`value`, or a variable to take its place if it is a number that varies."""
        number = self.variables.number(value, path, expression, is_argument)
        if number is not value:
            self.guard(f"type({expression}) is not {type(value).__name__}", f"type({path})")
        return number

    def _literal(self, value: Any) -> str:
        return repr(value) if type(value) in (str, int) else self.source.constant(value)

    def _guard_equal(self, expression: str, value: Any, path: str) -> None:
        constant = self.source.constant(value)
        if type(value) in (bool, type(None)):
            return self.guard(f"{expression} is not {constant}", path)
        differs = f"not {self.source.constant(same)}({expression}, {constant})"
        self.guard(
            f"{expression} is not {constant} and {differs}" if expression[-1] != ")" else differs, path
        )

    def _visit(self, value: Any, expression: str, path: str, is_argument: bool, key: Any = None) -> None:
        if is_symbolic(value):  # Made by `_variable`, or left behind by an earlier rehearsal.
            if value.sizes is not self.variables.sizes:
                self._guard_identity(Found(value, expression, path, False))
            return None
        if is_atom(value):
            return self._guard_equal(expression, value, path)
        if known := self.nodes.get(id(value)):
            self._read_items(known)
            if expression != known.expression:
                self.guard(f"{expression} is not {known.expression}", path)
            return None
        if len(self.nodes) > MAX_OBJECTS:
            raise Untraceable(
                f"it can reach over {MAX_OBJECTS} Python objects, such as {path}", "Pass in less"
            )
        node = self.nodes[id(value)] = Found(value, expression, path, is_argument, key)
        kind = type(value)
        if node.is_module_table and not value and not is_argument:
            node.items = ()  # Every nn.Module has many of these, so they get the cheapest guard.
            self.guard(expression, path)
        elif key == "__dataclass_fields__":  # Fixed when the class is made.
            self._guard_identity(node)
        elif kind is types.FunctionType:
            self._visit_function(node)
        elif kind is types.BuiltinFunctionType:
            self._visit_builtin(node)
        elif kinds.has_structure(value):
            node.expression = self.source.assign(expression)
            self.guard(f"type({node.expression}) is not {self.source.constant(kind)}", f"type({path})")
            self._visit_structure(node)
        else:
            self._guard_identity(node)
            self._visit_singleton(node)
        self.source.statements.append(node.later_guards)

    def _guard_identity(self, node: Found) -> None:
        constant = self.source.constant(node.value)
        if node.expression != constant:
            self.guard(f"{node.expression} is not {constant}", node.path)
        node.expression, node.is_argument = constant, False

    def _visit_function(self, node: Found) -> None:
        function, constant = node.value, self.source.constant
        if node.is_argument:  # A lambda is a new object on each call.
            node.expression = self.source.assign(node.expression)
            self.guard(f"{node.expression}.__globals__ is not {constant(function.__globals__)}", node.path)
            self.guard(f"{node.expression}.__code__ is not {constant(function.__code__)}", node.path)
        else:
            self._guard_identity(node)

        def on_entry() -> None:
            for place, (name, cell) in enumerate(
                zip(function.__code__.co_freevars, function.__closure__ or ())
            ):
                fetch = f"{node.expression}.__closure__[{place}]" if node.is_argument else constant(cell)
                if name != "__class__":
                    self._visit(cell, fetch, name, node.is_argument, name)
            defaults = {d: d.__get__(function) for d in _DEFAULTS.values() if d.__get__(function) is not None}
            if not kinds.is_library(function.__globals__.get("__name__", "")):
                self._add_store(node, DescriptorFields(function), defaults, read_now=True)
                self.guard(f"{node.expression}.__code__ is not {constant(function.__code__)}", node.path)

        self.function_codes.add(function.__code__)
        self._when(function.__code__, on_entry)
        if not kinds.is_library(function.__globals__.get("__name__", "")):
            self._visit_attributes(node)

    def _visit_builtin(self, node: Found) -> None:
        owner = node.value.__self__
        if owner is None or isinstance(owner, (types.ModuleType, type)) or not node.is_argument:
            self._guard_identity(node)
        else:
            node.expression = self.source.assign(node.expression)
            self._guard_equal(f"{node.expression}.__qualname__", node.value.__qualname__, node.path)
        if isinstance(owner, torch.Tensor) or objects.container_base(type(owner)):
            self._child(node, owner, f"{node.expression}.__self__", ".__self__")
        elif node.is_argument:
            self.pin(node)

    def _visit_singleton(self, node: Found) -> None:
        """Objects guarded by identity: classes, modules, and whatever keeps its state out of sight."""
        value, kind = node.value, type(node.value)
        if issubclass(kind, type):
            self._visit_class(node)
        elif issubclass(kind, types.ModuleType):
            if not kinds.is_library(value.__name__):
                for name in list(vars(value)):
                    if not name.startswith("__"):
                        self._when(name, functools.partial(self.add_globals, vars(value), [name], []))
        elif kind is contextvars.ContextVar:
            fields = objects.ContextFields(value)
            self._add_store(node, fields, {None: fields.get(None)}, read_now=True)
        elif kind in (operator.attrgetter, operator.methodcaller):
            self.add_names(re.findall(r"\w+", repr(value)))
        elif kind is kinds.LRU_CACHE:
            self._caches.append(node)
            for tensor in kinds.cached_tensors(value):  # The guard fails once the cache has let go of it.
                self._child(node, tensor, f"{self.source.constant(weakref.ref(tensor))}()", "'s entry")
        elif issubclass(kind, (enum.Enum, int, float, str)):
            self._visit_attributes(node)
            self._child(node, kind, self.source.constant(kind), "")
        elif not kind.__module__.startswith(kinds.FIXED_PACKAGES) and kinds.hides_changes(value):
            raise Untraceable(f"it uses {node.path}, a {kind.__name__}, whose state cannot be put back")

    def _visit_class(self, node: Found) -> None:
        cls = node.value
        if objects.is_immutable_type(cls) or (
            kinds.is_library(cls.__module__) and "torch.nn." not in cls.__module__
        ):
            return
        node.path, members = cls.__name__, vars(cls)
        self.guard(
            f"len({self.source.constant(members)}) != {len(members)}", f"the attributes of {node.path}"
        )
        store = self._add_store(node, objects.ClassFields(cls), dict(members), complete=True)
        for name, member in members.items():  # Python and torch call some methods with no code naming them.
            function = member.__func__ if type(member) in (staticmethod, classmethod) else member
            function = member.fget if type(member) is property else function
            if type(function) is types.FunctionType:
                self._when(function.__code__, functools.partial(self._read, store, name))
        for other in (*cls.__bases__, type(cls)):
            self._child(node, other, self.source.constant(other), "")

    def _visit_structure(self, node: Found) -> None:
        value, kind, name = node.value, type(node.value), node.expression
        if kind is types.CellType:
            fields = DescriptorFields(value)
            self._add_store(node, fields, {_CELL_CONTENTS: fields.get(_CELL_CONTENTS)}, read_now=True)
        elif kind is weakref.ref:
            self._child(node, value(), f"{name}()", "()")
        elif objects.is_numpy(value, "ndarray"):
            self.arrays.append((node, value.copy()))
            contents = (value.shape, str(value.dtype), value.tobytes())
            self._guard_equal(f"({name}.shape, str({name}.dtype), {name}.tobytes())", contents, node.path)
        elif kind in kinds.PARTS:
            if (
                kind is functools.partial
                and type(value.func) is types.BuiltinFunctionType
                and not is_pure(value.func)
            ):
                raise Untraceable(f"it can call {value.func.__qualname__} through {node.path}")
            for part in kinds.PARTS[kind]:
                self._child(node, getattr(value, part), f"{name}.{part}", f".{part}")
        elif kinds.is_wrapper(value):
            self._child(node, value.__wrapped__, f"{name}.__wrapped__", "")
        else:
            if issubclass(kind, (dict, types.MappingProxyType)):
                self._visit_mapping(node)
            elif issubclass(kind, (list, tuple, collections.deque, set, frozenset)):
                self._visit_sequence(node)
            self._visit_attributes(node)
            self._child(node, kind, self.source.constant(kind), "")

    def _visit_mapping(self, node: Found) -> None:
        value, name, constant = node.value, node.expression, self.source.constant
        base = objects.container_base(type(value)) or type(value)
        if base is not types.MappingProxyType:
            node.items = objects.items_of(value)
        exact, keys, values = type(value) is base, tuple(base.keys(value)), tuple(base.values(value))
        if exact and all(type(key) is str for key in keys):
            self.guard(f"tuple({name}) != {constant(keys)}" if keys else name, f"the keys of {node.path}")
        else:
            self._guard_equal(f"tuple({constant(base)}.keys({name}))", keys, f"the keys of {node.path}")
        if len(values) > 4 and is_atom(values):
            return self._guard_equal(f"tuple({constant(base)}.values({name}))", values, node.path)
        for key, item in zip(keys, values):
            if not is_atom(key):
                self._child(node, key, constant(key), "'s key")
            literal = self._literal(key)
            fetch = f"{name}[{literal}]" if exact else f"dict.__getitem__({name}, {literal})"
            suffix = f"[{key!r:.40}]" if is_atom(key) else "[...]"
            number = self._variable(item, node.path + suffix, fetch, False) if type(value) is dict else item
            if number is item:
                self._child(node, item, fetch, suffix)
            else:  # Such as a scheduled learning rate.
                value[key] = number

    def _visit_sequence(self, node: Found) -> None:
        value, name = node.value, node.expression
        base: Any = objects.container_base(type(value)) or (tuple if isinstance(value, tuple) else frozenset)
        items = tuple(base.__iter__(value)) if node.items is None else node.items
        node.items = items if objects.container_base(type(value)) else None
        if type(value) not in (list, tuple):
            name = self.source.assign(f"tuple({self.source.constant(base)}.__iter__({name}))")
        is_registry = base in (set, frozenset) and all(isinstance(item, type) for item in items)
        if is_registry or (len(items) > 4 and is_atom(items)):
            return self._guard_equal(f"tuple({name})", items, node.path)
        self.guard(f"len({name}) != {len(items)}", f"len({node.path})")
        for place, item in enumerate(items):
            self._child(node, item, f"{name}[{place}]", f"[{place}]")

    def _visit_attributes(self, node: Found) -> None:
        value, kind = node.value, type(node.value)
        if slots := objects.slots_of(kind):
            fields = DescriptorFields(value)
            self._add_store(node, fields, {slot: fields.get(slot) for slot in slots.values()})
        members = objects.instance_dict(value)
        if members is None:
            return
        fetch = f"{node.expression}.__dict__"
        if type(kind.__getattribute__) is types.FunctionType:
            fetch = f"{self.source.constant(objects.instance_dict)}({node.expression})"
        if not members:
            self.guard(fetch, f"the attributes of {node.path}")
        elif issubclass(kind, torch.nn.Module) and not node.is_argument:
            fetch = self.source.assign(fetch)
            self.guard(f"len({fetch}) != {len(members)}", f"the attributes of {node.path}")
        else:
            fetch = self.source.assign(fetch)
            self.guard(
                f"{fetch}.keys() != {self.source.constant(set(members))}", f"the attributes of {node.path}"
            )
        self._add_store(node, DictFields(members), dict(members), expression=fetch, complete=True)

    def _add_store(
        self,
        node: Found,
        fields: Fields,
        before: dict[Any, Any],
        expression: str | None = None,
        complete: bool = False,
        read_now: bool = False,
    ) -> Namespace:
        store = Namespace(node, fields, expression or node.expression, before, complete)
        node.stores.append(store)
        for key in before:
            name = key if isinstance(key, str) else getattr(key, "__name__", "")
            if read_now:
                self._read(store, key)
            elif name not in ("__dict__", "__weakref__", "__doc__", "__module__", "__annotations__"):
                self._when(name, functools.partial(self._read, store, key))
        return store


def guard_line(failure: str, path: str) -> str:
    return f"if {failure}: return {path!r}"
