"""Finds the Python state that a call can read, just before it is read, and writes its guards.

Nothing reports an attribute access. So an object's attribute counts as read once any running code mentions
its name, and a container counts as read whole. Each value found gets its line in the prologue at once.
"""

import builtins
import collections
import contextlib
import contextvars
import enum
import functools
import gc
import logging
import operator
import re
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from tracecomp import torch_internals
from tracecomp.ir.sizes import is_symbolic
from tracecomp.torch_internals import catalogue
from tracecomp.tracer.dynamic import Variables
from tracecomp.tracer.errors import Untraceable
from tracecomp.tracer.knowledge import origins
from tracecomp.tracer.knowledge.of_python import VIEWS
from tracecomp.tracer.knowledge.origins import Origin
from tracecomp.tracer.knowledge.table import Call, Instances, Prepared, known
from tracecomp.tracer.watching import kinds, objects, substitutes
from tracecomp.tracer.watching.bytecode import as_value
from tracecomp.tracer.watching.found import Found, Namespace
from tracecomp.tracer.watching.objects import MISSING, DescriptorFields, DictFields, is_a, is_atom, same
from tracecomp.tracer.watching.source import Source, guard_line
from tracecomp.tracer.watching.substitutes import Substitute, original_of, substitute_for

MAX_OBJECTS = 500_000
_MOST_VARYING = 64  # A container of more numbers than this is guarded whole.
_READ_IN_C = (types.CellType, collections.defaultdict)  # No code names their slots.
_CELL_CONTENTS = vars(types.CellType)["cell_contents"]
_DEFAULTS = {name: vars(types.FunctionType)[name] for name in ("__defaults__", "__kwdefaults__")}


