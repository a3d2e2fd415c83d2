"""Prints bound symbols as Python, and keeps the namespace in which that text runs."""

import hashlib
import itertools
import keyword
import linecache
import math
import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePath
from types import NoneType, SimpleNamespace
from typing import Any

import torch

from tracecomp.ir.builder import SourceLine
from tracecomp.ir.proxy import Proxy
from tracecomp.ir.sizes import FUNCTIONS, Sizes, is_symbolic
from tracecomp.ir.symbol import BoundSymbol, Effect, Symbol

_AFTER_GUARD = "# a guard has passed"
_RESERVED = re.compile(r"[tcsf]\d+|args|sizes|size_values|with_sizes|_|__debug__")


def identifier(text: str) -> str:
    """A Python name made from anyone's text, which cannot be taken for a proxy's or a constant's."""
    name = re.sub(r"\W", "_", text, flags=re.ASCII) or "_"
    if name[0].isdigit():
        return f"_{name}"
    return f"{name}_" if keyword.iskeyword(name) or _RESERVED.fullmatch(name) else name


def comment(text: str) -> str:
    return "# " + (text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text))


def as_written(path: str) -> str:
    """`net.fc.weight` for `net._modules['fc']._parameters['weight']`."""
    return re.sub(r"\._(?:modules|parameters|buffers)\['([^']*)'\]", r".\1", path)


def source_text(source: SourceLine) -> str:
    return f"{PurePath(source.file).name}:{source.line}  {linecache.getline(*source).strip()}".rstrip()


def define(name: str, text: str, namespace: dict[str, Any]) -> Callable[..., Any]:
    """Runs `text` and returns the function `name` from it. Tracebacks show its lines while it lives."""
    digest = hashlib.sha256(text.encode()).hexdigest()[:8]
    filename = f"<tracecomp {name} {digest} {id(namespace):x}>"
    exec(compile(text, filename, "exec"), namespace)
    function = namespace.pop(name)  # Left there, it would form a cycle with its own globals.
    linecache.cache[filename] = (len(text), None, text.splitlines(True), filename)
    weakref.finalize(function, linecache.cache.pop, filename, None)
    return function


def _items(spell: Callable[[Any], str], items: Sequence[Any]) -> str:
    return ", ".join(map(spell, items)) + "," * (len(items) == 1)


def _target(output: Any) -> str:
    if isinstance(output, (tuple, list)):
        return f"({_items(_target, output)})"
    return output.name if isinstance(output, Proxy) else "_"


class Printer:
    def __init__(self) -> None:
        self.namespace: dict[str, Any] = {}
        self.sizes: Sizes | None = None  # once a symbolic size has been printed
        self._paths: dict[Symbol, str] = {}
        self._constants: dict[int, str] = {}

    def bind(self, path: str, value: Any) -> str:
        """Makes `value` reachable as the dotted `path`, or as one like it if that is taken."""
        *parents, name = map(identifier, path.split("."))
        members = self.namespace
        for place, parent in enumerate(parents):
            while not isinstance(members.setdefault(parent, SimpleNamespace()), SimpleNamespace):
                parent = parents[place] = f"{parent}_"
            members = vars(members[parent])
        stem, count = name, 1
        while members.setdefault(name, value) is not value:
            count += 1
            name = f"{stem}_{count}"
        return ".".join([*parents, name])

    def constant(self, value: Any) -> str:
        if id(value) not in self._constants:
            name = self._constants[id(value)] = f"c{len(self._constants)}"
            self.namespace[name] = value
        return self._constants[id(value)]

    def value(self, value: Any) -> str:
        kind = type(value)
        if kind is Proxy:
            return value.name
        if kind in (int, bool, str, NoneType) or (kind is float and math.isfinite(value)):
            return repr(value)
        if is_symbolic(value):
            self.sizes = value.sizes
            return value.text
        if kind is float:
            sign = "-" if math.copysign(1, value) < 0 else ""
            return sign + (self.bind("inf", math.inf) if math.isinf(value) else self.bind("nan", math.nan))
        if kind is list:
            return f"[{', '.join(map(self.value, value))}]"
        if kind in (tuple, torch.Size):
            return f"({_items(self.value, value)})"
        if kind is dict:
            return "{" + ", ".join(f"{self.value(k)}: {self.value(v)}" for k, v in value.items()) + "}"
        if kind is slice:
            return self.bind("slice", slice) + self.value((value.start, value.stop, value.step))
        if value is Ellipsis:
            return "..."
        if kind in (torch.dtype, torch.layout, torch.memory_format):
            return self.bind(str(value), value)
        if kind is torch.device:
            return repr(str(value))
        return self.constant(value)

    def statement(self, bsym: BoundSymbol) -> str:
        sym = bsym.sym
        if sym.statement is not None:
            return sym.statement(bsym)
        if sym not in self._paths:
            self._paths[sym] = self.bind(repr(sym), sym.fn)
        arguments = [self.value(arg) for arg in bsym.args]
        for key, arg in bsym.kwargs.items():
            plain = key.isidentifier() and not keyword.iskeyword(key)
            arguments.append(f"{key}={self.value(arg)}" if plain else f"**{self.value({key: arg})}")
        call = f"{self._paths[sym]}({', '.join(arguments)})"
        if not bsym.outputs:
            return call
        target = _target(bsym.output).removeprefix("(").removesuffix(")")
        return f"{target} = {call}  # {', '.join(map(Proxy.type_text, bsym.outputs))}"

    def lines(self, bsyms: Sequence[BoundSymbol], depth: int = 0) -> list[str]:
        """One statement a line, under the user's lines, with `depth` levels of subsymbols as comments."""
        lines, source = [], None
        for bsym in bsyms:
            if bsym.source and bsym.source != source:
                source = bsym.source
                lines.append(comment(source_text(source)))
            lines.append(self.statement(bsym))
            lines += self._subsymbol_lines(bsym, depth, "#    ") if depth else ()
            lines += [_AFTER_GUARD] if Effect.GUARDS in bsym.effects else ()
        return self._with_sizes(lines)

    def _with_sizes(self, lines: list[str]) -> list[str]:
        """Puts the values of the symbolic sizes in scope, and again wherever data may have decided one."""
        sizes = self.sizes
        if sizes is None or not any(variable.from_data for variable in sizes.variables):
            lines = [line for line in lines if line is not _AFTER_GUARD]
        if sizes is None:
            return lines
        self.namespace.update(FUNCTIONS, sizes=sizes.current)
        if _AFTER_GUARD not in lines:
            return [sizes.unpacking("sizes.values"), *lines]
        runs = [[*run] for is_mark, run in itertools.groupby(lines, _AFTER_GUARD.__eq__) if not is_mark]
        return [line for run in runs for line in (sizes.unpacking("sizes.values", "\n".join(run)), *run)]

    def _subsymbol_lines(self, bsym: BoundSymbol, depth: int, margin: str) -> Iterator[str]:
        for step in bsym.subsymbols if depth else ():
            yield margin + self.statement(step)
            yield from self._subsymbol_lines(step, depth - 1, margin + "    ")


BoundSymbol.__repr__ = lambda self: Printer().statement(self)  # type: ignore[method-assign, arg-type]
