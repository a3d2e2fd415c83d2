"""Copies values into one Python file: our functions and classes by their source, with all that they name."""

import ast
import builtins
import contextlib
import copy
import ctypes
import dataclasses
import enum
import functools
import inspect
import itertools
import linecache
import math
import operator
import symtable
import sys
import threading
import types
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any

import torch

from tracecomp import torch_internals
from tracecomp.executors.portable import CSource, Rebuilt, TritonSource
from tracecomp.ir import Symbol
from tracecomp.ir.printer import identifier
from tracecomp.ir.sizes import Sizes

_ATOMS = (type(None), bool, int, float, complex, str, bytes, range, type(...))
_PICKLED = (set, frozenset, slice, torch.Size, torch.device, types.MethodType, types.BuiltinMethodType)
_RECIPES: dict[type, Callable[[Any], partial[Any]]] = {
    Rebuilt: lambda value: partial(value.fn, *value.args),
    partial: lambda value: partial(partial, value.func, *value.args, **value.keywords),
    type(functools.cache(len)): lambda value: partial(_cached, value.__wrapped__, value.cache_info().maxsize),
    Future: lambda value: partial(_finished, value.result()),
    types.SimpleNamespace: lambda value: partial(types.SimpleNamespace, **vars(value)),
    threading.local: lambda _: partial(threading.local),
}
# Where torch and the standard library offer what their own names do not lead to.
_HOMES = ("torch", "torch.Tensor", "torch.nn.functional", "torch.linalg", "operator", "math")


class ExportError(RuntimeError):
    """A call cannot be exported. The message says which part of it, and why."""


def _is_ours(module: str | None) -> bool:
    return (module or "").startswith("tracecomp.")


def _is_written_by_us(function: types.FunctionType) -> bool:
    is_generated = function.__code__.co_filename.startswith("<tracecomp ")
    return is_generated or _is_ours(function.__globals__.get("__name__"))


def _is_available(module: str) -> bool:
    return module.partition(".")[0] in ("torch", "triton", *sys.stdlib_module_names)


