"""`jit`, and the way from its result back to its counts and its traces."""

import dataclasses
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from tracecomp.executors.base import Executor
from tracecomp.ir import Trace
from tracecomp.runtime.cache import Stats
from tracecomp.runtime.function import JittedFunction
from tracecomp.runtime.module import JittedModule, jit_module
from tracecomp.runtime.options import Options
from tracecomp.runtime.pipeline import Entry
from tracecomp.transforms.base import Transform
from tracecomp.transforms.cleanup import DELETE, free_after_last_use


def jit(
    fn_or_module: Any = None,
    /,
    *,
    executors: Sequence[Executor | str] | None = None,
    transforms: Sequence[Transform] = (),
    fallback: str = "warn",
    memory_budget: int | None = None,
    dynamic: bool | None = None,
    rng: str = "eager",
    verify: int = 0,
    cuda_graphs: bool = False,
) -> Any:
    """Compiles a function, a method or a module. Also works as `@jit` and `@jit(...)`.

    Args:
        executors: objects or names, in order of priority. Torch always closes the list.
        transforms: passes of your own, run in order.
        fallback: what a call that cannot be compiled does: "warn" runs it eagerly, "error" raises.
        memory_budget: the most bytes of activations to save for backward.
        dynamic: whether sizes may be symbolic.
        rng: "eager" draws what eager mode draws; "fused" lets kernels draw dropout masks themselves.
        verify: how many of each trace's calls are also rehearsed. A difference raises VerifyFailed.
        cuda_graphs: whether to capture each forward and backward that recurs in a CUDA graph, and replay it.
    """
    options = Options(executors, transforms, fallback, memory_budget, dynamic, rng, verify, cuda_graphs)
    return functools.partial(_wrap, options) if fn_or_module is None else _wrap(options, fn_or_module)


def _wrap(options: Options, target: Any) -> Any:
    if isinstance(target, nn.Module):
        return jit_module(target, options)
    if isinstance(target, (staticmethod, classmethod)):
        return type(target)(_wrap(options, target.__func__))
    if not callable(target):
        raise TypeError(f"jit takes a function or an nn.Module, not {type(target).__name__}")
    return JittedFunction(target, options)


def jitted_function(target: Any) -> JittedFunction:
    if isinstance(target, JittedModule):
        return target._tracecomp.function
    function = target.__func__ if isinstance(target, types.MethodType) else target
    if not isinstance(function, JittedFunction):
        raise TypeError(f"expected what tracecomp.jit returned, not {type(target).__name__}")
    return function


def stats(fn: Any) -> Stats:
    """Counts of calls, as of now."""
    function = jitted_function(fn)
    return dataclasses.replace(function.counts, kernels_built=function.log.kernels_built)


def last_entry(fn: Any) -> Entry:
    function = jitted_function(fn)
    if function.last_entry is None:
        cause = "has only run eagerly; see explain()" if function.counts.calls else "has not been called yet"
        raise RuntimeError(f"there is no trace: {function!r} {cause}")
    return function.last_entry


def last_prologue_traces(fn: Any) -> list[Trace]:
    """The guards that the latest compiled call passed."""
    return [last_entry(fn).recording.prologue]


def last_linked_trace(fn: Any) -> Trace:
    """All that the latest compiled call ran between its guards and its result. It prints with its parts."""
    return last_entry(fn).linked


def last_traces(fn: Any) -> list[Trace]:
    """The forward after each pass. Where a call is several autograd nodes, they are shown as one trace."""
    entry = last_entry(fn)
    program, whole = entry.program, entry.history[-1]
    if len(program.parts) == 1 and program.parts[0].history:
        return [*entry.history, *program.parts[0].history]
    histories = [
        p.history or [whole.replace(bound_symbols=p.segment.bound_symbols, name="")] for p in program.parts
    ]

    def joined(parts: list[Trace]) -> Trace:
        saves = all(type(part.output[0]) is tuple for part, p in zip(parts, program.parts) if p.node)
        return whole.replace(output=(whole.output, program.saved)) if saves and program.saved else whole

    return [*entry.history, *_by_pass(histories, joined)]


def last_backward_traces(fn: Any) -> list[Trace]:
    """The backward that ran last, or else the usual one, after each pass. Empty if there is no backward."""
    histories = [node.backward_history() for node in reversed(last_entry(fn).program.nodes)]

    def joined(parts: list[Trace]) -> Trace:
        labels = {arg: part.labels.get(arg, "") for part in parts for arg in part.args}
        return parts[0].replace(args=list(labels), labels=labels, output=tuple(part.output for part in parts))

    return list(histories[0]) if len(histories) == 1 else _by_pass(histories, joined)


def _by_pass(histories: Sequence[Sequence[Trace]], joined: Callable[[list[Trace]], Trace]) -> list[Trace]:
    """For each pass, the steps of all parts as they stood then. `joined` gives the arguments and results."""
    names: list[str] = []
    for history in histories:
        place = 0
        for name in (trace.name for trace in history if trace.name):
            if name not in names:
                names.insert(place, name)
            place = names.index(name) + 1
    parts, traces = [history[0] for history in histories], []
    for name in names:
        parts = [next((t for t in history if t.name == name), now) for history, now in zip(histories, parts)]
        bsyms = [bsym for part in parts for bsym in part.bound_symbols if bsym.sym is not DELETE]
        trace = joined(parts).replace(name=name, bound_symbols=bsyms)
        traces.append(free_after_last_use(trace) if name == "free after last use" else trace)
    return traces
