"""The Python state that a call has reached: what the call changes in it, and how it is put back."""

import builtins
import functools
import sys
import types
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any

from tracecomp.tracer.dynamic import Variables
from tracecomp.tracer.knowledge.table import Replaced, known
from tracecomp.tracer.watching import kinds, objects
from tracecomp.tracer.watching.found import Found, Namespace
from tracecomp.tracer.watching.objects import MISSING, is_a, is_atom, same
from tracecomp.tracer.watching.walk import Walk


class Snapshot(Walk):
    def __init__(self, variables: Variables) -> None:
        super().__init__(variables)
        self.compared: set[Any] = set()  # objects, and the names of objects, that may meet in an `is`
        self._asked: set[Any] = set()
        self._modules: set[str] = set()

    # What the watcher reports

    def add_root(self, value: Any, path: str, parameter: str | None = None) -> Any:
        """Returns what the rehearsal uses in its place."""
        shown, expression = self._substitute(value), parameter or self.source.constant(value)
        self._visit(shown, expression, path, is_argument=bool(parameter))
        self._drain()
        return shown

    def add_result_of(self, fetch: Callable[[], Any]) -> Any:
        return self.add_root(fetch(), f"{fetch.__qualname__}()", self.source.call(fetch))

    def add_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """Returns them as the rehearsal is to see them."""
        vary = functools.partial(self._shown, is_argument=True)
        args = tuple(vary(value, f"args[{at}]", f"args[{at}]") for at, value in enumerate(args))
        kwargs = {key: vary(value, f"kwargs[{key!r}]", f"kwargs[{key!r}]") for key, value in kwargs.items()}
        self.add_root(args, "args", parameter="args")
        self.add_root(kwargs, "kwargs", parameter="kwargs")
        return args, kwargs

    def has_read(self, name: str) -> bool:
        return name in self._names and name in self._consumed

    def add_code(self, code: types.CodeType) -> None:
        self._entered.add(code)
        self._work += self._waiting.pop(code, ())
        self._drain()

    def add_closure(self, function: types.FunctionType) -> None:
        """Code that we cannot see into may call it."""
        self.function_codes.add(function.__code__)
        self._when(function.__code__, lambda: self.add_root(function, function.__name__))

    def add_module(self, name: str) -> None:
        """The call may look `name` up in `sys.modules`."""
        if name not in self._modules and name.replace(".", "").isidentifier():
            self._modules.add(name)
            fetch = f"{self.source.constant(sys.modules)}.get({name!r})"
            self._visit(sys.modules.get(name), fetch, f"sys.modules[{name!r}]", False)
            self._drain()

    def substitute_builtins(self, namespace: dict[str, Any], names: Iterable[str]) -> None:
        """A global shadows a built-in function in one module only, and so leaves our own code alone."""
        for name in names:
            builtin = vars(builtins).get(name)
            if name not in namespace and known(Replaced, builtin) is not None:
                store = self._namespace(namespace)
                store.before[name] = MISSING
                store.substitutes[name] = namespace[name] = self._substitute(builtin)

    def substitute_methods(self, cls: type, names: Sequence[str]) -> None:
        self.add_root(cls, cls.__name__)
        node, methods = self.nodes[id(cls)], {name: vars(cls)[name] for name in names}
        store = Namespace(node, objects.ClassFields(cls), node.expression, methods)
        store.substitutes = {name: self._substitute(method) for name, method in methods.items()}
        for other in (other for other in node.stores if other.complete):  # It must not take them for stores.
            other.substitutes |= store.substitutes
        node.stores.append(store)
        for name, substitute in store.substitutes.items():
            store.fields.set(name, substitute)

    def guard_call(self, ask: functools.partial[Any], answer: Any, path: str) -> None:
        """Requires that a call whose arguments outlast this one gives the same atom again."""
        given = (*ask.args, *ask.keywords.values())
        key = ask.func, *(value if is_atom(value) else id(value) for value in given)
        if key not in self._asked:
            self._asked.add(key)
            self.guard_equal(self.source.call(ask), answer, path)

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
                    is_absent = (
                        value is MISSING and type(store.fields) is objects.DictFields
                    )  # a built-in name
                    if is_absent or kinds.is_read_only_by_name(node.value, key, value):
                        continue
                    self._read(store, key)
                    if child := self.node_of(value):
                        self._read_items(child)
                    children += [value] if through is None or key in through or key == "_modules" else []
            self._drain()
            for child in filter(None, map(self.node_of, children)):
                if child not in seen and not is_a(child.value, type):
                    seen.add(child)
                    pending.append(child)
            if is_a(node.value, types.ModuleType) and not kinds.is_library(vars(node.value)):
                self.add_globals(vars(node.value), [k for k in vars(node.value) if k[:2] != "__"], [])
        self._drain()

    def note_stored(self) -> None:
        """The changes so far will really have been made when the call goes on."""
        for node, _ in self.changed_containers():
            node.stored_appends = node.appends
        for store, changes in self.changed_fields():
            store.stored.update(changes)

    def add_grad(self, owner: Found) -> None:
        owner.uses_grad = True
        self._child(owner, owner.value.grad, f"{owner.expression}.grad", ".grad")
        self._drain()

    # What the rest of the tracer asks

    def changed_containers(self) -> Iterator[tuple[Found, tuple[Any, ...]]]:
        for node in self.nodes.values():
            if node.items is not None:
                items = objects.items_of(node.value)
                is_stored = (node.is_unread and node.appends) or node.stored_appends is not None
                if is_stored or not same(items, node.shown or node.items):
                    yield node, items

    def changes_so_far(self) -> tuple[Any, ...]:
        """Two of these are the `same` if nothing was stored in between."""
        assigned = [value for _, changes in self.changed_fields() for value in changes.values()]
        return (*(items for _, items in self.changed_containers()), *assigned)

    def changed_fields(self) -> Iterator[tuple[Namespace, dict[Any, Any]]]:
        for node in self.nodes.values():
            for store in node.stores:
                if changes := store.changes():
                    yield store, changes

    def restore(self) -> None:
        for node in reversed(self.nodes.values()):  # Two may share a dict, and the first has it as it was.
            if node.items is not None and not same(objects.items_of(node.value), node.items):
                objects.refill(node.value, node.items)
            for store in node.stores:
                store.restore()
        for node, before in self.arrays:
            if node.value.tobytes() != before.tobytes():
                node.value[...] = before