class Copier:
    """`given` has values that the file will find under their names."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.topic = "kernel"  # names the C files that are found from now on
        self.c_sources: dict[str, str] = {}  # each text, with the stem of its file
        self.triton_sources: dict[str, str] = {}
        self._names = {id(value): (value, name) for name, value in given.items()}
        self._taken = {*given, *vars(builtins), "NAMES", "BINARIES", "c_library", "triton_kernel"}
        self._imports: list[str] = []
        self._functions: list[str] = []  # They come first, since their names are looked up late.
        self._statements: list[str] = []

    def text(self) -> str:
        parts = ["\n".join(sorted(self._imports)), *self._functions, "\n".join(self._statements)]
        return "\n\n\n".join(parts)

    def identify(self, value: Any, other: Any) -> None:
        """`value` is to be copied as the very same object as `other`."""
        self._names[id(value)] = value, self.name(other, "shared")

    def name(self, value: Any, hint: str, write: Callable[[], str] | None = None) -> str:
        """Defines `value` in the file, once."""
        if id(value) in self._names:
            return self._names[id(value)][1]
        if type(value) in (types.FunctionType, types.ModuleType, type) and value.__name__ != "<lambda>":
            hint = hint if value.__name__ in ("launch", "run") else value.__name__
        name = self._fresh(hint)
        self._names[id(value)] = value, name
        if not isinstance(value, type) and inspect.getattr_static(value, "for_export", None):
            self._assign(name, self.expression(value.for_export(), hint))
        elif torch_internals.is_operator_namespace(value):
            self._assign(name, f"{self.name(torch, 'torch')}.{value.__name__.removeprefix('torch.')}")
        elif isinstance(value, types.ModuleType) and _is_available(value.__name__):
            self._imports.append(f"import {value.__name__}" + f" as {name}" * (name != value.__name__))
        elif type(value) is types.FunctionType and _is_written_by_us(value):
            self._function(value, name)
        elif isinstance(value, type) and _is_ours(value.__module__):
            self._class(value, name)
        else:
            self._assign(name, write() if write else self._construct(value, hint))
        return name

    def expression(self, value: Any, hint: str) -> str:
        is_plain = type(value) in (*_ATOMS, tuple, slice, Rebuilt, CSource, TritonSource)
        return self._construct(value, hint) if is_plain else self._path(value) or self.name(value, hint)

    def _fresh(self, hint: str) -> str:
        stem = identifier(hint.strip("_") or "value")
        names = (f"{stem}_{count}" if count > 1 else stem for count in itertools.count(1))
        self._taken.add(name := next(name for name in names if name not in self._taken))
        return name

    def _assign(self, name: str, expression: str) -> None:
        self._statements.append(f"{name} = {expression}")

    def _construct(self, value: Any, hint: str) -> str:
        kind = type(value)
        if kind in _ATOMS:
            is_spelled = kind not in (float, complex) or math.isfinite(abs(value))
            return repr(value) if is_spelled else f"{kind.__name__}({str(value)!r})"
        if kind in (tuple, list):
            items = ", ".join(self.expression(item, hint) for item in value)
            return f"[{items}]" if kind is list else f"({items}{',' * (len(value) == 1)})"
        if kind is dict:
            pairs = (f"{self.expression(k, hint)}: {self.expression(v, str(k))}" for k, v in value.items())
            return f"{{{', '.join(pairs)}}}"
        if kind is CSource:
            stem = self.c_sources.setdefault(value.text, self._fresh(f"{self.topic}_c"))
            return f"c_library(BINARIES[{stem!r}])"
        if kind is TritonSource:
            stem = self.triton_sources.setdefault(value.text, self._fresh(f"{value.name}_triton"))
            return f"triton_kernel({f'{stem}.py'!r}, {value.name!r})"
        if path := self._path(value):
            return path
        make = _recipe(value)
        arguments = [self.expression(arg, hint) for arg in make.args]
        arguments += [f"{key}={self.expression(arg, key)}" for key, arg in make.keywords.items()]
        return f"{self.expression(make.func, hint)}({', '.join(arguments)})"

    def _path(self, value: Any) -> str | None:
        """How to reach something of torch's or of the standard library's."""
        if torch_internals.is_overload(value):
            namespace, name, variant = torch_internals.operator_name(value)
            if namespace not in ("aten", "prims", "mkldnn", "mkl"):
                raise ExportError(f"{value} is a custom operator, which torch alone does not have")
            return f"{self.name(torch, 'torch')}.ops.{namespace}.{name}.{variant}"
        if type(value) in (torch.dtype, torch.layout, torch.memory_format):
            return f"{self.name(torch, 'torch')}.{str(value).rpartition('.')[2]}"
        if not callable(value):
            return None
        own = f"{getattr(value, '__module__', None)}.{getattr(value, '__qualname__', None)}"
        for path in (*(f"{home}.{getattr(value, '__name__', None)}" for home in _HOMES), own):
            package, _, rest = path.partition(".")
            with contextlib.suppress(AttributeError):
                if _is_available(package) and operator.attrgetter(rest)(sys.modules.get(package)) is value:
                    module = sys.modules[package]
                    if path == own and value.__module__ != package:  # It may have to be imported.
                        module, rest = sys.modules[value.__module__], value.__qualname__
                    return rest if module is builtins else f"{self.name(module, package)}.{rest}"
        return None

    def _function(self, function: types.FunctionType, name: str) -> None:
        node: Any = copy.deepcopy(_definition(function))
        if isinstance(node, ast.Lambda):
            arguments, body = node.args, [ast.Return(node.body)]
            node = ast.parse("def f(): pass").body[0]
            node.args, node.body = arguments, body
        node.name, node.decorator_list = name, []
        for holder, values in (("defaults", function.__defaults__), ("kwdefaults", function.__kwdefaults__)):
            if values:
                self._assign(f"{name}.__{holder}__", self._construct(values, name))
        node.args.defaults, node.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
        cells = zip(function.__code__.co_freevars, function.__closure__ or ())
        closure = {variable: cell.cell_contents for variable, cell in cells}
        self._functions.append(self._linked(node, function.__globals__, closure))

    def _class(self, cls: type, name: str) -> None:
        if cls.__module__.startswith("tracecomp.ir."):  # Code that also serves the compiler tests for these.
            return self._statements.append(f"class {name}: ...")
        module = sys.modules[cls.__module__]
        body = _parsed(str(module.__file__)).body
        node: Any = copy.deepcopy(next(node for node in body if getattr(node, "name", "") == cls.__name__))
        node.name = name
        self._statements.append(self._linked(node, vars(module), {}))

    def _linked(self, node: ast.AST, namespace: dict[str, Any], closure: dict[str, Any]) -> str:
        """The source of `node`, with the file's names for all that it takes from outside."""
        for part in ast.walk(ast.fix_missing_locations(node)):
            rebinds = isinstance(part, (ast.Global, ast.Nonlocal)) and {*closure, *namespace} & {*part.names}
            if rebinds or (isinstance(part, ast.ImportFrom) and _is_ours(part.module)):
                raise ExportError(f"its code has `{ast.unparse(part)}`, and so belongs to this process")

        def resolve(hidden: set[str], first: str, *attributes: str) -> list[str] | None:
            if first in hidden or (first not in closure and first not in namespace):
                return None
            home, key, rest = closure if first in closure else namespace, first, list(attributes)
            value = home[key]
            while rest and _is_looked_through(value):
                home, key = vars(value) if isinstance(value, types.ModuleType) else {}, rest.pop(0)
                value = getattr(value, key)
            name = self.name(value, key, self._by_assignment(home, key, value))
            if name in hidden:
                name, shadowed = self._fresh(name), name
                self._assign(name, shadowed)
            return [name, *rest]

        return ast.unparse(_Renamer(resolve).visit(node))

    def _by_assignment(self, home: dict[str, Any], key: str, value: Any) -> Callable[[], str] | None:
        """A module's own state, such as a lock or a cache, starts afresh, as it does on an import."""
        is_our_object = _is_ours(type(value).__module__) and not isinstance(value, ctypes.Structure)
        if not _is_ours(home.get("__name__")) or is_our_object or type(value) in (*_ATOMS, tuple):
            return None
        node: Any
        for node in _parsed(home["__file__"]).body:
            targets = getattr(node, "targets", None) or [getattr(node, "target", None)]
            if type(node) in (ast.Assign, ast.AnnAssign) and getattr(targets[0], "id", "") == key:
                return lambda: self._linked(ast.Expression(copy.deepcopy(node.value)), home, {})
        return None