class Walk:
    def __init__(self, variables: Variables) -> None:
        self.variables = variables
        self.source = Source()
        self.nodes: dict[int, Found] = {}
        self.arrays: list[tuple[Found, Any]] = []
        self.function_codes: set[types.CodeType] = set()
        self.seen: dict[str, Any] = {}  # what each guard expects, by its path, if that is an atom
        # A frame has its defaults before they get substitutes. By code, and then by the original's id:
        self.late_defaults: dict[types.CodeType, dict[int, Any]] = collections.defaultdict(dict)
        self._substitutes: dict[int, tuple[Any, Any]] = {}
        self.payloads: set[str] = set()  # names of arguments' lists that seldom come twice; see `Lines`
        self._names: set[str] = set()
        self._consumed: set[str] = set()  # names that code uses for more than calling `append`
        self._unread: dict[str, list[Found]] = collections.defaultdict(list)  # by the names that lead to them
        self._waiting: dict[Any, list[Callable[[], None]]] = collections.defaultdict(list)  # by name or code
        self._entered: set[types.CodeType] = set()
        self._work: collections.deque[Callable[[], None]] = collections.deque()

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

    def add_globals(self, namespace: dict[str, Any], names: Iterable[str], attributes: Sequence[str]) -> None:
        """`attributes` are followed through modules, which hold too much to be searched for every name."""
        pending: list[tuple[dict[str, Any], Sequence[str]]] = [(namespace, list(names))]
        followed = set()
        for members, wanted in pending:
            store = self._namespace(members)
            missing = {name for name in wanted if name not in members and name not in store.before}
            if missing and not kinds.is_library(members):
                absent, shadows = map(self.source.constant, (missing, substitutes.shadows))
                failure = f"not {store.expression}.keys().isdisjoint({absent})"
                failure += f" and {shadows}({store.expression}, {absent})"
                self.guard(failure, f"the names in {store.node.path}")
            for name in wanted:
                store.before.setdefault(name, members.get(name, MISSING))
                value = store.before[name]
                if value is not MISSING:
                    self._read(store, name)
                if is_a(value, types.ModuleType) and id(value) not in followed:
                    if torch_internals.is_operator_namespace(value):
                        continue
                    followed.add(id(value))
                    pending.append((vars(value), attributes))
        self._drain()

    def node_of(self, value: Any) -> Found | None:
        return self.nodes.get(id(value))

    def guard(self, failure: str, path: str, expected: Any = MISSING) -> None:
        if is_atom(expected):
            self.seen[path] = expected
        self.source.statements.append(guard_line(failure, path))

    def pin(self, node: Found) -> None:
        """Requires this very object, where one just like it would have done."""
        node.guard(f"{node.expression} is not {self.source.constant(node.value)}", node.path)

    def _guard_is(self, expression: str, value: Any, path: str) -> None:
        if expression != (constant := self.source.constant(value)):
            self.guard(f"{expression} is not {constant}", path)

    def _guard_type(self, node: Found) -> None:
        """From here on a variable of the prologue holds it."""
        node.expression = self.source.assign(node.expression)
        self._guard_is(f"type({node.expression})", type(node.value), f"type({node.path})")
        if is_a(node.value, collections.deque):
            self.guard_equal(f"{node.expression}.maxlen", node.value.maxlen, f"{node.path}.maxlen")

    def _drain(self) -> None:
        """A queue replaces recursion, since state can nest deeply."""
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
        fields, source = store.fields, self.source
        if isinstance(fields, DictFields):
            expression = f"{store.expression}[{source.literal(key)}]"
        elif isinstance(fields, objects.ClassFields):
            expression = f"{source.constant(vars(fields.owner))}[{source.literal(key)}]"
        elif key is _CELL_CONTENTS and store.before[key] is not MISSING:
            expression, name = f"{store.expression}.cell_contents", ""
        elif key in _DEFAULTS.values():
            expression = f"{store.expression}.{name}"
        else:
            expression = f"{source.call(type(fields), store.expression)}.get({source.literal(key)})"
        value, suffix = store.before[key], f".{name}" if name else ""
        if store.fields.owner is vars(builtins) and known(Call, value) is not None:  # We call it too.
            return self._guard_is(expression, value, name)
        is_untouched, path = store.fields.get(key) is value, store.node.path + suffix
        if is_untouched and (shown := self._shown(value, path, expression, name=name)) is not value:
            store.substitutes[key] = value = shown
            store.fields.set(key, shown)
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
            node = Found(value, expression, path, parent.is_argument, name, tuple(value), is_unread=True)
            self.nodes[id(value)] = node
            self._guard_type(node)
            self.source.statements.append(node.later_guards)
        self._unread[name].append(node)

    def _read_items(self, node: Found) -> None:
        if node.is_unread:
            node.is_unread = False
            self._visit_sequence(node)

    def _shown(self, value: Any, path: str, fetch: str, is_argument: bool = False, name: Any = None) -> Any:
        """`value`, or what takes its place: a variable for a number that varies, or a substitute."""
        kind = type(value)
        if kind is int or kind is float:  # A default has been bound to its parameter before it is found.
            return value if name in _DEFAULTS else self.variables.number(value, path, fetch, is_argument)
        if not objects.is_bare_tuple(value) or len(value) > _MOST_VARYING:
            return self._substitute(value)
        items = [self._shown(x, f"{path}[{at}]", f"{fetch}[{at}]", name=name) for at, x in enumerate(value)]
        if all(map(operator.is_, items, value)):
            return value
        return kind(items) if kind is torch.Size else tuple.__new__(kind, items)

    def _substitute(self, value: Any) -> Any:
        if id(value) not in self._substitutes:
            if (shown := substitute_for(value)) is value:
                return value
            self._substitutes[id(value)] = shown, value
        return self._substitutes[id(value)][0]

    def guard_equal(self, expression: str, value: Any, path: str) -> None:
        constant = self.source.constant(value)
        if type(value) in (bool, type(None)):
            return self.guard(f"{expression} is not {constant}", path, value)
        differs = f"not {self.source.call(same, expression, constant)}"
        failure = f"{expression} is not {constant} and {differs}" if expression[-1] != ")" else differs
        self.guard(failure, path, value)

    def _visit(self, value: Any, expression: str, path: str, is_argument: bool, key: Any = None) -> None:
        if is_symbolic(value):
            if value.sizes is not self.variables.sizes:  # An earlier rehearsal left it where we cannot see.
                return self._guard_is(expression, value, path)
            return self.guard(f"type({expression}) is not {type(value.hint).__name__}", f"type({path})")
        if type(value) is Substitute:
            return self._visit_substitute(original_of(value), expression, path)
        if is_atom(value):
            return self.guard_equal(expression, value, path)
        if earlier := self.nodes.get(id(value)):
            self._read_items(earlier)
            if expression != earlier.expression:
                self.guard(f"{expression} is not {earlier.expression}", path)
            return None
        if len(self.nodes) > MAX_OBJECTS:
            reason = f"it can reach over {MAX_OBJECTS} Python objects, such as {path}"
            raise Untraceable(reason, "Pass in less")
        node = self.nodes[id(value)] = Found(value, expression, path, is_argument, key)
        kind = type(value)
        if node.is_module_table and not value and not is_argument:
            node.items = ()  # Every nn.Module has many of these, so they get the cheapest guard.
            self.guard(expression, path)
        elif key == "__dataclass_fields__":  # Fixed when the class is made.
            self._guard_identity(node)
        elif kind is types.FunctionType:
            if prepared := known(Prepared, value.__code__):
                prepared.by(value)
            self._visit_function(node)
        elif callable(value) and not known(Call, value) and type(substitute_for(value)) is Substitute:
            _refuse(f"it can call {kinds.name_of(value)} through {path}, where no call would be seen")
        elif kind in (types.BuiltinFunctionType, types.MethodWrapperType):
            self._visit_builtin(node)
        elif kinds.has_structure(value):
            self._guard_type(node)
            self._visit_structure(node)
        else:
            self._guard_identity(node)
            self._visit_singleton(node)
        self.source.statements.append(node.later_guards)

    def _visit_substitute(self, original: Any, expression: str, path: str) -> None:
        constant = self.source.constant
        failure = self.source.call(substitutes.differs, expression, constant(original))
        self.guard(f"{expression} is not {constant(original)} and {failure}", path)
        owner = original.__self__ if type(original) is types.MethodType else None
        if owner is not None and substitute_for(owner) is owner and kinds.has_structure(owner):
            self._visit(owner, constant(owner), f"{path}.__self__", False)

    def _guard_identity(self, node: Found) -> None:
        self._guard_is(node.expression, node.value, node.path)
        node.expression, node.is_argument = self.source.constant(node.value), False

    def _visit_function(self, node: Found) -> None:
        function, constant = node.value, self.source.constant
        if node.is_argument:  # A lambda is a new object on each call.
            node.expression = self.source.assign(node.expression)
            self._guard_is(f"{node.expression}.__globals__", function.__globals__, node.path)
            self._guard_is(f"{node.expression}.__code__", function.__code__, node.path)
            for name in ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__"):
                self._guard_if_named(node, name)
        else:
            self._guard_identity(node)

        def on_entry() -> None:
            for place, name in enumerate(function.__code__.co_freevars):
                cell = function.__closure__[place]
                fetch = f"{node.expression}.__closure__[{place}]" if node.is_argument else constant(cell)
                if name != "__class__":
                    self._visit(cell, fetch, name, node.is_argument, name)
            if is_watched:
                defaults = {d: held for d in _DEFAULTS.values() if (held := d.__get__(function)) is not None}
                fields, bound = DescriptorFields(function), _defaults_of(function)
                self._watch(Namespace(node, fields, node.expression, defaults), read_now=True)
                self._guard_is(f"{node.expression}.__code__", function.__code__, node.path)
                self._work.append(functools.partial(note_substitutes, bound))

        def note_substitutes(bound: tuple[Any, ...]) -> None:
            pairs = zip(bound, _defaults_of(function))
            self.late_defaults[function.__code__] |= {id(old): new for old, new in pairs if old is not new}

        is_watched = not kinds.is_library(function.__globals__)
        self.function_codes.add(function.__code__)
        self._when(function.__code__, on_entry)
        if is_watched:
            self._visit_attributes(node)

    def _visit_builtin(self, node: Found) -> None:
        owner = node.value.__self__
        if owner is None or is_a(owner, (types.ModuleType, type)) or not node.is_argument:
            self._guard_identity(node)
        else:
            node.expression = self.source.assign(node.expression)
            self.guard_equal(f"{node.expression}.__qualname__", node.value.__qualname__, node.path)
        if is_a(owner, torch.Tensor) or objects.container_base(type(owner)):
            self._child(node, owner, f"{node.expression}.__self__", ".__self__")
        elif node.is_argument:
            self.pin(node)

    def _visit_singleton(self, node: Found) -> None:
        """Objects guarded by identity: classes, modules, and whatever keeps its state out of sight."""
        value, kind = node.value, type(node.value)
        if issubclass(kind, type):
            self._visit_class(node)
        elif issubclass(kind, types.ModuleType):
            is_numpy = origins.origin_of_namespace(vars(value)) is Origin.NUMPY
            for name in ["random"] * is_numpy if kinds.is_library(vars(value)) else list(vars(value)):
                if not name.startswith("__"):
                    self._when(name, functools.partial(self.add_globals, vars(value), [name], []))
        elif kind is contextvars.ContextVar:
            fields = objects.ContextFields(value)
            self._watch(Namespace(node, fields, node.expression, {None: fields.get(None)}), read_now=True)
            with contextlib.suppress(LookupError):
                self._visit_part(node, contextvars.Context().run(value.get), "'s default")
        elif kinds.is_output(value):  # A direct call of these gives an event, but one that C makes does not.
            for name in ("write", "writelines"):
                self._when(as_value(name), functools.partial(_refuse, f"it can pass {node.path}.{name} on"))
        elif issubclass(kind, logging.Logger):  # Its methods are followed as they are called.
            self._guard_if_named(node, "level")
            self._visit_part(node, kind, "")
        elif value is sys.modules:  # See `add_module`.
            pass
        elif kind in VIEWS:
            self._visit_part(node, gc.get_referents(value)[0], "'s dict")
        elif issubclass(kind, weakref.ref):
            follow = weakref.ref.__call__
            self._child(node, follow(value), self.source.call(follow, node.expression), "()")
        elif kind in (operator.attrgetter, operator.methodcaller):
            self.add_names(re.findall(r"\w+", repr(value)))
        elif not issubclass(kind, (enum.Enum, int, float, str)) and kinds.hides_changes(value):
            raise Untraceable(f"it uses {node.path}, a {kind.__name__}, whose state cannot be put back")
        else:
            if origins.about_instances(kind) is not Instances.FIXED:
                self._visit_attributes(node)
                for name, getter in objects.getters_of(kind).items():
                    self._when(name, functools.partial(self._read_getter, node, name, getter))
            self._visit_part(node, kind, "")

    def _visit_part(self, node: Found, part: Any, suffix: str) -> None:
        """One that `node` can never swap for another."""
        self._child(node, part, self.source.constant(part), suffix)

    def _guard_if_named(self, node: Found, name: str) -> None:
        if is_atom(value := getattr(node.value, name)):
            guard = f"{node.expression}.{name}", value, f"{node.path}.{name}"
            self._when(name, functools.partial(self.guard_equal, *guard))

    def _read_getter(self, node: Found, name: str, getter: Any) -> None:
        with contextlib.suppress(Exception):  # Then so does the program's own read.
            if is_atom(value := getter.__get__(node.value)):
                fetch = f"{self.source.constant(getter)}.__get__({node.expression})"
                self.guard_equal(fetch, value, f"{node.path}.{name}")
                fields = DescriptorFields(node.value)
                node.stores.append(Namespace(node, fields, node.expression, {getter: value}, read={getter}))

    def _visit_class(self, node: Found) -> None:
        cls = node.value
        node.path, members = cls.__name__, vars(cls)
        if kinds.is_foreign(cls) and origins.is_written_in_c(cls):  # Neither it nor its methods give events.
            refuse = functools.partial(_refuse, f"it can use the methods of {node.path}, which are compiled")
            for name in (name for name in members if not name.startswith("_")):
                self._when(name, refuse)
        elif kinds.has_fixed_members(cls):
            if patches := {name: member for name, member in members.items() if kinds.is_patch(member)}:
                self._watch(Namespace(node, objects.ClassFields(cls), node.expression, patches))
            for base in cls.__bases__:
                self._visit_part(node, base, "")
        else:
            self._visit_members(node)

    def _visit_members(self, node: Found) -> None:
        cls, members = node.value, vars(node.value)
        failure = f"len({self.source.constant(members)}) != {len(members)}"
        self.guard(failure, f"the attributes of {node.path}")
        store = Namespace(node, objects.ClassFields(cls), node.expression, dict(members), complete=True)
        self._watch(store)
        store.read.add(catalogue.MODULE_CALL_OVERRIDE)  # Ours comes and goes, and is idle in a rehearsal.
        for name, member in members.items():  # Python and torch call some methods with no code naming them.
            function = member.__func__ if type(member) in (staticmethod, classmethod) else member
            function = member.fget if type(member) is property else function
            if type(function) is types.FunctionType:
                self._when(function.__code__, functools.partial(self._read, store, name))
        for other in (*cls.__bases__, type(cls)):
            self._visit_part(node, other, "")

    def _visit_structure(self, node: Found) -> None:
        value, kind, name = node.value, type(node.value), node.expression
        if kind is weakref.ref:
            self._child(node, value(), f"{name}()", "()")
        elif objects.is_numpy(value, "ndarray"):
            self.arrays.append((node, value.copy()))
            contents = value.shape, value.strides, str(value.dtype), value.tobytes()
            fetch = f"({name}.shape, {name}.strides, str({name}.dtype), {name}.tobytes())"
            self.guard_equal(fetch, contents, node.path)
        elif kind in kinds.PARTS:
            self._visit_named(node, kinds.PARTS[kind])
        elif kinds.is_wrapper(value):
            self._child(node, value.__wrapped__, f"{name}.__wrapped__", "")
        else:
            if issubclass(kind, (dict, types.MappingProxyType)):
                self._visit_mapping(node)
            elif issubclass(kind, (list, tuple, collections.deque, set, frozenset)):
                self._visit_sequence(node)
            elif issubclass(kind, functools.partial):
                self._visit_named(node, kinds.PARTS[functools.partial])
            self._visit_attributes(node)
            self._visit_part(node, kind, "")

    def _visit_named(self, node: Found, names: Iterable[str]) -> None:
        for name in names:
            self._child(node, getattr(node.value, name), f"{node.expression}.{name}", f".{name}")

    def _visit_mapping(self, node: Found) -> None:
        value, name, constant = node.value, node.expression, self.source.constant
        base = objects.container_base(type(value)) or type(value)
        if base is not types.MappingProxyType:
            node.items = objects.items_of(value)
        exact, keys, values = type(value) is base, tuple(base.keys(value)), tuple(base.values(value))
        subject = f"the keys of {node.path}"
        has_names = not keys or node.is_module_table or name == "kwargs"  # Elsewhere a StrEnum may come.
        if exact and has_names and all(type(key) is str for key in keys):
            self.guard(f"tuple({name}) != {constant(keys)}" if keys else name, subject, keys)
        else:
            self.guard_equal(f"tuple({constant(base)}.keys({name}))", keys, subject)
        whole = f"tuple({constant(base)}.values({name}))"
        if len(values) > _MOST_VARYING and is_atom(values):
            return self.guard_equal(whole, values, node.path)
        places: list[Any] = []
        for key in keys:
            if not is_atom(key):
                self._visit_part(node, key, "'s key")
            literal = self.source.literal(key)
            fetch = f"{name}[{literal}]" if exact else f"dict.__getitem__({name}, {literal})"
            places.append((key, fetch, f"[{key!r:.40}]" if is_atom(key) else f"[key {len(places)}]"))
        self._visit_items(node, base, values, places, whole)

    def _visit_sequence(self, node: Found) -> None:
        value, name = node.value, node.expression
        base: Any = objects.container_base(type(value)) or (tuple if is_a(value, tuple) else frozenset)
        items = tuple(base.__iter__(value)) if node.items is None else node.items
        node.items = items if objects.container_base(type(value)) else None
        if type(value) not in (list, tuple):
            name = self.source.assign(f"tuple({self.source.constant(base)}.__iter__({name}))")
        is_registry = base in (set, frozenset) and all(is_a(item, type) for item in items)
        if is_registry or (len(items) > _MOST_VARYING and is_atom(items)):
            return self.guard_equal(f"tuple({name})", items, node.path)
        self.guard(f"len({name}) != {len(items)}", f"len({node.path})", len(items))
        places = [(place, f"{name}[{place}]", f"[{place}]") for place in range(len(items))]
        self._visit_items(node, base, items, places, f"tuple({name})")

    def _visit_items(self, node: Found, base: Any, items: Any, places: list[Any], whole: str) -> None:
        """`places` has each item's key, expression and the end of its path. `whole` fetches all of them."""
        if base in (list, dict, collections.OrderedDict) or (base is collections.deque and not node.appends):
            show = functools.partial(self._shown, name=node.key)
            shown = [show(item, node.path + end, fetch) for item, (_, fetch, end) in zip(items, places)]
            if not all(map(operator.is_, shown, items)):
                for (key, _, _), item in zip(places, shown):
                    base.__setitem__(node.value, key, item)
                items = tuple(shown)
                node.shown = objects.items_of(node.value) if issubclass(base, dict) else items
        if len(items) > 4 and is_atom(items):
            return self.guard_equal(whole, items, node.path)
        for item, (_, fetch, end) in zip(items, places):
            self._child(node, item, fetch, end)

    def _visit_attributes(self, node: Found) -> None:
        value, kind = node.value, type(node.value)
        if slots := objects.slots_of(kind):
            fields = DescriptorFields(value)
            store = Namespace(node, fields, node.expression, {d: fields.get(d) for d in slots.values()})
            self._watch(store, read_now=issubclass(kind, _READ_IN_C))
            for slot, held in store.before.items():  # No watched code names what we keep on a jitted module.
                if held is not MISSING and origins.origin_of_class(type(held)) is Origin.OURS:
                    self._read(store, slot)
        members = objects.instance_dict(value)
        if members is None or members is value:  # A dict may serve as its own attributes.
            return
        fetch = f"{node.expression}.__dict__"
        if type(kind.__getattribute__) is types.FunctionType:
            fetch = self.source.call(objects.instance_dict, node.expression)
        failure = fetch = self.source.assign(fetch) if members else fetch
        if members and issubclass(kind, torch.nn.Module) and not node.is_argument:
            failure = f"len({fetch}) != {len(members)}"
        elif members:  # Their order shows through `vars`.
            failure = f"tuple({fetch}) != {self.source.constant(tuple(members))}"
        self.guard(failure, f"the attributes of {node.path}")
        # Plumbing, such as a stored `torch.autocast`, reads its own attributes unwatched.
        whole = not issubclass(kind, (torch.nn.Module, torch.Tensor)) and kinds.is_plumbing(kind)
        self._watch(Namespace(node, DictFields(members), fetch, dict(members), complete=True), read_now=whole)

    def _watch(self, store: Namespace, read_now: bool = False) -> None:
        store.node.stores.append(store)
        for key, held in store.before.items():
            name = key if isinstance(key, str) else getattr(key, "__name__", "")
            if store.node.is_argument and type(held) is list and held and not kinds.has_structure(held[0]):
                self.payloads.add(name)
            if read_now:
                self._read(store, key)
            elif name not in ("__dict__", "__weakref__", "__doc__", "__module__", "__annotations__"):
                self._when(name, functools.partial(self._read, store, key))


def _defaults_of(function: types.FunctionType) -> tuple[Any, ...]:
    return (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())


def _refuse(reason: str) -> None:
    raise Untraceable(reason)
