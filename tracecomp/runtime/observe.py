"""Lets `check`, `profile` and torch's profiler watch each step of the very traces that are cached."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tracecomp import torch_internals
from tracecomp.ir import BoundSymbol, Kind, Symbol, Trace
from tracecomp.transforms.cleanup import DELETE


class Subroutine(Symbol):
    """Calls another trace, whose steps are reported in its place."""


class Observer:
    """Watches a jitted function from its `log.observers`. With none there, this serves torch's profiler."""

    def enter(self, trace: Trace, tensors: Sequence[Tensor]) -> None:
        """A trace is about to run on these arguments."""

    def step(self, direction: str, bsym: BoundSymbol, /, *args: Any, **kwargs: Any) -> Any:
        if bsym.sym.executor is None:  # Torch's own operators announce themselves.
            return bsym.sym.fn(*args, **kwargs)
        with torch.profiler.record_function(f"tracecomp::{bsym.sym}"):
            return bsym.sym.fn(*args, **kwargs)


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


def observable(trace: Trace, observers: list[Observer]) -> Callable[..., Any]:
    """The function of `trace`. Its first line turns off to a copy that reports each step."""
    direction, default = "backward" if trace.function == "backward" else "forward", Observer()

    def report(bsym: BoundSymbol, /, *args: Any, **kwargs: Any) -> Any:
        return (observers[-1] if observers else default).step(direction, bsym, *args, **kwargs)

    @functools.cache
    def reporting() -> Callable[..., Any]:
        return rerouted(trace, report, lambda bsym: not isinstance(bsym.sym, Subroutine)).python_callable()

    def detour(*args: Any) -> Any:
        if observers and not trace.boxed:
            observers[-1].enter(trace, args[: len(trace.args)])
        return reporting()(*args)

    module, flag = torch_internals.PROFILER_FLAG
    names = {"_profiler": module, "_observers": observers, "_detour": detour}
    return trace.replace(constants={**trace.constants, **names}).python_callable(
        first_line=f"if _profiler.{flag} or _observers: return _detour({trace.signature})"
    )
