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
import linecache
import math
import operator
import symtable
import sys
import threading
import types
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any

import torch

from tracecomp import torch_internals
from tracecomp.executors.portable import CSource, Rebuilt, TritonSource
from tracecomp.ir import Symbol
from tracecomp.ir.printer import identifier
from tracecomp.ir.sizes import Sizes

_ATOMS = (type(None), bool, int, float, complex, str, bytes, range, type(...))
_CACHED = type(functools.cache(len))
# Where torch and the standard library offer what their own names do not lead to.
_HOMES = ("torch", "torch.Tensor", "torch.nn.functional", "torch.linalg", "operator", "math")


class ExportError(RuntimeError):
    """A call cannot be exported. The message says which part of it, and why."""


def _is_ours(module: str | None) -> bool:
    return (module or "").startswith("tracecomp.")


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
        elif type(value) is types.FunctionType and _has_our_source(value):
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
        stem = name = identifier(hint.strip("_") or "value")
        count = 1
        while name in self._taken:
            count += 1
            name = f"{stem}_{count}"
        self._taken.add(name)
        return name

    def _assign(self, name: str, expression: str) -> None:
        self._statements.append(f"{name} = {expression}")

    def _call(self, fn: Any, hint: str, /, *args: Any, **kwargs: Any) -> str:
        arguments = [self.expression(arg, hint) for arg in args]
        arguments += [f"{key}={self.expression(arg, key)}" for key, arg in kwargs.items()]
        return f"{self.expression(fn, hint)}({', '.join(arguments)})"

    def _construct(self, value: Any, hint: str) -> str:
        kind, call = type(value), self._call
        if kind in _ATOMS:
            is_spelled = kind not in (float, complex) or math.isfinite(abs(value))
            return repr(value) if is_spelled else f"{kind.__name__}({str(value)!r})"
        if kind in (tuple, list):
            items = ", ".join(self.expression(item, hint) for item in value)
            return f"[{items}]" if kind is list else f"({items}{',' * (len(value) == 1)})"
        if kind is dict:
            pairs = (f"{self.expression(k, hint)}: {self.expression(v, str(k))}" for k, v in value.items())
            return f"{{{', '.join(pairs)}}}"
        if kind is Rebuilt:
            return call(value.fn, hint, *value.args)
        if kind is CSource:
            stem = self.c_sources.setdefault(value.text, self._fresh(f"{self.topic}_c"))
            return f"c_library(BINARIES[{stem!r}])"
        if kind is TritonSource:
            stem = self.triton_sources.setdefault(value.text, self._fresh(f"{value.name}_triton"))
            return f"triton_kernel({f'{stem}.py'!r}, {value.name!r})"
        return self._path(value) or call(*_recipe(value, hint), **_keywords(value))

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
        found = [node for node in body if isinstance(node, ast.ClassDef) and node.name == cls.__qualname__]
        if not found:
            raise ExportError(f"the class {cls.__qualname__} is not at the top of its module")
        node = copy.deepcopy(found[0])
        node.name = name
        node.body = [part for part in node.body if getattr(part, "name", "") != "for_export"]
        self._statements.append(self._linked(node, vars(module), {}))

    def _linked(self, node: ast.AST, namespace: dict[str, Any], closure: dict[str, Any]) -> str:
        """The source of `node`, with the file's names for all that it takes from outside."""
        node = ast.fix_missing_locations(_WithoutAnnotations().visit(node))
        for part in ast.walk(node):
            rebinds = isinstance(part, (ast.Global, ast.Nonlocal)) and {*closure, *namespace} & {*part.names}
            if rebinds or (isinstance(part, ast.ImportFrom) and _is_ours(part.module)):
                raise ExportError(f"its code has `{ast.unparse(part)}`, and so belongs to this process")
        symbols = list(_symbols(symtable.symtable(ast.unparse(node), "<copy>", "exec")))
        outside = {s.get_name() for s in symbols if s.is_global() and s.is_referenced()}
        outside &= {*closure, *namespace}
        own = {s.get_name() for s in symbols if not s.is_global()}

        def resolve(first: str, *attributes: str) -> list[str] | None:
            if first not in outside:
                return None
            home, key, rest = closure if first in closure else namespace, first, list(attributes)
            value = home[key]
            while rest and _is_looked_through(value):
                home, key = vars(value) if isinstance(value, types.ModuleType) else {}, rest.pop(0)
                value = getattr(value, key)
            name = self.name(value, key, self._by_assignment(home, key, value))
            if name in own:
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


