"""Trace: a straight-line function of proxies."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from tracecomp.ir.builder import Builder
from tracecomp.ir.printer import Printer, comment, define, identifier
from tracecomp.ir.proxy import OPERATORS, Proxy, proxies_in
from tracecomp.ir.sizes import Sizes
from tracecomp.ir.symbol import BoundSymbol


class InvalidTrace(Exception):
    """A pass, a rule or an executor produced a trace that cannot be right."""


@dataclass(frozen=True, eq=False, repr=False)
class Trace:
    args: Sequence[Proxy]
    bound_symbols: Sequence[BoundSymbol]
    output: Any
    name: str = "trace"  # of the pass that made it
    function: str = "computation"
    names: Iterator[int] = field(default_factory=itertools.count)  # shared by all traces of a compilation
    labels: Mapping[Proxy, str] = field(default_factory=dict)  # where an argument came from
    boxed: bool = False  # takes one list and empties it, so that arguments can be freed early
    # If set, its last argument is the list of these variables' values. The traces that it calls see them too.
    sizes: Sizes | None = None
    # A prologue or epilogue works on Python objects: its statements are text that refers to these.
    parameters: str = ""
    constants: Mapping[str, Any] = field(default_factory=dict)

    render_html: ClassVar[Callable[[Trace], str]]  # set by tracecomp.report

    @property
    def outputs(self) -> list[Proxy]:
        return proxies_in(self.output)

    @property
    def signature(self) -> str:
        names = ["args"] if self.boxed else [arg.name for arg in self.args]
        return self.parameters or ", ".join(names if self.sizes is None else [*names, "size_values"])

    def replace(self, **changes: Any) -> Trace:
        return dataclasses.replace(self, **changes)

    def builder(self) -> Builder:
        """A builder whose new proxies do not clash with this trace's."""
        return Builder(self.names)

    def python(self, depth: int = 0) -> str:
        """The trace as Python, and the traces that it calls. `depth` levels of subsymbols are comments."""
        called = {bsym.sym.callee: bsym.sym.name for bsym in self.bound_symbols if bsym.sym.callee}
        others = [trace.replace(function=name).python(depth) for trace, name in called.items()]
        return "\n".join([*others, self._print(Printer(), depth)])

    def python_callable(self, first_line: str = "") -> Callable[..., Any]:
        """The function that `python()` defines, with `first_line` at the start of its body."""
        printer = Printer()
        name = printer.bind(identifier(self.function), self)  # Keeps symbols off the function's name.
        text = self._print(printer, 0, first_line)
        return define(name, text, {**self.constants, **printer.namespace})

    def _print(self, printer: Printer, depth: int, first_line: str = "") -> str:
        body = [first_line] if first_line else []
        body += [comment(f"{arg!r}  {self.labels.get(arg, '')}".rstrip()) for arg in self.args]
        if self.boxed:
            body += [f"[{', '.join(arg.name for arg in self.args)}] = args", "args.clear()"]
        body += printer.lines(self.bound_symbols, depth)
        if not self.parameters:
            body.append(f"return {printer.value(self.output)}")
        head = [comment(f"Made by: {self.name}"), f"def {identifier(self.function)}({self.signature}):"]
        if self.sizes is not None:
            printer.namespace["with_sizes"] = functools.partial(_with_sizes, self.sizes)
            head.insert(1, "@with_sizes")
        return "\n".join([*head, *(f"    {line}" for line in body), ""])

    __repr__ = python

    def _repr_html_(self) -> str:
        return Trace.render_html(self)

    def rewrite(self, replace: Callable[[BoundSymbol], Any], nested: bool = False) -> Trace:
        """Offers each bound symbol to `replace`, which returns None to keep it or computes new outputs.

        The old output proxies name the new values, so later bound symbols stay as they are. With `nested`,
        what is kept is offered again as its subsymbols, and gives way to them if one is replaced.
        """

        def offer(bsyms: Sequence[BoundSymbol]) -> bool:
            changed, emitted = False, builder.bound_symbols
            for bsym in bsyms:
                builder.follow(bsym)
                start = len(emitted)
                if (output := replace(bsym)) is not None:
                    rebind(bsym, output)
                    changed = True
                    continue
                del emitted[start:]
                if nested and bsym.sym.executor is None and offer(bsym.subsymbols):
                    changed = True
                else:
                    emitted[start:] = [bsym]
            return changed

        with self.builder() as builder:
            return self.replace(bound_symbols=builder.bound_symbols) if offer(self.bound_symbols) else self


def _with_sizes(sizes: Sizes, function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: sizes.call_with(args[-1], function, *args)


def rebind(bsym: BoundSymbol, output: Any) -> None:
    where = f"{bsym.sym.name} at {bsym.source}" if bsym.source else bsym.sym.name
    pairs = [(bsym.output, output)]
    for old, new in pairs:
        if isinstance(old, (tuple, list)):
            if not isinstance(new, (tuple, list)) or len(new) != len(old):
                raise InvalidTrace(f"{where} has {len(old)} outputs, but its replacement is {new!r}")
            pairs += zip(old, new)
        elif isinstance(old, Proxy) and old is not new:
            if not isinstance(new, Proxy) or new.type_text() != old.type_text():
                raise InvalidTrace(f"{where} gives {old.type_text()}, but its replacement is {new!r}")
            if not any(old is arg for arg in bsym.inputs):
                OPERATORS["bind"](old, new)
