"""A trace as highlighted Python, in which modules, subsymbols, generated code and long stretches fold."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from tracecomp.ir import BoundSymbol, Trace
from tracecomp.ir.printer import Printer, comment, identifier, source_text
from tracecomp.report.markup import div, escape, fold, heading, highlight, plural, span
from tracecomp.report.outline import Block, by_module

_STRETCH = 120  # rows under one fold
_FEW_ARGUMENTS = 6

Row = TypeVar("Row")


def _plain(lines: Sequence[str], kind: str = "plain") -> str:
    text = "\n".join(lines)
    return f'<div class="tc-{kind}" style="margin-left:2ch">{escape(text)}</div>'


class Listing:
    """Highlights `budget` characters. The rest is plain text, which costs a browser far less to load."""

    def __init__(self, budget: int = 100_000, always_folds: bool = True) -> None:
        self.budget, self.always_folds, self.printer = budget, always_folds, Printer()
        self._seen: set[str] = set()

    def code(self, text: str, language: str = "python") -> str:
        self.budget -= len(text)
        return highlight(text, language) if self.budget > 0 else escape(text)

    def in_stretches(
        self,
        rows: Sequence[Row],
        noun: str,
        rich: Callable[[Sequence[Row]], str],
        plain: Callable[[Sequence[Row]], list[str]],
    ) -> str:
        """Many rows fold, all but the first stretch of them."""
        if len(rows) <= _STRETCH * 1.5:
            return rich(rows)
        folds = []
        for start in range(0, len(rows), _STRETCH):
            part = rows[start : start + _STRETCH]
            summary = span("comment", f"# {noun} {start + 1} to {start + len(part)} of {len(rows)}")
            body = rich(part) if self.always_folds or self.budget > 0 else _plain(plain(part))
            folds.append(fold(summary, body, "stretch", is_open=not start))
        return "".join(folds)

    def trace(self, trace: Trace) -> str:
        parameters = trace.parameters or ", ".join(arg.name for arg in trace.args)
        many = len(trace.args) > _FEW_ARGUMENTS
        header = self.code(f"def {identifier(trace.function)}({'...' if many else parameters}):")
        described = [comment(f"{arg!r}  {trace.labels.get(arg, '')}".rstrip()) for arg in trace.args]
        body = _plain(described, "comment")
        if many:
            body = fold(span("comment", f"# {len(trace.args)} arguments"), div("inner", body))
        body += self._by_module(trace.bound_symbols)
        if not trace.parameters:
            result = div("line", self.code(f"return {self.printer.value(trace.output)}"))
            long = len(trace.outputs) > 4 * _FEW_ARGUMENTS
            summary = f"{span('keyword', 'return')} ...  {span('comment', f'# {len(trace.outputs)} tensors')}"
            body += fold(summary, div("inner", result)) if long else result
        return f'<div class="tc-code"><div>{header}</div><div style="margin-left:2ch">{body}</div></div>'

    def _by_module(self, bsyms: Sequence[BoundSymbol]) -> str:
        def show(places: range) -> str:
            steps = bsyms[places.start : places.stop]
            return self.in_stretches(steps, "statements", self._statements, self.printer.lines)

        def describe(block: Block) -> tuple[str, bool]:
            holds_most = 2 * len(block.places) * (1 + len(block.copies)) > len(bsyms)
            return plural(len(block.places), "statement"), holds_most

        return by_module(bsyms, show, describe)

    def _statements(self, bsyms: Sequence[BoundSymbol], with_sources: bool = True) -> str:
        rows, origin = [], None
        for bsym in bsyms:
            quote = ""
            if with_sources and bsym.source is not None and (bsym.source, bsym.module_path) != origin:
                origin, module = (bsym.source, bsym.module_path), bsym.module_path and f"{bsym.module_path}, "
                quote = div("line", span("user", comment(module + source_text(bsym.source))))
            rows.append(quote + self._statement(bsym))
        return "".join(rows)

    def _generated(self, source: str) -> str:
        """Repeated layers share their kernels, and only the first use is highlighted."""
        language = "c" if "#include" in source else "python"
        markup = escape(source) if source in self._seen else self.code(source, language)
        self._seen.add(source)
        return div("source", markup)

    def _statement(self, bsym: BoundSymbol) -> str:
        text, sym = self.code(self.printer.statement(bsym)), bsym.sym
        if not bsym.subsymbols:
            return div("line", text)
        if self.budget > 0:
            body = self._statements(bsym.subsymbols, with_sources=sym.is_fusion)
        else:
            body = _plain([self.printer.statement(leaf) for leaf in bsym.leaves()])
        if sym.source:
            summary = span("note", f"generated source, {plural(len(sym.source.splitlines()), 'line')}")
            body = fold(summary, self._generated(sym.source), "generated") + body
        return fold(text, div("inner", body), "fusion" if sym.is_fusion else "composite")


def trace_note(trace: Trace) -> str:
    kernels = sum(bsym.sym.is_fusion for bsym in trace.bound_symbols)
    return plural(len(trace.bound_symbols), "statement") + (f", {kernels} fused" if kernels else "")


def trace_html(trace: Trace) -> str:
    return heading(f"{trace.function}, after {trace.name}", trace_note(trace)) + Listing().trace(trace)