def _recipe(value: Any, hint: str) -> tuple[Any, ...]:
    """A function that makes `value`, the hint, and that function's arguments."""
    kind = type(value)
    if kind is functools.partial:
        return kind, hint, value.func, *value.args
    if kind is _CACHED:
        return _cached, hint, value.__wrapped__, value.cache_parameters()["maxsize"]
    if kind is types.FunctionType and value.__globals__ is vars(contextlib):
        return contextlib.contextmanager, hint, value.__wrapped__
    if kind in (types.MethodType, types.BuiltinMethodType) and value.__self__ is not None:
        return getattr, hint, value.__self__, value.__name__
    if kind in (set, frozenset, torch.Size):
        return kind, hint, tuple(value)
    if kind is slice:
        return kind, hint, value.start, value.stop, value.step
    if kind is torch.device:
        return kind, hint, str(value)
    if kind is Future:
        return _finished, hint, value.result()
    if kind is types.SimpleNamespace or kind is threading.local:
        return kind, hint
    if _is_ours(kind.__module__) and not kind.__module__.startswith("tracecomp.ir."):
        if isinstance(value, enum.Enum):
            return getattr, hint, kind, value.name
        if isinstance(value, tuple):
            return kind, hint, *value
        if hasattr(value, "__dict__"):
            return _instance, hint, kind, vars(value)
    what = getattr(value, "__qualname__", None) or f"a {kind.__name__}"
    raise ExportError(f"it needs {what}, which is no part of torch")


def _keywords(value: Any) -> dict[str, Any]:
    return (
        value.keywords
        if type(value) is functools.partial
        else vars(value)
        if type(value) is types.SimpleNamespace
        else {}
    )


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


def _has_our_source(function: types.FunctionType) -> bool:
    is_generated = function.__code__.co_filename.startswith("<tracecomp ") or "source" in vars(function)
    return is_generated or _is_ours(function.__globals__.get("__name__"))


def _parsed(filename: str) -> ast.Module:
    return _parse("".join(linecache.getlines(filename)))


_parse = functools.lru_cache(64)(ast.parse)


def _definition(function: types.FunctionType) -> ast.AST:
    """Of several lambdas on one line, the innermost whose body holds all of the instructions."""
    code, source = function.__code__, vars(function).get("source")
    found = None
    for node in ast.walk(_parse(source) if source else _parsed(code.co_filename)):
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            if (
                min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
                == code.co_firstlineno
            ):
                return node
        elif isinstance(node, ast.Lambda) and (code.co_name, code.co_firstlineno) == (
            "<lambda>",
            node.lineno,
        ):
            spans: Any = [((a, b), (c, d)) for a, c, b, d in code.co_positions() if d]
            body: Any = node.body
            start, stop = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
            whole = (node.lineno, node.col_offset), stop  # Some versions place the return so.
            found = node if all(start <= a and b <= stop for a, b in set(spans) - {whole}) else found
    if found is None:
        raise ExportError(f"the source of {code.co_qualname} cannot be found")
    return found


def _symbols(table: symtable.SymbolTable) -> Iterator[symtable.Symbol]:
    yield from table.get_symbols()
    for child in table.get_children():
        yield from _symbols(child)


class _WithoutAnnotations(ast.NodeTransformer):
    def generic_visit(self, node: Any) -> Any:
        if isinstance(node, ast.AnnAssign):  # The fields of a dataclass need one.
            node.annotation = ast.Name("object", ast.Load())
        elif isinstance(node, (ast.arg, ast.FunctionDef)):
            setattr(node, "annotation" if isinstance(node, ast.arg) else "returns", None)
        return super().generic_visit(node)


@dataclasses.dataclass
class _Renamer(ast.NodeTransformer):
    resolve: Callable[..., list[str] | None]  # takes the parts of a dotted name
    hidden: set[str] = dataclasses.field(default_factory=set)  # by the scopes around the current node

    def visit(self, node: Any) -> Any:
        parts = ast.unparse(node).split(".") if isinstance(node, (ast.Name, ast.Attribute)) else [""]
        if all(map(str.isidentifier, parts)) and parts[0] not in self.hidden:
            renamed = self.resolve(*parts)
            return node if renamed is None else ast.Name(".".join(renamed), node.ctx)
        return _Renamer(self.resolve, self.hidden | _bound_by(node)).generic_visit(node)


def _bound_by(node: ast.AST) -> set[str]:
    """The variables of the scope that `node` opens."""
    if not isinstance(node, (ast.FunctionDef, ast.Lambda)):
        targets = (part for loop in getattr(node, "generators", ()) for part in ast.walk(loop.target))
        return {part.id for part in targets if isinstance(part, ast.Name)}
    table = symtable.symtable(ast.unparse(node), "<copy>", "exec").get_children()[-1]
    return {symbol.get_name() for symbol in table.get_symbols() if symbol.is_local()}