def _recipe(value: Any) -> partial[Any]:
    """A call that makes `value`."""
    kind = type(value)
    if kind in _RECIPES:
        return _RECIPES[kind](value)
    if kind is types.FunctionType and value.__globals__ is vars(contextlib):
        return partial(contextlib.contextmanager, value.__wrapped__)
    if isinstance(value, (*_PICKLED, enum.Enum)) and isinstance(reduced := value.__reduce_ex__(2), tuple):
        return partial(reduced[0], *reduced[1])
    if _is_ours(kind.__module__) and not kind.__module__.startswith("tracecomp.ir."):
        return partial(kind, *value) if isinstance(value, tuple) else partial(_instance, kind, vars(value))  # type: ignore[misc]
    what = getattr(value, "__qualname__", None) or f"a {kind.__name__}"
    raise ExportError(f"it needs {what}, which is no part of torch")


def _cached(function: Callable[..., Any], size: int | None) -> Any:
    return functools.lru_cache(size)(function)


def _finished(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future


def _instance(cls: Any, attributes: dict[str, Any]) -> Any:
    instance = object.__new__(cls)
    vars(instance).update(attributes)
    return instance


def _is_looked_through(value: Any) -> bool:
    """Only the attribute that the code names is copied."""
    if isinstance(value, types.ModuleType):
        return _is_ours(value.__name__)
    return isinstance(value, (Symbol, Sizes, types.SimpleNamespace))


def _parsed(filename: str) -> ast.Module:
    return _parse("".join(linecache.getlines(filename)))


_parse = functools.lru_cache(64)(ast.parse)


def _definition(function: types.FunctionType) -> ast.AST:
    """Of several lambdas on one line, the innermost whose body holds all of the instructions."""
    code, source = function.__code__, vars(function).get("source")
    found = None
    node: Any
    for node in ast.walk(_parse(source) if source else _parsed(code.co_filename)):
        first = [*getattr(node, "decorator_list", ()), node][0]
        if getattr(first, "lineno", None) != code.co_firstlineno:
            continue
        if type(node) is ast.FunctionDef and node.name == code.co_name:
            return node
        if type(node) is ast.Lambda and code.co_name == "<lambda>":
            spans: Any = [((a, b), (c, d)) for a, c, b, d in code.co_positions() if d]
            start, stop = (node.body.lineno, node.body.col_offset), (node.end_lineno, node.end_col_offset)
            whole = (node.lineno, node.col_offset), stop  # Some versions place the return so.
            found = node if all(start <= a and b <= stop for a, b in set(spans) - {whole}) else found
    if found is None:
        raise ExportError(f"the source of {code.co_qualname} cannot be found")
    return found


@dataclasses.dataclass
class _Renamer(ast.NodeTransformer):
    """Also drops annotations, which name the compiler's types."""

    resolve: Callable[..., list[str] | None]  # takes `hidden`, and the parts of a dotted name
    hidden: set[str] = dataclasses.field(default_factory=set)  # by the scopes around the current node

    def visit(self, node: Any) -> Any:
        if isinstance(node, ast.AnnAssign):  # The fields of a dataclass need one.
            node.annotation = ast.Name("object", ast.Load())
        elif isinstance(node, (ast.arg, ast.FunctionDef)):
            setattr(node, "annotation" if isinstance(node, ast.arg) else "returns", None)
        parts = ast.unparse(node).split(".") if isinstance(node, (ast.Name, ast.Attribute)) else [""]
        if not all(map(str.isidentifier, parts)):
            return _Renamer(self.resolve, self.hidden | _bound_by(node)).generic_visit(node)
        renamed = self.resolve(self.hidden, *parts)
        return node if renamed is None else ast.Name(".".join(renamed), node.ctx)


def _bound_by(node: ast.AST) -> set[str]:
    """The variables of the scope that `node` opens."""
    if not isinstance(node, (ast.FunctionDef, ast.Lambda)):
        targets = (part for loop in getattr(node, "generators", ()) for part in ast.walk(loop.target))
        return {part.id for part in targets if isinstance(part, ast.Name)}
    table = symtable.symtable(ast.unparse(node), "<copy>", "exec").get_children()[-1]
    return {symbol.get_name() for symbol in table.get_symbols() if symbol.is_local()}
