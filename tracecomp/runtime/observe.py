"""Lets `check`, `profile` and torch's profiler watch each step of the very traces that are cached."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from tracecomp import torch_internals
from tracecomp.ir import BoundSymbol, Kind, Symbol, Trace
from tracecomp.transforms.cleanup import DELETE


class Subroutine(Symbol):
    """Calls another trace, whose steps are reported in its place."""


def does_work(bsym: BoundSymbol) -> bool:
    """Views and `del` do none."""
    sym = bsym.sym
    return sym is not DELETE and sym.statement is None and (not sym.aliases or sym.kind is Kind.STORE)


def rerouted(trace: Trace, run: Callable[..., Any], is_chosen: Callable[[BoundSymbol], bool]) -> Trace:
    """Each chosen step that does work becomes `run(bsym, *args, **kwargs)`."""
    bsyms = [
        b.replace(sym=Symbol(f"step{at}", functools.partial(run, b))) if does_work(b) and is_chosen(b) else b
        for at, b in enumerate(trace.bound_symbols)
    ]
    return trace.replace(bound_symbols=bsyms)


def observable(trace: Trace, observers: list[Any]) -> Callable[..., Any]:
    """The function of `trace`. Its first line turns off to a copy that reports each step.

    The last observer gets `enter(trace, tensors)`, and runs each `step`. With none, torch's profiler is told.
    """
    direction = "backward" if trace.function == "backward" else "forward"

    def report(bsym: BoundSymbol, /, *args: Any, **kwargs: Any) -> Any:
        if observers:
            return observers[-1].step(direction, bsym, *args, **kwargs)
        if bsym.sym.executor is None:  # Torch's own operators announce themselves.
            return bsym.sym.fn(*args, **kwargs)
        with torch.profiler.record_function(f"tracecomp::{bsym.sym}"):
            return bsym.sym.fn(*args, **kwargs)

    @functools.cache
    def reporting() -> Callable[..., Any]:
        return rerouted(trace, report, lambda bsym: not isinstance(bsym.sym, Subroutine)).python_callable()

    def detour(*args: Any) -> Any:
        if observers and not trace.boxed:
            observers[-1].enter(trace, args[: len(trace.args)])
        return reporting()(*args)

    module, flag = torch_internals.PROFILER_FLAG
    names = {"_profiler": module, "_observers": observers, "_detour": detour}
    first_line = f"if _profiler.{flag} or _observers: return _detour({trace.signature})"
    return trace.replace(constants={**trace.constants, **names}).python_callable(first_line)
